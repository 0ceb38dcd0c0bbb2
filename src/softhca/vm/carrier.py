"""Tells QEMU whether the cable of a guest's Ethernet interface is in, so that Linux sees its carrier change.

The socket for frames cannot say that. QEMU's monitor can, which takes commands in JSON (the QEMU machine
protocol, QMP). QEMU sends a greeting and replies to each command, and nothing here depends on what it says.
"""

import json
import socket
from contextlib import suppress

from softhca.fabric.port import Port
from softhca.fabric.port_states import PortState
from softhca.loop import Loop

READ_SIZE = 4096


def command(name: str, /, **arguments: object) -> bytes:
    return json.dumps({"execute": name, "arguments": arguments}).encode()


class CarrierServer:
    def __init__(self, loop: Loop, port: Port, interface: str) -> None:
        """`interface` is the id that the interface has on QEMU's command line."""
        self.loop = loop
        self.port = port
        self.interface = interface
        self.connection: socket.socket | None = None
        self.reported: bool | None = None

    def admit(self, connection: socket.socket, pid: int) -> None:
        self.receive()  # The end of file of an earlier QEMU may be waiting, unread.
        if self.connection is not None:
            connection.close()
            return
        self.connection = connection
        self.loop.watch(connection.fileno(), self.receive)
        self.send(command("qmp_capabilities"))
        self.report()

    def receive(self) -> None:
        try:
            if self.connection is not None and not self.connection.recv(READ_SIZE):
                raise ConnectionError
        except BlockingIOError:
            pass
        except ConnectionError:
            self.close()
        self.report()

    def report(self) -> None:
        """If the socket is full, the next reply from QEMU brings another try."""
        is_up = self.port.state is PortState.ACTIVE
        if is_up != self.reported and self.send(command("set_link", name=self.interface, up=is_up)):
            self.reported = is_up

    def send(self, message: bytes) -> bool:
        """A Unix socket takes so short a message whole, or not at all."""
        with suppress(BlockingIOError, ConnectionError):
            return self.connection is not None and self.connection.send(message) > 0
        return False

    def close(self) -> None:
        if self.connection is not None:
            self.loop.unwatch(self.connection.fileno())
            self.connection.close()
        self.connection = self.reported = None
