"""A node's rdma_cm: its interfaces, who has which port, and which listener a request is for."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from errno import EADDRINUSE, EADDRNOTAVAIL
from ipaddress import IPv4Address
from random import randrange
from socket import AF_INET6
from typing import TYPE_CHECKING

from softhca.host.addresses import IpAddress, to_wire
from softhca.host.cm.endpoints import AF_IB, LOCALHOSTS, PORT_BITS, PORT_MASK, Endpoint, read_ip_header
from softhca.host.cm.infiniband import InfinibandInterface
from softhca.host.cm.interface import Interface
from softhca.host.cm.roce import RoceInterface
from softhca.host.mad.port import MadPort
from softhca.management.cm.connection import Connection
from softhca.management.cm.lookup import Inquiry
from softhca.scheduler import Scheduler, Timer
from softhca.transport.codes import Event
from softhca.verbs.device import Device
from softhca.verbs.errors import VerbError
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import Resource
from softhca.wire.cm import Reason, SidrRep, SidrStatus

if TYPE_CHECKING:
    from softhca.host.cm.identifier import Identifier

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

    def is_own(self, host: IpAddress) -> bool:
        return host in LOCALHOSTS or to_wire(host) == to_wire(self.address)

    def interface_for(self, endpoint: Endpoint) -> Interface | None:
        """The one that has an address, if any."""
        if endpoint.family == AF_IB and endpoint.host not in LOCALHOSTS:
            gid = endpoint.host.packed
            return next((one for one in self.interfaces if one.gid_index(gid) is not None), None)
        return self.primary if self.is_own(endpoint.host) else None

    def claim_port(self, identifier: Identifier, endpoint: Endpoint) -> int:
        port = endpoint.port or self.free_port(identifier.space)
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
        """All of a node's addresses are one, so only the family can keep two users of a port apart."""
        for other in self.bindings.get((identifier.space, endpoint.port), ()):
            assert other.source is not None
            are_apart = other.source.family != endpoint.family and all(
                one.keeps_to_family or family != AF_INET6
                for one, family in ((identifier, endpoint.family), (other, other.source.family))
            )
            if other is not identifier and not are_apart and not (may_share and other.reuses_address):
                raise VerbError(EADDRINUSE, f"port {endpoint.port} is in use on this node")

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
