"""Traps: how a node tells its subnet manager of a change without being asked (IBA 14.3).

A trap is a subnet management packet (SMP) that carries a Notice. The manager confirms it with a TrapRepress,
and usually sweeps the subnet to see what has changed. Until then the node repeats the trap, because the link
whose failure it reports may have been its way to the manager.
"""

from collections.abc import Callable
from dataclasses import dataclass

from softhca.fabric.port import Port
from softhca.mad.messages import MadAddress
from softhca.scheduler import SECOND, Scheduler, Timer
from softhca.wire.headers import SMI_QPN
from softhca.wire.mad import Mad, Method, NodeType, Notice, SmpAttribute, Trap, new_smp

# The severities of a Notice.
URGENT = 1
INFORMATIONAL = 4
# An adapter sends its trap only once: the TrapRepress goes to its driver, so its firmware may never see it.
ATTEMPTS = {Trap.LINK_STATE_CHANGED: 4, Trap.CAPABILITIES_CHANGED: 1}
REPEAT_INTERVAL = SECOND


@dataclass
class PendingTrap:
    transaction: int
    attempts_left: int


def notice_of(port: Port, trap: Trap) -> Notice:
    notice = Notice(is_generic=True, trap=trap, issuer_lid=port.lid)
    if trap is Trap.LINK_STATE_CHANGED:
        notice.severity, notice.producer, notice.switch_lid = URGENT, NodeType.SWITCH, port.lid
    else:
        notice.severity, notice.producer = INFORMATIONAL, NodeType.CHANNEL_ADAPTER
        notice.port_lid, notice.capabilities = port.lid, port.capabilities
    return notice


class TrapSender:
    """The traps of one node. A new trap replaces a pending one of the same port and number."""

    def __init__(self, scheduler: Scheduler, transmit: Callable[[Port, Mad, MadAddress], None]) -> None:
        self.transmit = transmit
        self.timer = Timer(scheduler, self.transmit_pending)
        self.pending: dict[tuple[Port, Trap], PendingTrap] = {}
        self.last_transaction = 0

    def send(self, port: Port, trap: Trap) -> None:
        self.last_transaction += 1
        self.pending[port, trap] = PendingTrap(self.last_transaction, ATTEMPTS[trap])
        self.timer.start(0)

    def transmit_pending(self) -> None:
        for (port, trap), pending in list(self.pending.items()):
            smp = new_smp(Method.TRAP, SmpAttribute.NOTICE, bytes(notice_of(port, trap)))
            smp.transaction, smp.m_key = pending.transaction, port.m_key
            self.transmit(port, smp, MadAddress(port.sm_lid, SMI_QPN))
            pending.attempts_left -= 1
            if not pending.attempts_left:
                del self.pending[port, trap]
        if self.pending:
            self.timer.start(REPEAT_INTERVAL)

    def repress(self, transaction: int) -> None:
        self.pending = {key: one for key, one in self.pending.items() if one.transaction != transaction}
