"""A device that a program has opened.

As in Linux, it stays open until the last descriptor for it is closed, and a forked child has its own copies
of those. A child that gives a command first connects anew, and names the device by its token. So the daemon
knows which process asks, and whose memory a region is in.
"""

import os
import select
from collections.abc import Callable
from errno import ENOTTY, errorcode
from typing import TYPE_CHECKING

from softhca.host.connection import Connection, Session
from softhca.host.node import CM_DEVICE, Host
from softhca.host.process import Process
from softhca.host.protocol import IoctlRequest, Reply, Request, RequestKind, StepKind, wrong_version
from softhca.host.stream import StreamFile
from softhca.host.uverbs.caller import Caller
from softhca.host.uverbs.dispatch import execute
from softhca.host.uverbs.file import VerbsFile
from softhca.loop import Loop
from softhca.scheduler import Lane
from softhca.verbs.errors import VerbError

if TYPE_CHECKING:
    from softhca.host.rdma_cm.file import CmFile


class OpenDevice:
    """Exactly one of `file`, `stream` and `cm` is set."""

    def __init__(self, loop: Loop, host: Host, name: str, process: Process, reply: Reply) -> None:
        self.loop = loop
        self.host = host
        self.pid = process.pid
        """Of the process that has used it last."""
        self.connections: set[Connection] = set()
        self.on_close: Callable[[], object] | None = None
        self.file: VerbsFile | None = None
        self.stream: StreamFile | None = None
        self.cm: CmFile | None = None
        if name in host.streams:
            self.open_stream(name, reply)
        elif name == CM_DEVICE:
            self.open_cm(process, reply)
        else:
            self.open_verbs(name, reply)

    def open_stream(self, name: str, reply: Reply) -> None:
        device, open_file = self.host.streams[name]
        self.stream = open_file(self.loop)
        self.host.connections[self] = device
        reply.add(StepKind.STREAM, 0)
        reply.gifts.append(self.stream.programs_end.detach())
        reply.descriptors += reply.gifts

    def open_cm(self, process: Process, reply: Reply) -> None:
        from softhca.host.rdma_cm.file import CmFile

        self.cm = CmFile(self.host.start_cm(), process)
        self.host.connections[self] = None
        reply.add(StepKind.CHANNEL, 0)
        reply.descriptors.append(self.cm.channel.theirs.fileno())

    def open_verbs(self, name: str, reply: Reply) -> None:
        self.kick = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        try:
            self.file = VerbsFile(self.loop, self.host, self.host.devices[name], self.is_in_use)
        except BaseException:
            os.close(self.kick)
            raise
        self.host.connections[self] = self.file.device
        # Edge-triggered, so that the counter never has to be read.
        self.loop.watch(self.kick, self.file.doorbells.wake, select.EPOLLIN | select.EPOLLET)
        reply.add(StepKind.DOORBELLS, self.file.doorbell_offset)
        reply.descriptors += [self.file.shared.memfd, self.kick]

    def is_in_use(self) -> bool:
        return not all(connection.has_hung_up() for connection in self.connections)

    def close(self) -> None:
        """Takes the device away from all processes that have it."""
        for connection in list(self.connections):
            connection.close()

    def release(self) -> None:
        del self.host.connections[self]
        if self.on_close is not None:
            self.on_close()
        if self.file is not None:
            self.loop.unwatch(self.kick)
            os.close(self.kick)
        if file := self.file or self.stream or self.cm:
            file.close()


class DeviceSession(Session):
    """One process's connection to an open device."""

    def __init__(self, connection: Connection, device: OpenDevice, process: Process) -> None:
        self.connection = connection
        self.device = device
        self.process = process
        self.caller = None if device.file is None else Caller(device.file, process)
        device.connections.add(connection)
        process.device_connections.add(connection)

    def lane(self) -> Lane | None:
        """Hardware would have seen the earlier doorbells first, so a command waits behind their work."""
        file, loop = self.device.file, self.device.loop
        if file is None:
            return None
        loop.look_at_sources(loop.scheduler.now)
        file.doorbells.fetch()
        return file.doorbells.lane

    def serve(self, request: Request, reply: Reply) -> None:
        self.device.pid = self.process.pid
        if self.device.stream is not None:
            self.control(self.device.stream, request, reply)
        elif self.device.cm is not None:
            self.device.cm.execute(self.process, request.data, reply)
        elif self.caller is not None and request.kind == RequestKind.INSTALLED:
            self.caller.installed(request.value)
        elif self.caller is not None and request.kind == RequestKind.WRITE:
            self.caller.populated = request.value
            execute(self.caller, request.data, reply)

    def control(self, stream: StreamFile, request: Request, reply: Reply) -> None:
        if request.kind != RequestKind.IOCTL:
            raise wrong_version()
        call = request.parse(IoctlRequest)
        stream.drain()
        try:
            reply.add(StepKind.COPY, call.address, stream.ioctl(call.request, call.argument))
        except VerbError as error:
            if error.errno != ENOTTY:
                self.device.host.explain(f"process {self.process.pid}: {errorcode[error.errno]}: {error}")
            raise

    def take_steps(self) -> bytes:
        if self.caller is None:
            return b""
        own, self.caller.steps = self.caller.steps, Reply()
        return self.process.take_steps() + own.steps

    def close(self) -> None:
        self.process.device_connections.remove(self.connection)
        self.device.connections.remove(self.connection)
        if not self.device.connections:
            self.device.release()
