"""Explains a call that hangs because the program has not acknowledged its events.

An event points to the program's structure for its object, so that structure must not be freed while an event
is in use. A program therefore acknowledges each event that it has read. The response to a command that
destroys an object says how many events were read. The library then waits, on a condition variable in the
structure, until its count of acknowledgements agrees.

That wait follows the command, so the daemon looks at the structure again after a few seconds. By then the
call may have returned, and the memory may hold something else. So it blames the call only if the structure
begins as it did, the counts still differ, and a thread sleeps on that very condition variable.
"""

import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from softhca.host.process import Process
from softhca.scheduler import Timer
from softhca.trace import HANG_SECONDS, HANG_TIME

MUTEX_SIZE = 48 if os.uname().machine == "aarch64" else 40
CONDITION_SIZE = 48
COUNT = struct.Struct("=I")


class EventCount(NamedTuple):
    offset: int
    """Where the structure has its count of acknowledgements."""
    events: str
    getter: str
    acknowledger: str


class LibraryStructure(NamedTuple):
    """What we need of a structure of libibverbs or librdmacm."""

    call: str
    """The function that waits."""
    head_size: int
    """So many bytes at its start stay the same during the wait."""
    condition: int
    counts: tuple[EventCount, ...]


COMPLETION_EVENTS = ("completion events", "ibv_get_cq_event", "ibv_ack_cq_events")
ASYNC_EVENTS = ("asynchronous events", "ibv_get_async_event", "ibv_ack_async_event")
CM_EVENTS = ("events", "rdma_get_cm_event", "rdma_ack_cm_event")


def verbs_structure(call: str, head_size: int, *kinds: tuple[str, str, str]) -> LibraryStructure:
    """After its own members, each has a mutex, a condition variable, and a count for each kind of event."""
    condition = head_size + MUTEX_SIZE
    first = condition + CONDITION_SIZE
    counts = (EventCount(first + index * COUNT.size, *kind) for index, kind in enumerate(kinds))
    return LibraryStructure(call, head_size, condition, tuple(counts))


IBV_CQ = verbs_structure("ibv_destroy_cq", 32, COMPLETION_EVENTS, ASYNC_EVENTS)
IBV_QP = verbs_structure("ibv_destroy_qp", 64, ASYNC_EVENTS)
IBV_SRQ = verbs_structure("ibv_destroy_srq", 32, ASYNC_EVENTS)
# These two are private to librdmacm. If a release changes them, we find no thread, and say nothing.
CMA_ID = LibraryStructure(
    "rdma_destroy_id", head_size=8, condition=456, counts=(EventCount(440, *CM_EVENTS),)
)
CMA_MULTICAST = LibraryStructure(
    "rdma_leave_multicast", head_size=24, condition=32, counts=(EventCount(24, *CM_EVENTS),)
)

MIGRATING_CMA_ID = CMA_ID._replace(call="rdma_migrate_id")


@dataclass
class AcknowledgementWait:
    """The wait with which a call of the library ends."""

    process: Process
    explain: Callable[[str], None]
    structure: LibraryStructure
    address: int
    events_read: tuple[int, ...]
    """One number for each of the structure's counts."""

    def watch(self) -> None:
        """Call this during the command. If all is acknowledged by then, as is usual, no timer is needed."""
        timers = self.process.wait_timers
        if (earlier := timers.pop(self.address, None)) is not None:
            earlier.cancel()
        if self.describe_mistakes():
            head = self.read_head()
            timers[self.address] = Timer(self.process.loop.scheduler, lambda: self.check(head))
            timers[self.address].start(HANG_TIME)

    def check(self, head: bytes) -> None:
        del self.process.wait_timers[self.address]
        if self.read_head() == head and (mistakes := self.describe_mistakes()) and self.has_sleeper():
            waiter = f"process {self.process.pid} has waited {HANG_SECONDS} s in {self.structure.call}"
            self.explain(f"{waiter}: {'. And '.join(mistakes)}")

    def read_head(self) -> bytes:
        return self.process.memory.read(self.address, self.structure.head_size)

    def has_sleeper(self) -> bool:
        try:
            from softhca.host.threads import list_threads  # Most fabrics never need it.
        except OSError:  # A daemon that has no descriptor left could not read about the threads either.
            return False

        condition = self.address + self.structure.condition
        return any(
            thread.call == "futex" and 0 <= thread.arguments[0] - condition < CONDITION_SIZE
            for thread in list_threads(self.process.pid)
        )

    def describe_mistakes(self) -> list[str]:
        mistakes = []
        for count, read in zip(self.structure.counts, self.events_read, strict=True):
            data = self.process.memory.read(self.address + count.offset, COUNT.size)
            if data and (acknowledged := COUNT.unpack(data)[0]) != read:
                mistakes.append(
                    f"it has acknowledged {acknowledged} {count.events}, and {count.getter} gave it {read}; "
                    f"acknowledge each one once, with {count.acknowledger}, before this call"
                )
        return mistakes
