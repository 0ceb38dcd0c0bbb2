"""The daemon's listening sockets. They accept only processes of the user who owns the fabric."""

import os
import socket
from collections.abc import Callable
from pathlib import Path

from softhca.api.folder import peer_of, socket_path
from softhca.host.programs import UNKNOWN_PID
from softhca.loop import Loop
from softhca.scheduler import SECOND, Timer
from softhca.support.shortages import spare_descriptors

Admit = Callable[[socket.socket, int], object]


class Acceptor:
    """Calls `admit` with each client's socket and pid. The pid comes from the kernel, or is UNKNOWN_PID."""

    def __init__(self, loop: Loop, listening: socket.socket, admit: Admit) -> None:
        self.loop = loop
        self.admit = admit
        self.socket = listening
        self.socket.setblocking(False)
        self.pause = Timer(loop.scheduler, self.watch)
        self.watch()

    def watch(self) -> None:
        self.loop.watch(self.socket.fileno(), self.accept)

    def close(self) -> None:
        self.pause.cancel()
        self.loop.unwatch(self.socket.fileno())
        self.socket.close()

    def accept(self) -> None:
        try:
            with spare_descriptors():
                client, _ = self.socket.accept()
        except OSError:  # Even the spare descriptors are in use, so the client waits, and we must not spin.
            self.loop.unwatch(self.socket.fileno())
            self.pause.start(SECOND)
            return
        pid, user = peer_of(client)
        if user != os.geteuid():
            client.close()
            return
        client.setblocking(False)
        # gVisor reports our own pid in place of the client's.
        self.admit(client, UNKNOWN_PID if pid == os.getpid() else pid)


class Listener(Acceptor):
    """Listens at a path in the fabric's folder."""

    def __init__(self, loop: Loop, path: Path, kind: int, admit: Admit) -> None:
        listening = socket.socket(socket.AF_UNIX, kind)
        with socket_path(path) as short:
            listening.bind(short)
        listening.listen(socket.SOMAXCONN)
        super().__init__(loop, listening, admit)
