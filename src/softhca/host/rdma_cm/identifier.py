"""An rdma_cm id: it is bound, then listens, or resolves an address and a route. dialogue.py does the rest."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto
from errno import EADDRNOTAVAIL, ENODEV, errorcode
from random import randint
from socket import AF_INET, AF_INET6

from softhca.host.addresses import LOCALHOST, WIRE_NETWORK, IpAddress, from_wire, is_outside, to_wire
from softhca.host.ib_cm.connection import Connection
from softhca.host.ib_cm.lookup import Inquiry
from softhca.host.ib_cm.paths import path_back
from softhca.host.rdma_cm.abi import ConnectionParameters, EventKind, PortSpace
from softhca.host.rdma_cm.channel import CmEvent, EventChannel
from softhca.host.rdma_cm.dialogue import Dialogue, describe_request
from softhca.host.rdma_cm.endpoints import AF_IB, LOCALHOSTS, PORT_BITS, Endpoint
from softhca.host.rdma_cm.interface import Interface, PathQuery
from softhca.host.rdma_cm.multicast import Membership
from softhca.host.rdma_cm.stack import Stack
from softhca.verbs.errors import VerbError, invalid
from softhca.wire.cm import IpHeader, Transport
from softhca.wire.headers import GID_SIZE, MTU_BY_CODE, PSN_MASK
from softhca.wire.opcodes import Service
from softhca.wire.sa import PathRecord

MAX_BACKLOG = 1024
DATAGRAM_QKEY = 0x01234567


class Phase(Enum):
    IDLE = auto()
    BOUND = auto()
    LISTENING = auto()
    RESOLVING_ADDRESS = auto()
    ADDRESS_RESOLVED = auto()
    RESOLVING_ROUTE = auto()
    ROUTE_RESOLVED = auto()
    CONNECTING = auto()
    GONE = auto()


class Identifier:
    def __init__(self, stack: Stack, channel: EventChannel, space: int, service: Service) -> None:
        self.handle = stack.handles.take()
        self.stack = stack
        self.channel = channel
        self.space = space
        self.service = service
        self.user_handle = 0
        self.events_read = 0
        self.phase = Phase.IDLE
        self.source: Endpoint | None = None
        self.destination: Endpoint | None = None
        self.interface: Interface | None = None
        self.sgid = self.dgid = bytes(GID_SIZE)
        self.path: PathRecord | None = None
        self.dialogue: Dialogue | None = None
        self.memberships: dict[int, Membership] = {}
        self.backlog = 0  # how many more requests may wait unread
        self.own_qkey = 0
        self.starting_psn = randint(0, PSN_MASK)  # of what we receive
        self.tos: int | None = None
        self.ack_timeout: int | None = None
        self.reuses_address = False
        self.keeps_to_family: bool | None = None  # AFONLY; if it is not set, binding decides
        stack.identifiers[self.handle] = self
        channel.identifiers.add(self)

    def require(self, *phases: Phase) -> None:
        if self.phase not in phases:
            raise invalid(f"the id is {self.phase.name}, expected {' or '.join(one.name for one in phases)}")

    def require_interface(self) -> Interface:
        if self.interface is None:
            raise invalid("the id is bound to no device")
        return self.interface

    def post(self, kind: EventKind, status: int = 0, parameters: bytes = b"") -> None:
        """A new id has no name in its program until it is accepted, and that will fail soon enough."""
        if self.user_handle:
            self.channel.post(CmEvent(self, kind, status, parameters))

    def explain(self, kind: EventKind, reason: str) -> None:
        self.stack.explain(f"rdma_cm: {kind.name} for {self.destination}: {reason}")

    def fail(self, kind: EventKind, status: int, reason: str) -> None:
        self.explain(kind, reason)
        self.post(kind, status)

    @property
    def is_listening(self) -> bool:
        return self.phase is Phase.LISTENING

    @property
    def local_address(self) -> Endpoint | None:
        """Programs pass it on to their peers, to whom 127.0.0.1 would mean another node."""
        if self.source is not None and self.source.host == LOCALHOST and self.destination is None:
            return replace(self.source, host=self.stack.address)
        return self.source

    @property
    def qkey(self) -> int:
        is_ipoib = self.space == PortSpace.IPOIB
        return self.own_qkey or (self.require_interface().ipoib_qkey if is_ipoib else DATAGRAM_QKEY)

    @property
    def service_id(self) -> int:
        assert self.destination is not None
        return (self.destination.space or self.space) << PORT_BITS | self.destination.port

    def attach(self, interface: Interface, own: Endpoint) -> None:
        is_gid = own.family == AF_IB and interface.gid_index(own.host.packed) is not None
        self.interface, self.sgid = interface, own.host.packed if is_gid else interface.gid

    def bind(self, endpoint: Endpoint) -> None:
        self.require(Phase.IDLE)
        is_wildcard = self.stack.is_wildcard(endpoint.host)
        # sysfs names lo as the device's interface, so programs take its first address to be the device's.
        has_device = not is_wildcard or endpoint.host == LOCALHOST
        interface = self.stack.interface_for(endpoint) if has_device else None
        if interface is None and not is_wildcard:
            error = EADDRNOTAVAIL if self.stack.interfaces else ENODEV
            raise VerbError(error, f"no device has {endpoint.host}: this node is {self.stack.address}")
        if endpoint.space and endpoint.space != self.space:
            if self.space != PortSpace.IB or endpoint.space not in (PortSpace.TCP, PortSpace.UDP):
                raise invalid(f"the service ID is of port space {endpoint.space:#x}, not {self.space:#x}")
            self.space = endpoint.space
        if self.keeps_to_family is None:
            self.keeps_to_family = endpoint.family == AF_INET
        self.source = replace(endpoint, port=self.stack.claim_port(self, endpoint), space=self.space)
        if interface is not None:
            self.attach(interface, endpoint)
        self.phase = Phase.BOUND

    def set_reuse_address(self, reuses_address: bool) -> None:
        if not reuses_address:
            self.require(Phase.IDLE)
        elif self.is_listening:
            raise invalid("an id that listens cannot share its port")
        self.reuses_address = reuses_address

    def listen(self, backlog: int) -> None:
        if self.phase is Phase.IDLE:
            self.bind(Endpoint.anywhere(AF_INET))
        self.require(Phase.BOUND)
        assert self.source is not None
        self.stack.check_port(self, self.source, may_share=False)
        self.phase, self.reuses_address = Phase.LISTENING, False
        self.backlog = backlog if 0 < backlog < MAX_BACKLOG else MAX_BACKLOG

    def listens_for(self, interface: Interface, exchange: Connection | Inquiry, to: Endpoint | None) -> bool:
        if not self.is_listening or self.source is None:
            return False
        if isinstance(exchange, Inquiry) != (self.service is Service.UD):
            return False
        # A program that listens on a loopback address does not expect calls from the real network.
        if is_outside(self.stack.address) and self.stack.is_loopback(self.source.host):
            route = exchange.peer.route
            if route is None or interface.gid_index(route.dgid) is None:
                return False
        if self.source.family == AF_IB:
            return self.interface in (None, interface)
        if to is None or not self.stack.is_own(to.host):
            return False
        takes_both = (
            self.source.family == AF_INET6 and self.source.host.is_unspecified and not self.keeps_to_family
        )
        return to.family == self.source.family or takes_both

    def take_request(
        self, interface: Interface, exchange: Connection | Inquiry, ends: tuple[Endpoint, Endpoint] | None
    ) -> None:
        if not self.backlog or self.stack.handles.is_empty():
            exchange.end()  # with no REJ, so the peer tries again
            return
        assert self.source is not None
        self.backlog -= 1
        child = Identifier(self.stack, self.channel, self.space, self.service)
        child.tos, child.ack_timeout, child.phase = self.tos, self.ack_timeout, Phase.CONNECTING
        child.attach(interface, self.source)
        if isinstance(exchange, Connection):
            path = path_back(
                exchange.request, exchange.peer, interface.device.query_port(interface.number).lid
            )
            child.path, child.sgid, child.dgid = path, path.sgid, path.dgid
            child.service = Service[Transport(exchange.request.transport).name]
        private_data = exchange.request.private_data
        if ends is None or self.source.family == AF_IB:
            child.source = Endpoint.of_service(child.sgid, exchange.request.service_id)
            child.destination = Endpoint.of_service(child.dgid)
        else:
            show = to_wire if self.source.host in WIRE_NETWORK else from_wire
            child.destination, child.source = (replace(end, host=show(end.host)) for end in ends)
            private_data = private_data[IpHeader.SIZE :]
        child.dialogue = Dialogue(child, exchange)
        parameters = describe_request(exchange.request, private_data)
        self.channel.post(CmEvent(self, EventKind.CONNECT_REQUEST, 0, parameters, child))

    def resolve_address(self, source: Endpoint | None, destination: Endpoint, timeout: int) -> None:
        if self.phase is Phase.IDLE:
            self.bind(source or replace(Endpoint.anywhere(destination.family), space=destination.space))
        self.require(Phase.BOUND)
        assert self.source is not None
        if self.source.family != destination.family:
            raise invalid("the source and the destination are of different address families")
        if destination.host.is_unspecified:
            destination = replace(destination, host=LOCALHOSTS[destination.family != AF_INET])
        self.destination, self.phase = destination, Phase.RESOLVING_ADDRESS
        own = self.stack.interface_for(destination)
        interface = self.interface or own or self.stack.primary

        def found(outcome: bytes | int) -> None:
            if self.phase is Phase.RESOLVING_ADDRESS:
                self.address_resolved(interface, outcome)

        if interface is None or interface not in self.stack.interfaces:
            found(ENODEV)
        elif destination.family == AF_IB and destination.host not in LOCALHOSTS:
            found(destination.host.packed)
        elif own is not None:
            found(own.gid)
        else:
            self.interface = interface  # so that its removal ends the search
            self.stack.wake(destination.host)
            interface.resolve(to_wire(destination.host), timeout, found)

    def address_resolved(self, interface: Interface | None, outcome: bytes | int) -> None:
        assert self.source is not None
        assert self.destination is not None
        if isinstance(outcome, int):
            self.phase = Phase.BOUND
            self.fail(
                EventKind.ADDR_ERROR, -outcome, f"no node answers to that address ({errorcode[outcome]})"
            )
            return
        assert interface is not None
        self.attach(interface, self.source)
        if self.stack.is_wildcard(self.source.host):
            self.sgid = interface.gid_towards(outcome)
            self.source = replace(self.source, host=self.source_host_for(self.destination))
        self.dgid, self.phase = outcome, Phase.ADDRESS_RESOLVED
        self.post(EventKind.ADDR_RESOLVED)

    def source_host_for(self, destination: Endpoint) -> IpAddress:
        if destination.family == AF_IB:
            return Endpoint.of_service(self.sgid).host
        if self.stack.is_loopback(destination.host):
            return LOCALHOSTS[destination.family != AF_INET]
        return to_wire(self.stack.address) if destination.host in WIRE_NETWORK else self.stack.address

    def resolve_route(self, timeout: int) -> None:
        self.require(Phase.ADDRESS_RESOLVED)
        assert self.source is not None
        self.phase = Phase.RESOLVING_ROUTE
        query = PathQuery(self.sgid, self.dgid, self.service_id, self.source.port, self.tos, self.ack_timeout)
        self.require_interface().find_path(query, timeout, self.route_resolved)

    def route_resolved(self, outcome: PathRecord | int) -> None:
        if self.phase is not Phase.RESOLVING_ROUTE:
            return
        if isinstance(outcome, int):
            self.phase = Phase.ADDRESS_RESOLVED
            reason = f"no subnet administrator gave a path ({errorcode[outcome]})"
            self.fail(EventKind.ROUTE_ERROR, -outcome, reason)
        else:
            self.path, self.phase = outcome, Phase.ROUTE_RESOLVED
            self.post(EventKind.ROUTE_RESOLVED)

    def set_path(self, path: PathRecord) -> None:
        self.require(Phase.ADDRESS_RESOLVED)
        if path.mtu not in MTU_BY_CODE:
            raise invalid(f"the path's MTU code is {path.mtu}, expected 1 to {max(MTU_BY_CODE)}")
        self.phase = Phase.RESOLVING_ROUTE
        self.route_resolved(path)

    def connect(self, parameters: ConnectionParameters) -> None:
        self.require(Phase.ROUTE_RESOLVED)
        self.dialogue, self.phase = Dialogue.begin(self, parameters), Phase.CONNECTING

    def require_dialogue(self) -> Dialogue:
        self.require(Phase.CONNECTING)
        assert self.dialogue is not None
        return self.dialogue

    def release(self) -> None:
        """Lets go of all that it has on the fabric."""
        self.phase = Phase.GONE
        if self.dialogue is not None:
            self.dialogue.exchange.abandon()
        for membership in self.memberships.values():
            membership.leave()
        if self.source is not None:
            self.stack.release_port(self, self.source.port)
        self.dialogue = self.interface = None

    def lose_device(self) -> None:
        if any(event.child is self for event in self.channel.events):  # its program has not heard of it
            self.destroy()
        else:
            self.release()
            self.post(EventKind.DEVICE_REMOVAL)

    def destroy(self) -> None:
        self.release()
        for membership in list(self.memberships.values()):
            membership.destroy()
        for event in self.channel.withdraw(lambda event: self in (event.owner, event.child)):
            if event.child is self:
                event.owner.backlog += 1
            elif event.child is not None:
                event.child.destroy()
        self.channel.identifiers.remove(self)
        del self.stack.identifiers[self.handle]
        self.stack.handles.give_back(self.handle)

    def migrate(self, channel: EventChannel) -> None:
        """Its unread events go with it, and so do the new ids that they announce."""
        events = self.channel.withdraw(lambda event: event.owner is self)
        for moved in (self, *(event.child for event in events if event.child is not None)):
            moved.channel.identifiers.remove(moved)
            moved.channel = channel
            channel.identifiers.add(moved)
        for event in events:
            channel.post(event)
