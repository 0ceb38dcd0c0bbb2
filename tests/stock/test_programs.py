"""What programs do with the verbs, rightly and wrongly."""

import json
import signal
from pathlib import Path

import pytest
from harness import descriptors, is_idle, resident_kilobytes, scenario, softhca, together, verify, wait_for


@pytest.mark.parametrize(
    "name",
    [
        "register_bad_memory",
        "bad_requests",
        "receive_in_the_error_state",
        "destroy_with_unread_events",
        "resize_with_entries",
        "shared_receive_queue",
        "inline_data",
        "long_list",
        "two_threads",
        "fork_and_go_on",
    ],
)
def test_scenario(adapter, name):
    result = softhca("run", "--adapter", adapter, "--", *scenario(name), status=None)
    assert result.returncode == 0, result.stderr


def test_an_srq_keeps_its_receives_when_it_is_resized():
    assert softhca("run", "--", *scenario("shared_receive_queue", "resize")).stderr == ""


def objects(fabric):
    return [device["objects"] for node in fabric.status()["nodes"] for device in node["devices"]]


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("exec", "IBV_WC_RETRY_EXC_ERR"),
        ("hidden exec", "IBV_WC_RETRY_EXC_ERR"),
        ("daemonise", "IBV_WC_SUCCESS"),
    ],
)
def test_no_dma_reaches_what_comes_after_the_program(fabric, tmp_path, ending, status):
    """As on hardware, the QPs of a daemonised program live on, and acknowledge."""
    first, second = fabric.nodes
    results = together(
        (first, scenario("write_late", tmp_path, status)),
        (second, scenario("register_and_end", tmp_path, ending)),
    )
    assert [result.returncode for result in results] == [0, 0], results
    assert json.loads((tmp_path / "verdict").read_text()) == "untouched"
    wait_for(lambda: objects(fabric) == [{}, {}])


@pytest.mark.parametrize("opcode", ["IBV_WR_RDMA_WRITE", "IBV_WR_RDMA_READ"])
def test_a_killed_program_leaves_a_retry_error_a_working_fabric_and_nothing_else(fabric, tmp_path, opcode):
    first, second = fabric.nodes
    before = descriptors(fabric)
    results = together(
        (first, scenario("stream", tmp_path, opcode)), (second, scenario("be_killed", tmp_path))
    )
    assert [result.returncode for result in results] == [0, -signal.SIGKILL], results
    verify(first, second, tmp_path / "after")
    wait_for(lambda: objects(fabric) == [{}, {}] and descriptors(fabric) <= before)
    wait_for(lambda: "softhca-device" not in Path(f"/proc/{fabric.pid}/maps").read_text())


def test_a_program_that_scribbles_on_its_queues_harms_nobody(fabric, tmp_path):
    first, second = fabric.nodes
    for seed in range(3):
        assert first.run(scenario("scribble", seed), check=False, timeout=60).returncode == 0
    verify(first, second, tmp_path)
    wait_for(lambda: objects(fabric) == [{}, {}])


def test_an_idle_fabric_sleeps_and_is_small(fabric, tmp_path):
    with fabric.node("node1").popen(scenario("idle", tmp_path)) as program:
        try:
            wait_for((tmp_path / "idle").exists)
            assert objects(fabric)[0]["QP"] == 2
            wait_for(lambda: is_idle(fabric))
            assert resident_kilobytes(fabric) < 80_000
        finally:
            program.kill()
