"""Serves a card over vfio-user on a Unix socket, to one QEMU at a time."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from errno import EINVAL

from softhca.adapters.infinihost.card import Card
from softhca.loop import Loop
from softhca.vm.device import VfioDevice
from softhca.vm.protocol import (
    MAX_DESCRIPTORS,
    MAX_MESSAGE,
    TYPE_MASK,
    Header,
    HeaderFlags,
    VfioCommand,
    VfioError,
)

READ_SIZE = 16384
COMMAND_NAMES = {command.value: command.name for command in VfioCommand}


class VfioConnection:
    """Splits one QEMU's stream into messages, and replies to each.

    File descriptors arrive with the first byte of their message, and the kernel ends a read after the data
    that carried them. So they belong to the last message of that read.
    """

    def __init__(self, server: "CardServer", connection: socket.socket) -> None:
        self.server = server
        self.connection = connection
        self.device = VfioDevice(server.card, server.loop)
        self.received = b""
        self.descriptors: list[int] = []
        server.loop.watch(connection.fileno(), self.receive)

    def receive(self) -> None:
        try:
            self.read_messages()
        except BlockingIOError:
            pass
        except ConnectionError as error:
            self.server.disconnect(str(error) if error.errno is None else "")

    def read_messages(self) -> None:
        data, descriptors, _, _ = socket.recv_fds(self.connection, READ_SIZE, MAX_DESCRIPTORS)
        self.descriptors += descriptors
        if not data or len(self.descriptors) > MAX_DESCRIPTORS:
            raise ConnectionError("it sent too many descriptors" if data else "")
        data, start = self.received + data, 0
        while len(data) - start >= Header.SIZE:
            header = Header.parse(data[start : start + Header.SIZE])
            end = start + header.length
            if not Header.SIZE <= header.length <= MAX_MESSAGE or header.flags & TYPE_MASK:
                raise ConnectionError(f"it sent no vfio-user command: {header}")
            if end > len(data):
                break
            self.answer(header, data[start + Header.SIZE : end], is_last=end == len(data))
            start = end
        self.received = data[start:]

    def answer(self, header: Header, body: bytes, is_last: bool) -> None:
        descriptors, self.descriptors = (self.descriptors, []) if is_last else ([], self.descriptors)
        reply = Header(identity=header.identity, command=header.command, flags=HeaderFlags.REPLY)
        try:
            body = self.device.answer(header.command, body, descriptors)
        except (VfioError, OSError) as error:
            if str(error):
                name = COMMAND_NAMES.get(header.command, f"command {header.command}")
                self.server.explain(f"refused {name} from QEMU: {error}")
            body, reply.error, reply.flags = b"", error.errno or EINVAL, HeaderFlags.REPLY | HeaderFlags.ERROR
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        if not header.flags & HeaderFlags.NO_REPLY:
            reply.length = Header.SIZE + len(body)
            with suppress(BlockingIOError):
                if self.connection.send(bytes(reply) + body) == reply.length:
                    return
            raise ConnectionError("it does not read its replies")

    def close(self) -> None:
        self.server.loop.unwatch(self.connection.fileno())
        self.connection.close()
        for descriptor in self.descriptors:
            os.close(descriptor)
        self.device.close()


class CardServer:
    def __init__(self, loop: Loop, card: Card, explain: Callable[[str], None]) -> None:
        self.loop = loop
        self.card = card
        self.explain = explain
        self.client: VfioConnection | None = None

    def admit(self, connection: socket.socket, pid: int) -> None:
        if self.client is not None:
            self.client.receive()  # Its end of file may be waiting, unread.
        if self.client is None:
            self.client = VfioConnection(self, connection)
        else:
            self.explain(f"refused process {pid}: another guest has the card")
            connection.close()

    def disconnect(self, reason: str = "") -> None:
        """Closes the connection and resets the card, which takes its links down."""
        if reason:
            self.explain(f"dropped QEMU: {reason}")
        client, self.client = self.client, None
        if client is not None:
            client.close()

    def close(self) -> None:
        self.disconnect()
        self.card.reset()
