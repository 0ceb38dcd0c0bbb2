"""The two kinds of node: switches forward packets, and channel adapters consume them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from softhca.fabric.port import EIGHT_DATA_VLS, Node, Port, PortState
from softhca.wire.burst import Burst
from softhca.wire.headers import FIRST_MULTICAST_LID, GSI_QPN, PERMISSIVE_LID

NO_ROUTE: Final = 0xFF
MAX_SWITCH_PORTS: Final = 254


class Switch(Node):
    """Forwards by the tables that a subnet manager wrote. Port 0 is the switch's own, and has its LID."""

    def __init__(self, guid: int, description: str, port_count: int) -> None:
        super().__init__(guid, description)
        self.by_number: list[Port] = [Port(self, number, guid) for number in range(port_count + 1)]
        self.ports.update(enumerate(self.by_number))
        self.unicast_table = bytearray()
        self.multicast_table: dict[int, list[int]] = {}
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
        if lid > self.unicast_top or lid >= len(self.unicast_table):
            return NO_ROUTE
        return self.unicast_table[lid]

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
        for number in self.multicast_table.get(burst.dlid, ()):
            if number != port.number and number != 0:
                self.relay(burst, port, self.by_number[number])

    def discard(self, burst: Burst, port: Port, problem: str) -> None:
        port.counters.rcv_switch_relay_errors += burst.count
        burst.lose(f"{self.description} {problem} LID {burst.dlid}")


class Consumer:
    """What a channel adapter hands its packets to."""

    def accept(self, burst: Burst, port: Port) -> None:
        burst.lose(f"no program has used {port.node.description}")


NO_DRIVER: Final[Consumer] = Consumer()


class ChannelAdapter(Node):
    """The link layer of an adapter. As on Mellanox cards, port n has the node's GUID plus n."""

    def __init__(self, guid: int, description: str, port_count: int) -> None:
        super().__init__(guid, description)
        self.ports.update((number, Port(self, number, guid + number)) for number in range(1, port_count + 1))
        self.consumer: Consumer = NO_DRIVER
        self.port_listeners: list[Callable[[Port], None]] = []
        self.multicast_listeners: list[Callable[[Port, int, bool], None]] = []
        self.active_ports: set[Port] = set()
        self.on_active: Callable[[Port, bool], None] | None = None

    def has_driver(self) -> bool:
        return self.consumer is not NO_DRIVER

    def consume(self, burst: Burst, port: Port) -> None:
        if burst.dest_qp > GSI_QPN or not self.firmware.take(burst, port):
            self.consumer.accept(burst, port)

    def port_changed(self, port: Port) -> None:
        for listener in self.port_listeners:
            listener(port)
        is_active: bool = port.state is PortState.ACTIVE
        if self.on_active is not None and is_active != (port in self.active_ports):
            self.active_ports ^= {port}
            self.on_active(port, is_active)

    def report_ports_to(self, device: Callable[[Port, bool], None]) -> None:
        """It hears when a port becomes active or ceases to be. The device that was here before is let go."""
        self.active_ports = {port for port in self.ports.values() if port.state is PortState.ACTIVE}
        self.on_active = device

    def listen_to_multicast(self, port: Port, mlid: int, listening: bool) -> None:
        for listener in self.multicast_listeners:
            listener(port, mlid, listening)

    def send(self, burst: Burst, port: Port) -> None:
        """Packets for the port's own LID never reach the link. Multicast goes both ways."""
        if port.has_lid(burst.dlid):
            if port.tap is not None:
                port.tap.see(burst)
            self.consume(burst, port)
            return
        if not (port.drops_levels and port.refuses_level(burst, 0)):
            port.send(burst)
        if burst.is_multicast():
            self.consumer.accept(burst, port)

    def receive(self, burst: Burst, port: Port) -> None:
        if port.has_lid(burst.dlid) or burst.dlid >= FIRST_MULTICAST_LID:
            self.consume(burst, port)
        else:
            port.counters.rcv_errors += burst.count
            burst.lose(f"a packet for LID {burst.dlid} came to {port}, which has LID {port.lid}")
