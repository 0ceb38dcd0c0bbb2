import re
import socket
import subprocess
import sys
from contextlib import suppress
from http.client import HTTPConnection
from itertools import product

import pytest
from fabrics import TWIN, field, lid_of, port_of, tool, wait_until_active
from harness import ADAPTERS, ROOT, run, verified_bytes, verifier, verify, wait_for, watched_fabric

from softhca import Fabric


@pytest.fixture(params=list(product(ADAPTERS[:2], ("builtin", "opensm"))), ids="-".join)
def twin(request):
    with watched_fabric(topology=TWIN, adapter=request.param[0], sm=request.param[1]) as fabric:
        yield fabric


def test_the_tools_tell_the_truth(twin):
    ann, bob = twin.node("ann"), twin.node("bob")
    lids = {name: lid_of(twin, name) for name in ("ann", "bob", "cat", "left", "right")}
    assert re.search(rf"State: Active.*Base lid: {lids['bob']}\n", tool(bob, "ibstat"), re.S)
    assert sorted(re.findall(r'"(.*)"', tool(bob, "ibhosts"))) == ["ann", "bob", "cat"]
    assert sorted(re.findall(r'"(.*)"', tool(bob, "ibswitches"))) == ["left", "right"]
    assert len(re.findall(r"1X +5.0 Gbps Active", tool(bob, "iblinkinfo"))) == 2
    assert re.search(rf"{lids['cat']:#06x} 002 .*'cat'", tool(bob, "ibroute", lids["left"]))
    for name, lid in lids.items():  # cat has not booted
        assert field(tool(bob, "smpquery", "nodedesc", lid), "Node Description") == name
        assert field(tool(ann, "smpquery", "portinfo", lid), "Lid") == str(lid)
        assert int(field(tool(ann, "perfquery", lid, 1), "PortRcvPkts")) > 0
    assert "cat" in tool(bob, "smpquery", "-D", "nodedesc", "0,1,6,2")
    assert "cat" in tool(bob, "smpquery", "-c", "nodedesc", lids["right"], "0,6,2")
    assert set(re.findall(r"NodeDescription\.+(\w+)", tool(bob, "saquery"))) == set(lids)
    path = tool(bob, "saquery", "--src-to-dst", f"{lids['bob']}:{lids['cat']}")
    assert (field(path, "slid"), field(path, "dlid")) == (str(lids["bob"]), str(lids["cat"]))
    assert tool(bob, "saquery", "-p").count("PathRecord dump") == len(lids) ** 2
    assert field(tool(bob, "saquery", "-g"), "MGID") == "ff12:401b:ffff::ffff:ffff"
    assert "SMINFO_MASTER" in tool(bob, "sminfo")
    assert "5 nodes checked" in tool(bob, "ibqueryerrors", status=None)
    with bob.popen(["ibping", "-S"]) as server:
        try:
            wait_for(
                lambda: "1 received" in tool(ann, "ibping", "-c1", "-f", "-t200", lids["bob"], status=None)
            )
            assert "20 received" in tool(ann, "ibping", "-c20", "-f", lids["bob"])
        finally:
            server.kill()


def test_a_transfer_survives_a_disabled_port(twin, tmp_path):
    ann, bob = twin.node("ann"), twin.node("bob")
    left, target = lid_of(twin, "left"), lid_of(twin, "bob")

    def exit_port():
        return int(re.search(rf"^{target:#06x} (\d+)", tool(ann, "ibroute", left), re.M)[1])

    def sent(port):
        return int(field(tool(ann, "perfquery", "-x", left, port), "PortXmitData")) * 4

    used = exit_port()
    other = {5: 6, 6: 5}[used]
    sides = [
        node.popen(verifier(side, tmp_path, "--rounds", 12, "--timeout", 16), stdout=-1, stderr=-1, text=True)
        for node, side in ((ann, "a"), (bob, "b"))
    ]
    try:
        wait_for(lambda: sent(used) > 1 << 20)
        before = sent(other)
        tool(ann, "ibportstate", left, used, "disable")
        results = [subprocess.CompletedProcess([], side.wait(60), *side.communicate()) for side in sides]
    finally:
        for side in sides:
            side.kill()
    assert min(map(verified_bytes, results)) > 36 << 20
    assert exit_port() == other
    assert sent(other) - before > 10 << 20
    assert re.search(rf"{used}\[  \] ==\( +Down/Disabled", tool(ann, "iblinkinfo"))
    assert re.search(rf"port {used}: \[LinkDownedCounter == 1\]", tool(ann, "ibqueryerrors", status=1))
    tool(ann, "ibportstate", left, used, "enable")
    wait_until_active(twin)


def test_a_nodes_port_goes_down_and_comes_back_narrower(twin, tmp_path):
    ann, bob = twin.node("ann"), twin.node("bob")
    right, lid = lid_of(twin, "right"), lid_of(twin, "bob")
    (port,) = bob.sysfs.glob("class/infiniband/*/ports/1")
    tool(ann, "ibportstate", right, 1, "disable")
    wait_for(lambda: (port / "state").read_text() == "1: DOWN\n")
    tool(ann, "ibportstate", right, 1, "width", 1, "enable")
    wait_for(lambda: (port / "state").read_text() == "4: ACTIVE\n")
    wait_until_active(twin)
    assert "1X" in (port / "rate").read_text()
    assert port_of(twin, "bob")["lid"] == lid
    verify(ann, bob, tmp_path)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_counters_reach_perfquery_and_node_exporter_and_can_be_cleared(adapter, tmp_path):
    with Fabric(adapter=adapter) as fabric, socket.create_server(("127.0.0.1", 0)) as probe:
        first, second = fabric.nodes
        port = probe.getsockname()[1]
        probe.close()

        def scrape():
            with suppress(ConnectionError):
                connection = HTTPConnection("127.0.0.1", port, timeout=10)
                connection.request("GET", "/metrics")
                page = connection.getresponse().read().decode()
                connection.close()
                assert 'node_scrape_collector_success{collector="infiniband"} 1' in page
                return [float(re.search(r'port_data_transmitted_bytes_total{.*port="1"} (\S+)', page)[1])]

        options = ["--collector.disable-defaults", "--collector.infiniband", f"--path.sysfs={first.sysfs}"]
        command = ["prometheus-node-exporter", f"--web.listen-address=127.0.0.1:{port}", *options]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as exporter:
            try:
                (before,) = wait_for(scrape)
                moved = verify(first, second, tmp_path)
                sent = port_of(fabric, "node1")["counters"]["xmit_data"] * 4
                assert sent - before > moved
                assert scrape() == [sent]
                for flags in ((), ("-x",)):
                    assert int(field(tool(first, "perfquery", *flags), "PortXmitData")) * 4 == sent
                tool(first, "perfquery", "-R")
                wait_for(lambda: scrape()[0] < 4096)
            finally:
                exporter.kill()


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_libibumad_gets_what_linux_gives(adapter):
    with Fabric(adapter=adapter) as fabric:
        result = run(sys.executable, ROOT / "tests/umad_program.py", env=fabric.node("node1").environment())
    assert result.stdout == "done\n"
