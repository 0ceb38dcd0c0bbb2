"""Translates a memory key and a virtual address to a bus address.

A key selects an entry of the memory protection table (MPT), which gives the region's start, length,
protection domain and access rights. That entry points into the memory translation table (MTT), which has the
bus address of each page of the region. The card's own queues are reached through keys too.

A driver may rewrite both tables in place, without a command. So each access to payload reads them again.
"""

from __future__ import annotations

from typing import Final, final

from softhca.adapters.bus import NOWHERE, PAGE_MASK, PAGE_SHIFT, PAGE_SIZE, Bus, BusError, PageCache
from softhca.adapters.infinihost.formats.contexts import SOFTWARE_OWNS, Mpt, Mtt
from softhca.adapters.infinihost.formats.keys import KEY_BITS, KEY_ROTATION, rotate_left
from softhca.adapters.infinihost.icm import ContextMemory
from softhca.native import U64, Buffer, Transfer
from softhca.transport.codes import Access
from softhca.transport.keys import ANY_QP, AccessError, KeyTable, Region

UNTRANSLATED: Final = -1  # in place of a key: the addresses are those of the bus
MTT_ALIGNED: Final[U64] = (1 << 64) - Mtt.SIZE


@final
class CardRegion(Region):
    def __init__(self, memory: ContextMemory) -> None:
        Region.__init__(self, 0, 0, 0, 0, 0)
        self.memory = memory
        self.is_physical = False
        self.page_shift: int = PAGE_SHIFT
        self.page_size: U64 = PAGE_SIZE
        self.mtt_address: U64 = 0

    def translate(self, offset: U64) -> U64:
        """Raises BusError if the page has no translation."""
        if self.is_physical:
            return self.start + offset
        position: U64 = (self.start & (self.page_size - 1)) + offset
        entry: U64 = (self.mtt_address + (position >> self.page_shift) * Mtt.SIZE) & MTT_ALIGNED
        page = self.memory.page(entry)
        if not page.get(entry & PAGE_MASK, Mtt.is_present):
            raise BusError(f"the MTT entry at {entry:#x} is not present")
        base: U64 = page.get64(entry & PAGE_MASK, Mtt.bus_page) << PAGE_SHIFT
        return base | position & (self.page_size - 1)

    def map(self, transfer: Transfer, offset: U64, length: int) -> None:
        """Pages that follow each other on the bus become one range, which is faster to copy."""
        left: U64 = length
        start: U64 = 0
        gathered: U64 = 0
        while left:
            part: U64 = left
            if not self.is_physical:
                part = min(left, self.page_size - ((self.start + offset) & (self.page_size - 1)))
            try:
                address: U64 = self.translate(offset)
            except BusError:
                break
            if address != start + gathered:
                self.memory.bus.map(transfer, start, gathered)
                start = address
                gathered = 0
            gathered += part
            offset += part
            left -= part
        self.memory.bus.map(transfer, start, gathered)
        transfer.add(NOWHERE, 0, left)


@final
class MptTable(KeyTable):
    """`owned` has the indexes of the entries that SW2HW_MPT has handed to the card."""

    def __init__(self, memory: ContextMemory, rotates: bool) -> None:
        KeyTable.__init__(self)
        self.memory = memory
        self.rotation: int = KEY_ROTATION if rotates else 0
        self.base: U64 = 0
        self.index_mask = 0
        self.owned: dict[int, bool] = {}
        # `recent` stays good while its entry has these bytes, and the bus has this epoch.
        self.recent_bytes: Buffer = Buffer(Mpt.SIZE)
        self.recent_entry: Buffer = self.recent_bytes
        self.recent_key = 0
        self.recent_epoch = -1

    def find(self, key: int) -> Region | None:
        if (
            self.recent is not None
            and self.recent_key == key
            and self.recent_epoch == self.memory.bus.epoch
            and self.recent_entry.count_equal(0, self.recent_bytes, 0, Mpt.SIZE) == Mpt.SIZE
        ):
            return self.recent
        self.recent_key = key
        self.recent = self.read(key)
        return self.recent

    def read(self, key: int) -> Region | None:
        index = rotate_left(key, (KEY_BITS - self.rotation) % KEY_BITS) & self.index_mask
        if index not in self.owned:
            return None
        address: U64 = self.base + index * Mpt.SIZE
        try:
            self.recent_entry = self.memory.entry(address, Mpt.SIZE)
        except BusError:
            return None
        self.recent_epoch = self.memory.bus.epoch
        entry = self.recent_bytes
        entry.copy(0, self.recent_entry, 0, Mpt.SIZE)
        if entry.get(0, Mpt.owner) == SOFTWARE_OWNS:  # an FMR that is being remapped
            return None
        region = CardRegion(self.memory)
        region.key = rotate_left(entry.get(0, Mpt.key), self.rotation)
        region.pd = entry.get(0, Mpt.pd)
        region.start = entry.get64(0, Mpt.start)
        region.length = entry.get64(0, Mpt.length)
        region.access = (
            entry.get(0, Mpt.local_write) * Access.LOCAL_WRITE
            | entry.get(0, Mpt.remote_write) * Access.REMOTE_WRITE
            | entry.get(0, Mpt.remote_read) * Access.REMOTE_READ
            | entry.get(0, Mpt.atomic) * Access.REMOTE_ATOMIC
        )
        region.is_physical = entry.get(0, Mpt.is_physical) != 0
        region.page_shift = PAGE_SHIFT + entry.get(0, Mpt.log_pages)
        region.page_size = PAGE_SIZE << entry.get(0, Mpt.log_pages)
        region.mtt_address = entry.get64(0, Mpt.mtt_address)
        return region


@final
class QueuePages:
    """The buffer of a queue, page by page. Translations are cached until a table or the bus changes."""

    def __init__(self, keys: MptTable, lkey: int, pd: int, access: int) -> None:
        self.keys = keys
        self.bus: Bus = keys.memory.bus
        self.lkey = lkey
        self.pd = pd
        self.access = access
        self.pages = PageCache()

    def page(self, address: U64, size: int) -> Buffer:
        """The page with the entry at `address`. Raises BusError if the card cannot reach it."""
        at: int = address & PAGE_MASK
        if at + size > PAGE_SIZE:
            raise BusError(f"the entry at {address:#x} crosses a page")
        page: Buffer | None = self.pages.find(address >> PAGE_SHIFT, self.bus.epoch)
        if page is None:
            page = self.bus.view(self.translate(address, size) >> PAGE_SHIFT << PAGE_SHIFT, PAGE_SIZE)
            self.pages.add(address >> PAGE_SHIFT, page)
        return page

    def translate(self, address: U64, size: int) -> U64:
        if self.lkey == UNTRANSLATED:
            return address
        try:
            region = self.keys.check(self.lkey, self.pd, ANY_QP, self.access, address, size)
        except AccessError as error:
            raise BusError(str(error)) from None
        assert isinstance(region, CardRegion)
        translated: CardRegion = region
        return translated.translate(address - region.start)
