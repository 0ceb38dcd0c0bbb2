"""The queue pair (QP): its life cycle, and the header checks that every arriving packet passes (IBA 9.6).

A program leads a new QP through the states RESET, INIT, RTR (ready to receive) and RTS (ready to send), and
gives it more attributes at each step. states.py has the rules for that.

A packet is accepted if the QP is ready for it, if it comes from the QP's peer, and if its partition key
(P_Key) matches the QP's. A datagram must also have the QP's queue key (Q_Key). Any other packet is dropped
without an answer. A request then goes to the responder, and a response to the completer.
"""

from __future__ import annotations

from typing import Final, final

from softhca.fabric.port import Port, pkeys_match
from softhca.scheduler import NO_TASK
from softhca.trace import TRACE_STATE
from softhca.transport.attributes import QpAttributes
from softhca.transport.codes import Event, MigrationState, QpState, QpType
from softhca.transport.completer import Completer
from softhca.transport.context import Queues, Resources, TransportContext
from softhca.transport.dc_initiator import DcInitiator
from softhca.transport.dc_target import DcTarget
from softhca.transport.drops import Drops
from softhca.transport.outstanding import Outstanding
from softhca.transport.path import Path
from softhca.transport.requester import Requester
from softhca.transport.responder import Responder
from softhca.wire.burst import Burst
from softhca.wire.headers import GSI_QPN, PKEY_FULL_MEMBER, PSN_MASK, SMI_QPN

# The context keeps these attributes as they are given, under the name on the right.
PLAIN_ATTRIBUTES: Final[dict[str, str]] = {
    "access_flags": "access",
    "pkey_index": "pkey_index",
    "qkey": "qkey",
    "path_mtu": "mtu",
    "timeout": "timeout",
    "retry_cnt": "retry_count",
    "rnr_retry": "rnr_retry",
    "max_qp_rd_atomic": "max_rd_atomic",
    "alt_path": "alternate",
    "min_rnr_timer": "min_rnr_timer",
    "max_dest_rd_atomic": "max_dest_rd_atomic",
    "dest_qpn": "dest_qpn",
}


@final
class QueuePair(TransportContext):
    def __init__(self, resources: Resources, number: int, qp_type: QpType, pd: int, queues: Queues) -> None:
        TransportContext.__init__(self, resources, number, qp_type, pd, queues)
        self.outstanding = Outstanding()
        self.requester = Requester(self, self.outstanding)
        self.completer: Completer = self.requester.completer
        self.responder = Responder(self)
        self.dct: DcTarget | None = None  # A DC target has it, and does not use its own responder.
        self.drops: Drops | None = None
        self.is_established = False  # A request has arrived in the RTR state.

    def ring_send_doorbell(self) -> None:
        """A doorbell tells an adapter that the program has posted work."""
        self.scheduler.later(self.requester)

    def ring_receive_doorbell(self) -> None:
        """This matters only in the error state, where new receives are flushed."""
        if self.state is QpState.ERR:
            self.scheduler.later(self.responder)

    # The life cycle

    def modify(self, change: QpAttributes) -> None:
        """Applies attributes that the caller has checked."""
        for name, own_name in PLAIN_ATTRIBUTES.items():
            if getattr(change, name) is not None:
                setattr(self, own_name, getattr(change, name))
        if change.port is not None:
            self.port = self.adapter.ports[change.port]
        if not self.rules.is_connected:
            self.mtu = self.port.mtu_cap
        if change.av is not None:
            self.path = Path(change.av)
        if change.rq_psn is not None:
            self.responder.expected_psn = change.rq_psn
        if change.sq_psn is not None:
            self.outstanding.start_at(change.sq_psn)
        if change.path_mig_state is MigrationState.MIGRATED and self.migration is MigrationState.ARMED:
            self.migrate()
        elif change.path_mig_state is not None:
            self.migration = change.path_mig_state
        if change.state is QpState.SQD and self.state is QpState.RTS:
            self.reports_drained = bool(change.en_sqd_async_notify)
        if change.state is not None:
            self.set_state(change.state)

    def query(self) -> QpAttributes:
        return QpAttributes(
            state=self.state,
            port=self.port.number,
            av=self.path.av,
            rq_psn=self.responder.expected_psn,
            sq_psn=self.outstanding.next_psn & PSN_MASK,
            path_mig_state=self.migration,
            **{name: getattr(self, own_name) for name, own_name in PLAIN_ATTRIBUTES.items()},
        )

    def set_state(self, state: QpState) -> None:
        if self.observer is not None:
            self.observer.before_state(state)
        previous = self.state
        if TRACE_STATE.is_on and state is not previous:
            self.trace(TRACE_STATE, f"goes from {previous.name} to {state.name}{self.describe_entry(state)}")
        self.state = state
        self.is_draining = state is QpState.SQD and (previous is QpState.RTS or self.is_draining)
        if self.on_state is not None:
            self.on_state(state)
        if state is QpState.RESET:
            self.reset()
        elif state is QpState.ERR:
            self.completer.flush()
            self.responder.receiver.flush()
            self.end_connections()
            if self.queues.receive.is_shared and previous is not QpState.ERR:
                self.raise_event(Event.QP_LAST_WQE_REACHED)
        elif state is QpState.SQE:
            self.completer.flush()
        elif state is QpState.RTS or state is QpState.SQD:
            self.ring_send_doorbell()
        if self.extension is not None:
            self.extension.on_state(state)

    def describe_entry(self, state: QpState) -> str:
        """What the QP has learned for this state, as the trace shows it."""
        if state is QpState.INIT:
            return f": {self.type.name} on port {self.port.number}"
        if state is QpState.RTR and self.rules.has_fixed_peer:
            psn = self.responder.expected_psn
            return f": its peer is {self.describe_peer()}, the MTU is {self.mtu}, and it expects PSN {psn:#x}"
        if state is QpState.RTS:
            return f": it sends from PSN {self.outstanding.next_psn & PSN_MASK:#x}"
        return ""

    def stop(self) -> None:
        """Forgets all work, without completions."""
        self.state = QpState.RESET
        self.completer.stop()
        if self.drops is not None:
            self.drops.timer.cancel()
            self.drops = None
        self.responder.stop()
        self.end_connections()
        self.queues.release_late_entries()
        self.scheduler.forget((self.requester, self.completer, self.responder))
        for port in self.adapter.ports.values():
            port.egress.forget((self.requester, self.responder))
        self.queues.reset()

    def end_connections(self) -> None:
        dci: DcInitiator | None = self.requester.dci
        if dci is not None:
            dci.disconnect()
        if self.dct is not None:
            self.dct.close_all()

    def unlink_parts(self) -> None:
        """Removes the references between the parts, so that they are freed without a garbage collection."""
        retries = self.completer.retries
        retries.ack_timer.close()
        retries.rnr_timer.close()
        retries.window = None
        self.completer.requester = retries.requester = retries.completer = NO_TASK
        self.responder.receiver.responder = self.responder.responses.responder = NO_TASK

    def dismantle(self, no_qp: QueuePair) -> None:
        """Frees a destroyed QP's parts. Whoever still has the QP finds those of `no_qp`, which do nothing."""
        self.unlink_parts()
        self.requester = no_qp.requester
        self.completer = no_qp.completer
        self.responder = no_qp.responder
        self.queues = no_qp.queues
        self.extension = None
        self.observer = None
        self.dct = None

    def reset(self) -> None:
        self.stop()
        self.unlink_parts()
        self.outstanding = Outstanding()
        self.requester = Requester(self, self.outstanding)
        self.completer = self.requester.completer
        self.responder = Responder(self)
        self.is_established = False
        self.alternate = None
        self.migration = MigrationState.MIGRATED

    # Arriving packets

    def receive(self, burst: Burst, port: Port) -> None:
        if not (
            self.check_state(burst)
            and self.check_path(burst, port)
            and self.check_pkey(burst, port)
            and self.check_qkey(burst, port)
        ):
            return
        if burst.head.is_response:
            dci: DcInitiator | None = self.requester.dci
            if dci is None:
                self.completer.receive(burst)
            else:
                dci.receive(burst)
        elif self.dct is not None:
            self.dct.receive(burst)
        else:
            if self.state is QpState.RTR and not self.is_established and self.rules.is_connected:
                self.is_established = True
                self.raise_event(Event.COMM_EST)
            self.scheduler.soon(self.responder)
            self.responder.receive(burst)
        if self.extension is not None:
            self.extension.on_receive(burst)

    def count_drop(self, burst: Burst) -> None:
        if self.drops is None:
            self.drops = Drops(self)
        self.drops.add(burst)

    def check_state(self, burst: Burst) -> bool:
        if burst.head.service is not self.service:
            self.adapter.drop(burst, f"that QP is {self.service.name}, not {burst.head.service.name}")
        elif not (self.rules.sends if burst.head.is_response else self.rules.receives):
            self.adapter.drop(
                burst, f"that QP is of the type {self.type.name}, which takes no {burst.head.name}"
            )
        elif self.state is QpState.RESET or self.state is QpState.INIT or self.state is QpState.ERR:
            self.adapter.drop(burst, f"that QP is in the {self.state.name} state")
        else:
            return True
        return False

    def check_path(self, burst: Burst, port: Port) -> bool:
        """Each packet says whether its sender has migrated to the alternate path, and this QP follows it."""
        if self.migration is MigrationState.REARM and not burst.migrated:
            self.migration = MigrationState.ARMED
        elif self.migration is MigrationState.ARMED and burst.migrated:
            self.follow_migration(burst, port)
        if port is not self.port:
            self.adapter.drop(burst, f"that QP is on port {self.port.number}, not {port.number}")
        elif self.rules.has_fixed_peer and not self.path.leads_to_sender(burst):
            sender = f", not {burst.slid}" if port.ethernet is None else ""
            self.adapter.drop(burst, f"that QP is connected to {self.path.describe(port)}{sender}")
        elif (
            port.ethernet is not None
            and self.rules.has_fixed_peer
            and not self.path.has_version_of(burst, port)
        ):
            self.adapter.drop(burst, "one end's GID index is for RoCE v1, and the other's for v2")
        else:
            return True
        return False

    def follow_migration(self, burst: Burst, port: Port) -> None:
        alternate = self.alternate
        if alternate is not None and alternate.port == port.number and alternate.av.dlid == burst.slid:
            self.migrate()
        else:
            self.raise_event(Event.PATH_MIG_ERR)

    def check_pkey(self, burst: Burst, port: Port) -> bool:
        """QP0 is outside all partitions. QP1 is in all of its port's, and its completion says which."""
        if self.wire_number == SMI_QPN:
            return True
        if self.wire_number == GSI_QPN:
            self.pkey_index = max(port.find_pkey(burst.pkey), 0)
        own: int = port.pkeys[self.pkey_index]
        if pkeys_match(burst.pkey, own):
            return True
        reason = self.describe_pkey_mismatch(burst.pkey, port)
        port.refuse_pkey(burst, reason)
        if not self.rules.is_reliable:  # A reliable sender explains it when its retries have run out.
            self.explain(f"dropped {burst.head.name}: {reason}")
        return False

    def describe_pkey_mismatch(self, pkey: int, port: Port) -> str:
        own: int = port.pkeys[self.pkey_index]
        as_full_member: int = pkey | PKEY_FULL_MEMBER
        is_any_partition = self.wire_number == GSI_QPN
        if pkeys_match(as_full_member, own) or (is_any_partition and port.find_pkey(as_full_member) >= 0):
            return f"both ends are limited members of partition {pkey:#06x}, and one must be a full member"
        return f"P_Key {pkey:#06x} does not match the receiver's {own:#06x}"

    def check_qkey(self, burst: Burst, port: Port) -> bool:
        if self.rules.is_connected or burst.qkey == self.qkey or self.wire_number == SMI_QPN:
            return True
        self.explain(f"dropped a datagram with Q_Key {burst.qkey:#x}: the QP has {self.qkey:#x}")
        port.refuse_qkey(burst, self.qkey)
        return False
