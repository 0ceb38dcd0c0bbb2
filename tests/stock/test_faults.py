"""Faults on demand, and the views of a running fabric."""

import json
import re
import sys
from contextlib import ExitStack
from subprocess import PIPE

import pytest
from fabrics import port_of
from harness import (
    ADAPTERS,
    PROGRAMS,
    ROOT,
    SOFTHCA,
    mpirun,
    read_until,
    run,
    scenario,
    serve_and_call,
    softhca,
    together,
    verify,
    wait_for,
)

from softhca import Fabric, FabricError

QUICK_RETRIES = {"UCX_RC_TIMEOUT": "5ms", "UCX_RC_RETRY_COUNT": "7"}
EVERYTHING = "drop=1%,corrupt=1%,duplicate=1%,reorder=1%"


def test_right_data_arrives_over_bad_cables(adapter, tmp_path):
    run("mpicc", "-O1", "-o", tmp_path / "allreduce", PROGRAMS / "allreduce.c")
    with Fabric(nodes=4, adapter=adapter, fault=EVERYTHING, seed=1) as fabric:
        one, other, *_ = fabric.nodes
        verify(one, other, tmp_path / "verify", "--mtu", 2048, "--timeout", 10, "--largest", 200_000)
        ping = ["-V", "-C3", "-S3000"]
        serve_and_call((one, ["rping", "-s", *ping]), (other, ["rping", "-c", *ping, "-a", one.address]))
        result = mpirun(one, 4, tmp_path / "allreduce", **QUICK_RETRIES)
        assert result.stdout.count("checked 299593 elements") == 4
        counters = fabric.counters("node4")
        assert min(counters[name] for name in ("xmit_discards", "rcv_errors", "symbol_errors", "retries")) > 0


def shown(fabric, *command):
    return run(*command, env=fabric.node("node1").environment()).stdout


def test_cables_and_counters_change_as_the_tools_see_them(fabric):
    shown(fabric, SOFTHCA, "fault", "width=1x", "speed=SDR,", "symbol_errors=7", "--at", "node1:1")
    wait_for(lambda: re.search(r"State: Active.*Rate: 2.5\n", shown(fabric, "ibstat"), re.DOTALL))
    assert re.search(r"SymbolErrorCounter:\.+7\n", shown(fabric, "perfquery"))
    fabric.fault("down@node1")
    assert "State: Active" not in shown(fabric, "ibstat")
    fabric.fault("clear")
    wait_for(
        lambda: re.search(
            r"State: Active\n.*\n\s+Rate: (20|100)\n", shown(fabric, "ibstat").partition("Port 2")[0]
        )
    )


def test_a_roce_cable_comes_back(tmp_path):
    with Fabric(link="roce") as fabric:
        fabric.fault("down", at="node1")
        assert "PORT_DOWN" in shown(fabric, "ibv_devinfo")
        fabric.fault("up", at="node1")
        assert softhca(
            "pair", "--", "ibv_rc_pingpong", "-g", 1, env=fabric.node("node1").environment()
        ).stdout


def test_a_cut_link_ends_in_a_retry_error_and_no_sooner_than_it_should(fabric, tmp_path):
    first, second = fabric.nodes
    results = together(
        (first, scenario("lose_the_cable", tmp_path, SOFTHCA)), (second, scenario("be_a_target", tmp_path))
    )
    assert [result.returncode for result in results] == [0, 0], results
    counters = fabric.counters("node1")
    assert counters["retries"] == counters["local_ack_timeout_err"] == 7
    (folder,) = first.sysfs.glob("class/infiniband/*/ports/1/hw_counters")
    expected = port_of(fabric, "node1")["hw_counters"] | {"lifespan": 100}
    assert {path.name: int(path.read_text()) for path in folder.iterdir()} == expected
    assert expected["req_transport_retries_exceeded"] == 1


@pytest.mark.parametrize("kind", ["qp", "cq", "device"])
def test_a_fatal_error_reaches_the_program_as_an_event(fabric, tmp_path, kind):
    first, second = fabric.nodes
    assert first.run(scenario("await_a_fatal_event", SOFTHCA, kind), timeout=60).returncode == 0
    wait_for(lambda: "PORT_ACTIVE" in shown(fabric, "ibv_devinfo", "-i", 1))
    verify(first, second, tmp_path, "--largest", 9000)


@pytest.fixture(params=[*((adapter, "ib") for adapter in ADAPTERS), ("soft", "roce")], ids="-".join)
def two_rails(request):
    """A fabric whose nodes have two devices each, and the names of those."""
    with Fabric(adapter=request.param[0], link=request.param[1], devices=2) as fabric:
        yield fabric, *(device["name"] for device in fabric.status()["nodes"][0]["devices"])


def test_a_fault_at_one_adapter_spares_the_other(two_rails):
    fabric, first, second = two_rails
    shown(fabric, SOFTHCA, "fault", "down,symbol_errors=7", "--at", f"node1:{second}:1")
    states = re.findall(r"hca_id:\s+(\w+).*?state:\s+(\w+)", shown(fabric, "ibv_devinfo"), re.DOTALL)
    assert dict(states) == {first: "PORT_ACTIVE", second: "PORT_DOWN"}
    assert [fabric.counters("node1", device=one)["symbol_errors"] for one in (None, first, second)] == [
        0,
        0,
        7,
    ]
    with pytest.raises(FabricError, match=f"node1 has no device 'mlx4_0': it has {first}, {second}"):
        fabric.counters("node1", device="mlx4_0")


def test_a_fatal_error_of_one_adapter_spares_the_other(two_rails):
    fabric, first, second = two_rails
    node = fabric.node("node1")
    address = (node.sysfs / f"class/infiniband/{first}").resolve()
    with ExitStack() as stack:
        watchers = {}
        for name in (first, second):
            watchers[name] = stack.enter_context(node.popen(["ibv_asyncwatch", "-d", name], stdout=PIPE))
            stack.callback(watchers[name].kill)
            read_until(watchers[name].stdout.fileno(), b"async event FD")
        fabric.fault(f"fatal=device@node1:{first}")
        read_until(watchers[first].stdout.fileno(), b"DEVICE_FATAL")
        fabric.fault("down", at=f"node1:{second}")
        assert "FATAL" not in read_until(watchers[second].stdout.fileno(), b"PORT_ERR")
    wait_for(lambda: "PORT_ACTIVE" in shown(fabric, "ibv_devinfo", "-d", first, "-i", 1))
    assert (node.sysfs / f"class/infiniband/{first}").resolve() == address


def test_a_capture_at_one_adapter_has_only_its_packets():
    with Fabric(devices=2, fault="drop=RC_SEND_ONLY:1@node2:softhca1") as fabric:
        with fabric.packets("node2:softhca0") as spared, fabric.packets("node2:softhca1:1") as captured:
            shown(fabric, SOFTHCA, "pair", "--", "ibv_rc_pingpong", "-d", "softhca1", "-n", 1, "-s", 64)
        timeouts = [fabric.counters("node2", device=f"softhca{n}")["local_ack_timeout_err"] for n in (0, 1)]
    assert spared == []
    assert [packet.head.name for packet in captured].count("RC_SEND_ONLY") == 2 + 2  # each is lost once
    assert timeouts == [0, 1]


def test_a_bad_fault_changes_nothing():
    with Fabric() as fabric:
        for spec, at, cause in (
            ("down,dorp=1%", None, "'dorp=1%' is no fault; the forms are drop"),
            ("down,speed=NDR", None, "is 4X EDR"),
            ("down", "switch1:9", "has no cable"),
            ("down", "node9", "there is no place 'node9'"),
            ("down,fatal=qp:5", "node1", "has 0 QPs with the number 0x5"),
            ("fatal=device", None, "needs a node"),
        ):
            with pytest.raises(FabricError, match=cause):
                fabric.fault(spec, at)
        assert {link["state"] for link in fabric.status()["links"]} == {"ACTIVE"}


def test_status_shows_a_programs_objects_and_top_its_traffic(tmp_path):
    with (
        Fabric(opfn=True, opfn_words=[0xAB3]) as fabric,
        fabric.node("node1").popen(scenario("idle", tmp_path)) as program,
    ):
        try:
            wait_for((tmp_path / "idle").exists)
            process, _ = json.loads(shown(fabric, SOFTHCA, "status", "--json"))["nodes"][0]["processes"]
            assert (process["pid"], len(process["cqs"]), [mr["length"] for mr in process["mrs"]]) == (
                program.pid,
                1,
                [4096],
            )
            line = rf"node1 +{program.pid} +softhca0 +QP 0x\w+ +RC RTS, to QP 0x\w+ "
            line += r"at LID 1, 0 sends, 0 receives, OPFN 0x0+ab3"
            wait_for(lambda: re.search(line, shown(fabric, SOFTHCA, "status")))
        finally:
            program.kill()
        fabric.fault("drop=RC_SEND_FIRST:5", at="node2")
        with fabric.node("node1").popen(
            [SOFTHCA, "pair", "--", "ibv_rc_pingpong", "-n", "100000000"]
        ) as traffic:
            try:
                busy = r"node2 softhca0:1 +switch1:2 +ACTIVE +\d+\.\d\d +[1-9]\d* +[1-9]\d* +1 +0"
                wait_for(
                    lambda: re.search(busy, shown(fabric, SOFTHCA, "top", "--count", 1, "--interval", 0.1))
                )
            finally:
                traffic.terminate()


def test_memlock_limits_each_process():
    result = softhca("run", "--memlock", "64K", "--", *scenario("exceed_memlock"))
    assert "4096 bytes on top of 65536 exceed the memlock limit of 65536" in result.stderr
    assert "expected bytes" in softhca("run", "--memlock", "lots", "--", "true", status=125).stderr


PYTEST = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider")


def test_the_example_survives_a_cable_pull():
    assert "1 passed" in run(*PYTEST, ROOT / "examples/test_cable_pull.py").stdout


def test_the_fixture_joins_the_fabric_clears_faults_and_explains_failures(tmp_path):
    (tmp_path / "test_mine.py").write_text(f"""
import os, subprocess, pytest

def test_first(fabric):
    assert str(fabric.folder) == os.environ["SOFTHCA_FABRIC"]
    fabric.fault("down")
    subprocess.run({scenario("forget_an_attribute")})
    assert False

def test_second(fabric):
    assert "DOWN" not in [link["state"] for link in fabric.status()["links"]]

@pytest.mark.fabric(nodes=3, devices=2, fault="down@node3:softhca1")
def test_third(fabric):
    assert [link["state"] for link in fabric.status()["links"]] == ["ACTIVE"] * 5 + ["DOWN"]
""")
    report = softhca("run", "--quiet", "--", *PYTEST, cwd=tmp_path, status=1).stdout
    assert "1 failed, 2 passed" in report
    assert re.search(r"softhca's explanations -+\nnode1: .*IBV_QP_ACCESS_FLAGS", report)
