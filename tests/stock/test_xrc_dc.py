"""XRC and DC on the ConnectX, under stock programs and programs/xrc_dc.c."""

import json
import re
from collections import Counter
from subprocess import PIPE

import pytest
from fabrics import tool
from harness import (
    compile_program,
    descriptors,
    received_by_rail,
    run,
    serve_and_call,
    softhca,
    wait_for,
    watched_fabric,
)
from pingpongs import is_server_listening

GID_INDEXES = {"ib": 0, "roce": 3}
BAD_CABLES = "drop=1%,corrupt=1%,duplicate=1%,reorder=1%"
MESSAGE = 100_000


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_program("xrc_dc", tmp_path_factory.mktemp("xrc_dc"), "-lmlx5")


@pytest.fixture(scope="module", params=GID_INDEXES)
def fabric(request):
    with watched_fabric(adapter="connectx", link=request.param, devices=2) as fabric:
        fabric.gid_index = GID_INDEXES[request.param]
        yield fabric


def pair(fabric, *command):
    """Returns the output, and how many bytes the server's node has received."""
    server = fabric.node("node1")
    before, log = sum(received_by_rail(server)), fabric.log()
    output = softhca("pair", "--", *command, env=server.environment()).stdout
    assert fabric.log() == log
    return output, sum(received_by_rail(server)) - before


def messages_of(fabric, program, scenario, folder):
    """How many messages the scenario has verified. They must have crossed the fabric."""
    node = fabric.node("node1")
    before = received_by_rail(node)[-1]
    output = run(program, scenario, fabric.gid_index, folder / "domain", env=node.environment()).stdout
    count = output.count(f"verified {MESSAGE} bytes")
    assert received_by_rail(node)[-1] - before > count * MESSAGE
    return count


def test_a_domain_and_its_target_outlive_the_process_that_created_them(fabric, program, tmp_path):
    run("ibv_devinfo", env=fabric.node("node1").environment())
    wait_for(lambda: not fabric.status()["nodes"][0]["processes"])
    before = descriptors(fabric)
    assert messages_of(fabric, program, "shared_domain", tmp_path) == 3
    assert re.search("REM_INV_REQ_ERR.* XRC SRQ 0x", fabric.log())
    wait_for(lambda: not any(device["objects"] for device in fabric.status()["nodes"][0]["devices"]))
    wait_for(lambda: descriptors(fabric) <= before)


def test_a_dci_turns_between_two_targets_and_recovers_from_a_wrong_key(fabric, program, tmp_path):
    assert messages_of(fabric, program, "two_targets", tmp_path) == 9
    assert "has the access key 0xfedcba9876543210, not 0xfedcba9876543211" in fabric.log()


@pytest.mark.parametrize(("scenario", "count"), [("shared_domain", 3), ("two_targets", 9)])
def test_the_data_arrives_over_bad_cables(program, tmp_path, scenario, count):
    with watched_fabric(adapter="connectx", nodes=1, devices=2, fault=BAD_CABLES, seed=1) as fabric:
        fabric.gid_index = 0
        assert messages_of(fabric, program, scenario, tmp_path) == count
        assert fabric.counters("node1")["retries"] > 0


def test_xsrq_pingpong(fabric):
    output, received = pair(fabric, "ibv_xsrq_pingpong", "-n", 50, "-g", fabric.gid_index, "-e")
    assert output.count("success") == 2
    assert received > 50 * 4096


@pytest.mark.slow
def test_the_newest_xsrq_pingpong(fabric, newest):
    output, received = pair(fabric, newest / "bin/ibv_xsrq_pingpong", "-n", 50, "-g", fabric.gid_index)
    assert output.count("success") == 2
    assert received > 50 * 4096


@pytest.mark.parametrize("service", ["XRC", "DC"])
@pytest.mark.parametrize("name", ["send_lat", "write_bw", "read_bw", "atomic_bw"])
def test_perftest(fabric, service, name):
    output, received = pair(fabric, f"ib_{name}", "-c", service, "-n", 50, "-F")
    assert re.search(rf"Connection type : {service}\b", output)
    assert re.search(r"^ \d+ +50 +[\d.]+ ", output, re.MULTILINE)
    assert received > 50 * (65536 if name == "write_bw" else 20)


def test_rdma_cm_connects_xrc(fabric):
    one, other = fabric.nodes
    served, called = serve_and_call(
        (one, ["rdma_xserver", "-c", "x"]), (other, ["rdma_xclient", "-c", "x", "-s", one.address])
    )
    assert "end 0" in served
    assert "end 0" in called


def test_status_and_the_rdma_tool_show_each_type(fabric, program, tmp_path):
    node = fabric.node("node2")
    with node.popen(
        [program, "hold", str(fabric.gid_index), tmp_path / "domain"], stdin=PIPE, stdout=PIPE
    ) as held:
        assert held.stdout.readline() == b"ready\n"
        qps, srqs = (json.loads(tool(node, "rdma", "-j", "resource", "show", kind)) for kind in ("qp", "srq"))
        status = softhca("status", env=node.environment()).stdout
    own = Counter((qp["type"], qp["state"]) for qp in qps if qp.get("pid") == held.pid)
    assert own == {("XRC_INI", "RTS"): 1, ("XRC_TGT", "RTS"): 1, ("DRIVER", "RTS"): 1, ("DRIVER", "RTR"): 1}
    assert Counter(srq["type"] for srq in srqs) == {"XRC": 2, "BASIC": 1}
    shown = Counter(re.findall(r"QP 0x\w+ +([A-Z_]+ RT.)", status))
    assert shown == {"XRC_INI RTS": 1, "XRC_TGT RTS": 2, "DCI RTS": 1, "DCT RTR": 1}


@pytest.mark.parametrize("service", ["XRC", "DC"])
def test_they_work_between_two_fabrics(service):
    first, second = ({"adapter": "connectx", "link": "roce", "listen": f"127.0.61.{n}"} for n in (1, 2))
    with watched_fabric(**first) as near, watched_fabric(**second) as far:
        server, client = near.node("node1"), far.node("node1")
        command = [
            "ib_read_bw",
            "-c",
            service,
            "-x",
            str(GID_INDEXES["roce"]),
            "-n",
            "20",
            "-F",
            "-p",
            "18561",
        ]
        serve_and_call(
            (server, command), (client, [*command, server.address]), lambda: is_server_listening(18561)
        )
        assert sum(received_by_rail(client)) > 20 * 65536
