"""A port as rdma_cm uses it. How addresses, paths and groups are found depends on its link layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from random import getrandbits
from typing import NamedTuple

from softhca.host.addresses import IpAddress
from softhca.host.ib_cm.connection import Connection
from softhca.host.ib_cm.lookup import Inquiry
from softhca.host.ib_cm.manager import CommunicationManager
from softhca.host.ib_mad.port import MadPort
from softhca.host.rdma_cm.endpoints import Endpoint
from softhca.host.sa_client import RecordCallback
from softhca.mad.messages import MadAddress
from softhca.verbs import AddressVector
from softhca.verbs.errors import invalid
from softhca.verbs.objects import Resource
from softhca.wire.cm import Message
from softhca.wire.headers import GSI_QPN, PKEY_FULL_MEMBER, PKEY_PARTITION
from softhca.wire.ipoib import BROADCAST_QKEY
from softhca.wire.route import GlobalRoute
from softhca.wire.sa import McMemberRecord, PathRecord

Found = Callable[[bytes | int], None]
"""Takes a GID, or an errno."""


class PathQuery(NamedTuple):
    sgid: bytes
    dgid: bytes
    service_id: int
    source_port: int
    tos: int | None
    ack_timeout: int | None


class GroupQuery(NamedTuple):
    group: Endpoint
    qkey: int
    is_send_only: bool
    is_ipoib: bool


class Interface(ABC):
    def __init__(self, port: MadPort, offer: Callable[["Interface", Connection | Inquiry], None]) -> None:
        self.device = port.device
        self.number = port.number
        self.scheduler = port.scheduler
        self.manager = CommunicationManager(
            port.dispatcher,
            self.device.attributes.node_guid,
            getrandbits(Message.local_id.width),
            lambda exchange: offer(self, exchange),
        )
        self.ipoib_qkey = BROADCAST_QKEY

    def close(self) -> None:
        self.manager.close()

    def resources(self) -> list[Resource]:
        """What it holds on the device."""
        return []

    def set_address(self, address: IpAddress | None) -> None:  # noqa: B027
        """One interface of a node has the node's address."""

    def gid_towards(self, dgid: bytes) -> bytes:
        """The source for a destination, if the program has not chosen one."""
        return self.gid

    def is_neighbour(self, address: IpAddress) -> bool:
        """Whether the port knows, without asking anyone, that packets can go to this address."""
        return False

    @property
    def pkey(self) -> int:
        return self.device.query_pkey(self.number, 0) | PKEY_FULL_MEMBER

    def pkey_index(self, pkey: int) -> int:
        for index in range(self.device.attributes.max_pkeys):
            if not (self.device.query_pkey(self.number, index) ^ pkey) & PKEY_PARTITION:
                return index
        raise invalid(f"port {self.number} of {self.device.name} is not in partition {pkey:#06x}")

    def gid_index(self, gid: bytes) -> int | None:
        return self.device.find_gid(self.number, gid)

    def route(self, record: PathRecord | McMemberRecord, sgid: bytes, dgid: bytes) -> GlobalRoute:
        index = self.gid_index(sgid) or 0
        return GlobalRoute(dgid, index, record.flow_label, record.hop_limit, record.traffic_class)

    def address_vector(self, path: PathRecord) -> AddressVector:
        is_global = path.hop_limit > 0 or self.device.protocol(self.number).needs_grh
        path_bits = path.slid & (1 << self.device.query_port(self.number).lmc) - 1
        route = self.route(path, path.sgid, path.dgid) if is_global else None
        return AddressVector(path.dlid, self.number, path.sl, path_bits, path.rate, route)

    def group_vector(self, group: McMemberRecord) -> AddressVector:
        route = self.route(group, self.gid, group.mgid)
        return AddressVector(group.mlid, self.number, group.sl, 0, group.rate, route)

    def manager_at(self, path: PathRecord) -> MadAddress:
        """Where the communication manager at the far end of a path is."""
        av = self.address_vector(path)
        self.device.check_address(av)
        peer = MadAddress(av.dlid, GSI_QPN)
        peer.sl, peer.path_bits, peer.pkey_index = av.sl, av.source_path_bits, self.pkey_index(path.pkey)
        peer.route = av.route
        return peer

    @property
    @abstractmethod
    def gid(self) -> bytes:
        """The one that goes with the node's address."""

    @abstractmethod
    def is_usable(self) -> bool:
        """Whether it could carry the node's address now."""

    @abstractmethod
    def resolve(self, address: IpAddress, timeout: int, found: Found) -> None: ...

    @abstractmethod
    def find_path(self, query: PathQuery, timeout: int, done: RecordCallback[PathRecord]) -> None: ...

    @abstractmethod
    def join(self, query: GroupQuery, member: RecordCallback[McMemberRecord]) -> Callable[[], None]:
        """Returns the way to leave."""
