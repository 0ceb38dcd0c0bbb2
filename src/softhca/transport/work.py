"""Work requests and completions, in the one form that every adapter translates to and from.

A program posts a work request, which lies in its queue as a work queue element (WQE). A WQE names its
buffers by a list of scatter or gather entries (SGEs). When the work is done, the adapter writes a completion,
which the program matches to its request by the `wr_id` that it chose.
"""

from __future__ import annotations

from typing import Final, final

from softhca.native import U64, AddressSpace, Buffer, LocalSpace, short_lived
from softhca.transport.codes import CompletionOpcode, Status, WorkOpcode
from softhca.transport.path import Path
from softhca.wire.headers import Ieth, ImmDt
from softhca.wire.layout import Layout
from softhca.wire.opcodes import (
    ATOMICS,
    MASKED_ATOMICS,
    NEED_RESPONSE,
    SEQUENCES,
    OpcodeSequence,
    Operation,
    Service,
)

MAX_MESSAGE: Final = 1 << 31
ATOMIC_SIZE: Final = 8
SHORT_ATOMIC_SIZE: Final = 4  # Only masked atomics can have it.
UNDEFINED_VALUE: Final = 0xDEADDEAD
MAX_FLUSH: Final = 1024  # One turn flushes at most so many work requests.


def is_atomic_size(size: int, is_masked: bool) -> bool:
    return size == ATOMIC_SIZE or (is_masked and size == SHORT_ATOMIC_SIZE)


class WorkError(Exception):
    """A work request fails with this status."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@final
class WorkKind:
    """What a work request's opcode means. One that has no operation sends no packet."""

    def __init__(
        self,
        opcode: WorkOpcode,
        completion: CompletionOpcode,
        operation: Operation | None = None,
        trailer: type[Layout] | None = None,
    ) -> None:
        self.opcode = opcode
        self.completion = completion
        self.operation = operation
        self.is_atomic: bool = operation in ATOMICS
        self.is_masked: bool = operation in MASKED_ATOMICS
        # It brings data back, and its scatter list says where that goes.
        self.fetches: bool = self.is_atomic or operation is Operation.RDMA_READ
        self.needs_response: bool = operation in NEED_RESPONSE
        # It completes a receive, so it can ask for the receiver to be woken.
        self.may_solicit: bool = operation is Operation.SEND or trailer is ImmDt
        self.opcodes: dict[Service, OpcodeSequence] = {
            key[0]: sequence for key, sequence in SEQUENCES.items() if key[1:] == (operation, trailer)
        }


_KINDS = (
    WorkKind(WorkOpcode.SEND, CompletionOpcode.SEND, Operation.SEND),
    WorkKind(WorkOpcode.SEND_WITH_IMM, CompletionOpcode.SEND, Operation.SEND, ImmDt),
    WorkKind(WorkOpcode.SEND_WITH_INV, CompletionOpcode.SEND, Operation.SEND, Ieth),
    WorkKind(WorkOpcode.RDMA_WRITE, CompletionOpcode.RDMA_WRITE, Operation.RDMA_WRITE),
    WorkKind(WorkOpcode.RDMA_WRITE_WITH_IMM, CompletionOpcode.RDMA_WRITE, Operation.RDMA_WRITE, ImmDt),
    WorkKind(WorkOpcode.RDMA_READ, CompletionOpcode.RDMA_READ, Operation.RDMA_READ),
    WorkKind(WorkOpcode.ATOMIC_CMP_AND_SWP, CompletionOpcode.COMP_SWAP, Operation.COMPARE_SWAP),
    WorkKind(WorkOpcode.ATOMIC_FETCH_AND_ADD, CompletionOpcode.FETCH_ADD, Operation.FETCH_ADD),
    WorkKind(WorkOpcode.ATOMIC_WRITE, CompletionOpcode.ATOMIC_WRITE, Operation.ATOMIC_WRITE),
    WorkKind(WorkOpcode.LOCAL_INV, CompletionOpcode.LOCAL_INV),
    WorkKind(WorkOpcode.BIND_MW, CompletionOpcode.BIND_MW),
    WorkKind(WorkOpcode.NOP, CompletionOpcode.SEND),
    WorkKind(WorkOpcode.MASKED_ATOMIC_CMP_AND_SWP, CompletionOpcode.COMP_SWAP, Operation.MASKED_COMPARE_SWAP),
    WorkKind(WorkOpcode.MASKED_ATOMIC_FETCH_AND_ADD, CompletionOpcode.FETCH_ADD, Operation.MASKED_FETCH_ADD),
)
WORK_KINDS: Final[dict[int, WorkKind]] = {kind.opcode.value: kind for kind in _KINDS}
VERBS_WORK_KINDS: Final[dict[int, WorkKind]] = {
    code: kind for code, kind in WORK_KINDS.items() if code < WorkOpcode.NOP
}
PLAIN_SEND: Final[WorkKind] = WORK_KINDS[WorkOpcode.SEND]


@final
@short_lived
class Sge:
    """One entry of a scatter or gather list."""

    def __init__(self) -> None:
        self.address: U64 = 0
        self.length = 0
        self.lkey = 0
        self.space: AddressSpace | None = None  # It holds inline bytes, which need no key.


def inline_sge(data: Buffer) -> Sge:
    sge = Sge()
    sge.length = data.size
    sge.space = LocalSpace(data, 0)
    return sge


@short_lived
class Wqe:
    """A receive, and the base of a send. The adapter calls `fail` for one that it cannot parse."""

    def __init__(self) -> None:
        self.wr_id: U64 = 0
        self.sges: list[Sge] = []
        self.length = 0
        self.status = Status.SUCCESS
        self.reason = ""

    def add_sge(self, address: U64, length: int, lkey: int) -> None:
        sge = Sge()
        sge.address = address
        sge.length = length
        sge.lkey = lkey
        self.sges.append(sge)
        self.length += length

    def fail(self, status: Status, reason: str) -> None:
        if self.status is Status.SUCCESS:
            self.status = status
            self.reason = reason


@final
class KeyPart:
    """A range of a region, from which an indirect key is made. See indirect.py."""

    def __init__(self, key: int, address: U64, length: U64) -> None:
        self.key = key
        self.address = address
        self.length = length


@final
class Binding:
    """The arguments of BIND_MW, which binds a memory window. See windows.py."""

    def __init__(self, rkey: int, new_rkey: int, lkey: int, address: U64, length: U64, access: int) -> None:
        self.rkey = rkey
        self.new_rkey = new_rkey
        self.lkey = lkey
        self.address = address
        self.length = length
        self.access = access
        self.parts: list[KeyPart] | None = None  # An indirect key gets these, in the place of `lkey`.


@final
@short_lived
class SendWqe(Wqe):
    def __init__(self) -> None:
        # These five repeat Wqe.__init__, because calling that would add a twentieth to the cost of a message.
        self.wr_id = 0
        self.sges = []
        self.length = 0
        self.status = Status.SUCCESS
        self.reason = ""
        self.kind: WorkKind = PLAIN_SEND
        self.flags = 0
        self.inline: Buffer | None = None  # The payload, if the program has copied it into the WQE.
        self.immediate = 0
        self.invalidate_rkey = 0
        self.remote_address: U64 = 0
        self.rkey = 0
        self.swap_add: U64 = 0
        self.compare: U64 = 0
        self.swap_mask: U64 = 0  # Only masked atomics have these two. See atomics.py.
        self.compare_mask: U64 = 0
        self.remote_srqn = 0  # On XRC, each request names a shared receive queue of its peer.
        self.binding: Binding | None = None
        # A request that names its own destination, as on UD and DC, has these.
        self.path: Path | None = None
        self.remote_qpn = 0
        self.qkey = 0
        self.dc_key: U64 = 0
        self.pkey = 0  # Only QP1 chooses a P_Key for each datagram.
        self.is_internal = False  # It is an extension's request, and not the program's. See extension.py.
        self.is_abandoned = False  # It is internal, and has used up its retries.
        # The requester sets these. Its PSNs are those from first_psn up to, but not including, end_psn.
        self.opcodes: OpcodeSequence | None = None
        self.first_psn = 0
        self.end_psn = 0

    def add_inline(self, data: Buffer) -> None:
        """Adds bytes that the program has copied into the WQE. SGEs may come before and after them."""
        if self.inline is None and not self.sges:
            self.inline = data
        else:
            self.sges.append(inline_sge(data))
        self.length += data.size

    def join_inline(self) -> None:
        """Inline bytes that are only the start of the payload become the first SGE."""
        if self.inline is not None and self.sges:
            self.sges.insert(0, inline_sge(self.inline))
            self.inline = None

    def has_inline(self) -> bool:
        sge: Sge
        for sge in self.sges:
            if sge.space is not None:
                return True
        return self.inline is not None


@final
@short_lived
class Completion:
    def __init__(self) -> None:
        self.wr_id: U64 = 0
        self.status = Status.SUCCESS
        self.opcode = CompletionOpcode.RECV
        self.qpn = 0
        self.byte_len = 0
        self.flags = 0
        self.immediate = 0
        self.invalidated_rkey = 0
        self.solicited = False
        self.source_qp = 0
        self.slid = 0
        self.sl = 0
        self.dlid_path_bits = 0
        self.pkey_index = 0
        self.port = 0
        # Only some adapters need these, to free queue slots. See `Queues.add_receipt`.
        self.qp_handle = 0
        self.generation = 0
        self.sends_finished = 0

    def is_receive(self) -> bool:
        return self.opcode is CompletionOpcode.RECV or self.opcode is CompletionOpcode.RECV_RDMA_WITH_IMM

    def hide_undefined(self) -> None:
        """Call this on a failed completion, in which only wr_id, status and qpn are defined (IBA 11.4.2.1).

        The other fields get values that are plainly wrong, so that a program that relies on them fails.
        """
        self.opcode = CompletionOpcode.UNDEFINED
        self.flags = 0
        self.byte_len = self.immediate = self.invalidated_rkey = self.source_qp = UNDEFINED_VALUE
        self.slid = self.sl = self.dlid_path_bits = self.pkey_index = UNDEFINED_VALUE

    def __repr__(self) -> str:
        return f"<{self.opcode.name} {self.status.name}, wr_id {self.wr_id}, {self.byte_len} bytes>"
