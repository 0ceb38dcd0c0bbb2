"""The two kinds of node: switches forward packets, and channel adapters consume them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from softhca.fabric.port import Node, Port
from softhca.wire.burst import Burst
from softhca.wire.headers import FIRST_MULTICAST_LID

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
        self.forwarding = False

    def receive(self, burst: Burst, port: Port) -> None:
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
        number: int = self.unicast_table[burst.dlid] if burst.dlid < len(self.unicast_table) else NO_ROUTE
        if number >= len(self.by_number):
            self.discard(burst, port, "has no route to")
        elif number == 0:
            burst.lose(f"LID {burst.dlid} is that of the switch {self.description}")
        else:
            exit_port: Port = self.by_number[number]
            exit_port.send(burst)

    def replicate(self, burst: Burst, port: Port) -> None:
        for number in self.multicast_table.get(burst.dlid, ()):
            if number != port.number:
                self.by_number[number].send(burst)

    def discard(self, burst: Burst, port: Port, problem: str) -> None:
        port.counters.rcv_switch_relay_errors += burst.count
        burst.lose(f"{self.description} {problem} LID {burst.dlid}")


class Consumer:
    """What a channel adapter hands its packets to."""

    def accept(self, burst: Burst, port: Port) -> None:
        burst.lose(f"no program has used {port.node.description}")


class ChannelAdapter(Node):
    """The link layer of an adapter. As on Mellanox cards, port n has the node's GUID plus n."""

    def __init__(self, guid: int, description: str, port_count: int) -> None:
        super().__init__(guid, description)
        self.ports.update((number, Port(self, number, guid + number)) for number in range(1, port_count + 1))
        self.consumer = Consumer()
        self.port_listeners: list[Callable[[Port], None]] = []
        self.multicast_listeners: list[Callable[[Port, int, bool], None]] = []

    def port_changed(self, port: Port) -> None:
        for listener in self.port_listeners:
            listener(port)

    def listen_to_multicast(self, port: Port, mlid: int, listening: bool) -> None:
        for listener in self.multicast_listeners:
            listener(port, mlid, listening)

    def send(self, burst: Burst, port: Port) -> None:
        """Packets for the port's own LID never reach the link. Multicast goes both ways."""
        if port.has_lid(burst.dlid):
            self.consumer.accept(burst, port)
            return
        port.send(burst)
        if burst.is_multicast():
            self.consumer.accept(burst, port)

    def receive(self, burst: Burst, port: Port) -> None:
        if port.has_lid(burst.dlid) or burst.dlid >= FIRST_MULTICAST_LID:
            self.consumer.accept(burst, port)
        else:
            port.counters.rcv_errors += burst.count
            burst.lose(f"a packet for LID {burst.dlid} came to {port}, which has LID {port.lid}")
