"""One line on a terminal that says what a slow start is doing."""

import sys
import time
from typing import Self

FIRST_DELAY = 1.0
INTERVAL = 0.1
CLEAR_LINE = "\r\x1b[K"


class Progress:
    def __init__(self, is_wanted: bool) -> None:
        self.is_wanted = is_wanted and sys.stderr is not None and sys.stderr.isatty()
        self.started = time.monotonic()
        self.shown_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.shown_at:
            print(end=CLEAR_LINE, file=sys.stderr, flush=True)

    def show(self, text: str) -> None:
        elapsed = time.monotonic() - self.started
        if self.is_wanted and elapsed >= max(FIRST_DELAY, self.shown_at + INTERVAL):
            self.shown_at = elapsed
            print(end=f"{CLEAR_LINE}softhca: {text} ({elapsed:.0f} s)", file=sys.stderr, flush=True)
