"""Tasks and timers: how one thread does the work of a whole fabric.

A task does a bounded amount of work, and may ask for other tasks to run. A turn is one task and all that it
causes at once, such as a request, its execution at the peer and its acknowledgement. `soon` adds a task to
the current turn, and `later` gives it a turn of its own.

The scheduler reads no clock. Its caller hands the time in, in nanoseconds, so a fabric runs the same on the
real clock (loop.py) and on the virtual clock of a test (`run_for`).
"""

from __future__ import annotations

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from typing import Final, final

from softhca.native import Fifo

NEVER: Final = (1 << 63) - 1
MICROSECOND: Final = 1_000
MILLISECOND: Final = 1_000_000
SECOND: Final = 1_000_000_000
SMALL_HEAP: Final = 64  # It does not pay to clear so few abandoned alarms out of the heap.


def reraise(error: Exception) -> None:
    raise error


def stopped_clock() -> int:
    return 0


class Task:
    """Something that does a bounded amount of work each time it runs."""

    def __init__(self) -> None:
        self.runs_soon = False
        self.runs_later = False

    def run(self) -> None:
        raise NotImplementedError


@final
class NoTask(Task):
    def run(self) -> None:
        """It stands in for a task that has ended."""


NO_TASK: Final[Task] = NoTask()
DO_NOTHING: Final[Callable[[], None]] = NO_TASK.run


@final
class Alarm:
    """A timer's entry in the scheduler's heap. The timer may since have been restarted or cancelled."""

    def __init__(self, time: int, timer: Timer) -> None:
        self.time = time
        self.timer: Timer | None = timer


@final
class TaskQueue:
    """The tasks that wait for a turn because of one program."""

    def __init__(self) -> None:
        self.tasks: Fifo[Task] = Fifo()
        self.left_in_round = 0  # So many of them have waited since the round began.
        self.is_listed = False  # It is among the scheduler's busy or fresh queues.
        self.has_long_turns = False  # Its last turn was a long one.


@final
class TimeShare:
    """Shares the processor's time evenly between queues with long turns and queues with short ones.

    If they simply alternated, a program that floods the fabric would get a long turn between each message of
    a ping-pong and its answer. So after a short turn, the queues with long turns wait briefly for the answer.
    In all they wait no longer than their own last turn took.
    """

    def __init__(self, clock: Callable[[], int], long_turn: int, answer_time: int) -> None:
        self.clock = clock
        self.long_turn = long_turn
        self.answer_time = answer_time
        self.fair_at = 0
        self.held_until = 0

    def charge(self, queue: TaskQueue, began: int) -> None:
        now: int = self.clock()
        queue.has_long_turns = now - began > self.long_turn
        if queue.has_long_turns:
            self.fair_at = now + (now - began)
        else:
            self.held_until = min(now + self.answer_time, self.fair_at)


@final
class Scheduler:
    """The task queues take turns, so a program gets no more turns for having a thousand busy queue pairs.

    A round ends when all tasks that waited at its beginning have had a turn. Only then do the timers fire
    that were due at that beginning. So a slow or suspended host never looks like a loss of packets.
    """

    def __init__(self) -> None:
        self.now = 0
        self.this_turn: Fifo[Task] = Fifo()
        self.common_queue = TaskQueue()
        # A new task joins the queue of the task that causes it.
        self.current_queue: TaskQueue = self.common_queue
        self.busy_queues: Fifo[TaskQueue] = Fifo()
        self.fresh_queues: Fifo[TaskQueue] = Fifo()  # These were idle and have short turns, so they go first.
        self.time_share: TimeShare = TimeShare(stopped_clock, 0, 0)  # On a virtual clock, turns take no time.
        self.round_began = 0
        self.left_in_round = 0
        self.alarms: list[tuple[int, int, Alarm]] = []
        self.alarms_set = 0
        self.alarms_abandoned = 0
        # Links have a capacity, so timers must be exact, and polling programs must leave us a processor.
        self.is_time_critical = False
        # A daemon replaces this, so that it reports the error and goes on serving the other programs.
        self.on_internal_error: Callable[[Exception], None] = reraise

    def soon(self, task: Task) -> None:
        """Runs a task before the current turn ends."""
        if not task.runs_soon:
            task.runs_soon = True
            self.this_turn.push(task)

    def later(self, task: Task) -> None:
        """Gives a task a turn of its own, after those that already wait in the task queue."""
        self.enqueue(task, self.current_queue)

    def enqueue(self, task: Task, queue: TaskQueue) -> None:
        if not task.runs_later:
            task.runs_later = True
            queue.tasks.push(task)
            if not queue.is_listed:
                queue.is_listed = True
                (self.busy_queues if queue.has_long_turns else self.fresh_queues).push(queue)

    def forget(self, tasks: tuple[Task, ...]) -> None:
        """Takes back the turns that these tasks wait for."""
        task: Task
        for task in tasks:
            task.runs_soon = task.runs_later = False

    def is_busy(self) -> bool:
        return self.fresh_queues.count > 0 or self.busy_queues.count > 0 or self.this_turn.count > 0

    def is_ready(self, now: int) -> bool:
        """Whether a task can run now. Queues that the time share holds back do not count."""
        if self.fresh_queues.count > 0 or self.this_turn.count > 0:
            return True
        return self.busy_queues.count > 0 and now >= self.time_share.held_until

    def next_alarm(self) -> int:
        if not self.alarms:
            return NEVER
        first: Alarm = self.alarms[0][2]
        return first.time

    def step(self, now: int) -> None:
        """Gives each task queue that has tasks one turn."""
        self.now = now
        self.finish_turn()
        if not self.left_in_round:
            self.round_began = now
            self.add_to_round(self.fresh_queues)
            self.add_to_round(self.busy_queues)
        busy = self.busy_queues.count
        for _ in range(self.fresh_queues.count):
            self.take_turn(self.fresh_queues.take())
        for _ in range(busy):
            self.take_turn(self.busy_queues.take())
        self.current_queue = self.common_queue
        while not self.left_in_round and self.next_alarm() <= self.round_began:
            self.fire(heappop(self.alarms)[2])
            self.finish_turn()

    def add_to_round(self, queues: Fifo[TaskQueue]) -> None:
        for index in range(queues.count):
            queue: TaskQueue = queues.peek(index)
            queue.left_in_round = queue.tasks.count
            self.left_in_round += queue.left_in_round

    def take_turn(self, queue: TaskQueue) -> None:
        if queue.has_long_turns and self.now < self.time_share.held_until:
            self.busy_queues.push(queue)
            return
        task: Task = queue.tasks.take()
        if queue.left_in_round:
            queue.left_in_round -= 1
            self.left_in_round -= 1
        if task.runs_later:
            task.runs_later = False
            self.current_queue = queue
            began: int = self.time_share.clock()
            self.perform(task)
            self.finish_turn()
            self.time_share.charge(queue, began)
        if queue.tasks.count:
            self.busy_queues.push(queue)
        else:
            queue.is_listed = False

    def finish_turn(self) -> None:
        while self.this_turn.count:
            task: Task = self.this_turn.take()
            if task.runs_soon:
                task.runs_soon = False
                self.perform(task)

    def perform(self, task: Task) -> None:
        try:
            task.run()
        except Exception as error:
            self.on_internal_error(error)

    def run_for(self, duration: int) -> None:
        """On a virtual clock: does all the work of the next `duration` nanoseconds."""
        end = self.now + duration
        while self.is_busy() or self.next_alarm() <= end:
            self.step(self.now if self.is_busy() else max(self.now, self.next_alarm()))
        self.now = end

    def set_alarm(self, timer: Timer) -> None:
        self.abandon_alarm(timer)
        timer.alarm = Alarm(timer.deadline, timer)
        self.alarms_set += 1
        heappush(self.alarms, (timer.deadline, self.alarms_set, timer.alarm))

    def abandon_alarm(self, timer: Timer) -> None:
        if timer.alarm is None:
            return
        timer.alarm.timer = None
        timer.alarm = None
        self.alarms_abandoned += 1
        if self.alarms_abandoned > SMALL_HEAP + len(self.alarms) // 2:
            self.alarms = [entry for entry in self.alarms if entry[2].timer is not None]
            self.alarms_abandoned = 0
            heapify(self.alarms)

    def fire(self, alarm: Alarm) -> None:
        timer = alarm.timer
        if timer is None:
            self.alarms_abandoned -= 1
            return
        timer.alarm = None
        if timer.deadline <= self.round_began:
            timer.deadline = NEVER
            try:
                timer.expire()
            except Exception as error:
                self.on_internal_error(error)
        elif timer.deadline != NEVER:
            self.set_alarm(timer)


@final
class Timer:
    """Restarting and stopping only change the deadline, because an ACK timer does both for every message."""

    def __init__(self, scheduler: Scheduler, expire: Callable[[], None]) -> None:
        self.scheduler = scheduler
        self.expire = expire
        self.deadline: int = NEVER
        self.alarm: Alarm | None = None

    def is_running(self) -> bool:
        return self.deadline != NEVER

    def start(self, delay: int) -> None:
        self.deadline = self.scheduler.now + delay
        if self.alarm is None or self.alarm.time > self.deadline:
            self.scheduler.set_alarm(self)

    def stop(self) -> None:
        self.deadline = NEVER

    def cancel(self) -> None:
        """Stops the timer, and removes the scheduler's reference to it."""
        self.stop()
        self.scheduler.abandon_alarm(self)

    def close(self) -> None:
        """Cancels the timer for good, and drops its reference to its owner."""
        self.cancel()
        self.expire = DO_NOTHING
