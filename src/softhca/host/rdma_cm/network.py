"""A node's IP addresses and its interfaces: which addresses are its own, and which interface has them."""

from collections.abc import Callable
from ipaddress import IPv4Address

from softhca.host.addresses import LOOPBACK_NETWORK, NODE_NETWORK, IpAddress, to_wire
from softhca.host.rdma_cm.endpoints import AF_IB, LOCALHOSTS, Endpoint
from softhca.host.rdma_cm.interface import NetworkInterface


class NodeNetwork:
    def __init__(self, address: IPv4Address, wake: Callable[[IpAddress], None]) -> None:
        self.address = address
        self.wake = wake
        """Starts rdma_cm on the node that has an address. On a real node it would be running already."""
        self.interfaces: list[NetworkInterface] = []
        self.primary: NetworkInterface | None = None
        """The interface that has the node's address."""

    def choose_primary(self) -> None:
        """Gives the node's address to the first usable interface, or else to the first one of all."""
        usable = (interface for interface in self.interfaces if interface.is_usable())
        self.primary = next(usable, self.interfaces[0] if self.interfaces else None)
        for interface in self.interfaces:
            interface.set_address(to_wire(self.address) if interface is self.primary else None)

    def is_loopback(self, host: IpAddress) -> bool:
        """To Linux, all of 127.0.0.0/8 is the caller's own host. Here, a part of that range names nodes."""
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

    def interface_for(self, endpoint: Endpoint) -> NetworkInterface | None:
        """The interface that has the endpoint's address, or None if it is not an address of this node."""
        if endpoint.family == AF_IB and endpoint.host not in LOCALHOSTS:
            gid = endpoint.host.packed
            return next((one for one in self.interfaces if one.gid_index(gid) is not None), None)
        return self.primary if self.is_own(endpoint.host) else None
