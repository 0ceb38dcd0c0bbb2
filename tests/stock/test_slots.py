"""A program's queues behave as on Mellanox's adapters. The InfiniHost's stock provider is the reference."""

import re

import pytest
from harness import PROGRAMS, run, softhca, watched_fabric

CASES = [
    "unsignalled",
    "shared_cq",
    "resized_cq",
    "flushed",
    "reset",
    "destroyed",
    "receives",
    "shared_receives",
    "threads",
    "far_queue",
    "armed_late",
    "undefined_fields",
    "completed_during_a_yield",
    "polled_right_after_the_arming",
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("programs") / "slots"
    run("gcc", "-O1", PROGRAMS / "slots.c", "-libverbs", "-pthread", "-rdynamic", "-o", path)
    return path


@pytest.fixture(scope="module")
def soft():
    with watched_fabric() as fabric:
        yield fabric.node("node1").environment()


@pytest.mark.parametrize("case", [*CASES, "room_after_a_reset"])
def test_with_the_classic_calls(shared_fabric, program, case):
    assert run(program, case, "classic", env=shared_fabric.node("node1").environment()).stdout == "passed\n"


@pytest.mark.parametrize("case", [*CASES, "inside_a_batch"])
def test_with_the_extended_calls(soft, program, case):
    assert run(program, case, "extended", env=soft).stdout == "passed\n"


def test_a_forked_child_shares_the_count(soft, program):
    assert run(program, "forked", "classic", env=soft).stdout == "passed\n"


@pytest.mark.parametrize(("calls", "more"), [("classic", []), ("extended", ["inside_a_batch"])])
@pytest.mark.slow
def test_with_the_newest_rdma_core(soft, program, newest, calls, more):
    environment = soft | {"LD_LIBRARY_PATH": str(newest / "lib"), "LD_DEBUG": "files"}
    for case in CASES + more:
        result = run(program, case, calls, env=environment)
        assert result.stdout == "passed\n"
        assert re.search(rf"calling init: {newest}.*librxe", result.stderr)


def test_ucx_may_sleep_until_its_next_event(adapter):
    command = ["ucx_perftest", "-t", "tag_lat", "-n", 200, "-w", 5, "-E", "sleep"]
    assert "Final:" in softhca("pair", "--adapter", adapter, "--", *command).stdout
