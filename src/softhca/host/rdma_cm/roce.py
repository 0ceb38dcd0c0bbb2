"""rdma_cm on a port with RDMA over Converged Ethernet (RoCE) v2.

RoCE carries InfiniBand's transport in IP packets, and a global identifier (GID) is an IP address in IPv6
form. There is no subnet administrator. So the node computes GIDs, paths and multicast groups itself, and
sends no packet for them.
"""

from collections.abc import Callable
from errno import ENETUNREACH, ETIMEDOUT
from functools import cached_property
from ipaddress import IPv4Address

from softhca.host.addresses import IpAddress, is_port_address
from softhca.host.ib_cm.paths import exact_path
from softhca.host.rdma_cm.endpoints import PORT_MASK
from softhca.host.rdma_cm.interface import GidCallback, GroupQuery, NetworkInterface, PathQuery
from softhca.host.sa_client import RecordCallback
from softhca.verbs import AddressVector
from softhca.verbs.errors import VerbError, invalid
from softhca.wire.headers import MTU_CODES
from softhca.wire.roce import HOP_LIMIT, gid_of, is_ipv4
from softhca.wire.route import GlobalRoute
from softhca.wire.sa import McMemberRecord, PathRecord

LINK_LOCAL, IPV4 = 0, 1  # As in Linux, a port's GID table has its addresses in this order.
FLOW_LABELS = 1 << PathRecord.flow_label.width
FLOW_FACTOR = 31  # Linux hashes the two port numbers into the flow label with this factor.
PACKET_LIFETIME = 16  # Linux 6.12 assumes on Ethernet that it is 4.096 µs times two to this power.
LIFETIME_CODES = 1 << PathRecord.lifetime.width


class RoceInterface(NetworkInterface):
    @cached_property
    def gid_indexes(self) -> list[int]:
        return list(self.device.default_gid_indexes(self.number))

    @property
    def gid(self) -> bytes:
        return self.device.query_gid(self.number, self.gid_indexes[IPV4])

    def source_gid_for(self, dgid: bytes) -> bytes:
        """The source and the destination of a packet must both be IPv4, or both IPv6."""
        return self.gid if is_ipv4(dgid) else self.device.query_gid(self.number, self.gid_indexes[LINK_LOCAL])

    def is_neighbour(self, address: IpAddress) -> bool:
        if not isinstance(address, IPv4Address):
            return False
        route = GlobalRoute(gid_of(address), self.gid_indexes[IPV4])
        try:
            self.device.check_address(AddressVector(0, self.number, route=route))
        except VerbError:
            return False
        return True

    def resolve_address(self, address: IpAddress, timeout: int, done: GidCallback) -> None:
        if isinstance(address, IPv4Address) and self.is_neighbour(address):
            done(gid_of(address))
        else:
            done(ETIMEDOUT if is_port_address(address) else ENETUNREACH)

    def resolve_route(self, query: PathQuery, timeout: int, done: RecordCallback[PathRecord]) -> None:
        path = exact_path(
            service_id=query.service_id,
            sgid=query.sgid,
            dgid=query.dgid,
            pkey=self.pkey,
            flow_label=(FLOW_FACTOR * query.source_port + (query.service_id & PORT_MASK)) % FLOW_LABELS,
            hop_limit=HOP_LIMIT,
            traffic_class=query.tos or 0,
            mtu=MTU_CODES[self.device.query_port(self.number).active_mtu],
            lifetime=(query.ack_timeout - 1) % LIFETIME_CODES if query.ack_timeout else PACKET_LIFETIME,
        )
        done(path)

    def join(self, query: GroupQuery, member: RecordCallback[McMemberRecord]) -> Callable[[], None]:
        """Switches forward a group to the ports whose QPs attach to it, so leaving has nothing to do."""
        group = query.group.host
        if not isinstance(group, IPv4Address) or not group.is_multicast:
            raise invalid(f"{group} is no IPv4 multicast address, which RoCE v2 needs")
        member(McMemberRecord(mgid=gid_of(group), qkey=query.qkey, hop_limit=HOP_LIMIT))
        return lambda: None
