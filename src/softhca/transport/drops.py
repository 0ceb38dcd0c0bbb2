"""Counts the messages that an unreliable QP drops for want of a receive, and decides when to say so.

On a UD or UC QP, nobody is told of such a drop: the sender's request succeeds, and the receiver's program
sees nothing. A program that waits for the message hangs. But benchmarks send faster than their peer receives,
and protocols such as UCX's send lost datagrams again, so a drop is not always a mistake.

A QP therefore explains its drops once, in these cases:

- At once, if it has never received anything, because its first receive was posted too late. The same goes
  for QP0 and QP1, whose receives the kernel posts.
- Otherwise when it has received nothing more for a few seconds, unless it has both received and sent since
  the last drop. That is the sign of a protocol that has recovered.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from softhca.scheduler import SECOND, Timer
from softhca.trace import HANG_SECONDS, HANG_TIME
from softhca.transport.codes import QpState
from softhca.wire.burst import Burst
from softhca.wire.headers import GSI_QPN, SMI_QPN

if TYPE_CHECKING:  # A QP owns its count.
    from softhca.transport.qp import QueuePair

CHECK_INTERVAL = SECOND


class Drops:
    def __init__(self, qp: QueuePair) -> None:
        self.qp = qp
        self.count = 0
        self.is_explained = False
        self.sender = (0, 0)
        """The LID and the QP number from which the last dropped message came."""
        self.received_before = self.sent_before = 0
        """The QP's progress at the last drop."""
        self.received = self.received_at = 0
        """Its progress at the last check, and when that last changed."""
        self.timer = Timer(qp.scheduler, self.check)

    def add(self, burst: Burst) -> None:
        qp = self.qp
        self.count += 1
        if qp.wire_number == SMI_QPN:
            qp.port.counters.vl15_dropped += 1
        # A member of a multicast group gets its own datagrams too, even if it only wants to send.
        if self.is_explained or (
            burst.is_multicast() and burst.source_qp == qp.number and qp.port.has_lid(burst.slid)
        ):
            return
        self.sender = burst.slid, qp.dest_qpn if qp.rules.is_connected else burst.source_qp
        self.received_before, self.sent_before = qp.responder.responses.msn, qp.outstanding.next_psn
        if qp.wire_number <= GSI_QPN:
            self.explain(
                "MAD", "the port's receives were all in use; send fewer MADs at once, and retry them"
            )
        elif not self.received_before and not burst.is_multicast():
            self.explain_to_program("", "before the peer sends")
        elif not self.timer.is_running():
            self.received, self.received_at = self.received_before, qp.scheduler.now
            self.timer.start(CHECK_INTERVAL)

    def check(self) -> None:
        qp, now = self.qp, self.qp.scheduler.now
        received = qp.responder.responses.msn
        has_recovered = received != self.received_before and qp.outstanding.next_psn != self.sent_before
        if has_recovered or self.is_explained or qp.state is QpState.ERR:
            return
        if received != self.received:
            self.received, self.received_at = received, now
        if now - self.received_at < HANG_TIME:
            self.timer.start(CHECK_INTERVAL)
        else:
            self.explain_to_program(
                f", and has received nothing for {HANG_SECONDS} s", "for each message that the peer may send"
            )

    def explain_to_program(self, silence: str, when: str) -> None:
        qp = self.qp
        post = "ibv_post_srq_recv" if qp.queues.receive.is_shared else "ibv_post_recv"
        cause = f"{qp.describe_owner()} had no receive posted{silence}"
        advice = f"{qp.service.name} does not send again, so call {post} {when}"
        self.explain("message" if qp.rules.is_connected else "datagram", f"{cause}; {advice}")

    def explain(self, noun: str, reason: str) -> None:
        qp, (lid, number) = self.qp, self.sender
        self.is_explained = True
        owner = qp.adapter.find_owner(lid, number)
        place = f"at LID {lid}" if qp.port.ethernet is None else "of another machine"
        sender = f"QP {number:#x} {place if owner is None else owner.describe()}"
        dropped = f"a {noun}" if self.count == 1 else f"{self.count} {noun}s, the last"
        qp.explain(f"dropped {dropped} from {sender}: {reason}")
