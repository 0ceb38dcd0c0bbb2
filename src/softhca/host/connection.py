"""The daemon's end of one device that a program has open."""

import os
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from errno import EIO, ENODEV, ENOMEM, ENOTTY, EPROTO, errorcode
from typing import TYPE_CHECKING

from softhca.host.node import CM_DEVICE, Host
from softhca.host.process import Process
from softhca.host.protocol import (
    MAX_MESSAGE,
    PROTOCOL_VERSION,
    Greeting,
    IoctlRequest,
    Reply,
    ReplyHeader,
    RequestHeader,
    RequestKind,
    StepKind,
)
from softhca.host.stream import StreamFile
from softhca.host.uverbs.dispatch import execute
from softhca.host.uverbs.file import VerbsFile
from softhca.loop import Loop
from softhca.native import open_pidfd
from softhca.scheduler import Task
from softhca.verbs.errors import VerbError

if TYPE_CHECKING:
    from softhca.host.cm.file import CmFile


class Connection(Task):
    """It ends when the program closes the device, execs, exits or breaks the protocol."""

    def __init__(
        self,
        loop: Loop,
        client: socket.socket,
        pid: int,
        find_host: Callable[[str], Host | None],
        on_close: Callable[[], None],
    ) -> None:
        super().__init__()
        self.loop = loop
        self.client = client
        self.pid = pid
        self.find_host = find_host
        self.on_close = on_close
        self.file: VerbsFile | None = None
        self.stream: StreamFile | None = None
        self.cm: CmFile | None = None
        self.host: Host | None = None
        self.descriptors: list[int] = []
        loop.watch(client.fileno(), self.wake)

    def wake(self) -> None:
        if self.file is None:
            self.run()
            return
        # Hardware would have seen these doorbells before this command, so it waits behind their work.
        self.loop.look_at_sources(self.loop.scheduler.now)
        self.file.doorbells.fetch()
        self.loop.scheduler.queue(self, self.file.doorbells.lane)
        self.loop.expect_requests()

    def run(self) -> None:
        try:
            message = self.client.recv(MAX_MESSAGE)
        except BlockingIOError:
            return
        except ConnectionError:
            message = b""
        if len(message) < RequestHeader.SIZE:
            self.close()
            return
        request = RequestHeader.parse(message)
        if request.kind == RequestKind.INSTALLED and self.file is not None:
            self.file.installed(request.value)
            return
        reply, error = Reply(), 0
        try:
            self.serve(request, message[RequestHeader.SIZE :], reply)
        except VerbError as failure:
            error = failure.errno
        except Exception as bug:
            error = EIO
            self.loop.scheduler.on_bug(bug)
        self.send(reply, error)

    def serve(self, request: RequestHeader, data: bytes, reply: Reply) -> None:
        if self.stream is not None:
            self.control(self.stream, request, data, reply)
        elif self.cm is not None:
            self.cm.execute(data, reply)
        elif self.file is None:
            self.open(request, data, reply)
        elif request.kind == RequestKind.WRITE:
            execute(self.file, data, reply)

    def control(self, stream: StreamFile, request: RequestHeader, data: bytes, reply: Reply) -> None:
        if (request.kind, len(data)) != (RequestKind.IOCTL, IoctlRequest.SIZE):
            raise VerbError(EPROTO, "the shim is of another version")
        call = IoctlRequest.parse(data)
        stream.drain()
        try:
            reply.add(StepKind.COPY, call.address, stream.ioctl(call.request, call.argument))
        except VerbError as error:
            if self.host is not None and error.errno != ENOTTY:
                self.host.explain(f"process {self.pid}: {errorcode[error.errno]}: {error}")
            raise

    def open_stream(self, host: Host, name: str, reply: Reply) -> None:
        device, open_file = host.streams[name]
        self.stream = open_file(self.loop)
        self.host, host.connections[self] = host, device
        self.watch_exit()
        reply.add(StepKind.STREAM, 0)
        reply.gifts.append(self.stream.programs_end.detach())
        reply.descriptors += reply.gifts

    def open_cm(self, host: Host, guard: int, reply: Reply) -> None:
        from softhca.host.cm.file import CmFile

        self.cm = CmFile(host.start_cm(), self.pid, guard)
        self.host, host.connections[self] = host, None
        self.watch_exit()
        reply.add(StepKind.CHANNEL, 0)
        reply.descriptors.append(self.cm.channel.theirs.fileno())

    def open(self, request: RequestHeader, data: bytes, reply: Reply) -> None:
        if (request.kind, request.value, len(data)) != (RequestKind.OPEN, PROTOCOL_VERSION, Greeting.SIZE):
            raise VerbError(EPROTO, "the shim is of another version")
        greeting = Greeting.parse(data)
        node, _, name = os.fsdecode(greeting.path.rstrip(b"\0")).rpartition("/")
        host = self.find_host(node)
        if host is None or name not in (*host.streams, *host.devices, CM_DEVICE):
            raise VerbError(ENODEV, "no such device")
        try:
            if name in host.streams:
                self.open_stream(host, name, reply)
            elif name == CM_DEVICE:
                self.open_cm(host, greeting.guard, reply)
            else:
                self.open_verbs(host, name, greeting.guard, reply)
        except OSError as error:
            host.explain(f"process {self.pid} cannot open {name}: {error.strerror}")
            raise VerbError(ENOMEM, str(error)) from None

    def open_verbs(self, host: Host, name: str, guard: int, reply: Reply) -> None:
        kick = self.own(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
        self.watch_exit()
        process = Process(self.pid, guard, self.loop)
        self.file = VerbsFile(self.loop, host, host.devices[name], process)
        self.host, host.connections[self] = host, self.file.device
        # Edge-triggered, so that the counter never has to be read.
        self.loop.watch(kick, process.doorbells.wake, select.EPOLLIN | select.EPOLLET)
        reply.descriptors += [process.memfd, kick]

    def own(self, descriptor: int) -> int:
        self.descriptors.append(descriptor)
        return descriptor

    def watch_exit(self) -> None:
        """A child made without libc's fork may hold the socket open after its parent is gone."""
        with suppress(OSError):  # the guard page protects the memory even then
            self.loop.watch(self.own(open_pidfd(self.pid)), self.close)

    def send(self, reply: Reply, error: int) -> None:
        message = [bytes(ReplyHeader(error=error)), b"" if error else bytes(reply.steps)]
        if self.file is not None:
            message.insert(1, bytes(self.file.process.steps.steps))
            self.file.process.steps = Reply()
        try:
            if reply.descriptors and not error:
                socket.send_fds(self.client, message, reply.descriptors)
            else:
                self.client.sendmsg(message)
        except OSError:  # the shim reads each reply before it asks again, so this is no shim, or a dead one
            self.close()
        for descriptor in reply.gifts:
            os.close(descriptor)

    def close(self) -> None:
        self.loop.scheduler.forget((self,))
        for descriptor in (self.client.fileno(), *self.descriptors):
            self.loop.unwatch(descriptor)
        try:
            if self.host is not None:
                del self.host.connections[self]
            if file := self.file or self.stream or self.cm:
                file.close()
            self.on_close()
        finally:
            for descriptor in self.descriptors:
                os.close(descriptor)
            self.client.close()
