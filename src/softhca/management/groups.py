"""The multicast groups that ports join and leave through the subnet administrator, SA (IBA 15.2.5.17).

A program knows a group by its multicast global identifier (MGID). Switches forward by a multicast local
identifier (MLID), which the SA assigns. A port joins with a Set of an MCMemberRecord, and the response has
the MLID and the group's other parameters. A join of a group that does not exist creates it, if the request
has those parameters. A group is deleted when its last full member leaves, except for the broadcast group of
IP over InfiniBand (IPoIB), which always exists.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from ipaddress import IPv6Address

from softhca.agents.tables import MFT_CAP
from softhca.fabric.port import NO_GID, Port
from softhca.management.queries import SaQuery, rate_of
from softhca.wire.headers import DEFAULT_PKEY, FIRST_MULTICAST_LID, MTU_CODES, MULTICAST_GID_PREFIX
from softhca.wire.ipoib import BROADCAST, BROADCAST_QKEY, mgid_of
from softhca.wire.mad import Refused
from softhca.wire.sa import EXACT, PACKET_LIFETIME, RATE_CODES, JoinState, McMemberRecord, SaStatus

BROADCAST_MGID = mgid_of(BROADCAST, DEFAULT_PKEY)
ASSIGNED_MGIDS = IPv6Address("ff12:a01b:fe80::")  # A join with an MGID of zero gets this plus the MLID.
USUAL_MTU = MTU_CODES[2048]
USUAL_RATE = RATE_CODES[10]
SCOPE_MASK = 0x0F
RECEIVING = JoinState.FULL | JoinState.NON_MEMBER
KEEPS_GROUP = JoinState.FULL | JoinState.SEND_ONLY_FULL
NEEDED_TO_JOIN = {"port_gid", "join_state"}
NEEDED_TO_CREATE = {"qkey", "pkey", "sl", "flow_label", "traffic_class"}
MEMBER_COMPONENTS = ("port_gid", "join_state", "is_proxy")


@dataclass
class SaGroup:
    record: McMemberRecord
    members: dict[Port, int] = field(default_factory=dict)
    """The join state of each member."""

    def record_of(self, port: Port, join_state: int) -> McMemberRecord:
        record = McMemberRecord.parse(bytes(self.record))
        record.port_gid, record.join_state = port.gids[0], join_state
        return record


def group_record(mgid: bytes, mlid: int, **values: int) -> McMemberRecord:
    return McMemberRecord(mgid=mgid, mlid=mlid, scope=mgid[1] & SCOPE_MASK, **EXACT, **values)


class SaGroups:
    def __init__(self, update_routes: Callable[[Port, int, bool], None]) -> None:
        """`update_routes` hears when a port begins or ceases to receive an MLID."""
        self.update_routes = update_routes
        broadcast = group_record(
            BROADCAST_MGID,
            FIRST_MULTICAST_LID,
            qkey=BROADCAST_QKEY,
            pkey=DEFAULT_PKEY,
            mtu=USUAL_MTU,
            rate=USUAL_RATE,
            lifetime=PACKET_LIFETIME,
        )
        self.by_mgid = {BROADCAST_MGID: SaGroup(broadcast)}

    def records(self) -> Iterator[McMemberRecord]:
        for group in self.by_mgid.values():
            yield from (group.record_of(port, state) for port, state in group.members.items())
            if not group.members:
                yield group.record

    def check_member(self, query: SaQuery[McMemberRecord], port: Port) -> None:
        if not query.given >= NEEDED_TO_JOIN:
            raise Refused(SaStatus.INSUFFICIENT_COMPONENTS)
        if query.template.port_gid == NO_GID or query.template.port_gid not in port.gids:
            raise Refused(SaStatus.INVALID_GID)
        if not query.template.join_state:
            raise Refused(SaStatus.REQUEST_INVALID)

    def join(self, query: SaQuery[McMemberRecord], port: Port) -> McMemberRecord:
        self.check_member(query, port)
        group = self.by_mgid.get(query.template.mgid)
        if group is None:
            group = self.create(query, port)
        elif not query.matches(group.record, *MEMBER_COMPONENTS):
            raise Refused(SaStatus.REQUEST_INVALID)
        if group.record.mtu > MTU_CODES[port.mtu] or port.find_pkey(group.record.pkey) < 0:
            raise Refused(SaStatus.REQUEST_INVALID)
        self.by_mgid[group.record.mgid] = group
        self.change(group, port, group.members.get(port, 0) | query.template.join_state)
        return group.record_of(port, group.members[port])

    def create(self, query: SaQuery[McMemberRecord], port: Port) -> SaGroup:
        asked = query.template
        if not asked.join_state & KEEPS_GROUP:
            raise Refused(SaStatus.REQUEST_INVALID)
        if not query.given >= NEEDED_TO_CREATE:
            raise Refused(SaStatus.INSUFFICIENT_COMPONENTS)
        mtu = USUAL_MTU if query.accepts("mtu", USUAL_MTU) else query.best("mtu", MTU_CODES[port.mtu])
        rate = USUAL_RATE if query.accepts("rate", USUAL_RATE) else query.best("rate", rate_of([port]))
        lifetime = query.best("lifetime", PACKET_LIFETIME) or asked.lifetime
        if mtu is None or rate is None or (asked.mgid != NO_GID and asked.mgid[0] != MULTICAST_GID_PREFIX):
            raise Refused(SaStatus.REQUEST_INVALID)
        taken = {group.record.mlid for group in self.by_mgid.values()}
        free = set(range(FIRST_MULTICAST_LID, FIRST_MULTICAST_LID + MFT_CAP)) - taken
        if not free:
            raise Refused(SaStatus.NO_RESOURCES)
        mlid = min(free)
        mgid = (ASSIGNED_MGIDS + mlid).packed if asked.mgid == NO_GID else asked.mgid
        copied = {name: getattr(asked, name) for name in (*NEEDED_TO_CREATE, "hop_limit")}
        return SaGroup(group_record(mgid, mlid, mtu=mtu, rate=rate, lifetime=lifetime, **copied))

    def leave(self, query: SaQuery[McMemberRecord], port: Port) -> McMemberRecord:
        self.check_member(query, port)
        group = self.by_mgid.get(query.template.mgid)
        if group is None or not (left := group.members.get(port, 0) & query.template.join_state):
            raise Refused(SaStatus.REQUEST_INVALID)
        self.change(group, port, group.members[port] & ~left)
        return group.record_of(port, left)

    def remove_port(self, port: Port) -> None:
        """A port that goes down leaves all its groups."""
        for group in [group for group in self.by_mgid.values() if port in group.members]:
            self.change(group, port, 0)

    def change(self, group: SaGroup, port: Port, join_state: int) -> None:
        """Gives a port a new join state, and deletes the group if that leaves it no full member."""
        self.set_state(group, port, join_state)
        has_full_member = any(state & KEEPS_GROUP for state in group.members.values())
        if not has_full_member and group.record.mgid != BROADCAST_MGID:
            for member in list(group.members):
                self.set_state(group, member, 0)
            del self.by_mgid[group.record.mgid]

    def set_state(self, group: SaGroup, port: Port, join_state: int) -> None:
        was_receiving = bool(group.members.pop(port, 0) & RECEIVING)
        if join_state:
            group.members[port] = join_state
        if was_receiving != bool(join_state & RECEIVING):
            self.update_routes(port, group.record.mlid, not was_receiving)
