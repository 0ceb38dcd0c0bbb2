"""The driver's side of the card's multicast group table (MGM).

Each entry has a group's address (its GID) and the numbers of the attached queue pairs. The command MGID_HASH
gives the entry at which the card starts to look for a GID. The first half of the table holds those entries,
and groups whose hashes collide are chained into the second half.
"""

from errno import ENOMEM

from softhca.adapters.infinihost.formats.commands import HcrOpcode, Mgid
from softhca.adapters.infinihost.formats.contexts import MgmHeader, MgmMember
from softhca.adapters.mthca.hardware import Hardware, IndexAllocator
from softhca.adapters.mthca.tables import MGM_SIZE
from softhca.verbs.errors import VerbError

MAX_MEMBERS = (MGM_SIZE - MgmHeader.SIZE) // MgmMember.SIZE


class MthcaMulticast:
    """The driver keeps a copy of the table's contents, and rewrites a whole chain when it changes."""

    def __init__(self, hardware: Hardware) -> None:
        self.commands = hardware.commands
        self.slots = IndexAllocator(
            hardware.memory, hardware.tables.groups.count // 2, hardware.tables.groups
        )
        self.chains: dict[int, dict[bytes, list[int]]] = {}
        self.indexes: dict[int, list[int]] = {}

    def attach(self, gid: bytes, qpn: int) -> None:
        bucket = self.commands.run(HcrOpcode.MGID_HASH, given=Mgid(gid=gid))
        if bucket not in self.chains:
            self.slots.acquire(bucket)
            self.chains[bucket], self.indexes[bucket] = {}, [bucket]
        chain = self.chains[bucket]
        if chain and gid not in chain:
            if self.slots.numbers.is_empty():
                raise VerbError(ENOMEM, "the card's multicast table is full")
            self.indexes[bucket].append(self.slots.take())
        chain.setdefault(gid, []).append(qpn)
        self.write(bucket)

    def detach(self, gid: bytes, qpn: int) -> None:
        bucket = self.commands.run(HcrOpcode.MGID_HASH, given=Mgid(gid=gid))
        chain, indexes = self.chains[bucket], self.indexes[bucket]
        chain[gid].remove(qpn)
        if not chain[gid]:
            del chain[gid]
            self.commands.run(HcrOpcode.WRITE_MGM, indexes[-1], bytes(MGM_SIZE))
            if chain:
                self.slots.give_back(indexes.pop())
            else:
                self.slots.release(bucket)
                del self.chains[bucket], self.indexes[bucket]
                return
        self.write(bucket)

    def write(self, bucket: int) -> None:
        indexes = self.indexes[bucket]
        for place, following, (gid, qpns) in zip(
            indexes, [*indexes[1:], 0], self.chains[bucket].items(), strict=True
        ):
            members = b"".join(bytes(MgmMember(is_valid=1, qpn=qpn)) for qpn in qpns)
            entry = bytes(MgmHeader(next_index=following, gid=gid)) + members
            self.commands.run(HcrOpcode.WRITE_MGM, place, entry.ljust(MGM_SIZE, b"\0"))
