"""How long things take on one direction of a link."""

from __future__ import annotations

from typing import Final, final

from softhca.fabric.rates import static_data_rate
from softhca.scheduler import MILLISECOND, NEVER, SECOND
from softhca.wire.headers import LONGEST_LIFETIME, TIME_UNIT, WORD_SIZE

BITS_PER_BYTE: Final = 8
PICOSECONDS: Final = 1000  # A nanosecond has so many.
# A burst cannot be interrupted, so it is kept short: to this size, and on a slower link to this time.
MAX_BURST_SIZE: Final = 32 * 1024
MAX_BURST_TIME: Final = 10 * MILLISECOND
# These bytes of each packet take time on a link, and are in no port's counters.
INFINIBAND_OVERHEAD: Final = 4  # The variant CRC, and the symbols that start and end a packet
ETHERNET_OVERHEAD: Final = 18  # A frame's gap and its Ethernet, IP and UDP headers, less LRH and GRH
BYTE_TIME_WITHOUT_LIMIT: Final = PICOSECONDS  # This sizes the buffer of a delayed link that has no rate.
MAX_BYTES_ON_LINK: Final = 64 << 20


def byte_time(bits_per_second: float) -> int:
    """The picoseconds that one byte takes."""
    return max(round(BITS_PER_BYTE * SECOND * PICOSECONDS / bits_per_second), 1)


def burst_size_for(time_of_byte: int) -> int:
    return min(max(MAX_BURST_TIME * PICOSECONDS // max(time_of_byte, 1), 1), MAX_BURST_SIZE)


@final
class LinkTiming:
    def __init__(self, is_ethernet: bool, leads_to_switch: bool, switch_count: int) -> None:
        self.overhead: int = ETHERNET_OVERHEAD if is_ethernet else INFINIBAND_OVERHEAD
        self.leads_to_switch = leads_to_switch
        self.switch_count = switch_count  # A packet that passes more switches than there are is in a loop.
        self.slowdown: float | None = None
        self.fixed_rate: float | None = None  # It comes from a fault, and takes the place of the slowdown.
        self.time_scale: float = 1.0  # The fabric's slowest link is so many times slower than on hardware.
        self.byte_time = 0  # This and the next are in picoseconds. A link without a limit takes no time.
        self.tick = 1
        self.burst_size: int = MAX_BURST_SIZE
        self.static_byte_times: dict[int, int] = {}

    def follow(self, true_rate: float) -> float | None:
        """Takes the data rate at which the link has trained, and returns the capacity that it has here."""
        capacity = self.fixed_rate or (None if self.slowdown is None else true_rate / self.slowdown)
        self.byte_time = 0 if capacity is None else byte_time(capacity)
        self.tick = WORD_SIZE * byte_time(capacity or true_rate / self.time_scale)
        self.burst_size = burst_size_for(self.byte_time)
        return capacity

    def duration(self, size: int) -> int:
        return (size * self.byte_time + PICOSECONDS - 1) // PICOSECONDS

    def bytes_in(self, duration: int) -> int:
        return min(duration * PICOSECONDS // (self.byte_time or BYTE_TIME_WITHOUT_LIMIT), MAX_BYTES_ON_LINK)

    def ticks_until(self, time: int) -> int:
        """It multiplies in two steps, because the time in picoseconds would not fit 64 bits."""
        return time // self.tick * PICOSECONDS + time % self.tick * PICOSECONDS // self.tick

    def static_byte_time(self, code: int) -> int:
        """The least time for one byte at a path's static rate, or 0 if the link is no faster than that."""
        if code not in self.static_byte_times:
            rate = static_data_rate(code)
            self.static_byte_times[code] = 0 if rate is None else byte_time(rate / (self.slowdown or 1))
        time: int = self.static_byte_times[code]
        return time if time > self.byte_time else 0

    def end_of_life(self, since: int, code: int, is_deadlocked: bool) -> int:
        """When a lifetime runs out. In a deadlock it is not slowed down, since no packet can move anyway."""
        if code > LONGEST_LIFETIME:
            return NEVER
        lifetime: int = TIME_UNIT << code
        return since + (lifetime if is_deadlocked else int(lifetime * self.time_scale))
