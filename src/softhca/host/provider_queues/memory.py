"""Chooses how the daemon reaches a queue or a doorbell record in a program's memory.

If its pages are a block of the provider's own (host/memory/blocks.py), the shim replaces them by pages that
it shares with the daemon, until the provider frees them. Any other memory is pinned like a memory region,
and each access to it is a copy.
"""

from dataclasses import dataclass
from functools import partial

from softhca.host.device_file import Caller
from softhca.host.memlock import MemoryLocks
from softhca.host.memory.blocks import ProviderBlock
from softhca.host.memory.pins import Pin, page_span
from softhca.host.process import Process
from softhca.host.protocol import MapStep, StepKind
from softhca.host.shared_file import SharedFile
from softhca.verbs.queue_memory import CopiedQueueMemory, QueueMemory


@dataclass(eq=False)
class PinnedPages:
    """All records in one page have the same, so that they can be copied together."""

    process: Process
    start: int
    size: int
    pin: Pin
    users: int = 0

    def is_in_place(self) -> bool:
        """Whether the program still has these pages at their address."""
        return all(extent.address == extent.origin and not extent.is_lost for extent in self.pin.extents)


class QueueMemories:
    """The memory of all queues of one open device."""

    def __init__(self, file: SharedFile, locks: MemoryLocks) -> None:
        self.file = file
        self.locks = locks
        self.pinned: set[PinnedPages] = set()
        self.newest_pinned: dict[tuple[Process, int, int], PinnedPages] = {}
        self.locked: set[QueueMemory] = set()

    def queue(self, caller: Caller, address: int, length: int) -> QueueMemory:
        """Like Linux, this counts the queue's pages against the limit on locked memory."""
        _, size = page_span(address, length)
        self.locks.check(caller.process.pid, size)
        memory = self.reach(caller, address, length, holds_records=False)
        self.locks.regions[memory] = caller.process.pid, size
        self.locked.add(memory)
        memory.on_release.append(partial(self.unlock, memory))
        return memory

    def unlock(self, memory: QueueMemory) -> None:
        self.locked.discard(memory)
        self.locks.regions.pop(memory, None)

    def reach(self, caller: Caller, address: int, length: int, holds_records: bool) -> QueueMemory:
        process = caller.process
        start, size = page_span(address, length)
        process.memory.check_reachable()
        block = process.blocks.find(start, size)
        if block is None:
            process.memory.check_pinnable(address, max(length, 1), True)
        elif block.shared is None and process.blocks.may_share(block, holds_records):
            self.share(caller, block)
        elif block.shared is None:
            block.is_copied = True
        if block is not None and block.shared is not None:
            return QueueMemory(block.shared.part(address - start, length))
        pages = self.pin(caller, start, size)
        memory = CopiedQueueMemory(pages.pin, address, length)
        memory.on_release.append(partial(self.unpin, pages))
        return memory

    def share(self, caller: Caller, block: ProviderBlock) -> None:
        shared = self.file.share_copy(caller.process.memory.space, block.address, block.length)
        caller.process.blocks.mark_shared(block, shared.buffer, self)
        step = MapStep(offset=shared.offset, length=block.length)
        caller.unconditional.add(StepKind.SHARE_BLOCK, block.address, bytes(step))

    def pin(self, caller: Caller, start: int, size: int) -> PinnedPages:
        process = caller.process
        pages = self.newest_pinned.get((process, start, size))
        if pages is None or not pages.is_in_place():
            pages = PinnedPages(process, start, size, Pin(process.memory, False, caller.is_file_in_use))
            process.tracker.pin(pages.pin, start, size)
            self.pinned.add(pages)
            self.newest_pinned[process, start, size] = pages
        pages.users += 1
        return pages

    def unpin(self, pages: PinnedPages) -> None:
        pages.users -= 1
        if not pages.users:
            pages.process.tracker.unpin(pages.pin)
            self.pinned.remove(pages)
            key = pages.process, pages.start, pages.size
            if self.newest_pinned.get(key) is pages:
                del self.newest_pinned[key]

    def close(self) -> None:
        """Ends all copying at once. The queues are released later."""
        for pages in self.pinned:
            pages.pin.revoke()
        if self.locks.limit is not None:
            for memory in list(self.locked):
                self.unlock(memory)
