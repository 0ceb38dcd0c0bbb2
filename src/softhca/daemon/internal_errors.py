"""Internal errors: exceptions that show a bug in softhca itself.

The daemon serves on after one, since most programs are not affected. But nothing that ran on the fabric can
be trusted any more, so each error is shown at once, and kept for the commands that end with a verdict.
"""

import faulthandler
import mmap
import signal
import sys
import threading
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

from softhca.api.folder import INTERNAL_ERROR_FLAG
from softhca.daemon.explainer import write_if_ready
from softhca.support.shortages import ROOM_TO_WORK, cause_of, is_out_of_memory
from softhca.support.text import printable

Origin = tuple[type[BaseException], frozenset[tuple[str, int]]]  # an error's type, and its stack


class InternalErrors:
    """An error that recurs is kept and shown once, so that one in a loop fills neither memory nor a log."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self.count = 0
        self.tracebacks: dict[Origin, str] = {}
        self.last_numbers: dict[Origin, int] = {}
        self.shortage: str | None = None
        """Running out of memory is no bug, but it too leaves work half done, so it ends the fabric."""
        self.reserve = ExitStack()
        """Address space that we give back when there is no more, so that the daemon can still say so."""
        with suppress(OSError):
            self.reserve.enter_context(mmap.mmap(-1, ROOM_TO_WORK))

    def catch_strays(self) -> None:
        """Python would only print an exception in a finalizer or a thread, and say nothing of a crash."""
        faulthandler.enable()
        sys.unraisablehook = lambda stray: self.report(stray.exc_value or stray.exc_type())
        threading.excepthook = lambda stray: self.report(stray.exc_value or stray.exc_type())

    def report(self, error: BaseException) -> None:
        if self.shortage or is_out_of_memory(error):
            self.reserve.close()
            self.shortage = f"the fabric's daemon ran out of memory: {cause_of(MemoryError())}"
            signal.raise_signal(signal.SIGTERM)
            return
        places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__))
        origin = type(error), frozenset(places)
        self.count += 1
        self.last_numbers[origin] = self.count
        if origin in self.tracebacks:
            return
        lines = "".join(traceback.format_exception(error)).rstrip().split("\n")
        text = self.tracebacks[origin] = "\n".join(map(printable, lines))
        write_if_ready(f"softhca: internal error, please report it:\n{text}\n".encode())
        if self.folder is not None:
            with suppress(OSError):  # The flag only lets a command learn of the error sooner.
                (self.folder / INTERNAL_ERROR_FLAG).touch()

    def describe(self) -> list[tuple[int, str]]:
        """Each traceback, after the number of its latest occurrence. The fabric's first error is number 1."""
        return [(self.last_numbers[origin], text) for origin, text in self.tracebacks.items()]
