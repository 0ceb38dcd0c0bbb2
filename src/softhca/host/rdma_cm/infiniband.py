"""rdma_cm on an InfiniBand port.

An interface that has an address runs as much of IP over InfiniBand (IPoIB) as is needed to find a peer: it
joins its partition's broadcast group, and sends and answers requests of the address resolution protocol (ARP)
there. That gives the peer's global identifier (GID). The subnet administrator then gives the path to that
GID. It also admits the port to multicast groups, each of which is named by a multicast GID (MGID).
"""

from collections.abc import Callable
from errno import ENETUNREACH
from ipaddress import IPv4Address, IPv6Address
from typing import Any

from softhca.host.addresses import IpAddress, is_port_address
from softhca.host.ib_cm.manager import CommunicationManager
from softhca.host.ib_mad.port import MadPort
from softhca.host.rdma_cm.arp import NeighbourTable
from softhca.host.rdma_cm.endpoints import AF_IB
from softhca.host.rdma_cm.interface import GidCallback, GroupQuery, NetworkInterface, PathQuery
from softhca.host.rdma_cm.ipoib_qp import IpoibQp
from softhca.host.sa_client import RecordCallback, SaClient
from softhca.mad.messages import MadAddress
from softhca.verbs import AddressVector, Completion, Event
from softhca.verbs.objects import Resource
from softhca.wire.headers import DEFAULT_PKEY, GID_SIZE, GSI_QPN, MULTICAST_QPN, PKEY_FULL_MEMBER
from softhca.wire.ipoib import ARP_CONSTANTS, BROADCAST, Arp, ArpOperation, MgidSignature, mgid_of, parse_arp
from softhca.wire.mad import Method
from softhca.wire.sa import JoinState, McMemberRecord, PathRecord

INHERITED = ("sl", "flow_label", "traffic_class")  # A new group copies these from the broadcast group.
SIGNATURE = slice(2, 4)
ASSIGNED_SIGNATURE = bytes.fromhex("a01b")  # It marks an MGID that the administrator has assigned.
# As in Linux, SM_CHANGE is not among these. A manager that moves may keep its groups, and one that has lost
# them asks its clients to register again.
ENDS_MEMBERSHIPS = (Event.PORT_ERR, Event.LID_CHANGE, Event.CLIENT_REREGISTER)
# A real node joins the broadcast group when it boots. Ours joins while a program already waits for an
# address, so a lost join must be repeated well within that program's timeout.
BROADCAST_JOIN_ATTEMPTS = 20


class InfinibandInterface(NetworkInterface):
    def __init__(self, port: MadPort, manager: CommunicationManager, partition: int | None = None) -> None:
        super().__init__(port, manager, partition)
        self.administrator = SaClient(port.dispatcher, self.find_administrator)
        self.neighbours = NeighbourTable(self.scheduler, self.send_arp_request)
        self.is_joining = False
        self.has_lost_groups = False
        """An event has shown that the administrator has forgotten the port's memberships."""
        self.has_new_pkeys = False
        self.broadcast: McMemberRecord | None = None
        self.leave_membership: Callable[[], None] = lambda: None
        self.ipoib_qp: IpoibQp | None = None

    def close(self) -> None:
        super().close()
        self.administrator.close()
        self.neighbours.close()
        self.leave_broadcast_group()

    def resources(self) -> list[Resource]:
        return [] if self.ipoib_qp is None else self.ipoib_qp.resources()

    @property
    def gid(self) -> bytes:
        return self.device.query_gid(self.number, 0)

    def on_port_event(self, event: Event) -> None:
        if event in ENDS_MEMBERSHIPS:
            self.has_lost_groups = True
        self.has_new_pkeys |= event is Event.PKEY_CHANGE

    def find_administrator(self) -> MadAddress:
        port = self.device.query_port(self.number)
        peer = MadAddress(port.sm_lid, GSI_QPN)
        peer.sl, peer.pkey_index = port.sm_sl, self.find_pkey(DEFAULT_PKEY) or 0
        return peer

    def set_address(self, address: IPv4Address | None) -> None:
        super().set_address(address)
        if self.has_lost_groups:
            self.has_lost_groups = False
            self.administrator.forget_groups()
        if self.has_new_pkeys:
            self.has_new_pkeys = False
            self.follow_pkey_table()
        self.join_broadcast_group()

    def follow_pkey_table(self) -> None:
        """The queue pair names its partition by an index, so it is made anew for the present table."""
        if (group := self.broadcast) is not None:
            self.leave_broadcast_group()
            if self.address is not None and group.pkey | PKEY_FULL_MEMBER == self.pkey:
                self.on_broadcast_joined(group)
            else:
                self.leave_membership()

    def describe_silence(self) -> str:
        if self.broadcast is not None:
            return super().describe_silence()
        if not self.is_usable():
            return f"no port is active: port {self.number} of {self.device.name} would carry the request"
        return f"no subnet manager admits the port to an IPoIB broadcast group of partition {self.pkey:#06x}"

    def member_components(self, mgid: bytes, join_state: JoinState) -> dict[str, Any]:
        return {"mgid": mgid, "port_gid": self.gid, "pkey": self.pkey, "join_state": join_state}

    def join_broadcast_group(self) -> None:
        """No timer retries a failed join, so that an idle node stays idle.

        The next ARP request or port event tries again.
        """
        if self.address is not None and self.broadcast is None and not self.is_joining and self.is_usable():
            self.is_joining = True
            self.leave_membership = self.administrator.join(
                self.member_components(mgid_of(BROADCAST, self.pkey), JoinState.FULL),
                self.on_broadcast_joined,
                BROADCAST_JOIN_ATTEMPTS,
            )

    def on_broadcast_joined(self, outcome: McMemberRecord | int) -> None:
        self.is_joining = False
        if isinstance(outcome, int) or (index := self.find_pkey(outcome.pkey)) is None:
            self.leave_broadcast_group()
            return
        self.broadcast, self.ipoib_qkey = outcome, outcome.qkey
        self.ipoib_qp = IpoibQp(self.device, self.number, index, outcome, self.scheduler, self.receive)
        self.neighbours.retransmit_all()

    def leave_broadcast_group(self) -> None:
        if self.ipoib_qp is not None:
            self.ipoib_qp.close()
        self.broadcast = self.ipoib_qp = None

    def send_arp(self, av: AddressVector, qpn: int, **fields: int | bytes) -> None:
        if self.ipoib_qp is not None and self.address is not None:
            arp = Arp(**ARP_CONSTANTS, **fields, sender_gid=self.gid, sender_ip=int(self.address))
            arp.sender_qpn = self.ipoib_qp.qp.number
            self.ipoib_qp.send(bytes(arp), av, qpn)

    def send_arp_request(self, address: IpAddress) -> None:
        self.join_broadcast_group()
        if self.broadcast is not None:
            av = self.group_address_vector(self.broadcast)
            self.send_arp(av, MULTICAST_QPN, operation=ArpOperation.REQUEST, target_ip=int(address))

    def receive(self, datagram: bytes, completion: Completion) -> None:
        """Handles ARP for our address. It drops all else, since the node has no IP stack here."""
        if (arp := parse_arp(datagram)) is None or IPv4Address(arp.target_ip) != self.address:
            return
        if is_port_address(sender := IPv4Address(arp.sender_ip)):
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

    def resolve_address(self, address: IpAddress, timeout: int, done: GidCallback) -> None:
        if is_port_address(address):
            self.neighbours.resolve(address, timeout, done)
        elif address.is_multicast:
            done(mgid_of(address, self.pkey))
        else:
            done(ENETUNREACH)

    def resolve_route(self, query: PathQuery, timeout: int, done: RecordCallback[PathRecord]) -> None:
        components: dict[str, Any] = {name: getattr(query, name) for name in ("sgid", "dgid", "service_id")}
        components |= {"pkey": self.pkey, "path_count": 1, "is_reversible": True}
        if query.tos is not None:
            components["qos_class"] = query.tos
        self.administrator.query(Method.GET, PathRecord, components, timeout, done)

    def mgid_for(self, query: GroupQuery) -> bytes:
        host = query.group.host
        if host.is_unspecified:  # An MGID of zero asks the administrator for a new group.
            return bytes(GID_SIZE)
        is_assigned = isinstance(host, IPv6Address) and host.packed[SIGNATURE] == ASSIGNED_SIGNATURE
        if query.group.family == AF_IB or is_assigned:
            return host.packed
        return mgid_of(host, self.pkey, MgidSignature.IPOIB if query.is_ipoib else MgidSignature.RDMA_CM)

    def join(self, query: GroupQuery, member: RecordCallback[McMemberRecord]) -> Callable[[], None]:
        state = JoinState.SEND_ONLY_FULL if query.is_send_only else JoinState.FULL
        model = McMemberRecord() if self.broadcast is None else self.broadcast
        inherited = {name: getattr(model, name) for name in INHERITED}
        components = self.member_components(self.mgid_for(query), state) | inherited | {"qkey": query.qkey}
        return self.administrator.join(components, member)
