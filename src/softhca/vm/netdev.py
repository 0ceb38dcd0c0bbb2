"""Exchanges a guest's Ethernet frames with QEMU's network back end `stream`, on a Unix socket.

In both directions, each frame follows its length. While the fabric cannot take a frame, the socket is not
read. QEMU then stops taking frames from the guest, so none is lost.
"""

import select
import socket
import struct
from contextlib import suppress

from softhca.loop import Loop
from softhca.scheduler import Task
from softhca.vm.nic import Nic
from softhca.wire.burst import Burst

LENGTH = struct.Struct(">I")
MAX_LENGTH = 1 << 17  # QEMU sends no frame this long, so a larger length means another protocol.
READ_SIZE = 1 << 17
FRAMES_PER_TURN = 32


class NetdevServer(Task):
    """Serves one QEMU at a time. As a task, it moves a few frames in each direction."""

    def __init__(self, loop: Loop, nic: Nic) -> None:
        super().__init__()
        self.loop = loop
        self.nic = nic
        self.connection: socket.socket | None = None
        self.events = 0
        self.received = bytearray()
        self.unsent = bytearray()

    def admit(self, connection: socket.socket, pid: int) -> None:
        self.run()  # The end of file of an earlier QEMU may be waiting, unread.
        if self.connection is None:
            self.connection = connection
            self.watch(connection, select.EPOLLIN)
        else:
            self.nic.explain(f"refused process {pid}: another guest has the interface")
            connection.close()

    def deliver(self, burst: Burst) -> None:
        if self.connection is None:
            self.nic.adapter.drop(burst, f"no guest runs on {self.nic.port}")
        else:
            self.nic.receive(burst)
            self.wake()

    def wake(self) -> None:
        self.loop.scheduler.later(self)

    def run(self) -> None:
        if (connection := self.connection) is None:
            return
        try:
            self.watch(connection, self.read_frames(connection) | self.write_frames(connection))
        except ConnectionError as error:
            if error.errno is None and str(error):
                self.nic.explain(f"dropped QEMU: {error}")
            self.close()

    def read_frames(self, connection: socket.socket) -> int:
        """Like `write_frames`, it returns the events of the socket for which it waits."""
        if self.whole_frame_length() is None:
            with suppress(BlockingIOError):
                if not (data := connection.recv(READ_SIZE)):
                    raise ConnectionError
                self.received += data
        for _ in range(FRAMES_PER_TURN):
            if (length := self.whole_frame_length()) is None:
                return select.EPOLLIN
            if not self.nic.may_send(self, length):
                return 0
            frame = bytes(self.received[LENGTH.size : LENGTH.size + length])
            del self.received[: LENGTH.size + length]
            self.nic.send(frame)
        self.wake()
        return 0

    def whole_frame_length(self) -> int | None:
        """The length of the next frame, or None if not all of it has been read."""
        if len(self.received) < LENGTH.size:
            return None
        length: int = LENGTH.unpack_from(self.received)[0]
        if length > MAX_LENGTH:
            raise ConnectionError(f"it announced a frame of {length} bytes")
        return length if LENGTH.size + length <= len(self.received) else None

    def write_frames(self, connection: socket.socket) -> int:
        if not self.unsent:
            for frame in self.nic.take_frames(FRAMES_PER_TURN):
                self.unsent += LENGTH.pack(len(frame)) + frame
        if self.unsent:
            with suppress(BlockingIOError):
                del self.unsent[: connection.send(self.unsent)]
        return select.EPOLLOUT if self.unsent or self.nic.arrivals else 0

    def watch(self, connection: socket.socket, events: int) -> None:
        """epoll reports a hang-up even if asked for no event, so such a socket is not watched at all."""
        if not events:
            self.loop.unwatch(connection.fileno())
        elif events != self.events:
            self.loop.watch(connection.fileno(), self.wake, events)
        self.events = events

    def close(self) -> None:
        if self.connection is not None:
            self.watch(self.connection, 0)
            self.connection.close()
        self.connection = None
        self.nic.port.egress.forget((self,))
        for buffer in (self.nic, self.received, self.unsent):
            buffer.clear()
