"""Stock programs, with librdmacm held to the older forms of bind, resolve, query and join."""

import re

import pytest
from harness import PROGRAMS, counter, preloading, run, serve_and_call, together, watched_fabric


@pytest.fixture(scope="module", params=["ib", "roce"])
def nodes(request):
    with watched_fabric(link=request.param) as fabric:
        yield fabric.nodes


@pytest.fixture(scope="module")
def older(tmp_path_factory):
    library = tmp_path_factory.mktemp("older") / "older.so"
    run("gcc", "-Wall", "-Werror", "-shared", "-fPIC", "-o", library, PROGRAMS / "older_cm_commands.c")
    return lambda command: preloading(library, *command.split())


def test_rping_validates_its_data(nodes, older):
    one, other = nodes
    _, printed = serve_and_call(
        (one, older(f"rping -s -V -C 5 -a {one.address}")),
        (other, older(f"rping -c -V -v -C 5 -I {other.address} -a {one.address}")),
    )
    assert len(re.findall(r"^ping data: rdma-ping-\d+: ", printed, re.MULTILINE)) == 5


def test_udaddy_finds_its_peer(nodes, older):
    one, other = nodes
    _, printed = serve_and_call((one, older("udaddy")), (other, older(f"udaddy -s {one.address}")))
    assert "data transfers complete" in printed


def test_mckey_receives_what_is_sent_to_its_group(nodes, older):
    jobs = [
        (node, older(f"mckey -m 239.1.2.3 -b {node.address} -C 10 {role}"))
        for node, role in zip(nodes, ("", "-s"), strict=True)
    ]
    for result in together(*jobs):
        assert result.returncode == 0, result.stdout + result.stderr
        assert "data transfers complete" in result.stdout
    assert counter(nodes[0], "multicast_rcv_packets") >= 10
