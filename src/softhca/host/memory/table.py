"""The table of pinned ranges that the shim reads, so that other memory is freed without asking the daemon.

The daemon writes it while the shim may be searching it, and there is no lock. shim/protocol.h has the other
half.
"""

import os
from heapq import heappop, heappush

from softhca.host.protocol import PageRange
from softhca.native import create_memfd, forbid_shrinking, map_file, order
from softhca.wire.layout import Layout, u32

# Two things limit the table. Searching this many entries takes a tenth of the time that asking the daemon
# takes. And only listed ranges are watched with userfaultfd, which can add two mappings for each to the
# program's, of which it may have only 65,530.
TABLE_ENTRIES = 8192


class TableHeader(Layout, size=16):
    generation = u32(0)
    """It changes before an entry is withdrawn, so that the shim can tell whether its search was disturbed."""
    used = u32(4)
    """How many entries the shim must search."""
    unlisted = u32(8)
    """How many ranges have found no room. While there are any, the shim asks about all memory."""


TABLE_SIZE = TableHeader.SIZE + TABLE_ENTRIES * PageRange.SIZE


class PinTable:
    """The program can write to the shared table, so the daemon keeps its own state and never reads it."""

    def __init__(self) -> None:
        self.memfd = create_memfd("softhca-pins")
        try:
            forbid_shrinking(self.memfd)
            os.ftruncate(self.memfd, TABLE_SIZE)
            self.memory = map_file(self.memfd, 0, TABLE_SIZE)
        except OSError:
            os.close(self.memfd)
            raise
        self.generation = self.unlisted = 0
        self.taken: set[int] = set()
        self.vacant: list[int] = []  # A heap: using the lowest free index first keeps the search short.
        self.used = 0

    def add(self, start: int, end: int) -> int | None:
        """Returns the entry's index, or None if the table is full."""
        index = None
        if len(self.taken) == TABLE_ENTRIES:
            self.unlisted += 1
        else:
            index = heappop(self.vacant) if self.vacant else len(self.taken)
            self.taken.add(index)
            self.used = max(self.used, index + 1)
            self.write_entry(index, start, end)
        self.write_header()
        return index

    def remove(self, index: int | None) -> None:
        """`index` is what `add` has returned."""
        self.generation += 1
        self.write_header()
        if index is None:
            self.unlisted -= 1
        else:
            self.write_entry(index, 0, 0)
            self.taken.remove(index)
            heappush(self.vacant, index)
            while self.used and self.used - 1 not in self.taken:
                self.used -= 1
        self.write_header()

    def write_entry(self, index: int, start: int, end: int) -> None:
        at = TableHeader.SIZE + index * PageRange.SIZE
        self.memory.put(at, PageRange.start, start)
        self.memory.put(at, PageRange.end, end)
        order()

    def write_header(self) -> None:
        self.memory.put(0, TableHeader.generation, self.generation)
        self.memory.put(0, TableHeader.used, self.used)
        self.memory.put(0, TableHeader.unlisted, self.unlisted)
        order()
