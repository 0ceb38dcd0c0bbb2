"""Traps: how a node tells its subnet manager of a change without being asked (IBA 14.3).

A trap is a subnet management packet (SMP) that carries a Notice. The manager confirms it with a TrapRepress,
and usually sweeps the subnet to see what has changed. Until then the node repeats the trap, because the link
whose failure it reports may have been its way to the manager.

Other traps report a packet with a bad partition key (P_Key) or queue key (Q_Key). Any program can cause a
flood of those, so a port reports at most one in each subnet timeout, which the manager sets (IBA 13.4.9).
The packets in between are only counted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from softhca.fabric.port import Port
from softhca.mad.messages import MadAddress
from softhca.scheduler import SECOND, Scheduler, Timer
from softhca.wire.burst import Burst
from softhca.wire.headers import SMI_QPN, TIME_UNIT
from softhca.wire.mad import (
    BadKeyNotice,
    Mad,
    Method,
    NodeType,
    Notice,
    SmpAttribute,
    SwitchPkeyNotice,
    Trap,
    new_smp,
)
from softhca.wire.opcodes import Service

ATTEMPTS = 4
REPEAT_INTERVAL = SECOND


class Severity(IntEnum):
    URGENT = 1
    SECURITY = 2
    INFORMATIONAL = 4


@dataclass
class PendingTrap:
    notice: Notice
    transaction: int
    attempts_left: int
    due_at: int


def change_notice(port: Port, trap: Trap) -> Notice:
    if trap is Trap.LINK_STATE_CHANGED:
        return Notice(severity=Severity.URGENT, switch_lid=port.lid)
    return Notice(severity=Severity.INFORMATIONAL, port_lid=port.lid, capabilities=port.capabilities)


def violation_notice(port: Port, burst: Burst, trap: Trap) -> Notice:
    """Only a datagram names the QP that has sent it, and only a global route header has GIDs."""
    is_datagram = burst.head.service is Service.UD
    notice: BadKeyNotice | SwitchPkeyNotice
    if trap is Trap.BAD_PKEY_AT_SWITCH_PORT:
        notice = SwitchPkeyNotice(reporting_lid=port.end_port().lid, port=port.number)
        notice.has_slid = notice.has_dlid = notice.has_key = notice.has_sl = notice.has_dest_qp = True
        notice.has_source_qp = is_datagram
        notice.has_sgid = notice.has_dgid = burst.grh is not None
    else:
        notice = BadKeyNotice()
    notice.severity = Severity.SECURITY
    notice.key = burst.qkey if trap is Trap.BAD_QKEY else burst.pkey
    notice.slid, notice.dlid, notice.sl, notice.dest_qp = burst.slid, burst.dlid, burst.sl, burst.dest_qp
    if is_datagram:
        notice.source_qp = burst.source_qp
    if burst.grh is not None:
        notice.sgid, notice.dgid = burst.grh.sgid, burst.grh.dgid
    return notice


class TrapSender:
    """The traps of one node. A new trap replaces a pending one of the same port and severity."""

    def __init__(self, scheduler: Scheduler, transmit: Callable[[Port, Mad, MadAddress], None]) -> None:
        self.scheduler = scheduler
        self.transmit = transmit
        self.timer = Timer(scheduler, self.transmit_due)
        self.pending: dict[tuple[Port, Severity], PendingTrap] = {}
        self.last_transaction = 0
        self.silent_until: dict[Port, int] = {}
        """When each end port may next report a bad key."""

    def report_change(self, port: Port, trap: Trap) -> None:
        self.send(port, trap, change_notice(port, trap))

    def report_violation(self, port: Port, burst: Burst, trap: Trap) -> None:
        end_port = port.end_port()
        if self.scheduler.now >= self.silent_until.get(end_port, 0):
            self.keep_silent(end_port)
            self.send(end_port, trap, violation_notice(port, burst, trap))

    def keep_silent(self, port: Port) -> None:
        self.silent_until[port] = self.scheduler.now + (TIME_UNIT << port.subnet_timeout)

    def send(self, port: Port, trap: Trap, notice: Notice) -> None:
        notice.is_generic, notice.trap, notice.issuer_lid = True, trap, port.lid
        notice.producer = NodeType.SWITCH if port.number == 0 else NodeType.CHANNEL_ADAPTER
        # A manager causes this trap when it starts or ends, and then nobody may be there to repress it.
        attempts = 1 if trap is Trap.CAPABILITIES_CHANGED else ATTEMPTS
        self.last_transaction += 1
        pending = PendingTrap(notice, self.last_transaction, attempts, self.scheduler.now)
        self.pending[port, Severity(notice.severity)] = pending
        self.timer.start(0)

    def transmit_due(self) -> None:
        now = self.scheduler.now
        for (port, severity), pending in list(self.pending.items()):
            if pending.due_at > now:
                continue
            pending.due_at = now + REPEAT_INTERVAL
            if severity is Severity.SECURITY:
                self.keep_silent(port)
                pending.due_at = max(pending.due_at, self.silent_until[port])
            pending.attempts_left -= 1
            if not pending.attempts_left:
                del self.pending[port, severity]
            smp = new_smp(Method.TRAP, SmpAttribute.NOTICE, bytes(pending.notice))
            smp.transaction, smp.m_key = pending.transaction, port.m_key
            self.transmit(port, smp, MadAddress(port.sm_lid, SMI_QPN))
        self.set_timer()

    def repress(self, transaction: int) -> None:
        self.pending = {key: one for key, one in self.pending.items() if one.transaction != transaction}
        self.set_timer()

    def set_timer(self) -> None:
        if self.pending:
            due_at = min(pending.due_at for pending in self.pending.values())
            self.timer.start(max(due_at - self.scheduler.now, 0))
        else:
            self.timer.stop()
