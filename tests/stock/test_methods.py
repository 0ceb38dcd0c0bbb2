"""What programs reach through the ioctl ABI, and re-registration. tests/programs/answers has bad ioctls."""

import re
from mmap import PAGESIZE

import pytest
from harness import ROOT, compile_program, run, softhca, watched_fabric

SCENARIOS = [
    "moved_region",
    "changed_rights",
    "device_memory",
    "full_device_memory",
    "prefetch",
    "clock_and_timestamps",
    "own_uars",
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_program("methods", tmp_path_factory.mktemp("programs"), "-lmlx5")


@pytest.fixture(scope="module")
def connectx():
    with watched_fabric(adapter="connectx") as fabric:
        yield fabric.node("node1").environment()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_connectx_behaves_as_the_card(connectx, program, scenario):
    run(program, scenario, env=connectx)


def test_a_region_that_moves_counts_against_the_memlock_limit(program):
    softhca("run", "--adapter", "connectx", "--memlock", 16 * PAGESIZE, "--", program, "locked_memory")


@pytest.mark.slow
def test_with_the_newest_rdma_core(connectx, program, newest):
    for scenario in SCENARIOS:
        run(program, scenario, env=connectx | {"LD_LIBRARY_PATH": str(newest / "lib")})


@pytest.mark.slow
def test_a_port_reports_xdr_to_a_library_that_knows_it(newest):
    topology = ROOT / "tests/topologies/xdr.topo"
    printed = softhca("run", "--topology", topology, "--", newest / "bin/ibv_devinfo", "-v").stdout
    assert re.search(r"active_speed:\s+200.0 Gbps \(256\)", printed)
