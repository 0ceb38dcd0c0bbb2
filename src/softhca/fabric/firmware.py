"""How the link layer calls on a node's firmware. agents/firmware.py implements it."""

from __future__ import annotations

from softhca.fabric.port import Port
from softhca.native import U64
from softhca.wire.burst import Burst
from softhca.wire.mad import Trap


class Firmware:
    """What runs on a node's own processor. This base class answers nothing."""

    def take(self, burst: Burst, port: Port) -> bool:
        """Is offered each packet for QP0 or QP1 before a driver is. Returns whether it took it."""
        return False

    def retrain(self, port: Port) -> None:
        """A subnet manager has asked for the port's link to train again."""
        if port.link is not None:
            port.link.retrain()

    def link_changed(self, port: Port) -> None:
        """The port went down, or came up."""

    def capabilities_changed(self, port: Port) -> None:
        """A driver changed the port's capability mask."""

    def key_checked(self, port: Port, is_right: bool) -> None:
        """A subnet management packet has come to a port that is protected by a management key."""

    def key_violated(self, port: Port, burst: Burst, trap: Trap) -> None:
        """The port has refused a packet for its partition key or its queue key."""

    def repress_trap(self, transaction: U64) -> None:
        """The subnet manager has confirmed a trap."""
