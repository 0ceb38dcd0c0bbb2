"""Protection domains, and the objects that belong to one.

A protection domain (PD) groups the objects that may be used together. A memory region (MR) is memory that the
adapter may access, under a key. A memory window (MW) gives a peer access to a part of a region, under another
key.
"""

from collections.abc import Callable
from errno import EBUSY

from softhca.transport.keys import KEY_TAG_BITS, KeyTable, LinearRegion, Region
from softhca.transport.windows import TAG_MASK, Window, WindowType
from softhca.verbs.device import Device, Memory
from softhca.verbs.errors import VerbError
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import MemoryRegion, MemoryWindow, ProtectionDomain, Registration

NUMBER_LIMIT = 1 << 24  # of the numbers of PDs and other objects, and of the index in a key
FIRST_KEY_INDEX = 2  # On a ConnectX, the key 0x100 ends a scatter list.


class KeyAllocator:
    """A key is an index and a tag. The tag changes each time that the indexes wrap around."""

    def __init__(self, skip: int) -> None:
        self.table = KeyTable()
        self.indexes = NumberPool(FIRST_KEY_INDEX, NUMBER_LIMIT, skip)
        self.before_change: Callable[[], None] = lambda: None
        """Is called while a region that is to be changed or destroyed is still valid."""

    def new_key(self) -> int:
        return self.indexes.take() << KEY_TAG_BITS | self.indexes.turns // NUMBER_LIMIT & TAG_MASK

    def revoke(self, region: Region) -> None:
        self.table.remove(region)
        self.indexes.give_back(region.key >> KEY_TAG_BITS)


class DirectPd(ProtectionDomain):
    def __init__(self, device: Device, numbers: NumberPool) -> None:
        super().__init__(device)
        self.numbers = numbers
        self.number = numbers.take()

    def _destroy(self) -> None:
        self.numbers.give_back(self.number)


class DirectMr(MemoryRegion):
    def __init__(
        self, device: Device, keys: KeyAllocator, pd: int, memory: Memory, access: int, iova: int
    ) -> None:
        super().__init__(device)
        self.keys = keys
        self.lkey = self.rkey = keys.new_key()
        self.add_to_table(pd, memory, access, iova)

    def add_to_table(self, pd: int, memory: Memory, access: int, iova: int) -> None:
        self.region = LinearRegion(self.lkey, pd, access, iova, memory.length, memory.space, memory.address)
        self.keys.table.add(self.region)

    def check_unused(self) -> None:
        if self.region.windows:
            raise VerbError(EBUSY, f"{self} still has a memory window bound to it")

    def change(self, wanted: Registration) -> None:
        """The region keeps its keys."""
        self.check_unused()
        self.keys.before_change()
        self.keys.table.remove(self.region)
        self.add_to_table(wanted.pd.number, wanted.memory, wanted.access, wanted.iova)

    def _destroy(self) -> None:
        self.check_unused()
        self.keys.before_change()
        self.keys.revoke(self.region)


class DirectMw(MemoryWindow):
    def __init__(self, device: Device, keys: KeyAllocator, pd: int, kind: WindowType) -> None:
        super().__init__(device)
        self.keys = keys
        self.window = Window(keys.new_key(), pd, kind)
        keys.table.add(self.window)

    @property
    def rkey(self) -> int:
        return self.window.key

    def _destroy(self) -> None:
        self.window.unbind()
        self.keys.revoke(self.window)
