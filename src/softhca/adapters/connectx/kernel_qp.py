"""A QP of a kernel user, which is code inside the daemon. It does the provider's part of the work itself."""

from dataclasses import replace

from softhca.adapters.connectx.abi import Mlx5CreateQp
from softhca.adapters.connectx.address_vectors import PathCache, encode_av
from softhca.adapters.connectx.cq import ConnectXCq
from softhca.adapters.connectx.formats import (
    BLOCK_SIZE,
    MAX_SEND_WQE_SIZE,
    ControlSegment,
    ExtendedAv,
    InlineHeader,
    PointerSegment,
)
from softhca.adapters.connectx.kernel_users import DISCARDED, ReceivePoster, SendPoster
from softhca.adapters.connectx.qp import ConnectXQp
from softhca.adapters.connectx.srq import ConnectXSrq
from softhca.adapters.connectx.umr import KLM_OFFSET
from softhca.adapters.direct.device import DirectDevice
from softhca.transport.attributes import AddressVector
from softhca.transport.codes import QpState
from softhca.verbs.errors import check_inline_limit, invalid
from softhca.verbs.numbers import log2, power_of_two
from softhca.verbs.objects import AddressHandle
from softhca.verbs.qp import QpInit
from softhca.verbs.requests import ReceiveRequest, SendRequest
from softhca.wire.opcodes import Service


class ConnectXAh(AddressHandle):
    """A program has one only on RoCE, where the driver must find the MAC address for it."""

    def __init__(self, device: DirectDevice, address: AddressVector) -> None:
        super().__init__(device)
        self.av = encode_av(address, device.is_roce)

    def _destroy(self) -> None:
        """The adapter keeps nothing of it."""


def next_user_index(device: DirectDevice) -> int:
    """A QP's number cannot serve: QP0 and QP1 have the same on every port, and an XRC SRQ has no QP."""
    return device.objects.created.total() % DISCARDED


def plan_queues(init: QpInit) -> Mlx5CreateQp:
    """Chooses the queues' sizes, with room for the longest WQE in every place."""
    asked = init.capacity
    headers = ControlSegment.SIZE + ExtendedAv.SIZE if init.service is Service.UD else KLM_OFFSET + BLOCK_SIZE
    check_inline_limit(asked.max_inline_data, MAX_SEND_WQE_SIZE - headers - InlineHeader.SIZE)
    payload = max(asked.max_send_sge * PointerSegment.SIZE, InlineHeader.SIZE + asked.max_inline_data)
    blocks = power_of_two(-(-(headers + payload) // BLOCK_SIZE))
    receive_size = power_of_two(max(asked.max_recv_sge, 1) * PointerSegment.SIZE)
    return Mlx5CreateQp(
        send_blocks=0 if init.is_target else power_of_two(asked.max_send_wr) * blocks,
        receives=0 if init.srq else power_of_two(asked.max_recv_wr),
        log_receive_size=0 if init.srq else log2(receive_size),
    )


class KernelQp(ConnectXQp):
    def __init__(self, device: DirectDevice, paths: dict[int, PathCache], pd: int, init: QpInit) -> None:
        super().__init__(device, paths, pd, init, plan_queues(init), None)
        self.capacity = replace(self.capacity, max_send_wr=power_of_two(init.capacity.max_send_wr))
        self.queues.user_index = next_user_index(device)
        assert isinstance(init.send_cq, ConnectXCq)
        assert isinstance(init.recv_cq, ConnectXCq)
        assert init.send_cq.poller is not None
        assert init.recv_cq.poller is not None
        self.send_poller, self.receive_poller = init.send_cq.poller, init.recv_cq.poller
        self.sends = SendPoster(self.queues.send_queue, init.service, self.capacity, init.signals_all)
        shared = init.srq.poster if isinstance(init.srq, ConnectXSrq) else None
        self.receives = shared or ReceivePoster(self.queues.receive_queue)
        self.send_poller.senders[self.queues.user_index] = self.sends
        self.receive_poller.receivers[self.queues.user_index] = self.receives, self.engine

    def state_changed(self, state: QpState) -> None:
        if state is QpState.RESET:
            self.forget_work()

    def forget_work(self) -> None:
        for poller in (self.send_poller, self.receive_poller):
            poller.discard(self.queues.user_index)
        self.sends.reset()
        if self.init.srq is None:
            self.receives.reset()

    def post_send(self, *requests: SendRequest) -> None:
        self.check_can_send()
        self.engine.ring_send_doorbell()
        for request in requests:
            self.sends.post(
                request, None if self.engine.rules.has_fixed_peer else self.destination_of(request)
            )

    def destination_of(self, request: SendRequest) -> ExtendedAv:
        if not isinstance(request.ah, ConnectXAh):
            raise invalid(f"a request on {self.init.service.name} needs an address handle")
        self.check_pkey_index(request)
        return request.ah.av

    def post_receive(self, *requests: ReceiveRequest) -> None:
        self.check_can_receive()
        self.engine.ring_receive_doorbell()
        for request in requests:
            self.receives.post(request)

    def _destroy(self) -> None:
        super()._destroy()
        self.forget_work()
        del self.send_poller.senders[self.queues.user_index]
        del self.receive_poller.receivers[self.queues.user_index]
