"""When the daemon collects its whole heap."""

import gc
import weakref

import pytest

from softhca.daemon.garbage import (
    BLOCKS_FOR_AN_OBJECT,
    BLOCKS_FOR_REUSE,
    COLLECTION_DELAY,
    FEW_OBJECTS,
    SPARE_BLOCKS,
    GarbageCollector,
)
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
    state.update(objects=size // BLOCKS_FOR_AN_OBJECT, is_busy=True)
    collector.on_work()
    assert garbage() is not None
    state.update(objects=0)
    collector.on_work()
    assert garbage() is None


def test_what_is_kept_of_destroyed_objects_causes_no_collection(state, collector):
    size = collector.other_blocks // 2 + 2 * SPARE_BLOCKS
    kept = old_garbage(size)
    for objects in (size // BLOCKS_FOR_REUSE, 0):
        state.update(objects=objects)
        collector.on_work()
    assert kept() is not None


def test_young_objects_do_not_pile_up_while_as_many_are_freed(collector):
    objects = [[] for _ in range(SPARE_BLOCKS)]
    gc.collect()
    for index in range(len(objects)):
        objects[index] = []
    assert len(gc.get_objects(0)) >= len(objects)
    collector.on_work()
    assert len(gc.get_objects(0) + gc.get_objects(1)) < len(objects) // 10
