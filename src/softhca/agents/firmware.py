"""A node's own processor: it passes directed routes on, answers what is asked of it, and sends traps.

A switch always does so. An adapter does until a driver takes over its QP0 and QP1, so a manager can
bring up thousands of nodes on which nothing has booted.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Final

from softhca.agents.answers import answer_in_place, is_for_firmware
from softhca.agents.port_info import COMMON_CAPABILITIES
from softhca.agents.traps import Traps
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.firmware import Firmware
from softhca.fabric.node import FabricNode
from softhca.fabric.port import Port
from softhca.fabric.switch import Switch
from softhca.mad.directed import ARRIVED, GO_BY_LID, advance, final_lid, starts_by_lid
from softhca.mad.dispatch import Dispatcher
from softhca.mad.messages import MadAddress, is_query, is_smp, packet_of, refuse
from softhca.native import Buffer
from softhca.scheduler import SECOND, Scheduler, Task, Timer
from softhca.wire.burst import Burst
from softhca.wire.headers import (
    DEFAULT_PKEY,
    GSI_QKEY,
    GSI_QPN,
    MANAGEMENT_VL,
    PERMISSIVE_LID,
    SMI_QPN,
)
from softhca.wire.mad import DIRECTED_CLASS, MAD_SIZE, Mad, Method, PortCapability, SmpAttribute, Trap
from softhca.wire.opcodes import SEQUENCES, Opcode, Operation, Service

DATAGRAM: Final[Opcode] = SEQUENCES[Service.UD, Operation.SEND, None].opcode(True, True)
SWITCH_PKEYS: Final = 8


class Mailroom(Task):
    """Work waits here for the end of its sender's, so that no switch is entered twice. All nodes share it."""

    def __init__(self, scheduler: Scheduler) -> None:
        Task.__init__(self)
        self.scheduler = scheduler
        self.arrivals: list[tuple[NodeFirmware, Buffer, MadAddress, Port]] = []
        self.listeners: list[Callable[[Port], None]] = []  # hear of new links and capabilities

    def run(self) -> None:
        firmware: NodeFirmware
        arrivals = self.arrivals
        self.arrivals = []
        for firmware, mad, peer, port in arrivals:
            firmware.handle(mad, peer, port)


class Retraining(Task):
    """It waits for a later turn, so that the response to the SMP that asked for it can still leave."""

    def __init__(self, port: Port) -> None:
        Task.__init__(self)
        self.port = port

    def run(self) -> None:
        if self.port.link is not None:
            self.port.link.retrain()


class NodeFirmware(Firmware):
    def __init__(self, node: FabricNode, mailroom: Mailroom) -> None:
        self.node = node
        self.mailroom = mailroom
        self.is_switch: bool = isinstance(node, Switch)
        self.adapter: ChannelAdapter | None = node if isinstance(node, ChannelAdapter) else None
        self.managers: dict[Port, Dispatcher] = {}  # the built-in manager's, where it lives on this node
        self.traps: Traps | None = None
        self.leases: dict[Port, Timer] = {}
        node.firmware = self
        if self.is_switch:
            node.ports[0].capabilities = COMMON_CAPABILITIES
            node.ports[0].size_tables(SWITCH_PKEYS, 1)

    def take(self, burst: Burst, port: Port) -> bool:
        if burst.head is not DATAGRAM or burst.length != MAD_SIZE:
            return False
        mad = packet_of(burst.payload, burst.offset, MAD_SIZE)
        if not self.is_switch and not self.answers_for_adapter(mad, port):
            return False
        is_for_qp0: bool = burst.dest_qp == SMI_QPN
        if is_for_qp0 != is_smp(mad) or is_for_qp0 != (burst.vl == MANAGEMENT_VL):
            burst.lose("SMPs, QP0 and VL15 go together")
        elif not is_directed(mad) or self.follow_route(mad, port):
            self.admit(mad, burst, port)
        return True

    def answers_for_adapter(self, mad: Buffer, port: Port) -> bool:
        if self.adapter is not None and not self.adapter.has_driver():
            return True
        return port in self.managers and not is_for_firmware(mad) and self.managers[port].is_addressed(mad)

    def admit(self, mad: Buffer, burst: Burst, port: Port) -> None:
        own = port.end_port()
        peer = MadAddress(burst.slid, burst.source_qp)
        peer.sl = burst.sl
        peer.path_bits = own.path_bits(burst.dlid)
        if burst.dest_qp == GSI_QPN:
            peer.pkey_index = own.find_pkey(burst.pkey)
            if peer.pkey_index < 0:
                own.counters.pkey_violations += 1
                return
            if burst.qkey != GSI_QKEY:
                own.counters.qkey_violations += 1
                return
        self.mailroom.arrivals.append((self, mad, peer, port))
        self.mailroom.scheduler.soon(self.mailroom)

    def follow_route(self, smp: Buffer, entry: Port) -> bool:
        """Returns whether a directed route ends here. If not, a switch passes the SMP on."""
        step = advance(smp, entry.number)
        if step != ARRIVED and self.is_switch:
            self.leave(smp, step, entry)
        return step == ARRIVED

    def leave(self, smp: Buffer, step: int, port: Port) -> None:
        if step == GO_BY_LID:  # not at once: the switch may be in the middle of forwarding this SMP
            self.mailroom.scheduler.later(Departure(self, smp, MadAddress(final_lid(smp), SMI_QPN), port))
        elif step > 0:
            exit_port: Port | None = self.node.ports.get(step)
            if exit_port is not None:
                exit_port.send(datagram(smp, PERMISSIVE_LID, PERMISSIVE_LID))

    def handle(self, mad: Buffer, peer: MadAddress, port: Port) -> None:
        own = port.end_port()
        if is_for_firmware(mad):
            if answer_in_place(port, mad, False):
                self.send(port, mad, peer)
        elif mad.get(0, Mad.method) == Method.TRAP_REPRESS:
            if self.traps is not None and mad.get(0, Mad.attribute) == SmpAttribute.NOTICE:
                self.traps.repress(mad.get64(0, Mad.transaction))
        elif own in self.managers:
            self.managers[own].deliver(mad, peer)
        elif is_query(mad):
            refuse(mad)
            self.send(port, mad, peer)

    def send(self, port: Port, mad: Buffer, peer: MadAddress) -> None:
        if is_directed(mad) and not starts_by_lid(mad):
            self.leave(mad, advance(mad, 0), port)
        else:
            self.send_by_lid(port, mad, peer)

    def send_by_lid(self, port: Port, mad: Buffer, peer: MadAddress) -> None:
        node = self.node
        own = port.end_port()
        burst = datagram(mad, own.lid | peer.path_bits, peer.lid)
        burst.sl = peer.sl
        if not is_smp(mad):
            burst.vl = 0
            burst.source_qp = GSI_QPN
            burst.dest_qp = peer.qpn
            burst.qkey = peer.qkey
            burst.pkey = own.pkeys[peer.pkey_index]
        if self.adapter is not None:
            self.adapter.send(burst, own)
        else:
            node.receive(burst, own)

    def retrain(self, port: Port) -> None:
        self.mailroom.scheduler.later(Retraining(port))

    def link_changed(self, port: Port) -> None:
        node = self.node
        if isinstance(node, Switch):
            node.port_state_changed = True
            self.raise_trap(node.ports[0], Trap.LINK_STATE_CHANGED)
        for listener in self.mailroom.listeners:
            listener(port)

    def capabilities_changed(self, port: Port) -> None:
        for listener in self.mailroom.listeners:
            listener(port)
        if port.capabilities & PortCapability.CAPABILITY_MASK_NOTICE:
            self.raise_trap(port, Trap.CAPABILITIES_CHANGED)

    def raise_trap(self, port: Port, trap: Trap) -> None:
        if port.sm_lid:
            if self.traps is None:
                self.traps = Traps(self.mailroom.scheduler, self.send_by_lid)
            self.traps.send(port, trap)

    def key_checked(self, port: Port, is_right: bool) -> None:
        """If the key's owner stays away for a lease after a violation, anyone may read it (IBA 14.2.4.2)."""
        if port not in self.leases:
            self.leases[port] = Timer(self.mailroom.scheduler, partial(end_lease, port))
        lease: Timer = self.leases[port]
        if is_right:
            lease.stop()
        elif port.m_key_lease and not lease.is_running():
            lease.start(port.m_key_lease * SECOND)


class Departure(Task):
    def __init__(self, firmware: NodeFirmware, smp: Buffer, peer: MadAddress, port: Port) -> None:
        Task.__init__(self)
        self.firmware = firmware
        self.smp = smp
        self.peer = peer
        self.port = port

    def run(self) -> None:
        self.firmware.send_by_lid(self.port, self.smp, self.peer)


def end_lease(port: Port) -> None:
    port.m_key_protection = 0


def is_directed(mad: Buffer) -> bool:
    return mad.get(0, Mad.mad_class) == DIRECTED_CLASS


def datagram(mad: Buffer, slid: int, dlid: int) -> Burst:
    """The packet of an SMP."""
    burst = Burst(DATAGRAM, DATAGRAM)
    burst.payload = mad
    burst.length = burst.mtu = MAD_SIZE
    burst.vl = MANAGEMENT_VL
    burst.slid = slid
    burst.dlid = dlid
    burst.pkey = DEFAULT_PKEY
    return burst
