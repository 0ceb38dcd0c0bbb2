"""The queue pair: its life cycle, and the checks that every arriving packet passes (IBA 9.6)."""

from __future__ import annotations

from typing import Final

from softhca.fabric.port import Port, pkeys_match
from softhca.transport.attributes import QpAttributes
from softhca.transport.codes import Event, MigrationState, QpState
from softhca.transport.completer import Completer
from softhca.transport.connected import UnreliableResponder
from softhca.transport.context import QpContext, Queues, Resources
from softhca.transport.reliable import ReliableResponder
from softhca.transport.requester import Requester
from softhca.transport.responder import DatagramResponder, Responder
from softhca.transport.work import Path
from softhca.wire.burst import Burst
from softhca.wire.headers import GSI_QPN, PKEY_FULL_MEMBER, PSN_MASK, SMI_QPN
from softhca.wire.opcodes import Service

# Attributes that the context keeps as they are given, by their name there.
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


class QueuePair(QpContext):
    def __init__(self, resources: Resources, number: int, service: Service, pd: int, queues: Queues) -> None:
        QpContext.__init__(self, resources, number, service, pd, queues)
        self.requester = Requester(self)
        self.completer = Completer(self.requester)
        self.responder: Responder = self.new_responder()
        self.is_established = False

    def new_responder(self) -> Responder:
        if self.service is Service.UD:
            return DatagramResponder(self)
        return ReliableResponder(self) if self.service is Service.RC else UnreliableResponder(self)

    def ring_send_doorbell(self) -> None:
        self.scheduler.later(self.requester)

    def ring_receive_doorbell(self) -> None:
        """Matters only in the error state, where new receives are flushed."""
        if self.state is QpState.ERR:
            self.scheduler.later(self.responder)

    def modify(self, change: QpAttributes) -> None:
        """Applies attributes that the caller has checked."""
        for name, own_name in PLAIN_ATTRIBUTES.items():
            if getattr(change, name) is not None:
                setattr(self, own_name, getattr(change, name))
        if change.port is not None:
            self.port = self.adapter.ports[change.port]
        if self.service is Service.UD:
            self.mtu = self.port.mtu_cap
        if change.av is not None:
            self.path = Path(change.av)
        if change.rq_psn is not None:
            self.responder.expected_psn = change.rq_psn
        if change.sq_psn is not None:
            self.requester.start_at(change.sq_psn)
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
            sq_psn=self.requester.next_psn & PSN_MASK,
            path_mig_state=self.migration,
            **{name: getattr(self, own_name) for name, own_name in PLAIN_ATTRIBUTES.items()},
        )

    def set_state(self, state: QpState) -> None:
        previous = self.state
        self.state = state
        self.is_draining = state is QpState.SQD and (previous is QpState.RTS or self.is_draining)
        if self.on_state is not None:
            self.on_state(state)
        if state is QpState.RESET:
            self.reset()
        elif state is QpState.ERR:
            self.completer.flush()
            self.responder.flush()
            if self.queues.receive.is_shared and previous is not QpState.ERR:
                self.raise_event(Event.QP_LAST_WQE_REACHED)
        elif state is QpState.SQE:
            self.completer.flush()
        elif state is QpState.RTS or state is QpState.SQD:
            self.ring_send_doorbell()

    def stop(self) -> None:
        """Forgets all work, without completions."""
        self.state = QpState.RESET
        self.completer.stop()
        self.scheduler.forget((self.requester, self.completer, self.responder))
        self.resources.pacer.forget((self.requester, self.responder))
        self.queues.reset()

    def reset(self) -> None:
        self.stop()
        self.requester = Requester(self)
        self.completer = Completer(self.requester)
        self.responder = self.new_responder()
        self.is_established = False
        self.alternate = None
        self.migration = MigrationState.MIGRATED

    def receive(self, burst: Burst, port: Port) -> None:
        if not (self.check_state(burst) and self.check_path(burst, port) and self.check_pkey(burst, port)):
            return
        if burst.head.is_response:
            self.completer.receive(burst)
            return
        if self.state is QpState.RTR and not self.is_established and self.service is not Service.UD:
            self.is_established = True
            self.raise_event(Event.COMM_EST)
        self.scheduler.soon(self.responder)
        self.responder.receive(burst)

    def check_state(self, burst: Burst) -> bool:
        if burst.head.service is not self.service:
            burst.lose(f"that QP is {self.service.name}, not {burst.head.service.name}")
        elif self.state is QpState.RESET or self.state is QpState.INIT or self.state is QpState.ERR:
            burst.lose(f"that QP is in the {self.state.name} state")
        else:
            return True
        return False

    def check_path(self, burst: Burst, port: Port) -> bool:
        if self.migration is MigrationState.REARM and not burst.migrated:
            self.migration = MigrationState.ARMED
        elif self.migration is MigrationState.ARMED and burst.migrated:
            self.follow_migration(burst, port)
        if port is not self.port:
            burst.lose(f"that QP is on port {self.port.number}, not {port.number}")
        elif self.service is not Service.UD and not self.path.leads_to(burst):
            sender = f", not {burst.slid}" if port.ethernet is None else ""
            burst.lose(f"that QP is connected to {self.path.describe(port)}{sender}")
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
        if self.wire_number == SMI_QPN:
            return True
        if self.wire_number == GSI_QPN:  # it is in every partition of its port, and its completion says which
            self.pkey_index = max(port.find_pkey(burst.pkey), 0)
        own: int = port.pkeys[self.pkey_index]
        if pkeys_match(burst.pkey, own):
            return True
        port.counters.pkey_violations += burst.count
        reason = self.describe_pkey_mismatch(burst.pkey, port)
        burst.lose(reason)
        if self.service is not Service.RC:  # nobody else will ever tell
            self.explain(f"dropped {burst.head.name}: {reason}")
        return False

    def describe_pkey_mismatch(self, pkey: int, port: Port) -> str:
        own: int = port.pkeys[self.pkey_index]
        as_full_member: int = pkey | PKEY_FULL_MEMBER
        is_any_partition = self.wire_number == GSI_QPN
        if pkeys_match(as_full_member, own) or (is_any_partition and port.find_pkey(as_full_member) >= 0):
            return f"both ends are limited members of partition {pkey:#06x}, and one must be a full member"
        return f"P_Key {pkey:#06x} does not match the receiver's {own:#06x}"
