"""Prepares text for a terminal or a picture. It may come from a file, a program or a guest."""

import signal
import traceback


def printable(text: str) -> str:
    """Replaces each character that could control a terminal or begin a new line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "?" for character in text)


def printable_traceback(error: BaseException) -> str:
    lines = "".join(traceback.format_exception(error)).rstrip().split("\n")
    return "\n".join(map(printable, lines))


def last_line(text: str) -> str:
    """Returns the last line of a program's output, where a program that fails usually gives its reason."""
    return text.strip().rpartition("\n")[2].strip()


def describe_exit(status: int) -> str:
    """Describes a `returncode` of the subprocess module."""
    return f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
