"""The link layer of a channel adapter, which is the node that a host plugs in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from softhca.fabric.node import FabricNode
from softhca.fabric.port import Port
from softhca.fabric.port_states import PortState
from softhca.wire.burst import Burst
from softhca.wire.headers import FIRST_MULTICAST_LID, GSI_QPN


class Consumer:
    """What a channel adapter hands its packets to."""

    def accept(self, burst: Burst, port: Port) -> None:
        burst.lose(f"no program has used {port.node.description}")


NO_DRIVER: Final[Consumer] = Consumer()


class ChannelAdapter(FabricNode):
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
