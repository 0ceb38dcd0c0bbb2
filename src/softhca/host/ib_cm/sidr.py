"""Service ID resolution (SIDR, IBA 12.11): how a client finds the queue pair (QP) of a datagram service.

The client sends a SIDR_REQ that names the service, and retransmits it until a SIDR_REP gives the QP's number
and its queue key (Q_Key), or a refusal. No connection results, and neither side keeps any state afterwards.
"""

from softhca.host.ib_cm.base import BaseCmId, CmPort, CmState
from softhca.mad.dispatch import MadError
from softhca.mad.messages import MadAddress
from softhca.wire.cm import SidrRep, SidrReq, SidrStatus

SidrKey = tuple[int | bytes, int]
"""The client's address (a LID or a GID) and its id for the request. A duplicate has the same key."""


def sidr_key(request: SidrReq, peer: MadAddress) -> SidrKey:
    return peer.lid if peer.route is None else peer.route.dgid, request.local_id


class SidrLookup(BaseCmId):
    """The client's end."""

    def send_sidr_req(self, request: SidrReq) -> None:
        request.local_id = self.local_id
        self.send_until_answered(request)
        self.set_state(CmState.SIDR_REQ_SENT)

    def on_sidr_rep(self, rep: SidrRep) -> None:
        self.release()
        self.handler.on_sidr_rep(rep)

    def shut_down(self) -> None:
        self.release()


class SidrRequest(BaseCmId):
    """The server's end: a request that has arrived, and waits for the user's answer."""

    def __init__(self, port: CmPort, pending: set[SidrKey], peer: MadAddress, request: SidrReq) -> None:
        """The request's key stays in `pending` until it is answered, so that duplicates can be dropped."""
        super().__init__(port, peer)
        self.pending = pending
        self.request = request
        self.transaction = request.transaction
        pending.add(sidr_key(request, peer))
        self.set_state(CmState.SIDR_REQ_RCVD)

    def send_sidr_rep(self, rep: SidrRep) -> None:
        if self.state is not CmState.SIDR_REQ_RCVD:
            raise MadError("the request has its answer already")
        rep.local_id, rep.service_id = self.request.local_id, self.request.service_id
        self.send(rep)
        self.release()

    def shut_down(self) -> None:
        if self.state is CmState.SIDR_REQ_RCVD:
            self.send_sidr_rep(SidrRep(outcome=SidrStatus.REJECTED))

    def release(self) -> None:
        if self.state is CmState.SIDR_REQ_RCVD:
            self.pending.remove(sidr_key(self.request, self.peer))
        super().release()
