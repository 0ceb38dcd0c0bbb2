"""The stock `rdma` and `ip` tools, and libraries that ask through netlink, see a node as `status` does."""

import json
import os
import re
from contextlib import contextmanager
from subprocess import DEVNULL, PIPE

import pytest
from harness import ADAPTERS, PROGRAMS, SYSTEM_PYTHON, compile_program, run, softhca, wait_for, watched_fabric

FABRICS = [*((adapter, "ib") for adapter in ADAPTERS), ("soft", "roce")]


@pytest.fixture(scope="module", params=FABRICS, ids="-".join)
def node(request):
    adapter, link = request.param
    with watched_fabric(adapter=adapter, link=link, devices=2) as fabric:
        yield fabric.node("node2")


@pytest.fixture(scope="module")
def plain_fabric():
    with watched_fabric(devices=2) as fabric:
        yield fabric


def ask(node, tool, words):
    """Old versions of `rdma` print a list for each port, where new ones print one for all."""
    result = run(tool, "-j", "-d", *words.split(), env=node.environment())
    assert result.stderr == ""
    return [row for one in json.loads(result.stdout) for row in (one if isinstance(one, list) else [one])]


def status_of(node):
    return next(one for one in node.fabric.status()["nodes"] if one["name"] == node.name)


def ports_of(node):
    return [(device["name"], port) for device in status_of(node)["devices"] for port in device["ports"]]


@contextmanager
def holding_objects(node):
    command = [SYSTEM_PYTHON, "-B", PROGRAMS / "hold_objects.py"]
    with node.popen(command, stdin=PIPE, stdout=PIPE) as holder:
        yield holder.pid, json.loads(holder.stdout.readline())
    wait_for(lambda: not any(device["objects"] for device in status_of(node)["devices"]))


def test_rdma_shows_the_devices_and_links(node):
    devices = [
        (one["ifname"], int(one["node_guid"].replace(":", ""), 16)) for one in ask(node, "rdma", "dev")
    ]
    assert devices == [(one["name"], int(one["guid"], 16)) for one in status_of(node)["devices"]]
    links = ask(node, "rdma", "link")
    assert [(one["ifname"], one["port"], one["state"], one.get("lid", 0)) for one in links] == [
        (name, port["port"], port["state"], port["lid"]) for name, port in ports_of(node)
    ]
    if ports_of(node)[0][1]["link"] == "roce":
        assert [one["netdev"] for one in links] == ["roce0", "roce1"]


def test_rdma_shows_the_objects_and_counters_of_a_program(node):
    with holding_objects(node) as (pid, known):
        status = status_of(node)
        (process,) = status["processes"]
        shown = {
            kind: ask(node, "rdma", f"resource show {kind}")
            for kind in ("pd", "cq", "qp", "mr", "ctx", "srq")
        }
        own = {kind: [row for row in rows if row.get("pid") == pid] for kind, rows in shown.items()}
        summary = ask(node, "rdma", f"resource show {process['device']}")[0]
        (writer,) = ask(node, "rdma", f"resource show qp link {process['device']}/1 lqpn {known['writer']}")
        (region,) = ask(node, "rdma", f"resource show mr dev {process['device']} mrn {own['mr'][0]['mrn']}")
        ready = ask(node, "rdma", f"resource show qp pid {pid} state RTS")
        counters = ask(node, "rdma", "statistic show")

    assert sorted((qp["lqpn"], qp["type"], qp["state"], qp.get("rqpn", 0)) for qp in own["qp"]) == sorted(
        (qp["number"], qp["service"], qp["state"], (qp["peer"] or {"qp": 0})["qp"]) for qp in process["qps"]
    )
    assert [cq["cqe"] for cq in own["cq"]] == [cq["entries"] for cq in process["cqs"]]
    assert [mr["mrlen"] for mr in own["mr"]] == [mr["length"] for mr in process["mrs"]]
    objects = status["devices"][0]["objects"]
    assert {kind.replace("ctx", "context").lower(): len(rows) for kind, rows in own.items()} == {
        kind.lower(): count
        for kind, count in objects.items()
        if kind != "UAR"  # `rdma` does not know it.
    }
    for kind, rows in shown.items():
        assert summary[kind] == sum(row["ifname"] == process["device"] for row in rows)
    (context,), (srq,) = own["ctx"], own["srq"]
    assert {row["ctxn"] for row in own["pd"] + own["cq"]} == {context["ctxn"]}
    assert srq["pdn"] == writer["pdn"] in [pd["pdn"] for pd in own["pd"]]
    runs = [[int(end) for end in part.split("-")] for part in srq["lqpn"]]
    assert [number for run in runs for number in range(run[0], run[-1] + 1)] == sorted(known["sharing"])
    assert (writer["sq-psn"] - writer["rq-psn"], region["mrlen"]) == (known["writes"], own["mr"][0]["mrlen"])
    assert {qp["lqpn"] for qp in ready} == {writer["lqpn"], writer["rqpn"]}
    for row, (name, port) in zip(counters, ports_of(node), strict=True):
        assert row == {"ifname": name, "port": port["port"], **port["hw_counters"]}
    assert counters[0]["rx_write_requests"] >= known["writes"]


def test_rdma_shows_the_special_qps_as_the_kernels(node):
    shown = ask(node, "rdma", "resource show qp type SMI,GSI")
    expected = [
        (name, port["port"], number, kind, "ib_core")
        for name, port in ports_of(node)
        for number, kind in enumerate(("SMI", "GSI"))
        if number or port["link"] == "ib"
    ]
    assert [(qp["ifname"], qp["port"], qp["lqpn"], qp["type"], qp["comm"]) for qp in shown] == expected


def test_rdma_shows_a_listener_on_every_device_and_a_connection_on_one(node):
    peer = node.fabric.node("node1")
    with node.popen(["rping", "-s", "-p", "7000"], stdout=DEVNULL) as server:
        try:
            wait_for(node.listeners)
            with peer.popen(["rping", "-c", "-a", node.address, "-p", "7000"], stdout=DEVNULL) as client:
                try:
                    (qp,) = wait_for(
                        lambda: ask(node, "rdma", f"resource show qp pid {server.pid} state RTS")
                    )
                    (connection,) = wait_for(
                        lambda: ask(node, "rdma", f"resource show cm_id lqpn {qp['lqpn']} state CONNECT")
                    )
                    listeners = ask(node, "rdma", "resource show cm_id state LISTEN")
                finally:
                    client.kill()
        finally:
            server.kill()
    assert (connection["ps"], connection["pid"], connection["src-addr"][-5:]) == ("TCP", server.pid, ":7000")
    names = [device["name"] for device in status_of(node)["devices"]]
    assert [(one["ifname"], one["pid"]) for one in listeners] == [(name, server.pid) for name in names]
    wait_for(lambda: not status_of(node)["processes"])


def test_a_program_in_a_pid_namespace_sees_its_own_pids_and_no_others(plain_fabric):
    node = plain_fabric.node()
    script = 'coproc "$0" -B "$1"; read -u "${COPROC[0]}"; echo "$COPROC_PID"; rdma -j resource show ctx'
    inside = ["unshare", "--map-current-user", "--pid", "--fork", "--mount-proc", "bash", "-c", script]
    with holding_objects(node):
        printed = run(*inside, SYSTEM_PYTHON, PROGRAMS / "hold_objects.py", env=node.environment()).stdout
    pid, contexts = printed.split("\n", 1)
    assert re.findall(r'"pid":(\d+)', contexts) == [pid]
    assert contexts.count("ctxn") == 2


def test_a_change_is_refused_and_explained_but_a_probe_is_not():
    script = "ip link show ib0 && ! rdma dev set softhca0 name other && ! ip link set ib0 down"
    lines = softhca("run", "--", "sh", "-c", script).stderr.splitlines()
    assert sum(line.endswith("Operation not permitted") for line in lines) == 2
    assert [line.split("EPERM: ")[1] for line in lines if line.startswith("softhca: ")] == [
        "the RDMA command SET needs CAP_NET_ADMIN, which no program has on a node",
        "a node's interfaces, addresses and routes cannot be changed",
    ]


def test_a_program_can_set_up_a_network_namespace_of_its_own(plain_fabric):
    inside = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        "ip link set lo up && ip -brief address show up",
    ]
    (line,) = run(*inside, env=plain_fabric.node().environment()).stdout.splitlines()
    assert line.split()[0] == "lo"


def test_libibverbs_has_an_index_for_each_device_and_needs_no_preparation_for_a_fork(plain_fabric):
    script = """
from pyverbs.device import get_device_list
from pyverbs.fork import is_fork_initialized
from pyverbs.enums import IBV_FORK_UNNEEDED
indexes = [f"{one.name.decode()}={one.index}" for one in get_device_list()]
print(*indexes, is_fork_initialized() == IBV_FORK_UNNEEDED)
"""
    printed = run(SYSTEM_PYTHON, "-c", script, env=plain_fabric.node().environment()).stdout
    assert printed == "softhca0=0 softhca1=1 True\n"


def test_ip_shows_the_interfaces_of_sysfs(node):
    shown = ask(node, "ip", "address")
    folders = node.sysfs / "class/net"
    assert {one["ifname"] for one in shown} == set(os.listdir(folders))
    for one in shown:
        for name in ("ifindex", "mtu", "address", "operstate"):
            assert str(one[name]).lower() == (folders / one["ifname"] / name).read_text().strip()
    stem = ports_of(node)[0][1]["link"]
    addresses = {one["ifname"]: one["addr_info"][0]["local"] for one in shown}
    assert [addresses[name] for name in ("lo", "eth0", f"{stem}0")] == [
        "127.0.0.1",
        node.address,
        "198.18.0.2",
    ]
    assert [one["ifname"] for one in ask(node, "ip", f"address show {stem}1") if one] == [f"{stem}1"]


def test_ip_shows_the_way_to_each_kind_of_destination(plain_fabric):
    node, peer = plain_fabric.nodes
    for destination, way in {
        peer.address: ("eth0", node.address),
        "192.0.2.1": ("eth0", node.address),
        "198.18.0.2": ("ib0", "198.18.0.1"),
        "198.19.0.2": ("ib1", "198.19.0.1"),
        "198.18.0.2 oif ib1": ("ib1", "198.19.0.1"),
        "198.18.0.1": ("lo", "198.18.0.1"),
    }.items():
        (route,) = ask(node, "ip", f"route get {destination}")
        assert (route["dev"], route["prefsrc"]) == way, destination
    routes = [(route["dst"], route["dev"]) for route in ask(node, "ip", "route")]
    assert (routes[0], routes[2:]) == (
        ("default", "eth0"),
        [("198.18.0.0/15", "ib0"), ("198.18.0.0/15", "ib1")],
    )
    assert ask(node, "ip", "neighbour") == []


def test_libnl_fills_its_caches(plain_fabric, tmp_path):
    node = plain_fabric.node()
    program = compile_program("libnl_route", tmp_path, "-I/usr/include/libnl3", "-lnl-3", "-lnl-route-3")
    assert run(program, env=node.environment()).stdout.splitlines() == [
        "lo 127.0.0.1/8 0",
        f"eth0 {node.address}/16 2",
        "ib0 198.18.0.1/15 1",
        "ib1 198.19.0.1/15 1",
    ]


def test_both_tools_see_a_cut_cable():
    with watched_fabric() as fabric:
        node = fabric.node("node1")
        fabric.fault("down", at="node1")
        wait_for(lambda: ask(node, "rdma", "link")[0]["state"] == "DOWN")
        wait_for(lambda: "NO-CARRIER" in ask(node, "ip", "link show ib0")[0]["flags"])
        assert ask(node, "ip", "route show dev ib0")[0]["flags"] == ["linkdown"]
