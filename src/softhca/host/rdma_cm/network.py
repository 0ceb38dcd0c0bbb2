"""Which IP addresses are a node's own, and which interface has each, as rdma_cm needs to know it.

Besides the addresses of its ports, a node has a node address (see softhca/host/addresses.py). On a real
cluster that one would be of no use to rdma_cm. Here it stands for the node's first port that works, so that
programs can use one address, or the node's name, both for rdma_cm and for TCP.
"""

from collections.abc import Callable

from softhca.host.addresses import LOOPBACK_NETWORK, IpAddress, RdmaPeer
from softhca.host.network.interfaces import Interface, NodeInterfaces
from softhca.host.rdma_cm.endpoints import AF_IB, LOCALHOSTS, Endpoint
from softhca.host.rdma_cm.interface import NetworkInterface


class NodeNetwork:
    def __init__(self, node: NodeInterfaces, wake: Callable[[IpAddress], RdmaPeer]) -> None:
        self.node = node
        self.address = node.address
        self.wake = wake
        """Starts rdma_cm on the node that has an address. On a real node it would be running already."""
        self.interfaces: list[NetworkInterface] = []
        self.primary: NetworkInterface | None = None
        """The interface for which the node address stands."""

    @property
    def ports(self) -> list[NetworkInterface]:
        """The interfaces of the ports themselves, without those of further partitions."""
        return [interface for interface in self.interfaces if interface.partition is None]

    def find(self, described: Interface) -> NetworkInterface | None:
        place = (described.device, described.port, described.parent and described.pkey)
        return next(
            (one for one in self.interfaces if (one.device, one.number, one.partition) == place), None
        )

    def refresh(self) -> None:
        """Brings the interfaces and their addresses in step with the node's, and chooses the primary one."""
        addresses = {}
        for described in self.node.of_adapters:
            parent = described.parent and self.find(described.parent)
            if parent and not self.find(described):
                self.interfaces.append(type(parent)(parent.mad_port, parent.manager, described.pkey))
            addresses[self.find(described)] = described.address.ip
        for interface in self.interfaces:
            interface.set_address(addresses.get(interface))

        def preference(port: NetworkInterface) -> tuple[bool, bool, bool]:
            return port.address == self.address, port.is_usable(), port.address is not None

        self.primary = max(self.ports, key=preference, default=None)

    def is_loopback(self, host: IpAddress) -> bool:
        """To Linux, all of 127.0.0.0/8 is the caller's own host. Here, a part of that range names nodes."""
        if host in LOCALHOSTS:
            return True
        if host not in LOOPBACK_NETWORK or self.node.book.node_number(host) is not None:
            return False
        # Fabrics on one machine that use --listen reach each other at loopback addresses.
        return not (self.address.is_loopback and self.primary is not None and self.primary.is_neighbour(host))

    def is_wildcard(self, host: IpAddress) -> bool:
        """Linux binds an id to a loopback address as it does to 0.0.0.0: to all addresses and no device."""
        return host.is_unspecified or self.is_loopback(host)

    def means_primary(self, host: IpAddress) -> bool:
        """Whether an address names this node as a whole, and no one port."""
        return self.is_loopback(host) or self.canonical(host) == self.address

    def canonical(self, host: IpAddress) -> IpAddress:
        """Every fabric also knows its nodes by the addresses that the machine's first fabric has."""
        return self.address if self.node.book.node_number(host) == self.node.node else host

    def port_address(self, host: IpAddress) -> IpAddress:
        """Replaces this node's node address by the address of the port for which it stands."""
        is_node_address = self.canonical(host) == self.address
        return (self.primary.address or host) if is_node_address and self.primary else host

    def interface_for(self, endpoint: Endpoint) -> NetworkInterface | None:
        """The interface that has the endpoint's address, or None if it is not an address of this node."""
        if endpoint.family == AF_IB and endpoint.host not in LOCALHOSTS:
            return next((one for one in self.ports if one.gid_index(endpoint.host.packed) is not None), None)
        if self.means_primary(endpoint.host):
            return self.primary
        return next((one for one in self.interfaces if one.address == endpoint.host), None)

    def route_to(self, host: IpAddress) -> NetworkInterface | None:
        """The interface that an id uses for a destination if it is bound to none."""
        return self.find(self.node.route_to(host)) or self.primary
