"""The sweep of the built-in subnet manager. It writes to ports and switches, where OpenSM would send MADs."""

from collections import Counter
from typing import NamedTuple

from softhca.fabric.port import Port
from softhca.fabric.port_states import PortState
from softhca.fabric.subnet import Subnet
from softhca.management.routing import route_multicast, route_unicast
from softhca.wire.headers import FIRST_MULTICAST_LID

SUBNET_TIMEOUT = 18


class Assignment(NamedTuple):
    lid: int
    lmc: int
    sm_lid: int


class SubnetManager:
    def __init__(self, subnet: Subnet) -> None:
        self.subnet = subnet
        self.groups: dict[int, Counter[Port]] = {}
        self.lids: dict[Port, range] = {}
        """A port keeps its LIDs while it is down, even if it forgets them."""
        self.homes: dict[Port, Port] = {}
        """For each end port that is up, the port on its island where the manager is found."""
        self.is_in_charge = True
        for adapter in subnet.adapters:
            adapter.multicast_listeners.append(self.update_group)

    def sweep(self) -> None:
        """Gives LIDs to ports that have none, routes the subnet as it is cabled, and activates the ports."""
        subnet = self.subnet
        self.homes = {port: island[0] for island in subnet.islands() for port in island}
        self.assign_lids()
        if not self.lids:
            return
        route_unicast(subnet.switches, self.lids)
        for mlid, members in self.groups.items():
            route_multicast(subnet.switches, mlid, list(members))
        for switch in subnet.switches:
            for port in switch.by_number[1:]:
                if port.state in (PortState.INIT, PortState.ARMED):
                    port.set_state(PortState.ACTIVE)
        for port, home in self.homes.items():
            if port in self.lids and home in self.lids:
                lids = self.lids[port]
                wanted = Assignment(lids.start, len(lids).bit_length() - 1, self.lids[home].start)
                if port.state is not PortState.ACTIVE or (port.lid, port.lmc, port.sm_lid) != wanted:
                    self.configure(port, wanted)

    def configure(self, port: Port, assignment: Assignment) -> None:
        port.lid, port.lmc, port.sm_lid = assignment
        port.subnet_timeout = SUBNET_TIMEOUT
        port.set_state(PortState.ACTIVE)

    def assign_lids(self) -> None:
        """A port keeps the LIDs that it has, unless an earlier port has one of them."""
        ports = [port for adapter in self.subnet.adapters for port in adapter.ports.values()]
        ports += [switch.ports[0] for switch in self.subnet.switches]
        taken = bytearray(FIRST_MULTICAST_LID)
        taken[0] = True
        earlier, self.lids = self.lids, {}

        def claim(port: Port, lid: int) -> None:
            size = 1 << port.lmc
            if lid % size == 0 and taken[lid : lid + size] == bytes(size):
                taken[lid : lid + size] = b"\1" * size
                self.lids[port] = range(lid, lid + size)

        for port in ports:
            claim(port, port.lid or earlier.get(port, range(1)).start)
        lowest = 1
        for port in ports:
            if port not in self.lids and port in self.homes:
                lowest = max(taken.find(0, lowest), 1)
                for lid in range(lowest + -lowest % (1 << port.lmc), FIRST_MULTICAST_LID, 1 << port.lmc):
                    claim(port, lid)
                    if port in self.lids:
                        break

    def update_group(self, port: Port, mlid: int, listening: bool) -> None:
        """Attaching a QP to a multicast group counts as joining it."""
        members = self.groups.pop(mlid, Counter())
        members[port] += 1 if listening else -1
        if members := +members:
            self.groups[mlid] = members
        if self.is_in_charge:
            route_multicast(self.subnet.switches, mlid, list(members))
