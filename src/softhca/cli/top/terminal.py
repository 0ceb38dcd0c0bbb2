"""Takes the terminal over while `softhca top` runs, and gives it back as it was, however the command ends."""

import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

from rich.console import Console
from rich.control import Control
from rich.screen import Screen
from rich.text import Text

from softhca.cli.supervisor import KILLED_BY_SIGNAL

QUIT_KEYS = frozenset(b"qQ")
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGQUIT)  # Python itself turns SIGINT into an exception.
READ_SIZE = 1024
Painter = Callable[[int, int], list[Text]]
"""Returns the lines for a width and a height."""


def is_ours_to_read(descriptor: int) -> bool:
    """A background job that touched its terminal's input would be stopped."""
    try:
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    except OSError:
        return os.isatty(descriptor)


class Terminal:
    def __init__(self) -> None:
        self.console = Console(force_terminal=True)
        self.changes = ExitStack()
        self.keyboard: list[int] = []
        self.signals, self.signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def take(self) -> None:
        self.keyboard = [sys.stdin.fileno()] if sys.stdin and is_ours_to_read(sys.stdin.fileno()) else []
        for descriptor in self.keyboard:
            self.changes.callback(
                termios.tcsetattr, descriptor, termios.TCSAFLUSH, termios.tcgetattr(descriptor)
            )
            tty.setcbreak(descriptor, termios.TCSANOW)  # A q that was typed early must not be lost.
        self.changes.enter_context(self.console.screen())

    def give_back(self) -> None:
        with suppress(OSError, termios.error):  # The terminal may have been closed.
            self.changes.close()

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        """`show_until` reads the other signals from the pipe, so that they never interrupt the drawing."""
        if number in ENDING_SIGNALS:
            sys.exit(KILLED_BY_SIGNAL + number)

    def suspend(self) -> None:
        self.give_back()
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self.on_signal)
        self.take()

    @contextmanager
    def taken(self) -> Iterator[None]:
        signal.set_wakeup_fd(self.signal_writer)
        for number in (signal.SIGWINCH, signal.SIGTSTP, *ENDING_SIGNALS):
            signal.signal(number, self.on_signal)
        try:
            self.take()
            yield
        finally:
            self.give_back()

    def draw(self, painter: Painter) -> None:
        """It writes over the last screen, since clearing that first would flicker."""
        width, height = self.console.size
        lines = painter(width, height)
        with self.console:
            self.console.control(Control.home())
            self.console.print(Screen(Text("\n", no_wrap=True).join(lines)), end="")

    def leave_behind(self, painter: Painter) -> None:
        """Prints a screen that stays, with room for the shell's prompt."""
        width, height = self.console.size
        self.console.print(*painter(width, max(height - 1, 1)), sep="\n", no_wrap=True)

    def show_until(self, deadline: float, painter: Painter) -> bool:
        """Shows a screen, also after the terminal has changed its size. Returns False if the user quits."""
        while True:
            self.draw(painter)
            timeout = max(deadline - time.monotonic(), 0)
            for descriptor in select.select([self.signals, *self.keyboard], [], [], timeout)[0]:
                data = os.read(descriptor, READ_SIZE)
                if descriptor == self.signals:
                    if signal.SIGTSTP in data:
                        self.suspend()
                elif not data or QUIT_KEYS.intersection(data):
                    return False
            if time.monotonic() >= deadline:
                return True
