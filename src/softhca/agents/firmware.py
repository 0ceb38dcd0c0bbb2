"""A node's own processor, which handles the management datagrams (MADs) that no driver is there to receive.

It passes directed-route subnet management packets (SMPs) on to the next node, hands requests to the node's
agents, sends their responses, and reports changes to the subnet manager by traps.

A switch always works this way. An adapter does until a driver takes over its queue pairs QP0 and QP1, so a
manager can bring up thousands of nodes on which nothing has booted. The built-in manager has no host under
it either, so its MADs come and go through the firmware of the node that it runs on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Final, final

from softhca.agents.answers import answer_in_place
from softhca.agents.port_info import COMMON_CAPABILITIES
from softhca.agents.traps import TrapSender
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.firmware import Firmware
from softhca.fabric.inbox import Inbox
from softhca.fabric.node import FabricNode
from softhca.fabric.port import Port
from softhca.fabric.switch import Switch
from softhca.mad.directed import ARRIVED, CONTINUES_BY_LID, advance, final_lid, starts_by_lid
from softhca.mad.dispatch import Dispatcher
from softhca.mad.messages import (
    MadAddress,
    copy_packet,
    copy_smp,
    is_directed,
    is_for_firmware,
    is_get_or_set,
    is_response,
    is_smp,
    turn_into_refusal,
)
from softhca.mad.tracing import trace_handled, trace_received, trace_sent
from softhca.mad.unserved import UnservedRequests
from softhca.native import U64, Buffer
from softhca.scheduler import SECOND, Scheduler, Task, Timer
from softhca.trace import TRACE_MAD
from softhca.wire.burst import Burst
from softhca.wire.headers import (
    DEFAULT_PKEY,
    GSI_QKEY,
    GSI_QPN,
    MANAGEMENT_VL,
    PERMISSIVE_LID,
    SMI_QPN,
)
from softhca.wire.mad import MAD_SIZE, Mad, PortCapability, Smp, Trap
from softhca.wire.opcodes import SEQUENCES, Opcode, Operation, Service

UD_SEND_ONLY: Final[Opcode] = SEQUENCES[Service.UD, Operation.SEND, None].only
SWITCH_PKEYS: Final = 8
WRONG_QP_OR_LANE: Final[str] = "SMPs, QP0 and VL15 go together"


@final
class FirmwareInbox(Inbox):
    """All nodes share one, because most of them never get a MAD."""

    def process(self, burst: Burst, port: Port) -> None:
        firmware_of(port.node).receive(burst, port)


@final
class RetrainLink(Task):
    def __init__(self, port: Port) -> None:
        Task.__init__(self)
        self.port = port

    def run(self) -> None:
        if self.port.link is not None:
            self.port.link.retrain()


@final
class NodeFirmware(Firmware):
    def __init__(self, node: FabricNode, inbox: Inbox) -> None:
        self.node = node
        self.inbox = inbox
        self.scheduler: Scheduler = inbox.scheduler
        self.adapter: ChannelAdapter | None = node if isinstance(node, ChannelAdapter) else None
        self.traps: TrapSender | None = None
        self.unserved: UnservedRequests | None = None
        self.m_key_leases: dict[Port, Timer] = {}
        # The built-in manager sets these two. It has a dispatcher on each port that it runs on, and it hears
        # of each change of a link or of a capability mask without a trap.
        self.manager_dispatchers: dict[Port, Dispatcher] = {}
        self.on_port_change: Callable[[Port], None] | None = None

    # Receiving

    def take(self, burst: Burst, port: Port) -> bool:
        if burst.head is not UD_SEND_ONLY or burst.length != MAD_SIZE:
            return False
        if self.adapter is not None and self.adapter.has_driver() and not self.is_for_manager(burst, port):
            return False
        self.inbox.put(burst, port)
        return True

    def is_for_manager(self, burst: Burst, port: Port) -> bool:
        """Where no switch joins two adapters, the built-in manager shares a port with a host's driver."""
        dispatcher: Dispatcher | None = self.manager_dispatchers.get(port)
        if dispatcher is None:
            return False
        mad = Mad.at(burst.payload, burst.offset)
        return not is_for_firmware(mad) and dispatcher.has_agent_for(mad)

    def receive(self, burst: Burst, port: Port) -> None:
        if burst.dest_qp == SMI_QPN:
            self.receive_on_qp0(burst, port)
        else:
            self.receive_on_qp1(burst, port)

    def receive_on_qp0(self, burst: Burst, port: Port) -> None:
        smp = copy_smp(burst.payload, burst.offset)
        if burst.vl != MANAGEMENT_VL or not is_smp(smp):
            port.node.drop(burst, WRONG_QP_OR_LANE)
        elif not is_directed(smp) or self.follow_route(smp, port):
            self.handle(smp, sender_of(burst, port.end_port()), port)

    def receive_on_qp1(self, burst: Burst, port: Port) -> None:
        """Unlike QP0, QP1 checks a packet's partition key (P_Key) and queue key (Q_Key)."""
        mad = copy_packet(burst.payload, burst.offset, MAD_SIZE)
        end_port = port.end_port()
        peer = sender_of(burst, end_port)
        peer.pkey_index = end_port.find_pkey(burst.pkey)
        if burst.vl == MANAGEMENT_VL or is_smp(mad):
            port.node.drop(burst, WRONG_QP_OR_LANE)
        elif peer.pkey_index < 0:
            end_port.refuse_pkey(
                burst, f"P_Key {burst.pkey:#06x} matches no entry in the table of {end_port}"
            )
        elif burst.qkey != GSI_QKEY:
            end_port.refuse_qkey(burst, GSI_QKEY)
        else:
            self.handle(mad, peer, port)

    def follow_route(self, smp: Smp, entry: Port) -> bool:
        """Returns whether a directed route ends here. If it does not, a switch passes the SMP on."""
        step = advance(smp, entry.number)
        if step != ARRIVED and self.adapter is None:
            if TRACE_MAD.is_on and step > 0:
                trace_handled(self.node.place, f"port {step} forwards", smp)
            self.continue_route(smp, step, entry)
        return step == ARRIVED

    def handle(self, mad: Mad, peer: MadAddress, port: Port) -> None:
        if TRACE_MAD.is_on:
            trace_received(self.node.place, f"port {port.number} receives", mad, peer)
        end_port = port.end_port()
        if is_for_firmware(mad):
            if answer_in_place(port, mad, False):
                self.send(port, mad, peer)
        elif end_port in self.manager_dispatchers:
            self.manager_dispatchers[end_port].deliver(mad, peer)
        elif is_get_or_set(mad):
            turn_into_refusal(mad)
            self.send(port, mad, peer)
        elif not is_response(mad):
            if self.unserved is None:
                self.unserved = UnservedRequests(self.node.place)
            self.unserved.add(mad, peer, end_port.number, end_port.counters)

    # Sending

    def send(self, port: Port, mad: Mad, peer: MadAddress) -> None:
        if TRACE_MAD.is_on:
            trace_sent(self.node.place, f"port {port.end_port().number} sends", mad, peer)
        if is_directed(mad):
            smp = Smp.at(mad)
            if not starts_by_lid(smp):
                self.continue_route(smp, advance(smp, 0), port)
                return
        self.send_by_lid(port, mad, peer)

    def continue_route(self, smp: Smp, step: int, port: Port) -> None:
        """`step` is what `advance` has returned. An SMP whose route names no port of this node is dropped."""
        if step == CONTINUES_BY_LID:
            self.send_by_lid(port, smp, MadAddress(final_lid(smp), SMI_QPN))
        elif step > 0:
            exit_port: Port | None = self.node.ports.get(step)
            if exit_port is not None:
                exit_port.send(smp_burst(smp, PERMISSIVE_LID, PERMISSIVE_LID), 0)

    def send_by_lid(self, port: Port, mad: Mad, peer: MadAddress) -> None:
        end_port = port.end_port()
        burst = smp_burst(mad, end_port.lid | peer.path_bits, peer.lid)
        burst.sl = peer.sl
        if not is_smp(mad):  # Other MADs are ordinary datagrams from QP1, with keys and on a data lane.
            burst.vl = 0
            burst.source_qp = GSI_QPN
            burst.dest_qp = peer.qpn
            burst.qkey = peer.qkey
            burst.pkey = end_port.pkeys[peer.pkey_index]
        if self.adapter is not None:
            self.adapter.send(burst, end_port)
        else:  # A switch forwards its own packet as one that has come in through port 0.
            self.node.receive(burst, end_port)

    # Changes at the node's ports

    def retrain(self, port: Port) -> None:
        """The link goes down in a later turn, so that the response to the SMP that asked can still leave."""
        self.scheduler.later(RetrainLink(port))

    def link_changed(self, port: Port) -> None:
        node = self.node
        if isinstance(node, Switch):
            node.port_state_changed = True
            self.raise_trap(node.ports[0], Trap.LINK_STATE_CHANGED)
        if self.on_port_change is not None:
            self.on_port_change(port)

    def capabilities_changed(self, port: Port) -> None:
        if self.on_port_change is not None:
            self.on_port_change(port)
        if port.capabilities & PortCapability.CAPABILITY_MASK_NOTICE:
            self.raise_trap(port, Trap.CAPABILITIES_CHANGED)

    def raise_trap(self, port: Port, trap: Trap) -> None:
        if port.sm_lid:
            self.trap_sender().report_change(port, trap)

    def key_violated(self, port: Port, burst: Burst, trap: Trap) -> None:
        """Ethernet has no subnet manager to tell."""
        if port.end_port().sm_lid and not port.is_roce():
            self.trap_sender().report_violation(port, burst, trap)

    def repress_trap(self, transaction: U64) -> None:
        if self.traps is not None:
            self.traps.repress(transaction)

    def trap_sender(self) -> TrapSender:
        if self.traps is None:
            self.traps = TrapSender(self.scheduler, self.send)
        return self.traps

    def key_checked(self, port: Port, is_right: bool) -> None:
        """A wrong management key (M_Key) starts a lease, and the right one stops it (IBA 14.2.4.2).

        If the lease runs out, the manager that knew the key is taken to be gone, and anyone may read the key.
        """
        if port not in self.m_key_leases:
            self.m_key_leases[port] = Timer(self.scheduler, partial(end_m_key_protection, port))
        lease: Timer = self.m_key_leases[port]
        if is_right:
            lease.stop()
        elif port.m_key_lease and not lease.is_running():
            lease.start(port.m_key_lease * SECOND)


def install_firmware(nodes: Iterable[FabricNode], scheduler: Scheduler) -> None:
    node: FabricNode
    inbox = FirmwareInbox(scheduler)
    for node in nodes:
        node.firmware = NodeFirmware(node, inbox)
        if isinstance(node, Switch):
            node.ports[0].capabilities = COMMON_CAPABILITIES | PortCapability.SWITCH_PKEY_TRAP
            node.ports[0].size_tables(SWITCH_PKEYS, 1)


def firmware_of(node: FabricNode) -> NodeFirmware:
    """The firmware that `install_firmware` has given to the node."""
    firmware = node.firmware
    assert isinstance(firmware, NodeFirmware)
    return firmware


def sender_of(burst: Burst, end_port: Port) -> MadAddress:
    peer = MadAddress(burst.slid, burst.source_qp)
    peer.sl = burst.sl
    peer.path_bits = end_port.path_bits(burst.dlid)
    return peer


def end_m_key_protection(port: Port) -> None:
    port.m_key_protection = 0


def smp_burst(smp: Buffer, slid: int, dlid: int) -> Burst:
    """The packet that carries an SMP: a datagram from QP0 to QP0, on the management lane VL15."""
    burst = Burst(UD_SEND_ONLY, UD_SEND_ONLY)
    burst.payload = smp
    burst.length = burst.mtu = MAD_SIZE
    burst.vl = MANAGEMENT_VL
    burst.slid = slid
    burst.dlid = dlid
    burst.pkey = DEFAULT_PKEY
    return burst
