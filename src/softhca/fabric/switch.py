"""A switch: it forwards each packet by the destination in its local route header (IBA chapter 18).

That destination is a local identifier (LID). A switch does not learn routes. The subnet manager computes
them, and writes two tables into it. The linear forwarding table (LFT) gives one exit port for each unicast
LID, and the multicast forwarding table (MFT) gives a set of ports for each multicast LID.

Port 0 has no cable. It stands for the switch's own processor, and holds the switch's LID.
"""

from __future__ import annotations

from typing import Final

from softhca.fabric.node import FabricNode
from softhca.fabric.port import EIGHT_DATA_VLS, Port
from softhca.fabric.port_states import PortState
from softhca.trace import TRACE_PACKET
from softhca.wire.burst import Burst
from softhca.wire.headers import GSI_QPN, LONGEST_LIFETIME, PERMISSIVE_LID, TIME_UNIT

NO_ROUTE: Final = 0xFF
MAX_SWITCH_PORTS: Final = 254
USUAL_LIFETIME: Final = 18  # This is about a second, and is what OpenSM sets by default.


class Switch(FabricNode):
    """A subclass may override `forward`, for example to try adaptive routing."""

    def __init__(self, guid: int, description: str, port_count: int) -> None:
        super().__init__(guid, description)
        self.by_number: list[Port] = [Port(self, number, guid) for number in range(port_count + 1)]
        self.ports.update(enumerate(self.by_number))
        self.lft = bytearray()
        self.mft: dict[int, list[int]] = {}
        self.unicast_top = 0  # The LFT is valid up to this LID.
        self.multicast_top = 0
        self.lifetime = USUAL_LIFETIME
        self.has_enhanced_port = False  # An enhanced port 0 is brought up like the port of an adapter.
        self.port_state_changed = False  # The subnet manager reads and clears this at each sweep.
        self.is_forwarding = False
        self.by_number[0].state = PortState.ACTIVE
        for port in self.by_number:
            port.vl_cap = EIGHT_DATA_VLS
            port.head_of_queue_life = USUAL_LIFETIME

    def route(self, lid: int) -> int:
        """The port that the LFT names for a unicast LID."""
        if lid > self.unicast_top or lid >= len(self.lft):
            return NO_ROUTE
        return self.lft[lid]

    def receive(self, burst: Burst, port: Port) -> None:
        if burst.dlid == PERMISSIVE_LID:  # A directed route packet, which the firmware passes on.
            self.consume(burst, port)
            return
        # Sound links take no time, so a packet that returns over them is still inside this switch's own call.
        # No table can change before its lifetime ends, and it is discarded at once.
        if self.is_forwarding or (burst.ages is not None and self.has_outlived(burst.ages.get(self, 0))):
            self.discard(burst, port, "is part of a routing loop for")
            return
        self.is_forwarding = True
        try:
            if not burst.is_multicast():
                self.forward(burst, port)
            else:
                self.replicate(burst, port)
        finally:
            self.is_forwarding = False

    def has_outlived(self, age: int) -> bool:
        """Whether the switch's lifetime is over for a packet that has come back through a routing loop.

        Even without a lifetime, no packet may circle for ever here.
        """
        return age > TIME_UNIT << min(self.lifetime, LONGEST_LIFETIME)

    def forward(self, burst: Burst, port: Port) -> None:
        number: int = self.route(burst.dlid)
        if number >= len(self.by_number):
            self.discard(burst, port, "has no route to")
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
        if burst.mtu > exit_port.mtu and burst.length > exit_port.mtu:
            reason = f"its packets exceed the MTU of {exit_port}, which is {exit_port.mtu}"
            exit_port.egress.discard(burst, reason)
        else:
            exit_port.send(burst, entry.number)

    def consume(self, burst: Burst, port: Port) -> None:
        if TRACE_PACKET.is_on:
            self.trace(f"port {port.number} receives {burst.describe()}")
        if burst.dest_qp > GSI_QPN or not self.firmware.take(burst, port):
            self.drop(burst, f"LID {burst.dlid} is that of the switch {self.description}")

    def discard(self, burst: Burst, port: Port, problem: str) -> None:
        port.counters.rcv_switch_relay_errors += burst.count
        self.drop(burst, f"{self.description} {problem} LID {burst.dlid}")
