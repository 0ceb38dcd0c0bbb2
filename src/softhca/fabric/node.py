"""What switches and channel adapters have in common."""

from __future__ import annotations

from softhca.fabric.capacity.lane import Arrival
from softhca.fabric.firmware import Firmware
from softhca.fabric.port import Port
from softhca.native import U64
from softhca.trace import TRACE_PACKET
from softhca.wire.burst import Burst
from softhca.wire.headers import NO_LIFETIME


class FabricNode:
    """A switch or a channel adapter. `ports` is keyed by port number."""

    def __init__(self, guid: int, description: str) -> None:
        self.guid: U64 = guid
        self.system_guid: U64 = guid
        self.description = description
        self.place = description  # What the trace calls it. A host's adapter is "node1: softhca0".
        self.vendor_id = 0
        self.device_id = 0
        self.revision = 0
        self.ports: dict[int, Port] = {}
        self.firmware: Firmware = Firmware()
        self.lifetime: int = NO_LIFETIME  # A packet may stay in a switch for TIME_UNIT times 2 ** lifetime.
        self.arrival: Arrival | None = None  # The room in a buffer that the packet now arriving takes.

    def receive(self, burst: Burst, port: Port) -> None:
        raise NotImplementedError

    def port_changed(self, port: Port) -> None:
        """The port's state or addresses are new."""

    def drop(self, burst: Burst, reason: str) -> None:
        """Every packet that goes no further ends here, so that the trace and its sender can say why."""
        burst.report_loss(reason)
        if TRACE_PACKET.is_on:
            self.trace(f"drops {burst.describe()}: {reason}")

    def trace(self, text: str) -> None:
        TRACE_PACKET.log(self.place, text)
