from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from softhca.native import Fifo
from softhca.scheduler import Lane, Scheduler, Task, Timer


class Busy(Task):
    """Always has more to do."""

    def __init__(self, scheduler, lane, diary):
        super().__init__()
        self.scheduler, self.diary = scheduler, diary
        scheduler.queue(self, lane)

    def run(self):
        self.diary.append(self)
        self.scheduler.later(self)


def test_a_program_with_one_busy_qp_gets_as_many_turns_as_one_with_a_thousand():
    scheduler, greedy, diary = Scheduler(), Lane(), []
    for _ in range(1000):
        Busy(scheduler, greedy, diary)
    modest = Busy(scheduler, Lane(), diary)
    for now in range(50):
        scheduler.step(now)
    assert (diary.count(modest), len(set(diary))) == (50, 51)


def test_a_timer_fires_only_after_all_that_waited_have_had_a_turn():
    scheduler, lane, diary = Scheduler(), Lane(), []
    tasks = {Busy(scheduler, lane, diary) for _ in range(10)}
    scheduler.step(0)
    Timer(scheduler, lambda: diary.append("timer")).start(1)
    diary.clear()
    for now in range(1000, 1030):
        scheduler.step(now)
    assert set(diary[: diary.index("timer")]) == tasks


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
