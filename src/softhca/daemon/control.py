"""The control socket, which serves the command line and the Python API.

A client sends one line of JSON, `[name, arguments]`. It gets one object, with a `result` or an `error`, and
then the connection is closed.
"""

import json
import select
import socket
from collections.abc import Callable, Mapping
from typing import Any

from softhca.loop import Loop
from softhca.support.errors import FabricError
from softhca.support.shortages import describe_failure

MAX_REQUEST = 65536


class ControlConnection:
    def __init__(self, loop: Loop, client: socket.socket, requests: Mapping[str, Callable[..., Any]]) -> None:
        self.loop = loop
        self.client = client
        self.requests = requests
        self.received = b""
        self.unsent = memoryview(b"")
        loop.watch(client.fileno(), self.receive)

    def receive(self) -> None:
        try:
            data = self.client.recv(MAX_REQUEST)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        self.received += data
        if not data or len(self.received) > MAX_REQUEST:
            self.close()
        elif self.received.endswith(b"\n"):
            self.loop.watch(self.client.fileno(), self.send, select.EPOLLOUT)
            self.unsent = memoryview(json.dumps(self.answer()).encode())

    def answer(self) -> dict[str, Any]:
        try:
            name, arguments = json.loads(self.received)
            handler = self.requests[name]
        except (ValueError, TypeError, KeyError):
            return {"error": "the fabric does not know this request; is it of another version of softhca?"}
        try:
            return {"result": handler(**arguments)}
        except FabricError as error:
            return {"error": str(error)}
        except OSError as error:
            return {"error": describe_failure(error)}

    def send(self) -> None:
        try:
            self.unsent = self.unsent[self.client.send(self.unsent) :]
        except BlockingIOError:
            return
        except ConnectionError:
            self.unsent = memoryview(b"")
        if not self.unsent:
            self.close()

    def close(self) -> None:
        self.loop.unwatch(self.client.fileno())
        self.client.close()
