"""The sweep of the built-in subnet manager (SM).

An InfiniBand subnet carries no data until an SM has swept it. A sweep finds the nodes, gives each end port a
local identifier (LID), fills every switch's forwarding tables, and makes the ports active. An end port is a
port of an adapter, or port 0 of a switch. With a LID mask control (LMC) of n, a port has 2**n LIDs in a row,
which the tables can route differently.

OpenSM does all that with management datagrams. This sweep writes to the ports and tables directly, so that a
fabric of thousands of nodes starts at once. It serves every island, which is a part of the subnet that has
no link to the rest.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple

from softhca.fabric.port import Port
from softhca.fabric.port_states import PortState
from softhca.fabric.subnet import Subnet
from softhca.management.routing import route_multicast, route_unicast
from softhca.wire.headers import FIRST_MULTICAST_LID

SUBNET_TIMEOUT = 18  # A packet crosses the subnet within 4.096 µs times two to this power.


class LidAssignment(NamedTuple):
    lid: int
    lmc: int
    sm_lid: int


class SubnetManager:
    def __init__(self, subnet: Subnet) -> None:
        self.subnet = subnet
        self.groups: dict[int, Counter[Port]] = {}
        """For each multicast LID (MLID), the ports that receive it, and how many reasons each has to."""
        self.lids: dict[Port, range] = {}
        """A port keeps its LIDs while it is down, even if its own PortInfo has lost them."""
        self.sm_ports: dict[Port, Port] = {}
        """For each end port that is up, the port on its island where the manager runs."""
        self.is_master = True
        self.propose_lids: Callable[[Port], Iterable[int]] = lambda port: ()
        """The LIDs to try for a port that has none, before the lowest free one."""
        for adapter in subnet.adapters:
            adapter.multicast_listeners.append(self.update_group)

    def sweep(self) -> None:
        """Gives LIDs to ports that have none, routes the subnet as it is cabled, and activates the ports."""
        subnet = self.subnet
        self.sm_ports = {port: island[0] for island in subnet.islands() for port in island}
        self.assign_lids()
        if not self.lids:
            return
        route_unicast(subnet.switches, self.lids)
        for mlid, members in self.groups.items():
            route_multicast(subnet.switches, mlid, list(members))
        for switch in subnet.switches:
            for port in switch.by_number[1:]:
                port.enforces_inbound = port.enforces_outbound = False  # Another manager may have set these.
                if port.state in (PortState.INIT, PortState.ARMED):
                    port.set_state(PortState.ACTIVE)
        for port, sm_port in self.sm_ports.items():
            if port in self.lids and sm_port in self.lids:
                lids = self.lids[port]
                wanted = LidAssignment(lids.start, len(lids).bit_length() - 1, self.lids[sm_port].start)
                if port.state is not PortState.ACTIVE or (port.lid, port.lmc, port.sm_lid) != wanted:
                    self.configure(port, wanted)

    def configure(self, port: Port, assignment: LidAssignment) -> None:
        port.lid, port.lmc, port.sm_lid = assignment
        port.subnet_timeout = SUBNET_TIMEOUT
        port.set_state(PortState.ACTIVE)

    def assign_lids(self) -> None:
        """A port keeps the LIDs that it has, unless an earlier port has one of them."""
        ports = [port for adapter in self.subnet.adapters for port in adapter.ports.values()]
        ports += [switch.ports[0] for switch in self.subnet.switches]
        taken = bytearray(FIRST_MULTICAST_LID)
        taken[0] = True  # LID 0 is reserved.
        earlier, self.lids = self.lids, {}

        def claim(port: Port, lid: int) -> None:
            """Gives the port the LIDs from `lid` on, if they are aligned and free."""
            size = 1 << port.lmc
            if lid % size == 0 and taken[lid : lid + size] == bytes(size):
                taken[lid : lid + size] = b"\1" * size
                self.lids[port] = range(lid, lid + size)

        for port in ports:
            claim(port, port.lid or (earlier[port].start if port in earlier else 0))
        lowest = 1
        for port in ports:
            if port not in self.lids and port in self.sm_ports:
                lowest = max(taken.find(0, lowest), 1)
                size = 1 << port.lmc
                in_order = range(lowest + -lowest % size, FIRST_MULTICAST_LID, size)
                for lid in chain(self.propose_lids(port), in_order):
                    claim(port, lid)
                    if port in self.lids:
                        break

    def update_group(self, port: Port, mlid: int, listening: bool) -> None:
        """Hears of joins through the administrator, and of attached queue pairs, which count as joins."""
        members = self.groups.pop(mlid, Counter())
        members[port] += 1 if listening else -1
        if members := +members:  # The plus drops the ports whose count has fallen to zero.
            self.groups[mlid] = members
        if self.is_master:
            route_multicast(self.subnet.switches, mlid, list(members))
