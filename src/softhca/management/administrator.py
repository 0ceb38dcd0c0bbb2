"""The subnet administrator: what programs and drivers ask about nodes, paths and groups (IBA 15)."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, product
from typing import Any

from softhca.agents.port_info import RESPONSE_TIME, get_port_info
from softhca.agents.sma import get_node_description, get_node_info
from softhca.agents.tables import get_switch_info
from softhca.fabric.port import Port
from softhca.mad.dispatch import Agent, Dispatcher
from softhca.mad.messages import MadAddress, message_of
from softhca.management.groups import Groups
from softhca.management.manager import SubnetManager
from softhca.management.queries import Query, rate_of
from softhca.management.routing import trace
from softhca.native import Buffer
from softhca.wire.headers import GUID_SIZE, MTU_CODES, PKEY_FULL_MEMBER
from softhca.wire.mad import (
    BASE_VERSION,
    CLASS_PORT_INFO,
    MAD_SIZE,
    RESPONSE_BIT,
    ClassPortInfo,
    MadClass,
    MadStatus,
    Method,
    NodeInfo,
    PortInfo,
    Refused,
    SmInfo,
    SwitchInfo,
)
from softhca.wire.sa import (
    EXACT,
    PACKET_LIFETIME,
    RECORD_UNIT,
    SA_CLASS_VERSION,
    SA_DATA_OFFSET,
    LinkRecord,
    McMemberRecord,
    NodeRecord,
    PathRecord,
    PortInfoRecord,
    SaMad,
    SaRecord,
    SaStatus,
    SmInfoRecord,
    SwitchInfoRecord,
)

MASTER = 3
MAX_PATHS = 65536  # in one answer; the whole fabric waits while they are traced
UD_MULTICAST = 1 << 9
CAPABILITY_MASK_MATCH = 1 << 13
ECHOED = ("service_id", "flow_label", "hop_limit", "traffic_class", "qos_class", "sl")


class Administrator:
    """Each finder takes a query and the manager's port, and sees only that port's island."""

    def __init__(self, manager: SubnetManager) -> None:
        self.manager = manager
        self.groups = Groups(manager.update_group)
        self.by_lid: dict[int, Port] = {}
        self.by_guid: dict[bytes, Port] = {}
        self.activity = 0
        self.finders: dict[type[SaRecord], Callable[[Query[Any], Port], Iterable[SaRecord]]] = {
            NodeRecord: self.nodes,
            PortInfoRecord: self.ports,
            SwitchInfoRecord: self.switches,
            SmInfoRecord: self.managers,
            LinkRecord: self.links,
            PathRecord: self.paths,
            McMemberRecord: self.members,
        }
        self.kinds = {kind.ATTRIBUTE: kind for kind in self.finders}

    def index(self) -> None:
        lids = self.manager.lids
        self.by_lid = {lid: port for port in lids for lid in lids[port]}
        self.by_guid = {port.gids[0][-GUID_SIZE:]: port for port in lids}

    def sm_info(self, home: Port) -> SmInfo:
        self.activity += 1
        return SmInfo(guid=home.guid, activity=self.activity, state=MASTER)

    def select(self, home: Port, query: Query[Any], lid: str, gid: str = "") -> list[Port]:
        """The end ports of an island, narrowed by the components with these names."""
        candidates: Iterable[Port | None] = self.manager.lids
        if gid in query.given:
            candidates = [self.by_guid.get(getattr(query.template, gid)[-GUID_SIZE:])]
        elif lid in query.given:
            candidates = [self.by_lid.get(getattr(query.template, lid))]
        return [port for port in candidates if port is not None and self.manager.homes.get(port) is home]

    def nodes(self, query: Query[NodeRecord], home: Port) -> Iterator[NodeRecord]:
        for port in self.select(home, query, "lid"):
            info = NodeInfo.parse(get_node_info(port, 0))
            record = NodeRecord(lid=port.lid, info=info, description=get_node_description(port, 0))
            if query.matches(record, "lid"):
                yield record

    def ports(self, query: Query[PortInfoRecord], home: Port) -> Iterator[PortInfoRecord]:
        for end in self.select(home, query, "lid"):
            for port in ports_behind(end):
                info = PortInfo.parse(get_port_info(port, port.number))
                info.m_key = 0
                record = PortInfoRecord(lid=end.lid, port=port.number, info=info)
                if query.matches(record, "lid", "options"):
                    yield record

    def switches(self, query: Query[SwitchInfoRecord], home: Port) -> Iterator[SwitchInfoRecord]:
        for port in self.select(home, query, "lid"):
            if port.number == 0:
                yield SwitchInfoRecord(lid=port.lid, info=SwitchInfo.parse(get_switch_info(port, 0)))

    def managers(self, query: Query[SmInfoRecord], home: Port) -> Iterator[SmInfoRecord]:
        return filter(query.matches, [SmInfoRecord(lid=home.lid, info=self.sm_info(home))])

    def links(self, query: Query[LinkRecord], home: Port) -> Iterator[LinkRecord]:
        for end in self.select(home, query, "from_lid"):
            for port in ports_behind(end):
                if (peer := port.peer()) is not None:
                    record = LinkRecord(
                        from_lid=end.lid,
                        from_port=port.number,
                        to_port=peer.number,
                        to_lid=peer.end_port().lid,
                    )
                    if query.matches(record, "from_lid"):
                        yield record

    def members(self, query: Query[McMemberRecord], home: Port) -> Iterator[McMemberRecord]:
        return filter(query.matches, self.groups.records())

    def paths(self, query: Query[PathRecord], home: Port) -> Iterator[PathRecord]:
        sources, targets = self.select(home, query, "slid", "sgid"), self.select(home, query, "dlid", "dgid")
        if len(sources) * len(targets) > MAX_PATHS:
            raise Refused(SaStatus.NO_RESOURCES)
        asked, lids = query.template, self.manager.lids
        limit = asked.path_count if "path_count" in query.given else 0
        for source, target in product(sources, targets):
            slid = asked.slid if "slid" in query.given else lids[source].start
            dlids = [asked.dlid] if "dlid" in query.given else lids[target]
            found = (
                describe_path(query, source, slid, target, dlid)
                for dlid in dlids
                if slid in lids[source] and dlid in lids[target]
            )
            yield from islice(filter(None, found), limit or None)


def ports_behind(end: Port) -> Iterable[Port]:
    return end.node.ports.values() if end.number == 0 else (end,)


def describe_path(
    query: Query[PathRecord], source: Port, slid: int, target: Port, dlid: int
) -> PathRecord | None:
    asked, exits = query.template, trace(source, dlid)
    pkeys = [asked.pkey] if "pkey" in query.given else source.pkeys
    pkey = next(
        (key for key in pkeys if source.find_pkey(key | PKEY_FULL_MEMBER) >= 0 <= target.find_pkey(key)), 0
    )
    if exits is None or not pkey:
        return None
    mtu = query.best("mtu", MTU_CODES[min(port.mtu for port in (source, target, *exits))])
    rate = query.best("rate", rate_of(exits or [source]))
    lifetime = query.best("lifetime", PACKET_LIFETIME)
    if mtu is None or rate is None or lifetime is None:
        return None
    record = PathRecord(sgid=source.gids[0], dgid=target.gids[0], slid=slid, dlid=dlid, pkey=pkey, **EXACT)
    record.mtu, record.rate, record.lifetime, record.is_reversible = mtu, rate, lifetime, True
    for name in query.given.intersection(ECHOED):
        setattr(record, name, getattr(asked, name))
    return record


class SaAgent(Agent):
    def __init__(self, dispatcher: Dispatcher, administrator: Administrator, home: Port) -> None:
        super().__init__(True)
        self.dispatcher = dispatcher
        self.administrator = administrator
        self.home = home
        dispatcher.register(self)
        methods: list[int] = [Method.GET, Method.SET, Method.GET_TABLE, Method.DELETE]
        dispatcher.serve(self, MadClass.SUBNET_ADMINISTRATION, SA_CLASS_VERSION, methods)

    def receive(self, message: Buffer, peer: MadAddress) -> None:
        mad = SaMad.parse(message.read(0, message.size).ljust(MAD_SIZE, b"\0"))
        try:
            records, mad.status = self.answer(mad, peer), MadStatus.OK
        except Refused as refusal:
            records, mad.status = [], refusal.status
        mad.is_active, mad.sm_key = mad.method == Method.GET_TABLE, 0
        mad.method = Method.GET_RESPONSE if mad.method == Method.SET else mad.method | RESPONSE_BIT
        mad.record_units = len(records[0]) // RECORD_UNIT if records else 0
        self.dispatcher.send(self, message_of(b"".join([mad.read(0, SA_DATA_OFFSET), *records])), peer)

    def answer(self, mad: SaMad, peer: MadAddress) -> list[bytes]:
        administrator = self.administrator
        if (mad.attribute, mad.method) == (CLASS_PORT_INFO, Method.GET):
            info = ClassPortInfo(
                base_version=BASE_VERSION,
                class_version=SA_CLASS_VERSION,
                capabilities=UD_MULTICAST | CAPABILITY_MASK_MATCH,
                response_time=RESPONSE_TIME,
            )
            return [bytes(info)]
        if (kind := administrator.kinds.get(mad.attribute)) is None:
            raise Refused(MadStatus.UNSUPPORTED_ATTRIBUTE)
        query: Query[Any] = Query(kind.parse(mad.payload), mad.component_mask)
        if mad.method in (Method.SET, Method.DELETE):
            if kind is not McMemberRecord:
                raise Refused(MadStatus.UNSUPPORTED_ATTRIBUTE)
            if (port := administrator.by_lid.get(peer.lid)) is None:
                raise Refused(SaStatus.REQUEST_INVALID)
            change = administrator.groups.join if mad.method == Method.SET else administrator.groups.leave
            return [bytes(change(query, port))]
        found = map(bytes, administrator.finders[kind](query, self.home))
        if mad.method == Method.GET_TABLE:
            return list(found)
        records = list(islice(found, 1 if kind is PathRecord else 2))  # any one of several paths will do
        if len(records) != 1:
            raise Refused(SaStatus.TOO_MANY_RECORDS if records else SaStatus.NO_RECORDS)
        return records
