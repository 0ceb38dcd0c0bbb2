"""The queues of users inside this process, who need no shared memory."""

from collections import deque
from collections.abc import Sequence
from errno import ENOMEM

from softhca.transport.queues import CompletionQueue, ReceiveQueue, SendQueue
from softhca.transport.work import Completion, SendWqe, Wqe
from softhca.verbs.errors import VerbError, check_range
from softhca.verbs.requests import ReceiveRequest, Segment


def add_segments(wqe: Wqe, segments: Sequence[Segment], max_sge: int) -> None:
    check_range("num_sge", len(segments), 0, max_sge)
    for segment in segments:
        wqe.add_sge(*segment)


class SendList(SendQueue):
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.wqes: deque[SendWqe] = deque()
        self.outstanding = 0

    def post(self, wqe: SendWqe) -> None:
        if self.outstanding == self.capacity:
            raise VerbError(ENOMEM, f"the send queue is full, with {self.capacity} requests")
        self.outstanding += 1
        self.wqes.append(wqe)

    def fetch(self) -> SendWqe | None:
        return self.wqes.popleft() if self.wqes else None

    def retire(self, wqe: SendWqe) -> None:
        self.outstanding -= 1

    def reset(self) -> None:
        self.wqes.clear()
        self.outstanding = 0


class ReceiveList(ReceiveQueue):
    def __init__(self, pd: int, is_shared: bool, capacity: int, max_sge: int) -> None:
        super().__init__(pd, is_shared)
        self.capacity = capacity
        self.max_sge = max_sge
        self.wqes: deque[Wqe] = deque()

    def post(self, request: ReceiveRequest) -> None:
        if len(self.wqes) == self.capacity:
            raise VerbError(ENOMEM, f"the receive queue is full, with {self.capacity} requests")
        wqe = Wqe()
        wqe.wr_id = request.wr_id
        add_segments(wqe, request.segments, self.max_sge)
        self.wqes.append(wqe)

    def posted(self) -> int:
        return len(self.wqes)

    def fetch(self) -> Wqe | None:
        return self.wqes.popleft() if self.wqes else None

    def reset(self) -> None:
        self.wqes.clear()


class CompletionList(CompletionQueue):
    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.completions: deque[Completion] = deque()

    def store(self, completion: Completion) -> bool:
        has_room = len(self.completions) < self.capacity
        if has_room:
            self.completions.append(completion)
        return has_room
