"""When the daemon collects its whole heap."""

import gc
import weakref

import pytest

from softhca.daemon.garbage import COLLECTION_DELAY, FEW_OBJECTS, SPARE_BLOCKS, GarbageCollector
from softhca.scheduler import Scheduler


class Cycle:
    def __init__(self, size):
        self.blocks = [self, *(object() for _ in range(size))]


def old_garbage(size=0):
    cycle = Cycle(size)
    gc.collect()
    return weakref.ref(cycle)


@pytest.fixture
def state():
    thresholds = gc.get_threshold()
    yield {"objects": 0, "is_busy": False}
    gc.set_threshold(*thresholds)


@pytest.fixture
def collector(state):
    gc.collect()
    return GarbageCollector(Scheduler(), lambda: state["objects"], lambda: state["is_busy"])


@pytest.mark.parametrize("obstacle", [{"is_busy": True}, {"objects": FEW_OBJECTS + 1}])
def test_a_programs_remains_wait_until_a_collection_pauses_nobody(state, collector, obstacle):
    garbage = old_garbage()
    state.update(obstacle)
    collector.on_program_exit()
    collector.timer.scheduler.run_for(3 * COLLECTION_DELAY)
    assert garbage() is not None
    state.update(objects=0, is_busy=False)
    collector.on_program_exit()
    collector.timer.scheduler.run_for(3 * COLLECTION_DELAY)
    assert garbage() is None


def test_a_busy_fabric_collects_once_its_objects_no_longer_explain_its_heap(state, collector):
    size = collector.other_blocks // 2 + 2 * SPARE_BLOCKS
    garbage = old_garbage(size)
    state.update(objects=size, is_busy=True)
    collector.on_work()
    assert garbage() is not None
    state.update(objects=0)
    collector.on_work()
    assert garbage() is None
