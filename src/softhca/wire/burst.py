"""The burst: consecutive packets of one message, which cross a link as one object."""

from __future__ import annotations

from typing import Final, final

from softhca.native import U64, Buffer, short_lived
from softhca.wire.headers import (
    FIRST_MULTICAST_LID,
    ICRC_SIZE,
    PERMISSIVE_LID,
    PSN_HALF_RANGE,
    PSN_MASK,
    WORD_SIZE,
    Bth,
    Grh,
    Lrh,
)
from softhca.wire.opcodes import SEQUENCES, Opcode, Sequence

MAX_BURST_BYTES: Final = 256 * 1024  # for fairness, and to stay in the processor's cache
NO_PAYLOAD: Final[Buffer] = Buffer(0)


def psn_distance(psn: int, reference: int) -> int:
    """How far `psn` is ahead of `reference` on the 24-bit circle; negative if it is behind."""
    return ((psn - reference + PSN_HALF_RANGE) & PSN_MASK) - PSN_HALF_RANGE


def packets_for(length: int, mtu: int) -> int:
    return 1 if length <= mtu else (length + mtu - 1) // mtu


class Witness:
    """Hears why a sender's packets failed. A real wire has no such thing: it serves explanations only."""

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
        self.witness: Witness | None = None
        self.counted_words = 0
        # LRH and GRH
        self.vl = 0
        self.sl = 0
        self.dlid = 0
        self.slid = 0
        self.grh: Grh | None = None
        # BTH; solicited and ack_request belong to the last packet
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
        self.address: U64 = 0
        self.rkey = 0
        self.dma_length = 0
        self.swap_add: U64 = 0
        self.compare: U64 = 0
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
            size += self.tail.header_size
        return (size + WORD_SIZE - 1) // WORD_SIZE

    def words_sent(self) -> int:
        """The same, worked out once for all the ports on its way."""
        if not self.counted_words:
            self.counted_words = self.words()
        return self.counted_words

    def is_multicast(self) -> bool:
        return FIRST_MULTICAST_LID <= self.dlid < PERMISSIVE_LID

    def lose(self, reason: str) -> None:
        if self.witness is not None:
            self.witness.reason = reason

    def opcode_at(self, index: int) -> Opcode:
        if index == 0:
            return self.head
        if index == self.count - 1:
            return self.tail
        sequence: Sequence = SEQUENCES[self.head.service, self.head.operation, None]
        return sequence.middle

    def slice(self, start: int, stop: int) -> Burst:
        """Packets `start` to `stop` - 1, as a burst that shares this one's payload."""
        part = Burst(self.opcode_at(start), self.opcode_at(stop - 1))
        for name in _SHARED:
            setattr(part, name, getattr(self, name))
        is_end = stop == self.count
        part.count = stop - start
        part.psn = (self.psn + start) & PSN_MASK
        part.offset = self.offset + start * self.mtu
        part.length = (self.length if is_end else stop * self.mtu) - start * self.mtu
        part.solicited = self.solicited and is_end
        part.ack_request = self.ack_request and is_end
        return part

    def packets(self) -> list[Burst]:
        return [self.slice(index, index + 1) for index in range(self.count)]


_SHARED: Final[tuple[str, ...]] = (
    *("mtu", "payload", "witness", "vl", "sl", "dlid", "slid", "grh", "migrated", "pkey", "dest_qp"),
    *("qkey", "source_qp", "address", "rkey", "dma_length", "ack_kind", "ack_code", "msn"),
    *("swap_add", "compare", "original", "immediate", "invalidate_rkey", "extended"),
)
