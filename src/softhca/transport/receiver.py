"""The responder's dealings with its own program: taking receives, writing payloads, and completing receives.

A receive is a work request that offers buffers. Each SEND takes the oldest one and fills it. An RDMA WRITE
names its own destination, and takes a receive only if it has immediate data to report.

Writes are queued and made together, later in the turn. A completion waits behind the write of its data,
because the program may read the buffer as soon as it sees the completion.
"""

from __future__ import annotations

from typing import final

from softhca.native import Transfer
from softhca.scheduler import Task
from softhca.trace import TRACE_WORK
from softhca.transport.codes import Access, CompletionFlags, CompletionOpcode, Status
from softhca.transport.context import Target, TransportContext
from softhca.transport.errors import LOCAL_ERRORS, LOCAL_PROTECTION_ERROR, TransportError
from softhca.transport.keys import AccessError
from softhca.transport.queues import CompletionQueue
from softhca.transport.scatter import Placement, Scatter
from softhca.transport.work import MAX_FLUSH, Completion, Wqe
from softhca.wire.burst import Burst
from softhca.wire.opcodes import Operation
from softhca.wire.packet import global_header
from softhca.wire.roce import network_header, packet_type


@final
class Receiver:
    def __init__(self, qp: TransportContext, responder: Task) -> None:
        self.qp = qp
        self.responder = responder
        self.target: Target = qp.own_target  # On XRC, the responder chooses it for each message.
        self.wqe: Wqe | None = None  # This receive has left its queue, and is not yet filled.
        self.scatter = Scatter()
        # These receives were filled after a fault, so their data was never written.
        self.unwritten: list[tuple[CompletionQueue, Completion]] = []

    def take_receive(self) -> bool:
        """A receive that a dropped message has left behind serves the next one."""
        if self.wqe is None:
            self.wqe = self.target.queue.take()
            if TRACE_WORK.is_on and self.wqe is not None:
                receive = self.target.cq.name_request("RECV", self.wqe.wr_id)
                queue = "SRQ" if self.target.queue.is_shared else "receive queue"
                self.qp.trace(TRACE_WORK, f"takes {receive} from its {queue}: {self.wqe.length} bytes")
        return self.wqe is not None

    def check_room(self, length: int) -> None:
        """Checks that the receive is well formed, and can hold a message of this length."""
        wqe = self.wqe
        assert wqe is not None
        if wqe.status is not Status.SUCCESS:
            raise TransportError(LOCAL_ERRORS[wqe.status], wqe.reason)
        grh_room = self.qp.rules.grh_room
        if grh_room + length <= wqe.length:
            return
        if grh_room:
            reason = f"the receive holds {wqe.length}, and the first {grh_room} of a receive are for a GRH"
        else:
            reason = f"the receive holds {wqe.length} bytes, and the message needs {length} or more"
        raise TransportError(self.qp.rules.short_receive, reason)

    def fill(self, burst: Burst, offset: int) -> None:
        """Queues the write of a SEND's payload, which starts at this offset of its message."""
        qp = self.qp
        transfer: Transfer = self.scatter.transfer
        before = transfer.size
        try:
            if qp.rules.grh_room and burst.grh is not None:
                grh = global_header(burst, burst.grh)
                transfer.source(grh if qp.port.ethernet is None else network_header(grh), 0)
                self.map_buffers(0, qp.rules.grh_room)
            self.scatter.prepare(burst)
            self.map_buffers(qp.rules.grh_room + offset, burst.length)
        except AccessError as error:
            transfer.truncate(before)
            raise TransportError(LOCAL_PROTECTION_ERROR, str(error)) from None

    def map_buffers(self, offset: int, length: int) -> None:
        assert self.wqe is not None
        pd = self.target.queue.pd
        self.qp.keys.map_list(self.scatter.transfer, self.wqe, pd, Access.LOCAL_WRITE, offset, length)

    def complete_after(self, placement: Placement, length: int) -> Completion:
        """Makes the completion of a message of this length, which waits for the write of its last burst."""
        qp = self.qp
        burst = placement.burst
        completion = self.release()
        completion.byte_len = qp.rules.grh_room + length
        completion.solicited = burst.solicited
        completion.source_qp = qp.dest_qpn if qp.rules.is_connected else burst.source_qp
        completion.slid = burst.slid if qp.port.ethernet is None else 0
        completion.sl = burst.sl
        completion.dlid_path_bits = qp.port.path_bits(burst.dlid)
        completion.pkey_index = qp.pkey_index
        completion.port = qp.port.number
        if burst.tail.operation is Operation.RDMA_WRITE:
            completion.opcode = CompletionOpcode.RECV_RDMA_WITH_IMM
        if burst.tail.has_immediate:
            completion.flags = CompletionFlags.WITH_IMM
            completion.immediate = burst.immediate
        elif burst.tail.has_invalidate:
            completion.flags = CompletionFlags.WITH_INV
            completion.invalidated_rkey = burst.invalidate_rkey
        if qp.rules.grh_room and burst.grh is not None:
            completion.flags |= CompletionFlags.GRH
            if qp.port.ethernet is not None:  # RoCE has no service level, and uses the field for this.
                completion.sl = packet_type(burst.grh)
        placement.completion = completion
        placement.cq = self.target.cq
        return completion

    def release(self) -> Completion:
        assert self.wqe is not None
        completion = Completion()
        completion.wr_id = self.wqe.wr_id
        self.wqe = None
        return completion

    def write(self) -> Placement | None:
        """Makes the queued writes, and then their completions. After a fault, returns where it occurred."""
        failed: Placement | None = None
        transfer: Transfer = self.scatter.transfer
        transfer.write()
        while self.scatter.placements.count:
            placement: Placement = self.scatter.placements.take()
            if failed is None and placement.end > transfer.moved:
                failed = placement
            if placement.completion is None or placement.cq is None:
                continue
            if failed is None:
                self.complete(placement.cq, placement.completion)
            else:
                self.unwritten.append((placement.cq, placement.completion))
        return failed

    def complete(self, cq: CompletionQueue, completion: Completion) -> None:
        if completion.status is not Status.SUCCESS:
            self.qp.port.hw_counters.resp_cqe_error += 1
            if completion.status is Status.WR_FLUSH_ERR:
                self.qp.port.hw_counters.resp_cqe_flush_error += 1
        self.qp.complete(cq, completion)

    def mark_failed(self, cq: CompletionQueue, completion: Completion, status: Status, reason: str) -> None:
        completion.status = status
        self.qp.explain(f"{cq.name_request('receive', completion.wr_id)}: {status.name}: {reason}")

    def fail_oldest(self, status: Status, reason: str) -> None:
        """Completes the oldest receive that has been taken, with an error."""
        cq, completion = self.unwritten.pop(0) if self.unwritten else (self.target.cq, self.release())
        self.mark_failed(cq, completion, status, reason)
        self.complete(cq, completion)

    def forget(self, target: Target) -> None:
        """An XRC SRQ is being destroyed. The receives that were taken from it get no completion."""
        self.unwritten = [entry for entry in self.unwritten if entry[0] is not target.cq]
        if self.target is target:
            self.target = self.qp.own_target
            self.wqe = None

    def flush(self) -> None:
        """Completes every receive with WR_FLUSH_ERR. Those that still wait in an SRQ stay for other QPs."""
        placement: Placement
        completion: Completion
        own: Target = self.qp.own_target
        flushed = self.unwritten
        self.unwritten = []
        for placement in self.scatter.placements:
            if placement.completion is not None and placement.cq is not None:
                flushed.append((placement.cq, placement.completion))
        self.scatter.abandon()
        if self.wqe is not None:
            flushed.append((self.target.cq, self.release()))
        for _ in range(MAX_FLUSH):
            self.wqe = None if own.queue.is_shared else own.queue.fetch()
            if self.wqe is None:
                break
            flushed.append((own.cq, self.release()))
        else:
            self.qp.scheduler.later(self.responder)
        for cq, completion in flushed:
            completion.status = Status.WR_FLUSH_ERR
            self.complete(cq, completion)
