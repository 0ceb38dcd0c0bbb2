"""Translates a memory key and a virtual address to a bus address.

A key selects an entry of the memory protection table (MPT), which gives the region's start, length,
protection domain and access rights. That entry points into the memory translation table (MTT), which has the
bus address of each page of the region. The card's own queues are reached through keys too.

A driver may rewrite both tables in place, without a command. So each access to payload reads them again.
"""

from __future__ import annotations

from typing import Final, final

from softhca.adapters.bus import NOWHERE, PAGE_MASK, PAGE_SHIFT, PAGE_SIZE, Bus, BusError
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
        self.page_size: U64 = PAGE_SIZE
        self.mtt_address: U64 = 0

    def translate(self, offset: U64) -> U64:
        """Raises BusError if the page has no translation."""
        if self.is_physical:
            return self.start + offset
        position: U64 = self.start % self.page_size + offset
        entry: U64 = (self.mtt_address + position // self.page_size * Mtt.SIZE) & MTT_ALIGNED
        page = self.memory.page(entry)
        if not page.get(entry & PAGE_MASK, Mtt.is_present):
            raise BusError(f"the MTT entry at {entry:#x} is not present")
        base: U64 = page.get64(entry & PAGE_MASK, Mtt.bus_page) << PAGE_SHIFT
        return base | position % self.page_size

    def map(self, transfer: Transfer, offset: U64, length: int) -> None:
        left: U64 = length
        while left:
            part: U64 = left
            if not self.is_physical:
                part = min(left, self.page_size - (self.start + offset) % self.page_size)
            try:
                self.memory.bus.map(transfer, self.translate(offset), part)
            except BusError:
                transfer.add(NOWHERE, 0, left)
                return
            offset += part
            left -= part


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

    def find(self, key: int) -> Region | None:
        index = rotate_left(key, (KEY_BITS - self.rotation) % KEY_BITS) & self.index_mask
        if index not in self.owned:
            return None
        address: U64 = self.base + index * Mpt.SIZE
        at: int = address & PAGE_MASK
        try:
            page = self.memory.page(address)
        except BusError:
            return None
        if page.get(at, Mpt.owner) == SOFTWARE_OWNS:  # an FMR that is being remapped
            return None
        region = CardRegion(self.memory)
        region.key = rotate_left(page.get(at, Mpt.key), self.rotation)
        region.pd = page.get(at, Mpt.pd)
        region.start = page.get64(at, Mpt.start)
        region.length = page.get64(at, Mpt.length)
        region.access = (
            page.get(at, Mpt.local_write) * Access.LOCAL_WRITE
            | page.get(at, Mpt.remote_write) * Access.REMOTE_WRITE
            | page.get(at, Mpt.remote_read) * Access.REMOTE_READ
            | page.get(at, Mpt.atomic) * Access.REMOTE_ATOMIC
        )
        region.is_physical = page.get(at, Mpt.is_physical) != 0
        region.page_size = PAGE_SIZE << page.get(at, Mpt.log_pages)
        region.mtt_address = page.get64(at, Mpt.mtt_address)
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
        self.pages: dict[int, Buffer] = {}
        self.epoch = -1

    def page(self, address: U64, size: int) -> Buffer:
        """The page with the entry at `address`. Raises BusError if the card cannot reach it."""
        at: int = address & PAGE_MASK
        if at + size > PAGE_SIZE:
            raise BusError(f"the entry at {address:#x} crosses a page")
        if self.epoch != self.bus.epoch:
            self.pages.clear()
            self.epoch = self.bus.epoch
        page: Buffer | None = self.pages.get(address >> PAGE_SHIFT)
        if page is None:
            page = self.bus.view(self.translate(address, size) >> PAGE_SHIFT << PAGE_SHIFT, PAGE_SIZE)
            self.pages[address >> PAGE_SHIFT] = page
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
