"""The multicast group table (MGM): a hash table in context memory, which the driver fills.

When a multicast packet arrives, the card hashes the group's address (its GID), follows the chain of entries
from there until the GID matches, and delivers the packet to each queue pair in that entry.
"""

from zlib import crc32

from softhca.adapters.bus import BusError
from softhca.adapters.infinihost.doorbells import CardQueues
from softhca.adapters.infinihost.formats.commands import InitHca
from softhca.adapters.infinihost.formats.contexts import MgmHeader, MgmMember
from softhca.adapters.infinihost.icm import ContextMemory
from softhca.native import Buffer
from softhca.transport.hca import MulticastTable
from softhca.transport.qp import QueuePair


class MgmTable(MulticastTable):
    def __init__(self, memory: ContextMemory, queues: CardQueues, setup: InitHca) -> None:
        super().__init__()
        self.memory = memory
        self.queues = queues
        self.setup = setup
        self.entry_size = 1 << setup.log_mc_entry_size
        self.written: set[int] = set()
        """The entries that WRITE_MGM has set. All others count as empty, whatever their memory holds."""

    def hash(self, gid: bytes) -> int:
        return crc32(gid) % max(self.setup.mc_hash_size, 1)

    def entry(self, index: int) -> Buffer:
        return self.memory.entry(self.setup.mc_base + index * self.entry_size, self.entry_size)

    def read(self, index: int) -> Buffer:
        return self.entry(index) if index in self.written else Buffer(self.entry_size)

    def write(self, index: int, source: Buffer) -> None:
        self.entry(index).write(0, source)
        self.written.add(index)

    def members(self, mgid: bytes) -> list[QueuePair]:
        index = self.hash(mgid)
        for _ in self.written:  # This bounds a chain whose links form a cycle.
            try:
                entry = self.read(index)
            except BusError:
                break
            if MgmHeader.at(entry).gid == mgid:
                members = (
                    MgmMember.at(entry, at) for at in range(MgmHeader.SIZE, entry.size, MgmMember.SIZE)
                )
                found = (
                    self.queues.qps.get(one.qpn & self.queues.qp_mask) for one in members if one.is_valid
                )
                return [qp.engine for qp in found if qp is not None]
            if not (index := MgmHeader.at(entry).next_index):
                break
        return []
