"""Work queues and completion queues. An adapter subclasses them with its own format of entries.

The program fills a work queue and the adapter empties it. With a completion queue (CQ) it is the other way
round. A shared receive queue (SRQ) serves many queue pairs, so that each need not keep receives of its own.

A program that does not want to poll arms its CQ, and is then woken by one completion event. It can ask to be
woken only by a solicited completion, which is an error or a message whose sender has asked for that.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import final

from softhca.native import U64
from softhca.scheduler import Task
from softhca.transport.codes import Event, Status
from softhca.transport.work import Completion, SendWqe, Wqe


class Arming(Enum):
    DISARMED = auto()
    SOLICITED = auto()
    ANY = auto()


class SendQueue:
    def fetch(self) -> SendWqe | None:
        """Takes a private copy of the next posted request."""
        raise NotImplementedError

    def retire(self, wqe: SendWqe) -> None:
        """The oldest fetched request is finished, so its slot is free."""

    def reset(self) -> None:
        """Drops what is posted."""


class ReceiveQueue:
    """A QP's own receive queue or, with `is_shared`, an SRQ. `pd` is the domain of its buffers."""

    def __init__(self, pd: int, is_shared: bool) -> None:
        self.pd = pd
        self.is_shared = is_shared
        self.limit = 0  # An SRQ raises one event when fewer receives than this are left.
        self.on_event: Callable[[Event], None] | None = None

    def fetch(self) -> Wqe | None:
        raise NotImplementedError

    def posted(self) -> int:
        raise NotImplementedError

    def peek_all(self) -> list[Wqe]:
        """Copies of the posted receives, which stay in the queue."""
        raise NotImplementedError

    def reset(self) -> None:
        """Drops what is posted."""

    def take(self) -> Wqe | None:
        wqe = self.fetch()
        if wqe is not None and self.limit and self.posted() < self.limit:
            self.limit = 0
            if self.on_event is not None:
                self.on_event(Event.SRQ_LIMIT_REACHED)
        return wqe


@final
class NoSendQueue(SendQueue):
    """Stands in for the send queue of a QP that only receives."""

    def fetch(self) -> SendWqe | None:
        return None


@final
class NoReceiveQueue(ReceiveQueue):
    """Stands in for the receive queue of a QP that only sends, or whose messages name their own."""

    def fetch(self) -> Wqe | None:
        return None

    def posted(self) -> int:
        return 0

    def peek_all(self) -> list[Wqe]:
        return []


class CqChoices:
    """The points at which a CQ may make another legal choice than a ConnectX's. awkward/ makes them."""

    def hold(self, cq: CompletionQueue, completion: Completion, on_overrun: Task) -> bool:
        """Whether it keeps this completion, to add it later. If the CQ then overruns, it runs the task."""
        raise NotImplementedError

    def release(self) -> None:
        """Adds the completions that it has kept."""
        raise NotImplementedError

    def on_stored(self, cq: CompletionQueue) -> None:
        """The program can see a new entry, and the CQ is about to decide on an event for it."""
        raise NotImplementedError

    def notifies_at_arming(self, newest: int, has_unreported_entry: bool) -> bool:
        """`newest` is the number of the latest entry of the kind for which the CQ has been armed."""
        raise NotImplementedError


class CompletionQueue:
    def __init__(self) -> None:
        self.choices: CqChoices | None = None
        self.arming = Arming.DISARMED
        self.is_overrun = False
        # Entries are numbered from 1, and the numbers do not wrap.
        self.newest = 0
        self.newest_solicited = 0
        self.newest_notified = 0
        self.on_completion: Callable[[], None] | None = None
        self.on_event: Callable[[Event], None] | None = None

    def store(self, completion: Completion) -> bool:
        """Writes an entry. Returns False if there is no room."""
        raise NotImplementedError

    def name_request(self, what: str, wr_id: U64) -> str:
        """How an explanation refers to a request that completes here."""
        return f"{what} (wr_id {wr_id:#x})"

    def unpolled(self) -> int:
        raise NotImplementedError

    def inspect(self) -> int | None:
        """How many completions the program would get if it polled now, or None if the adapter cannot know.

        It also brings `arming` up to date. It may be slow, since only `status` and explanations use it.
        """
        return self.unpolled()

    def takes(self, completion: Completion) -> bool:
        """Whether this completion gets an entry. Some drivers make certain completions by themselves."""
        return True

    def notice_arming(self) -> None:
        """An adapter that learns late of a program's arming catches up with it."""

    def release_late_entries(self) -> None:
        if self.choices is not None:
            self.choices.release()

    def arm(self, solicited_only: bool) -> None:
        """Asks for one event. An entry that is neither polled nor covered by an event raises it at once.

        The specification promises an event only for later entries. Mellanox's adapters do more, and programs
        such as UCX rely on it: they poll until the CQ is empty, arm it, and sleep without polling again.
        """
        self.arm_with(self.unpolled(), solicited_only)

    def arm_with(self, unpolled: int, solicited_only: bool) -> None:
        """`unpolled` counts the entries that the program had not polled when it armed the queue."""
        if self.arming is not Arming.ANY:
            self.arming = Arming.SOLICITED if solicited_only else Arming.ANY
        wanted: int = self.newest_solicited if solicited_only else self.newest
        is_due: bool = wanted > max(self.newest - unpolled, self.newest_notified)
        if self.choices is not None:
            is_due = self.choices.notifies_at_arming(wanted, is_due)
        if is_due:
            self.notify()

    def add(self, completion: Completion) -> bool:
        """Returns False once the queue has overrun, which is final (IBA 11.6.3.2)."""
        if self.is_overrun:
            return False
        if not self.takes(completion):
            return True
        if not self.store(completion):
            self.overrun()
            return False
        self.newest += 1
        is_solicited: bool = completion.solicited or completion.status is not Status.SUCCESS
        if is_solicited:
            self.newest_solicited = self.newest
        if self.choices is not None:
            self.choices.on_stored(self)
        if self.arming is Arming.ANY or (self.arming is Arming.SOLICITED and is_solicited):
            self.notify()
        return True

    def overrun(self) -> None:
        self.is_overrun = True
        if self.on_event is not None:
            self.on_event(Event.CQ_ERR)

    def notify(self) -> None:
        self.arming = Arming.DISARMED
        self.newest_notified = self.newest
        if self.on_completion is not None:
            self.on_completion()
