"""The queues of the soft adapter: rings in memory that it shares with their user.

A ring is an array of fixed-size entries with two indexes. The producer writes an entry and then advances the
producer index, and the consumer reads the entry and then advances the consumer index. The user is the
producer of a send or receive ring, and the adapter is the producer of a completion ring. The classes here
translate between ring entries and the work queue elements (WQEs) and completions of transport/.

A program can change any byte of a ring at any time. So the adapter keeps private copies of the ring's
geometry and of its own index, and reads each field of an entry only once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, final

from softhca.adapters.soft.abi import (
    CompletionEntry,
    QpSlots,
    Receipt,
    ReceiveEntry,
    RingHeader,
    SendEntry,
    SendLimit,
    SgeEntry,
)
from softhca.fabric.port import Port
from softhca.native import U64, Buffer, allocate, order
from softhca.transport.codes import CompletionFlags, CompletionOpcode, SendFlags, Status, WorkOpcode
from softhca.transport.path import Path
from softhca.transport.qp import QueuePair
from softhca.transport.queues import CompletionQueue, ReceiveQueue, SendQueue
from softhca.transport.work import VERBS_WORK_KINDS, Binding, Completion, SendWqe, WorkKind, Wqe
from softhca.verbs.doorbell import SEND_POSTED, Doorbell
from softhca.wire.opcodes import Operation

RECEIVE_BIT: Final = CompletionOpcode.RECV.value
# A receipt is written as two whole words, since a store for each of its fields would slow every completion.
HALF_WORD: Final = 16
IS_SEND: Final = 1 << 8
SOLICITED_ONLY: Final = 1 << 32  # in the value of an arming doorbell, above the consumer index


def ring_size(entries: int, entry_size: int) -> int:
    return RingHeader.SIZE + (1 << (bits_for(entries) + bits_for(entry_size - 1)))


def bits_for(value: int) -> int:
    return int.bit_length(max(value, 1))


@final
class Ring:
    """`index` is the adapter's own index, producer or consumer. A program maps the ring at `offset`."""

    def __init__(self, memory: Buffer, offset: int, entries: int, entry_size: int) -> None:
        self.memory = memory
        self.offset = offset
        self.shift: int = bits_for(entry_size - 1)
        self.mask: int = (1 << bits_for(entries)) - 1
        self.index = 0
        memory.put(0, RingHeader.log2_entry_size, self.shift)
        memory.put(0, RingHeader.index_mask, self.mask)

    def slot(self, index: int) -> int:
        return RingHeader.SIZE + ((index & self.mask) << self.shift)

    def posted(self) -> int:
        """How many entries wait in a ring that the user fills."""
        count = (self.memory.get(0, RingHeader.producer) - self.index) & self.mask
        order()
        return count

    def advance(self, count: int) -> None:
        self.index = (self.index + count) & self.mask

    def consume(self, count: int) -> None:
        self.advance(count)
        order()
        self.memory.put(0, RingHeader.consumer, self.index)

    def unpolled(self) -> int:
        """How many entries wait in a ring that the adapter fills."""
        count = (self.index - self.memory.get(0, RingHeader.consumer)) & self.mask
        order()
        return count

    def produce(self, count: int) -> None:
        self.advance(count)
        order()
        self.memory.put(0, RingHeader.producer, self.index)

    def copy_from(self, old: Ring, first: int, count: int) -> None:
        """Fills this new ring with `count` entries of the ring that it replaces."""
        for index in range(count):
            self.memory.copy(self.slot(index), old.memory, old.slot(first + index), 1 << self.shift)
        self.memory.put(0, RingHeader.producer, count)


def read_sges(wqe: Wqe, memory: Buffer, at: int, count: int, limit: int) -> None:
    if count > limit:
        wqe.fail(Status.LOC_QP_OP_ERR, f"{count} SGEs exceed the queue's limit of {limit}")
        return
    for _ in range(count):
        address: U64 = memory.get64(at, SgeEntry.address)
        wqe.add_sge(address, memory.get(at, SgeEntry.length), memory.get(at, SgeEntry.lkey))
        at += SgeEntry.SIZE


@final
class SendRing(SendQueue):
    """`paths` has the address handles of the QP's protection domain, by number. A connected QP has None.

    The consumer index of this ring is the limit for new posts. The user moves it when it polls a completion
    (see slots.py), and the adapter sets it only at a reset.
    """

    def __init__(
        self, ring: Ring, depth: int, max_sge: int, max_inline: int, paths: dict[int, Path] | None
    ) -> None:
        self.ring = ring
        self.depth = depth
        self.max_sge = max_sge
        self.max_inline = max_inline
        self.paths = paths
        self.pkey_port: Port | None = None  # set for QP0 and QP1, whose datagrams each choose a P_Key
        self.fetched = 0  # requests that the transport has taken and not finished
        self.finished = 0  # counts from the QP's creation, and does not wrap
        self.generation = 0
        self.limit: Buffer = Buffer(SendLimit.SIZE)  # where `set_limit` assembles the word that it stores

    def fetch(self) -> SendWqe | None:
        posted: int = self.ring.posted()
        if posted <= self.fetched:
            return None
        memory = self.ring.memory
        at = self.ring.slot(self.ring.index + self.fetched)
        self.fetched += 1
        # The next entry is in the cache of the core that wrote it, so it takes a while to arrive.
        if posted > self.fetched:
            memory.prefetch(self.ring.slot(self.ring.index + self.fetched), SendEntry.SIZE + SgeEntry.SIZE)
        wqe = SendWqe()
        wqe.wr_id = memory.get64(at, SendEntry.wr_id)
        wqe.flags = memory.get(at, SendEntry.flags)
        opcode = memory.get(at, SendEntry.opcode)
        kind: WorkKind | None = VERBS_WORK_KINDS.get(opcode)
        if kind is None:
            wqe.fail(Status.LOC_QP_OP_ERR, f"opcode {opcode} is not supported")
            return wqe
        wqe.kind = kind
        self.read_operands(wqe, memory, at)
        if wqe.flags & SendFlags.INLINE or kind.opcode is WorkOpcode.ATOMIC_WRITE:
            self.read_inline(wqe, memory, at)
        elif not self.read_inline_without_flag(wqe, memory, at):
            read_sges(wqe, memory, at + SendEntry.SIZE, memory.get(at, SendEntry.num_sge), self.max_sge)
        return wqe

    def read_operands(self, wqe: SendWqe, memory: Buffer, at: int) -> None:
        opcode = wqe.kind.opcode
        wqe.immediate = memory.get(at, SendEntry.immediate)
        wqe.invalidate_rkey = memory.get(at, SendEntry.invalidate_rkey)
        wqe.remote_address = memory.get64(at, SendEntry.remote_address)
        wqe.rkey = memory.get(at, SendEntry.atomic_rkey if wqe.kind.is_atomic else SendEntry.rdma_rkey)
        if opcode is WorkOpcode.ATOMIC_FETCH_AND_ADD:
            wqe.swap_add = memory.get64(at, SendEntry.compare_add)
        elif opcode is WorkOpcode.ATOMIC_CMP_AND_SWP:
            wqe.compare = memory.get64(at, SendEntry.compare_add)
            wqe.swap_add = memory.get64(at, SendEntry.swap)
        elif opcode is WorkOpcode.BIND_MW:
            entry = SendEntry.at(memory, at)
            wqe.binding = Binding(
                entry.window_rkey,
                entry.window_new_rkey,
                entry.window_lkey,
                entry.window_address,
                entry.window_length,
                entry.window_access,
            )
        elif self.paths is not None and wqe.kind.operation is Operation.SEND:
            self.read_destination(wqe, memory, at, self.paths)

    def read_destination(self, wqe: SendWqe, memory: Buffer, at: int, paths: dict[int, Path]) -> None:
        wqe.remote_qpn = memory.get(at, SendEntry.remote_qpn)
        wqe.qkey = memory.get(at, SendEntry.remote_qkey)
        if self.pkey_port is not None:
            wqe.pkey = self.pkey_port.pkeys[memory.get(at, SendEntry.pkey_index)]
        wqe.path = paths.get(memory.get(at, SendEntry.ah_num))
        if wqe.path is None:
            wqe.fail(Status.LOC_QP_OP_ERR, "its address handle is destroyed, or of another protection domain")

    def read_inline_without_flag(self, wqe: SendWqe, memory: Buffer, at: int) -> bool:
        """ibv_wr_set_inline_data() sets no flag: it leaves a length and no gather list."""
        if memory.get(at, SendEntry.num_sge) or not memory.get(at, SendEntry.length):
            return False
        self.read_inline(wqe, memory, at)
        return True

    def read_inline(self, wqe: SendWqe, memory: Buffer, at: int) -> None:
        length = memory.get(at, SendEntry.length)
        if length > self.max_inline:
            wqe.fail(Status.LOC_LEN_ERR, f"{length} inline bytes exceed the QP's limit of {self.max_inline}")
            return
        wqe.length = length
        wqe.inline = allocate(length)
        wqe.inline.copy(0, memory, at + SendEntry.SIZE, length)

    def retire(self, wqe: SendWqe) -> None:
        self.fetched -= 1
        self.finished += 1
        self.ring.advance(1)

    def reset(self) -> None:
        posted = self.ring.posted()
        self.fetched = 0
        self.finished += posted
        self.ring.advance(posted)
        self.set_limit(self.finished)

    def set_limit(self, finished: int) -> None:
        """Lets the user post one queue's depth of requests beyond the first `finished`."""
        limit = self.limit
        # The provider always leaves one slot empty before the consumer index.
        limit.put(0, SendLimit.consumer, (finished + self.depth + 1) & self.ring.mask)
        limit.put(0, SendLimit.sends_finished, finished)
        limit.put(0, SendLimit.generation, self.generation)
        self.ring.memory.put(0, RingHeader.send_limit, limit.get64(0, SendLimit.whole))


@final
class ReceiveRing(ReceiveQueue):
    def __init__(self, pd: int, is_shared: bool, ring: Ring, depth: int, max_sge: int) -> None:
        ReceiveQueue.__init__(self, pd, is_shared)
        self.ring = ring
        self.depth = depth
        self.max_sge = max_sge

    def posted(self) -> int:
        return self.ring.posted()

    def fetch(self) -> Wqe | None:
        if not self.ring.posted():
            return None
        wqe = self.read(self.ring.index)
        self.ring.consume(1)
        return wqe

    def peek_all(self) -> list[Wqe]:
        return [self.read(self.ring.index + offset) for offset in range(self.ring.posted())]

    def read(self, index: int) -> Wqe:
        memory = self.ring.memory
        at = self.ring.slot(index)
        wqe = Wqe()
        wqe.wr_id = memory.get64(at, ReceiveEntry.wr_id)
        read_sges(wqe, memory, at + ReceiveEntry.SIZE, memory.get(at, ReceiveEntry.num_sge), self.max_sge)
        return wqe

    def reset(self) -> None:
        self.ring.consume(self.ring.posted())


@final
class CompletionRing(CompletionQueue):
    """`slots` is a program's table of slots (see slots.py). A kernel user has None."""

    def __init__(self, ring: Ring, capacity: int, slots: Buffer | None) -> None:
        CompletionQueue.__init__(self)
        self.ring = ring
        self.slots = slots
        self.capacity = capacity
        self.counted_room = 0  # So many entries fit although the ring looks full. See `has_room`.
        self.deliver_doorbells: Callable[[], object] | None = None  # It is set for a CQ that has a channel.

    def notice_arming(self) -> None:
        if self.deliver_doorbells is not None:
            self.deliver_doorbells()

    def unpolled(self) -> int:
        return self.ring.unpolled()

    def inspect(self) -> int | None:
        self.notice_arming()
        return self.count_valid()

    def count_valid(self) -> int:
        """The entries of a QP that was reset or destroyed stay in the ring, but the shim will drop them."""
        ring = self.ring
        if self.slots is None:
            return ring.unpolled()
        count = 0
        for index in range(ring.index - ring.unpolled(), ring.index):
            at: int = ring.slot(index)
            slots_at: int = ring.memory.get(at, Receipt.qp_handle) * QpSlots.SIZE
            count += ring.memory.get(at, Receipt.generation) == self.slots.get(slots_at, QpSlots.generation)
        return count

    def has_room(self) -> bool:
        """Whether one more entry fits, if those that will be dropped do not count. Counting them is slow."""
        unpolled: int = self.ring.unpolled()
        if unpolled < self.capacity:
            self.counted_room = 0
            return True
        if self.counted_room <= 0:
            self.counted_room = self.capacity - self.count_valid()
        self.counted_room -= 1
        return self.counted_room >= 0 and unpolled < self.ring.mask

    def store(self, completion: Completion) -> bool:
        if not self.has_room():
            return False
        self.notice_arming()  # Later, the indexes may have wrapped past the one that came with the arming.
        opcode: int = completion.opcode
        is_send: bool = not completion.is_receive()
        has_failed: bool = completion.status is not Status.SUCCESS
        if has_failed:
            completion.hide_undefined()
            # Programs tell receives from sends by one bit of the opcode, so that bit is made wrong too.
            opcode = completion.opcode | is_send * RECEIVE_BIT
        memory = self.ring.memory
        at = self.ring.slot(self.ring.index)
        memory.clear(at, CompletionEntry.SIZE)
        memory.put(at, CompletionEntry.wr_id, completion.wr_id)
        memory.put(at, CompletionEntry.status, completion.status)
        memory.put(at, CompletionEntry.opcode, opcode)
        memory.put(at, CompletionEntry.byte_len, completion.byte_len)
        memory.put(at, CompletionEntry.qpn, completion.qpn)
        memory.put(at, CompletionEntry.receipt_qp, completion.qp_handle | completion.generation << HALF_WORD)
        receipt: int = is_send * IS_SEND | completion.sends_finished << HALF_WORD
        memory.put(at, CompletionEntry.flags, completion.flags | receipt)
        if completion.port or has_failed:
            write_arrival(memory, at, completion)
        self.ring.produce(1)
        return True


def write_arrival(memory: Buffer, at: int, completion: Completion) -> None:
    """Writes the fields that say where a received message came from, and its immediate data."""
    if completion.flags & CompletionFlags.WITH_INV:
        memory.put(at, CompletionEntry.invalidated_rkey, completion.invalidated_rkey)
    else:
        memory.put(at, CompletionEntry.immediate, completion.immediate)
    memory.put(at, CompletionEntry.source_qp, completion.source_qp)
    memory.put(at, CompletionEntry.pkey_index, completion.pkey_index)
    memory.put(at, CompletionEntry.slid, completion.slid)
    memory.put(at, CompletionEntry.sl, completion.sl)
    memory.put(at, CompletionEntry.dlid_path_bits, completion.dlid_path_bits)
    memory.put(at, CompletionEntry.port, completion.port)


@final
class QpDoorbell(Doorbell):
    def __init__(self, qp: QueuePair) -> None:
        self.qp = qp

    def ring(self, value: U64) -> None:
        if value == SEND_POSTED:
            self.qp.ring_send_doorbell()
        else:
            self.qp.ring_receive_doorbell()


@final
class CqDoorbell(Doorbell):
    """The shim arms a CQ by a doorbell, whose value says how far the program had polled at that time."""

    def __init__(self, cq: CompletionRing) -> None:
        self.cq = cq

    def ring(self, value: U64) -> None:
        ring = self.cq.ring
        unpolled: int = (ring.index - (value & ring.mask)) & ring.mask
        # If another thread has resized the CQ meanwhile, the index is that of the old ring.
        self.cq.arm_with(max(unpolled, ring.unpolled()), value & SOLICITED_ONLY != 0)
