"""What an open device keeps if its provider allocates the queues."""

from mmap import PAGESIZE

from softhca.host.device_file import Caller
from softhca.host.doorbells import DoorbellRing
from softhca.host.memlock import MemoryLocks
from softhca.host.process import USERFAULTFD, take_descriptor
from softhca.host.provider_queues.memory import QueueMemories
from softhca.host.provider_queues.source import RecordSource
from softhca.host.provider_queues.traps import UarPages, UarTraps
from softhca.host.shared_file import SharedFile
from softhca.native import Buffer
from softhca.verbs.doorbell import Doorbell, RecordWatch, RecordWatcher
from softhca.verbs.queue_memory import QueueMemory


class ProviderQueues(RecordWatcher):
    def __init__(self, file: SharedFile, fixed_pages: Buffer, ring: DoorbellRing, locks: MemoryLocks) -> None:
        self.memories = QueueMemories(file, locks)
        self.source = RecordSource(ring)
        self.uars = UarPages(file.memfd, fixed_pages)
        self.traps: dict[Caller, UarTraps] = {}

    def admit(self, caller: Caller, descriptors: list[int]) -> None:
        source, userfaultfd = self.source, take_descriptor(descriptors, USERFAULTFD)
        mappings = caller.process.memory.mappings
        traps = UarTraps(source.loop, source.task_queue, self.uars, mappings, userfaultfd, source.on_fault)
        self.traps[caller] = traps
        source.traps.append(traps)
        source.reconsider()

    def dismiss(self, caller: Caller) -> None:
        traps = self.traps.pop(caller)
        self.source.traps.remove(traps)
        traps.close()
        caller.process.blocks.forget_shared(self.memories)

    def watch(
        self, memory: QueueMemory, offset: int, doorbell: Doorbell, is_announced: bool = True
    ) -> RecordWatch:
        for traps in self.source.traps:
            traps.expect_queue()
        self.source.reconsider()
        return self.source.words.add(memory, offset, doorbell, is_announced)

    def add_uar(self, page_index: int, doorbells: list[int], is_initial: bool = False) -> None:
        offset = page_index * PAGESIZE
        if offset not in self.uars.offsets:
            self.source.registers.add(self.uars.view(offset), doorbells)
        self.uars.offsets.add(offset)
        if not is_initial:
            self.uars.later_offsets.add(offset)

    def close(self) -> None:
        self.source.close()
        self.memories.close()
