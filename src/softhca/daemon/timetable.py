"""Keeps the faults whose time has not yet come.

Times count from the fabric's start, which is when it is ready for programs. That may be long after the faults
of the command line were given, because OpenSM first has to bring the subnet up.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from softhca.daemon.link_faults import GivenFault
from softhca.daemon.places import Place
from softhca.fabric.faults import Onset
from softhca.scheduler import SECOND, Scheduler, Timer
from softhca.support.errors import FabricError

MAX_PENDING = 1000


@dataclass
class PendingFaults:
    """The faults of one specification, which take effect together."""

    faults: Sequence[GivenFault]
    place: Place
    time: int


class Timetable:
    def __init__(self, scheduler: Scheduler, on_due: Callable[[PendingFaults], None]) -> None:
        self.scheduler = scheduler
        self.on_due = on_due
        self.started_at: int | None = None
        self.pending: list[PendingFaults] = []
        """The earliest is first. Those with the same time are in the order in which they were given."""
        self.timer = Timer(scheduler, self.run_first)

    @property
    def uptime(self) -> int:
        return 0 if self.started_at is None else self.scheduler.now - self.started_at

    def start(self) -> None:
        self.started_at = self.scheduler.now
        self.replace(self.pending)

    def add(self, faults: Sequence[GivenFault], place: Place, onset: Onset) -> None:
        time = onset.nanoseconds + (0 if onset.counts_from_start else self.uptime)
        if time < self.uptime:
            raise FabricError(
                f"that time has passed, since the fabric has run for {self.uptime / SECOND:.1f} s: "
                "after= counts from now"
            )
        if len(self.pending) == MAX_PENDING:
            raise FabricError(f"{MAX_PENDING} faults are still to come, and a fabric keeps no more")
        self.replace(sorted([*self.pending, PendingFaults(faults, place, time)], key=lambda one: one.time))

    def replace(self, pending: list[PendingFaults]) -> None:
        self.pending = pending
        self.timer.cancel()
        if pending and self.started_at is not None:
            self.timer.start(max(pending[0].time - self.uptime, 0))

    def run_first(self) -> None:
        first, *later = self.pending
        self.replace(later)
        self.on_due(first)
