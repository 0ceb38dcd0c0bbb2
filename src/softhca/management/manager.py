"""The built-in subnet manager. It writes to ports and switches directly, where OpenSM would send MADs."""

from collections import Counter
from itertools import count

from softhca.fabric.port import Port, PortState
from softhca.fabric.subnet import Subnet
from softhca.management.routing import route_multicast, route_unicast

SUBNET_TIMEOUT = 18


class SubnetManager:
    def __init__(self, subnet: Subnet) -> None:
        self.subnet = subnet
        self.groups: dict[int, Counter[Port]] = {}
        for adapter in subnet.adapters:
            adapter.multicast_listeners.append(self.update_group)

    def sweep(self) -> None:
        """Gives LIDs to ports that have none, routes the subnet as it is cabled, and activates the ports."""
        subnet = self.subnet
        end_ports = [
            port
            for adapter in subnet.adapters
            for port in adapter.ports.values()
            if port.state is not PortState.DOWN
        ]
        end_ports += [switch.ports[0] for switch in subnet.switches]
        if not end_ports:
            return
        self.assign_lids(end_ports)
        route_unicast(subnet.switches, max(port.lid + (1 << port.lmc) - 1 for port in end_ports))
        for mlid, members in self.groups.items():
            route_multicast(subnet.switches, mlid, members)
        for port in end_ports:
            port.sm_lid, port.subnet_timeout = end_ports[-1].lid, SUBNET_TIMEOUT
        for port in [*end_ports, *(port for link in subnet.links for port in (link.near, link.far))]:
            if port.state is not PortState.ACTIVE and (port.state is not PortState.DOWN or port.number == 0):
                port.set_state(PortState.ACTIVE)

    def assign_lids(self, ports: list[Port]) -> None:
        nodes = [*self.subnet.adapters, *self.subnet.switches]
        taken = {
            port.lid + bits for node in nodes for port in node.ports.values() for bits in range(1 << port.lmc)
        }
        free = (lid for lid in count(1) if lid not in taken)
        for port in ports:
            port.lid = port.lid or next(free)

    def update_group(self, port: Port, mlid: int, listening: bool) -> None:
        """Attaching a QP to a multicast group counts as joining it."""
        members = self.groups.pop(mlid, Counter())
        members[port] += 1 if listening else -1
        if members := +members:
            self.groups[mlid] = members
        route_multicast(self.subnet.switches, mlid, members)
