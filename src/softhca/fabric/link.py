"""A link: the cable between two ports, and the width and speed at which it has trained."""

from __future__ import annotations

from softhca.fabric.port import Port
from softhca.fabric.port_states import PortState
from softhca.fabric.rates import Speed, Width, fastest, speeds_up_to, widest, widths_up_to
from softhca.wire.burst import Burst


class Link:
    """A cable. A subclass that overrides `carry` sees, and may change, all that crosses it."""

    def __init__(self, near: Port, far: Port, width: Width, speed: Speed) -> None:
        self.near = near
        self.far = far
        self.width = width
        self.speed = speed
        self.top_width = width
        self.top_speed = speed
        self.capacity: float | None = None  # In bits a second, for each direction. None sets no limit.

    def across(self, port: Port) -> Port:
        return self.far if port is self.near else self.near

    def carry(self, burst: Burst, destination: Port) -> None:
        destination.arrive(burst)

    def plug(self) -> None:
        self.near.link = self.far.link = self
        self.retrain()

    def unplug(self) -> None:
        self.near.link = self.far.link = None
        self.retrain()

    def retrain(self) -> None:
        """The link goes down. If it can come up again, both ports then wait in INIT for a subnet manager."""
        ports = (self.near, self.far)
        for port in ports:
            if port.state is not PortState.DOWN:
                port.counters.link_downed += 1
                port.set_state(PortState.DOWN)
                port.node.firmware.link_changed(port)
        widths = widths_up_to(self.top_width) & self.near.widths_enabled & self.far.widths_enabled
        speeds = speeds_up_to(self.top_speed) & self.near.speeds_enabled & self.far.speeds_enabled
        if self.near.link is self and self.near.can_train() and self.far.can_train() and widths and speeds:
            self.width, self.speed = widest(widths), fastest(speeds)
            for port in ports:
                port.mtu = min(self.near.mtu_cap, self.far.mtu_cap)
                port.set_state(PortState.INIT)
                port.node.firmware.link_changed(port)
