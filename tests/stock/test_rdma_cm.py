import errno
import os
import re
import sys
from contextlib import ExitStack
from itertools import pairwise
from subprocess import PIPE

import pytest
from harness import (
    PROGRAMS,
    SOFTHCA,
    counter,
    resident_kilobytes,
    run,
    serve_and_call,
    softhca,
    together,
    wait_for,
    watched_fabric,
)

from softhca import Fabric

FABRICS = {
    "ib": {},
    "roce": {"link": "roce"},
    "opensm": {"sm": "opensm"},
    "connectx": {"adapter": "connectx"},
    "connectx-roce": {"adapter": "connectx,soft", "link": "roce"},
    "infinihost": {"adapter": "infinihost,infinihost-tavor"},
}
on_both_links = pytest.mark.parametrize("nodes", ["ib", "roce"], indirect=True)


@pytest.fixture(scope="module", params=FABRICS)
def nodes(request):
    with watched_fabric(**FABRICS[request.param]) as fabric:
        yield fabric.nodes


@pytest.fixture(scope="module")
def cm(tmp_path_factory):
    program = tmp_path_factory.mktemp("cm") / "cm"
    run("gcc", "-Wall", "-Werror", "-o", program, PROGRAMS / "cm.c", "-lrdmacm", "-libverbs")
    return str(program)


def exchange(nodes, server, client):
    one, other = nodes
    return serve_and_call((one, server.split()), (other, client.format(one.address).split()))


def test_rping_validates_its_data(nodes):
    before = counter(nodes[0], "port_rcv_data")
    _, client = exchange(nodes, "rping -s -V -C 20 -S 9000", "rping -c -V -v -C 20 -S 9000 -a {}")
    assert len(re.findall(r"^ping data: rdma-ping-\d+: ", client, re.MULTILINE)) == 20
    assert (counter(nodes[0], "port_rcv_data") - before) * 4 > 20 * 9000


@pytest.mark.parametrize(
    ("server", "client", "proof"),
    [
        ("ucmatose -c 8", "ucmatose -c 8 -s {}", "data transfers complete"),
        ("ucmatose -m -t 32", "ucmatose -m -t 32 -s {}", "data transfers complete"),
        ("udaddy -c 4", "udaddy -c 4 -s {}", "data transfers complete"),
        ("rdma_server", "rdma_client -s {}", "rdma_client: end 0"),
        ("rstream -T v -S 70000 -C 5 -I 2", "rstream -T v -S 70000 -C 5 -I 2 -s {}", "custom"),
        ("ib_read_bw -R -F -n 50", "ib_read_bw -R -F -n 50 {}", " 65536      50 "),
    ],
    ids=lambda value: value.split()[0],
)
def test_stock_programs_connect(nodes, server, client, proof):
    assert proof in exchange(nodes, server, client)[1]


def test_mckey_receives_what_is_sent_to_its_group():
    """mckey itself waits for three seconds before it sends, so all four fabrics run at once."""
    with ExitStack() as stack:
        fabrics = [stack.enter_context(Fabric(**options, nodes=3)) for options in FABRICS.values()]
        jobs = [
            (node, ["mckey", "-m", "239.1.2.3", "-b", node.address, "-C", "10", "-S", "1000", *role])
            for fabric in fabrics
            for node, role in zip(fabric.nodes, ([], [], ["-s"]), strict=True)
        ]
        for (node, command), result in zip(jobs, together(*jobs), strict=True):
            assert result.returncode == 0, result.stdout + result.stderr
            assert "data transfers complete" in result.stdout
            assert "-s" in command or counter(node, "multicast_rcv_packets") >= 10


@pytest.mark.parametrize(
    ("case", "address", "event"),
    [
        ("connect", "127.77.0.2", "REJECTED 8"),
        ("look-up", "127.77.0.2", "UNREACHABLE 1"),
        ("connect", "127.77.0.9", f"ADDR_ERROR {-errno.ETIMEDOUT}"),
        ("connect", "192.0.2.3", f"ADDR_ERROR {-errno.ENETUNREACH}"),
    ],
)
@pytest.mark.parametrize("link", ["ib", "roce"])
def test_a_failure_gives_the_event_of_linux_and_says_why(cm, link, case, address, event):
    result = softhca("run", "--link", link, "--", cm, case, address)
    assert result.stdout == f"{event}\n"
    assert f"{event.split()[0]} for {address} port 7471: no" in result.stderr


def test_a_thread_gets_the_event_that_woke_it_although_another_destroys_the_id(cm):
    assert softhca("run", "--", cm, "destroy", "192.0.2.1").stdout == "ADDR_ERROR -101\n"


def test_without_a_subnet_manager_there_is_no_route(cm):
    result = softhca("run", "--sm", "none", "--", cm, "connect", "127.0.0.1")
    assert result.stdout == f"ROUTE_ERROR {-errno.ETIMEDOUT}\n"


@on_both_links
@pytest.mark.parametrize("address", ["127.77.0.1", "198.18.0.1", "127.0.0.1", "127.0.1.1", "::1", "gid"])
def test_parameters_private_data_rejection_migration_and_polling(nodes, cm, address):
    if address == "gid":
        address = "gid=" + (nodes[0].sysfs / "class/infiniband/softhca0/ports/1/gids/0").read_text().strip()
    assert run(cm, "converse", address, env=nodes[0].environment()).stdout == "REJECTED 28\n"


@on_both_links
def test_a_killed_client_is_disconnected(nodes, cm):
    one, other = nodes
    served, called = serve_and_call(
        (one, [cm, "serve", "0.0.0.0", "1"]), (other, [cm, "connect", one.address])
    )
    assert (served, called) == ("", "ESTABLISHED 0\n")


def test_a_node_is_found_again_after_its_link_and_then_its_card_were_away(cm):
    def call(node):
        """Each call comes from another node, which has not resolved the address before."""
        assert run(cm, "connect", one.address, env=node.environment()).stdout == "ESTABLISHED 0\n"

    def is_active():
        path = one.sysfs / "class/infiniband/softhca0/ports/1/state"
        return path.exists() and "ACTIVE" in path.read_text()

    with Fabric(nodes=4) as fabric:
        one, *others = fabric.nodes
        switch = str(fabric.status()["switches"][0]["lid"])
        with one.popen([cm, "serve", "0.0.0.0", "2"]) as server:
            try:
                wait_for(one.listeners)
                call(others[0])
                run("ibportstate", switch, 1, "reset", env=others[0].environment())
                wait_for(lambda: counter(one, "link_downed") and is_active())
                call(others[1])
                assert server.wait(10) == 0
            finally:
                server.kill()
        borrow = "import softhca; softhca.Fabric.current().lend_cards('node1')"
        run(sys.executable, "-c", borrow, env=others[0].environment())
        wait_for(is_active)
        serve_and_call((one, [cm, "serve", "0.0.0.0", "1"]), (others[2], [cm, "connect", one.address]))


def test_pair_waits_for_an_rdma_cm_listener():
    assert " 65536      50 " in softhca("pair", "--", "ib_write_bw", "-R", "-F", "-n", "50").stdout


def test_a_low_port_needs_a_capability():
    command = [SOFTHCA, "pair", "--", "ib_write_bw", "-R", "-F", "-n", "50", "-p", "80"]
    assert "port 80 needs CAP_NET_BIND_SERVICE" in run(*command, status=1).stderr
    assert " 65536      50 " in run("unshare", "--map-root-user", *command).stdout


def test_the_loopback_address_of_listen_names_node_1_to_the_other_nodes(cm):
    with Fabric(link="roce", listen="127.0.47.9") as fabric:
        one, other = fabric.nodes
        _, called = serve_and_call(
            (one, [cm, "serve", "0.0.0.0", "1"]), (other, [cm, "connect", one.address])
        )
        assert called == "ESTABLISHED 0\n"


def test_thousands_of_connections_leave_nothing_behind(cm):
    def footprint():
        wait_for(lambda: not any(node["rdma_cm"]["connections"] for node in fabric.status()["nodes"]))
        nodes = [(node["rdma_cm"], node["devices"][0]["objects"]) for node in fabric.status()["nodes"]]
        descriptors = [len(os.listdir(f"/proc/{pid}/fd")) for pid in (fabric.pid, server.pid, client.pid)]
        return nodes, descriptors

    with Fabric() as fabric:
        one, other = fabric.nodes
        with one.popen([cm, "serve", one.address, "2001"]) as server:
            try:
                wait_for(one.listeners)
                with other.popen([cm, "churn", one.address, "2000"], stdin=PIPE, stdout=PIPE) as client:
                    footprints, kilobytes = [], []
                    for count in (500, 1000, 1500, 2000):
                        assert int(client.stdout.readline()) == count
                        footprints.append(footprint())
                        kilobytes.append(resident_kilobytes(fabric))
                        os.write(client.stdin.fileno(), b"\n")
            finally:
                server.kill()
        assert all(one == footprints[0] for one in footprints), footprints
        # A leak shows in every round. A round that is faster than those before also takes more memory,
        # because more connections are in TIMEWAIT at once, but that is at most 2 MiB in all.
        assert min(after - before for before, after in pairwise(kilobytes)) < 1024, kilobytes
        nothing = ({"ids": 0, "connections": 0, "listeners": []}, {})
        wait_for(
            lambda: all(
                (node["rdma_cm"], node["devices"][0]["objects"]) == nothing
                for node in fabric.status()["nodes"]
            )
        )
