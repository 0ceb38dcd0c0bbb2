"""The soft adapter's completion queues (CQs) and shared receive queues (SRQs). Each is one ring."""

from collections.abc import Callable

from softhca.adapters.soft import kernel_users
from softhca.adapters.soft.abi import CompletionEntry, ModifySrqCommand, RxeCreateSrqResponse
from softhca.adapters.soft.context import KernelOwner, QueueOwner, map_info
from softhca.adapters.soft.rings import CompletionRing, CqDoorbell, ReceiveRing, Ring
from softhca.adapters.soft.slots import allow_more_receives, free_all_receives
from softhca.transport.codes import Event
from softhca.transport.work import Completion
from softhca.verbs.device import Device
from softhca.verbs.doorbell import Doorbell
from softhca.verbs.errors import invalid
from softhca.verbs.numbers import power_of_two
from softhca.verbs.queues import VerbsCq, VerbsSrq
from softhca.verbs.requests import ReceiveRequest
from softhca.verbs.user import QUEUE_HANDLES, UserCall


def check_room(entries: int, needed: int) -> None:
    if entries < needed:
        raise invalid(f"{entries} entries are too few for the {needed} that are in the queue")


class SoftCq(VerbsCq):
    def __init__(
        self,
        device: Device,
        owner: QueueOwner,
        entries: int,
        explain: Callable[[str], None],
        user: UserCall | None,
    ) -> None:
        super().__init__(device)
        self.owner = owner
        self.explain = explain
        self.handle = 0
        ring = self.new_ring(entries, user)
        self.queue = CompletionRing(ring, self.entries, owner.slots.shared)
        self.queue.on_completion = self.notify
        self.queue.on_event = self.report_overrun

    def new_ring(self, entries: int, user: UserCall | None) -> Ring:
        """A program's ring is twice as large as its CQ, for the entries that the shim has yet to drop."""
        self.entries = entries if self.device.is_exact_for(user) else power_of_two(entries + 1) - 1
        ring = self.owner.new_ring(entries if user is None else 2 * entries, CompletionEntry.SIZE)
        if user is not None:
            user.response = bytes(map_info(ring))
        return ring

    def set_handle(self, handle: int) -> None:
        self.handle = handle
        self.owner.slots.place_completion_ring(handle, self.queue.ring.offset)

    def make_doorbell(self, deliver_doorbells: Callable[[], object]) -> Doorbell:
        if self.on_completion is not None:
            self.queue.deliver_doorbells = deliver_doorbells
        return CqDoorbell(self.queue)

    def report_overrun(self, event: Event) -> None:
        self.explain(f"CQ_ERR: a CQ of {self.entries} entries overran")
        self.raise_event(event)

    def poll(self, count: int) -> list[Completion]:
        assert isinstance(self.owner, KernelOwner), "a program polls its ring itself"
        return kernel_users.poll(self.queue.ring, self.owner.qps, count)

    def request_notification(self, solicited_only: bool = False) -> None:
        self.queue.arm(solicited_only)

    def _resize(self, entries: int, user: UserCall | None) -> None:
        self.queue.release_late_entries()
        old = self.queue.ring
        count = old.unpolled()
        check_room(entries, count)
        self.queue.ring = self.new_ring(entries, user)
        self.queue.capacity = self.entries
        self.queue.counted_room = 0
        self.queue.ring.copy_from(old, old.index - count, count)
        self.queue.ring.produce(count)
        self.set_handle(self.handle)
        self.owner.free_ring(old)

    def _destroy(self) -> None:
        self.queue.on_completion = self.queue.on_event = None
        self.owner.free_ring(self.queue.ring)


class SoftSrq(VerbsSrq):
    def __init__(
        self, device: Device, owner: QueueOwner, pd: int, max_wr: int, max_sge: int, user: UserCall | None
    ) -> None:
        super().__init__(device)
        self.owner = owner
        self.number = 0  # only the XRC transport would address an SRQ by its number
        self.max_sge = max(max_sge, 1)
        ring = owner.new_receive_ring(max_wr, self.max_sge)
        self.max_wr = self.granted(ring, max_wr, user)
        self.queue = ReceiveRing(pd, True, ring, self.max_wr, self.max_sge)
        self.queue.on_event = self.raise_event
        if user is None:
            self.set_handle(QUEUE_HANDLES)  # a kernel user never looks an SRQ up by its handle
        else:
            user.response = bytes(RxeCreateSrqResponse(ring=map_info(ring)))

    def granted(self, ring: Ring, max_wr: int, user: UserCall | None) -> int:
        return max_wr if self.device.is_exact_for(user) else ring.mask

    def set_handle(self, handle: int) -> None:
        self.slots_index = handle
        self.slots = self.owner.slots.receive_slots(self.slots_index)
        free_all_receives(self.slots, self.max_wr)

    def query_limit(self) -> int:
        return self.queue.limit

    def post_receive(self, *requests: ReceiveRequest) -> None:
        for request in requests:
            kernel_users.post_receive(self.queue, self.slots, request)

    def _arm(self, limit: int) -> None:
        self.queue.limit = limit

    def _resize(self, max_wr: int, user: UserCall | None) -> None:
        old, count = self.queue.ring, self.queue.posted()
        check_room(max_wr, count)
        map_info_address = 0 if user is None else user.parse(ModifySrqCommand).map_info_address
        ring = self.owner.new_receive_ring(max_wr, self.max_sge)
        ring.copy_from(old, old.index, count)
        granted = self.granted(ring, max_wr, user)
        allow_more_receives(self.slots, granted - self.max_wr)
        self.queue.ring = ring
        self.queue.depth = self.max_wr = granted
        if user is not None:
            user.copies.append((map_info_address, bytes(map_info(ring))))
        self.owner.free_ring(old)

    def _destroy(self) -> None:
        self.queue.on_event = None
        self.owner.free_ring(self.queue.ring)
