"""Devices that programs poll and read, such as umad. The program's descriptor is one end of a socket.

Records cross it in both directions, each behind its length. The shim makes each `read` and `write` one
record, and sends `ioctl` over the device's control connection.
"""

from __future__ import annotations

import select
import socket
from errno import ENOTTY
from typing import Final

from softhca.host.protocol import RecordHeader
from softhca.loop import Loop
from softhca.native import Buffer
from softhca.scheduler import Task
from softhca.verbs.errors import VerbError

MAX_RECORD: Final = 64 << 20
MAX_UNREAD: Final = 256 << 20  # a program that is this far behind loses records
CHUNK_SIZE: Final = 8192  # no more MADs than a port sends in one turn, so a flood waits in its own socket
MAX_DRAINED_CHUNKS: Final = 64


class StreamFile(Task):
    def __init__(self, loop: Loop) -> None:
        Task.__init__(self)
        self.loop = loop
        ours, theirs = socket.socketpair()
        self.socket = ours
        self.programs_end = theirs
        self.inbox = Buffer(CHUNK_SIZE)
        self.filled = 0
        self.outbox = bytearray()
        self.header = Buffer(RecordHeader.SIZE)
        self.is_open = True
        self.is_congested = False
        self.socket.setblocking(False)
        loop.watch(self.socket.fileno(), self.wake)

    def write(self, record: Buffer) -> None:
        """The program has written a record. Its memory is ours only during the call."""

    def ioctl(self, request: int, argument: bytes) -> bytes:
        """Returns what replaces the start of the argument."""
        raise VerbError(ENOTTY, f"ioctl {request:#x} is unknown")

    def release(self) -> None:
        """The program has closed the device."""

    def post(self, head: Buffer, body: Buffer) -> None:
        """Queues one record for the program to read. A turn's records leave together."""
        if self.is_open and len(self.outbox) < MAX_UNREAD:
            self.header.put(0, RecordHeader.length, head.size + body.size)
            self.outbox += self.header
            self.outbox += head
            self.outbox += body
            self.loop.scheduler.soon(self)

    def run(self) -> None:
        try:
            del self.outbox[: self.socket.send(self.outbox, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.outbox.clear()
        if self.is_congested != (len(self.outbox) > 0):
            self.is_congested = not self.is_congested
            events = select.EPOLLIN | (select.EPOLLOUT if self.is_congested else 0)
            self.loop.watch(self.socket.fileno(), self.wake, events)

    def wake(self) -> None:
        if self.is_congested:
            self.run()
        self.receive()
        self.loop.expect_requests()

    def drain(self) -> None:
        """What the program wrote before an ioctl or a close comes first."""
        for _ in range(MAX_DRAINED_CHUNKS):
            if not self.is_open or not self.receive():
                return

    def receive(self) -> bool:
        try:
            count: int = self.socket.recv_into(self.inbox.part(self.filled, self.inbox.size - self.filled))
        except BlockingIOError:
            return False
        except ConnectionError:
            count = 0
        self.filled += count
        if not count or not self.take_records():
            self.hang_up()
        return self.is_open

    def take_records(self) -> bool:
        """Returns False if the stream is corrupt."""
        inbox = self.inbox
        start = 0
        needed = 0
        while self.filled - start >= RecordHeader.SIZE:
            needed = RecordHeader.SIZE + inbox.get(start, RecordHeader.length)
            if needed > MAX_RECORD:
                return False
            if needed > self.filled - start:
                break
            try:
                self.write(inbox.part(start + RecordHeader.SIZE, needed - RecordHeader.SIZE))
            except Exception as bug:
                self.loop.scheduler.on_bug(bug)
            start += needed
            needed = 0
        if max(needed, CHUNK_SIZE) != inbox.size:
            self.inbox = Buffer(max(needed, CHUNK_SIZE))
        self.filled -= start
        self.inbox.copy(0, inbox, start, self.filled)
        return True

    def hang_up(self) -> None:
        if self.is_open:
            self.is_open = False
            self.loop.scheduler.forget((self,))
            self.loop.unwatch(self.socket.fileno())
            self.socket.close()

    def close(self) -> None:
        self.drain()
        self.hang_up()
        self.release()
