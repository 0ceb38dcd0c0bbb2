"""The two kinds of node: switches forward packets, and channel adapters consume them."""

from __future__ import annotations

from typing import Final

from softhca.fabric.node import FabricNode
from softhca.fabric.port import EIGHT_DATA_VLS, Port
from softhca.fabric.port_states import PortState
from softhca.wire.burst import Burst
from softhca.wire.headers import GSI_QPN, PERMISSIVE_LID

NO_ROUTE: Final = 0xFF
MAX_SWITCH_PORTS: Final = 254


class Switch(FabricNode):
    """Forwards by the tables that a subnet manager wrote. Port 0 is the switch's own, and has its LID."""

    def __init__(self, guid: int, description: str, port_count: int) -> None:
        super().__init__(guid, description)
        self.by_number: list[Port] = [Port(self, number, guid) for number in range(port_count + 1)]
        self.ports.update(enumerate(self.by_number))
        self.lft = bytearray()
        self.mft: dict[int, list[int]] = {}
        self.unicast_top = 0
        self.multicast_top = 0
        self.lifetime = 0
        self.has_enhanced_port = False  # such a port 0 is brought up like an adapter's
        self.port_state_changed = False
        self.forwarding = False
        self.by_number[0].state = PortState.ACTIVE
        for port in self.by_number:
            port.vl_cap = EIGHT_DATA_VLS

    def route(self, lid: int) -> int:
        """The port that the table names for a unicast LID."""
        if lid > self.unicast_top or lid >= len(self.lft):
            return NO_ROUTE
        return self.lft[lid]

    def receive(self, burst: Burst, port: Port) -> None:
        if burst.dlid == PERMISSIVE_LID:
            self.consume(burst, port)
            return
        if self.forwarding:  # hardware would let the packet circle until its lifetime ends
            self.discard(burst, port, "is part of a routing loop for")
            return
        self.forwarding = True
        try:
            if not burst.is_multicast():
                self.forward(burst, port)
            else:
                self.replicate(burst, port)
        finally:
            self.forwarding = False

    def forward(self, burst: Burst, port: Port) -> None:
        number: int = self.route(burst.dlid)
        if number >= len(self.by_number):
            self.discard(burst, port, "has no route to")
        elif number == 0:
            self.consume(burst, port)
        else:
            self.relay(burst, port, self.by_number[number])

    def consume(self, burst: Burst, port: Port) -> None:
        if burst.dest_qp > GSI_QPN or not self.firmware.take(burst, port):
            burst.lose(f"LID {burst.dlid} is that of the switch {self.description}")

    def relay(self, burst: Burst, entry: Port, exit_port: Port) -> None:
        if burst.mtu > exit_port.mtu and burst.length > exit_port.mtu:
            exit_port.counters.xmit_discards += burst.count
            burst.lose(f"its packets exceed the MTU of {exit_port}, which is {exit_port.mtu}")
        elif not (exit_port.drops_levels and exit_port.refuses_level(burst, entry.number)):
            exit_port.send(burst)

    def replicate(self, burst: Burst, port: Port) -> None:
        for number in self.mft.get(burst.dlid, ()):
            if number != port.number and number != 0:
                self.relay(burst, port, self.by_number[number])

    def discard(self, burst: Burst, port: Port, problem: str) -> None:
        port.counters.rcv_switch_relay_errors += burst.count
        burst.lose(f"{self.description} {problem} LID {burst.dlid}")
