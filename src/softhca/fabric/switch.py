"""A switch: it forwards each packet by the destination in its local route header (IBA chapter 18).

That destination is a local identifier (LID). A switch does not learn routes. The subnet manager computes
them, and writes two tables into it. The linear forwarding table (LFT) gives one exit port for each unicast
LID, and the multicast forwarding table (MFT) gives a set of ports for each multicast LID.

Port 0 has no cable. It stands for the switch's own processor, and holds the switch's LID.

An adapter checks a packet's partition key (P_Key) itself, but its host could change its table. So the manager
can give a copy of that table to the switch's port in front of it, and have that port *enforce* it
(IBA 18.2.4): inbound, on what the adapter sends, and outbound, on what it would receive.
"""

from __future__ import annotations

from typing import Final

from softhca.fabric.counters import Loss
from softhca.fabric.node import FabricNode
from softhca.fabric.port import EIGHT_DATA_VLS, Port
from softhca.fabric.port_states import PortState
from softhca.trace import TRACE_PACKET, explain
from softhca.wire.burst import Burst
from softhca.wire.headers import (
    GSI_QPN,
    LONGEST_LIFETIME,
    MANAGEMENT_VL,
    PERMISSIVE_LID,
    PKEY_FULL_MEMBER,
    PKEY_PARTITION,
    TIME_UNIT,
)
from softhca.wire.mad import Trap
from softhca.wire.opcodes import Service

NO_ROUTE: Final = 0xFF
MAX_SWITCH_PORTS: Final = 254
USUAL_LIFETIME: Final = 18  # This is about a second, and is what OpenSM sets by default.


def may_send(port: Port, pkey: int) -> bool:
    """Whether the node behind the port may use this P_Key. A limited member may not pass for a full one."""
    entry: int
    for entry in port.pkeys:
        if entry == pkey or entry == pkey | PKEY_FULL_MEMBER:
            return pkey & PKEY_PARTITION != 0
    return False


class Switch(FabricNode):
    """A subclass may override `forward`, for example to try adaptive routing."""

    def __init__(self, guid: int, description: str, port_count: int) -> None:
        super().__init__(guid, description)
        self.by_number: list[Port] = [Port(self, number, guid) for number in range(port_count + 1)]
        self.ports.update(enumerate(self.by_number))
        self.lft = bytearray()
        self.mft: dict[int, list[int]] = {}
        self.lft_top = 0  # The LFT is valid up to this LID.
        self.mft_top = 0
        self.lifetime = USUAL_LIFETIME
        self.has_enhanced_port = False  # An enhanced port 0 is brought up like the port of an adapter.
        self.port_state_changed = False  # The subnet manager reads and clears this at each sweep.
        self.is_forwarding = False
        self.explained_pkeys: set[tuple[int, int]] = set()  # Each comes with the number of its port.
        self.by_number[0].state = PortState.ACTIVE
        for port in self.by_number:
            port.vl_cap = EIGHT_DATA_VLS
            port.head_of_queue_life = USUAL_LIFETIME

    def route(self, lid: int) -> int:
        """The port that the LFT names for a unicast LID."""
        if lid > self.lft_top or lid >= len(self.lft):
            return NO_ROUTE
        return self.lft[lid]

    def receive(self, burst: Burst, port: Port) -> None:
        if burst.dlid == PERMISSIVE_LID:  # A directed route packet, which the firmware passes on.
            self.consume(burst, port)
            return
        if port.enforces_inbound and burst.vl != MANAGEMENT_VL and not may_send(port, burst.pkey):
            port.counters.rcv_constraint_errors += burst.count
            self.refuse_pkey(burst, port, "sender")
            return
        if is_in_loop(self, burst):
            port.discard(
                burst, Loss.LOOPING, f"{self.description} is part of a routing loop for LID {burst.dlid}"
            )
            return
        self.is_forwarding = True
        try:
            if not burst.is_multicast():
                self.forward(burst, port)
            else:
                self.replicate(burst, port)
        finally:
            self.is_forwarding = False

    def forward(self, burst: Burst, port: Port) -> None:
        number: int = self.route(burst.dlid)
        if number >= len(self.by_number):
            port.discard(burst, Loss.DLID_MAPPING, f"{self.description} has no route to LID {burst.dlid}")
        elif number == 0:
            self.consume(burst, port)
        else:
            self.relay(burst, port, self.by_number[number])

    def replicate(self, burst: Burst, port: Port) -> None:
        for number in self.mft.get(burst.dlid, ()):
            if number != port.number and number != 0:
                self.relay(burst, port, self.by_number[number])

    def relay(self, burst: Burst, entry: Port, exit_port: Port) -> None:
        if TRACE_PACKET.is_on:
            self.trace(f"forwards {burst.describe()} from port {entry.number} to port {exit_port.number}")
        if exit_port.enforces_outbound and burst.vl != MANAGEMENT_VL and exit_port.find_pkey(burst.pkey) < 0:
            exit_port.counters.xmit_constraint_errors += burst.count
            self.refuse_pkey(burst, exit_port, "receiver")
        elif burst.mtu > exit_port.mtu and burst.length > exit_port.mtu:
            reason = f"its packets exceed the MTU of {exit_port}, which is {exit_port.mtu}"
            exit_port.discard(burst, Loss.NEIGHBOR_MTU, reason)
        else:
            exit_port.send(burst, entry.number)

    def consume(self, burst: Burst, port: Port) -> None:
        if TRACE_PACKET.is_on:
            self.trace(f"port {port.number} receives {burst.describe()}")
        if burst.dest_qp > GSI_QPN or not self.firmware.take(burst, port):
            self.drop(burst, f"LID {burst.dlid} is that of the switch {self.description}")

    def refuse_pkey(self, burst: Burst, port: Port, end: str) -> None:
        """`end` says which end of the packet's way lies behind the port."""
        is_member: bool = port.find_pkey(burst.pkey | PKEY_FULL_MEMBER) >= 0
        membership = "only a limited member" if is_member else "no member"
        reason = f"{port} enforces partitions, and for P_Key {burst.pkey:#06x} the {end} is {membership}"
        self.drop(burst, reason)
        self.firmware.key_violated(port, burst, Trap.BAD_PKEY_AT_SWITCH_PORT)
        # The sender of a reliable request explains its loss itself. Multicast is refused in healthy fabrics
        # too, since a group may have several limited members.
        is_unreliable: bool = burst.head.service is Service.UD or burst.head.service is Service.UC
        is_unnoticed: bool = (is_unreliable or burst.head.is_response) and not burst.is_multicast()
        if is_unnoticed and (port.number, burst.pkey) not in self.explained_pkeys:
            self.explained_pkeys.add((port.number, burst.pkey))
            explain(self.place, f"dropped {burst.head.name} from LID {burst.slid} to {burst.dlid}: {reason}")


def is_in_loop(switch: Switch, burst: Burst) -> bool:
    """Whether wrong tables have led a packet round in a circle for as long as it may live.

    Sound links take no time, so a packet that returns over them is still inside the switch's own call.
    No table can change before its lifetime ends, and it is discarded at once. Links with a capacity may
    take no time either, so there a packet may pass as many switches as the subnet has. A packet that a
    fault has delayed lives for the switch's lifetime. Even without a lifetime, none may circle for ever.
    """
    if switch.is_forwarding or (switch.arrival is not None and switch.arrival.hops_left <= 0):
        return True
    if burst.ages is None:
        return False
    age: int = burst.ages.get(switch, 0)
    return age > TIME_UNIT << min(switch.lifetime, LONGEST_LIFETIME)
