"""A node's rdma_cm: its interfaces, who has which port, and which listener a request is for."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from errno import EACCES, EADDRINUSE, EADDRNOTAVAIL
from ipaddress import IPv4Address
from random import randrange
from typing import TYPE_CHECKING

from softhca.host.addresses import LOOPBACK_NETWORK, NODE_NETWORK, IpAddress, to_wire
from softhca.host.capabilities import Capability, require_capability
from softhca.host.ib_cm.connection import Connection
from softhca.host.ib_cm.lookup import Inquiry
from softhca.host.ib_mad.port import MadPort
from softhca.host.rdma_cm.endpoints import AF_IB, LOCALHOSTS, PORT_BITS, PORT_MASK, Endpoint, read_ip_header
from softhca.host.rdma_cm.infiniband import InfinibandInterface
from softhca.host.rdma_cm.interface import Interface
from softhca.host.rdma_cm.roce import RoceInterface
from softhca.scheduler import Scheduler, Timer
from softhca.verbs import Event
from softhca.verbs.device import Device
from softhca.verbs.errors import VerbError
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import Resource
from softhca.wire.cm import Reason, SidrRep, SidrStatus

if TYPE_CHECKING:
    from softhca.host.rdma_cm.identifier import Identifier

PRIVILEGED_PORTS = range(1, 1024)
EPHEMERAL_PORTS = range(32768, 61000)
MAX_HANDLES = 1 << 16  # librdmacm's table of ids has no more
ENDS_MEMBERSHIPS = (Event.PORT_ERR, Event.LID_CHANGE, Event.SM_CHANGE, Event.CLIENT_REREGISTER)


class Stack:
    def __init__(
        self,
        address: IPv4Address,
        scheduler: Scheduler,
        explain: Callable[[str], None],
        wake: Callable[[IpAddress], None],
    ) -> None:
        """`wake` starts the stack of the node with an address: a real one would be running already."""
        self.address = address
        self.scheduler = scheduler
        self.explain = explain
        self.wake = wake
        self.interfaces: list[Interface] = []
        self.primary: Interface | None = None
        """The one that has the node's address."""
        self.handles = NumberPool(0, MAX_HANDLES)
        self.identifiers: dict[int, Identifier] = {}
        self.bindings: dict[tuple[int, int], list[Identifier]] = {}  # by port space and port
        self.review = Timer(scheduler, self.choose_primary)

    def add_device(self, device: Device, ports: Iterable[MadPort]) -> None:
        for port in ports:
            kind = InfinibandInterface if device.protocol(port.number).has_sa else RoceInterface
            self.interfaces.append(kind(port, self.offer))
        device.listeners.append(lambda event, port: self.notice(device, event, port))
        self.choose_primary()

    def remove_device(self, device: Device) -> None:
        for identifier in list(self.identifiers.values()):
            if identifier.interface is not None and identifier.interface.device is device:
                identifier.lose_device()
        for interface in [one for one in self.interfaces if one.device is device]:
            self.interfaces.remove(interface)
            interface.close()
        self.choose_primary()

    def resources(self, device: Device) -> list[Resource]:
        return [resource for one in self.interfaces if one.device is device for resource in one.resources()]

    def describe(self) -> dict[str, object]:
        listeners = [
            {"port": port, "pid": one.channel.pid}
            for (_, port), users in self.bindings.items()
            for one in users
            if one.is_listening
        ]
        exchanges = sum(len(one.manager.exchanges) for one in self.interfaces)
        return {"ids": len(self.identifiers), "connections": exchanges, "listeners": listeners}

    def notice(self, device: Device, event: Event, port: int) -> None:
        """A driver raises events in the middle of its work, so verbs must wait."""
        for one in self.interfaces:
            is_reset = (one.device, one.number) == (device, port) and event in ENDS_MEMBERSHIPS
            if is_reset and isinstance(one, InfinibandInterface):
                one.has_lost_groups = True
        self.review.start(0)

    def choose_primary(self) -> None:
        usable = (one for one in self.interfaces if one.is_usable())
        self.primary = next(usable, self.interfaces[0] if self.interfaces else None)
        for one in self.interfaces:
            one.set_address(to_wire(self.address) if one is self.primary else None)

    def is_loopback(self, host: IpAddress) -> bool:
        """To Linux, all of 127.0.0.0/8 is the caller's own host. Here, a part of it names nodes."""
        if host in LOCALHOSTS:
            return True
        if host not in LOOPBACK_NETWORK or host in NODE_NETWORK:
            return False
        # Fabrics on one machine that use --listen reach each other at loopback addresses.
        return not (self.address.is_loopback and self.primary is not None and self.primary.is_neighbour(host))

    def is_wildcard(self, host: IpAddress) -> bool:
        """Linux binds an id to a loopback address as it does to 0.0.0.0: to all addresses and no device."""
        return host.is_unspecified or self.is_loopback(host)

    def is_own(self, host: IpAddress) -> bool:
        return self.is_loopback(host) or to_wire(host) == to_wire(self.address)

    def interface_for(self, endpoint: Endpoint) -> Interface | None:
        """The one that has an address, if any."""
        if endpoint.family == AF_IB and endpoint.host not in LOCALHOSTS:
            gid = endpoint.host.packed
            return next((one for one in self.interfaces if one.gid_index(gid) is not None), None)
        return self.primary if self.is_own(endpoint.host) else None

    def claim_port(self, identifier: Identifier, endpoint: Endpoint) -> int:
        port = endpoint.port or self.free_port(identifier.space)
        if port in PRIVILEGED_PORTS:
            require_capability(identifier.channel.pid, Capability.NET_BIND_SERVICE, EACCES, f"port {port}")
        self.check_port(identifier, replace(endpoint, port=port), identifier.reuses_address)
        self.bindings.setdefault((identifier.space, port), []).append(identifier)
        return port

    def free_port(self, space: int) -> int:
        start = randrange(len(EPHEMERAL_PORTS))
        for step in range(len(EPHEMERAL_PORTS)):
            if (space, port := EPHEMERAL_PORTS[start - step]) not in self.bindings:
                return port
        raise VerbError(EADDRNOTAVAIL, "every ephemeral port of this node is in use")

    def check_port(self, identifier: Identifier, endpoint: Endpoint, may_share: bool) -> None:
        for other in self.bindings.get((identifier.space, endpoint.port), ()):
            assert other.source is not None
            if other is identifier or (may_share and other.reuses_address):
                continue
            is_same_family = other.source.family == endpoint.family
            if not is_same_family and identifier.keeps_to_family and other.keeps_to_family:
                continue
            reason = f"port {endpoint.port} is in use on this node"
            if self.is_wildcard(endpoint.host) or self.is_wildcard(other.source.host):
                raise VerbError(EADDRNOTAVAIL, reason)
            if is_same_family and to_wire(endpoint.host) == to_wire(other.source.host):
                raise VerbError(EADDRINUSE, reason)

    def release_port(self, identifier: Identifier, port: int) -> None:
        users = self.bindings.get((identifier.space, port), [])
        if identifier in users:
            users.remove(identifier)
            if not users:
                del self.bindings[identifier.space, port]

    def offer(self, interface: Interface, exchange: Connection | Inquiry) -> None:
        request = exchange.request
        if isinstance(exchange, Connection) and interface.gid_index(exchange.request.path.remote_gid) is None:
            exchange.reject(Reason.INVALID_GID)
            return
        port = request.service_id & PORT_MASK
        ends = read_ip_header(request.private_data, port)
        for listener in self.bindings.get((request.service_id >> PORT_BITS, port), ()):
            if listener.listens_for(interface, exchange, None if ends is None else ends[1]):
                listener.take_request(interface, exchange, ends)
                return
        if isinstance(exchange, Connection):
            exchange.reject(Reason.INVALID_SERVICE_ID)
        else:
            exchange.answer(SidrRep(outcome=SidrStatus.UNSUPPORTED))
