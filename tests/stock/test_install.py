"""Installations outside the checkout."""

import os
import re
import shutil
import sys
from pathlib import Path

import conda
import pytest
from harness import PATIENCE, ROOT, run
from pingpongs import assert_verified

import softhca

BUILD_SECONDS = 600
IS_COMPILED = "import softhca.transport.requester as module; print(module.__file__.endswith('.so'))"


def install_and_check(python, wheel, pingpong, folder):
    programs = folder / "a venv/bin"
    run(python, "-m", "venv", programs.parent)
    without_compiler = os.environ | {"PATH": str(programs)}
    run(programs / "pip", "install", wheel, cwd=folder, env=without_compiler)
    assert run(programs / "python", "-c", IS_COMPILED, cwd=folder).stdout == "True\n"

    def installed(*arguments):
        return run(programs / "softhca", *arguments, cwd=folder).stdout

    assert "MISSING" not in installed("doctor")
    assert "PORT_ACTIVE" in installed("run", "--", "ibv_devinfo", "-v")
    assert installed("run", "--", "ssh", "node2", "hostname") == "node2\n"
    for command in ("rc -e", "rc -N", "uc", "ud", "srq"):
        assert_verified(installed("pair", "--", *pingpong(*command.split())))
    assert_verified(installed("pair", "--adapter", "connectx,infinihost", "--", *pingpong("rc", "-e")))


def test_an_installed_copy_runs_stock_programs_on_the_compiled_engine(pingpong, tmp_path):
    (wheel,) = (ROOT / "build/wheel").glob("softhca-*.whl")
    install_and_check(sys.executable, wheel, pingpong, tmp_path)


@pytest.fixture(scope="module")
def manylinux_wheel(tmp_path_factory):
    """pip builds it from a clean copy of the source, in isolation, as it does for `pip install .`."""
    folder = tmp_path_factory.mktemp("dist")
    unoptimized = os.environ | {"CFLAGS": "-O0"}  # It compiles sooner.
    run(sys.executable, ROOT / "scripts/build_wheel.py", folder, env=unoptimized, timeout=BUILD_SECONDS)
    (wheel,) = folder.glob("softhca-*-manylinux_2_28_x86_64.whl")
    return wheel


@pytest.mark.slow
@pytest.mark.timeout(BUILD_SECONDS + PATIENCE)
def test_the_manylinux_wheel_works_under_this_machines_python(manylinux_wheel, pingpong, tmp_path):
    install_and_check(sys.executable, manylinux_wheel, pingpong, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(BUILD_SECONDS + PATIENCE)
def test_the_manylinux_wheel_works_under_condas_python(manylinux_wheel, pingpong, tmp_path):
    prefix = conda.install(tmp_path / "conda", "python {}.{}.*".format(*sys.version_info))
    install_and_check(prefix / "bin/python", manylinux_wheel, pingpong, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(BUILD_SECONDS + PATIENCE)
def test_the_manylinux_wheel_names_no_folder_to_load_libraries_from(manylinux_wheel, tmp_path):
    """Any user could make the build's temporary folder again, and put a library there."""
    shutil.unpack_archive(manylinux_wheel, tmp_path, "zip")
    entries = run("readelf", "--dynamic", *tmp_path.rglob("*.so")).stdout
    assert "(NEEDED)" in entries
    assert not re.search(r"\((RPATH|RUNPATH)\)", entries)


def test_stock_programs_run_on_the_interpreted_hot_modules(pingpong, tmp_path):
    """`make quick` runs the engine's tests on them."""
    package = shutil.copytree(Path(softhca.__file__).parent, tmp_path / "softhca")
    for compiled in package.rglob("*.so"):
        if compiled.with_name(compiled.name.partition(".")[0] + ".py").exists():
            compiled.unlink()
    interpreted = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    assert run(sys.executable, "-c", IS_COMPILED, **interpreted).stdout == "False\n"
    assert_verified(run(sys.executable, "-m", "softhca", "pair", "--", *pingpong("rc"), **interpreted).stdout)
