"""The ConnectX's shared receive queue (SRQ), as an object of the verbs."""

from contextlib import ExitStack

from softhca.adapters.connectx.abi import Mlx5CreateSrq, Mlx5NumberResponse
from softhca.adapters.connectx.context import take_queue, take_record
from softhca.adapters.connectx.formats import LinkSegment, PointerSegment
from softhca.adapters.connectx.kernel_users import ReceivePoster
from softhca.adapters.connectx.receive_queue import ReceiveWorkQueue
from softhca.verbs.device import Device
from softhca.verbs.numbers import NumberPool, power_of_two
from softhca.verbs.queues import VerbsSrq
from softhca.verbs.requests import ReceiveRequest
from softhca.verbs.user import UserCall


class ConnectXSrq(VerbsSrq):
    """One WQE always stays free, as the end of the list. The provider computes the same sizes."""

    def __init__(
        self, device: Device, numbers: NumberPool, pd: int, max_wr: int, max_sge: int, user: UserCall | None
    ) -> None:
        super().__init__(device)
        request = Mlx5CreateSrq() if user is None else user.parse(Mlx5CreateSrq)
        self.user_index = request.user_index  # Only the CQEs of an XRC SRQ carry it.
        count = power_of_two(max_wr + 1)
        wqe_size = power_of_two(LinkSegment.SIZE + max(max_sge, 1) * PointerSegment.SIZE)
        with ExitStack() as cleanup:
            self.number = numbers.take()
            cleanup.callback(numbers.give_back, self.number)
            memory = take_queue(cleanup, user, request.buffer, count * wqe_size)
            record = take_record(cleanup, user, request.record)
            self.cleanup = cleanup.pop_all()
        self.max_wr, self.max_sge = count - 1, (wqe_size - LinkSegment.SIZE) // PointerSegment.SIZE
        self.queue = ReceiveWorkQueue(pd, True, memory, 0, count, wqe_size, record)
        self.queue.on_event = self.raise_event
        self.poster = ReceivePoster(self.queue) if user is None else None
        if user is not None:
            user.response = bytes(Mlx5NumberResponse(number=self.number))

    def query_limit(self) -> int:
        return self.queue.limit

    def post_receive(self, *requests: ReceiveRequest) -> None:
        assert self.poster is not None, "a program posts to its queue itself"
        for request in requests:
            self.poster.post(request)

    def _arm(self, limit: int) -> None:
        self.queue.limit = limit

    def _destroy(self) -> None:
        self.queue.on_event = None
        self.cleanup.close()
