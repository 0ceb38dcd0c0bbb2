"""Tasks and timers. Time is handed in, so a fabric runs the same on a real and on a virtual clock."""

from __future__ import annotations

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from typing import Final, final

from softhca.native import Fifo

NEVER: Final = (1 << 63) - 1
MICROSECOND: Final = 1_000
MILLISECOND: Final = 1_000_000
SECOND: Final = 1_000_000_000
SMALL_HEAP: Final = 64


def reraise(error: Exception) -> None:
    raise error


def stand_still() -> int:
    return 0


class Task:
    """Something that does a bounded amount of work each time it runs."""

    def __init__(self) -> None:
        self.runs_soon = False
        self.runs_later = False

    def run(self) -> None:
        raise NotImplementedError


class Alarm:
    """A place in the scheduler's heap. It may ring early, or for nobody."""

    def __init__(self, time: int, timer: Timer) -> None:
        self.time = time
        self.timer: Timer | None = timer


@final
class Lane:
    """The tasks that wait because of one program."""

    def __init__(self) -> None:
        self.tasks: Fifo[Task] = Fifo()
        self.owed = 0  # how many of them have waited since the round began
        self.is_listed = False
        self.is_heavy = False  # its last turn was long


@final
class Balance:
    """Shares time, not turns, between heavy lanes and the others.

    Strict turns would put a long one between each message and its answer. So after a short turn the heavy
    lanes wait for its answer, until they have waited for as long as their own last turn took.
    """

    def __init__(self, clock: Callable[[], int], long_turn: int, answer_time: int) -> None:
        self.clock = clock
        self.long_turn = long_turn
        self.answer_time = answer_time
        self.even_at = 0
        self.held_until = 0

    def charge(self, lane: Lane, began: int) -> None:
        now: int = self.clock()
        lane.is_heavy = now - began > self.long_turn
        if lane.is_heavy:
            self.even_at = now + (now - began)
        else:
            self.held_until = min(now + self.answer_time, self.even_at)


@final
class Scheduler:
    """Runs tasks in turns. A turn is one task and all that follows from it, such as a request and its ACK.

    Lanes take turns, so a program with a thousand busy QPs gets no more of them than one with a single QP.
    A round ends when all tasks that waited at its beginning have had a turn. Only then do the timers fire
    that were due at that beginning, so a slow or suspended host never looks like packet loss.
    """

    def __init__(self) -> None:
        self.now = 0
        self.this_turn: Fifo[Task] = Fifo()
        self.common_lane = Lane()
        self.lane: Lane = self.common_lane  # where new tasks go: the lane of whatever causes them
        self.busy_lanes: Fifo[Lane] = Fifo()
        self.fresh_lanes: Fifo[Lane] = Fifo()  # idle until now, and not heavy: they go first
        self.balance: Balance = Balance(stand_still, 0, 0)  # on a virtual clock, turns take no time
        self.round_began = 0
        self.owed = 0
        self.alarms: list[tuple[int, int, Alarm]] = []
        self.alarms_set = 0
        self.alarms_abandoned = 0
        self.on_bug: Callable[[Exception], None] = reraise  # a daemon reports it, and serves the others on

    def soon(self, task: Task) -> None:
        """Runs a task before the current turn ends."""
        if not task.runs_soon:
            task.runs_soon = True
            self.this_turn.push(task)

    def later(self, task: Task) -> None:
        """Gives a task a turn of its own, after those that already wait in the lane."""
        self.queue(task, self.lane)

    def queue(self, task: Task, lane: Lane) -> None:
        if not task.runs_later:
            task.runs_later = True
            lane.tasks.push(task)
            if not lane.is_listed:
                lane.is_listed = True
                (self.busy_lanes if lane.is_heavy else self.fresh_lanes).push(lane)

    def forget(self, tasks: tuple[Task, ...]) -> None:
        """Takes back the turns that these tasks wait for."""
        task: Task
        for task in tasks:
            task.runs_soon = task.runs_later = False

    def is_busy(self) -> bool:
        return self.fresh_lanes.count > 0 or self.busy_lanes.count > 0 or self.this_turn.count > 0

    def is_ready(self, now: int) -> bool:
        """Whether it is busy with more than lanes that may be held back."""
        if self.fresh_lanes.count > 0 or self.this_turn.count > 0:
            return True
        return self.busy_lanes.count > 0 and now >= self.balance.held_until

    def next_alarm(self) -> int:
        if not self.alarms:
            return NEVER
        first: Alarm = self.alarms[0][2]
        return first.time

    def step(self, now: int) -> None:
        """Gives each lane that has tasks one turn."""
        self.now = now
        self.finish_turn()
        if not self.owed:
            self.round_began = now
            self.count_debts(self.fresh_lanes)
            self.count_debts(self.busy_lanes)
        busy = self.busy_lanes.count
        for _ in range(self.fresh_lanes.count):
            self.take_turn(self.fresh_lanes.take())
        for _ in range(busy):
            self.take_turn(self.busy_lanes.take())
        self.lane = self.common_lane
        while not self.owed and self.next_alarm() <= self.round_began:
            self.ring(heappop(self.alarms)[2])
            self.finish_turn()

    def count_debts(self, lanes: Fifo[Lane]) -> None:
        for index in range(lanes.count):
            lane: Lane = lanes.peek(index)
            lane.owed = lane.tasks.count
            self.owed += lane.owed

    def take_turn(self, lane: Lane) -> None:
        if lane.is_heavy and self.now < self.balance.held_until:
            self.busy_lanes.push(lane)
            return
        task: Task = lane.tasks.take()
        if lane.owed:
            lane.owed -= 1
            self.owed -= 1
        if task.runs_later:
            task.runs_later = False
            self.lane = lane
            began: int = self.balance.clock()
            self.perform(task)
            self.finish_turn()
            self.balance.charge(lane, began)
        if lane.tasks.count:
            self.busy_lanes.push(lane)
        else:
            lane.is_listed = False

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
            self.on_bug(error)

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

    def ring(self, alarm: Alarm) -> None:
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
                self.on_bug(error)
        elif timer.deadline != NEVER:
            self.set_alarm(timer)


@final
class Timer:
    """Restarting and stopping only move the deadline: an ACK timer does both for every message."""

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
        """Stops the timer, and makes the scheduler let go of it."""
        self.stop()
        self.scheduler.abandon_alarm(self)
