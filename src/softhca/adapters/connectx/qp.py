"""The ConnectX's queue pair (QP), as an object of the verbs. Its provider chooses the queues' sizes."""

from contextlib import ExitStack
from dataclasses import replace

from softhca.adapters.connectx.abi import Mlx5CreateQp, Mlx5QpFlags, Mlx5QpResponse
from softhca.adapters.connectx.address_vectors import PathCache
from softhca.adapters.connectx.context import NO_REGISTER, context_of, take_queue, take_record, watcher_of
from softhca.adapters.connectx.cq import ConnectXCq
from softhca.adapters.connectx.formats import (
    BLOCK_SIZE,
    MAX_QUEUE_LENGTH,
    MAX_RECEIVE_WQE_SIZE,
    UNIT,
    Cqe64,
    PointerSegment,
)
from softhca.adapters.connectx.receive_queue import ReceiveWorkQueue
from softhca.adapters.connectx.send_queue import SendWorkQueue
from softhca.adapters.connectx.srq import ConnectXSrq
from softhca.adapters.connectx.work_queues import WorkQueues
from softhca.adapters.direct.device import DirectDevice
from softhca.adapters.direct.qp import DirectQp
from softhca.transport.codes import QpState
from softhca.verbs.errors import check_range, invalid, unsupported
from softhca.verbs.numbers import log2
from softhca.verbs.qp import QpInit
from softhca.verbs.requests import ReceiveRequest, SendRequest
from softhca.verbs.user import UserCall


def check_queue_length(name: str, length: int) -> None:
    if length > MAX_QUEUE_LENGTH or length & (length - 1):
        raise invalid(f"{name} is {length}, expected 0 or a power of two up to {MAX_QUEUE_LENGTH}")


def check_request(request: Mlx5CreateQp) -> None:
    if unknown := request.flags & ~sum(Mlx5QpFlags):
        raise unsupported(f"the provider's QP flags {unknown:#x}")
    check_queue_length("the number of blocks in the send queue", request.send_blocks)
    check_queue_length("the length of the receive queue", request.receives)
    check_range("the user index", request.user_index, 0, (1 << Cqe64.user_index.width) - 1)
    lowest = log2(UNIT) if request.receives else 0
    highest = log2(MAX_RECEIVE_WQE_SIZE)
    check_range("the logarithm of a receive's size", request.log_receive_size, lowest, highest)


def choose_register(request: Mlx5CreateQp, user: UserCall) -> int:
    if request.flags & Mlx5QpFlags.REGISTER_INDEX:
        context_of(user).use_dynamic_register(request.register_index)
    is_chosen = request.flags & (Mlx5QpFlags.REGISTER_INDEX | Mlx5QpFlags.UAR_PAGE_INDEX)
    return NO_REGISTER if is_chosen else context_of(user).assign_register()


class ConnectXQp(DirectQp):
    def __init__(
        self,
        device: DirectDevice,
        paths: dict[int, PathCache],
        pd: int,
        init: QpInit,
        request: Mlx5CreateQp,
        user: UserCall | None,
    ) -> None:
        super().__init__(device, init)
        check_request(request)
        if init.is_target and (init.srq is None or request.send_blocks or request.receives):
            raise invalid("a DCT needs an SRQ, and has no queues of its own")
        assert isinstance(init.send_cq, ConnectXCq)
        assert isinstance(init.recv_cq, ConnectXCq)
        if user is not None:
            user.response = bytes(Mlx5QpResponse(register_index=choose_register(request, user)))
        wqe_size = 1 << request.log_receive_size
        send_offset = request.receives * wqe_size
        with ExitStack() as cleanup:
            memory = take_queue(cleanup, user, request.buffer, send_offset + request.send_blocks * BLOCK_SIZE)
            record = take_record(cleanup, None if init.is_target else user, request.record)  # A DCT has none.
            send = SendWorkQueue(memory, send_offset, request.send_blocks, record, paths)
            receive = ReceiveWorkQueue(pd, False, memory, 0, request.receives, wqe_size, record)
            if request.flags & Mlx5QpFlags.SIGNATURE:
                receive.header_size = UNIT
            max_sge = max(wqe_size - receive.header_size, 0) // PointerSegment.SIZE
            self.capacity = replace(init.capacity, max_recv_wr=request.receives, max_recv_sge=max_sge)
            if isinstance(init.srq, ConnectXSrq):
                receive = init.srq.queue
            self.queues = WorkQueues(
                send, receive, init.send_cq.queue, init.recv_cq.queue, request.user_index
            )
            self.create_engine(pd, self.queues)
            self.queues.attach(self.engine, watcher_of(user))
            self.cleanup = cleanup.pop_all()

    def state_changed(self, state: QpState) -> None:
        self.queues.follow_state(state)

    def post_send(self, *requests: SendRequest) -> None:
        raise unsupported("posting to a program's QP by a command")

    def post_receive(self, *requests: ReceiveRequest) -> None:
        raise unsupported("posting to a program's QP by a command")

    def _destroy(self) -> None:
        super()._destroy()
        self.queues.follow_state(QpState.RESET)
        self.cleanup.close()
