"""The state machine of one end of a connection (IBA 12.9). The package's docstring explains the messages.

    client:  IDLE --send_req--> REQ_SENT --on_rep--> REP_RCVD --send_rtu--> ESTABLISHED
    server:  IDLE --on_req--> REQ_RCVD --send_rep--> REP_SENT --on_rtu--> ESTABLISHED
    either:  ESTABLISHED --send_dreq--> DREQ_SENT --on_drep--> TIMEWAIT --> IDLE
             ESTABLISHED --on_dreq--> DREQ_RCVD --send_drep--> TIMEWAIT --> IDLE

The id's user calls the `send_` methods, and manager.py calls an `on_` method for each message that arrives.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from softhca.host.ib_cm.base import (
    LONGEST_TIMEOUT,
    MAX_RETRIES,
    RESPONSE_TIMEOUT,
    BaseCmId,
    CmPort,
    CmState,
    timeout_ns,
)
from softhca.host.ib_cm.handler import IGNORE_EVENTS, CmHandler
from softhca.mad.dispatch import MadError
from softhca.mad.messages import MadAddress
from softhca.wire.cm import (
    ConnectionMessage,
    Drep,
    Dreq,
    Mra,
    Rej,
    RejectReason,
    Rep,
    Req,
    Rtu,
    Subject,
    sender_qpn,
)
from softhca.wire.headers import GUID_SIZE

# The states in which we owe the peer an answer, or wait for one, and the message that is to be answered.
OWES_ANSWER = {CmState.REQ_RCVD: Subject.REQ, CmState.REP_RCVD: Subject.REP}
AWAITS_ANSWER = {CmState.REQ_SENT: Subject.REQ, CmState.REP_SENT: Subject.REP}


@dataclass
class RemoteIndex:
    """Finds a port's connections by the GUID of the peer's adapter, and a number that the peer has chosen."""

    by_id: dict[tuple[int, int], IbCmId] = field(default_factory=dict)
    """By the peer's communication id, which reveals a duplicate REQ."""
    by_qpn: dict[tuple[int, int], IbCmId] = field(default_factory=dict)
    """By the peer's queue pair (QP) number, which reveals a connection that the peer has forgotten."""


class IbCmId(BaseCmId):
    """One end of a connection. Linux calls it an `ib_cm_id`."""

    def __init__(
        self,
        port: CmPort,
        index: RemoteIndex,
        peer: MadAddress,
        request: Req,
        handler: CmHandler = IGNORE_EVENTS,
    ) -> None:
        super().__init__(port, peer, handler)
        self.index = index
        self.request = request
        """The REQ of the connection, whichever side has sent it."""
        self.local: Req | Rep | None = None
        """The message in which we have described our QP."""
        self.remote: Req | Rep | None = None
        """The message in which the peer has described its QP."""
        self.sent_rej: Rej | None = None

    def with_ids(self, message: ConnectionMessage) -> ConnectionMessage:
        message.local_id = self.local_id
        message.remote_id = 0 if self.remote is None else self.remote.local_id
        return message

    def require(self, action: str, *states: CmState) -> None:
        if self.state not in states:
            raise MadError(f"a connection in the state {self.state.name} cannot {action}")

    # Calls from the user

    def send_req(self) -> None:
        req = self.local = self.request
        req.local_id, req.guid, req.max_retries = self.local_id, self.port.guid, MAX_RETRIES
        req.remote_response_timeout = req.local_response_timeout = RESPONSE_TIMEOUT
        self.response_timeout += timeout_ns(req.path.ack_timeout)  # That covers the way there and back.
        self.send_until_answered(req)
        self.set_state(CmState.REQ_SENT)

    def send_rep(self, rep: Rep) -> None:
        self.require("be accepted", CmState.REQ_RCVD)
        rep.guid = self.port.guid
        self.local = rep
        self.send_until_answered(self.with_ids(rep))
        self.set_state(CmState.REP_SENT)

    def send_rtu(self) -> None:
        self.require("be confirmed", CmState.REP_RCVD)
        self.send(self.with_ids(Rtu()))
        self.set_state(CmState.ESTABLISHED)

    def send_rej(self, reason: int, private_data: bytes = b"") -> None:
        self.require("be rejected", *OWES_ANSWER, *AWAITS_ANSWER)
        subject = OWES_ANSWER.get(self.state, Subject.OTHER)
        rej = self.sent_rej = Rej(subject=subject, reason=reason, private_data=private_data)
        if reason == RejectReason.TIMEOUT:
            # We may not know the peer's id yet, so the peer finds the connection by our id and our GUID.
            rej.guid, rej.info_length = self.port.guid, GUID_SIZE
        self.send(self.with_ids(rej))
        self.enter_timewait()

    def send_dreq(self) -> None:
        assert self.remote is not None
        self.transaction = self.port.next_number()
        self.send_until_answered(self.with_ids(Dreq(remote_qpn=sender_qpn(self.remote))))
        self.set_state(CmState.DREQ_SENT)

    def send_drep(self) -> None:
        self.send(self.with_ids(Drep()))
        self.enter_timewait()

    def disconnect(self) -> None:
        """Begins to disconnect, or agrees to the peer's request. In any other state it does nothing."""
        if self.state is CmState.ESTABLISHED:
            self.send_dreq()
        elif self.state is CmState.DREQ_RCVD:
            self.send_drep()

    def establish(self) -> None:
        """The RTU has arrived, or the user has seen a packet on the QP, which proves that one was sent."""
        self.require("be established", CmState.REP_SENT)
        self.stop_retransmitting()
        self.set_state(CmState.ESTABLISHED)
        self.handler.on_established()

    def shut_down(self) -> None:
        if self.state is CmState.REQ_SENT:
            self.send_rej(RejectReason.TIMEOUT)
        elif self.state in OWES_ANSWER or self.state is CmState.REP_SENT:
            self.send_rej(RejectReason.CONSUMER_DEFINED)
        else:
            self.disconnect()

    # Messages from the peer

    def on_req(self) -> None:
        """Takes the REQ for which this id was created. The client's choices decide how we retransmit."""
        req = self.request
        self.transaction, self.max_retries = req.transaction, req.max_retries
        self.response_timeout = timeout_ns(req.local_response_timeout)
        self.record_remote(req)
        self.set_state(CmState.REQ_RCVD)

    def on_rep(self, rep: Rep) -> None:
        if self.state is not CmState.REQ_SENT:
            self.on_duplicate()
            return
        self.stop_retransmitting()
        self.record_remote(rep)
        self.set_state(CmState.REP_RCVD)
        self.handler.on_rep(rep)

    def on_duplicate(self) -> None:
        """The peer has retransmitted its REQ or REP, so our answer is lost, late, or not given yet."""
        if self.state in OWES_ANSWER:
            self.send(self.with_ids(Mra(subject=OWES_ANSWER[self.state], service_timeout=LONGEST_TIMEOUT)))
        elif self.state is CmState.REP_SENT and self.unanswered is not None:
            self.retransmit(self.unanswered)
        elif self.state is CmState.ESTABLISHED and self.local is self.request:
            self.retransmit(self.with_ids(Rtu()))
        elif self.state is CmState.TIMEWAIT and self.sent_rej is not None:
            self.retransmit(self.with_ids(self.sent_rej))
        elif self.state is CmState.TIMEWAIT:
            self.send(self.with_ids(Rej(subject=Subject.OTHER, reason=RejectReason.STALE_CONNECTION)))

    def on_rtu(self, rtu: Rtu) -> None:
        if self.state is CmState.REP_SENT:
            self.establish()

    def on_mra(self, mra: Mra) -> None:
        if AWAITS_ANSWER.get(self.state) == mra.subject:
            self.timer.start(timeout_ns(mra.service_timeout) + self.response_timeout)

    def on_rej(self, rej: Rej) -> None:
        if self.state in (CmState.DREQ_RCVD, CmState.TIMEWAIT):
            return
        if self.state in (CmState.REQ_SENT, CmState.REQ_RCVD):
            self.release()  # Neither QP has sent a packet yet, so there is no need for TIMEWAIT.
        else:
            self.enter_timewait()
        self.handler.on_rej(rej)

    def on_dreq(self, dreq: Dreq) -> None:
        if self.local is None or dreq.remote_qpn != sender_qpn(self.local):
            return
        self.transaction = dreq.transaction
        if self.state is CmState.TIMEWAIT:
            self.send(self.with_ids(Drep()))
        elif self.state in (CmState.REP_SENT, CmState.ESTABLISHED, CmState.DREQ_SENT):
            both_sent_dreq = self.state is CmState.DREQ_SENT
            self.stop_retransmitting()
            self.set_state(CmState.DREQ_RCVD)
            if both_sent_dreq:  # Our user has asked to disconnect already, and will not do so again.
                self.send_drep()
            self.handler.on_disconnected(has_timed_out=False)

    def on_drep(self, drep: Drep) -> None:
        if self.state is CmState.DREQ_SENT:
            self.enter_timewait()
            self.handler.on_disconnected(has_timed_out=False)

    # Timeouts

    def on_timeout(self) -> None:
        if self.state is not CmState.TIMEWAIT:
            super().on_timeout()
            return
        self.release()
        if self.sent_rej is None:
            self.handler.on_timewait_exit()

    def give_up(self) -> None:
        if self.state is CmState.DREQ_SENT:
            self.enter_timewait()
            self.handler.on_disconnected(has_timed_out=True)
        else:
            super().give_up()

    def enter_timewait(self) -> None:
        """The peer may use its QP for a new connection from here on, so a REQ for that QP is not stale."""
        self.stop_retransmitting()
        self.forget_remote_qp()
        self.set_state(CmState.TIMEWAIT)
        self.timer.start(timeout_ns(self.request.path.ack_timeout))

    # The index

    def record_remote(self, remote: Req | Rep) -> None:
        self.remote = remote
        self.index.by_id[remote.guid, remote.local_id] = self
        self.index.by_qpn[remote.guid, sender_qpn(remote)] = self

    def forget_remote_qp(self) -> None:
        remote = self.remote
        if remote is not None and self.index.by_qpn.get((remote.guid, sender_qpn(remote))) is self:
            del self.index.by_qpn[remote.guid, sender_qpn(remote)]

    def release(self) -> None:
        super().release()
        self.forget_remote_qp()
        if self.remote is not None:
            self.index.by_id.pop((self.remote.guid, self.remote.local_id), None)
