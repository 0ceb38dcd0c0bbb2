"""The ConnectX's completion queue (CQ), as an object of the verbs."""

from collections.abc import Callable
from contextlib import ExitStack

from softhca.adapters.connectx.abi import Mlx5CqFlags, Mlx5CreateCq, Mlx5NumberResponse, Mlx5ResizeCq
from softhca.adapters.connectx.completion_queue import ArmingDoorbell, CqeRing
from softhca.adapters.connectx.context import take_queue, take_record, watcher_of
from softhca.adapters.connectx.formats import Cqe64, CqRecord
from softhca.adapters.connectx.kernel_users import CqPoller
from softhca.adapters.direct.device import DirectDevice
from softhca.scheduler import MICROSECOND
from softhca.transport.codes import Event
from softhca.transport.work import Completion
from softhca.verbs.attributes import CqFlags
from softhca.verbs.errors import invalid, unsupported
from softhca.verbs.numbers import NumberPool, power_of_two
from softhca.verbs.queues import VerbsCq
from softhca.verbs.user import UserCall

CQE_SIZES = (Cqe64.SIZE, 2 * Cqe64.SIZE)


def check_cqe_size(size: int) -> None:
    if size not in CQE_SIZES:
        raise invalid(f"the size of a CQE is {size}, expected {CQE_SIZES[0]} or {CQE_SIZES[1]}")


class ConnectXCq(VerbsCq):
    """The ring has one entry more than `entries`, which a resize needs."""

    device: DirectDevice

    def __init__(
        self, device: DirectDevice, numbers: NumberPool, entries: int, flags: CqFlags, user: UserCall | None
    ) -> None:
        super().__init__(device)
        request = Mlx5CreateCq(cqe_size=Cqe64.SIZE) if user is None else user.parse(Mlx5CreateCq)
        check_cqe_size(request.cqe_size)
        if request.is_compressed or request.flags & ~sum(Mlx5CqFlags):
            raise unsupported("compressed CQEs, or timestamps in wall-clock time")
        size = power_of_two(entries + 1)
        with ExitStack() as cleanup, ExitStack() as ring_cleanup:
            self.number = numbers.take()
            cleanup.callback(numbers.give_back, self.number)
            memory = take_queue(ring_cleanup, user, request.buffer, size * request.cqe_size)
            record = take_record(cleanup, user, request.record)
            self.cleanup, self.ring_cleanup = cleanup.pop_all(), ring_cleanup.pop_all()
        self.entries = size - 1
        self.queue = CqeRing(memory, size, request.cqe_size, record, device.scheduler)
        self.queue.ignores_overrun = CqFlags.IGNORE_OVERRUN in flags
        self.queue.on_event = self.report_overrun
        self.watcher = watcher_of(user)
        self.poller: CqPoller | None = None
        if user is None:
            self.poller, self.queue.on_completion = CqPoller(self.queue), self.notify
        else:
            device.hca.resources.adopt_program_cq(self.queue)
            user.response = bytes(Mlx5NumberResponse(number=self.number))

    def connect_channel(self, post_event: Callable[[], None]) -> None:
        """Arming matters only to a CQ that has a completion channel, so no other is watched for it."""
        super().connect_channel(post_event)
        self.queue.on_completion = self.notify
        if self.watcher is not None:
            watch = self.watcher.watch(self.queue.record, CqRecord.arming.offset, ArmingDoorbell(self.queue))
            self.cleanup.callback(watch.cancel)

    def report_overrun(self, event: Event) -> None:
        self.device.explain(f"CQ_ERR: a CQ of {self.entries} entries overran")
        self.raise_event(event)

    def poll(self, count: int) -> list[Completion]:
        assert self.poller is not None, "a program polls its ring itself"
        return self.poller.poll(count)

    def request_notification(self, solicited_only: bool = False) -> None:
        self.queue.arm(solicited_only)

    def _moderate(self, count: int, period: int) -> None:
        self.queue.moderation_count, self.queue.moderation_time = count, period * MICROSECOND

    def _resize(self, entries: int, user: UserCall | None) -> None:
        request = Mlx5ResizeCq(cqe_size=Cqe64.SIZE) if user is None else user.parse(Mlx5ResizeCq)
        check_cqe_size(request.cqe_size)
        self.queue.release_late_entries()
        size, unpolled = power_of_two(entries + 1), self.queue.unpolled()
        if unpolled >= min(size, self.queue.size):
            raise invalid(
                f"{unpolled} entries are in the queue, and {min(size - 1, self.entries)} can be moved"
            )
        with ExitStack() as ring_cleanup:
            memory = take_queue(ring_cleanup, user, request.buffer, size * request.cqe_size)
            self.queue.move_to(memory, size, request.cqe_size)
            self.ring_cleanup.close()
            self.ring_cleanup = ring_cleanup.pop_all()
        self.entries = size - 1
        if self.poller is not None:
            self.poller.follow_resize()

    def _destroy(self) -> None:
        self.queue.moderation_timer.close()
        self.queue.on_completion = self.queue.on_event = None
        self.cleanup.close()
        self.ring_cleanup.close()
