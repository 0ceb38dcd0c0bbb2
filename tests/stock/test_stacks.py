"""The recipes of docs/stacks.md. Port counters show that the data went through the fabric."""

import os

import conda
import pytest
from harness import PROGRAMS, counter, mpirun, run, softhca, together, watched_fabric

WORD = 4
NEWEST_UCX = "1.22"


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
    result = softhca("pair", "--", *command.split(), env=nodes[0].environment())
    assert "Final:" in result.stdout
    assert "WARN" not in result.stdout + result.stderr
    assert received(nodes[0]) > 100 * 100000


@pytest.fixture(scope="module")
def newest_ucx_program(tmp_path_factory):
    prefix = conda.install(tmp_path_factory.mktemp("ucx"), f"ucx {NEWEST_UCX}.*")
    library = (f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lucp")
    run("gcc", "-O1", PROGRAMS / "ucx_rma.c", *library, "-o", prefix / "ucx_rma")
    return prefix / "ucx_rma"


@pytest.mark.parametrize(
    ("link", "adapter", "devices"),
    [("roce", "soft", 1), ("ib", "soft", 2), ("ib", "infinihost,infinihost-tavor", 1)],
)
@pytest.mark.slow
def test_the_newest_ucx_puts_fences_and_gets(newest_ucx_program, link, adapter, devices, tmp_path):
    size = (2 << 20) - 1
    with watched_fabric(link=link, adapter=adapter, devices=devices) as fabric:
        sides = zip(fabric.nodes, ("origin", "target"), strict=True)
        for result in together(*((node, [newest_ucx_program, side, tmp_path]) for node, side in sides)):
            assert (result.returncode, result.stderr) == (0, "")
            assert result.stdout.startswith(f"verified {size} bytes with UCX {NEWEST_UCX}.")
        assert min(map(received, fabric.nodes)) > size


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
