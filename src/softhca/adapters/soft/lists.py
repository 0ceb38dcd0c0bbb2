"""The queues of users inside this process, who need no shared memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from errno import ENOMEM

from softhca.native import Buffer
from softhca.transport.codes import Status
from softhca.transport.queues import CompletionQueue, ReceiveQueue, SendQueue
from softhca.transport.work import WORK_KINDS, Completion, SendWqe, Wqe
from softhca.verbs.errors import VerbError, check_range, invalid
from softhca.verbs.requests import ReceiveRequest, Segment, SendRequest


def add_segments(wqe: Wqe, segments: Sequence[Segment], max_sge: int) -> None:
    if len(segments) > max_sge:
        raise invalid(f"num_sge is {len(segments)}, expected 0 to {max_sge}")
    for address, length, lkey in segments:
        wqe.add_sge(address, length, lkey)


def wqe_of(request: SendRequest, max_sge: int, max_inline: int) -> SendWqe:
    wqe = SendWqe()
    wqe.kind = WORK_KINDS[request.opcode]
    wqe.wr_id = request.wr_id
    wqe.flags = request.flags
    wqe.immediate = request.immediate
    wqe.invalidate_rkey = request.invalidate_rkey
    wqe.remote_address = request.remote_address
    wqe.rkey = request.rkey
    wqe.swap_add = request.swap_add
    wqe.compare = request.compare
    wqe.binding = request.binding
    wqe.remote_qpn = request.remote_qpn
    wqe.qkey = request.qkey
    if request.inline is None:
        add_segments(wqe, request.segments, max_sge)
    else:
        check_range("the inline length", len(request.inline), 0, max_inline)
        wqe.inline = Buffer(len(request.inline))
        wqe.length = len(request.inline)
        wqe.inline.write(0, request.inline)
    return wqe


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
        ReceiveQueue.__init__(self, pd, is_shared)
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
        CompletionQueue.__init__(self)
        self.capacity = capacity
        self.completions: deque[Completion] = deque()

    def take(self, count: int) -> list[Completion]:
        return [self.completions.popleft() for _ in range(min(count, len(self.completions)))]

    def unpolled(self) -> int:
        return len(self.completions)

    def store(self, completion: Completion) -> bool:
        if completion.status is not Status.SUCCESS:
            completion.hide_undefined()
        has_room = len(self.completions) < self.capacity
        if has_room:
            self.completions.append(completion)
        return has_room
