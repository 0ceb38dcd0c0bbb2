"""rdma_cm over a node's further ports and partitions, by the addresses of their interfaces."""

import re
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
from fabrics import OpenSm
from harness import (
    PATIENCE,
    compile_program,
    received_by_rail,
    run,
    serve_and_call,
    softhca,
    wait_for,
    watched_fabric,
)

RPING = ["rping", "-V", "-C", "10", "-S", "9000"]
PINGED_BYTES = 10 * 9000
UDP_TABLE = Path("/proc/net/udp")
TWO_RAILS = {
    "ib": {"devices": 2},
    "roce": {"devices": 2, "link": "roce"},
    "infinihost": {"adapter": "infinihost,infinihost-tavor"},
}


def rping(server, client, address, bound=None):
    listen = [] if bound is None else ["-a", bound]
    _, called = serve_and_call(
        (server, [*RPING, "-s", *listen]), (client, [*RPING, "-c", "-v", "-a", address])
    )
    assert called.count("ping data: rdma-ping-") == 10


@pytest.fixture(scope="module")
def cm(tmp_path_factory):
    return compile_program("cm", tmp_path_factory.mktemp("cm"))


@pytest.fixture(params=TWO_RAILS)
def nodes(request):
    with watched_fabric(**TWO_RAILS[request.param]) as fabric:
        yield fabric.nodes


@pytest.mark.parametrize("bound", [None, "198.19.0.1"])
def test_the_address_of_the_second_port_keeps_a_connection_on_the_second_rail(nodes, bound):
    rping(*nodes, "198.19.0.1", bound)
    for first, second in map(received_by_rail, nodes):
        assert first < 9000 < PINGED_BYTES < second


def test_a_listener_on_one_port_refuses_a_request_for_the_other(nodes, cm):
    one, two = nodes
    with one.popen([cm, "serve", "198.19.0.1", "1"]) as server:
        try:
            wait_for(one.listeners)
            for address in ("198.18.0.1", one.address):
                assert run(cm, "connect", address, env=two.environment()).stdout == "REJECTED 8\n"
        finally:
            server.kill()


def test_a_nodes_name_stands_for_its_first_port_that_works(nodes):
    one, two = nodes
    rping(one, two, "node1", "node1")
    assert received_by_rail(one)[0] > PINGED_BYTES > received_by_rail(one)[1]
    device = one.fabric.status()["nodes"][0]["devices"][0]["name"]
    one.fabric.fault("down", at=f"node1:{device}:1")
    (carrier,) = one.sysfs.glob("class/net/[ir]*0/carrier")
    wait_for(lambda: carrier.read_text() == "0\n")
    rping(one, two, "node1", "node1")
    assert received_by_rail(one)[1] > PINGED_BYTES


def test_each_roce_port_has_a_gid_for_its_address():
    with watched_fabric(**TWO_RAILS["roce"]) as fabric:
        node = fabric.node("node2")
        text = run("ibv_devinfo", "-v", env=node.environment()).stdout
        assert re.findall(r"GID\[  1\]:\s+(\S+), RoCE v2", text) == ["::ffff:198.18.0.2", "::ffff:198.19.0.2"]
        names = sorted(node.sysfs.glob("class/infiniband/*/ports/1/gid_attrs/ndevs/1"))
        assert [path.read_text() for path in names] == ["roce0\n", "roce1\n"]


@pytest.mark.parametrize("adapter", ["soft", "infinihost"])
@pytest.mark.parametrize("placement", ["", ", indx0"])
def test_rdma_cm_works_inside_a_partition(cm, adapter, placement, tmp_path):
    """Nodes 2 and 3 are limited members of the default partition, so they can talk only in their own."""
    with watched_fabric(nodes=4, sm="none", adapter=adapter) as fabric:
        manager, red, other_red, outsider = fabric.nodes
        guids = [node["devices"][0]["ports"][0]["guid"] for node in fabric.status()["nodes"]]
        (tmp_path / "partitions").write_text(
            "Default=0x7fff, ipoib : ALL=limited, SELF=full ;\n"
            f"red=0x10, ipoib{placement} : {guids[1]}=full, {guids[2]}=full ;\n"
        )
        with OpenSm(manager, tmp_path / "sm", "-P", tmp_path / "partitions") as opensm:
            opensm.wait_for("SUBNET UP")
            for node in (red, other_red):
                wait_for((node.sysfs / "class/net/ib0.8010").exists)
            assert not (outsider.sysfs / "class/net/ib0.8010").exists()
            shown = run("ip", "-br", "-4", "address", "show", "ib0.8010", env=red.environment()).stdout
            assert shown.split()[1:] == ["UP", "240.32.0.2/15"]

            with fabric.packets(at="node2") as packets:
                rping(red, other_red, "node2-ib0.8010", "240.32.0.2")
                rping(red, other_red, "240.32.0.2")
            data = [packet for packet in packets if packet.head.name.startswith("RC_")]
            assert {packet.pkey for packet in data} == {0x8010}
            assert sum(packet.length for packet in data) > 2 * PINGED_BYTES

            refused = run(cm, "connect", "240.32.0.2", env=outsider.environment()).stdout
            assert refused.startswith("ADDR_ERROR")


def test_a_partition_without_a_broadcast_group_is_named_as_the_cause(cm, tmp_path):
    with watched_fabric(sm="none") as fabric:
        one, _ = fabric.nodes
        (tmp_path / "partitions").write_text("Default=0x7fff, ipoib : ALL=full ;\nred=0x10 : ALL=full ;\n")
        with OpenSm(one, tmp_path / "sm", "-P", tmp_path / "partitions") as opensm:
            opensm.wait_for("SUBNET UP")
            assert run(cm, "connect", "240.32.0.2", env=one.environment()).stdout.startswith("ADDR_ERROR")
        assert "to an IPoIB broadcast group of partition 0x8010" in fabric.explanations()[-1]


def test_the_node_address_and_that_of_its_port_can_each_have_a_listener(cm):
    with watched_fabric() as fabric, ExitStack() as stack:
        one, two = fabric.nodes
        servers = {address: one.popen([cm, "serve", address, "1"]) for address in (one.address, "198.18.0.1")}
        for server in servers.values():
            stack.callback(stack.enter_context(server).kill)
        wait_for(lambda: len(one.listeners()) == 2)
        for address, server in reversed(servers.items()):
            assert run(cm, "connect", address, env=two.environment()).stdout == "ESTABLISHED 0\n"
            assert server.wait(PATIENCE) == 0


@pytest.mark.parametrize("adapter", ["soft", "infinihost"])
@pytest.mark.slow
def test_udpong_gets_its_echoes_over_the_fabric(newest, adapter):
    """rdma-core 44's `rpoll` hangs after its first timeout, and udpong's timeout is one millisecond."""
    udpong = newest / "bin/udpong"
    with watched_fabric(adapter=adapter) as fabric:
        one, two = fabric.nodes
        with one.popen([udpong, "-b", "0.0.0.0"]) as server:
            try:
                wait_for(
                    lambda: (
                        f"{socket.inet_aton(one.address)[::-1].hex().upper()}:1C06" in UDP_TABLE.read_text()
                    )
                )
                for address in ("node1", "198.18.0.1"):
                    before = [received_by_rail(node)[0] for node in (one, two)]
                    result = run(
                        udpong, "-s", address, "-C", 400, "-S", 1000, "-T", "e", env=two.environment()
                    )
                    assert re.search(r"^custom +1000 +800 ", result.stdout, re.MULTILINE)
                    # librdmacm sends by ordinary UDP until another thread has found the peer's path.
                    for node, old in zip((one, two), before, strict=True):
                        assert received_by_rail(node)[0] - old > 400 * 1000 / 2
            finally:
                server.kill()


def test_udpong_is_told_why_it_cannot_work_on_roce():
    """Its library makes an address handle with no GRH, which Linux refuses on RoCE too."""
    result = softhca("run", "--link", "roce", "--", "udpong", "-s", "node2", status=255)
    assert "ibv_create_ah failed: a RoCE address needs a GRH" in result.stderr
