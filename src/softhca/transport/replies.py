"""An RC responder's replies to READs and atomics, sent in the order of their requests (IBA 9.7.5.1)."""

from __future__ import annotations

from typing import Final, final

from softhca.native import U64, Buffer, Transfer, short_lived
from softhca.scheduler import Task
from softhca.transport.codes import Access
from softhca.transport.context import QpContext
from softhca.transport.keys import AccessError
from softhca.wire.burst import MAX_BURST_BYTES, Burst, packets_for, psn_distance
from softhca.wire.headers import NO_CREDIT_COUNT, PSN_MASK
from softhca.wire.opcodes import SEQUENCES, Opcode, Operation, Sequence, Service

READ_RESPONSE: Final[Sequence] = SEQUENCES[Service.RC, Operation.READ_RESPONSE, None]
ATOMIC_ACKNOWLEDGE: Final[Opcode] = SEQUENCES[Service.RC, Operation.ATOMIC_ACKNOWLEDGE, None].only


@short_lived
class Reply:
    """`psn` and `done` move on as the reply is sent."""

    def __init__(self, request: Burst) -> None:
        self.request = request
        self.psn: int = request.psn
        self.length: int = request.dma_length if request.head.operation is Operation.RDMA_READ else 0
        self.done = 0
        self.msn = 0
        self.original: U64 = 0
        self.is_repeat = False


class ReplyFailed(Exception):
    """`error` is an AccessError, or the errno of a fault."""

    def __init__(self, request: Burst, psn: int, error: AccessError | int) -> None:
        self.request = request
        self.psn = psn
        self.error = error


@final
class Replies:
    def __init__(self, qp: QpContext, responder: Task) -> None:
        self.qp = qp
        self.responder = responder
        self.is_held = False  # by the pacer, which will give the responder its next turn
        self.queue: list[Reply] = []
        self.transfer = Transfer()

    def count_new(self) -> int:
        reply: Reply
        count = 0
        for reply in self.queue:
            count += not reply.is_repeat
        return count

    def repeat(self, reply: Reply) -> None:
        """The requester has gone back, so it will ask again for all that lies beyond this reply too."""
        while self.queue:
            last: Reply = self.queue[-1]
            end = last.request.psn + packets_for(last.length, self.qp.mtu)
            if psn_distance(end - 1, reply.psn) < 0:
                break
            self.queue.pop()
        reply.is_repeat = True
        self.queue.append(reply)

    def send(self) -> None:
        """Sends one turn's worth, with one read of memory. Raises ReplyFailed after what precedes a fault."""
        batch: list[Burst] = []
        requests: list[Burst] = []
        failure = None
        while self.queue and self.transfer.size < MAX_BURST_BYTES:
            reply: Reply = self.queue[0]
            length: int = min(reply.length - reply.done, MAX_BURST_BYTES)
            if self.qp.path.is_paced:
                granted: int = self.qp.resources.pacer.grant(self.responder, packets_for(length, self.qp.mtu))
                self.is_held = not granted
                if self.is_held:
                    break
                length = min(length, granted * self.qp.mtu)
            try:
                batch.append(self.next_burst(reply, length))
            except AccessError as error:
                failure = ReplyFailed(reply.request, reply.psn, error)
                break
            requests.append(reply.request)
            if reply.done == reply.length:
                del self.queue[0]
        payload: Buffer = self.transfer.read()
        for index in range(len(batch)):
            burst: Burst = batch[index]
            if burst.offset + burst.length > self.transfer.moved:
                failure = ReplyFailed(requests[index], burst.psn, self.transfer.error)
                break
            burst.payload = payload
            self.qp.transmit(burst)
        if failure is not None:
            self.queue = []
            raise failure

    def next_burst(self, reply: Reply, length: int) -> Burst:
        qp = self.qp
        request = reply.request
        count = packets_for(length, qp.mtu)
        starts = reply.done == 0
        ends = reply.done + length == reply.length
        if request.head.operation is Operation.COMPARE_SWAP or request.head.operation is Operation.FETCH_ADD:
            burst = Burst(ATOMIC_ACKNOWLEDGE, ATOMIC_ACKNOWLEDGE)
        else:
            head = READ_RESPONSE.opcode(starts, ends and count == 1)
            burst = Burst(head, READ_RESPONSE.opcode(starts and count == 1, ends))
        burst.offset = self.transfer.size
        if length:
            region = qp.keys.check(
                request.rkey, qp.pd, qp.number, Access.REMOTE_READ, request.address, reply.length
            )
            region.map(self.transfer, request.address - region.start + reply.done, length)
        burst.count = count
        burst.length = length
        burst.psn = reply.psn
        burst.ack_code = NO_CREDIT_COUNT
        burst.msn = reply.msn
        burst.original = reply.original
        reply.done += length
        reply.psn = (reply.psn + count) & PSN_MASK
        return burst
