"""One end of a connection (IBA 12.9).

    active:   REQ_SENT --REP--> REP_RECEIVED --confirm: RTU--> ESTABLISHED
    passive:  REQ_RECEIVED --accept: REP--> REP_SENT --RTU--> ESTABLISHED
    either:   ESTABLISHED --disconnect: DREQ--> DREQ_SENT --DREP--> TIMEWAIT --> CLOSED
              ESTABLISHED --DREQ--> DREQ_RECEIVED --disconnect: DREP--> TIMEWAIT --> CLOSED

A message that comes twice shows that its answer was lost or is late, so the answer or an MRA is sent.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import TYPE_CHECKING

from softhca.host.ib_cm.exchange import (
    LONGEST_TIMEOUT,
    MAX_RETRIES,
    NOBODY,
    RESPONSE_TIMEOUT,
    Exchange,
    Owner,
    duration,
)
from softhca.mad.dispatch import MadError
from softhca.mad.messages import MadAddress
from softhca.wire.cm import Addressed, Drep, Dreq, Mra, Reason, Rej, Rep, Req, Rtu, Subject
from softhca.wire.headers import GUID_SIZE

if TYPE_CHECKING:
    from softhca.host.ib_cm.manager import CommunicationManager


class State(Enum):
    REQ_SENT = auto()
    REQ_RECEIVED = auto()
    REP_SENT = auto()
    REP_RECEIVED = auto()
    ESTABLISHED = auto()
    DREQ_SENT = auto()
    DREQ_RECEIVED = auto()
    TIMEWAIT = auto()
    CLOSED = auto()


OWES_ANSWER = {State.REQ_RECEIVED: Subject.REQ, State.REP_RECEIVED: Subject.REP}
AWAITS_ANSWER = {State.REQ_SENT: Subject.REQ, State.REP_SENT: Subject.REP}


class Connection(Exchange):
    def __init__(self, manager: CommunicationManager, peer: MadAddress, owner: Owner, request: Req) -> None:
        super().__init__(manager, peer, owner)
        self.state = State.CLOSED
        self.request = request
        self.ours: Req | Rep | None = None
        self.theirs: Req | Rep | None = None
        """Each end's account of its QP."""
        self.rejection: Rej | None = None

    def addressed(self, message: Addressed) -> Addressed:
        message.local_id = self.local_id
        message.remote_id = 0 if self.theirs is None else self.theirs.local_id
        return message

    def require(self, action: str, *states: State) -> None:
        if self.state not in states:
            raise MadError(f"a connection in the state {self.state.name} cannot {action}")

    def meet(self, theirs: Req | Rep, state: State) -> None:
        self.settle()
        self.theirs, self.state = theirs, state
        self.manager.by_remote_id[theirs.guid, theirs.local_id] = self
        self.manager.by_remote_qp[theirs.guid, theirs.qpn] = self

    # What the owner does

    def connect(self) -> None:
        request = self.ours = self.request
        request.local_id, request.guid, request.max_retries = self.local_id, self.manager.guid, MAX_RETRIES
        request.remote_response_timeout = request.local_response_timeout = RESPONSE_TIMEOUT
        self.timeout += duration(request.path.ack_timeout)
        self.state = State.REQ_SENT
        self.insist(request)

    def accept(self, reply: Rep) -> None:
        self.require("be accepted", State.REQ_RECEIVED)
        reply.guid = self.manager.guid
        self.ours, self.state = reply, State.REP_SENT
        self.insist(self.addressed(reply))

    def confirm(self) -> None:
        self.require("be confirmed", State.REP_RECEIVED)
        self.state = State.ESTABLISHED
        self.send(self.addressed(Rtu()))

    def reject(self, reason: int, private_data: bytes = b"") -> None:
        self.require("be rejected", *OWES_ANSWER, *AWAITS_ANSWER)
        subject = OWES_ANSWER.get(self.state, Subject.OTHER)
        self.rejection = Rej(subject=subject, reason=reason, private_data=private_data)
        if reason == Reason.TIMEOUT:  # we may not know the peer's id, so it finds ours by our GUID
            self.rejection.guid, self.rejection.info_length = self.manager.guid, GUID_SIZE
        self.send(self.addressed(self.rejection))
        self.enter_timewait()

    def notice_traffic(self) -> None:
        """A packet on the QP says as much as the RTU that it overtook."""
        if self.state is State.REP_SENT:
            self.settle()
            self.state = State.ESTABLISHED
            self.owner.established()

    def disconnect(self) -> None:
        if self.state is State.ESTABLISHED:
            assert self.theirs is not None
            self.state = State.DREQ_SENT
            self.transaction = self.manager.new_id()
            self.insist(self.addressed(Dreq(remote_qpn=self.theirs.qpn)))
        elif self.state is State.DREQ_RECEIVED:
            self.send(self.addressed(Drep()))
            self.enter_timewait()

    def abandon(self) -> None:
        self.owner = NOBODY
        if self.state is State.REQ_SENT:
            self.reject(Reason.TIMEOUT)
        elif self.state in OWES_ANSWER or self.state is State.REP_SENT:
            self.reject(Reason.CONSUMER)
        else:
            self.disconnect()

    # What the peer does

    def receive_first_req(self) -> None:
        request = self.request
        self.transaction, self.max_retries = request.transaction, request.max_retries
        self.timeout = duration(request.local_response_timeout)
        self.meet(request, State.REQ_RECEIVED)

    def receive_again(self) -> None:
        """The peer has repeated its REQ or REP."""
        if self.state in OWES_ANSWER:
            self.send(self.addressed(Mra(subject=OWES_ANSWER[self.state], service_timeout=LONGEST_TIMEOUT)))
        elif self.state is State.REP_SENT and self.unanswered is not None:
            self.send(self.unanswered)
        elif self.state is State.ESTABLISHED and self.ours is self.request:
            self.send(self.addressed(Rtu()))
        elif self.state is State.TIMEWAIT:
            stale = Rej(subject=Subject.OTHER, reason=Reason.STALE_CONNECTION)
            self.send(self.addressed(stale if self.rejection is None else self.rejection))

    def receive_rep(self, reply: Rep) -> None:
        if self.state is State.REQ_SENT:
            self.meet(reply, State.REP_RECEIVED)
            self.owner.replied(reply)
        else:
            self.receive_again()

    def receive_rtu(self, message: Rtu) -> None:
        self.notice_traffic()

    def receive_mra(self, message: Mra) -> None:
        if AWAITS_ANSWER.get(self.state) == message.subject:
            self.timer.start(duration(message.service_timeout) + self.timeout)

    def receive_rej(self, message: Rej) -> None:
        if self.state not in (State.DREQ_RECEIVED, State.TIMEWAIT):
            if self.state in (State.REQ_SENT, State.REQ_RECEIVED):  # no QP has sent anything
                self.end()
            else:
                self.enter_timewait()
            self.owner.rejected(message)

    def receive_dreq(self, message: Dreq) -> None:
        if self.ours is None or message.remote_qpn != self.ours.qpn:
            return
        self.transaction = message.transaction
        if self.state is State.TIMEWAIT:
            self.send(self.addressed(Drep()))
        elif self.state in (State.REP_SENT, State.ESTABLISHED, State.DREQ_SENT):
            have_crossed = self.state is State.DREQ_SENT
            self.settle()
            self.state = State.DREQ_RECEIVED
            if have_crossed:
                self.disconnect()
            self.owner.disconnected(True)

    def receive_drep(self, message: Drep) -> None:
        if self.state is State.DREQ_SENT:
            self.enter_timewait()
            self.owner.disconnected(True)

    # What time does

    def give_up(self) -> None:
        state = self.state
        if state is State.DREQ_SENT:
            self.enter_timewait()
            self.owner.disconnected(False)
        elif state is State.TIMEWAIT:
            self.end()
            if self.rejection is None:
                self.owner.left_timewait()
        else:
            super().give_up()

    def enter_timewait(self) -> None:
        self.settle()
        self.release_remote_qp()
        self.state = State.TIMEWAIT
        self.timer.start(duration(self.request.path.ack_timeout))

    def release_remote_qp(self) -> None:
        theirs, known = self.theirs, self.manager.by_remote_qp
        if theirs is not None and known.get((theirs.guid, theirs.qpn)) is self:
            del known[theirs.guid, theirs.qpn]

    def end(self) -> None:
        super().end()
        self.state = State.CLOSED
        self.release_remote_qp()
        if self.theirs is not None:
            self.manager.by_remote_id.pop((self.theirs.guid, self.theirs.local_id), None)
