"""Prepares text for a terminal or a picture. It may come from a file, a program or a guest."""

import signal
import traceback
from collections.abc import Iterable

SUGGESTIONS = 3
COMPARED_LENGTH = 64  # The time of a comparison grows with the square of this.


def printable(text: str) -> str:
    """Replaces each character that could control a terminal or begin a new line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "?" for character in text)


def printable_traceback(error: BaseException) -> str:
    lines = "".join(traceback.format_exception(error)).rstrip().split("\n")
    return "\n".join(map(printable, lines))


def suggest_names(unknown: str, names: Iterable[str]) -> str | None:
    """Offers the shortest names that contain an unknown one, or else those that are most like it."""
    from difflib import get_close_matches  # Only a mistake needs it.

    wanted, known = unknown[:COMPARED_LENGTH].lower(), {name.lower(): name for name in names}
    containing = sorted(
        (name for name in known if wanted and wanted in name), key=lambda one: (len(one), one)
    )
    nearest = containing[:SUGGESTIONS] or get_close_matches(wanted, known, SUGGESTIONS)
    if not nearest:
        return None
    listed = ", ".join(repr(known[name]) for name in nearest)
    return f"the nearest {'names are' if nearest[1:] else 'name is'} {listed}"


def last_line(text: str) -> str:
    """Returns the last line of a program's output, where a program that fails usually gives its reason."""
    return text.strip().rpartition("\n")[2].strip()


def describe_exit(status: int) -> str:
    """Describes a `returncode` of the subprocess module."""
    return f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
