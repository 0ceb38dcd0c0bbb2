"""VL arbitration: which virtual lane (VL) of a port sends next (IBA 7.6.9).

The subnet manager writes two tables into each port, one of high and one of low priority. Each entry names a
lane and a weight. The port goes round a table, and lets each lane send for as long as some of its weight is
left. A packet is never cut, so even the least weight is good for a whole packet.

The table of high priority goes first. Once it has sent the port's VLHighLimit, one packet of low priority may
pass. VL15, which carries subnet management, is in neither table, because it always goes before both.
"""

from __future__ import annotations

from typing import Final, final

from softhca.scheduler import NEVER

ARBITRATION_ENTRIES: Final = 8
ENTRY_SIZE: Final = 2  # An entry has one byte for its lane, and one for its weight.
LANE_MASK: Final = 0x0F
WEIGHT_UNIT: Final = 64
MAX_WEIGHT: Final = 255
HIGH_LIMIT_UNIT: Final = 4096
NO_HIGH_LIMIT: Final = 255
EMPTY_TABLE: Final[bytes] = bytes(ARBITRATION_ENTRIES * ENTRY_SIZE)
EQUAL_WEIGHTS: Final[bytes] = bytes([byte for vl in range(ARBITRATION_ENTRIES) for byte in (vl, MAX_WEIGHT)])


@final
class ArbitrationTable:
    def __init__(self, entries: bytes) -> None:
        self.entries = entries[: ARBITRATION_ENTRIES * ENTRY_SIZE]
        self.index: int = ARBITRATION_ENTRIES - 1
        self.bytes_left = 0
        self.lanes = 0  # This has a bit for each lane that has any weight.
        for index in range(ARBITRATION_ENTRIES):
            if self.weight_at(index):
                self.lanes |= 1 << self.lane_at(index)

    def lane_at(self, index: int) -> int:
        return self.entries[index * ENTRY_SIZE] & LANE_MASK

    def weight_at(self, index: int) -> int:
        return self.entries[index * ENTRY_SIZE + 1]

    def choose(self, ready: int) -> int:
        """One of the ready lanes must be in this table."""
        while self.bytes_left <= 0 or not ready >> self.lane_at(self.index) & 1:
            self.index = (self.index + 1) % ARBITRATION_ENTRIES
            self.bytes_left = self.weight_at(self.index) * WEIGHT_UNIT
        return self.lane_at(self.index)


@final
class Arbiter:
    def __init__(self, low: bytes, high: bytes, high_limit: int) -> None:
        self.low = ArbitrationTable(low)
        self.high = ArbitrationTable(high)
        self.high_limit: int = NEVER if high_limit == NO_HIGH_LIMIT else high_limit * HIGH_LIMIT_UNIT
        self.high_bytes = 0  # So much of high priority has gone first since the last packet of low priority.
        self.table: ArbitrationTable | None = None  # The latest choice came from it.
        self.allowance = 0  # The chosen lane may begin packets until it has sent so many bytes.

    def choose(self, ready: int) -> int:
        """`ready` has a bit for each lane that has a packet and the credits for it. There must be one."""
        has_high: bool = ready & self.high.lanes != 0
        has_low: bool = ready & self.low.lanes != 0
        if ready & (ready - 1) == 0 or not (has_high or has_low):
            # The specification leaves open what becomes of a lane in neither table. Here it goes last.
            self.table, self.allowance = None, NEVER
            return lowest_bit(ready)
        is_high: bool = has_high and (not has_low or self.high_bytes <= self.high_limit)
        table: ArbitrationTable = self.high if is_high else self.low
        lane = table.choose(ready)
        self.table, self.allowance = table, table.bytes_left
        if not is_high:
            self.allowance = 1 if has_high else self.allowance
        elif has_low:
            self.allowance = min(self.allowance, max(self.high_limit - self.high_bytes, 1))
        return lane

    def charge(self, size: int) -> None:
        """The chosen lane has sent so many bytes."""
        if self.table is not None:
            self.table.bytes_left -= size
            self.high_bytes = self.high_bytes + size if self.table is self.high else 0


def lowest_bit(mask: int) -> int:
    number = 0
    while not mask >> number & 1:
        number += 1
    return number
