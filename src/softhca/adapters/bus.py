"""The address space that a card reaches by direct memory access (DMA).

A card does not use a program's virtual addresses. It uses bus addresses, which the operating system sets up
for it, and it can reach only what has been mapped there. Here each mapping is a window, which leads to a
program's memory, a guest's RAM or a buffer of the driver. The bus is divided into slots of 1 TiB, and no
window crosses from one slot into the next, so one dictionary look-up finds an address.
"""

from __future__ import annotations

from typing import Final, final

from softhca.native import U64, AddressSpace, Buffer, LocalSpace, Transfer

PAGE_SHIFT: Final = 12
PAGE_SIZE: Final = 1 << PAGE_SHIFT
PAGE_MASK: Final = PAGE_SIZE - 1
SLOT_SHIFT: Final = 40
SLOT_SIZE: Final = 1 << SLOT_SHIFT
SLOTS: Final = 1 << 22
NOWHERE: Final[AddressSpace] = AddressSpace()


class BusError(Exception):
    """Nothing that the card may reach is at an address."""


@final
class BusWindow:
    """`size` bytes from bus address `start` lead to `base` of an address space."""

    def __init__(self, start: U64, size: U64, space: AddressSpace, base: U64) -> None:
        self.start = start
        self.size = size
        self.space = space
        self.base = base
        self.buffer: Buffer | None = None  # set if the memory is mapped into this process

    def covers(self, address: U64) -> bool:
        return address >= self.start and address - self.start < self.size

    def back_with(self, buffer: Buffer) -> None:
        self.space = LocalSpace(buffer, 0)
        self.base = 0
        self.buffer = buffer


@final
class PageCache:
    """Views of pages by their numbers. A look-up in a dictionary would cost as much as the access itself."""

    def __init__(self) -> None:
        self.views: dict[int, Buffer] = {}
        self.epoch = -1
        self.recent_number: U64 = 0
        self.recent: Buffer | None = None

    def find(self, number: U64, epoch: int) -> Buffer | None:
        if epoch != self.epoch:
            self.views.clear()
            self.epoch = epoch
            self.recent = None
        elif self.recent is None or number != self.recent_number:
            self.recent_number = number
            self.recent = self.views.get(number)
        return self.recent

    def add(self, number: U64, view: Buffer) -> None:
        self.views[number] = view


@final
class Bus:
    def __init__(self) -> None:
        self.slots: dict[int, list[BusWindow]] = {}
        self.next_slot = 1
        self.recent: BusWindow | None = None  # The next address is most often in the same window as the last.
        self.epoch = 0  # Whoever caches a view or a translation must drop it when this changes.

    def attach(self, start: U64, buffer: Buffer) -> BusWindow:
        """Maps a buffer at a fixed bus address."""
        window = BusWindow(start, buffer.size, NOWHERE, 0)
        window.back_with(buffer)
        self.slots.setdefault(start >> SLOT_SHIFT, []).append(window)
        return window

    def grant(self, space: AddressSpace, address: U64, size: U64, offset: U64 = 0) -> BusWindow:
        """Maps a range of an address space into a free slot, `offset` bytes from the slot's start."""
        if size > SLOT_SIZE - offset:
            raise BusError("a region may have at most 1 TiB")
        while self.next_slot in self.slots:
            self.next_slot = self.next_slot % SLOTS + 1
        window = BusWindow((self.next_slot << SLOT_SHIFT) + offset, size, space, address)
        self.slots[self.next_slot] = [window]
        return window

    def allocate(self, size: int) -> BusWindow:
        """Zeroed memory for a driver and its card to share, in whole pages."""
        return self.grant_buffer(Buffer(size + -size % PAGE_SIZE))

    def grant_buffer(self, buffer: Buffer) -> BusWindow:
        window = self.grant(NOWHERE, 0, buffer.size)
        window.back_with(buffer)
        return window

    def revoke(self, window: BusWindow) -> None:
        slot = window.start >> SLOT_SHIFT
        self.slots[slot].remove(window)
        if not self.slots[slot]:
            del self.slots[slot]
        self.recent = None
        self.epoch += 1

    def revoke_all(self) -> None:
        self.slots.clear()
        self.recent = None
        self.epoch += 1

    def find(self, address: U64) -> BusWindow | None:
        window: BusWindow
        if self.recent is not None and self.recent.covers(address):
            return self.recent
        windows: list[BusWindow] | None = self.slots.get(address >> SLOT_SHIFT)
        if windows is not None:
            for window in windows:
                if window.covers(address):
                    self.recent = window
                    return window
        return None

    def view(self, address: U64, size: U64) -> Buffer:
        """The memory itself, for mailboxes, contexts and queues, which the card reads and writes in place."""
        window = self.find(address)
        if window is None or window.buffer is None or size > window.size - (address - window.start):
            raise BusError(f"{size} bytes at bus address {address:#x} are out of the card's reach")
        return window.buffer.part(address - window.start, size)

    def map(self, transfer: Transfer, address: U64, length: U64) -> None:
        """Adds a range of payload to a transfer. A part that no window covers faults when it is copied."""
        while length:
            window = self.find(address)
            if window is None:
                transfer.add(NOWHERE, 0, length)
                return
            offset: U64 = address - window.start
            part: U64 = min(length, window.size - offset)
            transfer.add(window.space, window.base + offset, part)
            address += part
            length -= part
