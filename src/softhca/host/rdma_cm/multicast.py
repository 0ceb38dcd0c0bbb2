"""An id's membership of a multicast group."""

from __future__ import annotations

from collections.abc import Callable
from errno import errorcode
from typing import TYPE_CHECKING

from softhca.host.rdma_cm.abi import DatagramParameters, EventKind, PortSpace
from softhca.host.rdma_cm.channel import CmEvent
from softhca.host.rdma_cm.endpoints import Endpoint
from softhca.host.rdma_cm.interface import GroupQuery
from softhca.host.uverbs.addresses import write_ah_attributes
from softhca.wire.headers import MULTICAST_QPN
from softhca.wire.sa import McMemberRecord

if TYPE_CHECKING:
    from softhca.host.rdma_cm.identifier import Identifier


class Membership:
    def __init__(self, owner: Identifier, user_handle: int, group: Endpoint, is_send_only: bool) -> None:
        self.owner = owner
        self.user_handle = user_handle
        self.group = group
        self.events_read = 0
        self.interface = owner.require_interface()
        query = GroupQuery(group, owner.qkey, is_send_only, owner.space == PortSpace.IPOIB)
        self.handle = owner.stack.handles.take()
        try:
            self.leave: Callable[[], None] = self.interface.join(query, self.report)
        except Exception:
            owner.stack.handles.give_back(self.handle)
            raise
        owner.memberships[self.handle] = self

    def report(self, outcome: McMemberRecord | int) -> None:
        if isinstance(outcome, int):
            self.owner.stack.explain(f"rdma_cm: MULTICAST_ERROR for {self.group.host}: {errorcode[outcome]}")
            event = CmEvent(self.owner, EventKind.MULTICAST_ERROR, -outcome, b"", membership=self)
        else:
            av = write_ah_attributes(self.interface.group_vector(outcome))
            parameters = DatagramParameters(qpn=MULTICAST_QPN, qkey=outcome.qkey, av=av)
            event = CmEvent(self.owner, EventKind.MULTICAST_JOIN, 0, bytes(parameters), membership=self)
        self.owner.channel.post(event)

    def destroy(self) -> None:
        self.leave()
        self.owner.channel.withdraw(lambda event: event.membership is self)
        del self.owner.memberships[self.handle]
        self.owner.stack.handles.give_back(self.handle)
