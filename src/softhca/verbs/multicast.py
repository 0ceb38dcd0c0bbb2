"""Which queue pairs (QPs) of a device are attached to which multicast groups, and the limits on that.

A group is named by its multicast global identifier (GID). The adapter gives each attached QP a copy of every
packet that arrives for the group.
"""

from collections import Counter
from errno import ENOMEM

from softhca.verbs.attributes import DeviceAttributes
from softhca.verbs.errors import VerbError
from softhca.verbs.objects import Resource


class MulticastAttachments:
    """The limits on groups and on attachments in all are for programs. That on a group's size is for all."""

    def __init__(self) -> None:
        self.members: dict[bytes, set[Resource]] = {}
        self.groups_of_programs: Counter[bytes] = Counter()
        """For each group, how many QPs of programs are attached."""
        self.total_of_programs = 0

    def is_attached(self, qp: Resource, gid: bytes) -> bool:
        return qp in self.members.get(gid, ())

    def attached_qps(self) -> set[Resource]:
        return {qp for members in self.members.values() for qp in members}

    def check_room(self, gid: bytes, limits: DeviceAttributes, for_program: bool) -> None:
        is_new_group = gid not in self.groups_of_programs
        is_full = self.total_of_programs >= limits.max_total_mcast_qp_attach or (
            is_new_group and len(self.groups_of_programs) >= limits.max_mcast_grp
        )
        if (for_program and is_full) or len(self.members.get(gid, ())) >= limits.max_mcast_qp_attach:
            raise VerbError(ENOMEM, "the device's multicast table is full")

    def add(self, qp: Resource, gid: bytes, for_program: bool) -> None:
        self.members.setdefault(gid, set()).add(qp)
        if for_program:
            self.groups_of_programs[gid] += 1
            self.total_of_programs += 1

    def remove(self, qp: Resource, gid: bytes, for_program: bool) -> None:
        self.members[gid].remove(qp)
        if not self.members[gid]:
            del self.members[gid]
        if for_program:
            self.total_of_programs -= 1
            self.groups_of_programs[gid] -= 1
            if not self.groups_of_programs[gid]:
                del self.groups_of_programs[gid]
