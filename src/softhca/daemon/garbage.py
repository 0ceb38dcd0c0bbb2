"""Decides when Python's garbage collector may look at the whole heap.

The fabric stands still during such a collection, and with 30,000 queue pairs that takes most of a second. So
the objects that programs make in large numbers are freed by reference counting alone, and Python collects by
itself only among young objects. What is left, such as the remains of a program, is collected at two times:

- After a program has ended, once the fabric is idle and has so few objects that it takes no time.
- Whenever the heap is much larger than the live objects explain, so that garbage cannot grow without end.
"""

import gc
import sys
from collections.abc import Callable

from softhca.native import trim_heap
from softhca.scheduler import SECOND, Scheduler, Timer

COLLECTION_DELAY = SECOND
NEVER_BY_ITSELF = (1 << 31) - 1
FEW_OBJECTS = 2000
BLOCKS_FOR_AN_OBJECT = 200  # This is more memory blocks than a queue pair with a connection takes.
BLOCKS_FOR_REUSE = 20  # This is more than a device keeps of a destroyed one, for the next.
SPARE_BLOCKS = 50_000
YOUNG_GENERATIONS = 1


class GarbageCollector:
    """`count_objects` counts the verbs objects of all devices."""

    def __init__(
        self, scheduler: Scheduler, count_objects: Callable[[], int], is_busy: Callable[[], bool]
    ) -> None:
        self.count_objects = count_objects
        self.is_busy = is_busy
        self.timer = Timer(scheduler, self.collect_if_idle)
        self.first_blocks = sys.getallocatedblocks()
        self.other_blocks = self.first_blocks
        """The memory blocks that the verbs objects did not explain after the last collection."""
        self.most_objects = 0
        """The largest number of verbs objects since the last collection."""
        young, middle, _ = gc.get_threshold()
        gc.set_threshold(young, middle, NEVER_BY_ITSELF)

    def on_program_exit(self) -> None:
        if not self.timer.is_running():
            self.timer.start(COLLECTION_DELAY)

    def collect_if_idle(self) -> None:
        if self.is_busy():
            self.timer.start(COLLECTION_DELAY)
        elif self.count_objects() <= FEW_OBJECTS:
            self.collect()

    def on_work(self) -> None:
        # Python collects young objects when more have been made than freed. While one program's objects are
        # destroyed, another's would pile up for one long collection.
        gc.collect(YOUNG_GENERATIONS)
        live = self.count_objects()
        self.most_objects = max(self.most_objects, live)
        if self.unexplained_blocks(live) > self.other_blocks + max(self.other_blocks // 4, SPARE_BLOCKS):
            self.collect()

    def unexplained_blocks(self, live: int) -> int:
        explained = live * BLOCKS_FOR_AN_OBJECT + (self.most_objects - live) * BLOCKS_FOR_REUSE
        return sys.getallocatedblocks() - explained

    def collect(self) -> None:
        gc.collect()
        trim_heap()
        self.most_objects = live = self.count_objects()
        self.other_blocks = max(self.unexplained_blocks(live), self.first_blocks)
