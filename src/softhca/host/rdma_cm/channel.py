"""An event channel: the queue of events of one open rdma_cm device.

Programs wait for events with `poll` or `epoll`, so their descriptor is one end of a socket pair. It holds one
byte, the flag, while any event is queued. The events themselves are fetched with a command.
"""

import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from softhca.host.rdma_cm.abi import RdmaCmEventType
from softhca.scheduler import MILLISECOND, Scheduler

FLAG = b"!"
WAKING_TIME = 50 * MILLISECOND  # On a busy machine, a thread may take this long to read an event.


class UcmObject:
    """An id, or a membership of a multicast group: a program has a handle for it, and gets its events."""

    def __init__(self, handle: int, user_handle: int) -> None:
        self.handle = handle
        """The number by which the program names it in commands."""
        self.user_handle = user_handle
        """The value by which events name it to the program."""
        self.events_read = 0
        """When it is destroyed, librdmacm waits until the program has acknowledged this many events."""


Id = TypeVar("Id", bound=UcmObject)


@dataclass(frozen=True)
class RdmaCmEvent(Generic[Id]):
    owner: Id
    type: RdmaCmEventType
    status: int = 0
    parameters: bytes = b""
    new_id: Id | None = None
    """The id that a CONNECT_REQUEST announces. The owner is then the listener."""
    membership: UcmObject | None = None


class RdmaEventChannel(Generic[Id]):
    def __init__(self, scheduler: Scheduler, pid: int, family: int) -> None:
        self.scheduler = scheduler
        self.posted_at = 0
        self.pid = pid
        """The process that has used the channel last."""
        self.family = family
        """A number that is the same for the channels of a process and of the children that it forks."""
        self.daemons_end, self.programs_end = socket.socketpair()
        self.events: deque[RdmaCmEvent[Id]] = deque()
        self.ids: set[Id] = set()

    def close(self) -> None:
        self.daemons_end.close()
        self.programs_end.close()

    def post(self, event: RdmaCmEvent[Id]) -> None:
        """Each event writes a new flag and removes the old one, so that edge-triggered epoll sees it too."""
        with suppress(OSError):  # The program may have shut its end down.
            self.daemons_end.send(FLAG, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        if self.events:
            self.remove_flag()
        self.events.append(event)
        self.posted_at = self.scheduler.now

    def has_new_event_only_for(self, owner: Id) -> bool:
        """Whether a thread may have just seen the flag, and would find nothing if this id were destroyed."""
        is_new = self.scheduler.now - self.posted_at < WAKING_TIME
        return is_new and bool(self.events) and all(event.owner is owner for event in self.events)

    def remove_flag(self) -> None:
        with suppress(OSError):  # The program may have read the flag itself.
            self.programs_end.recv(len(FLAG), socket.MSG_DONTWAIT)

    def take(self) -> RdmaCmEvent[Id] | None:
        if len(self.events) == 1:
            self.remove_flag()
        return self.events.popleft() if self.events else None

    def withdraw(self, matches: Callable[[RdmaCmEvent[Id]], bool]) -> list[RdmaCmEvent[Id]]:
        """Removes the unread events that match, and returns them."""
        withdrawn = list(filter(matches, self.events))
        if withdrawn:
            self.events = deque(event for event in self.events if not matches(event))
            if not self.events:
                self.remove_flag()
        return withdrawn
