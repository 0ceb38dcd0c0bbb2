"""A cluster in this process, and programs that talk to it as the shim would. Any bug raises."""

import atexit
import mmap
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from softhca.api.options import Options
from softhca.daemon.cluster import Cluster
from softhca.host import protocol
from softhca.host.programs import Programs
from softhca.host.protocol import Greeting, ReplyHeader, RequestHeader, RequestKind, StepHeader, StepKind
from softhca.loop import Loop
from softhca.sanitizer.log import FindingLog
from softhca.sanitizer.sessions import Sanitizer
from softhca.scheduler import MICROSECOND, Scheduler

ARENA_SIZE = 1 << 20
STEPS = 6  # the scheduler runs for a fixed number of steps, since a SEND may wait for a receive for ever
# An input may register the memory of this process's interpreter too, which then cannot be cleaned up.
DMA_TARGET = f"""
import ctypes, mmap, os, sys
arena = mmap.mmap(-1, {ARENA_SIZE + mmap.PAGESIZE})
print(ctypes.addressof(ctypes.c_char.from_buffer(arena)), flush=True)
sys.stdin.read()
os._exit(0)
"""


@cache
def dma_target():
    """The pid and memory of a process for DMA to reach. If that were our own, an input could overwrite us."""
    process = subprocess.Popen(
        [sys.executable, "-IS", "-c", DMA_TARGET], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    atexit.register(process.communicate)
    return process.pid, int(process.stdout.readline())


class Lab:
    def __init__(self, topology_file=None, **options):
        self.folder = tempfile.TemporaryDirectory(prefix="softhca-fuzz-")
        self.scheduler = Scheduler()
        self.loop = Loop(self.scheduler)
        self.cluster = Cluster(
            Options(**options),
            Path(self.folder.name),
            self.scheduler,
            topology_file,
        )
        self.programs = []
        self.server = Programs(self.loop, self.host, lambda: None)
        if options.get("sanitize"):
            self.findings = FindingLog(self.loop, lambda line: None, (), quiet=False)
            sanitizer = Sanitizer(
                self.findings, lambda node, device: self.cluster.find(node).adapters[device]
            )
            self.server.wrap_session = sanitizer.wrap_session

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.folder, self.loop.epoll:
            self.end_programs()

    def host(self, name):
        return self.cluster.boot(self.cluster.find(name))

    def run(self, pause=MICROSECOND):
        for _ in range(STEPS):
            self.scheduler.step(self.scheduler.now + pause)

    def open(self, node, device):
        self.programs.append(Program(self, node, device))
        return self.programs[-1]

    def end_programs(self):
        """Closes every program, and checks that none has left an object behind."""
        while self.programs:
            self.programs.pop().close()
        self.run()
        for host in self.cluster.hosts:
            assert not any(host.objects_of_programs(device) for device in host.devices.values())
            assert host.cm is None or not host.cm.ids


class Client:
    """One socket of the shim."""

    def __init__(self, lab, kind, path):
        pid, self.arena = dma_target()
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self.descriptors = []
        self.connection = lab.server.admit(theirs, pid)
        greeting = Greeting(guard=self.arena + ARENA_SIZE + len(lab.programs), path=path.encode())
        assert self.call(kind, greeting, protocol.PROTOCOL_VERSION) is not None

    def session(self):
        """The host's own, which the sanitizer may have wrapped."""
        return getattr(self.connection.session, "inner", self.connection.session)

    def call(self, kind, data, value=0):
        """Returns what the reply would copy into the program, or None after an error."""
        self.socket.send(bytes(RequestHeader(kind=kind, value=value)) + bytes(data))
        self.connection.run()
        reply, descriptors, _, _ = socket.recv_fds(self.socket, protocol.MAX_MESSAGE, 2)
        self.descriptors += descriptors
        at, copied = ReplyHeader.SIZE, b""
        while at < len(reply):
            step = StepHeader.parse(reply, at)
            at += StepHeader.SIZE
            copied += reply[at : at + step.length] * (step.kind == StepKind.COPY)
            at += step.length + -step.length % protocol.STEP_ALIGNMENT
        return None if ReplyHeader.parse(reply).error else copied

    def close(self):
        self.connection.close()
        self.socket.close()
        for descriptor in self.descriptors:
            with suppress(OSError):
                os.close(descriptor)


class Program(Client):
    """A process of its own, with one device open."""

    def __init__(self, lab, node, device):
        self.lab = lab
        self.process = Client(lab, RequestKind.INTRODUCE, f"{node}/")
        super().__init__(lab, RequestKind.OPEN, f"{node}/{device}")
        self.device = self.session().device

    def close(self):
        super().close()
        self.process.close()
        self.process.session().on_exit()
