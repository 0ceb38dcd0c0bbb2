"""An rdma_cm id, which is to rdma_cm what a socket is to TCP, and its steps before it connects.

    server:  IDLE --bind--> ADDR_BOUND --listen--> LISTEN
    client:  IDLE --bind--> ADDR_BOUND --resolve_address--> ADDR_QUERY --> ADDR_RESOLVED
                  --resolve_route--> ROUTE_QUERY --> ROUTE_RESOLVED --connect (handshake.py)--> CONNECT

An id that is not bound yet binds itself when it listens or resolves an address. A query that fails takes the
id back to the state before it. The id that a listener gets for a request begins in the state CONNECT. From
then on, the id of the communication manager (CM) keeps the state of the connection.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from errno import EADDRNOTAVAIL, ENODEV, ETIMEDOUT, errorcode
from functools import partial
from random import randint
from socket import AF_INET

from softhca.host.addresses import IpAddress, RdmaPeer
from softhca.host.ib_cm.base import BaseCmId
from softhca.host.ib_cm.connection import IbCmId
from softhca.host.rdma_cm.abi import PortSpace, RdmaCmEventType
from softhca.host.rdma_cm.channel import RdmaCmEvent, RdmaEventChannel, UcmObject
from softhca.host.rdma_cm.endpoints import AF_IB, LOCALHOSTS, PORT_BITS, Endpoint
from softhca.host.rdma_cm.interface import NetworkInterface, PathQuery
from softhca.host.rdma_cm.network import NodeNetwork
from softhca.host.rdma_cm.port_table import PortTable
from softhca.verbs.errors import VerbError, invalid
from softhca.wire.headers import GID_SIZE, MTU_BY_CODE, PSN_MASK
from softhca.wire.opcodes import Service
from softhca.wire.sa import PathRecord

MAX_BACKLOG = 1024
DATAGRAM_QKEY = 0x01234567  # The queue key (Q_Key) of datagram ids, which librdmacm calls RDMA_UDP_QKEY.


class RdmaCmState(Enum):
    """The names are those of Linux's `enum rdma_cm_state`."""

    IDLE = auto()
    ADDR_BOUND = auto()
    LISTEN = auto()
    ADDR_QUERY = auto()
    ADDR_RESOLVED = auto()
    ROUTE_QUERY = auto()
    ROUTE_RESOLVED = auto()
    CONNECT = auto()
    DEVICE_REMOVAL = auto()
    DESTROYING = auto()


def localhost_of(family: int) -> IpAddress:
    ipv4, ipv6 = LOCALHOSTS
    return ipv4 if family == AF_INET else ipv6


class RdmaCmId(UcmObject):
    def __init__(
        self,
        handle: int,
        channel: RdmaEventChannel[RdmaCmId],
        space: int,
        service: Service,
        network: NodeNetwork,
        ports: PortTable[RdmaCmId],
        explain: Callable[[str], None],
    ) -> None:
        super().__init__(handle, user_handle=0)
        self.channel = channel
        self.space = space
        self.service = service
        self.network = network
        self.ports = ports
        self.explain = explain
        self.state = RdmaCmState.IDLE
        self.source: Endpoint | None = None
        self.destination: Endpoint | None = None
        self.interface: NetworkInterface | None = None
        self.peer: RdmaPeer | None = None
        """Where the destination is, unless it is this node or a GID."""
        self.sgid = self.dgid = bytes(GID_SIZE)
        """The global identifiers (GIDs) of the source and of the destination."""
        self.path: PathRecord | None = None
        self.ib_id: BaseCmId | None = None
        """The CM's id for the connection, or for a datagram id's service ID resolution."""
        self.backlog = 0
        """For a listener, how many more requests may wait in the channel unread."""
        self.chosen_qkey = 0
        """The Q_Key that the program or its peer has given, or 0 for that of the port space."""
        self.starting_psn = randint(0, PSN_MASK)
        """The first packet sequence number that our queue pair will expect to receive."""
        # The options of `rdma_set_option`
        self.tos: int | None = None
        self.ack_timeout: int | None = None
        self.reuses_address = False
        self.is_af_only: bool | None = None
        """Whether it is for its own address family only. If the program does not say, `bind` decides."""

    def require(self, *states: RdmaCmState) -> None:
        if self.state not in states:
            raise invalid(f"the id is {self.state.name}, expected {' or '.join(one.name for one in states)}")

    def require_interface(self) -> NetworkInterface:
        if self.interface is None:
            raise invalid("the id is bound to no device")
        return self.interface

    def require_connection(self) -> IbCmId:
        self.require(RdmaCmState.CONNECT)
        if not isinstance(self.ib_id, IbCmId):
            raise invalid("a datagram id has no connection")
        return self.ib_id

    def addresses_for_peer(self) -> tuple[Endpoint, Endpoint]:
        """The source and the destination of a request, in a form that its receiver knows."""
        assert self.source is not None
        assert self.destination is not None
        if self.peer is None or self.peer.knows_node_addresses:
            return self.source, self.destination
        source = replace(self.source, host=self.network.port_address(self.source.host))
        return source, replace(self.destination, host=self.peer.port_address)

    @property
    def qkey(self) -> int:
        is_ipoib = self.space == PortSpace.IPOIB
        return self.chosen_qkey or (self.require_interface().ipoib_qkey if is_ipoib else DATAGRAM_QKEY)

    @property
    def service_id(self) -> int:
        """The name of the destination's service in a request: its port space, and then its port number."""
        assert self.destination is not None
        return (self.destination.space or self.space) << PORT_BITS | self.destination.port

    # Events

    def post(self, event_type: RdmaCmEventType, status: int = 0, parameters: bytes = b"") -> None:
        """The id of a request has no user handle until it is accepted, so no event could name it until then.

        Such an event is dropped. The program learns of the failure when it tries to accept.
        """
        if self.user_handle:
            self.channel.post(RdmaCmEvent(self, event_type, status, parameters))

    def explain_event(self, event_type: RdmaCmEventType, reason: str) -> None:
        self.explain(f"rdma_cm: {event_type.name} for {self.destination}: {reason}")

    def post_failure(self, event_type: RdmaCmEventType, errno: int, reason: str) -> None:
        self.explain_event(event_type, reason)
        self.post(event_type, -errno)

    # Binding and listening

    def attach(self, interface: NetworkInterface, source: Endpoint) -> None:
        is_gid = source.family == AF_IB and interface.gid_index(source.host.packed) is not None
        self.interface, self.sgid = interface, source.host.packed if is_gid else interface.gid

    def bind(self, endpoint: Endpoint) -> None:
        self.require(RdmaCmState.IDLE)
        is_wildcard = self.network.is_wildcard(endpoint.host)
        interface = None if is_wildcard else self.network.interface_for(endpoint)
        if interface is None and not is_wildcard:
            error = EADDRNOTAVAIL if self.network.interfaces else ENODEV
            raise VerbError(error, f"no device has {endpoint.host}: this node is {self.network.address}")
        if endpoint.space and endpoint.space != self.space:
            if self.space != PortSpace.IB or endpoint.space not in (PortSpace.TCP, PortSpace.UDP):
                raise invalid(f"the service ID is of port space {endpoint.space:#x}, not {self.space:#x}")
            self.space = endpoint.space
        if self.is_af_only is None:
            self.is_af_only = endpoint.family == AF_INET
        port = self.ports.bind(self, endpoint, self.channel.pid)
        self.source = replace(endpoint, port=port, space=self.space)
        if interface is not None:
            self.attach(interface, endpoint)
        self.state = RdmaCmState.ADDR_BOUND

    def set_reuse_address(self, reuses_address: bool) -> None:
        if not reuses_address:
            self.require(RdmaCmState.IDLE)
        elif self.state is RdmaCmState.LISTEN:
            raise invalid("an id that listens cannot share its port")
        self.reuses_address = reuses_address

    def listen(self, backlog: int) -> None:
        if self.state is RdmaCmState.IDLE:
            self.bind(Endpoint.wildcard(AF_INET))
        self.require(RdmaCmState.ADDR_BOUND)
        assert self.source is not None
        self.ports.check_conflicts(self, self.source, may_share=False)
        self.state, self.reuses_address = RdmaCmState.LISTEN, False
        self.backlog = backlog if 0 < backlog < MAX_BACKLOG else MAX_BACKLOG

    # From an IP address to a GID

    def resolve_address(self, source: Endpoint | None, destination: Endpoint, timeout: int) -> None:
        if self.state is RdmaCmState.IDLE:
            self.bind(source or replace(Endpoint.wildcard(destination.family), space=destination.space))
        self.require(RdmaCmState.ADDR_BOUND)
        assert self.source is not None
        if self.source.family != destination.family:
            raise invalid("the source and the destination are of different address families")
        if destination.host.is_unspecified:
            destination = replace(destination, host=localhost_of(destination.family))
        self.destination, self.state = destination, RdmaCmState.ADDR_QUERY
        local_target = self.network.interface_for(destination)
        self.peer = (
            None if local_target or destination.family == AF_IB else self.network.wake(destination.host)
        )
        target = destination.host if self.peer is None else self.peer.port_address
        interface = self.interface or local_target or self.network.route_to(target)
        done = partial(self.on_address_resolved, interface)
        if interface is None or interface not in self.network.interfaces:
            done(ENODEV)
        elif destination.family == AF_IB and destination.host not in LOCALHOSTS:
            done(destination.host.packed)  # The address is a GID already.
        elif local_target is not None:
            done(local_target.gid)
        else:
            self.interface = interface  # If its device is removed during the query, the id must hear of it.
            interface.resolve_address(target, timeout, done)

    def on_address_resolved(self, interface: NetworkInterface | None, outcome: bytes | int) -> None:
        if self.state is not RdmaCmState.ADDR_QUERY:
            return
        assert self.source is not None
        assert self.destination is not None
        if isinstance(outcome, int):
            self.state = RdmaCmState.ADDR_BOUND
            if self.network.is_wildcard(self.source.host):  # The next destination may need another interface.
                self.interface = None
            reason = (
                interface.describe_silence()
                if interface and outcome == ETIMEDOUT
                else "no port leads to that address"
            )
            self.post_failure(RdmaCmEventType.ADDR_ERROR, outcome, f"{reason} ({errorcode[outcome]})")
            return
        assert interface is not None
        self.attach(interface, self.source)
        if self.network.is_wildcard(self.source.host):
            self.sgid = interface.source_gid_for(outcome)
            self.source = replace(self.source, host=self.source_host_for(self.destination, interface))
        self.dgid, self.state = outcome, RdmaCmState.ADDR_RESOLVED
        self.post(RdmaCmEventType.ADDR_RESOLVED)

    def source_host_for(self, destination: Endpoint, interface: NetworkInterface) -> IpAddress:
        """Replaces a wildcard source with the node's address that is of the same kind as the destination."""
        if destination.family == AF_IB:
            return Endpoint.from_gid(self.sgid).host
        if self.network.is_loopback(destination.host):
            return localhost_of(destination.family)
        if self.network.node.book.node_number(destination.host) is None and interface.address is not None:
            return interface.address
        return self.network.address

    # From a GID to a path

    def resolve_route(self, timeout: int) -> None:
        self.require(RdmaCmState.ADDR_RESOLVED)
        assert self.source is not None
        self.state = RdmaCmState.ROUTE_QUERY
        query = PathQuery(self.sgid, self.dgid, self.service_id, self.source.port, self.tos, self.ack_timeout)
        self.require_interface().resolve_route(query, timeout, self.on_route_resolved)

    def on_route_resolved(self, outcome: PathRecord | int) -> None:
        if self.state is not RdmaCmState.ROUTE_QUERY:
            return
        if isinstance(outcome, int):
            self.state = RdmaCmState.ADDR_RESOLVED
            reason = f"no subnet administrator gave a path ({errorcode[outcome]})"
            self.post_failure(RdmaCmEventType.ROUTE_ERROR, outcome, reason)
        else:
            self.path, self.state = outcome, RdmaCmState.ROUTE_RESOLVED
            self.post(RdmaCmEventType.ROUTE_RESOLVED)

    def set_path(self, path: PathRecord) -> None:
        """Takes a path that the program has found by itself, in place of `resolve_route`."""
        self.require(RdmaCmState.ADDR_RESOLVED)
        if path.mtu not in MTU_BY_CODE:
            raise invalid(f"the path's MTU code is {path.mtu}, expected 1 to {max(MTU_BY_CODE)}")
        self.state = RdmaCmState.ROUTE_QUERY
        self.on_route_resolved(path)

    # The end

    def release(self, final_state: RdmaCmState) -> None:
        """Ends the id's connection, and gives up its port number and its interface."""
        self.state = final_state
        if self.ib_id is not None:
            self.ib_id.destroy()
        self.ports.unbind(self)
        self.ib_id = self.interface = None
