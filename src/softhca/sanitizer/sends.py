"""Stands between a queue pair (QP) and its send queue: it holds requests back, and copies their buffers."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

from softhca.native import Buffer, Transfer
from softhca.sanitizer.holding import Holds
from softhca.sanitizer.stacks import Stack
from softhca.transport.codes import Access, QpState, SendFlags, Status
from softhca.transport.keys import AccessError
from softhca.transport.qp import QueuePair
from softhca.transport.queues import Arming, SendQueue
from softhca.transport.work import SendWqe

MAX_COPIED = 64 << 20  # A QP's buffers are not compared beyond this many outstanding bytes.
MAX_HELD = 1 << 15


@dataclass(eq=False, slots=True)
class PostedSend:
    wqe: SendWqe
    stack: Stack = ()
    payload: Buffer | None = None
    """What its buffers held when it was posted."""
    copied: int = 0
    unreadiness: str = ""
    """Why the peer could not have taken it then."""
    is_announced: bool = False
    is_reported: bool = False
    reports: list[Callable[[Stack], None]] = field(default_factory=list)
    """A doorbell can come before the note that says where the request was posted. These wait for that."""

    def announce(self, stack: Stack) -> None:
        self.stack, self.is_announced = stack, True
        while self.reports:
            self.reports.pop(0)(stack)


class HeldSendQueue(SendQueue):
    def __init__(
        self,
        qp: QueuePair,
        holds: Holds,
        on_posted: Callable[[PostedSend], None],
        on_finished: Callable[[PostedSend], None],
    ) -> None:
        self.qp = qp
        self.inner = qp.queues.send
        self.holds = holds
        self.on_posted = on_posted
        self.on_finished = on_finished
        self.unfinished: dict[SendWqe, PostedSend] = {}
        self.waiting: deque[SendWqe] = deque()
        self.released = 0
        """So many of the waiting requests may go on."""
        self.copied = 0
        self.fetching = 0
        """So many of the unfinished requests are READs and atomics."""
        self.is_announced = False
        self.has_lost_track = False
        """A note has come for requests that we have not read yet, so we cannot tell where each was posted."""
        self.transfer = Transfer()

    def announce(self, stack: Stack) -> None:
        """The program has posted the newest requests from this place."""
        self.is_announced = True
        self.take_posted()
        for send in list(takewhile(lambda one: not one.is_announced, reversed(self.unfinished.values())))[
            ::-1
        ]:
            send.announce(stack)
        self.has_lost_track |= self.is_paused()

    def is_paused(self) -> bool:
        """A request that sends no packet may change keys, so what follows it is read only after it."""
        return bool(self.waiting) and (
            self.waiting[-1].kind.operation is None or len(self.waiting) >= MAX_HELD
        )

    def take_posted(self) -> None:
        if self.qp.state is not QpState.RTS:
            return
        count = 0
        while not self.is_paused():
            if (wqe := self.inner.fetch()) is None:
                self.has_lost_track = False
                break
            send = self.unfinished[wqe] = PostedSend(wqe)
            self.waiting.append(wqe)
            self.fetching += wqe.kind.fetches
            count += 1
            self.on_posted(send)
            self.copy_payload(send)
            if self.has_lost_track:
                send.announce(())
        if count:
            self.holds.hold_sends(self, count, self.is_announced)

    def copy_payload(self, send: PostedSend) -> None:
        """A fenced request waits for earlier READs, which may rightly fill its buffer."""
        wqe, qp = send.wqe, self.qp
        length = min(wqe.length, MAX_COPIED - self.copied)
        if (
            wqe.kind.fetches
            or not wqe.sges
            or send.is_reported
            or (self.fetching and wqe.flags & SendFlags.FENCE)
        ):
            return
        if wqe.status is Status.SUCCESS and length:
            wqe.join_inline()
            try:
                qp.keys.map_list(self.transfer, wqe, qp.pd, Access.LOCAL_READ, 0, length)
            except AccessError:  # The requester will fail the request for that.
                return
            send.payload = self.transfer.read()
            send.copied = self.transfer.moved
            self.copied += send.copied

    def release_sends(self, count: int) -> None:
        self.released += count
        self.qp.ring_send_doorbell()

    def has_armed_cq(self) -> bool:
        queues = self.qp.queues
        return queues.send_cq.arming is not Arming.DISARMED or queues.receive_cq.arming is not Arming.DISARMED

    def fetch(self) -> SendWqe | None:
        if self.qp.state is not QpState.RTS:  # The QP is flushing its requests.
            self.stop_holding()
            return self.waiting.popleft() if self.waiting else self.inner.fetch()
        if not self.released:
            self.take_posted()
            return None
        self.released -= 1
        return self.waiting.popleft()

    def stop_holding(self) -> None:
        if self.released < len(self.waiting):
            self.holds.forget_sends(self)
        self.released = 0

    def retire(self, wqe: SendWqe) -> None:
        self.inner.retire(wqe)
        if (send := self.unfinished.pop(wqe, None)) is not None:
            self.copied -= send.copied
            self.fetching -= wqe.kind.fetches
            send.announce(send.stack)
            self.on_finished(send)

    def reset(self) -> None:
        self.stop_holding()
        self.inner.reset()
        self.unfinished.clear()
        self.waiting.clear()
        self.copied = self.fetching = 0
