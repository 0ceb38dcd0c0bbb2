import os
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from harness import (
    PROGRAMS,
    SYSTEM_PYTHON,
    counter,
    run,
    serve_and_call,
    softhca,
    verify,
    wait_for,
    watched_fabric,
)
from pingpongs import assert_verified
from two_machines import ALONE

from softhca import Fabric


@pytest.fixture(scope="module")
def nodes():
    with watched_fabric(link="roce") as fabric:
        yield fabric.nodes


@pytest.fixture(scope="module")
def distant_nodes():
    with ExitStack() as stack:
        fabrics = [stack.enter_context(Fabric(link="roce", listen=f"127.0.47.{n}")) for n in (1, 2)]
        yield [fabric.node("node1") for fabric in fabrics]


def udp_sockets(pid):
    """The rows of /proc/net/udp that are a process's."""
    own = {str(path.readlink()) for path in Path(f"/proc/{pid}/fd").iterdir()}
    rows = map(str.split, Path("/proc/net/udp").read_text().splitlines()[1:])
    return [row for row in rows if f"socket:[{row[9]}]" in own]


def test_the_port_is_ethernet_with_gids_from_its_addresses(nodes):
    text = " ".join(run("ibv_devinfo", "-v", env=nodes[1].environment()).stdout.split())
    for part in ("link_layer: Ethernet", "sm_lid: 0 port_lid: 0", "GID[ 1]: ::ffff:198.18.0.2, RoCE v2"):
        assert part in text
    assert "AUTO_PATH_MIG" not in text
    assert sorted(path.name for path in (nodes[1].sysfs / "class/infiniband_mad").glob("*0")) == ["umad0"]


def test_data_and_atomics_arrive(nodes, tmp_path):
    verify(*nodes, tmp_path, "--atomics")


@pytest.mark.parametrize("service", ["rc", "uc", "ud"])
@pytest.mark.parametrize("gid", [0, 1])
def test_pingpongs_over_either_gid(nodes, pingpong, service, gid):
    result = softhca("pair", "--", *pingpong(service, "-g", gid, "-n", 20), env=nodes[0].environment())
    assert_verified(result.stdout, 20)


@pytest.mark.parametrize(
    ("statement", "error", "explanation"),
    [
        ("AH(pd, attr=AHAttr(dlid=1))", 22, "needs a GRH"),
        ("AH(pd, attr=to('0000:0000:0000:0000:0000:ffff:c612:0009'))", 110, "no neighbour 198.18.0.9"),
        ("end.qp.modify(alternate, e.IBV_QP_STATE | e.IBV_QP_ALT_PATH)", 22, "no alternate path"),
    ],
)
def test_what_roce_forbids_is_refused(statement, error, explanation):
    script = f"""
from endpoint import *
from pyverbs.addr import AH
end, _ = loopback()
pd = end.pd
to = lambda gid: AHAttr(is_global=1, gr=GlobalRoute(GID(gid), sgid_index=1))
alternate = QPAttr(qp_state=e.IBV_QPS_RTS)
alternate.alt_ah_attr, alternate.alt_port_num = to(end.connection_info()["gid"]), 1
{statement}
"""
    result = softhca("run", "--link", "roce", "--", SYSTEM_PYTHON, "-B", "-c", script, cwd=PROGRAMS, status=1)
    assert f"Errno: {error}," in result.stderr
    assert explanation in result.stderr


def test_there_is_no_qp0():
    assert (
        "has no QP0" in softhca("run", "--link", "roce", "--", "smpquery", "-D", "ni", "0", status=255).stderr
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--link roce --adapter soft,infinihost", "InfiniBand only"),
        ("--link roce --sm opensm", "no subnet manager"),
        ("--link iwarp", "expected ib or roce"),
        ("--listen 127.0.47.3", "needs --link roce"),
        ("--link roce --listen localhost", "expected an IPv4 address"),
        ("--link roce --listen 127.77.0.2", "names no one host"),
        ("--link roce --listen 127.0.47.1 --nodes 3", "give them the same options"),
    ],
)
def test_impossible_options_get_one_line(distant_nodes, options, cause):
    (line,) = softhca("run", *options.split(), "--", "true", status=125).stderr.splitlines()
    assert cause in line


def test_nothing_listens_unless_asked(nodes, distant_nodes):
    assert udp_sockets(nodes[0].fabric.pid) == []
    assert [row[1] for row in udp_sockets(distant_nodes[0].fabric.pid)] == ["012F007F:12B7"]


def test_two_fabrics_move_data(distant_nodes, tmp_path):
    before = [counter(node, "port_rcv_data") for node in distant_nodes]
    verified = verify(*distant_nodes, tmp_path, "--atomics", "--largest", 2 << 20, "--timeout", 18)
    for node, earlier in zip(distant_nodes, before, strict=True):
        assert (counter(node, "port_rcv_data") - earlier) * 4 > verified


def test_a_real_interface_gets_its_own_mtu_and_true_icrcs_and_may_lose_packets(tmp_path):
    script = [sys.executable, "-B", PROGRAMS / "real_wire.py", tmp_path]
    assert run(*ALONE, *script, env=os.environ | {"PYTHONPATH": str(PROGRAMS.parent)}).stdout == "checked\n"


@pytest.mark.parametrize("step", [1, -1])
def test_rping_between_two_fabrics(distant_nodes, step):
    one, other = distant_nodes[::step]
    options = ["-V", "-C", "10", "-S", "9000", "-a", one.address]
    _, called = serve_and_call((one, ["rping", "-s", *options]), (other, ["rping", "-c", "-v", *options]))
    assert called.count("ping data: rdma-ping-") == 10


def test_a_listener_on_localhost_is_not_on_the_network(distant_nodes):
    one, other = distant_nodes
    with one.popen(["rping", "-s", "-a", "127.0.0.1"]) as server:
        try:
            wait_for(one.listeners)
            refused = run("rping", "-c", "-C", 1, "-a", one.address, env=other.environment(), status=None)
        finally:
            server.kill()
    assert "REJECTED, error 8" in refused.stderr


def test_a_datagram_that_is_no_packet_is_counted_and_dropped(distant_nodes):
    node = distant_nodes[0]
    before = counter(node, "port_rcv_errors")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        for data in (b"", b"\xff" * 40, b"\x0a" + bytes(19)):
            sender.sendto(data, (node.address, 4791))
    wait_for(lambda: counter(node, "port_rcv_errors") == before + 3)
