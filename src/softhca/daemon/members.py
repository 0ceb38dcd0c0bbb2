"""The commands that share a fabric with `--listen`. softhca/api/sharing.py says how they find it.

One of them is the daemon's owner, as in any fabric: the daemon's standard input and output lead to it, and
its standard error is the daemon's. The others are *members*. A member connects to a socket in the fabric's
folder, sends its standard error, and gets the fabric's options. It leaves as an owner does, by writing
anything or by ending, and gets a last report.

When the owner leaves, the oldest member becomes the owner. The daemon then has no descriptor of the command
that has left, which matters because a launcher waits for the end of each rank's output. The fabric ends when
an owner leaves and there is no member.
"""

import json
import os
import socket
import sys
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from softhca.api.folder import MEMBER_SOCKET
from softhca.api.options import Options
from softhca.daemon.internal_errors import InternalErrors
from softhca.daemon.listener import Acceptor, Listener
from softhca.daemon.log import StderrHandler
from softhca.loop import Loop


def tell(descriptor: int, **fields: object) -> None:
    """Sends a report without waiting. Its reader may have gone."""
    with suppress(OSError):
        os.set_blocking(descriptor, False)
        os.write(descriptor, json.dumps(fields).encode() + b"\n")


class Members:
    def __init__(
        self,
        loop: Loop,
        options: Options,
        folder: Path,
        announcement: int,
        errors: InternalErrors,
        log: StderrHandler,
    ) -> None:
        self.loop = loop
        self.options = options
        self.folder = folder
        self.errors = errors
        self.log = log
        self.arriving: set[socket.socket] = set()
        self.stderr_of: dict[socket.socket, int] = {}
        """The members' connections, oldest first."""
        # We use a copy, so that the announcement itself lasts until the process has exited.
        self.listeners = [
            Acceptor(loop, socket.socket(fileno=os.dup(announcement)), self.announce),
            Listener(loop, folder / MEMBER_SOCKET, socket.SOCK_STREAM, self.admit),
        ]
        # This replaces the handler that would stop the fabric.
        loop.watch(sys.stdin.fileno(), self.on_owner_left)

    def close(self) -> None:
        """The fabric is ending, so commands that come from here on must wait and start the next one."""
        while self.listeners:
            self.listeners.pop().close()
        for connection in (*self.arriving, *self.stderr_of):
            self.loop.unwatch(connection.fileno())
        while self.arriving:
            self.arriving.pop().close()

    def announce(self, caller: socket.socket, pid: int) -> None:
        with caller, suppress(OSError):
            caller.send(os.fsencode(self.folder))

    def admit(self, connection: socket.socket, pid: int) -> None:
        self.arriving.add(connection)
        self.loop.watch(connection.fileno(), partial(self.welcome, connection, pid))

    def welcome(self, connection: socket.socket, pid: int) -> None:
        self.arriving.remove(connection)
        descriptors: list[int] = []
        with suppress(OSError):
            descriptors = socket.recv_fds(connection, 1, 1)[1]
        if not descriptors:
            self.loop.unwatch(connection.fileno())
            connection.close()
            return
        self.stderr_of[connection] = descriptors[0]
        self.loop.watch(connection.fileno(), partial(self.on_member_left, connection))
        tell(connection.fileno(), options=asdict(self.options))
        # A launcher may bind each rank to a core. The daemon works for all ranks, so it may use all of those.
        with suppress(OSError):
            os.sched_setaffinity(0, os.sched_getaffinity(0) | os.sched_getaffinity(pid))

    def remove(self, connection: socket.socket) -> None:
        self.loop.unwatch(connection.fileno())
        os.close(self.stderr_of.pop(connection))
        connection.close()

    def say_goodbye(self, descriptor: int) -> None:
        tell(descriptor, error=None, internal_errors=self.errors.describe(), goes_on=True)

    def on_member_left(self, connection: socket.socket) -> None:
        self.say_goodbye(connection.fileno())
        self.remove(connection)

    def on_owner_left(self) -> None:
        if not self.stderr_of:
            self.close()
            self.loop.stop()
            return
        connection, stderr = next(iter(self.stderr_of.items()))
        self.log.redirect(stderr)
        self.say_goodbye(sys.stdout.fileno())
        self.loop.unwatch(sys.stdin.fileno())
        connection.setblocking(True)
        for stream in (sys.stdin, sys.stdout):
            os.dup2(connection.fileno(), stream.fileno())
        self.remove(connection)
        self.loop.watch(sys.stdin.fileno(), self.on_owner_left)

    def send_last_report(self) -> None:
        """A fabric that a signal or `softhca down` has stopped may still have members."""
        for connection in self.stderr_of:
            tell(connection.fileno(), error=self.errors.shortage, internal_errors=self.errors.describe())
