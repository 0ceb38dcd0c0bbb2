"""Stands between a queue pair (QP) and its send queue, and holds the requests back."""

from __future__ import annotations

from typing import Final, final

from softhca.native import Fifo
from softhca.sanitizer.holding import Holds
from softhca.sanitizer.send_checks import PostedSend, SendChecks
from softhca.sanitizer.stacks import Stack
from softhca.transport.codes import QpState
from softhca.transport.qp import QueuePair
from softhca.transport.queues import SendQueue
from softhca.transport.work import SendWqe

MAX_HELD: Final = 1 << 15


@final
class HeldSendQueue(SendQueue):
    def __init__(self, qp: QueuePair, holds: Holds, checks: SendChecks) -> None:
        self.qp = qp
        self.inner: SendQueue = qp.queues.send
        self.holds = holds
        self.checks = checks
        self.waiting: Fifo[SendWqe] = Fifo()
        self.released = 0  # So many of the waiting requests may go on.
        self.unannounced: Fifo[PostedSend] = Fifo()  # No note has said yet where these were posted.
        self.is_announced = False  # The program posts to this queue through verbs.
        # A note has come for requests that we have not read yet, so we cannot tell where each was posted.
        self.has_lost_track = False

    def announce(self, stack: Stack) -> None:
        """The program has posted the newest requests from this place."""
        self.is_announced = True
        self.take_posted()
        while self.unannounced.count:
            send: PostedSend = self.unannounced.take()
            send.announce(stack)
        self.has_lost_track |= self.is_paused()

    def is_paused(self) -> bool:
        """A request that sends no packet may change keys, so what follows it is read only after it."""
        if not self.waiting.count:
            return False
        newest: SendWqe = self.waiting.peek(self.waiting.count - 1)
        return newest.kind.operation is None or self.waiting.count >= MAX_HELD

    def take_posted(self) -> None:
        count = 0
        while self.qp.state is QpState.RTS and not self.is_paused():
            wqe = self.inner.fetch()
            if wqe is None:
                self.has_lost_track = False
                break
            self.waiting.push(wqe)
            count += 1
            send = self.checks.on_posted(wqe)
            if self.has_lost_track:
                send.announce(())
            else:
                self.unannounced.push(send)
        if count:
            self.holds.hold_sends(self, count, self.is_announced)

    def release_sends(self, count: int) -> None:
        self.released += count
        self.qp.ring_send_doorbell()

    def fetch(self) -> SendWqe | None:
        if self.qp.state is not QpState.RTS:  # The QP is flushing its requests.
            self.stop_holding()
            return self.waiting.take() if self.waiting.count else self.inner.fetch()
        if not self.released:
            self.take_posted()
            return None
        self.released -= 1
        return self.waiting.take()

    def stop_holding(self) -> None:
        if self.released < self.waiting.count:
            self.holds.forget_sends(self)
        self.released = 0

    def retire(self, wqe: SendWqe) -> None:
        self.inner.retire(wqe)
        self.checks.on_finished(wqe)
        if self.unannounced.count and self.unannounced.peek(0).wqe is wqe:
            self.unannounced.take()

    def reset(self) -> None:
        self.stop_holding()
        self.inner.reset()
        self.checks.reset()
        self.waiting.keep(0)
        self.unannounced.keep(0)
