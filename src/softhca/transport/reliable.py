"""The RC responder: executes each request once and in order, and acknowledges it (IBA 9.7.4, 9.7.5)."""

from __future__ import annotations

from errno import ESRCH
from sys import byteorder
from typing import Final

from softhca.native import U64, Buffer, Transfer
from softhca.transport.codes import Access, Event, QpState, Status
from softhca.transport.connected import ConnectedResponder, InvalidRequest, NotReady
from softhca.transport.context import QpContext
from softhca.transport.keys import AccessError, Region
from softhca.transport.replies import Replies, Reply, ReplyFailed
from softhca.transport.scatter import Placement, describe_fault
from softhca.transport.windows import find_invalidatable
from softhca.transport.work import ATOMIC_SIZE, MAX_MESSAGE, WorkError
from softhca.wire.burst import Burst, packets_for, psn_distance
from softhca.wire.headers import NO_CREDIT_COUNT, PSN_MASK, AckKind, NakCode
from softhca.wire.opcodes import SEQUENCES, Opcode, Operation, Service

ACKNOWLEDGE: Final[Opcode] = SEQUENCES[Service.RC, Operation.ACKNOWLEDGE, None].only
MAX_REPLIES: Final = 256  # more than any requester may have outstanding
ALL_64_BITS: Final[U64] = (1 << 64) - 1


class ReliableResponder(ConnectedResponder):
    def __init__(self, qp: QpContext) -> None:
        ConnectedResponder.__init__(self, qp)
        self.replies = Replies(qp, self)
        self.atomic_results: list[Reply] = []
        self.is_ack_due = False
        self.nak: Burst | None = None  # like an ACK, it waits behind the replies to earlier requests
        self.is_out_of_sequence = False  # a NAK has asked for expected_psn, and one is enough
        self.is_doomed = False  # the QP fails as soon as its last ACK or NAK is sent
        self.final_event: Event | None = None

    def receive(self, burst: Burst) -> None:
        if self.is_doomed:
            return
        ahead = psn_distance(burst.psn, self.expected_psn)
        if ahead == 0:
            self.attempt(burst)
        elif ahead > 0:
            if not self.is_out_of_sequence:
                self.queue_nak(AckKind.NAK, NakCode.PSN_SEQUENCE_ERROR, self.expected_psn)
            self.blame_psn(burst)
        elif ahead + burst.count > 0:
            self.receive(burst.slice(0, -ahead))
            self.receive(burst.slice(-ahead, burst.count))
        else:
            self.repeat(burst)
            self.blame_psn(burst)

    def blame_psn(self, burst: Burst) -> None:
        if burst.witness is not None and not burst.witness.reason:
            burst.lose(f"it expects PSN {self.expected_psn:#x} and got {burst.psn:#x}")

    def execute(self, burst: Burst) -> None:
        operation = burst.head.operation
        if operation is Operation.SEND or operation is Operation.RDMA_WRITE:
            ConnectedResponder.execute(self, burst)
            self.is_ack_due |= burst.ack_request
        elif not self.make_room(operation):
            return
        elif operation is Operation.RDMA_READ:
            self.execute_read(burst)
        else:
            self.execute_atomic(burst)
        if not self.is_doomed:
            self.is_out_of_sequence = False
            self.nak = None
        if burst.tail.has_invalidate:
            self.invalidate(burst.invalidate_rkey)

    def invalidate(self, rkey: int) -> None:
        """The last step of a SEND with invalidate.

        The message has been delivered by now, so the sender gets its ACK even if the key is refused. That is
        an error of the receiver alone (class J in IBA 9.9.3), whose QP fails after the ACK.
        """
        qp = self.qp
        try:
            find_invalidatable(qp.keys, rkey, qp.pd, qp.number).unbind()
        except AccessError as error:
            placement: Placement = self.scatter.placements.peek(self.scatter.placements.count - 1)
            assert placement.completion is not None
            self.mark_failed(placement.completion, Status.MW_BIND_ERR, f"SEND with invalidate: {error}")
            self.is_doomed = True

    def make_room(self, operation: Operation) -> bool:
        """Before a READ or an atomic: earlier writes must be in memory, and a reply slot free."""
        limit = self.qp.max_dest_rd_atomic
        if operation is Operation.ATOMIC_WRITE:
            limit = max(limit, 1)
        is_full = len(self.replies.queue) >= limit and self.replies.count_new() >= limit
        if is_full or operation is not Operation.RDMA_READ or self.scatter.placements.count:
            self.send_replies()
        if not self.write() or self.is_doomed or self.qp.state is QpState.ERR:
            return False
        if is_full and self.replies.count_new() >= limit:
            raise InvalidRequest(f"more READs and atomics at once than its max_dest_rd_atomic of {limit}")
        return True

    def execute_read(self, burst: Burst) -> None:
        self.check_allowed(Access.REMOTE_READ)
        if burst.dma_length > MAX_MESSAGE:
            raise InvalidRequest(f"a READ of {burst.dma_length} bytes exceeds 2 GiB")
        if burst.dma_length:
            self.check_key(burst.rkey, Access.REMOTE_READ, burst.address, burst.dma_length)
        self.queue_reply(Reply(burst))

    def execute_atomic(self, burst: Burst) -> None:
        is_write = burst.head.operation is Operation.ATOMIC_WRITE
        access = Access.REMOTE_WRITE if is_write else Access.REMOTE_ATOMIC
        self.check_allowed(access)
        if burst.address % ATOMIC_SIZE or burst.length != (ATOMIC_SIZE if is_write else 0):
            raise InvalidRequest(
                f"an atomic needs {ATOMIC_SIZE} aligned bytes; the address is {burst.address:#x}"
            )
        region = self.check_key(burst.rkey, access, burst.address, ATOMIC_SIZE)
        reply = Reply(burst)
        if is_write:
            region.map(self.scatter.prepare(burst), burst.address - region.start, ATOMIC_SIZE)
            self.scatter.commit(burst)
        elif not self.compute(reply, region):
            return
        if self.write():
            self.queue_reply(reply)
            self.atomic_results.append(reply)
            del self.atomic_results[:-MAX_REPLIES]

    def compute(self, reply: Reply, region: Region) -> bool:
        """Reads the operand, and queues the write of its new value. Returns False after a fault."""
        request = reply.request
        transfer: Transfer = self.scatter.transfer
        region.map(transfer, request.address - region.start, ATOMIC_SIZE)
        operand: Buffer = transfer.read()
        if transfer.error:
            self.reply_failed(ReplyFailed(request, request.psn, transfer.error))
            return False
        reply.original = int.from_bytes(operand.read(0, ATOMIC_SIZE), byteorder)
        value: U64 = reply.original
        if request.head.operation is Operation.FETCH_ADD:
            value = (value + request.swap_add) & ALL_64_BITS
        elif value == request.compare:
            value = request.swap_add
        # Writing an unchanged value back would undo what a processor has stored there since we read it.
        if value != reply.original:
            operand.write(0, int.to_bytes(value, ATOMIC_SIZE, byteorder))
            transfer.source(operand, 0)
            region.map(transfer, request.address - region.start, ATOMIC_SIZE)
            self.scatter.commit(request)
        return True

    def queue_reply(self, reply: Reply) -> None:
        self.move_on(packets_for(reply.length, self.qp.mtu), True)
        reply.msn = self.msn
        self.replies.queue.append(reply)
        self.is_ack_due = False  # a reply acknowledges all that came before it

    def repeat(self, burst: Burst) -> None:
        """Answers a duplicate. A READ runs again; an atomic must not, so its result was kept (C9-110)."""
        saved: Reply
        operation = burst.head.operation
        if operation is Operation.SEND or operation is Operation.RDMA_WRITE:
            self.is_ack_due = True
            return
        if len(self.replies.queue) >= MAX_REPLIES:
            return
        reply = Reply(burst)
        reply.msn = self.msn
        if operation is not Operation.RDMA_READ:
            for saved in self.atomic_results:
                if saved.request.psn == burst.psn:
                    reply.original = saved.original
                    self.replies.repeat(reply)
        elif self.qp.access & Access.REMOTE_READ:
            behind = -psn_distance(burst.psn, self.expected_psn)
            if packets_for(reply.length, self.qp.mtu) <= behind:
                self.replies.repeat(reply)

    def refuse(self, burst: Burst, error: Exception) -> None:
        if isinstance(error, NotReady):
            self.queue_nak(AckKind.RNR_NAK, self.qp.min_rnr_timer, burst.psn)
            return
        if not self.write():
            return
        code, status, event = NakCode.INVALID_REQUEST, Status.REM_INV_REQ_ERR, Event.QP_REQ_ERR
        if isinstance(error, AccessError):
            code, status, event = NakCode.REMOTE_ACCESS_ERROR, Status.LOC_ACCESS_ERR, Event.QP_ACCESS_ERR
        elif isinstance(error, WorkError):
            status = error.status
            if status is not Status.LOC_LEN_ERR:
                code = NakCode.REMOTE_OPERATIONAL_ERROR
        # The error goes to the receive that the message has taken, or else to the event queue.
        has_receive = self.wqe is not None or (burst.tail.has_immediate and self.take_receive())
        if has_receive:
            self.report(self.release_receive(status), status, str(error))
        self.doom(burst, burst.psn, code, str(error), None if has_receive else event)

    def abort(self, psn: int, burst: Burst, reason: str, is_reported: bool) -> None:
        event = None if is_reported else Event.QP_FATAL
        self.doom(burst, psn, NakCode.REMOTE_OPERATIONAL_ERROR, reason, event)

    def reply_failed(self, failure: ReplyFailed) -> None:
        if isinstance(failure.error, AccessError):
            reason = str(failure.error)
            self.doom(failure.request, failure.psn, NakCode.REMOTE_ACCESS_ERROR, reason, Event.QP_ACCESS_ERR)
        elif failure.error == ESRCH:
            self.qp.set_state(QpState.ERR)
        else:
            self.abort(failure.psn, failure.request, describe_fault(failure.error), False)

    def doom(self, request: Burst, psn: int, code: NakCode, reason: str, event: Event | None) -> None:
        request.lose(f"at QP {self.qp.number:#x} of {self.qp.adapter.description}, {reason}")
        self.queue_nak(AckKind.NAK, code, psn)
        self.is_doomed = True
        self.final_event = event

    def queue_nak(self, kind: AckKind, code: int, psn: int) -> None:
        self.is_out_of_sequence = True
        self.nak = self.acknowledgement(kind, code, psn)

    def acknowledgement(self, kind: AckKind, code: int, psn: int) -> Burst:
        burst = Burst(ACKNOWLEDGE, ACKNOWLEDGE)
        burst.ack_kind = kind
        burst.ack_code = code
        burst.psn = psn & PSN_MASK
        burst.msn = self.msn
        return burst

    def send_replies(self) -> None:
        if self.replies.queue:
            try:
                self.replies.send()
            except ReplyFailed as failure:
                self.reply_failed(failure)

    def settle(self) -> None:
        """One ACK covers all that came in this turn."""
        qp = self.qp
        self.send_replies()
        self.write()
        if qp.state is QpState.ERR:
            return
        if self.replies.queue:
            if not self.replies.is_held:
                qp.scheduler.later(self)
            return
        if self.nak is not None:
            qp.transmit(self.nak)
        elif self.is_ack_due:
            qp.transmit(self.acknowledgement(AckKind.ACK, NO_CREDIT_COUNT, self.expected_psn - 1))
        self.nak = None
        self.is_ack_due = False
        if self.is_doomed:
            if self.final_event is not None:
                qp.raise_event(self.final_event)
            qp.set_state(QpState.ERR)
