"""The communication manager (CM) of one port. It creates ids, and hands each arriving message to its id.

To the MAD layer below, it is the agent that serves the CM's class of management datagrams (MADs).
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from softhca.host.ib_cm.base import CmPort
from softhca.host.ib_cm.connection import IbCmId, RemoteIndex
from softhca.host.ib_cm.describe import describe_message
from softhca.host.ib_cm.handler import CmHandler
from softhca.host.ib_cm.sidr import SidrKey, SidrLookup, SidrRequest, sidr_key
from softhca.mad.dispatch import Agent, Dispatcher, MadError
from softhca.mad.messages import MadAddress
from softhca.native import Buffer
from softhca.trace import TRACE_CM
from softhca.wire import cm
from softhca.wire.headers import MTU_BY_CODE
from softhca.wire.mad import Mad, MadClass, Method

MAX_IDS = 1 << 17  # With this many ids, a new request is dropped, and its sender retransmits it.
RECEIVERS: dict[type[cm.CmMessage], Callable[[IbCmId, Any], None]] = {
    cm.Rep: IbCmId.on_rep,
    cm.Rtu: IbCmId.on_rtu,
    cm.Mra: IbCmId.on_mra,
    cm.Rej: IbCmId.on_rej,
    cm.Dreq: IbCmId.on_dreq,
    cm.Drep: IbCmId.on_drep,
}

PassiveId = IbCmId | SidrRequest
"""An id that the CM has created for a request from a peer."""


class CommunicationManager(Agent):
    def __init__(
        self, dispatcher: Dispatcher, guid: int, id_seed: int, on_request: Callable[[PassiveId], None]
    ) -> None:
        """`on_request` gets the id of each new request. It must give it a handler, reject it, or release it.

        Communication ids count up from `id_seed`. That should differ at each start, so that a peer does not
        take a new connection for one from before the start.
        """
        super().__init__(False)
        self.port = CmPort(dispatcher, guid, id_seed)
        self.on_request = on_request
        self.index = RemoteIndex()
        self.pending_sidr: set[SidrKey] = set()
        dispatcher.register(self)
        # If a program has registered for the class through umad, that program stays the port's CM.
        with suppress(MadError):
            dispatcher.serve(self, MadClass.COMMUNICATION_MANAGEMENT, cm.CM_CLASS_VERSION, [Method.SEND])

    def close(self) -> None:
        for cm_id in list(self.port.ids.values()):
            cm_id.release()
        self.port.dispatcher.unregister(self)

    def connect(self, req: cm.Req, peer: MadAddress, handler: CmHandler) -> IbCmId:
        connection = IbCmId(self.port, self.index, peer, req, handler)
        connection.send_req()
        return connection

    def resolve_service(self, req: cm.SidrReq, peer: MadAddress, handler: CmHandler) -> SidrLookup:
        lookup = SidrLookup(self.port, peer, handler)
        lookup.send_sidr_req(req)
        return lookup

    def receive(self, message: Buffer, peer: MadAddress) -> None:
        if (layout := cm.MESSAGES.get(Mad.at(message).attribute)) is None:
            return
        received = layout.at(message)
        if TRACE_CM.is_on:
            TRACE_CM.log(self.port.place, f"CM receives {describe_message(received, 'from', peer)}")
        match received:
            case cm.Req():
                self.on_req(received, peer)
            case cm.SidrReq():
                self.on_sidr_req(received, peer)
            case cm.SidrRep():
                if isinstance(lookup := self.port.ids.get(received.local_id), SidrLookup):
                    lookup.on_sidr_rep(received)
            case cm.ConnectionMessage():
                if (connection := self.find_connection(received)) is None:
                    self.on_unknown_id(received, peer)
                else:
                    RECEIVERS[layout](connection, received)

    def on_req(self, req: cm.Req, peer: MadAddress) -> None:
        if (known := self.index.by_id.get((req.guid, req.local_id))) is not None:
            known.on_duplicate()
        elif (stale := self.index.by_qpn.get((req.guid, req.qpn))) is not None:
            # We still have a connection to that QP, which the peer has forgotten, for example because it has
            # restarted. Both the request and the old connection must end (IBA 12.9.8.3).
            self.reject_without_id(req, cm.RejectReason.STALE_CONNECTION, peer)
            stale.disconnect()
        elif req.transport not in list(cm.TransportType) or (
            req.transport == cm.TransportType.XRC and req.extended_transport != cm.EXTENDED_XRC
        ):
            self.reject_without_id(req, cm.RejectReason.INVALID_TRANSPORT, peer)
        elif req.mtu not in MTU_BY_CODE:
            self.reject_without_id(req, cm.RejectReason.INVALID_MTU, peer)
        elif len(self.port.ids) < MAX_IDS:
            connection = IbCmId(self.port, self.index, peer, req)
            connection.on_req()
            self.on_request(connection)

    def on_sidr_req(self, req: cm.SidrReq, peer: MadAddress) -> None:
        if sidr_key(req, peer) not in self.pending_sidr and len(self.port.ids) < MAX_IDS:
            self.on_request(SidrRequest(self.port, self.pending_sidr, peer, req))

    def find_connection(self, message: cm.ConnectionMessage) -> IbCmId | None:
        if (
            isinstance(message, cm.Rej)
            and message.reason == cm.RejectReason.TIMEOUT
            and not message.remote_id
        ):
            # The client has withdrawn its REQ before it learned our id.
            return self.index.by_id.get((message.guid, message.local_id))
        found = self.port.ids.get(message.remote_id)
        if isinstance(found, IbCmId) and (found.remote is None or found.remote.local_id == message.local_id):
            return found
        return None

    def on_unknown_id(self, message: cm.ConnectionMessage, peer: MadAddress) -> None:
        """A DREQ or a REP is answered even so, because its sender would go on retransmitting it."""
        if isinstance(message, cm.Dreq):
            drep = cm.Drep(local_id=message.remote_id, remote_id=message.local_id)
            self.port.send(drep, message.transaction, peer)
        elif isinstance(message, cm.Rep):
            self.reject_without_id(message, cm.RejectReason.INVALID_COMMUNICATION_ID, peer)

    def reject_without_id(self, message: cm.Req | cm.Rep, reason: cm.RejectReason, peer: MadAddress) -> None:
        rej = cm.Rej(remote_id=message.local_id, subject=cm.Subject.REQ, reason=reason)
        if isinstance(message, cm.Rep):
            rej.local_id, rej.subject = message.remote_id, cm.Subject.REP
        self.port.send(rej, message.transaction, peer)
