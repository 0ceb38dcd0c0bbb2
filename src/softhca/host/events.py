"""Event files: pipes from which a program reads completion events and asynchronous events.

A completion event says that a completion queue, which the program has armed, has a new entry. It lets the
program sleep instead of polling. An asynchronous event reports what no work request can, such as a port that
has gone down. Each open verbs device has one file for asynchronous events, and any number of completion
channels.
"""

import fcntl
import os
import select
import termios
from collections import deque
from collections.abc import Callable

from softhca.host.device_file import DeviceFile
from softhca.loop import Loop

# So many events wait for room in a full pipe. A program that is further behind has stopped reading.
MAX_BACKLOG = 65536
PIPE_CAPACITY = 1 << 20
INT_SIZE = 4


class EventFile(DeviceFile):
    """The program has the read end of the pipe, so it never asks the daemon for a write or an ioctl.

    Events are records of one size. Each begins with the program's own handle of the object that it concerns.
    """

    def __init__(self, loop: Loop, record_size: int) -> None:
        self.loop = loop
        self.record_size = record_size
        self.backlog: deque[bytes] = deque()
        self.on_close: Callable[[], None] | None = None
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.writer, False)
        self.is_open = True
        self.watch()

    def watch(self) -> None:
        """Waits for room if there is a backlog. In any case epoll reports when the program closes its end."""
        self.loop.watch(self.writer, self.wake, select.EPOLLOUT if self.backlog else 0)

    def wake(self) -> None:
        probe = select.poll()
        probe.register(self.writer, 0)
        if probe.poll(0):
            self.close()
            return
        while self.backlog and self.try_to_send(self.backlog[0]):
            self.backlog.popleft()
        self.watch()

    def try_to_send(self, record: bytes) -> bool:
        try:
            os.write(self.writer, record)
        except (BlockingIOError, BrokenPipeError):
            return False
        return True

    def post(self, record: bytes) -> bool:
        """Returns False if the event was dropped."""
        if not self.is_open or len(self.backlog) >= MAX_BACKLOG:
            return False
        if self.backlog or not self.try_to_send(record):
            self.backlog.append(record)
            self.watch()
        return True

    def has_unread(self) -> bool:
        return bool(self.backlog) or any(fcntl.ioctl(self.writer, termios.FIONREAD, bytes(INT_SIZE)))

    def withdraw(self, is_stale: Callable[[bytes], bool]) -> int:
        """Takes back the unread events of an object that is being destroyed. Returns how many there were."""
        if not self.is_open:
            return 0
        # Opening the pipe through /proc gives us a read end whose O_NONBLOCK the program does not share.
        with open(os.open(f"/proc/self/fd/{self.writer}", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as pipe:
            unread = pipe.read(PIPE_CAPACITY) or b""
        records = [unread[at : at + self.record_size] for at in range(0, len(unread), self.record_size)]
        records += self.backlog
        self.backlog = deque(record for record in records if not is_stale(record))
        withdrawn = len(records) - len(self.backlog)
        self.wake()
        return withdrawn

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.loop.unwatch(self.writer)
            os.close(self.writer)
            if self.on_close is not None:
                self.on_close()


class ObjectEvents:
    """One object's events on one event file.

    When a program destroys the object, the response says how many of its events were read. libibverbs then
    waits until the program has acknowledged that many, so the count must be exact.
    """

    def __init__(self, file: EventFile, handle: bytes) -> None:
        self.file = file
        self.handle = handle
        self.posted = 0

    def post(self, rest: bytes = b"") -> None:
        """`rest` is the part of the record that follows the handle."""
        self.posted += self.file.post(self.handle + rest)

    def finish(self) -> int:
        """Withdraws the unread events, and returns how many the program has read."""
        if not self.posted:
            return 0
        # A program that gives two objects the same handle has the other's events withdrawn too.
        return max(self.posted - self.file.withdraw(lambda record: record.startswith(self.handle)), 0)


def finish_events(events: ObjectEvents | None) -> int:
    """Returns how many events of one kind the program has read, for an object that may have none."""
    return 0 if events is None else events.finish()
