"""The burst: consecutive packets of one message, which cross a link as one object.

InfiniBand has only packets. An object for each of them would cost most of the bandwidth, so softhca moves
many at once. A receiver treats a burst of n packets exactly as it would treat those n packets one by one.

A packet sequence number (PSN) has 24 bits, and wraps around. Of two PSNs, the later one is the one that
lies less than half of the circle ahead of the other.
"""

from __future__ import annotations

from typing import Final, final

from softhca.native import U64, Buffer, short_lived
from softhca.wire.backlog import Backlog
from softhca.wire.headers import (
    FIRST_MULTICAST_LID,
    ICRC_SIZE,
    MAC_SIZE,
    PERMISSIVE_LID,
    PSN_HALF_RANGE,
    PSN_MASK,
    WORD_SIZE,
    AckKind,
    Bth,
    Grh,
    Lrh,
    NakCode,
)
from softhca.wire.opcodes import OPCODES, PLAIN_FRAME, Opcode, OpcodeSequence, Operation
from softhca.wire.roce import show_gid

MAX_BURST_BYTES: Final = 256 * 1024  # More would delay other senders, and not fit the processor's cache.
NO_PAYLOAD: Final[Buffer] = Buffer(0)
NAK_NAMES: Final[dict[int, str]] = {code.value: code.name for code in NakCode}


def psn_distance(psn: int, reference: int) -> int:
    """How far `psn` is ahead of `reference` on the 24-bit circle; negative if it is behind."""
    return ((psn - reference + PSN_HALF_RANGE) & PSN_MASK) - PSN_HALF_RANGE


def packets_for(length: int, mtu: int) -> int:
    return 1 if length <= mtu else (length + mtu - 1) // mtu


def describe_psns(first: int, count: int) -> str:
    if count == 1:
        return f"PSN {first & PSN_MASK:#x}"
    return f"PSNs {first & PSN_MASK:#x} to {(first + count - 1) & PSN_MASK:#x}"


@final
class LossReport:
    """Tells a sender why its packets failed. A real wire has no such thing, so only explanations use it."""

    def __init__(self) -> None:
        self.reason = ""


@final
@short_lived
class Burst:
    """The header fields of `count` packets, and their payload. Nobody changes a burst once it is sent.

    `head` is the opcode of the first packet and `tail` that of the last. Each but the last has `mtu` bytes.
    The other names are those of the header layouts.
    """

    def __init__(self, head: Opcode, tail: Opcode) -> None:
        self.head = head
        self.tail = tail
        self.count = 1
        self.mtu = 0
        self.payload: Buffer = NO_PAYLOAD
        self.offset = 0
        self.length = 0
        self.loss_report: LossReport | None = None
        self.backlog: Backlog | None = None
        self.ages: dict[object, int] | None = None  # See `after_waiting`.
        self.frame: bytes | None = None  # If a guest has sent the packet, this is its whole Ethernet frame.
        self.counted_words = 0
        # LRH and GRH
        self.vl = 0
        self.sl = 0
        self.dlid = 0
        self.slid = 0
        self.grh: Grh | None = None
        # BTH. Only the last packet has `solicited` and `ack_request`.
        self.solicited = False
        self.migrated = False
        self.pkey = 0
        self.extended = False
        self.dest_qp = 0
        self.ack_request = False
        self.psn = 0
        # Extended headers
        self.qkey = 0
        self.source_qp = 0
        self.srqn = 0
        self.connection: U64 = 0
        self.address: U64 = 0
        self.rkey = 0
        self.dma_length = 0
        self.swap_add: U64 = 0
        self.compare: U64 = 0
        self.swap_mask: U64 = 0
        self.compare_mask: U64 = 0
        self.ack_kind = 0
        self.ack_code = 0
        self.msn = 0
        self.original: U64 = 0
        self.immediate = 0
        self.invalidate_rkey = 0

    def words(self) -> int:
        """The size on the wire as port counters have it: 32-bit words from each LRH to each ICRC."""
        size = self.count * (Lrh.SIZE + Bth.SIZE + ICRC_SIZE) + self.head.header_size + self.length
        if self.grh is not None:
            size += self.count * Grh.SIZE
        if self.count > 1:
            size += (self.count - 2) * self.head.middle_header_size + self.tail.header_size
        return (size + WORD_SIZE - 1) // WORD_SIZE

    def words_sent(self) -> int:
        """The result of `words`, which is computed only once for all the ports on the burst's way."""
        if not self.counted_words:
            self.counted_words = self.words()
        return self.counted_words

    def size_on_link(self, overhead: int) -> int:
        """The size in bytes, if the link adds so many to each packet."""
        return self.words_sent() * WORD_SIZE + self.count * overhead

    def is_multicast(self) -> bool:
        return FIRST_MULTICAST_LID <= self.dlid < PERMISSIVE_LID

    def is_cut_at(self, mtu: int) -> bool:
        """Whether each packet has the size that its opcode requires at this path MTU."""
        last = self.length - (self.count - 1) * mtu
        fits: bool = last == mtu or (self.tail.ends and last < mtu and (last > 0 or self.tail.starts))
        return fits and (self.count == 1 or self.mtu == mtu)

    def report_loss(self, reason: str) -> None:
        if self.loss_report is not None:
            self.loss_report.reason = reason

    def opcode_at(self, index: int) -> Opcode:
        if index == 0:
            return self.head
        if index == self.count - 1:
            return self.tail
        assert self.head.middle is not None
        return self.head.middle

    def copy(self) -> Burst:
        """A burst with the same fields, which shares this one's payload."""
        other = Burst(self.head, self.tail)
        for name in FIELD_NAMES:
            setattr(other, name, getattr(self, name))
        return other

    def slice(self, start: int, stop: int) -> Burst:
        """Packets `start` to `stop` - 1. Only the fields that differ between packets are named here."""
        part = self.copy()
        is_end = stop == self.count
        part.head = self.opcode_at(start)
        part.tail = self.opcode_at(stop - 1)
        part.count = stop - start
        part.psn = (self.psn + start) & PSN_MASK
        part.offset = self.offset + start * self.mtu
        part.length = (self.length if is_end else stop * self.mtu) - start * self.mtu
        part.counted_words = 0
        part.solicited = self.solicited and is_end
        part.ack_request = self.ack_request and is_end
        return part

    def packets(self) -> list[Burst]:
        return [self.slice(index, index + 1) for index in range(self.count)]

    def after_waiting(self, node: object, duration: int) -> Burst:
        """The burst that goes on after a node has held this one for some nanoseconds.

        Its `ages` say, for each node that has ever held it, how long ago it first came there. A switch that
        meets the burst again knows from that whether its lifetime is over.
        """
        older = self.copy()
        older.ages = {place: age + duration for place, age in ({node: 0} | (self.ages or {})).items()}
        return older

    def describe(self) -> str:
        """How the trace names these packets."""
        if self.head is PLAIN_FRAME:
            return f"an Ethernet frame ({self.length} bytes)"
        opcodes = self.head.name if self.count == 1 else f"{self.head.name} to {self.tail.name}"
        size = f", {self.length} bytes" if self.length else ""
        return f"{opcodes} ({describe_psns(self.psn, self.count)}{size})"

    def describe_destination(self, by_gid: bool) -> str:
        if self.head is PLAIN_FRAME and self.frame is not None:
            return f"to {self.frame[:MAC_SIZE].hex(':')}"
        port = show_gid(self.grh.dgid) if by_gid and self.grh is not None else f"LID {self.dlid}"
        return f"to QP {self.dest_qp:#x} at {port}"

    def describe_response(self) -> str:
        if self.head.operation is not Operation.ACKNOWLEDGE:
            return self.describe()
        if self.ack_kind == AckKind.ACK:
            return f"ACK up to PSN {self.psn:#x}"
        if self.ack_kind == AckKind.RNR_NAK:
            return f"RNR NAK for PSN {self.psn:#x}"
        return f"NAK for PSN {self.psn:#x} ({NAK_NAMES.get(self.ack_code, 'a reserved code')})"


def new_burst(opcodes: OpcodeSequence, packets: int, length: int, starts: bool, ends: bool) -> Burst:
    """Packets that start a message, end it, do both, or do neither."""
    is_single: bool = packets == 1
    burst = Burst(opcodes.opcode(starts, ends and is_single), opcodes.opcode(starts and is_single, ends))
    burst.count = packets
    burst.length = length
    return burst


def find_field_names() -> tuple[str, ...]:
    """Asks a burst itself, so that a new field needs no entry in a list. A compiled class has no `vars`."""
    any_opcode = next(iter(OPCODES.values()))
    sample = Burst(any_opcode, any_opcode)
    return tuple([name for name in dir(sample) if name[0] != "_" and not callable(getattr(sample, name))])


FIELD_NAMES: Final[tuple[str, ...]] = find_field_names()
