"""rdma_cm on an InfiniBand port: GIDs come from ARP over IPoIB, paths and groups from the administrator."""

from collections.abc import Callable
from errno import ENETUNREACH
from ipaddress import IPv4Address, IPv6Address
from typing import Any

from softhca.host.addresses import WIRE_NETWORK, IpAddress
from softhca.host.ib_cm.connection import Connection
from softhca.host.ib_cm.lookup import Inquiry
from softhca.host.ib_mad.port import MadPort
from softhca.host.rdma_cm.arp import Neighbours
from softhca.host.rdma_cm.datagrams import IpoibQp
from softhca.host.rdma_cm.endpoints import AF_IB
from softhca.host.rdma_cm.interface import Found, GroupQuery, Interface, PathQuery
from softhca.host.sa_client import RecordCallback, SaClient
from softhca.mad.messages import MadAddress
from softhca.verbs import AddressVector, Completion, PortState
from softhca.verbs.objects import Resource
from softhca.wire.headers import GID_SIZE, GSI_QPN, MULTICAST_QPN
from softhca.wire.ipoib import ARP_CONSTANTS, BROADCAST, Arp, ArpOperation, Signature, mgid_of
from softhca.wire.mad import Method
from softhca.wire.sa import JoinState, McMemberRecord, PathRecord

INHERITED = ("sl", "flow_label", "traffic_class")  # by a new group, from the broadcast group
SIGNATURE = slice(2, 4)
ASSIGNED_SIGNATURE = bytes.fromhex("a01b")  # of an MGID that the administrator has made up


class InfinibandInterface(Interface):
    def __init__(self, port: MadPort, offer: Callable[[Interface, Connection | Inquiry], None]) -> None:
        super().__init__(port, offer)
        self.administrator = SaClient(port.dispatcher, self.find_administrator)
        self.neighbours = Neighbours(self.scheduler, self.ask_for)
        self.address: IpAddress | None = None
        self.is_joining = False
        self.has_lost_groups = False
        self.broadcast: McMemberRecord | None = None
        self.datagrams: IpoibQp | None = None

    def close(self) -> None:
        super().close()
        self.administrator.close()
        self.neighbours.close()
        self.leave_broadcast()

    def resources(self) -> list[Resource]:
        return [] if self.datagrams is None else self.datagrams.resources()

    @property
    def gid(self) -> bytes:
        return self.device.query_gid(self.number, 0)

    def is_usable(self) -> bool:
        return self.device.query_port(self.number).state is PortState.ACTIVE

    def find_administrator(self) -> MadAddress:
        port = self.device.query_port(self.number)
        peer = MadAddress(port.sm_lid, GSI_QPN)
        peer.sl = port.sm_sl
        return peer

    def set_address(self, address: IpAddress | None) -> None:
        self.address = address
        if self.has_lost_groups:
            self.has_lost_groups = False
            self.administrator.forget_groups()
        self.join_broadcast()

    def member(self, mgid: bytes, join_state: JoinState) -> dict[str, Any]:
        return {"mgid": mgid, "port_gid": self.gid, "pkey": self.pkey, "join_state": join_state}

    def join_broadcast(self) -> None:
        """After a failure, the next ARP request or port event tries again, so an idle node stays idle."""
        if self.address is not None and self.broadcast is None and not self.is_joining and self.is_usable():
            self.is_joining = True
            self.administrator.join(self.member(mgid_of(BROADCAST, self.pkey), JoinState.FULL), self.joined)

    def joined(self, outcome: McMemberRecord | int) -> None:
        self.is_joining = False
        if isinstance(outcome, int):
            self.leave_broadcast()
            return
        self.broadcast, self.ipoib_qkey = outcome, outcome.qkey
        self.datagrams = IpoibQp(self.device, self.number, outcome, self.scheduler, self.receive)
        self.neighbours.ask_again()

    def leave_broadcast(self) -> None:
        if self.datagrams is not None:
            self.datagrams.close()
        self.broadcast = self.datagrams = None

    def send_arp(self, av: AddressVector, qpn: int, **fields: int | bytes) -> None:
        if self.datagrams is not None and self.address is not None:
            arp = Arp(**ARP_CONSTANTS, **fields, sender_gid=self.gid, sender_ip=int(self.address))
            arp.sender_qpn = self.datagrams.qp.number
            self.datagrams.send(bytes(arp), av, qpn)

    def ask_for(self, address: IpAddress) -> None:
        self.join_broadcast()
        if self.broadcast is not None:
            everyone = self.group_vector(self.broadcast)
            self.send_arp(everyone, MULTICAST_QPN, operation=ArpOperation.REQUEST, target_ip=int(address))

    def receive(self, datagram: bytes, completion: Completion) -> None:
        """All else that IPoIB carries is dropped: the node has no IP stack on the fabric."""
        if len(datagram) < Arp.SIZE:
            return
        arp = Arp.parse(datagram)
        is_arp = all(getattr(arp, name) == value for name, value in ARP_CONSTANTS.items())
        if not is_arp or IPv4Address(arp.target_ip) != self.address:
            return
        if (sender := IPv4Address(arp.sender_ip)) in WIRE_NETWORK:
            self.neighbours.learn(sender, arp.sender_gid)
        if arp.operation == ArpOperation.REQUEST:
            self.send_arp(
                AddressVector(completion.slid, self.number, completion.sl),
                arp.sender_qpn,
                operation=ArpOperation.REPLY,
                target_qpn=arp.sender_qpn,
                target_gid=arp.sender_gid,
                target_ip=arp.sender_ip,
            )

    def resolve(self, address: IpAddress, timeout: int, found: Found) -> None:
        if address in WIRE_NETWORK:
            self.neighbours.resolve(address, timeout, found)
        elif address.is_multicast:
            found(mgid_of(address, self.pkey))
        else:
            found(ENETUNREACH)

    def find_path(self, query: PathQuery, timeout: int, done: RecordCallback[PathRecord]) -> None:
        components: dict[str, Any] = {name: getattr(query, name) for name in ("sgid", "dgid", "service_id")}
        components |= {"pkey": self.pkey, "path_count": 1, "is_reversible": True}
        if query.tos is not None:
            components["qos_class"] = query.tos
        self.administrator.query(Method.GET, PathRecord, components, timeout, done)

    def mgid_for(self, query: GroupQuery) -> bytes:
        host = query.group.host
        if host.is_unspecified:
            return bytes(GID_SIZE)
        is_assigned = isinstance(host, IPv6Address) and host.packed[SIGNATURE] == ASSIGNED_SIGNATURE
        if query.group.family == AF_IB or is_assigned:
            return host.packed
        return mgid_of(host, self.pkey, Signature.IPOIB if query.is_ipoib else Signature.RDMA_CM)

    def join(self, query: GroupQuery, member: RecordCallback[McMemberRecord]) -> Callable[[], None]:
        state = JoinState.SEND_ONLY_FULL if query.is_send_only else JoinState.FULL
        model = McMemberRecord() if self.broadcast is None else self.broadcast
        inherited = {name: getattr(model, name) for name in INHERITED}
        components = self.member(self.mgid_for(query), state) | inherited | {"qkey": query.qkey}
        return self.administrator.join(components, member)
