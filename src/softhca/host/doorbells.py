"""The daemon's end of a program's doorbell ring.

A program tells a real adapter of new work by a store to one of its registers, a doorbell. Here the shim
appends an entry to a ring in shared memory, which also needs no system call as long as the daemon polls that
ring. doorbell_area.py has the layout.
"""

from __future__ import annotations

from typing import Final, final

from softhca.host.doorbell_area import GATES_OFFSET, RING_ENTRIES, DoorbellEntry, DoorbellHeader, Gate
from softhca.loop import Loop, PolledSource
from softhca.native import Buffer, fence, order
from softhca.scheduler import TaskQueue
from softhca.verbs.doorbell import Doorbell

INDEX_MASK: Final = (1 << DoorbellHeader.produced.width) - 1


@final
class DoorbellRing(PolledSource):
    """The event loop polls the ring at every step while the program keeps ringing.

    Once the ring has been quiet for a while, the daemon asks for a kick instead: a write to an eventfd, which
    wakes it.
    """

    def __init__(self, area: Buffer, loop: Loop) -> None:
        PolledSource.__init__(self)
        self.area = area
        self.loop = loop
        self.task_queue = TaskQueue()
        self.targets: dict[int, Doorbell] = {}
        self.consumed = 0
        self.is_time_critical = False
        area.put(0, DoorbellHeader.wants_kick, 1)
        self.follow_scheduler()

    def follow_scheduler(self) -> None:
        if self.is_time_critical != self.loop.scheduler.is_time_critical:
            self.is_time_critical = self.loop.scheduler.is_time_critical
            self.area.put(0, DoorbellHeader.is_time_critical, self.is_time_critical)

    def set_gate(self, handle: int, rings: int) -> None:
        self.area.put(GATES_OFFSET + handle * Gate.SIZE, Gate.rings, rings)
        fence()

    def wake(self) -> None:
        """The shim has kicked."""
        self.follow_scheduler()
        if self.fetch() or not self.request_wakeup():
            self.loop.start_polling(self)

    def request_wakeup(self) -> bool:
        self.area.put(0, DoorbellHeader.wants_kick, 1)
        fence()
        if self.fetch():  # The shim may have rung just before it could see the flag.
            self.area.put(0, DoorbellHeader.wants_kick, 0)
            return False
        return True

    def fetch(self) -> bool:
        area = self.area
        count: int = min((area.get(0, DoorbellHeader.produced) - self.consumed) & INDEX_MASK, RING_ENTRIES)
        if not count:
            return False
        order()
        scheduler = self.loop.scheduler
        # The tasks that these doorbells start belong to this program's task queue, whichever one is running.
        interrupted = scheduler.current_queue
        scheduler.current_queue = self.task_queue
        rang: bool = False
        try:
            for _ in range(count):
                rang |= self.ring_next()
        finally:
            scheduler.current_queue = interrupted
        order()
        area.put(0, DoorbellHeader.consumed, self.consumed)
        return rang

    def ring_next(self) -> bool:
        """Returns False for an entry whose target is unknown, such as a queue pair that is destroyed."""
        at = DoorbellHeader.SIZE + self.consumed % RING_ENTRIES * DoorbellEntry.SIZE
        self.consumed = (self.consumed + 1) & INDEX_MASK
        doorbell: Doorbell | None = self.targets.get(self.area.get64(at, DoorbellEntry.target))
        if doorbell is not None:
            doorbell.ring(self.area.get64(at, DoorbellEntry.value))
        return doorbell is not None
