"""Service ID resolution (IBA 12.11): one question and one answer, after which nobody keeps any state."""

from __future__ import annotations

from typing import TYPE_CHECKING

from softhca.host.ib_cm.exchange import NOBODY, Exchange, Owner
from softhca.mad.dispatch import MadError
from softhca.mad.messages import MadAddress
from softhca.wire.cm import SidrRep, SidrReq, SidrStatus

if TYPE_CHECKING:
    from softhca.host.ib_cm.manager import CommunicationManager


def asker_of(request: SidrReq, peer: MadAddress) -> tuple[int | bytes, int]:
    return peer.lid if peer.route is None else peer.route.dgid, request.local_id


class Lookup(Exchange):
    """The end that asks."""

    def ask(self, request: SidrReq) -> None:
        request.local_id = self.local_id
        self.insist(request)

    def receive_reply(self, reply: SidrRep) -> None:
        self.end()
        self.owner.looked_up(reply)


class Inquiry(Exchange):
    """The end that is asked."""

    def __init__(
        self, manager: CommunicationManager, peer: MadAddress, owner: Owner, request: SidrReq
    ) -> None:
        super().__init__(manager, peer, owner)
        self.request = request
        self.transaction = request.transaction
        self.is_open = True
        manager.askers.add(asker_of(request, peer))

    def answer(self, reply: SidrRep) -> None:
        if not self.is_open:
            raise MadError("the request has its answer already")
        reply.local_id, reply.service_id = self.request.local_id, self.request.service_id
        self.send(reply)
        self.end()

    def abandon(self) -> None:
        self.owner = NOBODY
        if self.is_open:
            self.answer(SidrRep(outcome=SidrStatus.REJECTED))

    def end(self) -> None:
        super().end()
        if self.is_open:
            self.is_open = False
            self.manager.askers.remove(asker_of(self.request, self.peer))
