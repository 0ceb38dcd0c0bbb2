"""The built-in manager at work: it follows changes, answers MADs, and makes way for another manager."""

from collections.abc import Generator
from functools import partial

from softhca.agents.firmware import Mailroom, NodeFirmware
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.port import Port
from softhca.fabric.port_states import PortState
from softhca.fabric.subnet import Subnet
from softhca.mad.dispatch import Agent, Dispatcher, Transaction
from softhca.mad.messages import MadAddress
from softhca.management.administrator import Administrator, SaAgent
from softhca.management.manager import SUBNET_TIMEOUT, Assignment, SubnetManager
from softhca.management.routing import trace
from softhca.native import Buffer
from softhca.scheduler import MILLISECOND, Timer
from softhca.wire.headers import DEFAULT_GID_PREFIX, DEFAULT_PKEY, PERMISSIVE_LID, SMI_QPN
from softhca.wire.mad import (
    MAX_HOPS,
    SMP_CLASS_VERSION,
    SMP_CLASSES,
    MadClass,
    Method,
    PortCapability,
    PortInfo,
    Smp,
    SmpAttribute,
    new_smp,
)

SMP_TIMEOUT = 200 * MILLISECOND
SMP_RETRIES = 150  # a guest's driver can be slow to post its first receives
FIRST_AGENT = 1 << 31  # clear of the agents of a host that shares its port with the manager
Dialogue = Generator[Smp, Smp, None]
"""Yields each request, and is sent its response."""


def bring_up(assignment: Assignment) -> Dialogue:
    """A driver learns of its LID and P_Keys only from the SMPs that it passes to its card."""
    info = PortInfo.parse((yield new_smp(Method.GET, SmpAttribute.PORT_INFO)).payload)
    yield new_smp(Method.SET, SmpAttribute.PKEY_TABLE, DEFAULT_PKEY.to_bytes(2))
    states = [state for state in (PortState.ARMED, PortState.ACTIVE) if state > info.state]
    info.lid, info.lmc, info.sm_lid = assignment
    info.gid_prefix, info.subnet_timeout = DEFAULT_GID_PREFIX, SUBNET_TIMEOUT
    info.state = info.physical_state = 0  # no change
    info.client_reregister = bool(info.capabilities & PortCapability.CLIENT_REREGISTRATION)
    yield new_smp(Method.SET, SmpAttribute.PORT_INFO, bytes(info))
    for state in states:
        info.state, info.client_reregister = state, False
        yield new_smp(Method.SET, SmpAttribute.PORT_INFO, bytes(info))


class Conversation(Agent):
    """Holds one dialogue with one port, along a directed route."""

    def __init__(self, dispatcher: Dispatcher, route: list[Port], m_key: int, dialogue: Dialogue) -> None:
        super().__init__(False)
        self.dispatcher = dispatcher
        self.path = bytes([0, *(port.number for port in route)])
        self.m_key = m_key
        self.dialogue = dialogue
        self.asked = 0
        dispatcher.register(self)
        self.ask(next(dialogue))

    def ask(self, smp: Smp) -> None:
        self.asked += 1
        smp.mad_class, smp.transaction, smp.m_key = MadClass.SUBNET_DIRECTED_ROUTE, self.asked, self.m_key
        smp.initial_path, smp.hop_count = self.path, len(self.path) - 1
        smp.route_slid = smp.route_dlid = PERMISSIVE_LID
        self.dispatcher.send(self, smp, MadAddress(PERMISSIVE_LID, SMI_QPN), SMP_TIMEOUT, SMP_RETRIES)

    def receive(self, message: Buffer, peer: MadAddress) -> None:
        """It goes on after a refusal, which is what a repeated change of state gets."""
        try:
            self.ask(self.dialogue.send(Smp.at(message)))
        except StopIteration:
            self.end()

    def time_out(self, request: Transaction) -> None:
        self.end()

    def end(self) -> None:
        if self.number in self.dispatcher.agents:
            self.dispatcher.unregister(self)


class SmAgent(Agent):
    """Answers SMInfo, and represses traps: the manager has heard of each change already."""

    def __init__(self, dispatcher: Dispatcher, administrator: Administrator, home: Port) -> None:
        super().__init__(False)
        self.dispatcher = dispatcher
        self.administrator = administrator
        self.home = home
        dispatcher.register(self)
        for mad_class in SMP_CLASSES:
            dispatcher.serve(self, mad_class, SMP_CLASS_VERSION, [Method.GET, Method.TRAP])

    def receive(self, message: Buffer, peer: MadAddress) -> None:
        smp = Smp.at(message)
        if smp.method == Method.TRAP:
            smp.method = Method.TRAP_REPRESS
        else:
            smp.method, smp.payload = Method.GET_RESPONSE, bytes(self.administrator.sm_info(self.home))
            smp.is_returning = smp.mad_class == MadClass.SUBNET_DIRECTED_ROUTE
        self.dispatcher.send(self, smp, peer)


class BuiltinManager(SubnetManager):
    """On each island it lives on port 0 of a switch, or else on one of two adapters that share a cable."""

    def __init__(self, subnet: Subnet, mailroom: Mailroom) -> None:
        super().__init__(subnet)
        self.scheduler = mailroom.scheduler
        self.administrator = Administrator(self)
        self.dispatchers: dict[Port, Dispatcher] = {}
        self.conversations: dict[Port, Conversation] = {}
        self.rivals: set[Port] = set()
        self.timer = Timer(self.scheduler, self.sweep)
        mailroom.listeners.append(self.notice)

    def notice(self, port: Port) -> None:
        """A link or a capability mask has changed."""
        if port.state is PortState.DOWN:
            self.administrator.groups.drop(port)
        # A manager that has died is no rival, but one whose cable is pulled still is.
        is_rival = bool(port.capabilities & PortCapability.IS_SM)
        if is_rival != (port in self.rivals):
            self.rivals ^= {port}
            self.is_in_charge = not self.rivals
        if self.is_in_charge:
            self.timer.start(0)
        else:
            self.timer.stop()
            self.end_conversations()
            self.move_to(set())

    def sweep(self) -> None:
        self.timer.stop()
        self.end_conversations()
        super().sweep()
        self.move_to(set(self.homes.values()))
        self.administrator.index()

    def end_conversations(self) -> None:
        while self.conversations:
            self.conversations.popitem()[1].end()

    def move_to(self, homes: set[Port]) -> None:
        for port in self.dispatchers.keys() - homes:
            del self.dispatchers[port], firmware_of(port).managers[port]
            if port.number == 0:
                port.capabilities &= ~PortCapability.IS_SM.value
        for port in homes:
            self.dispatcher_at(port)

    def dispatcher_at(self, home: Port) -> Dispatcher:
        if home not in self.dispatchers:
            firmware = firmware_of(home)
            dispatcher = Dispatcher(self.scheduler, partial(firmware.send, home), home.node.place)
            dispatcher.registrations = FIRST_AGENT
            self.dispatchers[home] = firmware.managers[home] = dispatcher
            SmAgent(dispatcher, self.administrator, home)
            SaAgent(dispatcher, self.administrator, home)
            if home.number == 0:  # an adapter's capability mask is its driver's
                home.capabilities |= PortCapability.IS_SM
        return self.dispatchers[home]

    def configure(self, port: Port, assignment: Assignment) -> None:
        home = self.homes[port]
        if isinstance(port.node, ChannelAdapter) and port.node.has_driver() and port is not home:
            route = trace(home, assignment.lid)
            if route and len(route) <= MAX_HOPS:
                dispatcher = self.dispatcher_at(home)
                self.conversations[port] = Conversation(dispatcher, route, port.m_key, bring_up(assignment))
                return
        port.pkeys[0] = DEFAULT_PKEY
        super().configure(port, assignment)


def firmware_of(port: Port) -> NodeFirmware:
    assert isinstance(port.node.firmware, NodeFirmware)
    return port.node.firmware
