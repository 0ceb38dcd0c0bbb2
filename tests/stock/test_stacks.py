"""The recipes of docs/stacks.md. Port counters show that the data took no short cut."""

import os

import pytest
from harness import PROGRAMS, counter, mpirun, run, softhca, watched_fabric

WORD = 4


@pytest.fixture(params=["ib", "roce"])
def nodes(request):
    with watched_fabric(nodes=4, link=request.param) as fabric:
        yield fabric.nodes


def received(node):
    return counter(node, "port_rcv_data") * WORD


@pytest.mark.parametrize("transport", ["rc_verbs", "ud_verbs"])
def test_ucx_perftest(nodes, transport):
    command = f"ucx_perftest -t am_bw -x {transport} -d softhca0:1 -D bcopy -s 1000 -n 2000 -w 10"
    assert "Final:" in softhca("pair", "--", *command.split(), env=nodes[0].environment()).stdout
    assert received(nodes[0]) > 2000 * 1000


def test_ucx_chooses_the_fabric_by_itself(nodes):
    command = "ucx_perftest -t tag_bw -s 100000 -n 100 -w 10"
    assert "Final:" in softhca("pair", "--", *command.split(), env=nodes[0].environment()).stdout
    assert received(nodes[0]) > 100 * 100000


@pytest.mark.parametrize(("endpoint", "size"), [("msg", 65536), ("rdm", 65536), ("dgram", 1024)])
def test_fi_pingpong_checks_its_data(nodes, endpoint, size):
    command = f"fi_pingpong -p verbs -e {endpoint} -c -I 50 -S {size}"
    assert "=50" in softhca("pair", "--", *command.split(), env=nodes[0].environment()).stdout
    assert min(map(received, nodes[:2])) > 50 * size


def test_allreduce_with_a_rank_on_each_node(nodes, tmp_path):
    run("mpicc", "-O1", "-o", tmp_path / "allreduce", PROGRAMS / "allreduce.c")
    result = mpirun(nodes[0], 4, tmp_path / "allreduce")
    assert sorted(result.stdout.splitlines()) == [f"rank {n} of 4 checked 299593 elements" for n in range(4)]
    assert min(map(received, nodes)) > 8 << 18


def test_what_the_user_has_set_stays():
    show = ["sh", "-c", "echo $UCX_TLS $OMPI_MCA_pml"]
    assert softhca("run", "--", *show, env=os.environ | {"UCX_TLS": "tcp"}).stdout == "tcp ucx\n"
