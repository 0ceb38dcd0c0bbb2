"""Traps: how a node tells its subnet manager of a change (IBA 14.3)."""

from collections.abc import Callable
from dataclasses import dataclass

from softhca.fabric.port import Port
from softhca.mad.messages import MadAddress
from softhca.native import Buffer
from softhca.scheduler import SECOND, Scheduler, Timer
from softhca.wire.headers import SMI_QPN
from softhca.wire.mad import Method, NodeType, Notice, SmpAttribute, Trap, new_smp

URGENT = 1
INFORMATIONAL = 4
# Only a switch sees its TrapRepress for certain: an adapter's goes to its driver.
ATTEMPTS = {Trap.LINK_STATE_CHANGED: 4, Trap.CAPABILITIES_CHANGED: 1}
REPEAT_INTERVAL = SECOND


@dataclass
class Pending:
    transaction: int
    attempts: int


def notice_of(port: Port, trap: Trap) -> Notice:
    notice = Notice(is_generic=True, trap=trap, issuer_lid=port.lid)
    if trap is Trap.LINK_STATE_CHANGED:
        notice.severity, notice.producer, notice.switch_lid = URGENT, NodeType.SWITCH, port.lid
    else:
        notice.severity, notice.producer = INFORMATIONAL, NodeType.CHANNEL_ADAPTER
        notice.port_lid, notice.capabilities = port.lid, port.capabilities
    return notice


class Traps:
    """A trap is repeated until it is repressed, since the link that it tells of may have been its way."""

    def __init__(self, scheduler: Scheduler, transmit: Callable[[Port, Buffer, MadAddress], None]) -> None:
        self.transmit = transmit
        self.timer = Timer(scheduler, self.repeat)
        self.pending: dict[tuple[Port, Trap], Pending] = {}
        self.raised = 0

    def send(self, port: Port, trap: Trap) -> None:
        self.raised += 1
        self.pending[port, trap] = Pending(self.raised, ATTEMPTS[trap])
        self.timer.start(0)

    def repeat(self) -> None:
        for (port, trap), pending in list(self.pending.items()):
            smp = new_smp(Method.TRAP, SmpAttribute.NOTICE, bytes(notice_of(port, trap)))
            smp.transaction, smp.m_key = pending.transaction, port.m_key
            self.transmit(port, smp, MadAddress(port.sm_lid, SMI_QPN))
            pending.attempts -= 1
            if not pending.attempts:
                del self.pending[port, trap]
        if self.pending:
            self.timer.start(REPEAT_INTERVAL)

    def repress(self, transaction: int) -> None:
        self.pending = {key: one for key, one in self.pending.items() if one.transaction != transaction}
