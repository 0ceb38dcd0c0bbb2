"""One program's mistakes or heavy use never stop another. scripts/bench/crowds.py measures the cost."""

import json

import pytest
from harness import SOFTHCA, compile_program, nuisance, run, scenario, verify, wait_for
from soak import soak


@pytest.mark.parametrize(
    "name", ["flood_with_work", "flood_with_commands", "stop_reading", "be_suspended", "scribble"]
)
def test_others_go_on_beside_a_nuisance(shared_fabric, tmp_path, name):
    first, second = shared_fabric.nodes
    with nuisance(first, name) as program:
        verify(first, second, tmp_path)
        assert program.poll() is None
    wait_for(lambda: not shared_fabric.status()["nodes"][0]["devices"][0]["objects"])


def test_past_the_stated_limits_a_program_gets_an_error(shared_fabric):
    run(*scenario("exceed_limits"), env=shared_fabric.node("node1").environment())


def test_a_reused_pid_receives_no_dma(adapter, tmp_path):
    """In a pid namespace of its own, a test can choose the next pid."""
    alone = [
        "unshare",
        "--map-current-user",
        "--keep-caps",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]
    command = scenario("reuse_a_pid", tmp_path)
    if adapter == "connectx":  # With userfaultfd, the post would wait for the daemon, which the test stops.
        command = [compile_program("refuse", tmp_path), "userfaultfd", "--", *command]
    run(*alone, SOFTHCA, "run", "--adapter", adapter, "--", *command)
    assert json.loads((tmp_path / "verdict").read_text()) == "untouched"


def test_a_short_soak():
    tally = soak(seconds=12, seed=2, phases=2)
    assert (tally["kills"], tally["impairments"], tally["outages"]) == (10, 10, 2)
    assert tally["pairs finished"] > 0
    assert min(tally["own WQEs executed"], tally["own WQEs failed"]) > 0
    assert tally["DevX commands accepted"] > 0
