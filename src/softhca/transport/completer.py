"""The completer: hears acknowledgements, retries what is lost, and completes sends (IBA 9.7.5 to 9.7.8)."""

from __future__ import annotations

from errno import ESRCH
from sys import byteorder
from typing import Final

from softhca.native import Buffer
from softhca.scheduler import MICROSECOND, MILLISECOND, Task, Timer
from softhca.transport.codes import (
    Access,
    CompletionFlags,
    Event,
    MigrationState,
    QpState,
    SendFlags,
    Status,
)
from softhca.transport.context import QpContext
from softhca.transport.keys import AccessError
from softhca.transport.requester import Requester
from softhca.transport.scatter import Placement, Scatter, describe_fault
from softhca.transport.work import ATOMIC_SIZE, MAX_FLUSH, Completion, SendWqe
from softhca.wire.burst import Burst, psn_distance
from softhca.wire.headers import AckKind, NakCode
from softhca.wire.opcodes import Operation, Service

TIMEOUT_UNIT: Final = 4096  # nanoseconds; the ACK timeout is this times 2 ** timeout
RETRY_FOR_EVER: Final = 7
MAX_RNR_BACKOFF: Final = 16 * MILLISECOND

# The delay that each RNR NAK timer code asks for, in units of 10 microseconds.
RNR_DELAY_UNIT: Final = 10 * MICROSECOND
RNR_DELAYS: Final[tuple[int, ...]] = (65536, 1, *(step << power for power in range(15) for step in (2, 3)))

NAK_STATUS: Final[dict[int, Status]] = {
    NakCode.INVALID_REQUEST: Status.REM_INV_REQ_ERR,
    NakCode.REMOTE_ACCESS_ERROR: Status.REM_ACCESS_ERR,
    NakCode.REMOTE_OPERATIONAL_ERROR: Status.REM_OP_ERR,
}


class Completer(Task):
    def __init__(self, requester: Requester) -> None:
        Task.__init__(self)
        self.requester = requester
        self.qp: QpContext = requester.qp
        self.scatter = Scatter()
        self.acked = 0  # how many of the requester's begun requests are acknowledged whole
        self.made_progress = False
        self.is_retrying = False  # one retry answers every sign of the same loss
        self.retries = 0
        self.rnr_retries = 0
        self.rnr_waited = 0
        self.ack_timer = Timer(requester.qp.scheduler, self.time_out)
        self.rnr_timer = Timer(requester.qp.scheduler, self.resume)
        requester.completer = self

    def receive(self, burst: Burst) -> None:
        requester = self.requester
        psn = requester.unacked_psn + psn_distance(burst.psn, requester.unacked_psn)
        if psn + burst.count <= requester.unacked_psn or psn + burst.count > requester.sent_psn:
            return  # a duplicate, or a ghost of an earlier connection
        self.qp.scheduler.soon(self)
        if burst.head.operation is not Operation.ACKNOWLEDGE:
            self.receive_reply(burst, psn)
        elif burst.ack_kind == AckKind.ACK:
            self.acknowledge(psn + 1)
        elif self.acknowledge(psn):
            self.receive_nak(burst)

    def oldest_unacked(self) -> SendWqe | None:
        begun = self.requester.begun
        while self.acked < begun.count:
            wqe: SendWqe = begun.peek(self.acked)
            if wqe.end_psn > self.requester.unacked_psn or wqe.status is not Status.SUCCESS:
                return wqe
            self.acked += 1
        return None

    def acknowledge(self, end: int) -> bool:
        """Takes all before PSN `end` as done, unless that passes a READ or atomic whose reply was lost."""
        while self.requester.unacked_psn < end:
            wqe = self.oldest_unacked()
            if wqe is None or wqe.status is not Status.SUCCESS:
                return False
            if wqe.kind.needs_reply:
                self.retry_once()
                return False
            self.advance(min(wqe.end_psn, end))
        return True

    def advance(self, psn: int) -> None:
        self.requester.unacked_psn = psn
        self.made_progress = True
        self.is_retrying = self.requester.is_probing = False
        self.retries = self.rnr_retries = self.rnr_waited = 0

    def receive_reply(self, burst: Burst, psn: int) -> None:
        if not self.acknowledge(psn):
            return
        requester = self.requester
        wqe = self.oldest_unacked()
        if wqe is None or wqe.status is not Status.SUCCESS:
            return
        if psn < requester.unacked_psn:
            burst = burst.slice(requester.unacked_psn - psn, burst.count)
        offset = (requester.unacked_psn - wqe.first_psn) * self.qp.mtu
        end = requester.unacked_psn + burst.count
        if wqe.kind.is_atomic and burst.head.operation is Operation.ATOMIC_ACKNOWLEDGE:
            burst = with_original_as_payload(burst)
        expected: int = min(wqe.length - offset, burst.count * self.qp.mtu) if wqe.kind.fetches else 0
        if not wqe.kind.needs_reply or burst.length != expected or end > wqe.end_psn:
            got = f"{burst.head.name} with {burst.length} bytes"
            wqe.fail(Status.BAD_RESP_ERR, f"got {got}, expected {expected}; do the path MTUs agree?")
            return
        try:
            transfer = self.scatter.prepare(burst)
            self.qp.keys.map_list(transfer, wqe, self.qp.pd, Access.LOCAL_WRITE, offset, burst.length)
        except AccessError as error:
            wqe.fail(Status.LOC_PROT_ERR, str(error))
            return
        self.scatter.commit(burst)
        self.advance(end)

    def receive_nak(self, burst: Burst) -> None:
        if burst.ack_kind == AckKind.RNR_NAK:
            self.wait_for_receiver(burst.ack_code)
        elif burst.ack_code == NakCode.PSN_SEQUENCE_ERROR:
            self.retry_once()
        else:
            reason = self.requester.witness.reason or "the peer refused it"
            self.fail_oldest(NAK_STATUS.get(burst.ack_code, Status.BAD_RESP_ERR), reason)

    def fail_oldest(self, status: Status, reason: str) -> None:
        wqe = self.oldest_unacked()
        if wqe is not None:
            wqe.fail(status, reason)
        self.qp.scheduler.soon(self)

    def peer(self) -> str:
        return f"QP {self.qp.dest_qpn:#x} at {self.qp.path.describe(self.qp.port)}"

    def wait_for_receiver(self, timer_code: int) -> None:
        if self.requester.is_paused:
            return
        delay: int = RNR_DELAYS[timer_code] * RNR_DELAY_UNIT
        if self.qp.rnr_retry == RETRY_FOR_EVER:
            # The timer is only a minimum. Backing off keeps a long wait from costing a core.
            delay = max(delay, min(self.rnr_waited // 2, MAX_RNR_BACKOFF))
        elif self.rnr_retries >= self.qp.rnr_retry:
            reason = f"{self.peer()} has no receive posted (rnr_retry is {self.qp.rnr_retry})"
            self.fail_oldest(Status.RNR_RETRY_EXC_ERR, reason)
            return
        self.rnr_retries += 1
        self.rnr_waited += delay
        self.retries = 0
        self.requester.is_paused = self.requester.is_probing = True
        self.rnr_timer.start(delay)

    def resume(self) -> None:
        self.requester.is_paused = self.is_retrying = False
        self.requester.rewind()

    def retry_once(self) -> None:
        if not self.is_retrying and not self.requester.is_paused:
            self.time_out()

    def time_out(self) -> None:
        qp = self.qp
        if self.retries < qp.retry_count:
            self.retries += 1
        elif qp.migration is MigrationState.ARMED:
            qp.migrate()
            self.retries = 0
        else:
            cause = self.requester.witness.reason or "packets were lost"
            self.fail_oldest(
                Status.RETRY_EXC_ERR, f"no ACK from {self.peer()} after {self.retries} retries: {cause}"
            )
            return
        qp.port.counters.retries += 1
        self.is_retrying = True
        self.ack_timer.stop()
        self.requester.witness.reason = ""
        self.requester.rewind()

    def run(self) -> None:
        qp = self.qp
        if qp.state is QpState.ERR or qp.state is QpState.SQE:
            self.flush()
        elif qp.state is QpState.RTS or qp.state is QpState.SQD:
            if self.scatter.placements.count:
                self.write_replies()
            self.retire()
            self.watch()

    def write_replies(self) -> None:
        placement: Placement
        wqe: SendWqe
        transfer = self.scatter.transfer
        transfer.write()
        while self.scatter.placements.count:
            placement = self.scatter.placements.take()
            if placement.end > transfer.moved:
                self.scatter.abandon()
                psn = self.requester.unacked_psn + psn_distance(
                    placement.burst.psn, self.requester.unacked_psn
                )
                status = Status.WR_FLUSH_ERR if transfer.error == ESRCH else Status.LOC_PROT_ERR
                for wqe in self.requester.begun:
                    if wqe.first_psn <= psn < wqe.end_psn:
                        wqe.fail(status, describe_fault(transfer.error))
                self.acked = 0

    def retire(self) -> None:
        """Completes what is acknowledged, in order. A failed request ends the run, and the send queue."""
        qp = self.qp
        requester = self.requester
        oldest = self.oldest_unacked()
        has_failed: bool = oldest is not None and oldest.status is not Status.SUCCESS
        count: int = self.acked + has_failed
        for _ in range(count):
            self.finish(requester.begun.take())
        self.acked = 0
        requester.cursor = max(requester.cursor - count, 0)
        requester.send_psn = max(requester.send_psn, requester.unacked_psn)
        if has_failed:
            qp.set_state(QpState.ERR if qp.service is Service.RC else QpState.SQE)
        elif qp.is_draining and not requester.begun.count:
            qp.is_draining = False
            if qp.reports_drained:
                qp.raise_event(Event.SQ_DRAINED)

    def watch(self) -> None:
        """Keeps the ACK timer running while packets are outstanding. A timeout of 0 means never."""
        requester = self.requester
        if requester.unacked_psn >= requester.send_psn or requester.is_paused or not self.qp.timeout:
            self.ack_timer.stop()
        elif self.made_progress or not self.ack_timer.is_running():
            self.ack_timer.start(TIMEOUT_UNIT << self.qp.timeout)
        if self.made_progress and requester.is_blocked:
            requester.is_blocked = False
            self.qp.scheduler.later(requester)
        self.made_progress = False

    def finish(self, wqe: SendWqe) -> None:
        qp = self.qp
        self.requester.replies_due -= wqe.kind.needs_reply
        qp.queues.send.retire(wqe)
        if wqe.status is Status.SUCCESS:
            if not (qp.signals_all or wqe.flags & SendFlags.SIGNALED):
                return
        elif wqe.status is not Status.WR_FLUSH_ERR:
            request = qp.queues.send_cq.name_request(wqe.kind.opcode.name, wqe.wr_id)
            qp.explain(f"{request}: {wqe.status.name}: {wqe.reason}")
        completion = Completion()
        completion.wr_id = wqe.wr_id
        completion.status = wqe.status
        completion.opcode = wqe.kind.completion
        completion.byte_len = wqe.length
        if wqe.sequence is not None and wqe.sequence.only.has_immediate:
            completion.flags = CompletionFlags.WITH_IMM
        qp.complete(qp.queues.send_cq, completion)

    def flush(self) -> None:
        """Completes every request with WR_FLUSH_ERR, also those that are posted from now on."""
        wqe: SendWqe | None
        requester = self.requester
        self.stop()
        flushed = list(requester.begun)
        requester.begun.keep(0)
        for _ in range(MAX_FLUSH):
            wqe = requester.waiting if requester.waiting is not None else self.qp.queues.send.fetch()
            requester.waiting = None
            if wqe is None:
                break
            flushed.append(wqe)
        else:
            self.qp.scheduler.later(self)
        for wqe in flushed:
            assert wqe is not None
            wqe.status = Status.WR_FLUSH_ERR
            self.finish(wqe)
        requester.replies_due = requester.cursor = self.acked = 0
        requester.start_at(requester.sent_psn)

    def stop(self) -> None:
        self.ack_timer.cancel()
        self.rnr_timer.cancel()
        self.scatter.abandon()


def with_original_as_payload(burst: Burst) -> Burst:
    """An atomic's result lands in memory like the data of a READ, in the host's byte order."""
    result = Burst(burst.head, burst.tail)
    result.psn = burst.psn
    result.length = ATOMIC_SIZE
    result.payload = Buffer(ATOMIC_SIZE)
    result.payload.write(0, int.to_bytes(burst.original, ATOMIC_SIZE, byteorder))
    return result
