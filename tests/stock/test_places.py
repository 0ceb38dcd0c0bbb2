"""Where softhca must work: as a container's root, under a long TMPDIR, and with today's rdma-core."""

import asyncio
import os
import re

import pytest
import rattler
from harness import PROGRAMS, SOFTHCA, run, serve_and_call, softhca

NEWEST = 65


def test_as_root_without_cap_sys_ptrace(adapter):
    root = ["unshare", "--map-root-user", "setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"]
    assert "ptrace" not in run(*root, "setpriv", "--dump", "--dump").stdout
    result = run(*root, SOFTHCA, "pair", "--adapter", adapter, "--", "ibv_rc_pingpong", "-c")
    assert (result.stdout.count("1000 iters in"), result.stderr) == (2, "")


def with_tmpdir(folder, length):
    while (missing := length - len(str(folder))) > 1:
        folder /= ("a long name " * 20)[: min(missing - 1, 200)]
    folder.mkdir(parents=True)
    return os.environ | {"TMPDIR": str(folder)}


def test_under_a_very_long_tmpdir_with_spaces(tmp_path):
    environment = with_tmpdir(tmp_path, 3800)
    assert "iters" in softhca("pair", "--sm", "opensm", "--", "ibv_rc_pingpong", env=environment).stdout


def test_a_tmpdir_that_leaves_no_room_gets_one_line(tmp_path):
    (line,) = softhca("run", "--", "true", env=with_tmpdir(tmp_path, 4000), status=125).stderr.splitlines()
    assert "TMPDIR has" in line


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    """conda-forge's build. Its programs find its libraries by themselves."""

    async def install():
        machine = rattler.VirtualPackage.detect()
        packages = await rattler.solve(["conda-forge"], [f"rdma-core {NEWEST}.*"], virtual_packages=machine)
        await rattler.install(packages, prefix, show_progress=False)

    prefix = tmp_path_factory.mktemp("rdma-core")
    asyncio.run(install())
    return prefix


def test_with_the_newest_rdma_core(shared_fabric, newest, tmp_path):
    first, second = shared_fabric.nodes
    loaded = run(newest / "bin/ibv_devinfo", env=first.environment() | {"LD_DEBUG": "files"})
    assert "PORT_ACTIVE" in loaded.stdout
    assert re.search(rf"calling init: .*lib(rxe|mthca)-rdmav{NEWEST}", loaded.stderr)
    for service in ("rc", "uc", "ud", "srq"):
        program = newest / f"bin/ibv_{service}_pingpong"
        printed = softhca("pair", "--", program, "-c", "-e", "-n", 100, env=first.environment()).stdout
        assert (printed.count("100 iters in"), "invalid data" in printed) == (2, False)
    rping = [str(newest / "bin/rping"), "-V", "-C", "3"]
    _, called = serve_and_call((first, [*rping, "-s"]), (second, [*rping, "-c", "-v", "-a", first.address]))
    assert called.count("ping data") == 3
    for tool in ("ibnetdiscover", "saquery", "iblinkinfo"):
        assert "node2" in run(newest / "sbin" / tool, env=first.environment()).stdout
    run("gcc", PROGRAMS / "threads.c", "-libverbs", "-o", tmp_path / "threads")
    checked = run(tmp_path / "threads", env=first.environment() | {"LD_LIBRARY_PATH": str(newest / "lib")})
    assert checked.stdout == "10000 writes arrived\n"
