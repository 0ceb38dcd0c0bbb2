"""When a reliable requester sends packets again, and when it gives up (IBA 9.7.6 and 9.7.5.2.8).

Nothing is sent again selectively. The requester goes back to the oldest packet that is not acknowledged,
and sends everything from there. Three things make it do so:

- The ACK timer expires, because no acknowledgement has come.
- The responder reports a gap in the sequence with a negative acknowledgement (NAK), or a later response
  shows that an earlier one was lost.
- The responder has no receive posted, and sends a "receiver not ready" (RNR) NAK that names a time to wait.

The QP's retry_cnt limits the first two kinds of retry, and its rnr_retry the third. Both counts start again
whenever a packet is acknowledged. When a count runs out, the request fails, and the QP with it. An
rnr_retry of 7 never runs out, so there a long wait is explained instead.
"""

from __future__ import annotations

from typing import Final, final

from softhca.fabric.counters import HwCounters
from softhca.scheduler import MICROSECOND, MILLISECOND, Task, Timer
from softhca.trace import HANG_SECONDS, HANG_TIME, TRACE_RETRY, TRACE_TIMER
from softhca.transport.codes import MigrationState, Status
from softhca.transport.congestion_window import CongestionWindow
from softhca.transport.context import TransportContext
from softhca.transport.outstanding import Outstanding
from softhca.wire.headers import PSN_MASK, TIME_UNIT
from softhca.wire.opcodes import Service

RETRY_FOR_EVER: Final = 7  # This rnr_retry sets no limit.
MAX_RNR_BACKOFF: Final = 16 * MILLISECOND

# The time that each timer code of an RNR NAK asks for, in units of 10 microseconds.
RNR_DELAY_UNIT: Final = 10 * MICROSECOND
RNR_DELAYS: Final[tuple[int, ...]] = (65536, 1, *(step << power for power in range(15) for step in (2, 3)))


@final
class Retries:
    def __init__(
        self, qp: TransportContext, outstanding: Outstanding, requester: Task, completer: Task
    ) -> None:
        self.qp = qp
        self.outstanding = outstanding
        self.requester = requester
        self.completer = completer
        self.count = 0
        self.rnr_count = 0
        self.rnr_waited = 0
        self.has_explained_wait = False
        self.is_retrying = False  # Several signs of the same loss must cause only one retry.
        self.is_paused = False  # The RNR timer runs, and nothing may be sent.
        self.is_probing = False  # A single burst finds out whether the peer is ready, as after an RNR NAK.
        self.window: CongestionWindow | None = None  # It is made for the first peer without flow control.
        self.ack_timer = Timer(qp.scheduler, self.on_ack_timeout)
        self.rnr_timer = Timer(qp.scheduler, self.on_rnr_timeout)

    def on_progress(self) -> None:
        self.is_retrying = self.is_probing = False
        self.count = self.rnr_count = self.rnr_waited = 0
        self.outstanding.backlog.restart()

    def update_ack_timer(self, made_progress: bool) -> None:
        """The timer runs while packets await an ACK, and each ACK restarts it. A timeout of 0 disables it."""
        qp = self.qp
        if self.window is not None:
            self.window.update(self.outstanding.awaits_ack() and not (self.is_paused or self.is_dormant()))
        if not self.outstanding.awaits_ack() or self.is_paused or not qp.timeout or self.is_dormant():
            if TRACE_TIMER.is_on and self.ack_timer.is_running():
                qp.trace(TRACE_TIMER, "stops its ACK timer")
            self.ack_timer.stop()
        elif made_progress or not self.ack_timer.is_running():
            self.ack_timer.start(TIME_UNIT << qp.timeout)
            if TRACE_TIMER.is_on:
                qp.trace(TRACE_TIMER, f"starts its ACK timer: {describe_time(TIME_UNIT << qp.timeout)}")

    def on_ack_timeout(self) -> None:
        if self.outstanding.backlog.excuses_timeout():
            self.update_ack_timer(False)
            return
        if TRACE_TIMER.is_on:
            self.qp.trace(TRACE_TIMER, "its ACK timer expires")
        counters: HwCounters = self.qp.port.hw_counters
        if self.retry():
            counters.local_ack_timeout_err += 1

    def congestion_window(self) -> CongestionWindow:
        if self.window is None:
            self.window = CongestionWindow(self.outstanding, self.qp.scheduler, self.on_silence)
        return self.window

    def on_silence(self) -> None:
        """One burst finds out where the peer stands. The ACK timer runs on, to notice a lost peer."""
        window = self.congestion_window()
        backlog = self.outstanding.backlog
        if backlog.requests or backlog.responses:  # They only wait for a slow link.
            window.update(True)
            return
        window.on_silence()
        self.qp.port.counters.retries += 1
        self.is_probing = True
        if TRACE_RETRY.is_on:
            self.trace_retry("after a silence")
        self.retransmit()

    def on_sequence_nak(self) -> None:
        counters: HwCounters = self.qp.port.hw_counters
        if self.is_retrying or self.is_paused or self.retry():
            counters.packet_seq_err += 1

    def on_implied_nak(self) -> None:
        """Every response after a lost one implies the same NAK, so it is counted once."""
        counters: HwCounters = self.qp.port.hw_counters
        if not self.is_retrying and not self.is_paused and self.retry():
            counters.implied_nak_seq_err += 1

    def retry(self) -> bool:
        """Returns whether the packets are sent again. That may be through another port, after a migration."""
        qp = self.qp
        if self.count >= qp.retry_count and qp.migration is not MigrationState.ARMED:
            self.abandon_internal_request()
        if self.is_dormant():
            return False
        if self.count < qp.retry_count:
            self.count += 1
        elif qp.migration is MigrationState.ARMED:
            qp.migrate()
            self.count = 0
        else:
            cause = self.outstanding.loss_report.reason or "packets were lost"
            reason = f"no ACK from {qp.describe_peer()} after {self.count} retries: {cause}"
            self.give_up(Status.RETRY_EXC_ERR, reason)
            return False
        qp.port.counters.retries += 1
        self.is_retrying = True
        self.ack_timer.stop()
        if self.window is not None:
            self.window.on_loss()
            self.is_probing = True  # The peer's buffer may still be full of what followed the lost packet.
        self.outstanding.loss_report.reason = ""
        if TRACE_RETRY.is_on:
            self.trace_retry(f"retry {self.count} of {qp.retry_count}" if self.count else "on the new path")
        self.retransmit()
        return True

    def on_rnr_nak(self, timer_code: int) -> None:
        qp = self.qp
        if self.is_paused:
            qp.port.hw_counters.rnr_nak_retry_err += 1
            return
        delay: int = RNR_DELAYS[timer_code] * RNR_DELAY_UNIT
        if qp.rnr_retry == RETRY_FOR_EVER:
            # The peer's time is only a minimum. Backing off keeps a long wait from costing a whole core.
            delay = max(delay, min(self.rnr_waited // 2, MAX_RNR_BACKOFF))
            if self.rnr_waited >= HANG_TIME and not self.has_explained_wait:
                self.explain_wait()
        elif self.rnr_count >= qp.rnr_retry:
            reason = f"{qp.describe_peer()} has no receive posted (rnr_retry is {qp.rnr_retry})"
            self.give_up(Status.RNR_RETRY_EXC_ERR, reason)
            return
        qp.port.hw_counters.rnr_nak_retry_err += 1
        self.rnr_count += 1
        self.rnr_waited += delay
        self.count = 0
        self.is_paused = self.is_probing = True
        if self.window is not None:
            self.window.on_rewind()
        self.rnr_timer.start(delay)
        if TRACE_TIMER.is_on:
            qp.trace(TRACE_TIMER, f"starts its RNR timer: {describe_time(delay)}")

    def explain_wait(self) -> None:
        qp = self.qp
        wqe = self.outstanding.oldest_unacked()
        if wqe is None:
            return
        self.has_explained_wait = True
        owner = qp.adapter.find_owner(qp.path.dlid, qp.dest_qpn)
        peer = qp.describe_peer() if owner is None else f"QP {qp.dest_qpn:#x} {owner.describe()}"
        queue = (
            "its SRQ, with ibv_post_srq_recv"
            if owner is not None and owner.has_srq
            else "that QP, with ibv_post_recv"
        )
        if qp.service is Service.XRC:
            queue = f"XRC SRQ {wqe.remote_srqn:#x}, with ibv_post_srq_recv"
        request = qp.queues.send_cq.name_request(wqe.kind.opcode.name, wqe.wr_id)
        qp.explain(
            f"{qp.describe_owner()} has waited {HANG_SECONDS} s for its {request}: {peer} has no "
            f"receive posted, and an rnr_retry of {RETRY_FOR_EVER} retries for ever; post one to {queue}"
        )

    def on_rnr_timeout(self) -> None:
        if TRACE_TIMER.is_on:
            self.qp.trace(TRACE_TIMER, "its RNR timer expires")
        if TRACE_RETRY.is_on:
            limit = "" if self.qp.rnr_retry == RETRY_FOR_EVER else f" of {self.qp.rnr_retry}"
            self.trace_retry(f"RNR retry {self.rnr_count}{limit}")
        self.is_paused = self.is_retrying = False
        self.retransmit()

    def retransmit(self) -> None:
        self.outstanding.rewind()
        self.outstanding.backlog.restart()
        self.qp.scheduler.later(self.requester)

    def trace_retry(self, which: str) -> None:
        psn = self.outstanding.unacked_psn & PSN_MASK
        self.qp.trace(TRACE_RETRY, f"sends again from PSN {psn:#x} ({which})")

    def give_up(self, status: Status, reason: str) -> None:
        if TRACE_RETRY.is_on:
            self.qp.trace(TRACE_RETRY, f"gives up: {reason}")
        self.outstanding.fail_oldest(status, reason)
        self.qp.scheduler.soon(self.completer)

    def abandon_internal_request(self) -> None:
        """An extension's request must not fail the program's QP, so its retries are not counted.

        The request keeps its PSN, because the peer accepts nothing later without it. It is sent again
        with the program's next request.
        """
        wqe = self.outstanding.oldest_unacked()
        if self.qp.extension is not None and wqe is not None and wqe.is_internal and not wqe.is_abandoned:
            wqe.is_abandoned = True
            self.count = 0
            self.qp.extension.on_timeout(wqe)

    def is_dormant(self) -> bool:
        return self.qp.extension is not None and self.outstanding.has_only_abandoned()

    def cancel(self) -> None:
        self.ack_timer.cancel()
        self.rnr_timer.cancel()
        if self.window is not None:
            self.window.timer.cancel()


def describe_time(nanoseconds: int) -> str:
    return f"{nanoseconds / MILLISECOND:.2f} ms"
