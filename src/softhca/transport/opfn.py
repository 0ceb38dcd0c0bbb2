"""OPFN: Omni-Path's feature negotiation inside a reliable connection, as Linux's hfi1 driver does it.

A QP that can negotiate sets a reserved bit, the extended bit, in the base transport header of each packet.
Once it has seen that bit from its peer, it offers one 64-bit word for each capability that it has. The offer
is a COMPARE_SWAP to a reserved address, and the response carries the peer's word for the same capability.

The low four bits of a word are the capability's code. A word with no other bit set means "off".
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from softhca.trace import TRACE_OPFN
from softhca.transport.codes import QpState, WorkOpcode
from softhca.transport.extension import Extension
from softhca.transport.qp import QueuePair
from softhca.transport.work import ATOMIC_SIZE, WORK_KINDS, SendWqe
from softhca.wire.burst import Burst
from softhca.wire.layout import Layout, bits
from softhca.wire.opcodes import Operation

RESERVED_ADDRESS = (1 << 64) - 1
CODE_MASK = 0xF
NO_CODE = 0
TID_RDMA = 1
TID_RDMA_MTU = 4096
TID_RDMA_OFFER = {"qp_prefix": 0x80, "extra_pages": 63, "j_key": 32, "reads": 6, "writes": 4}
Handler = Callable[[QueuePair], int]
"""Gives a QP's word for one capability. The word's low four bits are ignored."""


class TidRdmaWord(Layout, size=8):
    """The parameters of TID RDMA, the one capability that hfi1 negotiates."""

    receive_context = bits(0, 24, 8)
    qp_prefix = bits(0, 16, 8)
    extra_pages = bits(0, 5, 11)
    timeout = bits(0, 0, 5)
    j_key = bits(4, 16, 6)
    reads = bits(4, 10, 6)
    writes = bits(4, 4, 6)


def tid_rdma_word(qp: QueuePair) -> int:
    word = TidRdmaWord(timeout=qp.timeout, **TID_RDMA_OFFER)
    return int.from_bytes(bytes(word)) if qp.mtu == TID_RDMA_MTU else 0


def fixed(word: int) -> Handler:
    return lambda qp: word


HANDLERS: dict[int, Handler] = {TID_RDMA: tid_rdma_word}


class Opfn(Extension):
    """The negotiation of one QP."""

    def __init__(self, handlers: Mapping[int, Handler], qp: QueuePair) -> None:
        self.qp = qp
        self.handlers = handlers
        self.forget()

    def forget(self) -> None:
        self.is_extended = False  # The peer has set the extended bit.
        self.completed: set[int] = set()
        self.current = NO_CODE  # The request for this capability awaits its response.
        self.peer_words: dict[int, int] = {}  # It has the capabilities that are on at both ends.

    def on_state(self, state: QpState) -> None:
        if state in (QpState.RESET, QpState.ERR):
            if self.is_extended:
                self.trace("reset" if state is QpState.RESET else "error", NO_CODE)
            self.forget()

    def on_send(self, burst: Burst) -> None:
        burst.extended = True

    def on_receive(self, burst: Burst) -> None:
        if burst.extended and not self.is_extended and self.qp.state in (QpState.RTR, QpState.RTS):
            self.is_extended = True
            self.qp.ring_send_doorbell()

    def next_request(self) -> SendWqe | None:
        if not self.is_extended or self.current != NO_CODE:
            return None
        offered = (code for code in sorted(self.handlers) if self.own_word(code) != code)
        self.current = next((code for code in offered if code not in self.completed), NO_CODE)
        if self.current == NO_CODE:
            return None
        request = SendWqe()
        request.is_internal = True
        request.kind = WORK_KINDS[WorkOpcode.ATOMIC_CMP_AND_SWP]
        request.remote_address, request.length = RESERVED_ADDRESS, ATOMIC_SIZE
        request.compare = self.own_word(self.current)
        self.trace("request", request.compare)
        return request

    def on_response(self, request: SendWqe, value: int) -> None:
        self.conclude("reply", request.compare & CODE_MASK, value)

    def on_timeout(self, request: SendWqe) -> None:
        self.conclude("timeout", request.compare & CODE_MASK, request.compare & CODE_MASK)

    def claims(self, request: Burst) -> bool:
        return request.head.operation is Operation.COMPARE_SWAP and request.address == RESERVED_ADDRESS

    def respond(self, request: Burst) -> int:
        self.trace("response to", request.compare)
        if request.compare & CODE_MASK in self.handlers:
            self.store_peer_word(request.compare)
        return self.own_word(request.compare & CODE_MASK)

    def own_word(self, code: int) -> int:
        return (self.handlers[code](self.qp) & ~CODE_MASK if code in self.handlers else 0) | code

    def conclude(self, step: str, code: int, word: int) -> None:
        """A response with another code than the request's turns the capability off."""
        self.trace(step, word)
        self.store_peer_word(word if word & CODE_MASK == code else code)
        if code == self.current:
            self.current = NO_CODE
            self.qp.ring_send_doorbell()

    def store_peer_word(self, word: int) -> None:
        """A second word for a code comes from a peer that has restarted, and replaces the first."""
        code = word & CODE_MASK
        self.completed.add(code)
        self.peer_words.pop(code, None)
        if code not in (word, self.own_word(code)):
            self.peer_words[code] = word

    def trace(self, step: str, word: int) -> None:
        if TRACE_OPFN.is_on:
            self.qp.trace(TRACE_OPFN, f"OPFN {step}: code {word & CODE_MASK}, data {word:#018x}")
