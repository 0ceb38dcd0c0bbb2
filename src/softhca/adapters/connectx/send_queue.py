"""A ConnectX's send queue: it turns work queue elements (WQEs) into the requests of transport/.

The program writes a WQE into the ring, and then stores in the doorbell record how many blocks it has posted
in all. A WQE has these segments, of which the service and the opcode decide which are present:

    control | address vector or SRQ number | remote address | atomic operands | pointers and inline data

The program can change any byte at any time, so each WQE is copied before it is read.
"""

from __future__ import annotations

from typing import Final, final

from softhca.adapters.connectx.address_vectors import PathCache
from softhca.adapters.connectx.formats import (
    ALWAYS_COMPLETE,
    BLOCK_SIZE,
    COUNTER_MASK,
    LENGTH_OF_ZERO,
    MASKED_SIZES,
    MAX_MESSAGE_SIZE,
    MAX_SEND_WQE_SIZE,
    OPCODE_SHIFT,
    UNIT,
    WORK_OPCODES,
    AtomicOperands,
    CompactAv,
    ControlSegment,
    ExtendedAv,
    FenceMode,
    InlineHeader,
    MaskedOperands,
    Mlx5Opcode,
    PointerSegment,
    QueueRecord,
    RemoteAddressSegment,
    ShortOperands,
    XrcSegment,
)
from softhca.adapters.connectx.umr import read_umr
from softhca.native import Buffer, allocate, order
from softhca.transport.codes import SendFlags, Status
from softhca.transport.context import TransportContext
from softhca.transport.queues import SendQueue
from softhca.transport.work import SHORT_ATOMIC_SIZE, WORK_KINDS, SendWqe, WorkError, WorkKind, Wqe
from softhca.verbs.queue_memory import QueueMemory
from softhca.wire.headers import GSI_QPN
from softhca.wire.opcodes import Operation, Service

KINDS_BY_OPCODE: Final[dict[int, WorkKind]] = {
    code.value: WORK_KINDS[opcode] for code, opcode in WORK_OPCODES.items()
}
UMR_OPCODE: Final = Mlx5Opcode.UMR.value
FULL_FENCE: Final = FenceMode.FULL.value
ENTRY: Final[Buffer] = Buffer(MAX_SEND_WQE_SIZE)  # The copy of the WQE that is being read


def read_pointer(wqe: Wqe, memory: Buffer, at: int, lkey: int) -> None:
    length: int = memory.get(at, PointerSegment.length)
    wqe.add_sge(memory.get64(at, PointerSegment.address), length or LENGTH_OF_ZERO, lkey)


@final
class SendWorkQueue(SendQueue):
    """A ring of `blocks` blocks at `offset` of `memory`. `paths` has a cache for each port, by its number."""

    def __init__(
        self, memory: QueueMemory, offset: int, blocks: int, record: QueueMemory, paths: dict[int, PathCache]
    ) -> None:
        self.memory = memory
        self.offset = offset
        self.blocks = blocks
        self.record = record
        self.paths = paths
        self.qp: TransportContext | None = None  # WorkQueues sets it, once the QP exists.
        self.counter = 0  # So many blocks have been fetched, in 16 bits.
        self.ready = 0  # So many further blocks are posted and loaded.

    def reset(self) -> None:
        """The program sets its counter in the record back to 0 too."""
        self.counter = self.ready = 0

    def fetch(self) -> SendWqe | None:
        if not self.ready and not self.load_posted():
            return None
        wqe = SendWqe()
        wqe.wr_id = self.counter
        try:
            self.parse(wqe, self.take_entry())
        except WorkError as error:
            wqe.fail(error.status, str(error))
        return wqe

    def load_posted(self) -> bool:
        """The record needs no `load`, because it is watched in every state in which the QP fetches."""
        if not self.blocks:
            return False
        posted: int = (self.record.buffer.get(0, QueueRecord.send_blocks) - self.counter) & COUNTER_MASK
        if not posted:
            return False
        order()
        first: int = self.counter & (self.blocks - 1)
        count: int = min(posted, self.blocks)
        before_end: int = min(count, self.blocks - first)
        if not self.memory.load(self.offset + first * BLOCK_SIZE, before_end * BLOCK_SIZE):
            return False
        if count > before_end and not self.memory.load(self.offset, (count - before_end) * BLOCK_SIZE):
            return False
        self.ready = posted
        return True

    def take_entry(self) -> int:
        """Copies the next WQE to ENTRY, and returns its size. It may wrap around the end of the ring."""
        ring: Buffer = self.memory.buffer
        start: int = (self.counter & (self.blocks - 1)) * BLOCK_SIZE
        size: int = ring.get(self.offset + start, ControlSegment.units) * UNIT
        blocks: int = (size + BLOCK_SIZE - 1) // BLOCK_SIZE
        posted: int = self.ready
        if posted > self.blocks:
            self.advance(posted)
            reason = f"the doorbell record counts {posted} new blocks, and the queue has {self.blocks}"
            raise WorkError(Status.LOC_QP_OP_ERR, reason)
        if not 0 < size <= MAX_SEND_WQE_SIZE or blocks > posted:
            self.advance(1)
            room: int = min(posted * BLOCK_SIZE, MAX_SEND_WQE_SIZE)
            reason = f"its control segment gives a size of {size} bytes, expected {UNIT} to the {room} posted"
            raise WorkError(Status.LOC_QP_OP_ERR, reason)
        before_end: int = min(size, self.blocks * BLOCK_SIZE - start)
        ENTRY.copy(0, ring, self.offset + start, before_end)
        if size > before_end:
            ENTRY.copy(before_end, ring, self.offset, size - before_end)
        self.advance(blocks)
        if self.ready:  # The next WQE is in the cache of the core that wrote it, and takes a while to arrive.
            ring.prefetch(self.offset + (self.counter & (self.blocks - 1)) * BLOCK_SIZE, BLOCK_SIZE)
        return size

    def advance(self, blocks: int) -> None:
        self.counter = (self.counter + blocks) & COUNTER_MASK
        self.ready -= blocks

    def parse(self, wqe: SendWqe, size: int) -> None:
        qp: TransportContext | None = self.qp
        assert qp is not None
        opcode: int = read_control(wqe)
        if opcode == UMR_OPCODE:
            read_umr(wqe, ENTRY, size, qp.keys)
            return
        kind: WorkKind | None = KINDS_BY_OPCODE.get(opcode)
        if kind is None:
            raise WorkError(Status.LOC_QP_OP_ERR, f"opcode {opcode:#x} is not supported")
        wqe.kind = kind
        # A NOP has no further segment, and the requester refuses any datagram that is no SEND.
        if kind.operation is None or not (qp.rules.is_connected or kind.operation is Operation.SEND):
            return
        at: int = ControlSegment.SIZE
        if not qp.rules.has_fixed_peer:
            at = self.read_destination(wqe, qp, at, size)
        elif qp.service is Service.XRC:
            at = read_srqn(wqe, at, size)
        if kind.operation is not Operation.SEND:
            at = read_operands(wqe, at, size)
        read_payload(wqe, at, size)
        if kind.is_masked and wqe.length != masked_size():
            reason = f"its operands have {masked_size()} bytes, and its data segments {wqe.length}"
            raise WorkError(Status.LOC_LEN_ERR, reason)

    def read_destination(self, wqe: SendWqe, qp: TransportContext, at: int, size: int) -> int:
        av_size: int = ExtendedAv.SIZE if ENTRY.get(at, CompactAv.is_extended) else CompactAv.SIZE
        check_segment("address vector", at + av_size, size)
        paths: PathCache = self.paths[qp.port.number]
        wqe.path = paths.find(ENTRY, at, av_size)
        wqe.remote_qpn = ENTRY.get(at, CompactAv.remote_qpn)
        wqe.qkey = ENTRY.get(at, CompactAv.qkey)
        wqe.dc_key = ENTRY.get64(at, CompactAv.dc_key)
        if qp.wire_number == GSI_QPN:
            wqe.pkey = qp.port.pkeys[ENTRY.get(at, CompactAv.pkey_index)]
        return at + av_size


def check_segment(name: str, end: int, size: int) -> None:
    if end > size:
        raise WorkError(Status.LOC_QP_OP_ERR, f"its {name} ends at byte {end}, and the WQE has only {size}")


def read_control(wqe: SendWqe) -> int:
    """Returns the opcode."""
    opcode: int = ENTRY.get(0, ControlSegment.opcode)
    wqe.wr_id |= opcode << OPCODE_SHIFT
    wqe.immediate = wqe.invalidate_rkey = ENTRY.get(0, ControlSegment.immediate)
    if ENTRY.get(0, ControlSegment.completion) >= ALWAYS_COMPLETE:
        wqe.flags |= SendFlags.SIGNALED
    if ENTRY.get(0, ControlSegment.solicited):
        wqe.flags |= SendFlags.SOLICITED
    if ENTRY.get(0, ControlSegment.fence) >= FULL_FENCE:
        wqe.flags |= SendFlags.FENCE
    return opcode


def read_srqn(wqe: SendWqe, at: int, size: int) -> int:
    check_segment("XRC segment", at + XrcSegment.SIZE, size)
    wqe.remote_srqn = ENTRY.get(at, XrcSegment.srqn)
    return at + XrcSegment.SIZE


def read_operands(wqe: SendWqe, at: int, size: int) -> int:
    check_segment("remote address", at + RemoteAddressSegment.SIZE, size)
    wqe.remote_address = ENTRY.get64(at, RemoteAddressSegment.address)
    wqe.rkey = ENTRY.get(at, RemoteAddressSegment.rkey)
    at += RemoteAddressSegment.SIZE
    if wqe.kind.is_masked and masked_size() == SHORT_ATOMIC_SIZE:
        return read_short_operands(wqe, at, size)
    if wqe.kind.is_atomic:
        check_segment("atomic segment", at + AtomicOperands.SIZE, size)
        wqe.swap_add = ENTRY.get64(at, AtomicOperands.swap_add)
        wqe.compare = ENTRY.get64(at, AtomicOperands.compare)
        if wqe.kind.operation is not Operation.MASKED_COMPARE_SWAP:
            return at + AtomicOperands.SIZE
        check_segment("atomic segment", at + MaskedOperands.SIZE, size)
        wqe.swap_mask = ENTRY.get64(at, MaskedOperands.swap_mask)
        wqe.compare_mask = ENTRY.get64(at, MaskedOperands.compare_mask)
        at += MaskedOperands.SIZE
    return at


def masked_size() -> int:
    modifier: int = ENTRY.get(0, ControlSegment.modifier)
    if modifier not in MASKED_SIZES:
        reason = (
            f"its opcode modifier is {modifier:#x}, and only masked atomics of 4 and 8 bytes are supported"
        )
        raise WorkError(Status.LOC_QP_OP_ERR, reason)
    return MASKED_SIZES[modifier]


def read_short_operands(wqe: SendWqe, at: int, size: int) -> int:
    check_segment("atomic segment", at + ShortOperands.SIZE, size)
    wqe.swap_add = ENTRY.get(at, ShortOperands.swap_add)
    wqe.compare = ENTRY.get(at, ShortOperands.compare)
    wqe.swap_mask = ENTRY.get(at, ShortOperands.swap_mask)
    wqe.compare_mask = ENTRY.get(at, ShortOperands.compare_mask)
    return at + ShortOperands.SIZE


def read_payload(wqe: SendWqe, at: int, size: int) -> None:
    while at < size:
        if not ENTRY.get(at, InlineHeader.is_inline):
            read_pointer(wqe, ENTRY, at, ENTRY.get(at, PointerSegment.lkey))
            at += PointerSegment.SIZE
            continue
        length: int = ENTRY.get(at, InlineHeader.length)
        check_segment("inline data", at + InlineHeader.SIZE + length, size)
        if length:
            data: Buffer = allocate(length)
            data.copy(0, ENTRY, at + InlineHeader.SIZE, length)
            wqe.add_inline(data)
        at += (InlineHeader.SIZE + length + UNIT - 1) // UNIT * UNIT
    if wqe.length > MAX_MESSAGE_SIZE:
        raise WorkError(Status.LOC_LEN_ERR, describe_excess(wqe))


def describe_excess(wqe: SendWqe) -> str:
    for sge in wqe.sges:
        if sge.length == LENGTH_OF_ZERO:
            return "one of its data segments has the length 0, which on this adapter stands for 2 GiB"
    return f"{wqe.length} bytes exceed this adapter's max_msg_sz of 1 GiB"
