"""What the soft adapter keeps for a program that has it open."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from softhca.adapters.soft.abi import MapInfo, ReceiveEntry, SgeEntry
from softhca.adapters.soft.rings import Ring, ring_size
from softhca.adapters.soft.slots import SlotTable, table_size
from softhca.verbs.objects import UserContext
from softhca.verbs.user import SharedMemory, UserCall

if TYPE_CHECKING:
    from softhca.adapters.soft.device import SoftDevice


class SoftContext(UserContext):
    """The shim maps the device as far as its rings reach, so the memory of old rings is used again."""

    def __init__(self, device: SoftDevice, user: UserCall) -> None:
        super().__init__(device)
        self.process = user.process
        self.spare: defaultdict[int, list[SharedMemory]] = defaultdict(list)  # by the size of the ring
        self.slots = SlotTable(self.process.share_slot_table(table_size()))

    def new_ring(self, entries: int, entry_size: int) -> Ring:
        size = ring_size(entries, entry_size)
        shared = self.spare[size].pop() if self.spare[size] else self.process.share(size)
        return Ring(shared.buffer, shared.offset, entries, entry_size)

    def new_receive_ring(self, entries: int, max_sge: int) -> Ring:
        return self.new_ring(entries, ReceiveEntry.SIZE + max_sge * SgeEntry.SIZE)

    def free_ring(self, ring: Ring) -> None:
        ring.memory.discard()
        self.spare[ring_size(ring.mask, 1 << ring.shift)].append(SharedMemory(ring.memory, ring.offset))


def context_of(user: UserCall) -> SoftContext:
    assert isinstance(user.context, SoftContext)
    return user.context


def map_info(ring: Ring) -> MapInfo:
    return MapInfo(offset=ring.offset, length=ring.memory.size)
