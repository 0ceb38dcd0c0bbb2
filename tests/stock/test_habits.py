"""Programs that fork, move descriptors, use many threads, load the library late or outlive the daemon."""

import os
import signal
import sys

import pytest
from harness import PROGRAMS, run, wait_for

from softhca import Fabric, InternalError
from softhca.host.rdma_cm.abi import UcmOpcode


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    for name in ("habits", "threads", "closing"):
        run("gcc", "-O1", PROGRAMS / f"{name}.c", "-libverbs", "-lrdmacm", "-pthread", "-o", folder / name)
    run("gcc", "-shared", "-fPIC", PROGRAMS / "loopback.c", "-libverbs", "-o", folder / "loopback.so")
    return folder


@pytest.mark.parametrize(
    "habit",
    [
        "duplicate_the_device",
        "duplicate_an_event_channel",
        "take_every_number",
        "close_what_is_unknown",
        "close_everything",
        "fork_and_exec",
    ],
)
def test_its_data_still_arrives_and_it_leaves_nothing(shared_fabric, built, habit):
    run(built / "habits", habit, shared_fabric.pid, env=shared_fabric.node("node1").environment())
    wait_for(lambda: not shared_fabric.status()["nodes"][0]["devices"][0]["objects"])


def test_many_threads_open_post_and_close_at_once(shared_fabric, built):
    printed = run(built / "threads", env=shared_fabric.node("node1").environment()).stdout
    assert printed == "10000 writes arrived\n"


@pytest.mark.parametrize(
    ("name", "command", "first", "outcome"),
    [
        ("rdma_cm", UcmOpcode.GET_EVENT, "write", "waits"),
        ("rdma_cm", UcmOpcode.GET_EVENT, "close", "waits"),
        ("rdma_cm", UcmOpcode.DESTROY_ID, "write", "ENOENT"),
        ("rdma_cm", UcmOpcode.DESTROY_ID, "close", "EBADF"),
        ("uverbs0", 0, "close", "EBADF"),
        ("umad0", 0, "close", "EBADF"),
    ],
)
def test_a_write_that_overlaps_a_close_comes_before_it_or_after_it(
    shared_fabric, built, name, command, first, outcome
):
    """rping closes its event channel while its other thread asks for the next event."""
    arguments = f"/dev/infiniband/{name}", int(command), first, shared_fabric.pid
    try:
        result = run(built / "closing", *arguments, env=shared_fabric.node("node1").environment())
    finally:
        os.kill(shared_fabric.pid, signal.SIGCONT)
    assert result.stdout == f"{outcome}\n"


def test_libibverbs_may_come_through_dlopen(shared_fabric, built):
    load = "import ctypes, sys; assert 'libibverbs' not in open('/proc/self/maps').read(); "
    load += "ctypes.CDLL(sys.argv[1]).main()"
    result = run(
        sys.executable, "-c", load, built / "loopback.so", env=shared_fabric.node("node1").environment()
    )
    assert result.stdout == "arrived\n"


def test_when_the_daemon_dies_every_wait_ends_with_an_error(adapter, built):
    with pytest.raises(InternalError, match="died"), Fabric(adapter=adapter) as fabric:  # noqa: PT012
        result = run(built / "habits", "kill_the_daemon", fabric.pid, env=fabric.node("node1").environment())
        folder = fabric.folder
    assert "has lost its device: the fabric has ended" in result.stderr
    assert not folder.exists()
