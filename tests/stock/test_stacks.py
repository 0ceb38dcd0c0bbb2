"""The recipes of docs/stacks.md. Port counters show that the data went through the fabric.

No test sets a variable of a library, unless the recipe does. A healthy run must give no explanation.
"""

import os
import re
import sys
from subprocess import PIPE

import conda
import pytest
from harness import (
    PATIENCE,
    PROGRAMS,
    SOFTHCA,
    WORD,
    counter,
    received_by_rail,
    run,
    softhca,
    together,
    wait_for,
    watched_fabric,
)
from pingpongs import fi_pingpong

LINKS = ["ib", "roce"]
DEBIANS_UCX, NEWEST_UCX, NEWEST_LIBFABRIC = "1.13", "1.22", "2.6"
NIXL = "nixl-cu12==1.5.*"
TAGGED_ROUNDS, TAGGED_BYTES = 44, 2 * ((4 << 20) - 1)
RMA_BYTES, ATOMICS = (2 << 20) - 1, 48
LOST_PEER = 3
ON_A_CONNECTX = [pytest.param(f"{link} connectx", marks=pytest.mark.slow) for link in LINKS]


@pytest.fixture(params=LINKS)
def nodes(request):
    """The parameter is a kind of link, and optionally of adapter."""
    link, _, adapter = request.param.partition(" ")
    with watched_fabric(nodes=4, link=link, adapter=adapter or "soft") as fabric:
        yield fabric.nodes
        assert fabric.explanations() == []


def received(node):
    return counter(node, "port_rcv_data") * WORD


def compile_against(prefix, name, *libraries):
    """With an empty folder as the prefix, the libraries are the system's."""
    paths = (f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib")
    run("gcc", "-O1", PROGRAMS / f"{name}.c", *paths, *libraries, "-o", prefix / name)
    return prefix / name


@pytest.fixture(scope="module")
def newest_libraries(tmp_path_factory):
    specs = (f"ucx {NEWEST_UCX}.*", f"libfabric {NEWEST_LIBFABRIC}.*", "openmpi 5.*")
    return conda.install(tmp_path_factory.mktemp("newest"), *specs)


# UCX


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
def ucx_rma(newest_libraries):
    return compile_against(newest_libraries, "ucx_rma", "-lucp")


@pytest.fixture(scope="module", params=[DEBIANS_UCX, pytest.param(NEWEST_UCX, marks=pytest.mark.slow)])
def ucx(request, tmp_path_factory):
    """A version of UCX, and the programs that use it, by their names."""
    is_newest = request.param == NEWEST_UCX
    prefix = request.getfixturevalue("newest_libraries") if is_newest else tmp_path_factory.mktemp("ucx")
    names = ("ucx_tags", "ucx_rma", "ucx_atomics")
    return request.param, {name: compile_against(prefix, name, "-lucp", "-lucs") for name in names}


@pytest.fixture(scope="module")
def ucx_tags(newest_libraries):
    return compile_against(newest_libraries, "ucx_tags", "-lucp", "-lucs")


@pytest.mark.parametrize(
    ("link", "adapter", "devices"),
    [
        ("roce", "soft", 1),
        ("ib", "soft", 2),
        ("ib", "infinihost,infinihost-tavor", 1),
        ("ib", "connectx,soft", 1),
        ("ib", "connectx", 2),
    ],
)
@pytest.mark.slow
def test_the_newest_ucx_puts_fences_and_gets(ucx_rma, link, adapter, devices, tmp_path):
    with watched_fabric(link=link, adapter=adapter, devices=devices) as fabric:
        sides = zip(fabric.nodes, ("origin", "target"), strict=True)
        for result in together(*((node, [ucx_rma, side, tmp_path]) for node, side in sides)):
            assert (result.returncode, result.stderr) == (0, "")
            assert result.stdout.startswith(f"verified {RMA_BYTES} bytes with UCX {NEWEST_UCX}.")
        assert min(map(received, fabric.nodes)) > RMA_BYTES
        assert fabric.explanations() == []


def tag_jobs(program, nodes, folder, *options):
    folder.mkdir()
    sides = zip(nodes, ("ping", "pong"), strict=False)
    return [(node, [program, side, folder, *map(str, options)]) for node, side in sides]


def exchange_tags(program, nodes, folder, *options):
    for result in together(*tag_jobs(program, nodes, folder, TAGGED_ROUNDS, *options)):
        assert (result.returncode, result.stderr) == (0, "")
        assert result.stdout.startswith(f"verified {TAGGED_BYTES} bytes with UCX {NEWEST_UCX}.")


@pytest.mark.slow
def test_the_newest_ucx_can_sleep_while_it_waits(nodes, ucx_tags, tmp_path):
    exchange_tags(ucx_tags, nodes, tmp_path / "run", "sleep")
    assert min(map(received, nodes[:2])) > TAGGED_BYTES


@pytest.mark.parametrize(
    ("link", "adapter", "rail"),
    [("ib", "soft", "softhca1"), ("roce", "soft", "softhca1"), ("ib", "connectx", "mlx5_1")],
)
@pytest.mark.slow
def test_the_newest_ucx_uses_two_rails_and_after_a_cut_the_other(ucx_tags, link, adapter, rail, tmp_path):
    with watched_fabric(link=link, adapter=adapter, devices=2) as fabric:
        one, two = fabric.nodes
        exchange_tags(ucx_tags, fabric.nodes, tmp_path / "both")
        assert min(received_by_rail(two)) > TAGGED_BYTES // 3
        assert fabric.explanations() == []

        # A connection does not outlive one of its rails. It must end with an error, and with no wrong byte.
        jobs = tag_jobs(ucx_tags, fabric.nodes, tmp_path / "cut", 1 << 30)
        impatient = os.environ | {
            "UCX_RC_TIMEOUT": "20ms",
            "UCX_UD_TIMEOUT": "3s",
            "UCX_KEEPALIVE_INTERVAL": "500ms",
        }
        sides = [node.popen(command, env=impatient, stdout=PIPE, text=True) for node, command in jobs]
        try:
            wait_for(lambda: received_by_rail(two)[1] > 2 * TAGGED_BYTES)
            fabric.fault("down", at=f"node2:{rail}")
            for side in sides:
                assert "bytes, and then: " in side.communicate(timeout=PATIENCE)[0]
                assert side.returncode == LOST_PEER
        finally:
            for side in sides:
                side.kill()
        assert any("RETRY_EXC_ERR" in line for line in fabric.explanations())

        before = received_by_rail(two)
        exchange_tags(ucx_tags, (one, two), tmp_path / "one")
        first, second = (now - earlier for now, earlier in zip(received_by_rail(two), before, strict=True))
        assert (first > TAGGED_BYTES, second) == (True, 0)


def run_on_both(ucx, name, nodes, folder, *options, **variables):
    """Runs the two sides of one of the UCX programs, and returns what the first has printed."""
    version, programs = ucx
    (folder := folder / name).mkdir()
    sides = zip(nodes, ("ping", "pong") if name == "ucx_tags" else ("origin", "target"), strict=True)
    settings = [f"{variable}={value}" for variable, value in variables.items()]
    results = together(
        *((node, ["env", *settings, programs[name], side, folder, *options]) for node, side in sides)
    )
    for result in results:
        assert (result.returncode, result.stderr) == (0, ""), result.stdout
        assert f"with UCX {version}." in result.stdout
        assert not re.search(r"UCX +(WARN|ERROR)", result.stdout)
    return results[0].stdout


def hw_counter(node, name):
    (state,) = (one for one in node.fabric.status()["nodes"] if one["name"] == node.name)
    return state["devices"][0]["ports"][0]["hw_counters"][name]


@pytest.mark.parametrize("link", LINKS)
def test_on_a_connectx_ucx_chooses_its_mlx5_transports_and_devx(ucx, link, tmp_path):
    with watched_fabric(adapter="connectx", link=link) as fabric:
        run_on_both(
            ucx, "ucx_rma", fabric.nodes, tmp_path, UCX_LOG_LEVEL="debug", UCX_LOG_FILE=tmp_path / "%h"
        )
        log = (tmp_path / "node1").read_text()
        assert re.search(r"(rma\(|zero-copy +\| )rc_mlx5/mlx5_0:1", log)
        assert "connected rc devx qp" in log
        assert min(map(received, fabric.nodes)) > RMA_BYTES
        assert fabric.explanations() == []


@pytest.mark.parametrize("waiting", [(), ("sleep",)], ids=["polling", "sleeping"])
@pytest.mark.parametrize("transport", ["rc_x", "ud_x", "dc_x"])
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.slow
def test_on_a_connectx_ucx_checks_tags_puts_gets_and_atomics(ucx, link, transport, waiting, tmp_path):
    """A datagram carries only messages, so over ud_x the peer's processor executes the atomics."""
    with watched_fabric(adapter="connectx", link=link) as fabric:
        for name, arguments, count in (
            ("ucx_tags", [str(TAGGED_ROUNDS // 2)], TAGGED_BYTES // 2),
            ("ucx_rma", [], RMA_BYTES),
            ("ucx_atomics", [], ATOMICS),
        ):
            before = list(map(received, fabric.nodes))
            report = run_on_both(ucx, name, fabric.nodes, tmp_path, *arguments, *waiting, UCX_TLS=transport)
            assert report.startswith(f"verified {count} ")
            assert all(received(node) - old > count for node, old in zip(fabric.nodes, before, strict=True))
        on_the_adapter = [hw_counter(node, "rx_atomic_requests") for node in fabric.nodes]
        assert on_the_adapter == [0 if transport == "ud_x" else ATOMICS] * 2
        assert fabric.explanations() == []


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.slow
def test_ucx_can_connect_the_qps_of_the_verbs_with_devx(ucx, link, tmp_path):
    with watched_fabric(adapter="connectx", link=link) as fabric:
        run_on_both(ucx, "ucx_rma", fabric.nodes, tmp_path, UCX_IB_MLX5_DEVX_OBJECTS="")
        assert min(map(received, fabric.nodes)) > RMA_BYTES
        assert fabric.explanations() == []


@pytest.mark.parametrize(
    ("adapter", "is_weak"), [("connectx", False), ("connectx,soft", True), ("soft", True)]
)
def test_the_fence_is_weak_unless_every_node_has_a_connectx(adapter, is_weak):
    settings = softhca("run", "--adapter", adapter, "--", "cat", "/etc/softhca/ucx.conf").stdout
    assert ("UCX_FENCE_MODE=weak" in settings) == is_weak


def test_ucx_checks_atomics_between_a_connectx_and_another_adapter(ucx, tmp_path):
    with watched_fabric(adapter="connectx,soft") as fabric:
        run_on_both(ucx, "ucx_atomics", fabric.nodes, tmp_path)
        assert min(map(received, fabric.nodes)) > ATOMICS * 8
        assert fabric.explanations() == []


# libfabric

FI_CASES = [("msg", 65536), ("rdm", 65536), ("dgram", 1024)]


@pytest.mark.parametrize(("endpoint", "size"), FI_CASES)
def test_fi_pingpong_checks_its_data(nodes, endpoint, size):
    fi_pingpong(nodes[0].environment(), endpoint, size)
    assert min(map(received, nodes[:2])) > 50 * size


@pytest.mark.parametrize(("endpoint", "size"), FI_CASES)
@pytest.mark.slow
def test_the_newest_libfabric_checks_its_data(nodes, newest_libraries, endpoint, size):
    """conda-forge has no programs for libfabric, so Debian's run on its library."""
    libraries = {"LD_LIBRARY_PATH": str(newest_libraries / "lib")}
    version = run("fi_info", "--version", env=os.environ | libraries).stdout
    assert f"libfabric: {NEWEST_LIBFABRIC}." in version
    fi_pingpong(nodes[0].environment() | libraries, endpoint, size)
    assert min(map(received, nodes[:2])) > 50 * size


@pytest.mark.parametrize("link", LINKS)
def test_libfabric_can_use_the_second_rail(link):
    with watched_fabric(link=link, devices=2) as fabric:
        fi_pingpong(fabric.nodes[0].environment(), "msg", 65536, "-d", "softhca1")
        first, second = received_by_rail(fabric.node("node2"))
        assert first < 65536 < 50 * 65536 < second
        assert fabric.explanations() == []


# NIXL


@pytest.fixture(scope="module")
def nixl(tmp_path_factory):
    """The wheel asks for PyTorch, which it needs only for tensors."""
    folder = tmp_path_factory.mktemp("nixl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, NIXL, "numpy", timeout=300)
    return folder


@pytest.mark.parametrize("nodes", [*LINKS, *ON_A_CONNECTX, "ib connectx,soft"], indirect=True)
@pytest.mark.slow
def test_nixl_reads_and_writes_host_memory(nodes, nixl, tmp_path):
    """The wheel's own libibverbs can drive only a ConnectX."""
    needs_ours = any(not (node.sysfs / "class/infiniband/mlx5_0").exists() for node in nodes)
    preload = 'LD_PRELOAD="libibverbs.so.1:$LD_PRELOAD" ' * needs_ours + 'PYTHONPATH="$0" exec "$@"'
    program = ["sh", "-c", preload, nixl, sys.executable, "-B", PROGRAMS / "nixl_transfer.py"]
    sides = zip(nodes, ("initiator", "target"), strict=False)
    for result in together(*((node, [*program, side, tmp_path]) for node, side in sides)):
        assert result.returncode == 0, result.stdout + result.stderr
        assert f"verified {4 << 20} bytes" in result.stdout
        assert "softhca" not in result.stderr
    assert min(map(received, nodes[:2])) > 4 << 20


# MPI

HOSTS = "node1:2,node2:2,node3:2,node4:2"


@pytest.fixture(scope="module")
def debians_mpi(tmp_path_factory):
    program = tmp_path_factory.mktemp("mpi") / "mpi_job"
    run("mpicc", "-O1", "-o", program, PROGRAMS / "mpi_job.c")
    return "mpirun", program


@pytest.fixture(scope="module")
def open_mpi_5(newest_libraries):
    return newest_libraries / "bin/mpirun", compile_against(newest_libraries, "mpi_job", "-lmpi")


@pytest.fixture(scope="module")
def mpich_4(tmp_path_factory):
    prefix = conda.install(tmp_path_factory.mktemp("mpich"), "mpich 4.* h*")
    return prefix / "bin/mpirun", compile_against(prefix, "mpi_job", "-lmpi")


def check_job(nodes, *command, **variables):
    """Runs programs/mpi_job.c, which must have two ranks on each of four nodes."""
    # Open MPI warns if it knows neither the user's login shell nor SHELL, and `nobody` has no login shell.
    result = run(*command, env=nodes[0].environment() | {"SHELL": "/bin/bash"} | variables)
    # It also warns if its child has started ssh before mpirun has got round to setting its process group.
    assert [line for line in result.stderr.splitlines() if "setpgid" not in line] == []
    pattern = r"rank (\d) is one of 2 on (\w+), and checked (\d+) bytes from other hosts"
    reports = sorted(re.fullmatch(pattern, line).groups() for line in result.stdout.splitlines())
    assert [(int(rank), host) for rank, host, _ in reports] == [(n, f"node{n // 2 + 1}") for n in range(8)]
    assert min(map(received, nodes)) > 2 * int(reports[0][2]) > 3_000_000


@pytest.mark.parametrize(
    "mpi",
    ["debians_mpi", *(pytest.param(name, marks=pytest.mark.slow) for name in ("open_mpi_5", "mpich_4"))],
)
@pytest.mark.parametrize("nodes", [*LINKS, *ON_A_CONNECTX], indirect=True)
def test_mpi_runs_with_a_list_of_hosts_and_nothing_else(nodes, mpi, request):
    launcher, program = request.getfixturevalue(mpi)
    check_job(nodes, launcher, "-hosts" if mpi == "mpich_4" else "-H", HOSTS, program)


@pytest.mark.parametrize(
    ("mpi", "line"),
    [
        ("debians_mpi", "{} slots=2"),
        pytest.param("open_mpi_5", "{} slots=2", marks=pytest.mark.slow),
        pytest.param("mpich_4", "{}:2", marks=pytest.mark.slow),
    ],
)
def test_mpi_runs_with_a_host_file_on_every_kind_of_adapter(mpi, line, request, tmp_path):
    launcher, program = request.getfixturevalue(mpi)
    with watched_fabric(nodes=4, adapter="infinihost,soft,infinihost-tavor,connectx") as fabric:
        (tmp_path / "hosts").write_text("".join(f"{line.format(node.name)}\n" for node in fabric.nodes))
        check_job(fabric.nodes, launcher, "-hostfile", tmp_path / "hosts", program)
        # MPICH 4 flushes its connections after its last barrier, when a peer may be gone. On an InfiniHost,
        # UCX does that with a SEND, which we cannot tell from one that matters.
        assert [line for line in fabric.explanations() if mpi != "mpich_4" or "no such QP" not in line] == []


@pytest.mark.slow
def test_mpich_runs_over_libfabric(nodes, mpich_4):
    launcher, program = mpich_4
    check_job(nodes, launcher, "-hosts", HOSTS, program, MPIR_CVAR_CH4_NETMOD="ofi", FI_PROVIDER="verbs")


@pytest.mark.parametrize("adapter", ["soft", "connectx"])
@pytest.mark.slow
def test_the_newest_stacks_are_clean_under_the_sanitizer(
    adapter, open_mpi_5, mpich_4, ucx_tags, ucx_rma, tmp_path
):
    with watched_fabric(adapter=adapter, sanitize=True) as fabric:
        nodes = fabric.nodes
        exchange_tags(ucx_tags, nodes, tmp_path / "polling")
        exchange_tags(ucx_tags, nodes, tmp_path / "sleeping", "sleep")
        run_on_both((NEWEST_UCX, {"ucx_rma": ucx_rma}), "ucx_rma", nodes, tmp_path)
        for endpoint, size in FI_CASES:
            fi_pingpong(
                nodes[0].environment() | {"LD_LIBRARY_PATH": str(ucx_tags.parent / "lib")}, endpoint, size
            )
        for (launcher, program), option in ((open_mpi_5, "-H"), (mpich_4, "-hosts")):
            printed = run(launcher, option, "node1,node2", program, env=nodes[0].environment()).stdout
            assert printed.count("bytes from other hosts") == 2
        assert list(map(str, fabric.findings())) == []


@pytest.fixture(scope="module")
def allreduce(tmp_path_factory):
    program = tmp_path_factory.mktemp("allreduce") / "allreduce"
    run("mpicc", "-O1", "-o", program, PROGRAMS / "allreduce.c")
    return program


def test_ranks_on_one_node_share_memory(allreduce):
    """As on a cluster, UCX gives a share of each large message to the adapter, which sends it to itself."""
    with watched_fabric() as fabric, fabric.packets() as packets:
        result = run("mpirun", "-H", "node2:2", allreduce, env=fabric.node().environment())
        assert received(fabric.node("node2")) < 1 << 16
    assert result.stdout.count("of 2 checked 299593 elements") == 2
    assert sum(packet.length for packet in packets) < 299593 * 8  # half of what the two ranks exchange


def test_a_rank_that_softhca_exec_moves_still_reaches_its_launcher(nodes, allreduce):
    place = ["sh", "-c", 'exec "$0" exec node$((OMPI_COMM_WORLD_RANK + 1)) -- "$@"', SOFTHCA]
    result = run("mpirun", "--oversubscribe", "-n", 4, *place, allreduce, env=nodes[0].environment())
    assert sorted(result.stdout.splitlines()) == [f"rank {n} of 4 checked 299593 elements" for n in range(4)]
    assert min(map(received, nodes)) > 8 << 18


def test_what_the_user_has_set_stays():
    own = os.environ | {"OMPI_MCA_pml": "ob1", "UCX_NET_DEVICES": "mthca0:2"}
    show = ["sh", "-c", "echo $OMPI_MCA_pml $OMPI_MCA_osc; ucx_info -c | grep NET_DEVICES"]
    for base, expected in ((os.environ, ["ucx", "mthca0:1"]), (own, ["ob1", "mthca0:2"])):
        pml, osc, devices = softhca("run", "--adapter", "infinihost", "--", *show, env=base).stdout.split()
        assert ([pml, devices.removeprefix("UCX_NET_DEVICES=")], osc) == (expected, "ucx,sm")
