"""The clock of the links: it runs each step of a transmission at the time for which it was planned.

The daemon wakes a little late for every timer. If each packet began when the daemon noticed the end of the
one before, links would lose a part of their capacity, and busy links more than others. So the links have
their own time, which stands still during a step. A daemon that is late catches up.

If it falls too far behind, the clock gives that time up. All links then lose the same share of their rates.
"""

from __future__ import annotations

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Final, final

from softhca.scheduler import MILLISECOND, NEVER, Scheduler, Task, Timer

MAX_LAG: Final = 200 * MILLISECOND
STEPS_PER_TURN: Final = 32
LONG_CATCH_UP: Final = 64  # A few late steps in a row show only that the daemon woke late.
SENDERS_PER_STEP: Final = 8  # A link without a limit could otherwise keep one step busy for ever.


@final
class LinkClock(Task):
    def __init__(self, scheduler: Scheduler, on_lost_time: Callable[[], None]) -> None:
        Task.__init__(self)
        self.scheduler = scheduler
        self.on_lost_time = on_lost_time
        self.time = 0
        self.lost = 0  # The links' time is that of the scheduler, less this.
        self.steps: list[tuple[int, int, Task]] = []  # This is a heap, ordered by time and then by number.
        self.steps_planned = 0
        self.steps_in_a_row = 0  # So many have run since the clock was last on time.
        self.is_stepping = False
        self.senders_left = 0
        self.timer = Timer(scheduler, self.on_timer)

    def now(self) -> int:
        """The time never passes a step that has not run yet."""
        if not self.is_stepping:
            self.time = max(self.time, min(self.scheduler.now - self.lost, self.next_step()))
        return self.time

    def next_step(self) -> int:
        if not self.steps:
            return NEVER
        time: int = self.steps[0][0]
        return time

    def run_at(self, time: int, task: Task) -> None:
        self.steps_planned += 1
        heappush(self.steps, (time, self.steps_planned, task))
        if not self.is_stepping and not self.runs_later:
            self.plan_turn()

    def cancel_steps(self) -> None:
        self.steps = []
        self.timer.cancel()

    def run_sender(self, task: Task) -> None:
        """A sender runs within the current step if it can, so that its link never waits for the daemon."""
        if self.senders_left:
            self.senders_left -= 1
            self.scheduler.soon(task)
        else:
            self.scheduler.later(task)

    def plan_turn(self) -> None:
        if not self.steps:
            self.timer.stop()
        elif self.next_step() + self.lost <= self.scheduler.now:
            self.on_timer()
        else:
            self.timer.start(self.next_step() + self.lost - self.scheduler.now)

    def on_timer(self) -> None:
        self.scheduler.enqueue(self, self.scheduler.common_queue)

    def run(self) -> None:
        scheduler = self.scheduler
        lag = scheduler.now - self.lost - min(self.next_step(), scheduler.now)
        if lag > MAX_LAG:
            self.give_up(lag - MAX_LAG)
        self.is_stepping = True
        for _ in range(STEPS_PER_TURN):
            if self.next_step() > scheduler.now - self.lost:
                break
            self.steps_in_a_row += 1
            self.time = max(self.time, self.next_step())
            self.senders_left = SENDERS_PER_STEP
            task: Task = heappop(self.steps)[2]
            scheduler.soon(task)
            scheduler.finish_turn()
        if self.next_step() > scheduler.now - self.lost:
            self.end_catching_up()
        self.is_stepping = False
        self.senders_left = 0
        self.plan_turn()

    def end_catching_up(self) -> None:
        """If all links have run dry while the clock was behind, their senders were waiting for the daemon."""
        if self.steps_in_a_row > LONG_CATCH_UP and self.next_step() - self.time > MAX_LAG:
            self.give_up(self.scheduler.now - self.lost - self.time)
        self.steps_in_a_row = 0

    def give_up(self, duration: int) -> None:
        self.lost += duration
        self.on_lost_time()
