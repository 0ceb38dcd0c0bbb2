"""Device files that programs poll and read, such as umad. The program's descriptor is one end of a socket.

Records cross the socket in both directions, each behind its length. The shim turns each `read` and each
`write` into one record, and does not wait for the daemon after a `write`. It sends an `ioctl` over the
file's ordinary connection.
"""

from __future__ import annotations

import select
import socket
from typing import Final, final

from softhca.host.device_file import Caller, DeviceFile
from softhca.host.protocol import RecordHeader, StepKind
from softhca.loop import Loop
from softhca.native import Buffer
from softhca.scheduler import Task

MAX_RECORD: Final = 64 << 20
MAX_UNREAD: Final = 256 << 20  # A program that is this many bytes behind loses records.
# A chunk holds no more management datagrams than a port sends in one turn. So a flood of them waits in its
# sender's socket, and not in the daemon.
CHUNK_SIZE: Final = 8192
MAX_DRAINED_CHUNKS: Final = 64


@final
class RecordSocket(Task):
    """The daemon's end of the socket. As a task, it sends the records that were posted during a turn.

    A socket cannot tell which process has written a record, so each counts as a `write` of the opener.
    """

    def __init__(self, file: DeviceFile, opener: Caller) -> None:
        Task.__init__(self)
        self.file = file
        self.opener = opener
        self.loop: Loop = opener.process.loop
        ours, theirs = socket.socketpair()
        self.socket = ours
        self.incoming = Buffer(CHUNK_SIZE)
        self.filled = 0
        self.outgoing = bytearray()
        self.header = Buffer(RecordHeader.SIZE)
        self.is_open = True
        self.is_congested = False
        self.socket.setblocking(False)
        self.loop.watch(self.socket.fileno(), self.wake)
        opener.reply.add(StepKind.STREAM, 0)
        opener.reply.hand_over(theirs.detach())

    def post(self, head: Buffer, body: Buffer) -> bool:
        if len(self.outgoing) >= MAX_UNREAD:
            return False
        if self.is_open:
            self.header.put(0, RecordHeader.length, head.size + body.size)
            self.outgoing += self.header
            self.outgoing += head
            self.outgoing += body
            self.loop.scheduler.soon(self)
        return True

    def run(self) -> None:
        try:
            del self.outgoing[: self.socket.send(self.outgoing, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.outgoing.clear()
        if self.is_congested != (len(self.outgoing) > 0):
            self.is_congested = not self.is_congested
            events = select.EPOLLIN | (select.EPOLLOUT if self.is_congested else 0)
            self.loop.watch(self.socket.fileno(), self.wake, events)

    def wake(self) -> None:
        if self.is_congested:
            self.run()
        self.receive()
        self.loop.expect_requests()

    def drain(self) -> None:
        for _ in range(MAX_DRAINED_CHUNKS):
            if not self.is_open or not self.receive():
                return

    def receive(self) -> bool:
        """Reads one chunk. Returns whether more may be waiting."""
        room = self.incoming.part(self.filled, self.incoming.size - self.filled)
        try:
            count: int = self.socket.recv_into(room)
        except BlockingIOError:
            return False
        except ConnectionError:
            count = 0
        self.filled += count
        if not count or not self.take_records():
            self.close()
        return self.is_open

    def take_records(self) -> bool:
        """Writes each complete record to the file, and keeps the rest. Returns False for a corrupt stream."""
        incoming = self.incoming
        start = 0
        needed = 0
        while self.filled - start >= RecordHeader.SIZE:
            needed = RecordHeader.SIZE + incoming.get(start, RecordHeader.length)
            if needed > MAX_RECORD:
                return False
            if needed > self.filled - start:
                break
            try:
                record = incoming.part(start + RecordHeader.SIZE, needed - RecordHeader.SIZE)
                self.file.write(self.opener, record)
            except Exception as bug:
                self.loop.scheduler.on_internal_error(bug)
            start += needed
            needed = 0
        if max(needed, CHUNK_SIZE) != incoming.size:
            self.incoming = Buffer(max(needed, CHUNK_SIZE))
        self.filled -= start
        self.incoming.copy(0, incoming, start, self.filled)
        return True

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.loop.scheduler.forget((self,))
            self.loop.unwatch(self.socket.fileno())
            self.socket.close()


class StreamFile(DeviceFile):
    def __init__(self, opener: Caller) -> None:
        self.records = RecordSocket(self, opener)

    def write(self, caller: Caller, data: Buffer) -> None:
        """The program has not waited for the outcome, so this must not raise. By default it does nothing."""

    def post(self, head: Buffer, body: Buffer) -> bool:
        """Queues one record, made of two parts, for the program to read. False means no room."""
        return self.records.post(head, body)

    def drain(self) -> None:
        self.records.drain()

    def close(self) -> None:
        """A subclass calls this first, so that it still handles what the program wrote before it closed."""
        self.records.drain()
        self.records.close()
