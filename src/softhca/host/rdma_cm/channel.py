"""An event channel: events wait here, and the program's descriptor is readable while any does."""

from __future__ import annotations

import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from softhca.host.rdma_cm.abi import EventKind

if TYPE_CHECKING:
    from softhca.host.rdma_cm.identifier import Identifier
    from softhca.host.rdma_cm.multicast import Membership

FLAG = b"!"


class CmEvent(NamedTuple):
    owner: Identifier
    kind: EventKind
    status: int
    parameters: bytes
    child: Identifier | None = None
    """The new id of a connect request."""
    membership: Membership | None = None


class EventChannel:
    def __init__(self, pid: int, family: int) -> None:
        self.pid = pid
        """Of the process that has used it last."""
        self.family = family
        """The same for the channels of a process and of the children that it forks."""
        self.ours, self.theirs = socket.socketpair()
        self.events: deque[CmEvent] = deque()
        self.identifiers: set[Identifier] = set()

    def close(self) -> None:
        self.ours.close()
        self.theirs.close()

    def post(self, event: CmEvent) -> None:
        """Each event writes a new flag and takes the old one away, for those who poll by edges."""
        with suppress(OSError):  # the program has shut its end down
            self.ours.send(FLAG, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        if self.events:
            self.lower_flag()
        self.events.append(event)

    def lower_flag(self) -> None:
        with suppress(OSError):  # the program has read it
            self.theirs.recv(len(FLAG), socket.MSG_DONTWAIT)

    def take(self) -> CmEvent | None:
        if len(self.events) == 1:
            self.lower_flag()
        return self.events.popleft() if self.events else None

    def withdraw(self, matches: Callable[[CmEvent], bool]) -> list[CmEvent]:
        withdrawn = list(filter(matches, self.events))
        if withdrawn:
            self.events = deque(event for event in self.events if not matches(event))
            if not self.events:
                self.lower_flag()
        return withdrawn
