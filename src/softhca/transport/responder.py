"""The responder: the part of a queue pair (QP) that executes what its peer asks for (IBA 9.7.4, 9.8).

Each request packet carries a packet sequence number (PSN). On a reliable connection, the expected one is
executed and acknowledged. An earlier one is a duplicate: it is acknowledged again, but not executed again.
A later one means that packets were lost. It gets one negative acknowledgement (NAK), after which the peer
sends everything again from that point.

An unreliable connection never answers. After a gap it drops the rest of the message, and waits for the first
packet of the next. A datagram is a whole message in one packet, so its PSN does not matter.

`receive` is the specification's row of checks. A check that fails raises an error whose class, in errors.py,
says what follows.
"""

from __future__ import annotations

from errno import ESRCH
from typing import Final, final

from softhca.native import U64
from softhca.scheduler import Task
from softhca.trace import TRACE_ACK
from softhca.transport.atomics import apply_atomic
from softhca.transport.choices import Reordering
from softhca.transport.codes import Access, Event, QpState, Status, describe_access
from softhca.transport.context import NO_XRC_DOMAIN, Target, TransportContext
from softhca.transport.errors import (
    ACCESS_VIOLATION,
    INVALID_REQUEST,
    LOCAL_PROTECTION_ERROR,
    XRC_VIOLATION,
    ErrorClass,
    ReceiverNotReady,
    TransportError,
    describe_fault,
)
from softhca.transport.keys import AccessError, Region
from softhca.transport.receiver import Receiver
from softhca.transport.responses import Response, ResponseFailed, Responses
from softhca.transport.scatter import Placement
from softhca.transport.services import ServiceRules
from softhca.transport.windows import find_invalidatable
from softhca.transport.work import ATOMIC_SIZE, MAX_MESSAGE, Completion, is_atomic_size
from softhca.wire.burst import Burst, describe_psns, packets_for, psn_distance
from softhca.wire.headers import PSN_MASK, AckKind, NakCode
from softhca.wire.opcodes import Operation

NO_REMOTE_ACCESS: Final = 0


class QpHasFailed(Exception):
    """The QP has failed over earlier work, so the request at hand is not executed."""


def access_needed(operation: Operation) -> int:
    """The right that both the QP and the request's remote key (R_Key) must grant."""
    if operation is Operation.SEND:
        return NO_REMOTE_ACCESS
    if operation is Operation.RDMA_WRITE or operation is Operation.ATOMIC_WRITE:
        return Access.REMOTE_WRITE
    return Access.REMOTE_READ if operation is Operation.RDMA_READ else Access.REMOTE_ATOMIC


@final
class Responder(Task):
    """`receive` queues writes and responses. `run`, later in the same turn, makes and sends them."""

    def __init__(self, qp: TransportContext) -> None:
        Task.__init__(self)
        self.qp = qp
        self.rules: ServiceRules = qp.rules
        self.receiver = Receiver(qp, self)
        self.responses = Responses(qp, self)
        self.expected_psn = 0
        self.has_sent_nak = False  # The peer has been asked for expected_psn, and one NAK is enough.
        self.was_not_ready = False  # The latest NAK was for want of a receive, and not for a lost packet.
        self.is_failing = False  # The QP goes to the error state as soon as its last response is sent.
        self.failure_event: Event | None = None
        # These describe the message in progress. Only its first packet has the address, key and length.
        self.operation: Operation | None = None
        self.received = 0
        self.address: U64 = 0
        self.rkey = 0
        self.dma_length = 0
        self.reordering: Reordering | None = None
        if qp.resources.choices is not None:
            self.reordering = qp.resources.choices.reordering_for(self)

    def stop(self) -> None:
        if self.reordering is not None:
            self.reordering.stop()

    def receive(self, burst: Burst) -> None:
        self.responses.peer_backlog = burst.backlog
        if not self.check_sequence(burst):
            return
        try:
            if self.qp.xrc_domain != NO_XRC_DOMAIN:
                self.check_srq(burst)
            self.check_opcode(burst)
            if self.pass_to_extension(burst):
                return
            self.check_resources(burst)
            self.check_length(burst)
            region = self.check_key(burst)
            placement = self.execute(burst, region)
            self.complete(burst, placement)
            self.acknowledge(burst)
        except (TransportError, ReceiverNotReady) as error:
            self.refuse(burst, error)
        except QpHasFailed:
            pass

    # The checks

    def check_sequence(self, burst: Burst) -> bool:
        """Whether these packets are the next to be executed. It deals with those that are not."""
        if self.is_failing:
            return False
        if self.rules.is_reliable:
            ahead = psn_distance(burst.psn, self.expected_psn)
            if ahead != 0:
                self.receive_out_of_sequence(burst, ahead)
            return ahead == 0
        if not self.rules.is_connected:
            return True
        if burst.head.starts:
            self.expected_psn = burst.psn
            self.operation = None
        elif self.operation is None or burst.psn != self.expected_psn:
            self.operation = None
            self.qp.adapter.drop(burst, "the start of its message was lost or refused")
            return False
        return True

    def check_srq(self, burst: Burst) -> None:
        """Each packet of an XRC request names an SRQ of the QP's domain, which gives it its CQ and its PD."""
        target: Target = self.qp.choose_target(burst)
        if self.operation is None and self.receiver.wqe is None:
            self.receiver.target = target
        if target is self.qp.own_target:
            is_known: bool = burst.srqn in self.qp.resources.xrc_srqs
            problem = "belongs to another XRC domain than the QP" if is_known else "does not exist"
        elif target is not self.receiver.target:
            problem = "is not the one to which the message began"
        else:
            return
        raise TransportError(XRC_VIOLATION, f"XRC SRQ {burst.srqn:#x} {problem}")

    def check_opcode(self, burst: Burst) -> None:
        """The opcode must follow the one before, and all packets of a message but the last must be full."""
        if self.operation is not (None if burst.head.starts else burst.head.operation):
            place = "between messages" if self.operation is None else f"inside a {self.operation.name}"
            raise TransportError(INVALID_REQUEST, f"{burst.head.name} came {place}")
        if self.rules.is_connected and not burst.is_cut_at(self.qp.mtu):
            reason = f"{burst.head.name} has {burst.length} bytes, and the path MTU here is {self.qp.mtu}"
            raise TransportError(INVALID_REQUEST, reason)
        if burst.head.starts:
            self.start_message(burst)

    def start_message(self, burst: Burst) -> None:
        self.received = 0
        self.address = burst.address
        self.rkey = burst.rkey
        self.dma_length = burst.dma_length

    def check_resources(self, burst: Burst) -> None:
        """A SEND needs a receive. The other operations need the QP's permission, and some need a response."""
        operation = burst.head.operation
        if operation is Operation.SEND:
            self.take_receive()
            return
        if burst.head.needs_response:
            self.reserve_response(operation)
        access = access_needed(operation)
        if not self.qp.access & access:
            raise TransportError(INVALID_REQUEST, f"its qp_access_flags lack {describe_access(access)}")

    def take_receive(self) -> None:
        if not self.receiver.take_receive():
            raise ReceiverNotReady

    def reserve_response(self, operation: Operation) -> None:
        """A READ or an atomic must see all earlier writes, and an atomic must not change earlier READs."""
        limit = self.qp.max_dest_rd_atomic
        if operation is Operation.ATOMIC_WRITE:
            limit = max(limit, 1)
        if self.reordering is not None:
            self.reordering.before_response(operation)
        was_full = self.responses.is_full(limit)
        if was_full or operation is not Operation.RDMA_READ or self.receiver.scatter.placements.count:
            self.send_data()
        self.finish_earlier_work()
        if was_full and self.responses.is_full(limit):
            reason = f"more READs and atomics at once than its max_dest_rd_atomic of {limit}"
            raise TransportError(INVALID_REQUEST, reason)

    def check_length(self, burst: Burst) -> None:
        operation = burst.head.operation
        total = self.received + burst.length
        if operation is Operation.SEND:
            self.receiver.check_room(total)
        elif operation is Operation.RDMA_WRITE:
            announced = self.dma_length
            if announced > MAX_MESSAGE or total > announced or burst.tail.ends != (total == announced):
                reason = f"an RDMA WRITE announced {announced} bytes and brought {total}"
                raise TransportError(INVALID_REQUEST, reason)
        elif operation is Operation.RDMA_READ:
            if self.dma_length > MAX_MESSAGE:
                raise TransportError(INVALID_REQUEST, f"a READ of {self.dma_length} bytes exceeds 2 GiB")
        else:
            self.check_atomic(burst)

    def check_atomic(self, burst: Burst) -> None:
        size: int = burst.dma_length if burst.head.is_masked else ATOMIC_SIZE
        payload: int = ATOMIC_SIZE if burst.head.operation is Operation.ATOMIC_WRITE else 0
        if not is_atomic_size(size, burst.head.is_masked):
            raise TransportError(INVALID_REQUEST, f"no atomic works on {size} bytes")
        if self.address % size or burst.length != payload:
            reason = f"an atomic needs {size} aligned bytes; the address is {self.address:#x}"
            raise TransportError(INVALID_REQUEST, reason)
        self.dma_length = size

    def check_key(self, burst: Burst) -> Region | None:
        """Finds the memory that the R_Key names. A SEND has no R_Key, and zero bytes need none (C9-88).

        Each burst of a long WRITE is checked anew, because the program may revoke the key meanwhile.
        """
        access = access_needed(burst.head.operation)
        if access == NO_REMOTE_ACCESS or not self.dma_length:
            return None
        pd = self.receiver.target.pd
        return self.qp.keys.check(self.rkey, pd, self.qp.number, access, self.address, self.dma_length)

    # The work

    def execute(self, burst: Burst, region: Region | None) -> Placement | None:
        """Returns the queued write of a SEND or a WRITE. The other operations queue a response."""
        scatter = self.receiver.scatter
        if burst.head.needs_response:
            response = Response(burst, self.receiver.target.pd)
            if region is not None and burst.head.operation is not Operation.RDMA_READ:
                response.original = self.execute_atomic(burst, region)
                self.qp.port.hw_counters.rx_atomic_requests += 1
            else:
                self.qp.port.hw_counters.rx_read_requests += 1
            self.queue_response(response)
            return None
        if burst.head.operation is Operation.SEND:
            if self.reordering is None or not self.reordering.takes_payload(burst, None):
                self.receiver.fill(burst, self.received)
        else:
            if burst.tail.has_immediate:  # Only the last packet shows that a WRITE needs a receive.
                self.take_receive()
            if region is not None and (
                self.reordering is None or not self.reordering.takes_payload(burst, region)
            ):
                region.map(scatter.prepare(burst), self.address - region.start + self.received, burst.length)
            if burst.tail.ends:
                self.qp.port.hw_counters.rx_write_requests += 1
        self.received += burst.length
        self.operation = burst.head.operation
        self.advance(burst.count, burst.tail.ends)
        return scatter.commit(burst)

    def execute_atomic(self, burst: Burst, region: Region) -> U64:
        try:
            original: U64 = apply_atomic(burst, region, self.dma_length, self.receiver.scatter)
        except ResponseFailed as failure:
            self.on_response_failed(failure)
            raise QpHasFailed from None
        self.finish_earlier_work()
        return original

    def pass_to_extension(self, burst: Burst) -> bool:
        extension = self.qp.extension
        if extension is None or not extension.claims(burst):
            return False
        self.finish_earlier_work()
        response = Response(burst, self.receiver.target.pd)
        response.original = extension.respond(burst)
        response.is_counted = False
        self.queue_response(response)
        self.acknowledge(burst)
        return True

    def queue_response(self, response: Response) -> None:
        """A READ uses up one PSN for each packet of its response."""
        self.advance(packets_for(response.length, self.qp.mtu), True)
        self.responses.add(response)

    def advance(self, psns: int, ends_message: bool) -> None:
        if self.rules.is_connected:
            self.expected_psn = (self.expected_psn + psns) & PSN_MASK
        if ends_message:
            self.operation = None
            self.responses.msn = (self.responses.msn + 1) & PSN_MASK

    def complete(self, burst: Burst, placement: Placement | None) -> None:
        """The end of a SEND, or of a WRITE with immediate data, completes its receive."""
        is_send: bool = burst.head.operation is Operation.SEND
        if placement is not None and burst.tail.ends and (is_send or burst.tail.has_immediate):
            completion = self.receiver.complete_after(placement, self.received)
            if burst.tail.has_invalidate:
                self.invalidate(burst.invalidate_rkey, completion)

    def invalidate(self, rkey: int, completion: Completion) -> None:
        """The last step of a SEND with invalidate.

        The message has been delivered by now, so the sender gets its ACK even if the key is refused. That is
        an error of the receiver alone (class J in IBA 9.9.3), whose QP fails after the ACK.
        """
        target = self.receiver.target
        try:
            find_invalidatable(self.qp.keys, rkey, target.pd, self.qp.number, True).unbind()
        except AccessError as error:
            reason = f"SEND with invalidate: {error}"
            self.receiver.mark_failed(target.cq, completion, Status.MW_BIND_ERR, reason)
            self.is_failing = True

    def acknowledge(self, burst: Burst) -> None:
        """The expected packet has come, so a NAK that asks for it is no longer needed."""
        if self.rules.is_reliable:
            self.has_sent_nak = False
            self.responses.nak = None
            self.responses.is_ack_due |= burst.ack_request and not burst.head.needs_response

    def run(self) -> None:
        qp = self.qp
        if qp.state is QpState.ERR:
            self.receiver.flush()
        elif qp.state is not QpState.RESET:
            if self.reordering is not None and self.reordering.holds_turn():
                return
            self.send_data()
            if qp.observer is None or not qp.observer.holds_writes():
                self.write()
            if self.rules.is_reliable:
                self.finish_turn()

    def finish_turn(self) -> None:
        if self.qp.state is QpState.ERR:
            return
        if self.responses.queue:
            if not self.responses.is_held_back:
                self.qp.scheduler.later(self)
            return
        self.responses.send_acknowledgement(self.expected_psn - 1)
        if self.is_failing:
            if self.failure_event is not None:
                self.qp.raise_event(self.failure_event)
            self.qp.set_state(QpState.ERR)

    def send_data(self) -> None:
        if self.responses.queue:
            try:
                self.responses.send_data()
            except ResponseFailed as failure:
                self.on_response_failed(failure)

    def write(self) -> bool:
        """Makes the queued writes. Returns False after a fault, which ends the QP."""
        if not self.receiver.scatter.placements.count:
            return True
        if self.reordering is not None:
            self.reordering.queue_late_pieces()
        failed = self.receiver.write()
        if failed is not None:
            transfer = self.receiver.scatter.transfer
            psn = failed.burst.psn + failed.packets_before(transfer.moved)
            self.on_memory_fault(failed.burst, psn, transfer.error)
        return failed is None

    def finish_earlier_work(self) -> None:
        if not self.write() or self.is_failing or self.qp.state is QpState.ERR:
            raise QpHasFailed

    # Lost packets and errors

    def receive_out_of_sequence(self, burst: Burst, ahead: int) -> None:
        if ahead < 0 < ahead + burst.count:  # It begins with duplicates, and goes on with new packets.
            self.receive(burst.slice(0, -ahead))
            self.receive(burst.slice(-ahead, burst.count))
            return
        if TRACE_ACK.is_on:
            finding = "packets are missing" if ahead > 0 else "a duplicate"
            got = describe_psns(burst.psn, burst.count)
            self.qp.trace(TRACE_ACK, f"expects PSN {self.expected_psn:#x} and gets {got}: {finding}")
        if ahead < 0:
            self.qp.port.hw_counters.duplicate_request += burst.count
            self.answer_duplicate(burst, -ahead)
        else:
            if not self.has_sent_nak:
                self.queue_nak(AckKind.NAK, NakCode.PSN_SEQUENCE_ERROR, self.expected_psn)
            if not self.was_not_ready:
                self.qp.port.hw_counters.out_of_sequence += burst.count
        if burst.loss_report is not None and not burst.loss_report.reason:
            burst.report_loss(f"it expects PSN {self.expected_psn:#x} and got {burst.psn:#x}")

    def answer_duplicate(self, burst: Burst, behind: int) -> None:
        if not burst.head.needs_response:
            self.responses.is_ack_due = True
            return
        # A repeated READ must not reach past the PSNs that have been used up.
        if burst.head.operation is not Operation.RDMA_READ or (
            self.qp.access & Access.REMOTE_READ and packets_for(burst.dma_length, self.qp.mtu) <= behind
        ):
            self.responses.repeat(burst, self.qp.choose_target(burst).pd)

    def queue_nak(self, kind: AckKind, code: int, psn: int) -> None:
        self.has_sent_nak = True
        self.was_not_ready = kind == AckKind.RNR_NAK
        self.responses.queue_nak(kind, code, psn)

    def refuse(self, burst: Burst, error: TransportError | ReceiverNotReady) -> None:
        """A refused burst has changed nothing. Halving it finds the one packet that hardware would refuse."""
        if burst.count > 1:
            self.receive(burst.slice(0, burst.count // 2))
            if self.qp.state is not QpState.ERR:
                self.receive(burst.slice(burst.count // 2, burst.count))
        elif isinstance(error, ReceiverNotReady):
            self.qp.port.hw_counters.out_of_buffer += 1
            if self.rules.is_reliable:
                self.queue_nak(AckKind.RNR_NAK, self.qp.min_rnr_timer, burst.psn)
            else:
                self.qp.count_drop(burst)
                self.drop(burst, "no receive is posted")
        elif not (self.rules.is_reliable or error.error_class.is_local):
            name = burst.head.name if self.rules.is_connected else f"a datagram of {burst.length} bytes"
            self.qp.explain(f"dropped {name}: {error}")
            self.count_error(error.error_class)
            self.drop(burst, str(error))
        elif self.write():  # The messages that came before this one are still delivered.
            has_receive: bool = self.receiver.wqe is not None or (
                burst.tail.has_immediate and self.receiver.take_receive()
            )
            self.fail(burst, burst.psn, error.error_class, str(error), has_receive)

    def count_error(self, error_class: ErrorClass) -> None:
        if error_class is ACCESS_VIOLATION:
            self.qp.port.hw_counters.resp_remote_access_errors += 1
        elif error_class.status is Status.LOC_LEN_ERR:
            self.qp.port.hw_counters.resp_local_length_error += 1

    def drop(self, burst: Burst, reason: str) -> None:
        self.operation = None
        self.qp.adapter.drop(burst, reason)

    def on_response_failed(self, failure: ResponseFailed) -> None:
        if isinstance(failure.cause, AccessError):
            self.fail(failure.request, failure.psn, failure.cause.error_class, str(failure.cause), False)
        else:
            self.on_memory_fault(failure.request, failure.psn, failure.cause)

    def on_memory_fault(self, request: Burst, psn: int, errno: int) -> None:
        if errno == ESRCH and self.qp.xrc_domain != NO_XRC_DOMAIN:  # The QP outlives the SRQ's program.
            self.fail(
                request, psn, XRC_VIOLATION, f"the program of XRC SRQ {request.srqn:#x} has ended", False
            )
        elif errno == ESRCH:  # The program is gone, and the QP of a dead program does not answer.
            self.qp.set_state(QpState.ERR)
        else:
            has_receive: bool = request.head.operation is Operation.SEND
            self.fail(request, psn, LOCAL_PROTECTION_ERROR, describe_fault(errno), has_receive)

    def fail(self, request: Burst, psn: int, error_class: ErrorClass, reason: str, has_receive: bool) -> None:
        """Ends the QP because of the packet with this PSN. A reliable QP first sends its NAK."""
        qp = self.qp
        self.count_error(error_class)
        if has_receive:
            self.receiver.fail_oldest(error_class.status, reason)
        if self.rules.is_reliable:
            request.report_loss(f"at QP {qp.number:#x} of {qp.adapter.description}, {reason}")
            self.queue_nak(AckKind.NAK, error_class.nak, psn)
            self.is_failing = True
            self.failure_event = None if has_receive else error_class.event
        else:
            if not has_receive:
                qp.explain(f"{request.head.name} failed: {reason}")
            qp.set_state(QpState.ERR)
