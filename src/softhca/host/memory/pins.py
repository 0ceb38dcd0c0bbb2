"""Where the pages of a memory region are.

Linux pins a region's pages, and gives the adapter their physical addresses. Whatever the program then does
with its address space, direct memory access (DMA) goes to those same pages. The daemon can reach a program's
memory only by virtual address, so each region has to know where its pages are at present. tracker.py keeps
that up to date.
"""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from errno import ESRCH, ESTALE
from mmap import PAGESIZE

from softhca.host.memory.access import ProcessMemory
from softhca.native import Buffer, PinnedSpace

ADVICE = "deregister memory before you free it"
MARK_SIZE = 8


def page_span(address: int, length: int) -> tuple[int, int]:
    """The start and the length of the whole pages that hold some bytes."""
    size = address % PAGESIZE + length
    return address - address % PAGESIZE, size + -size % PAGESIZE


@dataclass(eq=False)
class KeptPages:
    """Pages that the shim has moved out of the program's way. It unmaps them once no region uses them."""

    address: int
    length: int
    is_stale: bool
    """Whether the program has given them up. If not, this is a second mapping of memory that it has."""
    users: int = 0
    """How many extents lie in them."""


class ArrivalMark:
    """Random bytes in the inaccessible pages that a move will replace. Once they are gone, it has been made.

    Nothing else tells those pages from ones that the program itself has made inaccessible.
    """

    def __init__(self, memory: ProcessMemory, address: int) -> None:
        self.memory = memory
        self.address = address
        self.mark = Buffer(MARK_SIZE)
        self.mark.write(0, os.urandom(MARK_SIZE))
        is_inaccessible = not memory.space.copy(Buffer(1), address, False)
        self.is_set = is_inaccessible and memory.physical_space.copy(self.mark, address, True) == MARK_SIZE

    def is_gone(self) -> bool:
        found = Buffer(MARK_SIZE)
        self.memory.physical_space.copy(found, self.address, False)
        return self.is_set and bytes(found) != bytes(self.mark)


@dataclass(eq=False)
class Extent:
    """Consecutive pages of one region. They were at `origin` when it was registered, and are at `address`."""

    pin: Pin
    origin: int
    address: int
    length: int
    is_lost: bool = False
    """Whether the pages were unmapped without being kept."""
    kept: KeptPages | None = None
    """Where they lie, if the shim has moved them out of the program's way."""
    is_moving: bool = False
    """Whether the shim has announced a call that moves or unmaps them, and has not reported its outcome."""
    destination: int | None = None
    """Where they are moving to. With None, they are about to be lost."""
    arrival: ArrivalMark | None = None
    table_index: int | None = None
    """Their entry in the table that the shim reads, or None if that was full."""
    is_watched: bool = False
    """Whether userfaultfd reports on them."""

    @property
    def end(self) -> int:
        return self.address + self.length


class Pin(PinnedSpace):
    """The address space of one region, which translates its registered addresses to the present ones.

    As long as no page has moved, there is nothing to translate, and copies take the fast path of the base
    class. After the first change, `divert` sends every copy to `copy_diverted`. An on-demand region pins
    nothing, and so has no extents.
    """

    def __init__(self, memory: ProcessMemory, is_on_demand: bool, is_device_open: Callable[[], bool]) -> None:
        super().__init__(memory.space if is_on_demand else memory.physical_space)
        self.memory = memory
        self.is_device_open = is_device_open
        self.extents: list[Extent] = []  # They are sorted by origin.
        self.explain: Callable[[str], None] | None = None
        self.is_revoked = False
        self.is_orphan = False

    def revoke(self) -> None:
        """Ends all DMA at once, as if the process were gone."""
        self.is_revoked = True
        self.divert()

    def orphan(self) -> None:
        """The process has ended, and its pages with it, but a child goes on with the device."""
        self.is_orphan = True
        self.divert()

    def explain_once(self, text: str) -> None:
        if self.explain is not None:
            self.explain(text)
        self.explain = None

    def copy_diverted(self, buffer: Buffer, address: int, write: bool) -> int:
        """Copies extent by extent, and stops at the first that fails. Returns how many bytes it moved."""
        if self.is_revoked:
            self.error = ESRCH
            return 0
        if self.is_orphan:
            reason = (
                f"process {self.memory.pid}, which registered it, has ended; a child needs its own region"
            )
            return self.copy_nowhere(buffer, write, reason)
        done = 0
        first = bisect_right(self.extents, address, key=lambda extent: extent.origin) - 1
        for index in range(first, len(self.extents)):
            extent = self.extents[index]
            offset = address + done - extent.origin
            part = buffer.part(done, min(buffer.size - done, extent.length - offset))
            moved = self.copy_extent(extent, offset, part, write)
            done += moved
            if moved < part.size or done == buffer.size:
                break
        return done

    def copy_extent(self, extent: Extent, offset: int, buffer: Buffer, write: bool) -> int:
        if extent.is_lost or (extent.is_moving and extent.destination is None):
            return self.copy_nowhere(buffer, write, f"{self.describe_loss(extent, offset)}; {ADVICE}")
        if self.explain is not None and extent.kept is not None and extent.kept.is_stale:
            effect = "as on hardware, DMA went to the old pages and not to what is there now"
            self.explain_once(f"{self.describe_loss(extent, offset)}: {effect}; {ADVICE}")
        space = self.memory.physical_space
        moved = space.copy(buffer, extent.address + offset, write)
        self.error = space.error
        if extent.destination is not None:
            # The shim may move the pages at any moment, and the daemon never waits for it. So we copy at the
            # old address first, and then at the new one. The new one is PROT_NONE until the pages arrive, so
            # if a copy that obeys protection works there, they have arrived, and that copy is the valid one.
            # If the first copy has failed or the mark is gone, they have arrived, whatever their protection.
            has_arrived = moved < buffer.size or (extent.arrival is not None and extent.arrival.is_gone())
            space = space if has_arrived else self.memory.space
            moved = max(moved, space.copy(buffer, extent.destination + offset, write))
        return moved

    def describe_loss(self, extent: Extent, offset: int) -> str:
        address = extent.origin + offset
        return f"process {self.memory.pid} has freed or unmapped its registered memory at {address:#x}"

    def copy_nowhere(self, buffer: Buffer, write: bool, reason: str) -> int:
        """Copies to or from pages that are gone.

        On hardware a write would go to pages that the program cannot see, so discarding it has the same
        effect. A read cannot give the right data. It fails, and the explanation of that failure says why.
        """
        if not write:
            self.error = ESTALE
            return 0
        self.explain_once(f"a write went nowhere: {reason}")
        return buffer.size
