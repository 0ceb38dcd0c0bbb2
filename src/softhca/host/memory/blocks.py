"""The blocks of whole pages that a process's provider library has allocated, as shim/blocks.c reports them.

Such a block holds nothing but the provider's own data, so it is safe to share with the daemon.
"""

from dataclasses import dataclass
from mmap import PAGESIZE

from softhca.native import Buffer

MAX_BLOCKS = 1 << 18
# Each shared block can add two mappings to the process's, of which it may have only 65,530. Pages of doorbell
# records get some more, because each serves many queues, and is looked at all the time.
MAX_SHARED_QUEUES = 8192
MAX_SHARED_BLOCKS = MAX_SHARED_QUEUES + 2048
LARGEST_BLOCK = 64 << 20  # The daemon serves nobody while it copies a block.


@dataclass
class ProviderBlock:
    address: int
    length: int
    shared: Buffer | None = None
    """The pages that have replaced the block's own."""
    owner: object = None
    """The open device that those pages belong to."""
    is_copied: bool = False
    """Whether the daemon has begun to reach the block by copying. It must then stay as it is."""


class ProviderBlocks:
    def __init__(self) -> None:
        self.by_address: dict[int, ProviderBlock] = {}
        self.shared_count = 0

    def add(self, address: int, length: int) -> None:
        self.remove(address)
        is_whole = address % PAGESIZE == length % PAGESIZE == 0
        if is_whole and length <= LARGEST_BLOCK and len(self.by_address) < MAX_BLOCKS:
            self.by_address[address] = ProviderBlock(address, length)

    def remove(self, address: int) -> None:
        block = self.by_address.pop(address, None)
        if block is not None and block.shared is not None:
            self.shared_count -= 1

    def find(self, address: int, length: int) -> ProviderBlock | None:
        """The block that is exactly these pages."""
        block = self.by_address.get(address)
        return block if block is not None and block.length == length else None

    def may_share(self, block: ProviderBlock, holds_records: bool) -> bool:
        limit = MAX_SHARED_BLOCKS if holds_records else MAX_SHARED_QUEUES
        return not block.is_copied and self.shared_count < limit

    def mark_shared(self, block: ProviderBlock, shared: Buffer, owner: object) -> None:
        block.shared, block.owner = shared, owner
        self.shared_count += 1

    def forget_shared(self, owner: object) -> None:
        """The process has closed a device, and the shim has made that one's blocks private."""
        for block in [one for one in self.by_address.values() if one.owner is owner]:
            self.remove(block.address)
