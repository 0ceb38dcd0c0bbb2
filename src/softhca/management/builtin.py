"""The built-in subnet manager (SM) of a running fabric.

It sweeps again whenever a link changes, and it answers the management datagrams (MADs) that are addressed to
the SM or to its administrator. A subnet has one master SM at a time, so this one stands aside for as long as
a program such as OpenSM declares itself an SM on any port.
"""

from functools import partial

from softhca.agents.firmware import firmware_of
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.port import Port
from softhca.fabric.port_states import PortState
from softhca.fabric.subnet import Subnet
from softhca.mad.dispatch import Agent, Dispatcher
from softhca.mad.messages import MadAddress, turn_into_response
from softhca.management.administrator import Administrator, SaAgent
from softhca.management.bring_up import PortBringUp
from softhca.management.manager import LidAssignment, SubnetManager
from softhca.management.routing import follow_tables
from softhca.native import Buffer
from softhca.scheduler import Scheduler, Timer
from softhca.wire.headers import DEFAULT_PKEY
from softhca.wire.mad import MAX_HOPS, SMP_CLASS_VERSION, SMP_CLASSES, Method, PortCapability, Smp

# The manager's agents have numbers above this, so that they differ from those of a host on the same port.
AGENT_NUMBER_BASE = 1 << 31


class SmAgent(Agent):
    """Answers a Get of SMInfo, and represses traps. The manager has already heard of what a trap reports."""

    def __init__(self, dispatcher: Dispatcher, administrator: Administrator, sm_port: Port) -> None:
        super().__init__(uses_rmpp=False)
        self.dispatcher = dispatcher
        self.administrator = administrator
        self.sm_port = sm_port
        dispatcher.register(self)
        for mad_class in SMP_CLASSES:
            dispatcher.serve(self, mad_class, SMP_CLASS_VERSION, [Method.GET, Method.TRAP])

    def receive(self, message: Buffer, peer: MadAddress) -> None:
        smp = Smp.at(message)
        if smp.method == Method.TRAP:
            smp.method = Method.TRAP_REPRESS
        else:
            turn_into_response(smp)
            smp.payload = bytes(self.administrator.sm_info(self.sm_port))
        self.dispatcher.send(self, smp, peer)


class BuiltinManager(SubnetManager):
    """On each island it runs on port 0 of a switch, or else on one of two adapters that share a cable.

    The subnet's nodes must have their firmware already.
    """

    def __init__(self, subnet: Subnet, scheduler: Scheduler) -> None:
        super().__init__(subnet)
        self.scheduler = scheduler
        self.administrator = Administrator(self)
        self.dispatchers: dict[Port, Dispatcher] = {}
        self.bring_ups: dict[Port, PortBringUp] = {}
        self.other_managers: set[Port] = set()
        self.sweep_timer = Timer(scheduler, self.sweep)
        for node in subnet.nodes:
            firmware_of(node).on_port_change = self.on_port_change

    def on_port_change(self, port: Port) -> None:
        """The port's link or its capability mask has changed."""
        if port.state is PortState.DOWN:
            self.administrator.groups.remove_port(port)
        # The bit IsSM is cleared when the other manager exits, but it stays set if only its link goes down.
        if port.capabilities & PortCapability.IS_SM:
            self.other_managers.add(port)
        else:
            self.other_managers.discard(port)
        self.is_master = not self.other_managers
        if self.is_master:
            self.sweep_timer.start(0)
        else:
            self.sweep_timer.stop()
            self.end_bring_ups()
            self.run_on(set())

    def sweep(self) -> None:
        self.sweep_timer.stop()
        self.end_bring_ups()
        super().sweep()
        self.run_on(set(self.sm_ports.values()))
        self.administrator.index_ports()

    def end_bring_ups(self) -> None:
        while self.bring_ups:
            self.bring_ups.popitem()[1].end()

    def run_on(self, sm_ports: set[Port]) -> None:
        """Makes the manager and its administrator answer on these ports, and on no others."""
        for port in self.dispatchers.keys() - sm_ports:
            del self.dispatchers[port], firmware_of(port.node).manager_dispatchers[port]
            if port.number == 0:
                port.capabilities &= ~PortCapability.IS_SM.value
        for port in sm_ports:
            self.dispatcher_at(port)

    def dispatcher_at(self, sm_port: Port) -> Dispatcher:
        """Starts the agents on that port, unless they are there already."""
        if sm_port not in self.dispatchers:
            firmware = firmware_of(sm_port.node)
            dispatcher = Dispatcher(self.scheduler, partial(firmware.send, sm_port), sm_port.node.place)
            dispatcher.last_agent_number = AGENT_NUMBER_BASE
            self.dispatchers[sm_port] = firmware.manager_dispatchers[sm_port] = dispatcher
            SmAgent(dispatcher, self.administrator, sm_port)
            SaAgent(dispatcher, self.administrator, sm_port)
            if sm_port.number == 0:  # On an adapter, only the driver changes the capability mask.
                sm_port.capabilities |= PortCapability.IS_SM
        return self.dispatchers[sm_port]

    def configure(self, port: Port, assignment: LidAssignment) -> None:
        sm_port = self.sm_ports[port]
        if isinstance(port.node, ChannelAdapter) and port.node.has_driver() and port is not sm_port:
            route = follow_tables(sm_port, assignment.lid)
            if route and len(route) <= MAX_HOPS:
                self.bring_ups[port] = PortBringUp(self.dispatcher_at(sm_port), route, port.m_key, assignment)
                return
        port.pkeys[0] = DEFAULT_PKEY
        super().configure(port, assignment)
