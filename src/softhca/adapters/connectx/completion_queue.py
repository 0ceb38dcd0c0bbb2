"""A ConnectX's completion queue (CQ): a ring into which it writes one entry (CQE) for each finished request.

The program reads no producer index. The last byte of a CQE has an ownership bit instead, which is 0 on the
first pass through the ring, 1 on the second, and so on. The adapter writes it last, so a program that sees
the bit of the current pass sees the whole entry. The program keeps its consumer index in the doorbell record,
and arms the CQ by a store to the record's second word.
"""

from __future__ import annotations

from typing import Final, final

from softhca.adapters.connectx.formats import (
    COUNTER_MASK,
    CQ_INDEX_MASK,
    OPCODE_SHIFT,
    RECEIVE_SYNDROMES,
    SYNDROMES,
    CqDoorbellRegister,
    Cqe64,
    CqeKind,
    CqRecord,
)
from softhca.native import U64, Buffer, order
from softhca.scheduler import Scheduler, Timer
from softhca.transport.codes import CompletionFlags, CompletionOpcode, Status
from softhca.transport.queues import CompletionQueue
from softhca.transport.work import Completion
from softhca.verbs.doorbell import Doorbell
from softhca.verbs.queue_memory import QueueMemory

# The first arming of a new CQ stores 0, which would change nothing. So the word starts as this instead.
NEVER_ARMED: Final = 0xFFFFFFFF
COUNTER_SHIFT: Final = Cqe64.wqe_counter.shift
KIND_SHIFT: Final = Cqe64.kind.shift
SOLICITED_SHIFT: Final = Cqe64.solicited.shift
SOLICITED_ONLY: Final = 1 << CqRecord.solicited_only.shift


@final
class CqeRing(CompletionQueue):
    """`size` entries of `cqe_size` bytes in `memory`. `size` is a power of two."""

    def __init__(
        self, memory: QueueMemory, size: int, cqe_size: int, record: QueueMemory, scheduler: Scheduler
    ) -> None:
        CompletionQueue.__init__(self)
        self.memory = memory
        self.size = size
        self.cqe_size = cqe_size
        self.record = record
        self.scheduler = scheduler
        self.ignores_overrun = False
        self.producer = 0
        self.consumer = 0  # The program has polled at least so far.
        self.arming_word: int = NEVER_ARMED
        # A record that must be copied is worth loading only if the CQ's doorbell register has changed.
        self.register: Buffer | None = None
        self.register_value: U64 = 0
        # Moderation holds an event back for a time, unless a number of completions has come before that.
        self.moderation_time = 0
        self.moderation_count = 0
        self.moderation_timer = Timer(scheduler, self.end_moderation)
        record.buffer.put(0, CqRecord.arming, NEVER_ARMED)
        record.store(CqRecord.arming.offset, CqRecord.arming.size)

    def name_request(self, what: str, wr_id: U64) -> str:
        """The program's wr_id stays in the provider library, so the adapter never learns it."""
        return f"{what} (WQE {wr_id & COUNTER_MASK})"

    def unpolled(self) -> int:
        if self.record.load(0, CqRecord.SIZE):
            self.consumer = self.producer - self.count_beyond(self.record.buffer.get(0, CqRecord.consumer))
        return self.producer - self.consumer

    def inspect(self) -> int | None:
        """A program whose CQ cannot overrun need not keep its index in the record, and UCX does not."""
        self.check_arming()
        unpolled: int = self.unpolled()
        is_reported: bool = not self.ignores_overrun or self.record.buffer.get(0, CqRecord.consumer) != 0
        return unpolled if is_reported or not unpolled else None

    def count_beyond(self, consumer: int) -> int:
        """The provider's record lags after a resize, so an index behind the known one counts as that."""
        return min((self.producer - consumer) & CQ_INDEX_MASK, self.producer - self.consumer)

    # Events

    def check_arming(self) -> None:
        """Each change of the record's second word is a request for one event."""
        if not self.record.load(0, CqRecord.SIZE):
            return
        word: int = self.record.buffer.get(0, CqRecord.arming)
        if word != self.arming_word:
            self.arming_word = word
            self.arm_with(self.count_beyond(word & CQ_INDEX_MASK), word & SOLICITED_ONLY != 0)

    def notice_arming(self) -> None:
        """The watch on the record may not have noticed yet that the program has armed the CQ."""
        if self.on_completion is not None and self.may_have_been_armed():
            self.check_arming()

    def may_have_been_armed(self) -> bool:
        if self.register is None:
            return True
        earlier: U64 = self.register_value
        self.register_value = self.register.get64(0, CqDoorbellRegister.value)
        return self.register_value != earlier

    def notify(self) -> None:
        if not self.moderation_time:
            CompletionQueue.notify(self)
        elif 0 < self.moderation_count <= self.newest - self.newest_notified:
            self.end_moderation()
        elif not self.moderation_timer.is_running():
            self.moderation_timer.start(self.moderation_time)

    def end_moderation(self) -> None:
        self.moderation_timer.stop()
        CompletionQueue.notify(self)

    # Entries

    def store(self, completion: Completion) -> bool:
        if self.is_full():
            return False
        self.notice_arming()
        cqe: Buffer = self.memory.buffer
        at: int = self.begin_entry()
        cqe.put(at, Cqe64.user_index, completion.qp_handle)
        cqe.put(at, Cqe64.wqe_opcode, completion.wr_id >> OPCODE_SHIFT)
        cqe.put(at, Cqe64.qpn, completion.qpn)
        kind: int = CqeKind.SEND
        if completion.status is not Status.SUCCESS:
            kind = write_syndromes(cqe, at, completion)
        else:
            cqe.put(at, Cqe64.byte_count, completion.byte_len)
            cqe.put(at, Cqe64.timestamp, self.scheduler.now)
            if completion.is_receive():
                kind = write_origin(cqe, at, completion)
        counter: int = completion.wr_id & COUNTER_MASK
        self.publish(
            at, counter << COUNTER_SHIFT | kind << KIND_SHIFT | completion.solicited << SOLICITED_SHIFT
        )
        return True

    def is_full(self) -> bool:
        if self.producer - self.consumer < self.size or self.ignores_overrun:
            return False
        return self.unpolled() >= self.size

    def begin_entry(self) -> int:
        """Clears the next entry, except for its last word, and returns its offset."""
        at: int = ((self.producer & (self.size - 1)) + 1) * self.cqe_size - Cqe64.SIZE
        self.memory.buffer.clear(at, Cqe64.SIZE - Cqe64.last_word.size)
        return at

    def publish(self, at: int, last_word: int) -> None:
        order()
        self.memory.buffer.put(at, Cqe64.last_word, last_word | (self.producer & self.size != 0))
        self.memory.store(at, Cqe64.SIZE)
        self.producer += 1

    def move_to(self, memory: QueueMemory, size: int, cqe_size: int) -> None:
        """Ends the old ring with an entry that says so, and goes on in the new one at the next index.

        The provider then copies the unpolled entries, each one place further on, and skips an index.
        """
        kind: int = CqeKind.RESIZE
        self.publish(self.begin_entry(), kind << KIND_SHIFT)
        self.consumer += 1
        self.memory = memory
        self.size = size
        self.cqe_size = cqe_size


def write_syndromes(cqe: Buffer, at: int, completion: Completion) -> int:
    """Returns the kind of the entry."""
    is_receive: bool = completion.is_receive()
    syndrome, vendor_syndrome = (RECEIVE_SYNDROMES if is_receive else SYNDROMES)[completion.status]
    cqe.put(at, Cqe64.syndrome, syndrome)
    cqe.put(at, Cqe64.vendor_syndrome, vendor_syndrome)
    return CqeKind.RECEIVE_ERROR if is_receive else CqeKind.SEND_ERROR


def write_origin(cqe: Buffer, at: int, completion: Completion) -> int:
    """Writes where a received message came from, and its immediate data. Returns the kind of the entry."""
    cqe.put(at, Cqe64.path_bits, completion.dlid_path_bits)
    cqe.put(at, Cqe64.slid, completion.slid)
    cqe.put(at, Cqe64.has_grh, completion.flags & CompletionFlags.GRH != 0)
    cqe.put(at, Cqe64.sl, completion.sl)
    cqe.put(at, Cqe64.source_qp, completion.source_qp)
    if completion.flags & CompletionFlags.WITH_INV:
        cqe.put(at, Cqe64.immediate, completion.invalidated_rkey)
        return CqeKind.RECEIVED_SEND_WITH_INV
    if not completion.flags & CompletionFlags.WITH_IMM:
        cqe.put(at, Cqe64.immediate, completion.pkey_index)
        return CqeKind.RECEIVED_SEND
    cqe.put(at, Cqe64.immediate, completion.immediate)
    if completion.opcode is CompletionOpcode.RECV:
        return CqeKind.RECEIVED_SEND_WITH_IMM
    return CqeKind.RECEIVED_WRITE_WITH_IMM


@final
class ArmingDoorbell(Doorbell):
    def __init__(self, cq: CqeRing) -> None:
        self.cq = cq

    def ring(self, value: U64) -> None:
        self.cq.check_arming()
