"""A port of an adapter, seen as a network interface. A port has one more of these for each further partition.

They share the port's communication manager. Each turns a path record into the address that verbs take. How an
IP address becomes a global identifier (GID), a path or a multicast group depends on the link layer, so
infiniband.py and roce.py each have a subclass.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from ipaddress import IPv4Address
from typing import NamedTuple

from softhca.host.addresses import IpAddress
from softhca.host.ib_cm.manager import CommunicationManager
from softhca.host.ib_mad.port import MadPort
from softhca.host.rdma_cm.endpoints import Endpoint
from softhca.host.sa_client import RecordCallback
from softhca.mad.messages import MadAddress
from softhca.verbs import AddressVector, Event, PortState
from softhca.verbs.errors import invalid
from softhca.verbs.objects import Resource
from softhca.wire.headers import GSI_QPN, PKEY_FULL_MEMBER, PKEY_PARTITION
from softhca.wire.ipoib import BROADCAST_QKEY
from softhca.wire.route import GlobalRoute
from softhca.wire.sa import McMemberRecord, PathRecord

GidCallback = Callable[[bytes | int], None]
"""It is called with the GID, or with an errno."""


class PathQuery(NamedTuple):
    sgid: bytes
    dgid: bytes
    service_id: int
    source_port: int
    tos: int | None
    """The type of service, if the program has set that option."""
    ack_timeout: int | None


class GroupQuery(NamedTuple):
    group: Endpoint
    qkey: int
    is_send_only: bool
    is_ipoib: bool


class NetworkInterface(ABC):
    def __init__(self, port: MadPort, manager: CommunicationManager, partition: int | None = None) -> None:
        """`partition` is the key of a further partition. The port's own interface has none."""
        self.mad_port = port
        self.device = port.device
        self.number = port.number
        self.scheduler = port.scheduler
        self.place = port.dispatcher.place
        self.manager = manager
        self.partition = partition
        self.address: IPv4Address | None = None
        """A port without a cable has no IP address, and neither has one that has left the partition."""
        self.ipoib_qkey = BROADCAST_QKEY

    def close(self) -> None:
        if self.partition is None:
            self.manager.close()

    def resources(self) -> list[Resource]:
        """The verbs objects that the interface itself has created on the device."""
        return []

    def set_address(self, address: IPv4Address | None) -> None:
        self.address = address

    def describe_silence(self) -> str:
        """Says why an address could not be resolved."""
        return "no node answers to that address"

    def on_port_event(self, event: Event) -> None:  # noqa: B027
        """It must not call verbs, because a driver raises events in the middle of its work."""

    def is_usable(self) -> bool:
        return self.address is not None and self.device.query_port(self.number).state is PortState.ACTIVE

    def source_gid_for(self, dgid: bytes) -> bytes:
        """The source GID to use for a destination, if the program has not chosen one."""
        return self.gid

    def is_neighbour(self, address: IpAddress) -> bool:
        """Whether the port knows, without asking anyone, that packets can go to this address."""
        return False

    @property
    def pkey(self) -> int:
        """The partition key of the interface. For the port's own, it is the first in the port's table."""
        return self.partition or self.device.query_pkey(self.number, 0) | PKEY_FULL_MEMBER

    def find_pkey(self, pkey: int) -> int | None:
        """The index of a partition in the port's table."""
        for index in range(self.device.attributes.max_pkeys):
            if not (self.device.query_pkey(self.number, index) ^ pkey) & PKEY_PARTITION:
                return index
        return None

    def pkey_index(self, pkey: int) -> int:
        if (index := self.find_pkey(pkey)) is None:
            raise invalid(f"port {self.number} of {self.device.name} is not in partition {pkey:#06x}")
        return index

    def gid_index(self, gid: bytes) -> int | None:
        return self.device.find_gid(self.number, gid)

    def global_route(self, record: PathRecord | McMemberRecord, sgid: bytes, dgid: bytes) -> GlobalRoute:
        index = self.gid_index(sgid) or 0
        return GlobalRoute(dgid, index, record.flow_label, record.hop_limit, record.traffic_class)

    def address_vector(self, path: PathRecord) -> AddressVector:
        is_global = path.hop_limit > 0 or self.device.protocol(self.number).needs_grh
        path_bits = path.slid & (1 << self.device.query_port(self.number).lmc) - 1
        route = self.global_route(path, path.sgid, path.dgid) if is_global else None
        return AddressVector(path.dlid, self.number, path.sl, path_bits, path.rate, route)

    def group_address_vector(self, group: McMemberRecord) -> AddressVector:
        route = self.global_route(group, self.gid, group.mgid)
        return AddressVector(group.mlid, self.number, group.sl, 0, group.rate, route)

    def peer_cm_address(self, path: PathRecord) -> MadAddress:
        """The address of the communication manager at the far end of a path."""
        av = self.address_vector(path)
        self.device.check_address(av)
        peer = MadAddress(av.dlid, GSI_QPN)
        peer.sl, peer.path_bits, peer.pkey_index = av.sl, av.source_path_bits, self.pkey_index(path.pkey)
        peer.route = av.route
        return peer

    @property
    @abstractmethod
    def gid(self) -> bytes:
        """The GID that belongs to the interface's IP address."""

    @abstractmethod
    def resolve_address(self, address: IpAddress, timeout: int, done: GidCallback) -> None: ...

    @abstractmethod
    def resolve_route(self, query: PathQuery, timeout: int, done: RecordCallback[PathRecord]) -> None: ...

    @abstractmethod
    def join(self, query: GroupQuery, member: RecordCallback[McMemberRecord]) -> Callable[[], None]:
        """Joins a multicast group, and returns a function that leaves it."""
