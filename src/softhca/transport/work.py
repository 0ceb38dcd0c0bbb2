"""Work queue elements and completions, in the form that every adapter translates to and from."""

from __future__ import annotations

from typing import Final

from softhca.fabric.port import Port
from softhca.native import U64, Buffer, short_lived
from softhca.transport.attributes import AddressVector
from softhca.transport.codes import CompletionOpcode, Status, WorkOpcode
from softhca.wire.burst import Burst
from softhca.wire.headers import GRH_IP_VERSION, GRH_NEXT_IS_BTH, Grh, Ieth, ImmDt
from softhca.wire.layout import Layout
from softhca.wire.opcodes import SEQUENCES, Operation, Sequence, Service
from softhca.wire.roce import show_gid

MAX_MESSAGE: Final = 1 << 31
ATOMIC_SIZE: Final = 8
UNDEFINED_VALUE: Final = 0xDEADDEAD
MAX_FLUSH: Final = 1024  # work requests in one turn


class WorkError(Exception):
    """A work request fails with this status."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class WorkKind:
    """What a work opcode does. One with no operation stays inside the adapter."""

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
        self.is_atomic: bool = operation in (Operation.COMPARE_SWAP, Operation.FETCH_ADD)
        self.fetches: bool = self.is_atomic or operation is Operation.RDMA_READ
        self.needs_reply: bool = self.fetches or operation is Operation.ATOMIC_WRITE
        self.may_solicit: bool = operation is Operation.SEND or trailer is ImmDt
        self.sequences: dict[Service, Sequence] = {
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
)
WORK_KINDS: Final[dict[int, WorkKind]] = {kind.opcode.value: kind for kind in _KINDS}
PLAIN_SEND: Final[WorkKind] = WORK_KINDS[WorkOpcode.SEND]


class Path:
    """An address vector, ready to be stamped on packets."""

    def __init__(self, av: AddressVector) -> None:
        self.av = av
        self.dlid: int = av.dlid
        self.sl: int = av.sl
        self.source_path_bits: int = av.source_path_bits
        self.sgid_index: int = -1 if av.route is None else av.route.sgid_index
        self.is_paced = False  # it leaves the fabric
        self.sgid = b""
        self.grh: Grh | None = None

    def address(self, burst: Burst, port: Port) -> None:
        burst.dlid = self.dlid
        burst.sl = self.sl
        burst.slid = port.lid | port.path_bits(self.source_path_bits)
        if self.sgid_index >= 0:
            if port.gids[self.sgid_index] is not self.sgid:
                self.build_grh(port.gids[self.sgid_index])
            burst.grh = self.grh

    def describe(self, port: Port) -> str:
        route = self.av.route
        return f"LID {self.dlid}" if port.ethernet is None or route is None else show_gid(route.dgid)

    def leads_to(self, burst: Burst) -> bool:
        """Whether it goes where a packet comes from. All who are outside share one link address."""
        if not self.is_paced:
            return burst.slid == self.dlid
        return burst.grh is not None and self.av.route is not None and burst.grh.sgid == self.av.route.dgid

    def build_grh(self, sgid: bytes) -> None:
        route = self.av.route
        assert route is not None
        self.sgid = sgid
        self.grh = Grh(
            ip_version=GRH_IP_VERSION,
            traffic_class=route.traffic_class,
            flow_label=route.flow_label,
            next_header=GRH_NEXT_IS_BTH,
            hop_limit=route.hop_limit,
            sgid=sgid,
            dgid=route.dgid,
        )


@short_lived
class Sge:
    """One entry of a scatter or gather list."""

    def __init__(self) -> None:
        self.address: U64 = 0
        self.length = 0
        self.lkey = 0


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


class Binding:
    """The arguments of BIND_MW."""

    def __init__(self, rkey: int, new_rkey: int, lkey: int, address: U64, length: U64, access: int) -> None:
        self.rkey = rkey
        self.new_rkey = new_rkey
        self.lkey = lkey
        self.address = address
        self.length = length
        self.access = access


@short_lived
class SendWqe(Wqe):
    def __init__(self) -> None:
        Wqe.__init__(self)
        self.kind: WorkKind = PLAIN_SEND
        self.flags = 0
        self.inline: Buffer | None = None
        self.immediate = 0
        self.invalidate_rkey = 0
        self.remote_address: U64 = 0
        self.rkey = 0
        self.swap_add: U64 = 0
        self.compare: U64 = 0
        self.binding: Binding | None = None
        # UD
        self.path: Path | None = None
        self.remote_qpn = 0
        self.qkey = 0
        self.pkey = 0  # QP1 chooses one for each datagram
        # Set by the requester. These PSNs do not wrap: only the wire cuts them to 24 bits.
        self.sequence: Sequence | None = None
        self.first_psn = 0
        self.end_psn = 0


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
        # The receipt, which only some adapters need: see `Queues.add_receipt`.
        self.qp_handle = 0
        self.generation = 0
        self.sends_finished = 0

    def is_receive(self) -> bool:
        return self.opcode is CompletionOpcode.RECV or self.opcode is CompletionOpcode.RECV_RDMA_WITH_IMM

    def hide_undefined(self) -> None:
        """Call this on a failed completion, in which only wr_id, status and qpn are defined (IBA 11.4.2.1).

        The other fields get values that are plainly wrong, so that a program that reads them is not lucky.
        """
        self.opcode = CompletionOpcode.UNDEFINED
        self.flags = 0
        self.byte_len = self.immediate = self.invalidated_rkey = self.source_qp = UNDEFINED_VALUE
        self.slid = self.sl = self.dlid_path_bits = self.pkey_index = UNDEFINED_VALUE

    def __repr__(self) -> str:
        return f"<{self.opcode.name} {self.status.name}, wr_id {self.wr_id}, {self.byte_len} bytes>"
