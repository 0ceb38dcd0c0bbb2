"""Admits the sockets of the programs that use a fabric.

The first request on a socket says what it is for. INTRODUCE makes it the connection of a process as a whole.
OPEN makes it that of a device file, either a new one or one that was inherited through a fork. SOCKET
only asks for another socket (see sockets.py).
"""

import os
import socket
from collections.abc import Callable
from errno import EIO, ENODEV, ENOMEM
from functools import partial
from random import SystemRandom

from softhca.host.connection import Session, ShimConnection
from softhca.host.node import Host
from softhca.host.open_device import DeviceSession, OpenDevice
from softhca.host.process import Process
from softhca.host.protocol import (
    PROTOCOL_VERSION,
    Greeting,
    RequestKind,
    ShimReply,
    ShimRequest,
    SocketRequest,
    StepKind,
    wrong_version,
)
from softhca.host.sockets import SocketSession
from softhca.loop import Loop
from softhca.support.shortages import cause_of
from softhca.verbs.errors import VerbError
from softhca.wire.layout import U64_LIMIT

FIRST_REQUESTS = (RequestKind.INTRODUCE, RequestKind.OPEN, RequestKind.SOCKET)
UNKNOWN_PID = -1
PID_LIMIT = 1 << 22  # PID_MAX_LIMIT in Linux


class Programs:
    def __init__(
        self, loop: Loop, find_host: Callable[[str], Host | None], on_close: Callable[[], None]
    ) -> None:
        """`on_close` is called whenever a connection has ended."""
        self.loop = loop
        self.find_host = find_host
        self.on_close = on_close
        self.wrap_session: Callable[[Session, Host, ShimReply], Session] = lambda session, *_: session
        """The sanitizer replaces this, to stand between the shim and each process or device file."""
        self.processes: dict[tuple[int, int], Process] = {}
        """By pid and guard page, because a pid stays the same when an exec replaces the address space."""
        self.devices: dict[int, OpenDevice] = {}
        """By the random token with which a forked child names a file that it has inherited."""

    def admit(self, client: socket.socket, pid: int) -> ShimConnection:
        return ShimConnection(self.loop, client, partial(self.begin, pid), self.on_close)

    def begin(
        self,
        pid: int,
        connection: ShimConnection,
        request: ShimRequest,
        descriptors: list[int],
        reply: ShimReply,
    ) -> Session:
        if request.kind not in FIRST_REQUESTS or request.value != PROTOCOL_VERSION:
            raise wrong_version()
        if request.kind == RequestKind.SOCKET:
            return self.make_socket(pid, request.parse(SocketRequest), reply)
        greeting = request.parse(Greeting)
        node, _, name = os.fsdecode(greeting.path.rstrip(b"\0")).rpartition("/")
        host = self.require_host(node)
        if pid == UNKNOWN_PID:
            # The kernel cannot name the client, so we take its word. A false pid gives no access to another
            # process, unless the client also guesses the random address of that one's guard page.
            pid = greeting.pid % PID_LIMIT
        key = (pid, greeting.guard)
        try:
            if request.kind == RequestKind.INTRODUCE:
                new = self.add_process(key, partial(Process, connection, pid, greeting, descriptors, reply))
                return self.wrap_session(new, host, reply)
            if (process := self.processes.get(key)) is None:
                raise VerbError(EIO, "the process has not introduced itself")
            device = (
                self.inherited(greeting.token) if greeting.token else self.open(host, name, process, reply)
            )
        except OSError as error:
            host.explain(f"process {pid} cannot open a device: in the fabric's daemon, {cause_of(error)}")
            raise VerbError(ENOMEM, str(error)) from None
        return self.wrap_session(DeviceSession(connection, device, process, descriptors), host, reply)

    def require_host(self, node: str) -> Host:
        if (host := self.find_host(node)) is None:
            raise VerbError(ENODEV, "no such node")
        return host

    def make_socket(self, pid: int, request: SocketRequest, reply: ShimReply) -> Session:
        host = self.require_host(os.fsdecode(request.node.rstrip(b"\0")))
        try:
            return SocketSession(self.loop, host, request.pid if pid == UNKNOWN_PID else pid, request, reply)
        except OSError as error:
            raise VerbError(error.errno or ENOMEM, cause_of(error)) from None

    def add_process(self, key: tuple[int, int], create: Callable[[], Process]) -> Process:
        if key in self.processes:  # The program has closed the old socket with a raw system call.
            self.processes[key].connection.close()
        process = self.processes[key] = create()
        process.on_close = partial(self.processes.pop, key)
        return process

    def inherited(self, token: int) -> OpenDevice:
        if token not in self.devices:
            raise VerbError(EIO, "the device has been reset since the fork")
        return self.devices[token]

    def open(self, host: Host, name: str, process: Process, reply: ShimReply) -> OpenDevice:
        device = host.open(name, process, reply)
        token = SystemRandom().randrange(1, U64_LIMIT)
        self.devices[token] = device
        device.on_release.append(partial(self.devices.pop, token))
        reply.add(StepKind.TOKEN, token)
        return device
