"""Context memory, where the card keeps its tables.

A Tavor has memory of its own on the card (DDR). A mem-free Arbel has none. It has a virtual address space
instead, the InfiniHost context memory (ICM), and the driver maps host pages into it with MAP_ICM as the
tables fill. This module translates a context address of either kind to the memory behind it.
"""

from __future__ import annotations

from typing import final

from softhca.adapters.bus import PAGE_MASK, PAGE_SHIFT, PAGE_SIZE, Bus, BusError, PageCache
from softhca.adapters.infinihost.formats.registers import DoorbellRecord
from softhca.native import U64, Buffer


@final
class ContextMemory:
    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.ddr_start: U64 = 0
        self.ddr_size: U64 = 0
        self.mapped: dict[int, int] = {}  # bus page by ICM page
        self.views = PageCache()

    def map(self, icm_page: int, bus_page: int, count: int) -> None:
        self.mapped.update(
            zip(range(icm_page, icm_page + count), range(bus_page, bus_page + count), strict=True)
        )
        self.bus.epoch += 1

    def unmap(self, icm_page: int, count: int) -> None:
        candidates = range(icm_page, icm_page + count) if count < len(self.mapped) else list(self.mapped)
        for page in candidates:
            if icm_page <= page < icm_page + count:
                self.mapped.pop(page, None)
        self.bus.epoch += 1

    def page(self, address: U64) -> Buffer:
        """The page that holds an address. Raises BusError if there is none."""
        view: Buffer | None = self.views.find(address >> PAGE_SHIFT, self.bus.epoch)
        if view is None:
            view = self.bus.view(self.bus_page(address) << PAGE_SHIFT, PAGE_SIZE)
            self.views.add(address >> PAGE_SHIFT, view)
        return view

    def bus_page(self, address: U64) -> U64:
        if address >= self.ddr_start and address - self.ddr_start < self.ddr_size:
            return address >> PAGE_SHIFT
        if address >> PAGE_SHIFT not in self.mapped:
            raise BusError(f"no context memory is mapped at {address:#x}")
        page: U64 = self.mapped[address >> PAGE_SHIFT]
        return page

    def entry(self, address: U64, size: int) -> Buffer:
        at: int = address & PAGE_MASK
        if at + size > PAGE_SIZE:
            raise BusError(f"the context at {address:#x} crosses a page")
        return self.page(address).part(at, size)


@final
class RecordReader:
    """Reads a doorbell record: a counter in host memory that a user writes in place of ringing a doorbell.
    While the record's page is not mapped, the last value that was read is returned.
    """

    def __init__(self, memory: ContextMemory, address: U64) -> None:
        self.memory = memory
        self.address = address
        self.counter = 0

    def read(self) -> int:
        try:
            self.counter = self.memory.page(self.address).get(
                self.address & PAGE_MASK, DoorbellRecord.counter
            )
        except BusError:
            return self.counter
        return self.counter
