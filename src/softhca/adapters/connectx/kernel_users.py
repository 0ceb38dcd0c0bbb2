"""Posting and polling for kernel users: code inside the daemon that uses verbs, as a kernel module would.

These classes do what the mlx5 provider does in a program, in the same formats. So a test that calls
`post_send` from Python takes the path that a program takes. A CQE names its request only by a counter, so the
poster keeps each request's wr_id.
"""

from __future__ import annotations

from collections.abc import Sequence
from errno import ENOMEM
from typing import Final, final

from softhca.adapters.connectx.completion_queue import CqeRing
from softhca.adapters.connectx.formats import (
    ALWAYS_COMPLETE,
    BLOCK_SIZE,
    END_OF_LIST,
    MASKED_SIZES,
    MAX_SEND_WQE_SIZE,
    SYNDROMES,
    UNIT,
    WORK_OPCODES,
    AtomicOperands,
    CompactAv,
    ControlSegment,
    Cqe64,
    CqeKind,
    CqRecord,
    ExtendedAv,
    FenceMode,
    InlineHeader,
    LinkSegment,
    MaskedOperands,
    Mlx5Opcode,
    PointerSegment,
    QueueRecord,
    RemoteAddressSegment,
    ShortOperands,
    XrcSegment,
)
from softhca.adapters.connectx.receive_queue import ReceiveWorkQueue
from softhca.adapters.connectx.send_queue import SendWorkQueue
from softhca.adapters.connectx.umr import write_umr
from softhca.native import U64, Buffer
from softhca.transport.codes import CompletionFlags, CompletionOpcode, SendFlags, Status, WorkOpcode
from softhca.transport.qp import QueuePair
from softhca.transport.work import SHORT_ATOMIC_SIZE, WORK_KINDS, Completion, WorkKind
from softhca.verbs.errors import VerbError, check_range, invalid
from softhca.verbs.qp import QpCapacity
from softhca.verbs.requests import ReceiveRequest, Segment, SendRequest
from softhca.wire.opcodes import Operation, Service

WQE_OPCODES: Final[dict[WorkOpcode, Mlx5Opcode]] = {opcode: code for code, opcode in WORK_OPCODES.items()} | {
    WorkOpcode.BIND_MW: Mlx5Opcode.UMR,
    WorkOpcode.LOCAL_INV: Mlx5Opcode.UMR,
}
STATUSES: Final[dict[int, Status]] = {syndromes[0]: status for status, syndromes in SYNDROMES.items()}
MODIFIERS: Final[dict[int, int]] = {size: modifier for modifier, size in MASKED_SIZES.items()}
DISCARDED: Final = (1 << Cqe64.user_index.width) - 1  # No QP has this user index.
DRAFT: Final[Buffer] = Buffer(MAX_SEND_WQE_SIZE)  # The WQE that is being written


def write_pointers(wqe: Buffer, at: int, segments: Sequence[Segment], max_sge: int) -> int:
    """Returns the end of the list. It leaves out empty segments, which the format cannot express."""
    address: U64
    length: int
    lkey: int
    if len(segments) > max_sge:
        raise invalid(f"num_sge is {len(segments)}, expected 0 to {max_sge}")
    for address, length, lkey in segments:
        if length:
            wqe.put(at, PointerSegment.length, length)
            wqe.put(at, PointerSegment.lkey, lkey)
            wqe.put(at, PointerSegment.address, address)
            at += PointerSegment.SIZE
    return at


@final
class SendPoster:
    def __init__(
        self, queue: SendWorkQueue, service: Service, capacity: QpCapacity, signals_all: bool
    ) -> None:
        self.queue = queue
        self.service = service
        self.depth: int = capacity.max_send_wr
        self.max_sge: int = capacity.max_send_sge
        self.max_inline: int = capacity.max_inline_data
        self.signals_all = signals_all
        self.counter = 0  # of blocks
        self.posted = 0
        self.finished = 0  # A request's place is free once its own completion, or a later one, is polled.
        self.requests: dict[int, tuple[SendRequest, int]] = {}  # With their numbers, by their first block

    def reset(self) -> None:
        self.counter = self.posted = self.finished = 0
        self.queue.record.buffer.put(0, QueueRecord.send_blocks, 0)

    def post(self, request: SendRequest, av: ExtendedAv | None) -> None:
        if self.posted - self.finished >= self.depth:
            raise VerbError(ENOMEM, f"the send queue is full, with {self.depth} requests")
        if request.opcode not in WQE_OPCODES:
            raise invalid(f"this device has no {request.opcode.name}")
        DRAFT.clear(0, DRAFT.size)
        size: int = self.write_wqe(request, av)
        self.posted += 1
        mask: int = self.queue.blocks - 1
        self.requests[self.counter & mask] = request, self.posted
        for start in range(0, size, BLOCK_SIZE):
            at: int = self.queue.offset + (self.counter & mask) * BLOCK_SIZE
            self.queue.memory.buffer.copy(at, DRAFT, start, BLOCK_SIZE)
            self.counter += 1
        self.queue.record.buffer.put(0, QueueRecord.send_blocks, self.counter)

    def write_wqe(self, request: SendRequest, av: ExtendedAv | None) -> int:
        opcode = WQE_OPCODES[request.opcode]
        flags: int = request.flags
        size: int = ControlSegment.SIZE
        if opcode is Mlx5Opcode.UMR:
            size = write_umr(DRAFT, request.binding, request.invalidate_rkey)
        elif opcode is not Mlx5Opcode.NOP:
            size = self.write_payload(request, write_headers(request, self.service, av))
        DRAFT.put(0, ControlSegment.opcode, opcode)
        DRAFT.put(0, ControlSegment.index, self.counter)
        DRAFT.put(0, ControlSegment.units, (size + UNIT - 1) // UNIT)
        DRAFT.put(0, ControlSegment.solicited, flags & SendFlags.SOLICITED != 0)
        if self.signals_all or flags & SendFlags.SIGNALED:
            DRAFT.put(0, ControlSegment.completion, ALWAYS_COMPLETE)
        if flags & SendFlags.FENCE:
            DRAFT.put(0, ControlSegment.fence, FenceMode.SMALL_AND_FULL)
        return size

    def write_payload(self, request: SendRequest, at: int) -> int:
        inline = request.inline
        if inline is None:
            return write_pointers(DRAFT, at, request.segments, self.max_sge)
        check_range("the inline length", len(inline), 0, self.max_inline)
        DRAFT.put(at, InlineHeader.is_inline, 1)
        DRAFT.put(at, InlineHeader.length, len(inline))
        DRAFT.write(at + InlineHeader.SIZE, inline)
        return at + InlineHeader.SIZE + len(inline)

    def finish(self, counter: int, completion: Completion) -> None:
        request, number = self.requests[counter & (self.queue.blocks - 1)]
        self.finished = number
        kind: WorkKind = WORK_KINDS[request.opcode]
        completion.wr_id = request.wr_id
        completion.opcode = kind.completion
        if kind.opcode is WorkOpcode.SEND_WITH_IMM or kind.opcode is WorkOpcode.RDMA_WRITE_WITH_IMM:
            completion.flags = CompletionFlags.WITH_IMM


def write_headers(request: SendRequest, service: Service, av: ExtendedAv | None) -> int:
    """Writes the segments between the control segment and the payload, and returns their end."""
    kind: WorkKind = WORK_KINDS[request.opcode]
    is_invalidating: bool = kind.opcode is WorkOpcode.SEND_WITH_INV
    DRAFT.put(0, ControlSegment.immediate, request.invalidate_rkey if is_invalidating else request.immediate)
    at: int = ControlSegment.SIZE
    if av is not None:
        DRAFT.copy(at, av, 0, ExtendedAv.SIZE)
        DRAFT.put(at, CompactAv.remote_qpn, request.remote_qpn)
        if service is Service.UD:
            DRAFT.put(at, CompactAv.qkey, request.qkey)
            DRAFT.put(at, CompactAv.pkey_index, request.pkey_index)
            return at + ExtendedAv.SIZE
        DRAFT.put(at, CompactAv.dc_key, request.dc_key)
        at += ExtendedAv.SIZE
    elif service is Service.XRC:
        DRAFT.put(at, XrcSegment.srqn, request.remote_srqn)
        at += XrcSegment.SIZE
    if kind.operation is not Operation.SEND:
        DRAFT.put(at, RemoteAddressSegment.address, request.remote_address)
        DRAFT.put(at, RemoteAddressSegment.rkey, request.rkey)
        at += RemoteAddressSegment.SIZE
    return write_operands(request, kind, at) if kind.is_atomic else at


def write_operands(request: SendRequest, kind: WorkKind, at: int) -> int:
    if kind.is_masked:
        size: int = sum([segment.length for segment in request.segments])
        DRAFT.put(0, ControlSegment.modifier, MODIFIERS.get(size, 0))
        if size == SHORT_ATOMIC_SIZE:
            DRAFT.put(at, ShortOperands.swap_add, request.swap_add)
            DRAFT.put(at, ShortOperands.compare, request.compare)
            DRAFT.put(at, ShortOperands.swap_mask, request.swap_mask)
            DRAFT.put(at, ShortOperands.compare_mask, request.compare_mask)
            return at + ShortOperands.SIZE
    DRAFT.put(at, AtomicOperands.swap_add, request.swap_add)
    DRAFT.put(at, AtomicOperands.compare, request.compare)
    if kind.operation is not Operation.MASKED_COMPARE_SWAP:
        return at + AtomicOperands.SIZE
    DRAFT.put(at, MaskedOperands.swap_mask, request.swap_mask)
    DRAFT.put(at, MaskedOperands.compare_mask, request.compare_mask)
    return at + MaskedOperands.SIZE


@final
class ReceivePoster:
    def __init__(self, queue: ReceiveWorkQueue) -> None:
        self.queue = queue
        self.depth: int = queue.count - queue.is_linked
        self.counter = 0
        self.wr_ids: dict[int, int] = {}  # of the requests that are posted and not polled, by their WQE
        self.head = 0  # The next request goes into this WQE.
        self.tail: int = queue.count - 1  # In a linked list, this is the last free WQE.
        for index in range(queue.count - 1 if queue.is_linked else 0):
            self.link(index, index + 1)

    def link(self, index: int, following: int) -> None:
        self.queue.memory.buffer.put(index * self.queue.wqe_size, LinkSegment.next_index, following)

    def reset(self) -> None:
        self.counter = self.head = 0
        self.wr_ids.clear()
        self.queue.record.buffer.put(0, QueueRecord.receives, 0)

    def post(self, request: ReceiveRequest) -> None:
        if len(self.wr_ids) == self.depth:
            raise VerbError(ENOMEM, f"the receive queue is full, with {self.depth} requests")
        queue = self.queue
        wqes: Buffer = queue.memory.buffer
        start: int = self.head * queue.wqe_size
        max_sge: int = (queue.wqe_size - queue.header_size) // PointerSegment.SIZE
        end: int = write_pointers(wqes, start + queue.header_size, request.segments, max_sge)
        if end < start + queue.wqe_size:
            wqes.put(end, PointerSegment.lkey, END_OF_LIST)
        self.wr_ids[self.head] = request.wr_id
        following: int = wqes.get(start, LinkSegment.next_index) if queue.is_linked else self.head + 1
        self.head = following & (queue.count - 1)
        self.counter += 1
        queue.record.buffer.put(0, QueueRecord.receives, self.counter)

    def finish(self, counter: int) -> U64:
        """Frees a WQE, and returns its wr_id."""
        index: int = counter & (self.queue.count - 1)
        if self.queue.is_linked:
            self.link(self.tail, index)
            self.tail = index
        return self.wr_ids.pop(index)


@final
class CqPoller:
    """`senders` and `receivers` have the queues that complete here, by the user index of their QP."""

    def __init__(self, ring: CqeRing) -> None:
        self.ring = ring
        self.entries: Buffer = ring.memory.buffer
        self.consumer = 0
        self.senders: dict[int, SendPoster] = {}
        self.receivers: dict[int, tuple[ReceivePoster, QueuePair | None]] = {}  # An XRC SRQ has no QP.

    def offset(self, index: int) -> int:
        return index * Cqe64.SIZE % self.entries.size

    def poll(self, count: int) -> list[Completion]:
        completions: list[Completion] = []
        while self.consumer < self.ring.producer and len(completions) < count:
            at: int = self.offset(self.consumer)
            if self.entries.get(at, Cqe64.user_index) != DISCARDED:
                completions.append(self.take(at))
            self.consumer += 1
        self.ring.record.buffer.put(0, CqRecord.consumer, self.consumer)
        return completions

    def take(self, at: int) -> Completion:
        cqe: Buffer = self.entries
        kind: int = cqe.get(at, Cqe64.kind)
        user_index: int = cqe.get(at, Cqe64.user_index)
        completion = Completion()
        completion.qpn = cqe.get(at, Cqe64.qpn)
        completion.byte_len = cqe.get(at, Cqe64.byte_count)
        if kind == CqeKind.SEND or kind == CqeKind.SEND_ERROR:
            sender: SendPoster = self.senders[user_index]
            sender.finish(cqe.get(at, Cqe64.wqe_counter), completion)
        else:
            receiver: ReceivePoster = self.receivers[user_index][0]
            qp: QueuePair | None = self.receivers[user_index][1]
            completion.wr_id = receiver.finish(cqe.get(at, Cqe64.wqe_counter))
            completion.port = 0 if qp is None else qp.port.number
            read_origin(cqe, at, kind, completion)
        if kind == CqeKind.SEND_ERROR or kind == CqeKind.RECEIVE_ERROR:
            completion.status = STATUSES[cqe.get(at, Cqe64.syndrome)]
            completion.hide_undefined()
        return completion

    def discard(self, user_index: int) -> None:
        """Drops the entries of a QP that is reset or destroyed, and frees the WQEs that they name."""
        for index in range(self.consumer, self.ring.producer):
            at: int = self.offset(index)
            if self.entries.get(at, Cqe64.user_index) == user_index:
                self.take(at)
                self.entries.put(at, Cqe64.user_index, DISCARDED)

    def follow_resize(self) -> None:
        old: Buffer = self.entries
        self.entries = self.ring.memory.buffer
        for index in range(self.consumer, self.ring.producer - 1):
            self.entries.copy(self.offset(index + 1), old, index * Cqe64.SIZE % old.size, Cqe64.SIZE)
        self.consumer += 1


def read_origin(cqe: Buffer, at: int, kind: int, completion: Completion) -> None:
    completion.source_qp = cqe.get(at, Cqe64.source_qp)
    completion.slid = cqe.get(at, Cqe64.slid)
    completion.sl = cqe.get(at, Cqe64.sl)
    completion.dlid_path_bits = cqe.get(at, Cqe64.path_bits)
    if cqe.get(at, Cqe64.has_grh):
        completion.flags = CompletionFlags.GRH
    if kind == CqeKind.RECEIVED_SEND:
        completion.pkey_index = cqe.get(at, Cqe64.immediate)
    elif kind == CqeKind.RECEIVED_SEND_WITH_INV:
        completion.flags |= CompletionFlags.WITH_INV
        completion.invalidated_rkey = cqe.get(at, Cqe64.immediate)
    else:
        completion.flags |= CompletionFlags.WITH_IMM
        completion.immediate = cqe.get(at, Cqe64.immediate)
        if kind == CqeKind.RECEIVED_WRITE_WITH_IMM:
            completion.opcode = CompletionOpcode.RECV_RDMA_WITH_IMM
