"""The soft adapter's queue pair (QP): two rings in front of a QP of transport/, which is its `engine`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from softhca.adapters.direct.qp import DirectQp
from softhca.adapters.soft import kernel_users
from softhca.adapters.soft.abi import RxeCreateQpResponse, SendEntry, SgeEntry
from softhca.adapters.soft.addresses import SoftAh, SoftPd
from softhca.adapters.soft.context import KernelOwner, map_info
from softhca.adapters.soft.queues import SoftCq, SoftSrq
from softhca.adapters.soft.rings import QpDoorbell, ReceiveRing, SendRing
from softhca.adapters.soft.slots import CountedQueues
from softhca.transport.codes import QpState
from softhca.verbs.errors import check_inline_limit, invalid
from softhca.verbs.numbers import power_of_two
from softhca.verbs.qp import SENDING_STATES, QpCapacity, QpInit
from softhca.verbs.requests import ReceiveRequest, SendRequest
from softhca.verbs.user import UserCall
from softhca.wire.opcodes import Service

if TYPE_CHECKING:  # A device creates its QPs, and each QP uses its device's transport and addresses.
    from softhca.adapters.soft.device import SoftDevice

MAX_INLINE = 1024


def inline_room(capacity: QpCapacity) -> int:
    """Inline data and the gather list share the end of a ring's entry, so the larger of them sizes it."""
    return max(capacity.max_inline_data, max(capacity.max_send_sge, 1) * SgeEntry.SIZE)


def granted_capacity(init: QpInit, is_exact: bool) -> QpCapacity:
    asked, has_srq = init.capacity, init.srq is not None
    receives = 0 if has_srq else asked.max_recv_wr
    return QpCapacity(
        max_send_wr=asked.max_send_wr if is_exact else power_of_two(asked.max_send_wr),
        max_recv_wr=receives if is_exact else power_of_two(receives),
        max_send_sge=max(asked.max_send_sge, 1),
        max_recv_sge=0 if has_srq else max(asked.max_recv_sge, 1),
        max_inline_data=asked.max_inline_data if is_exact else inline_room(asked),
    )


class SoftQp(DirectQp):
    device: SoftDevice

    def __init__(self, device: SoftDevice, pd: SoftPd, init: QpInit, user: UserCall | None) -> None:
        super().__init__(device, init)
        check_inline_limit(init.capacity.max_inline_data, MAX_INLINE)
        assert isinstance(init.send_cq, SoftCq)
        assert isinstance(init.recv_cq, SoftCq)
        self.owner = device.owner_of(user)
        self.srq = init.srq if isinstance(init.srq, SoftSrq) else None
        self.capacity = granted_capacity(init, device.is_exact_for(user))
        send = self.make_send_ring(pd)
        receive = self.make_receive_ring(pd) if self.srq is None else self.srq.queue
        self.queues = CountedQueues(send, receive, init.send_cq.queue, init.recv_cq.queue, self.owner.slots)
        self.create_engine(pd.number, self.queues)
        if init.special is not None:
            send.pkey_port = self.engine.port
        self.engine.signals_all = init.signals_all
        self.doorbell = QpDoorbell(self.engine)
        if user is None:
            self.set_handle(device.kernel_owner.add_qp(self.queues))
        else:
            user.response = bytes(self.describe_rings())

    def make_send_ring(self, pd: SoftPd) -> SendRing:
        depth, max_inline = self.capacity.max_send_wr, inline_room(self.capacity)
        ring = self.owner.new_ring(depth, SendEntry.SIZE + max_inline)
        paths = pd.paths if self.init.service is Service.UD else None
        return SendRing(ring, depth, self.capacity.max_send_sge, max_inline, paths)

    def make_receive_ring(self, pd: SoftPd) -> ReceiveRing:
        depth, max_sge = self.capacity.max_recv_wr, self.capacity.max_recv_sge
        return ReceiveRing(pd.number, False, self.owner.new_receive_ring(depth, max_sge), depth, max_sge)

    def describe_rings(self) -> RxeCreateQpResponse:
        response = RxeCreateQpResponse(send_ring=map_info(self.queues.send_ring.ring))
        if self.srq is None:
            response.receive_ring = map_info(self.queues.receive_ring.ring)
        return response

    def set_handle(self, handle: int) -> None:
        if self.srq is None:
            self.queues.start_counting(handle, handle, self.owner.slots.receive_slots(handle))
        else:
            self.queues.start_counting(handle, self.srq.slots_index, self.srq.slots)

    def state_changed(self, state: QpState) -> None:
        if self.on_state is not None:
            self.on_state(state)

    def post_send(self, *requests: SendRequest) -> None:
        ring = self.queues.send_ring
        if self.engine.state not in SENDING_STATES:
            ring.reset()  # The provider has put its requests into the ring already, so they must be dropped.
        self.check_can_send()
        self.engine.ring_send_doorbell()
        for request in requests:
            kernel_users.post_send(
                ring, request, 0 if ring.paths is None else self.check_destination(request)
            )

    def check_destination(self, request: SendRequest) -> int:
        """Returns the number of a datagram's address handle."""
        if not isinstance(request.ah, SoftAh):
            raise invalid("a datagram needs an address handle")
        self.check_pkey_index(request)
        return request.ah.number

    def post_receive(self, *requests: ReceiveRequest) -> None:
        self.check_can_receive()
        self.engine.ring_receive_doorbell()
        for request in requests:
            kernel_users.post_receive(self.queues.receive_ring, self.queues.receive_slots, request)

    def _destroy(self) -> None:
        super()._destroy()
        self.owner.free_ring(self.queues.send_ring.ring)
        if self.srq is None:
            self.owner.free_ring(self.queues.receive_ring.ring)
        if isinstance(self.owner, KernelOwner):
            self.owner.remove_qp(self.queues.handle)
