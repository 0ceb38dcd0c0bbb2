"""What every responder does: take a receive, place the payload, complete. And all of UD (IBA 9.8.3)."""

from __future__ import annotations

from errno import ESRCH

from softhca.native import Transfer
from softhca.scheduler import Task
from softhca.transport.codes import Access, CompletionFlags, CompletionOpcode, QpState, Status
from softhca.transport.context import QpContext
from softhca.transport.keys import AccessError
from softhca.transport.scatter import Placement, Scatter, describe_fault
from softhca.transport.work import MAX_FLUSH, Completion, WorkError, Wqe
from softhca.wire.burst import Burst
from softhca.wire.headers import SMI_QPN, Grh
from softhca.wire.opcodes import Operation
from softhca.wire.packet import global_header
from softhca.wire.roce import network_header, packet_type


class Responder(Task):
    """`receive` checks packets and queues their writes. `run`, later in the same turn, makes them."""

    def __init__(self, qp: QpContext) -> None:
        Task.__init__(self)
        self.qp = qp
        self.scatter = Scatter()
        self.expected_psn = 0
        self.wqe: Wqe | None = None  # the receive that the current message fills
        self.received = 0  # bytes of the current message so far
        self.unwritten: list[Completion] = []  # receives whose data never arrived, to be flushed

    def receive(self, burst: Burst) -> None:
        raise NotImplementedError

    def run(self) -> None:
        if self.qp.state is QpState.ERR:
            self.flush()
        elif self.qp.state is not QpState.RESET:
            self.settle()

    def settle(self) -> None:
        self.write()

    def take_receive(self) -> bool:
        if self.wqe is None:
            self.wqe = self.qp.queues.receive.take()
        return self.wqe is not None

    def fill_receive(self, transfer: Transfer, offset: int, length: int) -> None:
        wqe = self.wqe
        assert wqe is not None
        if wqe.status is not Status.SUCCESS:
            raise WorkError(wqe.status, wqe.reason)
        if offset + length > wqe.length:
            reason = f"the receive holds {wqe.length} bytes, and the message needs {offset + length} or more"
            raise WorkError(Status.LOC_LEN_ERR, reason)
        try:
            pd = self.qp.queues.receive.pd
            self.qp.keys.map_list(transfer, wqe, pd, Access.LOCAL_WRITE, offset, length)
        except AccessError as error:
            raise WorkError(Status.LOC_PROT_ERR, str(error)) from None

    def end_receive(self, burst: Burst, length: int) -> Completion:
        qp = self.qp
        completion = self.release_receive(Status.SUCCESS)
        completion.byte_len = length
        completion.solicited = burst.solicited
        completion.source_qp = qp.dest_qpn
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
        return completion

    def release_receive(self, status: Status) -> Completion:
        assert self.wqe is not None
        completion = Completion()
        completion.wr_id = self.wqe.wr_id
        completion.status = status
        self.wqe = None
        return completion

    def report(self, completion: Completion, status: Status, reason: str) -> None:
        """Completes a receive with an error."""
        self.mark_failed(completion, status, reason)
        self.qp.complete(self.qp.queues.receive_cq, completion)

    def mark_failed(self, completion: Completion, status: Status, reason: str) -> None:
        completion.status = status
        request = self.qp.queues.receive_cq.name_request("receive", completion.wr_id)
        self.qp.explain(f"{request}: {status.name}: {reason}")

    def fail_receive(self, status: Status, reason: str) -> None:
        """The current receive is at fault. That ends the QP, after the messages that came before."""
        if self.write():
            self.report(self.release_receive(status), status, reason)
            self.qp.set_state(QpState.ERR)

    def write(self) -> bool:
        """Makes the queued writes, then their completions. Returns False after a fault."""
        placement: Placement
        failed: Placement | None = None
        if not self.scatter.placements.count:
            return True
        transfer = self.scatter.transfer
        transfer.write()
        while self.scatter.placements.count:
            placement = self.scatter.placements.take()
            if failed is None and placement.end > transfer.moved:
                failed = placement
            if placement.completion is None:
                continue
            if failed is None:
                self.qp.complete(self.qp.queues.receive_cq, placement.completion)
            else:
                self.unwritten.append(placement.completion)
        if failed is not None:
            self.recover(failed)
        return failed is None

    def recover(self, failed: Placement) -> None:
        transfer = self.scatter.transfer
        if transfer.error == ESRCH:  # the program is gone, and a dead QP does not answer
            self.qp.set_state(QpState.ERR)
            return
        reason = describe_fault(transfer.error)
        if self.wqe is not None:
            self.unwritten.append(self.release_receive(Status.WR_FLUSH_ERR))
        has_receive = failed.burst.head.operation is Operation.SEND
        if has_receive:
            self.report(self.unwritten.pop(0), Status.LOC_PROT_ERR, reason)
        self.abort(
            failed.burst.psn + failed.packets_before(transfer.moved), failed.burst, reason, has_receive
        )

    def abort(self, psn: int, burst: Burst, reason: str, is_reported: bool) -> None:
        """Ends the QP after a fault in its own memory."""
        if not is_reported:
            self.qp.explain(f"{burst.head.name} failed: {reason}")
        self.qp.set_state(QpState.ERR)

    def flush(self) -> None:
        """Completes every receive with WR_FLUSH_ERR. Those of an SRQ stay, for the other QPs."""
        placement: Placement
        completion: Completion
        queue = self.qp.queues.receive
        flushed = self.unwritten
        self.unwritten = []
        for placement in self.scatter.placements:
            if placement.completion is not None:
                flushed.append(placement.completion)
        self.scatter.abandon()
        for _ in range(MAX_FLUSH):
            if self.wqe is None and not queue.is_shared:
                self.wqe = queue.fetch()
            if self.wqe is None:
                break
            flushed.append(self.release_receive(Status.WR_FLUSH_ERR))
        else:
            self.qp.scheduler.later(self)
        for completion in flushed:
            completion.status = Status.WR_FLUSH_ERR
            self.qp.complete(self.qp.queues.receive_cq, completion)


class DatagramResponder(Responder):
    """A datagram's receive begins with room for a GRH, whether the packet has one or not."""

    def receive(self, burst: Burst) -> None:
        qp = self.qp
        if burst.qkey != qp.qkey and qp.wire_number != SMI_QPN:
            qp.port.counters.qkey_violations += 1
            qp.explain(f"dropped a datagram with Q_Key {burst.qkey:#x}: the QP has {qp.qkey:#x}")
            return
        if not self.take_receive() or not self.check_room(burst):
            return
        before = self.scatter.transfer.size
        try:
            if burst.grh is not None:
                grh = global_header(burst, burst.grh)
                self.scatter.transfer.source(grh if qp.port.ethernet is None else network_header(grh), 0)
                self.fill_receive(self.scatter.transfer, 0, Grh.SIZE)
            self.fill_receive(self.scatter.prepare(burst), Grh.SIZE, burst.length)
        except WorkError as error:
            self.scatter.transfer.truncate(before)
            self.fail_receive(error.status, str(error))
            return
        completion = self.end_receive(burst, Grh.SIZE + burst.length)
        completion.source_qp = burst.source_qp
        if burst.grh is not None:
            completion.flags |= CompletionFlags.GRH
            if qp.port.ethernet is not None:
                completion.sl = packet_type(burst.grh)
        self.scatter.commit(burst).completion = completion

    def check_room(self, burst: Burst) -> bool:
        """Anyone can send a long datagram, so it must not break the QP. The receive waits for the next."""
        wqe = self.wqe
        assert wqe is not None
        if wqe.status is not Status.SUCCESS or Grh.SIZE + burst.length <= wqe.length:
            return True
        self.qp.explain(
            f"dropped a datagram of {burst.length} bytes: the receive holds {wqe.length}, "
            f"and the first {Grh.SIZE} of a receive are for a GRH"
        )
        return False
