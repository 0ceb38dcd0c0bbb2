"""Maps a guest's RAM onto the card's bus, so that the guest's physical addresses are bus addresses."""

import os
from errno import EEXIST, EINVAL, ENOSPC

from softhca.adapters.bus import PAGE_SIZE, SLOT_SIZE, Bus, BusWindow
from softhca.native import can_shrink, map_file
from softhca.vm.protocol import UNMAP_ALL, DmaMap, DmaUnmap, VfioAccess, VfioError

MAX_MAPPINGS = 256


class GuestMemory:
    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.windows: list[BusWindow] = []

    def overlapping(self, address: int, length: int) -> list[BusWindow]:
        return [
            one for one in self.windows if one.start < address + length and address < one.start + one.size
        ]

    def map(self, request: DmaMap, descriptors: list[int]) -> None:
        """QEMU announces ROM too, read-only or with no descriptor. The card gets no access to that."""
        address, length, offset = request.address, request.length, request.offset
        if not descriptors or not request.flags & VfioAccess.WRITE:
            return
        if not 0 < length <= SLOT_SIZE - address % SLOT_SIZE or (address | length | offset) % PAGE_SIZE:
            raise VfioError(EINVAL, f"{length} bytes at {address:#x} are not whole pages within one TiB")
        if self.overlapping(address, length):
            raise VfioError(EEXIST, f"{address:#x} is mapped already")
        if len(self.windows) == MAX_MAPPINGS:
            raise VfioError(ENOSPC, f"a guest may have {MAX_MAPPINGS} mappings")
        # A file that shrank under our mapping would end the whole fabric with SIGBUS.
        if can_shrink(descriptors[0]):
            raise VfioError(
                EINVAL, "guest RAM must be a sealed memfd: use -object memory-backend-memfd,share=on"
            )
        if offset + length > os.fstat(descriptors[0]).st_size:
            raise VfioError(EINVAL, f"{length} bytes at offset {offset:#x} lie beyond their file")
        self.windows.append(self.bus.attach(address, map_file(descriptors[0], offset, length)))

    def unmap(self, request: DmaUnmap) -> None:
        is_all = request.flags & UNMAP_ALL
        self.revoke(self.windows[:] if is_all else self.overlapping(request.address, request.length))

    def revoke(self, windows: list[BusWindow]) -> None:
        for window in windows:
            self.windows.remove(window)
            self.bus.revoke(window)

    def close(self) -> None:
        self.revoke(self.windows[:])
