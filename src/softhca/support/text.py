"""Text that comes from a file, a program or a guest, on its way to a terminal or a picture."""

import signal


def printable(text: str) -> str:
    """Replaces each character that could steer a terminal or begin a new line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "?" for character in text)


def last_line(text: str) -> str:
    """A program that fails usually gives its reason last."""
    return text.strip().rpartition("\n")[2].strip()


def ending(status: int) -> str:
    """Describes a `returncode` of the subprocess module."""
    return f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
