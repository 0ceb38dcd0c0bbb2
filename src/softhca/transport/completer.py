"""The completer: the part of a queue pair (QP) that takes responses and completes sends (IBA 9.7.5, 9.7.7).

On an unreliable service a send is complete once its packets have left. On a reliable service it is complete
once the peer has acknowledged it. Each response carries a packet sequence number (PSN), and acknowledges all
packets before that one too. So one acknowledgement (ACK) can complete many sends, and a lost ACK does no
harm if a later one arrives. A READ or an atomic is different: it needs its own response, which has its data.

A negative acknowledgement (NAK) either asks for a retry, which retries.py makes, or refuses the request.
Sends complete in the order in which they were posted, and after one has failed, the rest are flushed.
"""

from __future__ import annotations

from sys import byteorder
from typing import final

from softhca.fabric.counters import HwCounters
from softhca.native import Buffer
from softhca.scheduler import Task
from softhca.trace import TRACE_ACK, TRACE_COMPLETION
from softhca.transport.codes import Access, CompletionFlags, Event, QpState, SendFlags, Status, WorkOpcode
from softhca.transport.context import TransportContext
from softhca.transport.errors import NO_SUCH_QP, REQUESTER_STATUS, describe_fault, status_after_fault
from softhca.transport.keys import AccessError
from softhca.transport.outstanding import Outstanding
from softhca.transport.retries import Retries
from softhca.transport.scatter import Placement, Scatter
from softhca.transport.work import ATOMIC_SIZE, MAX_FLUSH, Completion, SendWqe
from softhca.wire.burst import Burst
from softhca.wire.headers import AckKind, NakCode
from softhca.wire.opcodes import Operation


@final
class Completer(Task):
    """`receive` notes what each response means. `run`, later in the same turn, writes data and completes."""

    def __init__(self, qp: TransportContext, outstanding: Outstanding, requester: Task) -> None:
        Task.__init__(self)
        self.qp = qp
        self.outstanding = outstanding
        self.requester = requester
        self.retries = Retries(qp, outstanding, requester, self)
        self.scatter = Scatter()
        self.made_progress = False  # Something has been acknowledged since the last `run`.
        self.has_succeeded = False

    def receive(self, burst: Burst) -> None:
        psn = self.outstanding.unwrap(burst.psn)
        is_expected = self.outstanding.is_expected(psn, burst.count)
        if TRACE_ACK.is_on:
            verb = "gets" if is_expected else "ignores a duplicate or stray"
            self.qp.trace(TRACE_ACK, f"{verb} {burst.describe_response()}")
        if not is_expected:
            return
        self.qp.scheduler.soon(self)
        if burst.head.operation is not Operation.ACKNOWLEDGE:
            if self.acknowledge_before(psn):
                self.receive_data(burst, psn)
        elif burst.ack_kind == AckKind.ACK:
            self.acknowledge_before(psn + 1)
        elif self.acknowledge_before(psn):
            self.receive_nak(burst)

    def acknowledge_before(self, psn: int) -> bool:
        """Returns False if it has to stop at a failed request, or at one whose own response was lost."""
        while self.outstanding.unacked_psn < psn:
            wqe = self.outstanding.oldest_unacked()
            if wqe is None or wqe.status is not Status.SUCCESS:
                return False
            if wqe.kind.needs_response:  # The specification calls this an implied NAK.
                self.retries.on_implied_nak()
                return False
            self.advance(min(wqe.end_psn, psn))
        return True

    def advance(self, psn: int) -> None:
        self.outstanding.mark_acknowledged(psn)
        self.retries.on_progress()
        self.made_progress = True

    def on_connected(self) -> None:
        """A DC target has accepted the connection, so the requests that have waited for that can be sent."""
        self.retries.on_progress()
        self.retries.retransmit()
        self.qp.scheduler.soon(self)

    def receive_nak(self, burst: Burst) -> None:
        if burst.ack_kind == AckKind.RNR_NAK:
            self.retries.on_rnr_nak(burst.ack_code)
        elif burst.ack_code == NakCode.PSN_SEQUENCE_ERROR:
            self.retries.on_sequence_nak()
        else:
            reason = self.outstanding.loss_report.reason or "the peer refused it"
            self.outstanding.fail_oldest(REQUESTER_STATUS.get(burst.ack_code, Status.BAD_RESP_ERR), reason)

    def receive_data(self, burst: Burst, psn: int) -> None:
        """Takes the response to a READ or an atomic, and queues the write of its data."""
        qp = self.qp
        wqe = self.outstanding.oldest_unacked()
        if wqe is None or wqe.status is not Status.SUCCESS:
            return
        is_atomic_result: bool = burst.head.operation is Operation.ATOMIC_ACKNOWLEDGE
        if wqe.is_internal:
            if is_atomic_result and qp.extension is not None:
                self.advance(wqe.end_psn)
                qp.extension.on_response(wqe, burst.original)
            return
        first_new: int = self.outstanding.unacked_psn
        if psn < first_new:
            burst = burst.slice(first_new - psn, burst.count)
        if wqe.kind.is_atomic and is_atomic_result:
            burst = with_original_as_payload(burst, wqe.length)
        offset = (first_new - wqe.first_psn) * qp.mtu
        end = first_new + burst.count
        expected: int = min(wqe.length - offset, burst.count * qp.mtu) if wqe.kind.fetches else 0
        if not wqe.kind.needs_response or burst.length != expected or end > wqe.end_psn:
            got = f"{burst.head.name} with {burst.length} bytes"
            wqe.fail(Status.BAD_RESP_ERR, f"got {got}, expected {expected}; do the path MTUs agree?")
            return
        try:
            qp.keys.map_list(self.scatter.prepare(burst), wqe, qp.pd, Access.LOCAL_WRITE, offset, expected)
        except AccessError as error:
            wqe.fail(Status.LOC_PROT_ERR, str(error))
            return
        self.scatter.commit(burst)
        self.advance(end)

    def run(self) -> None:
        qp = self.qp
        if qp.state is QpState.ERR or qp.state is QpState.SQE:
            self.flush()
        elif qp.state is QpState.RTS or qp.state is QpState.SQD:
            if self.scatter.placements.count:
                self.write_data()
            self.complete_finished()
            self.retries.update_ack_timer(self.made_progress)
            if self.made_progress and self.outstanding.unblock():
                qp.scheduler.later(self.requester)
            self.made_progress = False

    def write_data(self) -> None:
        transfer = self.scatter.transfer
        transfer.write()
        while self.scatter.placements.count:
            placement: Placement = self.scatter.placements.take()
            if placement.end > transfer.moved:
                self.scatter.abandon()
                status = status_after_fault(transfer.error)
                self.outstanding.fail_at(placement.burst.psn, status, describe_fault(transfer.error))

    def complete_finished(self) -> None:
        qp = self.qp
        wqe = self.outstanding.take_finished()
        while wqe is not None:
            self.complete(wqe)
            if wqe.status is not Status.SUCCESS:
                qp.set_state(qp.rules.state_after_send_error)
                return
            wqe = self.outstanding.take_finished()
        if qp.is_draining and not self.outstanding.requests.count:
            qp.is_draining = False
            if qp.reports_drained:
                qp.raise_event(Event.SQ_DRAINED)

    def complete(self, wqe: SendWqe) -> None:
        """A successful send gets a completion only if it is signaled. A failed one always gets one."""
        qp = self.qp
        if wqe.is_internal:
            return
        qp.queues.send.retire(wqe)
        if wqe.status is Status.SUCCESS:
            self.has_succeeded = True
            if not (qp.signals_all or wqe.flags & SendFlags.SIGNALED):
                if TRACE_COMPLETION.is_on:
                    qp.trace(TRACE_COMPLETION, f"finishes {self.name(wqe)}, which is not signaled")
                return
        else:
            count_failed_send(qp.port.hw_counters, wqe.status)
            if wqe.status is not Status.WR_FLUSH_ERR and not self.has_found_peer_closed(wqe):
                qp.explain(f"{self.name(wqe)}: {wqe.status.name}: {wqe.reason}")
        completion = Completion()
        completion.wr_id = wqe.wr_id
        completion.status = wqe.status
        completion.opcode = wqe.kind.completion
        completion.byte_len = wqe.length
        if wqe.opcodes is not None and wqe.opcodes.only.has_immediate:
            completion.flags = CompletionFlags.WITH_IMM
        qp.complete(qp.queues.send_cq, completion)

    def has_found_peer_closed(self, wqe: SendWqe) -> bool:
        """Libraries send an empty WRITE to learn whether the peer is still there, or to flush as they close.

        If a peer that has answered before has closed its end first, that is an answer and needs no reason.
        """
        is_probe: bool = wqe.kind.opcode is WorkOpcode.RDMA_WRITE and not wqe.length
        return is_probe and self.has_succeeded and wqe.reason.endswith(NO_SUCH_QP)

    def name(self, wqe: SendWqe) -> str:
        return self.qp.queues.send_cq.name_request(wqe.kind.opcode.name, wqe.wr_id)

    def flush(self) -> None:
        """Completes every send with WR_FLUSH_ERR. It runs again for those that are posted later."""
        wqe: SendWqe | None
        self.stop()
        flushed = self.outstanding.take_all()
        for _ in range(MAX_FLUSH):
            wqe = self.qp.queues.send.fetch()
            if wqe is None:
                break
            flushed.append(wqe)
        else:
            self.qp.scheduler.later(self)
        for wqe in flushed:
            wqe.status = Status.WR_FLUSH_ERR
            self.complete(wqe)

    def stop(self) -> None:
        self.retries.cancel()
        self.scatter.abandon()


def count_failed_send(counters: HwCounters, status: Status) -> None:
    counters.req_cqe_error += 1
    if status is Status.WR_FLUSH_ERR:
        counters.req_cqe_flush_error += 1
    elif status is Status.REM_INV_REQ_ERR:
        counters.req_remote_invalid_request += 1
    elif status is Status.REM_ACCESS_ERR:
        counters.req_remote_access_errors += 1
    elif status is Status.RETRY_EXC_ERR:
        counters.req_transport_retries_exceeded += 1
    elif status is Status.RNR_RETRY_EXC_ERR:
        counters.req_rnr_retries_exceeded += 1


def with_original_as_payload(burst: Burst, size: int) -> Burst:
    """An atomic's result lands in memory like the data of a READ.

    It has the host's byte order. But a ConnectX, which alone has shorter atomics, leaves those big-endian.
    """
    data = int.to_bytes(burst.original, ATOMIC_SIZE, byteorder if size == ATOMIC_SIZE else "big")
    result = Burst(burst.head, burst.tail)
    result.psn = burst.psn
    result.length = size
    result.payload = Buffer(size)
    result.payload.write(0, data[-size:])
    return result
