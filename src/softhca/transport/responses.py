"""What a reliable responder sends back, in the order of the requests (IBA 9.7.5.1).

A READ is answered with its data, in as many packets as that takes, and an atomic with the value that the
memory had before. SENDs and WRITEs are answered by an acknowledgement (ACK), which covers everything up to
its packet sequence number (PSN). So this responder sends at most one ACK in each turn.

A negative acknowledgement (NAK) also acknowledges all that came before its PSN. That is why an ACK or a NAK
waits until the responses to all earlier READs and atomics have been sent.
"""

from __future__ import annotations

from typing import Final, final

from softhca.native import U64, Buffer, Transfer, short_lived
from softhca.scheduler import Task
from softhca.trace import TRACE_ACK
from softhca.transport.codes import Access
from softhca.transport.context import TransportContext
from softhca.transport.keys import AccessError
from softhca.transport.services import ResponseOpcodes
from softhca.wire.backlog import Backlog
from softhca.wire.burst import MAX_BURST_BYTES, Burst, new_burst, packets_for, psn_distance
from softhca.wire.headers import NO_CREDIT_COUNT, PSN_MASK, AckKind
from softhca.wire.opcodes import OpcodeSequence, Operation

MAX_RESPONSES: Final = 256  # No requester may have so many READs and atomics outstanding.


@final
@short_lived
class Response:
    """The response to one READ or atomic. `psn` and `done` move on as its packets are sent."""

    def __init__(self, request: Burst, pd: int) -> None:
        self.request = request
        self.pd = pd
        self.psn: int = request.psn
        self.length: int = request.dma_length if request.head.operation is Operation.RDMA_READ else 0
        self.done = 0
        self.msn = 0
        self.original: U64 = 0
        self.is_counted = True  # It takes one of the QP's max_dest_rd_atomic resources.


class ResponseFailed(Exception):
    """The memory of a READ or an atomic cannot be read. `cause` is an AccessError, or a fault's errno."""

    def __init__(self, request: Burst, psn: int, cause: AccessError | int) -> None:
        self.request = request
        self.psn = psn
        self.cause = cause


@final
class Responses:
    def __init__(self, qp: TransportContext, responder: Task) -> None:
        self.qp = qp
        self.responder = responder
        self.opcodes: ResponseOpcodes = qp.rules.responses
        self.msn = 0  # The message sequence number counts the messages that have been executed.
        self.queue: list[Response] = []
        self.atomic_results: list[Response] = []
        self.is_ack_due = False
        self.nak: Burst | None = None
        self.is_held_back = False  # The port's egress will give the responder a turn when it may go on.
        self.peer_backlog: Backlog | None = None
        self.transfer = Transfer()

    def is_full(self, limit: int) -> bool:
        response: Response
        if len(self.queue) < limit:
            return False
        count = 0
        for response in self.queue:
            count += response.is_counted
        return count >= limit

    def add(self, response: Response) -> None:
        response.msn = self.msn
        self.queue.append(response)
        self.is_ack_due = False  # The response acknowledges all that came before it.
        if response.request.head.operation is not Operation.RDMA_READ:
            self.atomic_results.append(response)
            del self.atomic_results[:-MAX_RESPONSES]

    def repeat(self, request: Burst, pd: int) -> None:
        """Answers a duplicate READ or atomic. A READ is executed again, but an atomic must not be."""
        saved: Response
        if len(self.queue) >= MAX_RESPONSES:
            return
        response = Response(request, pd)
        response.msn = self.msn
        response.is_counted = False
        if request.head.operation is Operation.RDMA_READ:
            self.replace_from(response)
            return
        for saved in self.atomic_results:
            if saved.request.psn == request.psn:
                response.original = saved.original
                self.replace_from(response)

    def replace_from(self, response: Response) -> None:
        """The requester has gone back to this PSN, so it will ask again for all later responses too."""
        while self.queue:
            last: Response = self.queue[-1]
            end = last.request.psn + packets_for(last.length, self.qp.mtu)
            if psn_distance(end - 1, response.psn) < 0:
                break
            self.queue.pop()
        self.queue.append(response)

    def queue_nak(self, kind: AckKind, code: int, psn: int) -> None:
        self.nak = self.make_acknowledgement(kind, code, psn)

    def make_acknowledgement(self, kind: AckKind, code: int, psn: int) -> Burst:
        burst = Burst(self.opcodes.acknowledge, self.opcodes.acknowledge)
        burst.ack_kind = kind
        burst.ack_code = code
        burst.psn = psn & PSN_MASK
        burst.msn = self.msn
        return burst

    def send_acknowledgement(self, last_psn: int) -> None:
        """Sends the NAK or the ACK that is due. `last_psn` is that of the last packet that was executed."""
        if self.nak is not None:
            self.transmit(self.nak)
        elif self.is_ack_due:
            self.transmit(self.make_acknowledgement(AckKind.ACK, NO_CREDIT_COUNT, last_psn))
        self.nak = None
        self.is_ack_due = False

    def send_data(self) -> None:
        """Sends one turn's worth of the queue, with one read of memory.

        If that memory cannot be read, it sends what comes before, and then raises ResponseFailed.
        """
        qp = self.qp
        batch: list[Burst] = []
        requests: list[Burst] = []
        failure = None
        while self.queue and self.transfer.size < MAX_BURST_BYTES:
            response: Response = self.queue[0]
            length: int = min(response.length - response.done, MAX_BURST_BYTES)
            packets: int = qp.grant(self.responder, qp.path, length, self.peer_backlog)
            self.is_held_back = not packets
            if self.is_held_back:
                break
            try:
                batch.append(self.next_burst(response, packets, min(length, packets * qp.mtu)))
            except AccessError as error:
                failure = ResponseFailed(response.request, response.psn, error)
                break
            requests.append(response.request)
            if response.done == response.length:
                del self.queue[0]
        payload: Buffer = self.transfer.read()
        for index in range(len(batch)):
            burst: Burst = batch[index]
            if burst.offset + burst.length > self.transfer.moved:
                failure = ResponseFailed(requests[index], burst.psn, self.transfer.error)
                break
            burst.payload = payload
            self.transmit(burst)
        if failure is not None:
            self.queue = []
            raise failure

    def next_burst(self, response: Response, packets: int, length: int) -> Burst:
        """The key is checked again for each burst, because the program may revoke it during a long READ."""
        qp = self.qp
        request = response.request
        opcodes: OpcodeSequence = self.opcodes.atomic if request.head.is_atomic else self.opcodes.read
        ends: bool = response.done + length == response.length
        burst = new_burst(opcodes, packets, length, response.done == 0, ends)
        burst.offset = self.transfer.size
        if length:
            region = qp.keys.check(
                request.rkey, response.pd, qp.number, Access.REMOTE_READ, request.address, response.length
            )
            region.map(self.transfer, request.address - region.start + response.done, length)
        burst.psn = response.psn
        burst.ack_code = NO_CREDIT_COUNT
        burst.msn = response.msn
        burst.original = response.original
        response.done += length
        response.psn = (response.psn + packets) & PSN_MASK
        return burst

    def transmit(self, burst: Burst) -> None:
        if TRACE_ACK.is_on:
            self.qp.trace(TRACE_ACK, f"answers with {burst.describe_response()}")
        burst.backlog = self.peer_backlog
        self.qp.address_to_peer(burst)
        self.qp.transmit(burst)
