"""The subnet administrator (SA), which answers queries about nodes, paths and multicast groups (IBA 15).

Only the subnet manager (SM) knows how the subnet is routed, so a port that wants to reach a peer asks the SA,
at the SM's address. The PathRecord that it gets has the peer's local identifier (LID), and the maximum
transfer unit (MTU) and rate that every link on the way supports. A Get asks for exactly one record. A
GetTable asks for all that match, and its response may take many packets. wire/sa.py has the records.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, product
from typing import Any

from softhca.agents.port_info import RESPONSE_TIME, get_port_info
from softhca.agents.sma import get_node_description, get_node_info
from softhca.agents.tables import get_switch_info
from softhca.fabric.port import Port
from softhca.mad.dispatch import Agent, Dispatcher
from softhca.mad.messages import MadAddress, first_packet, message_of
from softhca.management.groups import SaGroups
from softhca.management.manager import SubnetManager
from softhca.management.queries import SaQuery, rate_of
from softhca.management.routing import follow_tables
from softhca.native import Buffer
from softhca.wire.headers import GUID_SIZE, MTU_CODES, PKEY_FULL_MEMBER
from softhca.wire.mad import (
    BASE_VERSION,
    CLASS_PORT_INFO,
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
    ATTRIBUTE_OFFSET_UNIT,
    EXACT,
    PACKET_LIFETIME,
    SA_CLASS_VERSION,
    SA_DATA_OFFSET,
    LinkRecord,
    McMemberRecord,
    NodeRecord,
    PathRecord,
    PortInfoRecord,
    SaCapability,
    SaMad,
    SaRecord,
    SaStatus,
    SmInfoRecord,
    SwitchInfoRecord,
)

SM_STATE_MASTER = 3
MAX_PATHS = 65536  # The limit for one response, because the whole fabric waits while it is computed.
COPIED_FROM_QUERY = ("service_id", "flow_label", "hop_limit", "traffic_class", "qos_class", "sl")


class Administrator:
    """Makes records from the state of the fabric, when they are asked for.

    Each kind of record has a finder. That takes a query and the port on which the SM has received it, and it
    sees only that port's island.
    """

    def __init__(self, manager: SubnetManager) -> None:
        self.manager = manager
        self.groups = SaGroups(manager.update_group)
        self.by_lid: dict[int, Port] = {}
        self.by_guid: dict[bytes, Port] = {}
        self.activity = 0
        self.finders: dict[type[SaRecord], Callable[[SaQuery[Any], Port], Iterable[SaRecord]]] = {
            NodeRecord: self.nodes,
            PortInfoRecord: self.ports,
            SwitchInfoRecord: self.switches,
            SmInfoRecord: self.managers,
            LinkRecord: self.links,
            PathRecord: self.paths,
            McMemberRecord: self.members,
        }
        self.kinds = {kind.ATTRIBUTE: kind for kind in self.finders}

    def index_ports(self) -> None:
        lids = self.manager.lids
        self.by_lid = {lid: port for port in lids for lid in lids[port]}
        self.by_guid = {port.gids[0][-GUID_SIZE:]: port for port in lids}

    def sm_info(self, sm_port: Port) -> SmInfo:
        self.activity += 1
        return SmInfo(guid=sm_port.guid, activity=self.activity, state=SM_STATE_MASTER)

    def select(self, sm_port: Port, query: SaQuery[Any], lid: str, gid: str = "") -> list[Port]:
        """The end ports of an island, narrowed by the components that `lid` and `gid` name."""
        candidates: Iterable[Port | None] = self.manager.lids
        if gid in query.given:
            candidates = [self.by_guid.get(getattr(query.template, gid)[-GUID_SIZE:])]
        elif lid in query.given:
            candidates = [self.by_lid.get(getattr(query.template, lid))]
        return [
            port for port in candidates if port is not None and self.manager.sm_ports.get(port) is sm_port
        ]

    def nodes(self, query: SaQuery[NodeRecord], sm_port: Port) -> Iterator[NodeRecord]:
        for port in self.select(sm_port, query, "lid"):
            info = NodeInfo.parse(get_node_info(port, 0))
            record = NodeRecord(lid=port.lid, info=info, description=get_node_description(port, 0))
            if query.matches(record, "lid"):
                yield record

    def ports(self, query: SaQuery[PortInfoRecord], sm_port: Port) -> Iterator[PortInfoRecord]:
        for end in self.select(sm_port, query, "lid"):
            for port in ports_behind(end):
                info = PortInfo.parse(get_port_info(port, port.number))
                info.m_key = 0
                record = PortInfoRecord(lid=end.lid, port=port.number, info=info)
                if query.matches(record, "lid", "options"):
                    yield record

    def switches(self, query: SaQuery[SwitchInfoRecord], sm_port: Port) -> Iterator[SwitchInfoRecord]:
        for port in self.select(sm_port, query, "lid"):
            if port.number == 0:
                yield SwitchInfoRecord(lid=port.lid, info=SwitchInfo.parse(get_switch_info(port, 0)))

    def managers(self, query: SaQuery[SmInfoRecord], sm_port: Port) -> Iterator[SmInfoRecord]:
        return filter(query.matches, [SmInfoRecord(lid=sm_port.lid, info=self.sm_info(sm_port))])

    def links(self, query: SaQuery[LinkRecord], sm_port: Port) -> Iterator[LinkRecord]:
        for end in self.select(sm_port, query, "from_lid"):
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

    def members(self, query: SaQuery[McMemberRecord], sm_port: Port) -> Iterator[McMemberRecord]:
        return filter(query.matches, self.groups.records())

    def paths(self, query: SaQuery[PathRecord], sm_port: Port) -> Iterator[PathRecord]:
        sources, targets = (
            self.select(sm_port, query, "slid", "sgid"),
            self.select(sm_port, query, "dlid", "dgid"),
        )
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
    """The ports that an end port's LID stands for: for a switch's port 0, those are all of the switch's."""
    return end.node.ports.values() if end.number == 0 else (end,)


def shared_pkey(candidates: list[int], source: Port, target: Port) -> int | None:
    """The first P_Key whose partition the source is in, and whose packets the target accepts."""
    for pkey in candidates:
        if source.find_pkey(pkey | PKEY_FULL_MEMBER) >= 0 and target.find_pkey(pkey) >= 0:
            return pkey
    return None


def describe_path(
    query: SaQuery[PathRecord], source: Port, slid: int, target: Port, dlid: int
) -> PathRecord | None:
    """Returns None if the tables lead nowhere, or if the path cannot be what the query asks for."""
    asked, exits = query.template, follow_tables(source, dlid)
    pkey = shared_pkey([asked.pkey] if "pkey" in query.given else source.pkeys, source, target)
    if exits is None or pkey is None:
        return None
    mtu = query.best("mtu", MTU_CODES[min(port.mtu for port in (source, target, *exits))])
    rate = query.best("rate", rate_of(exits or [source]))
    lifetime = query.best("lifetime", PACKET_LIFETIME)
    if mtu is None or rate is None or lifetime is None:
        return None
    record = PathRecord(sgid=source.gids[0], dgid=target.gids[0], slid=slid, dlid=dlid, pkey=pkey, **EXACT)
    record.mtu, record.rate, record.lifetime, record.is_reversible = mtu, rate, lifetime, True
    for name in query.given.intersection(COPIED_FROM_QUERY):
        setattr(record, name, getattr(asked, name))
    return record


class SaAgent(Agent):
    """Serves the administrator's requests on one port."""

    def __init__(self, dispatcher: Dispatcher, administrator: Administrator, sm_port: Port) -> None:
        super().__init__(uses_rmpp=True)
        self.dispatcher = dispatcher
        self.administrator = administrator
        self.sm_port = sm_port
        dispatcher.register(self)
        methods: list[int] = [Method.GET, Method.SET, Method.GET_TABLE, Method.DELETE]
        dispatcher.serve(self, MadClass.SUBNET_ADMINISTRATION, SA_CLASS_VERSION, methods)

    def receive(self, message: Buffer, peer: MadAddress) -> None:
        mad = SaMad.at(first_packet(message))
        try:
            records, mad.status = self.answer(mad, peer), MadStatus.OK
        except Refused as refusal:
            records, mad.status = [], refusal.status
        mad.is_active = mad.method == Method.GET_TABLE  # A table always goes by RMPP, even a short one.
        mad.sm_key = 0
        mad.method = Method.GET_RESPONSE if mad.method == Method.SET else mad.method | RESPONSE_BIT
        mad.attribute_offset = len(records[0]) // ATTRIBUTE_OFFSET_UNIT if records else 0
        self.dispatcher.send(self, message_of(b"".join([mad.read(0, SA_DATA_OFFSET), *records])), peer)

    def answer(self, mad: SaMad, peer: MadAddress) -> list[bytes]:
        administrator = self.administrator
        if (mad.attribute, mad.method) == (CLASS_PORT_INFO, Method.GET):
            info = ClassPortInfo(
                base_version=BASE_VERSION,
                class_version=SA_CLASS_VERSION,
                capabilities=SaCapability.UD_MULTICAST | SaCapability.CAPABILITY_MASK_MATCH,
                response_time=RESPONSE_TIME,
            )
            return [bytes(info)]
        if (kind := administrator.kinds.get(mad.attribute)) is None:
            raise Refused(MadStatus.UNSUPPORTED_ATTRIBUTE)
        query: SaQuery[Any] = SaQuery(kind.parse(mad.payload), mad.component_mask)
        if mad.method in (Method.SET, Method.DELETE):
            if kind is not McMemberRecord:
                raise Refused(MadStatus.UNSUPPORTED_ATTRIBUTE)
            if (port := administrator.by_lid.get(peer.lid)) is None:
                raise Refused(SaStatus.REQUEST_INVALID)
            change = administrator.groups.join if mad.method == Method.SET else administrator.groups.leave
            return [bytes(change(query, port))]
        found = map(bytes, administrator.finders[kind](query, self.sm_port))
        if mad.method == Method.GET_TABLE:
            return list(found)
        # A Get fails if several records match, but any one of several paths will do.
        records = list(islice(found, 1 if kind is PathRecord else 2))
        if len(records) != 1:
            raise Refused(SaStatus.TOO_MANY_RECORDS if records else SaStatus.NO_RECORDS)
        return records
