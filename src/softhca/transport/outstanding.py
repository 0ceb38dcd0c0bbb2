"""The sends that a QP has begun and not yet completed, with their packet sequence numbers (PSNs).

When a request begins, it gets one PSN for each of its packets. A READ gets one for each packet of its
response. Four marks divide all PSNs, and they always stand in this order:

     acknowledged |  awaiting an ACK  |  to be sent again  |  not yet sent  | not yet given out
    --------------+-------------------+--------------------+----------------+------------------>
             unacked_psn          send_psn             sent_psn         next_psn

The requester moves the last three forward. The completer moves the first, and for a retry it takes
`send_psn` back. Both do so only through the methods here. These PSNs grow without end: only a packet's
header cuts them to 24 bits.
"""

from __future__ import annotations

from typing import final

from softhca.native import Fifo
from softhca.transport.codes import SendFlags, Status
from softhca.transport.work import SendWqe
from softhca.wire.backlog import Backlog
from softhca.wire.burst import LossReport, psn_distance
from softhca.wire.headers import PSN_HALF_RANGE, PSN_MASK


@final
class Outstanding:
    def __init__(self) -> None:
        self.requests: Fifo[SendWqe] = Fifo()  # The oldest comes first.
        self.sent_count = 0  # So many of the requests lie wholly before send_psn.
        self.acked_count = 0  # So many of them are known to lie wholly before unacked_psn.
        self.waiting: SendWqe | None = None  # It has left the send queue, but may not begin yet.
        self.unacked_psn = 0
        self.send_psn = 0
        self.sent_psn = 0
        self.next_psn = 0
        self.responses_due = 0  # So many of the requests are the program's READs and atomics.
        self.is_blocked = False  # The requester has stopped until something is acknowledged.
        self.loss_report = LossReport()
        self.backlog = Backlog()

    def start_at(self, psn: int) -> None:
        self.unacked_psn = self.send_psn = self.sent_psn = self.next_psn = psn

    def count(self) -> int:
        return self.requests.count + (self.waiting is not None)

    # Sending

    def take_waiting(self) -> SendWqe | None:
        wqe = self.waiting
        self.waiting = None
        return wqe

    def admit(self, wqe: SendWqe, packets: int, max_responses: int) -> bool:
        """Whether a request may begin now. If not, it waits here until more is acknowledged."""
        in_flight = self.next_psn - self.unacked_psn
        is_fenced: bool = self.responses_due > 0 and wqe.flags & SendFlags.FENCE != 0
        is_over_limit: bool = wqe.kind.needs_response and self.responses_due >= max_responses
        # With more than half of all PSNs in flight, the responder could not tell new packets from old ones.
        lacks_psns: bool = in_flight > 0 and in_flight + packets > PSN_HALF_RANGE
        if wqe.is_internal or not (is_fenced or is_over_limit or lacks_psns):
            return True
        self.hold(wqe)
        return False

    def hold(self, wqe: SendWqe) -> None:
        """The requester comes back to this request when something is acknowledged."""
        self.waiting = wqe
        self.is_blocked = True

    def is_all_acknowledged(self) -> bool:
        return self.unacked_psn == self.next_psn

    def begin(self, wqe: SendWqe, packets: int) -> None:
        """A request that has failed already gets no PSN, but keeps its place among the completions."""
        wqe.first_psn = self.next_psn
        if wqe.status is Status.SUCCESS:
            self.next_psn += packets
        wqe.end_psn = self.next_psn
        self.responses_due += wqe.kind.needs_response and not wqe.is_internal
        self.requests.push(wqe)

    def next_to_send(self) -> SendWqe | None:
        if self.sent_count == self.requests.count:
            return None
        wqe: SendWqe = self.requests.peek(self.sent_count)
        return wqe

    def check_window(self, window: int) -> bool:
        """Whether fewer than `window` packets await an ACK."""
        if self.send_psn - self.unacked_psn < window:
            return True
        self.is_blocked = True
        return False

    def mark_prepared(self, wqe: SendWqe, psn: int) -> None:
        """The packets of `next_to_send` before this PSN are about to leave."""
        self.send_psn = psn
        if psn >= wqe.end_psn:
            self.sent_count += 1

    def take_back(self, wqe: SendWqe, wire_psn: int) -> None:
        """The prepared packets from this one on will not leave after all."""
        self.sent_count = list(self.requests).index(wqe)
        self.send_psn = wqe.first_psn + ((wire_psn - wqe.first_psn) & PSN_MASK)

    def mark_sent(self, expects_ack: bool) -> None:
        self.sent_psn = max(self.sent_psn, self.send_psn)
        if not expects_ack:
            self.unacked_psn = self.sent_psn

    def rewind(self) -> None:
        """Sending goes on from the oldest packet that is not acknowledged."""
        self.sent_count = 0
        self.send_psn = self.unacked_psn

    # Acknowledging

    def unwrap(self, wire_psn: int) -> int:
        """The PSN that a 24-bit one stands for."""
        return self.unacked_psn + psn_distance(wire_psn, self.unacked_psn)

    def is_expected(self, psn: int, count: int) -> bool:
        """Whether responses with these PSNs are news, and neither duplicates nor for packets never sent."""
        return self.unacked_psn < psn + count <= self.sent_psn

    def awaits_ack(self) -> bool:
        return self.unacked_psn < self.send_psn

    def oldest_unacked(self) -> SendWqe | None:
        """The oldest request that is not wholly acknowledged, or that has failed."""
        while self.acked_count < self.requests.count:
            wqe: SendWqe = self.requests.peek(self.acked_count)
            if wqe.end_psn > self.unacked_psn or wqe.status is not Status.SUCCESS:
                return wqe
            self.acked_count += 1
        return None

    def mark_acknowledged(self, end_psn: int) -> None:
        self.unacked_psn = end_psn

    def unblock(self) -> bool:
        """Returns whether the requester had stopped for want of an ACK."""
        was_blocked = self.is_blocked
        self.is_blocked = False
        return was_blocked

    def has_only_abandoned(self) -> bool:
        """Whether only internal requests are unacknowledged, of which the first has used up its retries."""
        first = self.oldest_unacked()
        if first is None or not first.is_abandoned:
            return False
        for index in range(self.acked_count, self.requests.count):
            wqe: SendWqe = self.requests.peek(index)
            if not wqe.is_internal:
                return False
        return True

    # Failing and completing

    def fail_oldest(self, status: Status, reason: str) -> None:
        """The status passes over internal requests to the program's oldest one, if it has any."""
        wqe = self.oldest_unacked()
        while wqe is not None and wqe.is_internal and self.acked_count + 1 < self.requests.count:
            self.acked_count += 1
            wqe = self.oldest_unacked()
        if wqe is not None:
            wqe.fail(status, reason)

    def fail_at(self, wire_psn: int, status: Status, reason: str) -> None:
        """Fails the request that has this PSN, even if it is acknowledged."""
        wqe: SendWqe
        psn = self.unwrap(wire_psn)
        for wqe in self.requests:
            if wqe.first_psn <= psn < wqe.end_psn:
                wqe.fail(status, reason)
        self.acked_count = 0

    def take_finished(self) -> SendWqe | None:
        """Removes the oldest request if it is wholly acknowledged or has failed."""
        if not self.acked_count:
            unacked = self.oldest_unacked()
            if not self.acked_count and (unacked is None or unacked.status is Status.SUCCESS):
                # After a rewind, a late ACK can pass the point from which packets are being sent again.
                self.send_psn = max(self.send_psn, self.unacked_psn)
                return None
        wqe: SendWqe = self.requests.take()
        self.acked_count = max(self.acked_count - 1, 0)
        self.sent_count = max(self.sent_count - 1, 0)
        self.responses_due -= wqe.kind.needs_response and not wqe.is_internal
        return wqe

    def take_all(self) -> list[SendWqe]:
        requests = list(self.requests)
        if self.waiting is not None:
            requests.append(self.waiting)
        self.requests.keep(0)
        self.waiting = None
        self.responses_due = self.sent_count = self.acked_count = 0
        self.start_at(self.sent_psn)
        return requests
