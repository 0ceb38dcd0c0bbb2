from collections import deque
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from softhca.native import Fifo
from softhca.scheduler import Scheduler, Task, TaskQueue, Timer, TimeShare


class Busy(Task):
    """Always has more to do."""

    def __init__(self, scheduler, task_queue, log):
        super().__init__()
        self.scheduler, self.log = scheduler, log
        scheduler.enqueue(self, task_queue)

    def run(self):
        self.log.append(self)
        self.scheduler.later(self)


def test_a_program_with_one_busy_qp_gets_as_many_turns_as_one_with_a_thousand():
    scheduler, crowded, log = Scheduler(), TaskQueue(), []
    for _ in range(1000):
        Busy(scheduler, crowded, log)
    single = Busy(scheduler, TaskQueue(), log)
    for now in range(50):
        scheduler.step(now)
    assert (log.count(single), len(set(log))) == (50, 51)


def test_a_timer_fires_only_after_all_that_waited_have_had_a_turn():
    scheduler, task_queue, log = Scheduler(), TaskQueue(), []
    tasks = {Busy(scheduler, task_queue, log) for _ in range(10)}
    scheduler.step(0)
    Timer(scheduler, lambda: log.append("timer")).start(1)
    log.clear()
    for now in range(1000, 1030):
        scheduler.step(now)
    assert set(log[: log.index("timer")]) == tasks


class Costly(Task):
    """Each turn moves the clock on, and the task comes again after a pause."""

    def __init__(self, world, cost, pause):
        super().__init__()
        self.world, self.cost, self.pause = world, cost, pause
        self.task_queue, self.due, self.turns = TaskQueue(), 0, 0

    def run(self):
        self.world.now += self.cost
        self.due = self.world.now + self.pause
        self.turns += 1


def count_turns(*costs_and_pauses):
    world, scheduler = SimpleNamespace(now=0), Scheduler()
    scheduler.time_share = TimeShare(lambda: world.now, long_turn=20, answer_time=40)
    tasks = [Costly(world, *one) for one in costs_and_pauses]
    while world.now < 100_000:
        for task in tasks:
            if task.due <= world.now:
                scheduler.enqueue(task, task.task_queue)
        scheduler.step(world.now)
        world.now += 1
    return [task.turns for task in tasks]


FLOOD, PING_PONG, TRICKLE = (200, 0), (5, 10), (5, 5000)


def test_a_flood_and_a_ping_pong_each_get_about_half_of_the_time():
    shared = count_turns(FLOOD, PING_PONG)
    alone = count_turns(FLOOD) + count_turns(PING_PONG)
    assert shared == pytest.approx([turns / 2 for turns in alone], rel=0.1)


def test_rare_messages_cost_a_flood_little():
    assert count_turns(FLOOD, TRICKLE)[0] > 0.98 * count_turns(FLOOD)[0]


@given(st.lists(st.sampled_from(["push", "push", "take", 0, 3])))
def test_a_fifo_behaves_as_a_deque(steps):
    fifo, model = Fifo(), deque()
    for item, step in enumerate(steps):
        if step == "push":
            fifo.push([item])
            model.append([item])
        elif step != "take":
            fifo.keep(step)
            model = deque(list(model)[:step])
        elif model:
            assert fifo.take() == model.popleft()
        else:
            with pytest.raises(IndexError):
                fifo.take()
        assert (list(fifo), fifo.count) == (list(model), len(model))
