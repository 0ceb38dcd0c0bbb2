"""Brings up one port with real subnet management packets (SMPs), as OpenSM would.

The built-in manager configures most ports by writing to them. But a driver learns of its local identifier
(LID) and its partition keys (P_Keys) only from the SMPs that it passes on to its adapter. So a port that has
a driver gets those SMPs, along a directed route, since it may have no LID yet.
"""

from collections.abc import Generator

from softhca.agents.port_info import NO_CHANGE
from softhca.fabric.port import Port
from softhca.fabric.port_states import PortState
from softhca.mad.dispatch import Agent, Dispatcher, Transaction
from softhca.mad.messages import MadAddress
from softhca.management.manager import SUBNET_TIMEOUT, LidAssignment
from softhca.native import Buffer
from softhca.scheduler import MILLISECOND
from softhca.wire.headers import DEFAULT_GID_PREFIX, DEFAULT_PKEY, PERMISSIVE_LID, SMI_QPN
from softhca.wire.mad import MadClass, Method, PortCapability, PortInfo, Smp, SmpAttribute, new_smp

SMP_TIMEOUT = 200 * MILLISECOND
SMP_RETRIES = 150  # A guest's driver can be slow to post its first receives.
PKEY_SIZE = 2


def bring_up_requests(assignment: LidAssignment) -> Generator[Smp, Smp, None]:
    """Yields each request, and is sent its response."""
    info = PortInfo.parse((yield new_smp(Method.GET, SmpAttribute.PORT_INFO)).payload)
    yield new_smp(Method.SET, SmpAttribute.PKEY_TABLE, DEFAULT_PKEY.to_bytes(PKEY_SIZE))
    states = [state for state in (PortState.ARMED, PortState.ACTIVE) if state > info.state]
    info.lid, info.lmc, info.sm_lid = assignment
    info.gid_prefix, info.subnet_timeout = DEFAULT_GID_PREFIX, SUBNET_TIMEOUT
    info.state = info.physical_state = NO_CHANGE
    # This bit asks the host to join its multicast groups again.
    info.client_reregister = bool(info.capabilities & PortCapability.CLIENT_REREGISTRATION)
    yield new_smp(Method.SET, SmpAttribute.PORT_INFO, bytes(info))
    for state in states:
        info.state, info.client_reregister = state, False
        yield new_smp(Method.SET, SmpAttribute.PORT_INFO, bytes(info))


class PortBringUp(Agent):
    """Sends those requests one by one. `route` has the exit ports from the manager to the port."""

    def __init__(
        self, dispatcher: Dispatcher, route: list[Port], m_key: int, assignment: LidAssignment
    ) -> None:
        super().__init__(uses_rmpp=False)
        self.dispatcher = dispatcher
        self.initial_path = bytes([0, *(port.number for port in route)])
        self.m_key = m_key
        self.requests = bring_up_requests(assignment)
        self.last_transaction = 0
        dispatcher.register(self)
        self.send(next(self.requests))

    def send(self, smp: Smp) -> None:
        self.last_transaction += 1
        smp.mad_class = MadClass.SUBNET_DIRECTED_ROUTE
        smp.transaction, smp.m_key = self.last_transaction, self.m_key
        smp.initial_path, smp.hop_count = self.initial_path, len(self.initial_path) - 1
        smp.dr_slid = smp.dr_dlid = PERMISSIVE_LID
        self.dispatcher.send(self, smp, MadAddress(PERMISSIVE_LID, SMI_QPN), SMP_TIMEOUT, SMP_RETRIES)

    def receive(self, message: Buffer, peer: MadAddress) -> None:
        """A bad status is ignored, because a port refuses the retry of a change of state that it has made."""
        try:
            self.send(self.requests.send(Smp.at(message)))
        except StopIteration:
            self.end()

    def time_out(self, transaction: Transaction) -> None:
        self.end()

    def end(self) -> None:
        if self.number in self.dispatcher.agents:
            self.dispatcher.unregister(self)
