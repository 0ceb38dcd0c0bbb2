"""The soft adapter's queue pair."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from softhca.adapters.soft.abi import RxeCreateQpResponse, SendEntry, SgeEntry
from softhca.adapters.soft.context import context_of, map_info
from softhca.adapters.soft.lists import ReceiveList, SendList, wqe_of
from softhca.adapters.soft.memory import SoftAh
from softhca.adapters.soft.queues import SoftCq, SoftSrq
from softhca.adapters.soft.rings import QpDoorbell, ReceiveRing, Ring, SendRing
from softhca.adapters.soft.slots import CountedQueues
from softhca.transport.attributes import QpAttributes
from softhca.transport.codes import QpState
from softhca.transport.context import Queues
from softhca.transport.queues import CompletionQueue
from softhca.transport.windows import Window
from softhca.transport.work import SendWqe
from softhca.verbs.errors import check_range, invalid
from softhca.verbs.objects import ProtectionDomain
from softhca.verbs.qp import SENDING_STATES, QpInit, VerbsQp
from softhca.verbs.requests import ReceiveRequest, SendRequest
from softhca.verbs.user import UserCall
from softhca.wire.opcodes import Service
from softhca.wire.sa import RATE_CODES

if TYPE_CHECKING:
    from softhca.adapters.soft.device import SoftDevice

MAX_INLINE = 1024
STATIC_RATES = {0, *RATE_CODES.values()}  # 0 stands for the port's own rate


def granted_depth(asked: int) -> int:
    """Mellanox's adapters round the depth of a QP's queues up to a power of two."""
    return 1 << (asked - 1).bit_length() if asked else 0


class SoftQp(VerbsQp):
    device: SoftDevice

    def __init__(self, device: SoftDevice, pd: ProtectionDomain, init: QpInit, user: UserCall | None) -> None:
        super().__init__(device, init)
        check_range("max_inline_data", init.capacity.max_inline_data, 0, MAX_INLINE)
        assert isinstance(init.send_cq, SoftCq)
        assert isinstance(init.recv_cq, SoftCq)
        self.capacity = init.capacity
        self.rings: list[Ring] = []
        cqs = init.send_cq.queue, init.recv_cq.queue
        if isinstance(init.srq, SoftSrq):
            self.capacity = replace(self.capacity, max_recv_wr=0, max_recv_sge=0)
        queues = self.make_lists(pd, *cqs) if user is None else self.make_rings(pd, user, *cqs)
        self.send_queue = queues.send  # With OPFN, the engine puts a queue of its own in front of it.
        if init.special is None:
            self.number = device.qp_numbers.take()
            self.engine = device.hca.create_qp(self.number, init.service, pd.number, queues)
        else:
            self.number, port = init.special
            self.engine = device.hca.create_special_qp(self.number, self.number, port, pd.number, queues)
        self.engine.signals_all = init.signals_all
        self.engine.on_event = self.raise_event
        self.engine.on_state = self.state_changed
        self.doorbell = QpDoorbell(self.engine)

    def make_lists(
        self, pd: ProtectionDomain, send_cq: CompletionQueue, receive_cq: CompletionQueue
    ) -> Queues:
        srq, asked = self.init.srq, self.capacity
        own = ReceiveList(pd.number, False, asked.max_recv_wr, asked.max_recv_sge)
        return Queues(
            SendList(asked.max_send_wr), srq.queue if isinstance(srq, SoftSrq) else own, send_cq, receive_cq
        )

    def make_rings(
        self, pd: ProtectionDomain, user: UserCall, send_cq: CompletionQueue, receive_cq: CompletionQueue
    ) -> Queues:
        self.context = context_of(user)
        srq, send = self.init.srq, self.make_send_ring(pd)
        response = RxeCreateQpResponse(send_ring=map_info(send.ring))
        if isinstance(srq, SoftSrq):
            receive = srq.queue
        else:
            receive = self.make_receive_ring(pd)
            response.receive_ring = map_info(receive.ring)
        user.response = bytes(response)
        return CountedQueues(
            send, receive, send_cq, receive_cq, self.context.slots, self.capacity.max_recv_wr
        )

    def make_send_ring(self, pd: ProtectionDomain) -> SendRing:
        asked = self.capacity
        depth, max_sge = granted_depth(asked.max_send_wr), max(asked.max_send_sge, 1)
        room = max(asked.max_inline_data, max_sge * SgeEntry.SIZE)
        ring = self.context.new_ring(depth, SendEntry.SIZE + room)
        self.rings.append(ring)
        self.capacity = replace(asked, max_send_wr=depth, max_send_sge=max_sge, max_inline_data=room)
        paths = self.device.paths[pd.number] if self.init.service is Service.UD else None
        return SendRing(ring, depth, max_sge, room, paths)

    def make_receive_ring(self, pd: ProtectionDomain) -> ReceiveRing:
        asked = self.capacity
        depth, max_sge = granted_depth(asked.max_recv_wr), max(asked.max_recv_sge, 1)
        ring = self.context.new_receive_ring(depth, max_sge)
        self.rings.append(ring)
        self.capacity = replace(asked, max_recv_wr=depth, max_recv_sge=max_sge)
        return ReceiveRing(pd.number, False, ring, max_sge)

    def set_handle(self, handle: int) -> None:
        srq, queues = self.init.srq, self.engine.queues
        assert isinstance(queues, CountedQueues)
        queues.start_counting(handle, srq.slots_index if isinstance(srq, SoftSrq) else handle)

    def state_changed(self, state: QpState) -> None:
        if self.on_state is not None:
            self.on_state(state)

    def query(self) -> QpAttributes:
        return self.engine.query()

    def is_draining(self) -> bool:
        return self.engine.is_draining

    def post_send(self, *requests: SendRequest) -> None:
        queue = self.send_queue
        if self.engine.state not in SENDING_STATES:
            queue.reset()  # a provider fills its ring before it asks us
            raise invalid(f"sends need the RTS state, and the QP is in {self.engine.state.name}")
        self.engine.ring_send_doorbell()
        for request in requests:
            assert isinstance(queue, SendList)
            queue.post(self.make_wqe(request))

    def make_wqe(self, request: SendRequest) -> SendWqe:
        wqe = wqe_of(request, self.capacity.max_send_sge, self.capacity.max_inline_data)
        if self.init.service is Service.UD:
            if not isinstance(request.ah, SoftAh):
                raise invalid("a datagram needs an address handle")
            wqe.path = request.ah.path
            if self.init.special is not None:
                pkeys = self.engine.port.pkeys
                check_range("pkey_index", request.pkey_index, 0, len(pkeys) - 1)
                wqe.pkey = pkeys[request.pkey_index]
        return wqe

    def post_receive(self, *requests: ReceiveRequest) -> None:
        queue = self.engine.queues.receive
        if self.engine.state is QpState.RESET or queue.is_shared:
            raise invalid("a QP in RESET, or with an SRQ, takes no receives")
        assert isinstance(queue, ReceiveList)
        self.engine.ring_receive_doorbell()
        for request in requests:
            queue.post(request)

    def _modify(self, change: QpAttributes, current: QpState) -> None:
        for av in (change.av, None if change.alt_path is None else change.alt_path.av):
            if av is not None and av.static_rate not in STATIC_RATES:
                raise invalid(f"static_rate is {av.static_rate}, which is no value of enum ibv_rate")
        self.engine.modify(change)
        if change.av is not None:
            self.engine.path = self.device.path_to(change.av)

    def _attach_multicast(self, gid: bytes, lid: int) -> None:
        self.device.hca.multicast.attach(self.engine, gid)

    def _detach_multicast(self, gid: bytes, lid: int) -> None:
        self.device.hca.multicast.detach(self.engine, gid)

    def _destroy(self) -> None:
        self.device.hca.destroy_qp(self.engine)
        if self.init.special is None:
            self.device.qp_numbers.give_back(self.number)
        if self.device.objects["MW"]:
            for region in self.device.keys.regions.values():
                if isinstance(region, Window) and region.only_qpn == self.number:
                    region.unbind()
        for ring in self.rings:
            self.context.free_ring(ring)
