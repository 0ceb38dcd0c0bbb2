"""OPFN: Omni-Path's feature negotiation inside an RC connection, as the hfi1 driver does it.

A QP that can negotiate sets the extended bit in each BTH. Once it has seen that bit from its peer, it offers
a word for each capability in a COMPARE_SWAP to a reserved address, and the reply has the peer's word.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from softhca.fabric.port import Port
from softhca.trace import TRACE_OPFN
from softhca.transport.codes import MigrationState, QpState, Status, WorkOpcode
from softhca.transport.completer import Completer
from softhca.transport.context import QpContext, Queues, Resources
from softhca.transport.qp import QueuePair
from softhca.transport.queues import SendQueue
from softhca.transport.reliable import MAX_REPLIES, ReliableResponder
from softhca.transport.replies import Reply
from softhca.transport.requester import Requester
from softhca.transport.work import ATOMIC_SIZE, WORK_KINDS, SendWqe
from softhca.wire.burst import Burst
from softhca.wire.layout import Layout, bits
from softhca.wire.opcodes import Operation, Service

RESERVED_ADDRESS = (1 << 64) - 1
CODE_MASK = 0xF
NO_CODE = 0
TID_RDMA = 1
TID_RDMA_MTU = 4096
TID_RDMA_OFFER = {"qp_prefix": 0x80, "extra_pages": 63, "j_key": 32, "reads": 6, "writes": 4}
Handler = Callable[[QpContext], int]
"""Gives a QP's word for one capability. Its low four bits are ignored; with no other bit, it is off."""


class TidRdmaWord(Layout, size=8):
    receive_context = bits(0, 24, 8)
    qp_prefix = bits(0, 16, 8)
    extra_pages = bits(0, 5, 11)
    timeout = bits(0, 0, 5)
    j_key = bits(4, 16, 6)
    reads = bits(4, 10, 6)
    writes = bits(4, 4, 6)


def tid_rdma_word(qp: QpContext) -> int:
    word = TidRdmaWord(timeout=qp.timeout, **TID_RDMA_OFFER)
    return int.from_bytes(bytes(word)) if qp.mtu == TID_RDMA_MTU else 0


def fixed(word: int) -> Handler:
    return lambda qp: word


HANDLERS: dict[int, Handler] = {TID_RDMA: tid_rdma_word}


class Negotiation(SendQueue):
    """The state of one QP. It also stands before the user's send queue, to slip its requests in."""

    def __init__(self, qp: QueuePair, handlers: Mapping[int, Handler]) -> None:
        self.qp = qp
        self.user_queue = qp.queues.send
        self.handlers = handlers
        self.forget()

    def forget(self) -> None:
        self.is_extended = False
        self.completed: set[int] = set()
        self.current = NO_CODE
        self.peer_words: dict[int, int] = {}
        """Of the capabilities that both ends have on."""

    def trace(self, step: str, word: int) -> None:
        if TRACE_OPFN.is_on:
            TRACE_OPFN.log(
                self.qp.adapter.place,
                f"QP {self.qp.number:#x}: OPFN {step}: code {word & CODE_MASK}, data {word:#018x}",
            )

    def own_word(self, code: int) -> int:
        return (self.handlers[code](self.qp) & ~CODE_MASK if code in self.handlers else 0) | code

    def requested(self) -> list[int]:
        return [code for code in sorted(self.handlers) if self.own_word(code) != code]

    def fetch(self) -> SendWqe | None:
        if self.is_extended and self.current == NO_CODE and self.qp.state is QpState.RTS:
            self.current = next((code for code in self.requested() if code not in self.completed), NO_CODE)
            if self.current != NO_CODE:
                self.trace("request", self.own_word(self.current))
                return Request(self.own_word(self.current))
        return self.user_queue.fetch()

    def retire(self, wqe: SendWqe) -> None:
        self.user_queue.retire(wqe)

    def reset(self) -> None:
        self.user_queue.reset()
        self.end("reset")

    def end(self, cause: str) -> None:
        if self.is_extended:
            self.trace(cause, NO_CODE)
        self.forget()

    def settle(self, word: int) -> None:
        """A second word for a code comes from a peer that has restarted, and replaces the first."""
        code = word & CODE_MASK
        self.completed.add(code)
        self.peer_words.pop(code, None)
        if code not in (word, self.own_word(code)):
            self.peer_words[code] = word

    def respond(self, word: int) -> int:
        self.trace("response to", word)
        if word & CODE_MASK in self.handlers:
            self.settle(word)
        return self.own_word(word & CODE_MASK)

    def conclude(self, step: str, code: int, word: int) -> None:
        """A reply with another code turns the capability off."""
        self.trace(step, word)
        self.settle(word if word & CODE_MASK == code else code)
        if code == self.current:
            self.current = NO_CODE
            self.qp.ring_send_doorbell()


class Request(SendWqe):
    def __init__(self, word: int) -> None:
        super().__init__()
        self.kind = WORK_KINDS[WorkOpcode.ATOMIC_CMP_AND_SWP]
        self.remote_address, self.compare, self.length = RESERVED_ADDRESS, word, ATOMIC_SIZE
        self.has_timed_out = False


class OpfnRequester(Requester):
    """A request does not count against max_rd_atomic."""

    def must_wait(self, wqe: SendWqe, packets: int) -> bool:
        if isinstance(wqe, Request):
            self.replies_due -= 1
            return False
        return super().must_wait(wqe, packets)


class OpfnCompleter(Completer):
    def __init__(self, requester: Requester, negotiation: Negotiation) -> None:
        super().__init__(requester)
        self.negotiation = negotiation

    def receive_reply(self, burst: Burst, psn: int) -> None:
        if not self.acknowledge(psn):
            return
        wqe = self.oldest_unacked()
        if not isinstance(wqe, Request):
            super().receive_reply(burst, psn)
        elif burst.head.operation is Operation.ATOMIC_ACKNOWLEDGE:
            self.advance(wqe.end_psn)
            self.negotiation.conclude("reply", wqe.compare & CODE_MASK, burst.original)

    def time_out(self) -> None:
        """The user never hears of it. The request keeps its PSN, and goes again before the next work."""
        wqe, qp = self.oldest_unacked(), self.qp
        is_last_try = self.retries >= qp.retry_count and qp.migration is not MigrationState.ARMED
        if is_last_try and isinstance(wqe, Request) and not wqe.has_timed_out:
            wqe.has_timed_out, self.retries = True, 0
            self.negotiation.conclude("timeout", wqe.compare & CODE_MASK, wqe.compare & CODE_MASK)
        if not self.is_dormant():
            super().time_out()

    def is_dormant(self) -> bool:
        first = self.oldest_unacked()
        if not (isinstance(first, Request) and first.has_timed_out):
            return False
        return all(isinstance(wqe, Request) for wqe in list(self.requester.begun)[self.acked :])

    def watch(self) -> None:
        super().watch()
        if self.is_dormant():
            self.ack_timer.stop()

    def fail_oldest(self, status: Status, reason: str) -> None:
        """The status goes to the user's oldest request, if there is one."""
        begun = self.requester.begun
        while isinstance(self.oldest_unacked(), Request) and self.acked + 1 < begun.count:
            self.acked += 1
        super().fail_oldest(status, reason)

    def finish(self, wqe: SendWqe) -> None:
        if not isinstance(wqe, Request):
            super().finish(wqe)


class OpfnResponder(ReliableResponder):
    def __init__(self, qp: QpContext, negotiation: Negotiation) -> None:
        super().__init__(qp)
        self.negotiation = negotiation

    def execute(self, burst: Burst) -> None:
        if burst.head.operation is not Operation.COMPARE_SWAP or burst.address != RESERVED_ADDRESS:
            super().execute(burst)
        elif self.write() and not self.is_doomed:
            reply = Reply(burst)
            reply.original = self.negotiation.respond(burst.compare)
            reply.is_repeat = True  # so it takes none of the user's max_dest_rd_atomic
            self.queue_reply(reply)
            self.atomic_results = [*self.atomic_results[-MAX_REPLIES:], reply]
            self.is_out_of_sequence, self.nak = False, None


class OpfnQp(QueuePair):
    def __init__(
        self,
        handlers: Mapping[int, Handler],
        resources: Resources,
        number: int,
        service: Service,
        pd: int,
        queues: Queues,
    ) -> None:
        super().__init__(resources, number, service, pd, queues)
        self.negotiation = queues.send = Negotiation(self, handlers)
        self.replace_parts()

    def replace_parts(self) -> None:
        self.requester = OpfnRequester(self)
        self.completer = OpfnCompleter(self.requester, self.negotiation)
        self.responder = OpfnResponder(self, self.negotiation)

    def set_state(self, state: QpState) -> None:
        super().set_state(state)
        if state is QpState.ERR:
            self.negotiation.end("error")

    def reset(self) -> None:
        super().reset()
        self.replace_parts()

    def transmit(self, burst: Burst) -> None:
        burst.extended = True
        super().transmit(burst)

    def receive(self, burst: Burst, port: Port) -> None:
        super().receive(burst, port)
        is_from_peer = self.state in (QpState.RTR, QpState.RTS) and burst.slid == self.path.dlid
        if burst.extended and is_from_peer and not self.negotiation.is_extended:
            self.negotiation.is_extended = True
            self.ring_send_doorbell()
