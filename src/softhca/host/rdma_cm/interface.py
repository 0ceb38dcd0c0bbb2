"""A port of an adapter, seen as a network interface that can have the node's IP address.

It has the port's communication manager, and it turns a path record into the address that verbs take. How an
IP address becomes a global identifier (GID), a path or a multicast group depends on the link layer, so
infiniband.py and roce.py each have a subclass.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from random import getrandbits
from typing import NamedTuple

from softhca.host.addresses import IpAddress
from softhca.host.ib_cm.manager import CommunicationManager, PassiveId
from softhca.host.ib_mad.port import MadPort
from softhca.host.rdma_cm.endpoints import Endpoint
from softhca.host.sa_client import RecordCallback
from softhca.mad.messages import MadAddress
from softhca.verbs import AddressVector, Event
from softhca.verbs.errors import invalid
from softhca.verbs.objects import Resource
from softhca.wire.cm import CmMessage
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
    def __init__(self, port: MadPort, on_request: Callable[["NetworkInterface", PassiveId], None]) -> None:
        self.device = port.device
        self.number = port.number
        self.scheduler = port.scheduler
        self.place = port.dispatcher.place
        self.manager = CommunicationManager(
            port.dispatcher,
            self.device.attributes.node_guid,
            getrandbits(CmMessage.local_id.width),
            partial(on_request, self),
        )
        self.ipoib_qkey = BROADCAST_QKEY

    def close(self) -> None:
        self.manager.close()

    def resources(self) -> list[Resource]:
        """The verbs objects that the interface itself has created on the device."""
        return []

    def set_address(self, address: IpAddress | None) -> None:  # noqa: B027
        """Gives the interface the node's address, or with None takes it away. Only one interface has it."""

    def on_port_event(self, event: Event) -> None:  # noqa: B027
        """It must not call verbs, because a driver raises events in the middle of its work."""

    def source_gid_for(self, dgid: bytes) -> bytes:
        """The source GID to use for a destination, if the program has not chosen one."""
        return self.gid

    def is_neighbour(self, address: IpAddress) -> bool:
        """Whether the port knows, without asking anyone, that packets can go to this address."""
        return False

    @property
    def pkey(self) -> int:
        """The partition key of the interface, which is the first in the port's table."""
        return self.device.query_pkey(self.number, 0) | PKEY_FULL_MEMBER

    def pkey_index(self, pkey: int) -> int:
        for index in range(self.device.attributes.max_pkeys):
            if not (self.device.query_pkey(self.number, index) ^ pkey) & PKEY_PARTITION:
                return index
        raise invalid(f"port {self.number} of {self.device.name} is not in partition {pkey:#06x}")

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
        """The GID that belongs to the node's IP address."""

    @abstractmethod
    def is_usable(self) -> bool:
        """Whether the port is in a state in which it could have the node's address."""

    @abstractmethod
    def resolve_address(self, address: IpAddress, timeout: int, done: GidCallback) -> None: ...

    @abstractmethod
    def resolve_route(self, query: PathQuery, timeout: int, done: RecordCallback[PathRecord]) -> None: ...

    @abstractmethod
    def join(self, query: GroupQuery, member: RecordCallback[McMemberRecord]) -> Callable[[], None]:
        """Joins a multicast group, and returns a function that leaves it."""
