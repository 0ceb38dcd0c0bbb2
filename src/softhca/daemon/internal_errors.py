"""Internal errors: exceptions that show a bug in softhca itself.

The daemon keeps running after one, since most programs are not affected. But nothing that ran on the
fabric can be trusted any more, so each error is shown at once, and is kept so that the fabric's owner can
fail too.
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
from softhca.daemon.log import DAEMON_LOG
from softhca.support.shortages import SPARE_MEMORY, cause_of, is_out_of_memory
from softhca.support.text import printable_traceback

Origin = tuple[type[BaseException], frozenset[tuple[str, int]]]  # an error's type, and its stack


class InternalErrors:
    """An error that recurs is kept and shown only once, so that it fills neither memory nor the log."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self.count = 0
        self.tracebacks: dict[Origin, str] = {}
        self.last_numbers: dict[Origin, int] = {}
        self.shortage: str | None = None
        """The message if memory has run out. That is no bug, but it leaves work half done, so we stop."""
        self.reserve = ExitStack()
        """Address space that we release when memory runs out, so that the daemon can still report that."""
        with suppress(OSError):
            self.reserve.enter_context(mmap.mmap(-1, SPARE_MEMORY))

    def install_hooks(self) -> None:
        """Reports exceptions in finalizers and threads, which Python would only print, and shows crashes."""
        faulthandler.enable()
        sys.unraisablehook = lambda caught: self.report(caught.exc_value or caught.exc_type())
        threading.excepthook = lambda caught: self.report(caught.exc_value or caught.exc_type())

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
        self.tracebacks[origin] = printable_traceback(error)
        DAEMON_LOG.error("internal error, please report it:", exc_info=error)
        if self.folder is not None:
            with suppress(OSError):  # The flag only lets a command learn of the error sooner.
                (self.folder / INTERNAL_ERROR_FLAG).touch()

    def describe(self) -> list[tuple[int, str]]:
        """Returns each traceback with the number of its latest occurrence. The first error is number 1."""
        return [(self.last_numbers[origin], text) for origin, text in self.tracebacks.items()]
