"""Device memory (DM): a little memory inside the card, which programs map and register.

A small message that lies there is sent without the card having to fetch it over the PCI bus. All programs
share the card's 128 KiB, so the card chooses each block's address. The block's bytes lie at that address in
the pages of its owner's device file, where no other program can see them.
"""

from errno import ENOMEM
from mmap import PAGESIZE

from softhca.adapters.connectx.abi import MmapCommand, mmap_page
from softhca.verbs.device import Device, Memory
from softhca.verbs.errors import VerbError, check_range
from softhca.verbs.numbers import log2, power_of_two
from softhca.verbs.objects import DeviceMemory
from softhca.verbs.user import UserProcess

DEVICE_MEMORY_SIZE = 128 << 10
GRANULE = 64


class DeviceMemoryMap:
    """Which parts of one card's memory are allocated."""

    def __init__(self) -> None:
        self.ends: dict[int, int] = {}  # by the address of the block

    def find_room(self, length: int, alignment: int) -> int | None:
        address = 0
        for start, end in sorted(self.ends.items()):
            if address + length <= start:
                break
            address = end + -end % alignment
        return address if address + length <= DEVICE_MEMORY_SIZE else None

    def take(self, length: int, alignment: int) -> int:
        if (address := self.find_room(length, alignment)) is None:
            used = sum(end - start for start, end in self.ends.items())
            raise VerbError(
                ENOMEM, f"{length} bytes do not fit: {used} of the card's {DEVICE_MEMORY_SIZE} are in use"
            )
        self.ends[address] = address + length
        return address

    def give_back(self, address: int) -> None:
        del self.ends[address]


class ConnectXDm(DeviceMemory):
    def __init__(
        self, device: Device, blocks: DeviceMemoryMap, process: UserProcess, length: int, log_alignment: int
    ) -> None:
        super().__init__(device)
        check_range("length", length, 1, DEVICE_MEMORY_SIZE)
        check_range("log_align_req", log_alignment, 0, log2(DEVICE_MEMORY_SIZE))
        size = length + -length % GRANULE
        # The provider maps only as many pages as the length needs, so a block must not touch more than that.
        alignment = max(1 << log_alignment, min(power_of_two(size), PAGESIZE))
        if blocks.find_room(size, alignment) is None:  # Programs that have ended may still hold blocks.
            device.objects.destroy_abandoned(len(device.objects.abandoned))
        self.blocks = blocks
        self.address = blocks.take(size, alignment)
        first_page = mmap_page(MmapCommand.DEVICE_MEMORY)
        pages = process.fixed_page(first_page, -(-DEVICE_MEMORY_SIZE // PAGESIZE))
        pages.clear(self.address, size)
        self.memory = Memory.local(pages.part(self.address, length), self.address)

    def _destroy(self) -> None:
        self.blocks.give_back(self.address)
