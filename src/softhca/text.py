"""Text that comes from a file, a program or a guest, on its way to a terminal or a picture."""


def printable(text: str) -> str:
    """Replaces each character that could steer a terminal or begin a new line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "?" for character in text)
