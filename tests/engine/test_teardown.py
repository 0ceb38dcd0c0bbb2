"""What programs and devices leave behind is freed, a program's objects in turns."""

import gc
import weakref
from dataclasses import replace

import pytest
from fuzz.draw import Draw
from fuzz.lab import Lab
from fuzz.verbs import User
from rig import count_objects

from softhca.scheduler import MILLISECOND
from softhca.verbs.commands import UverbsOpcode

MANY = 500


@pytest.fixture
def lab(adapter):
    with Lab(adapter=adapter) as lab:
        yield lab
        lab.scheduler.run_for(MILLISECOND)


def leave(lab, pds):
    """Returns the device, on which a program has just left that many more PDs."""
    user = User(lab, Draw(b""))
    for _ in range(pds):
        user.must(UverbsOpcode.ALLOC_PD)
    lab.programs.pop().close()
    return user.file.device


def left_over(lab, device):
    return lab.host("node1").objects_of_programs(device)


def test_a_small_program_is_served_and_freed_while_a_large_one_is_taken_apart(lab):
    device = leave(lab, MANY)
    before = left_over(lab, device)
    leave(lab, 0)
    assert MANY / 2 < left_over(lab, device)["PD"] <= before["PD"]
    assert not left_over(lab, device)["QP"]
    lab.scheduler.run_for(MILLISECOND)
    assert not left_over(lab, device)


def test_what_is_left_behind_does_not_count_against_the_limit(lab):
    device = leave(lab, MANY)
    limit = left_over(lab, device)["PD"]
    device.attributes = replace(device.attributes, max_pd=limit)
    User(lab, Draw(b""))
    assert 1 < left_over(lab, device)["PD"] <= limit


def test_a_device_can_be_reset_meanwhile(lab):
    device = leave(lab, MANY)
    lab.cluster.unload_drivers(lab.cluster.find("node1"))
    assert not device.objects.counts["PD"]


def test_a_device_that_was_reset_is_freed(adapter, lab):
    machine, host = lab.cluster.find("node1"), lab.host("node1")
    host.start_cm()
    lab.scheduler.run_for(MILLISECOND)
    device = host.devices["uverbs0"]
    old = weakref.ref(device.hardware.pci if adapter.startswith("infinihost") else device)
    del device
    lab.cluster.unload_drivers(machine)
    lab.cluster.load_drivers(machine, host)
    lab.scheduler.run_for(MILLISECOND)
    gc.collect()
    assert old() is None


@pytest.mark.usefixtures("no_garbage_collector")
def test_the_objects_of_a_program_are_freed_without_the_garbage_collector(lab):
    names = ("QueuePair", "Requester", "Responder", "Retries", "Pin", "UserObject", "CompletionRing")
    leave(lab, 0)
    lab.scheduler.run_for(MILLISECOND)
    gc.collect()
    before = count_objects(*names)
    device = leave(lab, 0)
    lab.scheduler.run_for(MILLISECOND)
    assert not left_over(lab, device)
    assert count_objects(*names) == before
