"""Event channels: pipes from which a program reads completion events and asynchronous events."""

import os
import select
from collections import deque
from collections.abc import Callable

from softhca.host.device_file import DeviceFile
from softhca.loop import Loop

MAX_BACKLOG = 65536  # events beyond a full pipe; the program has stopped reading long before
PIPE_CAPACITY = 1 << 20


class EventFile(DeviceFile):
    """Events are records of one size. Each begins with the program's own handle of its object."""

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
        """With no events asked for, epoll still tells when the program closes its end."""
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
        """Returns whether the event was taken."""
        if not self.is_open or len(self.backlog) >= MAX_BACKLOG:
            return False
        if self.backlog or not self.try_to_send(record):
            self.backlog.append(record)
            self.watch()
        return True

    def withdraw(self, is_stale: Callable[[bytes], bool]) -> int:
        """Takes back unread events of an object that is destroyed. Returns how many."""
        if not self.is_open:
            return 0
        # Through /proc we get a read end of our own, whose flags the program does not share.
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


class EventSource:
    """One object's events on one channel.

    A destroy call in libibverbs waits until the program has acknowledged each event that we say it read.
    """

    def __init__(self, channel: EventFile, handle: bytes) -> None:
        self.channel = channel
        self.handle = handle
        self.posted = 0

    def post(self, rest: bytes = b"") -> None:
        self.posted += self.channel.post(self.handle + rest)

    def finish(self) -> int:
        """Returns how many events the program has read."""
        if not self.posted:
            return 0
        return self.posted - self.channel.withdraw(lambda record: record.startswith(self.handle))


def count_read(source: EventSource | None) -> int:
    return 0 if source is None else source.finish()
