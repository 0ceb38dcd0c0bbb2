"""The memberships of ids in multicast groups.

`rdma_join_multicast` makes the id's port a member of a group, so that the switches forward the group's
packets to it. The event MULTICAST_JOIN then gives the address and the queue key for sending to the group.
librdmacm attaches the id's queue pair to the group itself.
"""

from collections.abc import Callable
from errno import errorcode

from softhca.host.rdma_cm.abi import DatagramParameters, PortSpace, RdmaCmEventType
from softhca.host.rdma_cm.channel import RdmaCmEvent, RdmaEventChannel, UcmObject
from softhca.host.rdma_cm.cm_id import RdmaCmId, RdmaCmState
from softhca.host.rdma_cm.endpoints import Endpoint
from softhca.host.rdma_cm.interface import GroupQuery
from softhca.host.uverbs.addresses import write_ah_attributes
from softhca.verbs.errors import invalid
from softhca.verbs.numbers import NumberPool
from softhca.wire.headers import MULTICAST_QPN
from softhca.wire.opcodes import Service
from softhca.wire.sa import McMemberRecord


class Membership(UcmObject):
    def __init__(self, handle: int, user_handle: int, owner: RdmaCmId, query: GroupQuery) -> None:
        super().__init__(handle, user_handle)
        self.owner = owner
        self.group = query.group
        self.interface = owner.require_interface()
        self.leave: Callable[[], None] = self.interface.join(query, self.on_outcome)

    def on_outcome(self, outcome: McMemberRecord | int) -> None:
        """The join has succeeded or failed. A member can also get an errno later, if it loses the group."""
        if isinstance(outcome, int):
            self.owner.explain(f"rdma_cm: MULTICAST_ERROR for {self.group.host}: {errorcode[outcome]}")
            event = RdmaCmEvent(self.owner, RdmaCmEventType.MULTICAST_ERROR, -outcome, membership=self)
        else:
            av = write_ah_attributes(self.interface.group_address_vector(outcome))
            parameters = bytes(DatagramParameters(qpn=MULTICAST_QPN, qkey=outcome.qkey, av=av))
            event = RdmaCmEvent(self.owner, RdmaCmEventType.MULTICAST_JOIN, 0, parameters, membership=self)
        self.owner.channel.post(event)


class MembershipTable:
    """The memberships of all ids of a node."""

    def __init__(self, handles: NumberPool) -> None:
        self.handles = handles
        self.by_owner: dict[RdmaCmId, dict[int, Membership]] = {}

    def join(self, owner: RdmaCmId, user_handle: int, group: Endpoint, is_send_only: bool) -> Membership:
        owner.require(RdmaCmState.ADDR_BOUND, RdmaCmState.ADDR_RESOLVED)
        if owner.service is not Service.UD:
            raise invalid("only an id of a datagram port space can join a group")
        owner.require_interface()
        query = GroupQuery(group, owner.qkey, is_send_only, owner.space == PortSpace.IPOIB)
        handle = self.handles.take()
        try:
            membership = Membership(handle, user_handle, owner, query)
        except Exception:
            self.handles.give_back(handle)
            raise
        self.by_owner.setdefault(owner, {})[handle] = membership
        return membership

    def owned_by(self, owner: RdmaCmId) -> list[Membership]:
        return list(self.by_owner.get(owner, {}).values())

    def find(self, channel: RdmaEventChannel[RdmaCmId], handle: int) -> Membership | None:
        for owner, memberships in self.by_owner.items():
            if owner.channel is channel and handle in memberships:
                return memberships[handle]
        return None

    def destroy(self, membership: Membership) -> None:
        owner = membership.owner
        membership.leave()
        owner.channel.withdraw(lambda event: event.membership is membership)
        del self.by_owner[owner][membership.handle]
        if not self.by_owner[owner]:
            del self.by_owner[owner]
        self.handles.give_back(membership.handle)
