"""Follows the pinned pages of one process through the changes of its address space.

The shim sees libc's memory calls before the kernel does (shim/memory.c). It asks `find` which pinned pages a
call would take away, and moves those to a place of their own, between `begin_move` and `end_move`. If they
cannot be moved, it makes the call between `begin_loss` and `end_loss`. DMA goes on all the while, which is
why each change has a beginning and an end.

Raw system calls reach the daemon through userfaultfd, and only afterwards, so the pages that they unmap are
lost.
"""

from bisect import insort
from collections.abc import Iterator
from dataclasses import replace

from softhca.host.memory.access import ProcessMemory
from softhca.host.memory.mappings import Mapping, Permission
from softhca.host.memory.pins import ArrivalMark, Extent, KeptPages, Pin
from softhca.host.memory.ranges import RangeIndex
from softhca.host.memory.table import PinTable
from softhca.host.memory.userfaults import UserfaultKind, Userfaults
from softhca.host.protocol import Change
from softhca.wire.layout import U64_LIMIT


def is_affected(mapping: Mapping, change: Change, call_address: int) -> bool:
    """Whether a call would cut the daemon off from a mapping's pages."""
    is_shared = Permission.SHARED in mapping.permissions
    match change:
        case Change.DISCARD:
            return not is_shared
        case Change.PROTECT | Change.PUNCH:
            return is_shared
        case Change.DETACH:  # The call names the segment's start, even if the program has unmapped that part.
            return is_shared and mapping.start - mapping.offset == call_address
    return True


class PinTracker:
    def __init__(self, memory: ProcessMemory, table: PinTable) -> None:
        self.memory = memory
        self.table = table
        self.userfaults: Userfaults | None = None
        self.pins: set[Pin] = set()
        self.index = RangeIndex[Extent]()
        """All extents that are not lost, by their present address. `table` lists the same ranges."""
        self.moving: list[Extent] = []
        """The extents of the move that is under way."""
        self.kept: KeptPages | None = None
        """Where those are moving to. It is None if the program itself moves them, and goes on using them."""
        self.at_risk: list[Extent] = []
        """Extents that cannot be kept. They are lost if the call that is under way succeeds."""
        self.unused: list[KeptPages] = []
        """Kept pages that no region uses any more, and that the shim has yet to unmap."""

    def pin(self, pin: Pin, start: int, size: int) -> None:
        self.pins.add(pin)
        if size:
            pin.extents.append(Extent(pin, start, start, size))
            self.add(pin.extents[0])
            self.watch(pin.extents[0])

    def unpin(self, pin: Pin) -> None:
        pin.revoke()
        self.pins.discard(pin)
        while pin.extents:
            self.lose(pin.extents.pop())

    def orphan_pins(self) -> None:
        """The process has ended. Its regions live on only if a child still has their device open.

        Asking whether a device is open takes system calls, so each device is asked once.
        """
        open_devices = {is_open: is_open() for is_open in {pin.is_device_open for pin in self.pins}}
        for pin in self.pins:
            if open_devices[pin.is_device_open]:
                pin.orphan()

    def add(self, extent: Extent) -> None:
        self.index.add(extent)
        extent.table_index = self.table.add(extent.address, extent.end)
        if extent.kept is not None:
            extent.kept.users += 1

    def remove(self, extent: Extent) -> None:
        self.index.remove(extent)
        self.table.remove(extent.table_index)
        if extent.kept is not None:
            extent.kept.users -= 1
            if not extent.kept.users:
                self.unused.append(extent.kept)

    def lose(self, extent: Extent) -> None:
        if not extent.is_lost:
            self.unwatch(extent)
            self.remove(extent)
        extent.is_lost = True
        extent.pin.divert()

    def relocate(self, extent: Extent, address: int, kept: KeptPages | None) -> None:
        self.remove(extent)
        extent.address, extent.kept = address, kept
        self.add(extent)
        extent.pin.divert()

    def watch(self, extent: Extent) -> None:
        """Has userfaultfd report on an extent. Kept pages need no watch, since only the shim knows them."""
        if self.userfaults is not None and extent.table_index is not None and extent.kept is None:
            extent.is_watched = self.userfaults.watch(extent.address, extent.length)

    def unwatch(self, extent: Extent) -> None:
        """Ends the watch on an extent's pages, except on those that another watched extent covers too."""
        was_watched, extent.is_watched = extent.is_watched, False
        if self.userfaults is None or not was_watched:
            return
        start = extent.address
        for other in self.index.overlapping(start, extent.end):
            if other.is_watched:
                if other.address > start:
                    self.userfaults.unwatch(start, other.address - start)
                start = max(start, other.end)
                if start >= extent.end:
                    return
        self.userfaults.unwatch(start, extent.end - start)

    def unwatch_together(self, extents: list[Extent]) -> None:
        """Ends the watch on all the extents of a range, with one call for each unbroken run of pages.

        A call for each extent would split the mapping, and Linux never joins System V shared memory again.
        """
        runs: list[list[int]] = []
        for extent in sorted((one for one in extents if one.is_watched), key=lambda one: one.address):
            extent.is_watched = False
            if runs and extent.address <= runs[-1][1]:
                runs[-1][1] = max(runs[-1][1], extent.end)
            else:
                runs.append([extent.address, extent.end])
        if self.userfaults is not None:
            for start, end in runs:
                self.userfaults.unwatch(start, end - start)

    def split(self, extent: Extent, address: int) -> Extent:
        """Ends an extent at an address within it, and returns a new one for the rest."""
        size = address - extent.address
        rest = replace(extent, origin=extent.origin + size, address=address, length=extent.length - size)
        insort(extent.pin.extents, rest, key=lambda one: one.origin)
        self.add(rest)
        self.index.remove(extent)
        extent.length = size
        self.index.add(extent)
        # The shim may be searching the table. So that it misses no page, we add the new entry first.
        old_index, extent.table_index = extent.table_index, self.table.add(extent.address, extent.end)
        self.table.remove(old_index)
        return rest

    def stationary_extents(self, start: int, end: int) -> Iterator[Extent]:
        return (extent for extent in self.index.overlapping(start, end) if not extent.is_moving)

    def isolate(self, start: int, end: int, only_watched: bool = False) -> list[Extent]:
        """Splits extents at both ends of a range, and returns those that then lie within it."""
        inside = []
        for extent in [
            one for one in self.stationary_extents(start, end) if one.is_watched or not only_watched
        ]:
            inside.append(extent if extent.address >= start else self.split(extent, start))
            if inside[-1].end > end:
                self.split(inside[-1], end)
        return inside

    def find(self, start: int, end: int, change: Change, call_address: int) -> tuple[int, int]:
        """The first pinned pages in a range that a call would take away, as far as one mremap can move them.

        One mremap cannot cross the end of a mapping. Returns the start and end of the pages, which are equal
        if there are none.
        """
        mappings = self.memory.mappings
        while extent := next(self.stationary_extents(start, end), None):
            start = max(start, extent.address)
            mapping = next(mappings.walk(start), None)
            if mapping is None or start >= end:
                break
            if mapping.start > start:
                start = mapping.start
            elif is_affected(mapping, change, call_address):
                return start, self.end_of_pinned(start, min(end, mapping.end))
            else:
                start = mapping.end
        return 0, 0

    def end_of_pinned(self, start: int, limit: int) -> int:
        """Where the unbroken run of pinned pages from `start` ends, but no further than `limit`."""
        end = start
        for extent in self.stationary_extents(start, limit):
            if extent.address > end or end >= limit:
                break
            end = max(end, extent.end)
        return min(end, limit)

    def mark_moving(self, start: int, end: int) -> list[Extent]:
        extents = self.isolate(start, end)
        # A watch splits the mapping at the extent's ends, and mremap could not cross those.
        self.unwatch_together(extents)
        for extent in extents:
            extent.is_moving = True
            extent.pin.divert()
        return extents

    def mark_stationary(self, extent: Extent) -> None:
        extent.is_moving, extent.destination, extent.arrival = False, None, None
        if not extent.is_lost:
            self.watch(extent)

    def begin_move(self, start: int, end: int, target: int, change: Change) -> None:
        """The shim is about to move a range of pages to `target`, for a call that makes this change."""
        self.end_move(has_happened=False)
        self.moving = self.mark_moving(start, end)
        arrival = ArrivalMark(self.memory, target) if self.moving else None
        for extent in self.moving:
            extent.destination, extent.arrival = target + extent.address - start, arrival
        if change is not Change.REMAP:
            self.kept = KeptPages(target, end - start, is_stale=change is not Change.PROTECT)

    def end_move(self, has_happened: bool) -> None:
        for extent in self.moving:
            assert extent.destination is not None
            if has_happened and not extent.is_lost:  # Another thread may have deregistered it meanwhile.
                self.relocate(extent, extent.destination, self.kept)
            self.mark_stationary(extent)
        if has_happened and self.kept is not None and not self.kept.users:
            self.unused.append(self.kept)
        self.moving, self.kept = [], None

    def begin_loss(self, start: int, end: int) -> None:
        """The shim is about to make a call that takes these pages away, and could not keep them."""
        self.at_risk += self.mark_moving(start, end)

    def end_loss(self, has_happened: bool) -> None:
        for extent in self.at_risk:
            if has_happened:
                self.lose(extent)
            self.mark_stationary(extent)
        self.at_risk = []

    def lose_unmapped(self) -> None:
        """Marks as lost every extent that lies in a gap between the process's mappings.

        The shim asks for this after a call, such as `dlclose`, that may have unmapped memory without its
        knowledge.
        """
        ends, starts = [0], []
        for mapping in self.memory.mappings.walk(0):
            starts.append(mapping.start)
            ends.append(mapping.end)
        for start, end in zip(ends, [*starts, U64_LIMIT], strict=True):
            for extent in self.isolate(start, end) if start < end else ():
                self.lose(extent)

    def on_raw_calls(self) -> None:
        """Applies what userfaultfd reports. Discarding shared pages loses nothing: their file keeps them."""
        assert self.userfaults is not None
        for event in self.userfaults.events():
            if event.kind == UserfaultKind.REMAP:
                for extent in self.isolate(event.start, event.start + event.length, only_watched=True):
                    self.relocate(extent, event.target + extent.address - event.start, None)
            elif event.kind == UserfaultKind.UNMAP or not self.is_shared(event.start):
                for extent in self.isolate(event.start, event.end, only_watched=True):
                    # Linux has stopped watching what is unmapped, and the address may have a new owner.
                    extent.is_watched = event.kind != UserfaultKind.UNMAP
                    self.lose(extent)

    def is_shared(self, address: int) -> bool:
        mapping = next(self.memory.mappings.walk(address), None)
        return mapping is not None and Permission.SHARED in mapping.permissions
