"""Memory regions: entries of the card's memory protection table (MPT) and memory translation table (MTT).

To register memory, the driver writes the bus address of each page into a run of MTT entries. Then it hands
the card an MPT entry that gives the region's start, length and access rights, and points to that run. The
index of the MPT entry becomes the region's key. A DMA region has no MTT entries, since its addresses are bus
addresses already. A fast memory region (FMR) is remapped by rewriting its entries in place, without a
command.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from errno import EBUSY, ENOMEM

from softhca.adapters.bus import PAGE_SHIFT, PAGE_SIZE, BusError, BusWindow
from softhca.adapters.infinihost.formats.commands import NO_OUTPUT, HcrOpcode
from softhca.adapters.infinihost.formats.contexts import SOFTWARE_OWNS, Mpt, Mtt
from softhca.adapters.infinihost.formats.keys import KEY_MASK, KEY_ROTATION, rotate_left
from softhca.adapters.mthca.hardware import Hardware, IndexAllocator
from softhca.native import Buffer
from softhca.transport.codes import Access
from softhca.verbs.device import Device, Memory
from softhca.verbs.errors import VerbError, check_range, invalid
from softhca.verbs.numbers import power_of_two
from softhca.verbs.objects import FastMemoryRegion, MemoryRegion
from softhca.verbs.user import UserCall
from softhca.wire.layout import U64_LIMIT

LOG_LARGE_PAGES = 9  # a window is contiguous on the bus, so 2 MiB pages serve any region
LARGE_PAGE = PAGE_SIZE << LOG_LARGE_PAGES
MTT_SEGMENT = 8
WHOLE_BUS = U64_LIMIT - 1
MAX_FMR_PAGES = 512


class RegionAllocator:
    """Hands out MPT entries, and runs of MTT entries in powers of two."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.slots = IndexAllocator(
            hardware.memory, 1 << hardware.limits.log2_rsvd_mrws, hardware.tables.mpts
        )
        self.unused_mtt = 1 << hardware.limits.log2_rsvd_mtts
        self.free_runs: dict[int, list[int]] = defaultdict(list)
        self.next_tags: dict[int, int] = defaultdict(int)
        self.mrs: dict[int, MthcaMr] = {}  # by local key

    def take_mtts(self, count: int) -> tuple[int, int]:
        """Returns the address and the size of a run."""
        table, length = self.hardware.tables.mtts, max(power_of_two(count), MTT_SEGMENT)
        if not self.free_runs[length]:
            if self.unused_mtt + length > table.count:
                raise VerbError(ENOMEM, "the card's translation table is full")
            self.free_runs[length].append(table.address(self.unused_mtt))
            self.unused_mtt += length
        address = self.free_runs[length].pop()
        self.hardware.memory.acquire(address, length * Mtt.SIZE)
        return address, length * Mtt.SIZE

    def give_back_mtts(self, address: int, size: int) -> None:
        self.hardware.memory.release(address, size)
        self.free_runs[size // Mtt.SIZE].append(address)

    def new_key(self, index: int) -> int:
        """Returns a key before Arbel's rotation. Its bits above the index count the entry's uses, so that a
        stale key does not match.
        """
        self.next_tags[index] += 1
        return (index + (self.next_tags[index] - 1) * self.hardware.tables.mpts.count) & KEY_MASK

    def as_key(self, indexed: int) -> int:
        return rotate_left(indexed, KEY_ROTATION) if self.hardware.is_memfree else indexed


class MptEntry:
    """One MPT entry with room for `pages` translations. With 0 pages, its addresses are bus addresses."""

    def __init__(self, regions: RegionAllocator, pd: int, access: int, pages: int) -> None:
        self.regions, self.hardware = regions, regions.hardware
        self.index = regions.slots.take()
        try:
            self.mtts = regions.take_mtts(pages) if pages else None
        except VerbError:
            regions.slots.give_back(self.index)
            raise
        self.mpt = Mpt(
            pd=pd, is_region=1, local_read=1, is_physical=not pages, key=regions.new_key(self.index)
        )
        self.mpt.local_write = bool(access & Access.LOCAL_WRITE)
        self.mpt.atomic = bool(access & Access.REMOTE_ATOMIC)
        self.mpt.remote_read = bool(access & Access.REMOTE_READ)
        self.mpt.remote_write = bool(access & Access.REMOTE_WRITE)
        self.mpt.mtt_address = self.mtts[0] if self.mtts else 0

    @property
    def key(self) -> int:
        return self.regions.as_key(self.mpt.key)

    def write_mtts(self, pages: Sequence[int]) -> None:
        entries = (bytes(Mtt(bus_page=page >> PAGE_SHIFT, is_present=1)) for page in pages)
        self.hardware.memory.write(self.mpt.mtt_address, b"".join(entries))

    def activate(self, start: int, length: int) -> None:
        self.mpt.start, self.mpt.length = start, length
        self.hardware.commands.run(HcrOpcode.SW2HW_MPT, self.index, self.mpt)

    def rewrite(self) -> None:
        """Changes the entry in place, with no command."""
        self.hardware.memory.write(self.hardware.tables.mpts.address(self.index), bytes(self.mpt))

    def free(self) -> None:
        self.hardware.commands.run(HcrOpcode.HW2SW_MPT, self.index, op_modifier=NO_OUTPUT)
        self.regions.slots.give_back(self.index)
        if self.mtts is not None:
            self.regions.give_back_mtts(*self.mtts)


def register_window(
    regions: RegionAllocator, pd: int, access: int, window: BusWindow, start: int, length: int
) -> MptEntry:
    """`window.start` and `start` must have the same offset within a large page."""
    first = window.start - window.start % LARGE_PAGE
    pages = range(first, window.start + window.size, LARGE_PAGE)
    try:
        entry = MptEntry(regions, pd, access, len(pages))
    except VerbError:
        regions.hardware.bus.revoke(window)
        raise
    entry.mpt.log_pages = LOG_LARGE_PAGES
    entry.write_mtts(pages)
    entry.activate(start, length)
    return entry


class QueueBuffer:
    """The memory of a queue that the driver allocates itself, registered as a region that starts at 0."""

    def __init__(self, regions: RegionAllocator, pd: int, size: int) -> None:
        self.bus = regions.hardware.bus
        self.window = self.bus.allocate(max(size, 1))
        self.memory = self.bus.view(self.window.start, self.window.size)
        self.entry = register_window(regions, pd, Access.LOCAL_WRITE, self.window, 0, self.window.size)

    def free(self) -> None:
        self.entry.free()
        self.bus.revoke(self.window)


class MthcaMr(MemoryRegion):
    """Registered memory. The driver opens its pages to the card through a window on the bus."""

    def __init__(
        self,
        device: Device,
        regions: RegionAllocator,
        pd: int,
        memory: Memory,
        access: int,
        iova: int,
        user: UserCall | None,
    ) -> None:
        super().__init__(device)
        self.regions = regions
        self.bus = regions.hardware.bus
        self.memory = memory
        self.context = None if user is None else user.context
        self.shared: Buffer | None = None
        lead = memory.address % PAGE_SIZE
        size = lead + memory.length + -(lead + memory.length) % PAGE_SIZE
        try:
            self.window = self.bus.grant(
                memory.space, memory.address - lead, size, (iova - lead) % LARGE_PAGE
            )
        except BusError as error:
            raise invalid(str(error)) from None
        self.entry = register_window(regions, pd, access, self.window, iova, memory.length)
        self.lkey = self.rkey = self.entry.key
        regions.mrs[self.lkey] = self

    def share_with_card(self, user: UserCall) -> Buffer:
        """The card reads a queue in place, so the provider's pages are turned into shared memory."""
        if self.shared is None:
            self.shared = user.process.adopt(self.memory.address, self.memory.length)
            self.window.back_with(self.shared)
            self.release_pages()
        return self.shared

    def _destroy(self) -> None:
        del self.regions.mrs[self.lkey]
        self.entry.free()
        self.bus.revoke(self.window)
        if self.shared is not None:
            self.shared.discard()


class DmaMr(MemoryRegion):
    def __init__(self, device: Device, regions: RegionAllocator, pd: int, access: int) -> None:
        super().__init__(device)
        self.entry = physical_entry(regions, pd, access)
        self.lkey = self.rkey = self.entry.key

    def _destroy(self) -> None:
        self.entry.free()


def physical_entry(regions: RegionAllocator, pd: int, access: int) -> MptEntry:
    entry = MptEntry(regions, pd, access, 0)
    entry.activate(0, WHOLE_BUS)
    return entry


class Fmr(FastMemoryRegion):
    def __init__(
        self, device: Device, regions: RegionAllocator, pd: int, access: int, max_pages: int
    ) -> None:
        super().__init__(device)
        check_range("max_pages", max_pages, 1, MAX_FMR_PAGES)
        self.max_pages = max_pages
        self.entry = MptEntry(regions, pd, access, max_pages)
        self.entry.activate(0, 0)
        self.lkey = self.rkey = self.entry.key
        self.is_mapped = False

    def invalidate(self) -> None:
        """The card refuses every access through an entry that is marked as owned by software."""
        self.entry.mpt.owner = SOFTWARE_OWNS
        self.entry.rewrite()

    def map(self, pages: Sequence[int], iova: int) -> None:
        check_range("the number of pages", len(pages), 1, self.max_pages)
        if any(address % PAGE_SIZE for address in (iova, *pages)):
            raise invalid("an FMR's pages and address must be aligned to 4 KiB")
        entry = self.entry
        self.invalidate()
        entry.write_mtts(pages)
        entry.mpt.owner, entry.mpt.key = 0, entry.regions.new_key(entry.index)
        entry.mpt.start, entry.mpt.length = iova, len(pages) * PAGE_SIZE
        entry.rewrite()
        self.lkey = self.rkey = entry.key
        self.is_mapped = True

    def unmap(self) -> None:
        self.invalidate()
        self.entry.hardware.commands.run(HcrOpcode.SYNC_TPT)
        self.is_mapped = False

    def _destroy(self) -> None:
        if self.is_mapped:
            raise VerbError(EBUSY, "the FMR is still mapped")
        self.entry.free()
