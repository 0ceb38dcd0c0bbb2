"""The communication manager of one port: it finds the exchange that each message belongs to."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from softhca.host.ib_cm.connection import Connection
from softhca.host.ib_cm.exchange import NOBODY, Exchange
from softhca.host.ib_cm.lookup import Inquiry, Lookup, asker_of
from softhca.mad.dispatch import Agent, Dispatcher, MadError
from softhca.mad.messages import MadAddress
from softhca.native import Buffer
from softhca.wire import cm
from softhca.wire.headers import MTU_BY_CODE
from softhca.wire.mad import BASE_VERSION, Mad

ID_LIMIT = 1 << 32
MAX_EXCHANGES = 1 << 17  # beyond that a request is dropped, and its sender tries again
HANDLERS: dict[type[cm.Message], Callable[[Connection, Any], None]] = {
    cm.Rep: Connection.receive_rep,
    cm.Rtu: Connection.receive_rtu,
    cm.Mra: Connection.receive_mra,
    cm.Rej: Connection.receive_rej,
    cm.Dreq: Connection.receive_dreq,
    cm.Drep: Connection.receive_drep,
}


class CommunicationManager(Agent):
    def __init__(
        self, dispatcher: Dispatcher, guid: int, first_id: int, offer: Callable[[Connection | Inquiry], None]
    ) -> None:
        """`offer` gets each new request, to own, refuse or end. `first_id` should differ at each start."""
        super().__init__(False)
        self.dispatcher = dispatcher
        self.scheduler = dispatcher.scheduler
        self.guid = guid
        self.last_id = first_id
        self.offer = offer
        self.exchanges: dict[int, Exchange] = {}
        self.by_remote_id: dict[tuple[int, int], Connection] = {}
        self.by_remote_qp: dict[tuple[int, int], Connection] = {}
        """Both with the GUID of the peer's adapter."""
        self.askers: set[tuple[int | bytes, int]] = set()
        dispatcher.register(self)
        with suppress(MadError):  # a program on umad was first, and stays this port's manager
            dispatcher.serve(self, cm.CM_CLASS, cm.CM_CLASS_VERSION, [cm.SEND_METHOD])

    def close(self) -> None:
        for exchange in list(self.exchanges.values()):
            exchange.end()
        self.dispatcher.unregister(self)

    def new_id(self) -> int:
        self.last_id = self.last_id % (ID_LIMIT - 1) + 1  # never 0, which means "not known"
        return self.last_id

    def enter(self, exchange: Exchange) -> int:
        while self.new_id() in self.exchanges:
            pass
        self.exchanges[self.last_id] = exchange
        return self.last_id

    def send(self, message: cm.Message, transaction: int, peer: MadAddress) -> None:
        """Past the dispatcher's stamp: all messages are Sends, and an answer keeps its request's id."""
        message.base_version, message.mad_class = BASE_VERSION, cm.CM_CLASS
        message.class_version, message.method = cm.CM_CLASS_VERSION, cm.SEND_METHOD
        message.attribute, message.transaction = message.ATTRIBUTE, transaction
        self.dispatcher.transmit(message, peer)

    def receive(self, message: Buffer, peer: MadAddress) -> None:
        kind = cm.MESSAGES.get(message.get(0, Mad.attribute))
        match None if kind is None else kind.at(message):
            case cm.Req() as request:
                self.receive_req(request, peer)
            case cm.SidrReq() as question:
                if asker_of(question, peer) not in self.askers and len(self.exchanges) < MAX_EXCHANGES:
                    self.offer(Inquiry(self, peer, NOBODY, question))
            case cm.SidrRep() as reply:
                if isinstance(lookup := self.exchanges.get(reply.local_id), Lookup):
                    lookup.receive_reply(reply)
            case cm.Addressed() as addressed:
                if (connection := self.find(addressed)) is None:
                    self.answer_stranger(addressed, peer)
                else:
                    HANDLERS[type(addressed)](connection, addressed)

    def receive_req(self, request: cm.Req, peer: MadAddress) -> None:
        if (known := self.by_remote_id.get((request.guid, request.local_id))) is not None:
            known.receive_again()
        elif (stale := self.by_remote_qp.get((request.guid, request.qpn))) is not None:
            # The peer has forgotten a connection of that QP, so it must have started anew (IBA 12.9.8.3).
            self.refuse(request, cm.Subject.REQ, cm.Reason.STALE_CONNECTION, peer)
            stale.disconnect()
        elif request.transport not in list(cm.Transport):
            self.refuse(request, cm.Subject.REQ, cm.Reason.INVALID_TRANSPORT, peer)
        elif request.mtu not in MTU_BY_CODE:
            self.refuse(request, cm.Subject.REQ, cm.Reason.INVALID_MTU, peer)
        elif len(self.exchanges) < MAX_EXCHANGES:
            connection = Connection(self, peer, NOBODY, request)
            connection.receive_first_req()
            self.offer(connection)

    def find(self, message: cm.Addressed) -> Connection | None:
        if isinstance(message, cm.Rej) and message.reason == cm.Reason.TIMEOUT and not message.remote_id:
            return self.by_remote_id.get((message.guid, message.local_id))
        found = self.exchanges.get(message.remote_id)
        if isinstance(found, Connection) and (
            found.theirs is None or found.theirs.local_id == message.local_id
        ):
            return found
        return None

    def answer_stranger(self, message: cm.Addressed, peer: MadAddress) -> None:
        if isinstance(message, cm.Dreq):
            reply = cm.Drep(local_id=message.remote_id, remote_id=message.local_id)
            self.send(reply, message.transaction, peer)
        elif isinstance(message, cm.Rep):
            self.refuse(message, cm.Subject.REP, cm.Reason.INVALID_COMMUNICATION_ID, peer)

    def refuse(
        self, message: cm.Req | cm.Rep, subject: cm.Subject, reason: cm.Reason, peer: MadAddress
    ) -> None:
        own_id = message.remote_id if isinstance(message, cm.Rep) else 0
        rejection = cm.Rej(local_id=own_id, remote_id=message.local_id, subject=subject, reason=reason)
        self.send(rejection, message.transaction, peer)
