"""The link layer of a channel adapter, which is the node that a host plugs in (IBA chapter 17).

An adapter does not forward. Each of its ports accepts the packets for its own local identifier (LID) and
for multicast, and hands them to the transport layer, or to the firmware if they are for management.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import final

from softhca.fabric.counters import Loss
from softhca.fabric.inbox import Inbox
from softhca.fabric.node import FabricNode
from softhca.fabric.owners import QpOwner, find_no_owner
from softhca.fabric.port import Port
from softhca.fabric.port_states import PortState
from softhca.trace import TRACE_PACKET
from softhca.wire.burst import Burst
from softhca.wire.headers import FIRST_MULTICAST_LID, GSI_QPN


@final
class ChannelAdapter(FabricNode):
    """As on Mellanox cards, port n has the node's GUID plus n."""

    def __init__(self, guid: int, description: str, port_count: int) -> None:
        super().__init__(guid, description)
        self.ports.update((number, Port(self, number, guid + number)) for number in range(1, port_count + 1))
        self.inbox: Inbox | None = None  # This is the transport layer's, once a driver has started it.
        self.port_listeners: list[Callable[[Port], None]] = []
        self.multicast_listeners: list[Callable[[Port, int, bool], None]] = []
        self.active_ports: set[Port] = set()
        self.on_active: Callable[[Port, bool], None] | None = None
        # This finds any QP of the fabric, by the LID of its port and its number.
        self.find_owner: Callable[[int, int], QpOwner | None] = find_no_owner

    def has_driver(self) -> bool:
        return self.inbox is not None

    def send(self, burst: Burst, port: Port) -> None:
        """A packet for the port's own LID never reaches the link. Multicast goes out and also comes back."""
        if TRACE_PACKET.is_on:
            self.trace(
                f"port {port.number} sends {burst.describe()} {burst.describe_destination(port.is_roce())}"
            )
        if port.has_lid(burst.dlid):
            port.egress.show_at_source(burst)
            self.consume(burst, port)
            return
        port.send(burst, 0)
        if burst.is_multicast():
            self.deliver(burst, port)

    def receive(self, burst: Burst, port: Port) -> None:
        if port.has_lid(burst.dlid) or burst.dlid >= FIRST_MULTICAST_LID:
            self.consume(burst, port)
        else:
            reason = f"a packet for LID {burst.dlid} came to {port}, which has LID {port.lid}"
            port.discard(burst, Loss.MALFORMED, reason)

    def consume(self, burst: Burst, port: Port) -> None:
        if TRACE_PACKET.is_on:
            self.trace(f"port {port.number} receives {burst.describe()}")
        if burst.dest_qp > GSI_QPN or not self.firmware.take(burst, port):
            self.deliver(burst, port)

    def deliver(self, burst: Burst, port: Port) -> None:
        if self.inbox is None:
            self.drop(burst, f"no program has used {self.description}")
        else:
            self.inbox.put(burst, port)

    def port_changed(self, port: Port) -> None:
        for listener in self.port_listeners:
            listener(port)
        is_active: bool = port.state is PortState.ACTIVE
        if self.on_active is not None and is_active != (port in self.active_ports):
            self.active_ports ^= {port}
            self.on_active(port, is_active)

    def report_ports_to(self, device: Callable[[Port, bool], None]) -> None:
        """The device is told when a port becomes active or ceases to be. It replaces any earlier device."""
        self.active_ports = {port for port in self.ports.values() if port.state is PortState.ACTIVE}
        self.on_active = device

    def listen_to_multicast(self, port: Port, mlid: int, listening: bool) -> None:
        for listener in self.multicast_listeners:
            listener(port, mlid, listening)
