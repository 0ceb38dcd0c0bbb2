"""The daemon's end of one socket of the shim. It reads requests, and sends the reply to each."""

import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from errno import EIO
from select import POLLHUP, poll

from softhca.host.protocol import (
    MAX_DESCRIPTORS,
    MAX_MESSAGE,
    UNANSWERED,
    ReplyHeader,
    RequestHeader,
    ShimReply,
    ShimRequest,
)
from softhca.loop import Loop
from softhca.scheduler import Task, TaskQueue
from softhca.verbs.errors import VerbError


class Session(ABC):
    """What a connection serves: a process as a whole, or its use of one device file."""

    def task_queue(self) -> TaskQueue | None:
        """The task queue in which a new request waits for its turn. With None it is served at once."""
        return None

    @abstractmethod
    def serve(self, request: ShimRequest, reply: ShimReply) -> None:
        """Fills in the reply, or raises VerbError."""

    @abstractmethod
    def take_steps(self) -> bytes:
        """Steps that go with the next reply, whether its request has succeeded or not."""

    @abstractmethod
    def close(self) -> None: ...


class ShimConnection(Task):
    """A socket to the shim. As a task, it serves one request, or sends a reply that was held back.

    It ends when every process that has the other end has closed it, or when one breaks the protocol. `begin`
    makes its session from the first request and the descriptors that came with it.
    """

    def __init__(
        self,
        loop: Loop,
        client: socket.socket,
        begin: Callable[["ShimConnection", ShimRequest, list[int], ShimReply], Session],
        on_close: Callable[[], None],
    ) -> None:
        super().__init__()
        self.loop = loop
        self.client = client
        self.begin = begin
        self.on_close = on_close
        self.session: Session | None = None
        self.held_reply: ShimReply | None = None
        self.is_open = True
        loop.watch(client.fileno(), self.wake)

    def has_hung_up(self) -> bool:
        """Whether the other end is closed, even if the event loop has not reported that yet."""
        probe = poll()
        probe.register(self.client, POLLHUP)
        return bool(probe.poll(0))

    def wake(self) -> None:
        task_queue = None if self.session is None else self.session.task_queue()
        if task_queue is None:
            self.run()
        else:
            self.loop.scheduler.enqueue(self, task_queue)
        self.loop.expect_requests()

    def run(self) -> None:
        if self.held_reply is not None:
            self.send_when_due(self.held_reply)
            return
        descriptors: list[int] = []
        try:
            if self.session is None:
                message, descriptors, _, _ = socket.recv_fds(self.client, MAX_MESSAGE, MAX_DESCRIPTORS)
            else:
                message = self.client.recv(MAX_MESSAGE)
        except BlockingIOError:
            return
        except ConnectionError:
            message = b""
        try:
            self.answer(message, descriptors)
        finally:
            for descriptor in descriptors:  # The session has removed those that it keeps.
                os.close(descriptor)

    def answer(self, message: bytes, descriptors: list[int]) -> None:
        if len(message) < RequestHeader.SIZE:
            self.close()
            return
        header, reply = RequestHeader.parse(message), ShimReply()
        request = ShimRequest(header.kind, header.value, message[RequestHeader.SIZE :])
        error = 0
        try:
            if self.session is None:
                self.session = self.begin(self, request, descriptors, reply)
            else:
                self.session.serve(request, reply)
        except VerbError as failure:
            error = failure.errno
        except Exception as bug:
            self.loop.scheduler.on_internal_error(bug)
            error = EIO
        if request.kind in UNANSWERED and self.session is not None:
            return
        if error:
            self.send(reply, error)
        else:
            self.send_when_due(reply)

    def send_when_due(self, reply: ShimReply) -> None:
        """Sends the reply, or queues this task again while the reply has to wait for other tasks."""
        task_queue = None if reply.awaited_queue is None else reply.awaited_queue()
        self.held_reply = None if task_queue is None else reply
        if task_queue is None:
            self.send(reply, 0)
        else:
            self.loop.scheduler.enqueue(self, task_queue)

    def send(self, reply: ShimReply, error: int) -> None:
        steps = b"" if self.session is None else self.session.take_steps()
        message = [bytes(ReplyHeader(error=error)), steps, b"" if error else bytes(reply.steps)]
        try:
            if reply.descriptors and not error:
                socket.send_fds(self.client, message, reply.descriptors)
            else:
                self.client.sendmsg(message)
        except OSError:
            # The shim reads each reply before it asks again, so its socket is never full. This client has
            # either died or is not the shim.
            self.close()
        for descriptor in reply.close_after_sending:
            os.close(descriptor)

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self.loop.scheduler.forget((self,))
        self.loop.unwatch(self.client.fileno())
        try:
            if self.session is not None:
                self.session.close()
            self.on_close()
        finally:
            self.client.close()
