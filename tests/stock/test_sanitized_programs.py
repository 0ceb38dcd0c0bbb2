"""Stock programs work under `--sanitize`, and have no findings but those that docs/sanitizer.md lists."""

import re

import pytest
from harness import PROGRAMS, run, serve_and_call, softhca, verify, watched_fabric
from pingpongs import assert_verified, fi_pingpong

# UCX 1.13 frees the buffers of its datagram receives before it destroys their QP.
UCX_BUG = "freed-in-use:ucs_mpool_cleanup"


@pytest.fixture(
    scope="module", params=["soft", "connectx", pytest.param("infinihost", marks=pytest.mark.slow)]
)
def shared(request):
    with watched_fabric(adapter=request.param, sanitize=True, suppress=UCX_BUG) as fabric:
        yield fabric


@pytest.fixture
def fabric(shared):
    start, before = shared.findings_so_far(), shared.counters("node1")["rcv_data"]
    yield shared
    assert list(map(str, shared.findings(start))) == []
    assert shared.counters("node1")["rcv_data"] > before


def pair(fabric, *command, **variables):
    return softhca("pair", "--", *command, env=fabric.node().environment() | variables).stdout


@pytest.mark.parametrize("command", ["rc", "rc -e", "uc", "ud", "srq -e"])
def test_pingpong(fabric, pingpong, command):
    assert_verified(pair(fabric, *pingpong(*command.split(), "-n", 100)), 100)


@pytest.mark.parametrize(
    "command",
    [
        *(
            f"{operation}_{kind}"
            for operation in ("send", "write", "read", "atomic")
            for kind in ("lat", "bw")
        ),
        *("send_bw -b -q 4", "send_bw -c UD", "send_lat -e", "write_bw -R -l 5 -Q 5"),
    ],
)
def test_perftest(fabric, command):
    assert re.search(r"^ \d+ +[28]00 ", pair(fabric, *f"ib_{command} -F -n 200".split()), re.MULTILINE)


def test_rping(fabric):
    one, other = fabric.nodes
    rping = ["rping", "-V", "-C", "20", "-S", "9000"]
    _, printed = serve_and_call((one, [*rping, "-s"]), (other, [*rping, "-c", "-v", "-a", one.address]))
    assert printed.count("ping data") == 20


def test_verified_data(fabric, tmp_path):
    verify(*fabric.nodes, tmp_path, "--atomics", "--flags")


def test_verified_data_under_faults(fabric, tmp_path):
    fabric.fault("drop=1%,duplicate=1%,reorder=1%")
    try:
        verify(*fabric.nodes, tmp_path, "--timeout", 12, "--largest", 100_000)
    finally:
        fabric.fault("clear")


@pytest.mark.parametrize("endpoint", ["msg", "rdm", "dgram"])
@pytest.mark.parametrize("shared", ["soft", "connectx"], indirect=True)
def test_libfabric(fabric, endpoint):
    fi_pingpong(fabric.node().environment(), endpoint, 1024, iterations=20)


@pytest.mark.parametrize("test", ["tag_bw -s 100000", "ucp_put_lat -s 1000", "ucp_get -s 100000"])
def test_ucx(fabric, test):
    assert "Final:" in pair(fabric, *f"ucx_perftest -n 100 -w 10 -t {test}".split())


@pytest.mark.parametrize(
    ("test", "options", "kind"),
    [("tag_lat", (), "freed-in-use"), ("ucp_put_bw", ("--suppress", UCX_BUG), "buffer-changed")],
)
def test_the_bugs_of_debians_ucx_are_found(test, options, kind):
    command = ["ucx_perftest", "-t", test, "-s", 100000, "-n", 100, "-w", 10]
    lines = softhca("pair", "--sanitize", *options, "--", *command, status=123).stderr.splitlines()
    assert {line.split()[5] for line in lines if line.startswith("softhca: finding ")} == {kind}


def test_open_mpi(fabric, tmp_path):
    run("mpicc", "-O1", "-o", tmp_path / "allreduce", PROGRAMS / "allreduce.c")
    printed = run(
        "mpirun", "-H", "node1,node2", tmp_path / "allreduce", env=fabric.node().environment()
    ).stdout
    assert printed.count("of 2 checked") == 2
