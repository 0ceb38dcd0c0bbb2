"""`softhca status` and `softhca logs`, and the faults that come later, through the real commands."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from fabrics import LAB, lid_of, tool, wait_until_active
from harness import PATIENCE, SOFTHCA, read_until, scenario, serve_and_call, softhca, wait_for

from softhca import Fabric
from softhca.cli.status import MAX_AWAITED_PORTS
from softhca.daemon.explainer import KEPT_LINES


def command(fabric, *arguments, **options):
    return softhca(*arguments, env=os.environ | {"SOFTHCA_FABRIC": str(fabric.folder)}, **options)


def status(fabric, *arguments):
    """The lines of the status, with a bar between the cells of a table."""
    return re.sub("  +", "|", command(fabric, "status", *arguments).stdout).splitlines()


@pytest.mark.parametrize("sm", ["builtin", "opensm"])
def test_a_fabric_that_has_carried_traffic_is_healthy_and_lists_only_cabled_ports(sm):
    with Fabric(nodes=4, adapter="soft,connectx,infinihost,infinihost-tavor", sm=sm) as fabric:
        assert len(fabric.nodes) == 4
        wait_until_active(fabric)
        command(fabric, "pair", "--", "ibv_rc_pingpong", "-n", 10)
        assert status(fabric)[:3] == [
            "Healthy: 6 links active at full rate, no errors, no faults",
            "",
            "4 nodes, 1 switch, 4 adapters, 6 links",
        ]


def test_status_begins_with_each_kind_of_trouble():
    with Fabric(topology="fat-tree:4", fault="down@pod2-leaf1", seed=1) as fabric:
        command(fabric, "fault", "width=1X", "--at", "core1:1")
        command(fabric, "fault", "down", "--at", "node16")
        command(fabric, "fault", "symbol_errors=7", "drop=1%", "--at", lid_of(fabric, "node3"))
        command(fabric, "fault", "delay=1ms", "time=1h")
        lines = status(fabric)
        assert lines[0] == (
            "Not healthy: 4 faults in force, 1 dead switch, 1 link down, 1 slow link, 3 ports with errors; "
            "1 fault to come"
        )
        assert set(lines) >= {
            "down|pod2-leaf1|4|in force",
            "pod2-leaf1|4|node5, node6",
            "node16:softhca0:1|pod4-leaf2:2|down",
            "pod1-spine1:3|core1:1|1X EDR, could be 4X EDR",
            "node3:softhca0:1|symbol_errors 7",
            "core1:1|link_downed 1",
        }
        assert any(re.fullmatch(r"delay=1ms\|everywhere\|48\|in 3\d{3}\.\d s", line) for line in lines)
        assert status(fabric, "node1")[0] == "Healthy: 1 link active at full rate, no errors; 1 fault to come"
        command(fabric, "fault", "clear")
        wait_until_active(fabric)
        tool(fabric.node(), "ibqueryerrors", "--clear-errors", status=None)
        assert status(fabric)[0] == "Healthy: 48 links active at full rate, no errors, no faults"


def test_a_saved_topology_shows_its_slow_links_and_none_of_its_uncabled_ports():
    with Fabric(topology=LAB) as fabric:
        lines = status(fabric)
        assert lines[0] == "Not healthy: 2 slow links"
        assert 'core:2|edge "b":8|1X DDR, could be 4X HDR' in lines
        assert [line.split("|")[3] for line in lines if line.startswith("node2|")] == ["2"]
        assert 'core:1|edge "b":7|ACTIVE|4X FDR10' in status(fabric, "core")
        tool(fabric.node("alpha"), "ibportstate", 41, 2, "disable")
        assert 'edge "b":2|beta:HCA-1:1|down: a port is disabled' in status(fabric, "beta")


def test_links_without_a_subnet_manager_are_not_healthy():
    with Fabric(sm="none") as fabric:
        lines = status(fabric)
    assert lines[0] == "Not healthy: 2 links not yet active"
    assert "node1:softhca0:1|switch1:1|INIT: waits for a subnet manager" in lines


def test_a_large_fabric_is_summed_up_unless_asked(tmp_path):
    with (
        Fabric(nodes=40, fault="symbol_errors=1") as fabric,
        fabric.node("node7").popen(scenario("idle", tmp_path)) as program,
    ):
        try:
            wait_for((tmp_path / "idle").exists)
            summary, everything, one = (status(fabric, *more) for more in ([], ["--all"], ["node7"]))
        finally:
            program.kill()
    assert len(summary) < 30
    assert {"and 70 more", "40|ACTIVE|4X EDR"} <= set(summary)
    assert any(line.startswith(f"node7|{program.pid}|softhca0|") for line in summary)
    assert sum("|ACTIVE|" in line for line in everything) == 40
    assert sum("symbol_errors 1" in line for line in everything) == 80
    assert set(re.findall(r"node\d+", "\n".join(one))) == {"node7"}
    assert any("RC RTS" in line for line in one)


def test_the_json_of_a_large_fabric_leads_to_the_files_of_every_node():
    def lid_files(*arguments):
        nodes = json.loads(command(fabric, "status", "--json", *arguments).stdout)["nodes"]
        assert all(Path(node["sysfs"]).is_dir() for node in nodes)
        return [Path(node["sysfs"], "class/infiniband/softhca0/ports/1/lid") for node in nodes]

    with Fabric(nodes=MAX_AWAITED_PORTS + 1) as fabric:
        (named,) = lid_files("node10")
        assert named.read_text() == "0xa\n"
        files = lid_files()
        wait_for(lambda: all(map(Path.exists, files)))


@pytest.mark.parametrize(
    "options", [{}, {"sm": "opensm"}, {"link": "roce"}], ids=["builtin", "opensm", "roce"]
)
def test_a_node_that_boots_on_a_flapping_link_connects_once_that_has_ended(options):
    with Fabric(fault=["flap=1h@node2", "symbol_errors=3,after=50ms@node1"], **options) as fabric:
        one, other = fabric.nodes
        assert "PORT_DOWN" in tool(other, "ibv_devinfo")
        wait_for(lambda: fabric.counters("node1")["symbol_errors"] == 3)
        fabric.fault("flap=10ms:30ms", at="node2")
        wait_for(lambda: fabric.counters("node2")["link_downed"] > 2)
        fabric.fault("clear,after=10ms")
        wait_for(lambda: not fabric.status()["faults"])
        wait_until_active(fabric)
        serve_and_call((one, ["rping", "-s", "-C1"]), (other, ["rping", "-c", "-C1", "-a", one.address]))


def test_a_device_fails_at_its_time(adapter):
    with (
        Fabric(adapter=adapter) as fabric,
        fabric.node().popen(["ibv_asyncwatch"], stdout=subprocess.PIPE) as watcher,
    ):
        try:
            read_until(watcher.stdout.fileno(), b"async event FD")
            fabric.fault("fatal=device,after=10ms", at=lid_of(fabric, "node1"))
            read_until(watcher.stdout.fileno(), b"DEVICE_FATAL")
        finally:
            watcher.kill()


def test_a_fault_for_one_packet_is_in_force_until_it_has_struck():
    with Fabric(fault="drop=RC_SEND_ONLY:1@node2") as fabric:
        assert [fault["fault"] for fault in fabric.status()["faults"]] == ["drop=RC_SEND_ONLY:1"]
        command(fabric, "pair", "--", "ibv_rc_pingpong", "-n", 1, "-s", 64)
        assert fabric.status()["faults"] == []


def test_options_take_the_lids_that_opensm_assigns(tmp_path):
    with Fabric(
        sm="opensm", fault="symbol_errors=3@3", capture=tmp_path / "pcap", capture_at="0x1"
    ) as fabric:
        assert fabric.counters(fabric.status(3)["nodes"][0]["name"])["symbol_errors"] == 3
        with fabric.packets(at=3) as packets:
            tool(fabric.node(), "perfquery", 3)
        assert 3 in {packet.dlid for packet in packets}
    refusal = softhca("run", "--sm", "opensm", "--fault", "down,after=1h@9", "--", "true", status=125)
    assert refusal.stderr == "softhca: there is no place '9': no port has LID 9\n"


EXPLAINED = r"\d\d:\d\d:\d\d node1: .*IBV_QP_ACCESS_FLAGS.*\n"


def test_logs_shows_explanations_inside_a_quiet_run():
    script = '"$0" logs; "$@"; "$0" logs'
    result = softhca("run", "--quiet", "--", "sh", "-c", script, SOFTHCA, *scenario("forget_an_attribute"))
    assert re.fullmatch(EXPLAINED, result.stdout)


def test_logs_follows_a_fabric_in_the_background_until_it_ends(tmp_path):
    options = {"env": os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}}
    softhca("up", **options)
    with subprocess.Popen([SOFTHCA, "logs", "--follow"], stdout=subprocess.PIPE, **options) as follower:
        try:
            for _ in range(2):
                softhca("exec", "node1", "--", *scenario("forget_an_attribute"), status=None, **options)
                assert re.fullmatch(EXPLAINED, read_until(follower.stdout.fileno(), b"\n"))
        finally:
            softhca("down", **options)
        assert (follower.wait(PATIENCE), follower.stdout.read()) == (0, b"")


def test_logs_keeps_only_the_newest_explanations():
    with Fabric(quiet=True) as fabric:
        for number in range(KEPT_LINES + 5):
            fabric.fault(f"fatal=qp:{number},after=0s@node1")
        wait_for(lambda: fabric.explanations_so_far() == KEPT_LINES + 5)
        result = command(fabric, "logs")
        assert len(fabric.explanations()) == 200
    lines = result.stdout.splitlines()
    assert (len(lines), lines[0][-3:]) == (KEPT_LINES, "0x5")
    assert result.stderr == "softhca: 5 earlier explanations had to make room for these\n"
