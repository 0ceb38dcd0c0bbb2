"""What the soft adapter keeps for each of its users: the memory of their rings, and the counts of slots."""

from abc import ABC, abstractmethod
from collections import defaultdict

from softhca.adapters.soft.abi import MapInfo, ReceiveEntry, SgeEntry
from softhca.adapters.soft.rings import Ring, ring_size
from softhca.adapters.soft.slots import CountedQueues, SlotTable, table_size
from softhca.native import Buffer
from softhca.verbs.device import Device
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import UserContext
from softhca.verbs.user import QUEUE_HANDLES, SharedMemory, UserCall


class QueueOwner(ABC):
    slots: SlotTable

    @abstractmethod
    def new_ring(self, entries: int, entry_size: int) -> Ring: ...

    @abstractmethod
    def free_ring(self, ring: Ring) -> None: ...

    def new_receive_ring(self, entries: int, max_sge: int) -> Ring:
        return self.new_ring(entries, ReceiveEntry.SIZE + max_sge * SgeEntry.SIZE)


class SoftContext(UserContext, QueueOwner):
    """A program that has the device open. Its rings lie in the device file, which it maps.

    The shim maps that file up to the end of the last ring. So new rings reuse the memory of freed ones,
    which keeps the file from growing without end.
    """

    def __init__(self, device: Device, user: UserCall) -> None:
        super().__init__(device)
        self.process = user.process
        self.spare: defaultdict[int, list[SharedMemory]] = defaultdict(list)  # by the size of the ring
        self.slots = SlotTable(self.process.share_slot_table(table_size()))

    def new_ring(self, entries: int, entry_size: int) -> Ring:
        size = ring_size(entries, entry_size)
        shared = self.spare[size].pop() if self.spare[size] else self.process.share(size)
        return Ring(shared.buffer, shared.offset, entries, entry_size)

    def free_ring(self, ring: Ring) -> None:
        ring.memory.discard()
        self.spare[ring_size(ring.mask, 1 << ring.shift)].append(SharedMemory(ring.memory, ring.offset))


class KernelOwner(QueueOwner):
    """Stands for all kernel users. Their rings are ordinary memory."""

    def __init__(self) -> None:
        self.slots = SlotTable(None)
        self.handles = NumberPool(0, QUEUE_HANDLES)
        self.qps: dict[int, CountedQueues] = {}  # by the handle that their completions carry

    def new_ring(self, entries: int, entry_size: int) -> Ring:
        return Ring(Buffer(ring_size(entries, entry_size)), 0, entries, entry_size)

    def free_ring(self, ring: Ring) -> None:
        """The memory is freed together with the ring object."""

    def add_qp(self, queues: CountedQueues) -> int:
        handle = self.handles.take()
        self.qps[handle] = queues
        return handle

    def remove_qp(self, handle: int) -> None:
        del self.qps[handle]
        self.handles.give_back(handle)


def map_info(ring: Ring) -> MapInfo:
    return MapInfo(offset=ring.offset, length=ring.memory.size)
