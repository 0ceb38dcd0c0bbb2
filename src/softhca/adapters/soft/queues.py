"""Completion queues and shared receive queues: rings for a program, lists for a user in this process."""

from __future__ import annotations

from typing import TYPE_CHECKING

from softhca.adapters.soft.abi import CompletionEntry, ModifySrqCommand, RxeCreateSrqResponse
from softhca.adapters.soft.context import context_of, map_info
from softhca.adapters.soft.lists import CompletionList, ReceiveList
from softhca.adapters.soft.rings import CompletionRing, ReceiveRing, Ring
from softhca.transport.codes import Event
from softhca.transport.work import Completion
from softhca.verbs.errors import invalid
from softhca.verbs.objects import ProtectionDomain, VerbsCq, VerbsSrq
from softhca.verbs.requests import ReceiveRequest
from softhca.verbs.user import QUEUE_HANDLES, UserCall

if TYPE_CHECKING:
    from softhca.adapters.soft.device import SoftDevice


def check_room(entries: int, needed: int) -> None:
    if entries < needed:
        raise invalid(f"{entries} entries are too few for the {needed} that are in the queue")


class SoftCq(VerbsCq):
    device: SoftDevice

    def __init__(self, device: SoftDevice, entries: int, user: UserCall | None) -> None:
        super().__init__(device)
        self.queue: CompletionRing | CompletionList
        if user is None:
            self.queue, self.entries = CompletionList(entries), entries
        else:
            self.context = context_of(user)
            self.queue = CompletionRing(self.new_ring(entries, user))
        self.queue.on_completion = self.notify
        self.queue.on_event = self.overrun

    def new_ring(self, entries: int, user: UserCall) -> Ring:
        ring = self.context.new_ring(entries, CompletionEntry.SIZE)
        self.entries, user.response = ring.mask, bytes(map_info(ring))
        return ring

    def overrun(self, event: Event) -> None:
        self.device.explain(f"CQ_ERR: a CQ of {self.entries} entries overran")
        self.raise_event(event)

    def poll(self, count: int) -> list[Completion]:
        assert isinstance(self.queue, CompletionList)
        return self.queue.take(count)

    def request_notification(self, solicited_only: bool = False) -> None:
        self.queue.arm(solicited_only)

    def _resize(self, entries: int, user: UserCall | None) -> None:
        if isinstance(self.queue, CompletionList):
            check_room(entries, len(self.queue.completions))
            self.entries = self.queue.capacity = entries
            return
        assert user is not None
        old = self.queue.ring
        count = old.unpolled()
        check_room(entries, count)
        self.queue.ring = self.new_ring(entries, user)
        self.queue.ring.take_over(old, old.index - count, count)
        self.queue.ring.produce(count)
        self.context.free_ring(old)

    def _destroy(self) -> None:
        if isinstance(self.queue, CompletionRing):
            self.context.free_ring(self.queue.ring)


class SoftSrq(VerbsSrq):
    device: SoftDevice

    def __init__(
        self, device: SoftDevice, pd: ProtectionDomain, max_wr: int, max_sge: int, user: UserCall | None
    ) -> None:
        super().__init__(device)
        self.max_wr, self.max_sge = max_wr, max(max_sge, 1)
        self.number = 0  # only XRC would address an SRQ by number
        self.queue: ReceiveRing | ReceiveList
        if user is None:
            self.queue = ReceiveList(pd.number, True, max_wr, self.max_sge)
        else:
            self.context = context_of(user)
            ring = self.context.new_receive_ring(max_wr, self.max_sge)
            self.queue, self.max_wr = ReceiveRing(pd.number, True, ring, self.max_sge), ring.mask
            user.response = bytes(RxeCreateSrqResponse(ring=map_info(ring)))
        self.queue.on_event = self.raise_event

    def set_handle(self, handle: int) -> None:
        self.slots_index = QUEUE_HANDLES + handle
        self.context.slots.empty_receives(self.slots_index, self.max_wr)

    def query_limit(self) -> int:
        return self.queue.limit

    def post_receive(self, *requests: ReceiveRequest) -> None:
        assert isinstance(self.queue, ReceiveList)
        for request in requests:
            self.queue.post(request)

    def _arm(self, limit: int) -> None:
        self.queue.limit = limit

    def _resize(self, max_wr: int, user: UserCall | None) -> None:
        count = self.queue.posted()
        check_room(max_wr, count)
        if isinstance(self.queue, ReceiveList):
            self.max_wr = self.queue.capacity = max_wr
            return
        assert user is not None
        address = user.parse(ModifySrqCommand).map_info_address
        old = self.queue.ring
        ring = self.context.new_receive_ring(max_wr, self.max_sge)
        ring.take_over(old, old.index, count)
        self.context.slots.allow_more_receives(self.slots_index, ring.mask - self.max_wr)
        self.queue.ring, self.max_wr = ring, ring.mask
        user.copies.append((address, bytes(map_info(ring))))
        self.context.free_ring(old)

    def _destroy(self) -> None:
        if isinstance(self.queue, ReceiveRing):
            self.context.free_ring(self.queue.ring)
