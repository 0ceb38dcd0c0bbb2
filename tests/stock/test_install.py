"""Installations outside the checkout."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from harness import ROOT, run
from pingpongs import assert_verified

import softhca

IS_COMPILED = "import softhca.transport.requester as module; print(module.__file__.endswith('.so'))"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_runs_stock_programs_on_the_compiled_engine(pingpong, tmp_path, source):
    (package,) = (ROOT / "build/wheel").glob("softhca-*.whl") if source == "wheel" else [f"git+file://{ROOT}"]
    programs = tmp_path / "a venv/bin"
    run(sys.executable, "-m", "venv", programs.parent)
    run(programs / "pip", "install", package, cwd=tmp_path, timeout=550, env=os.environ | {"CFLAGS": "-O0"})
    assert run(programs / "python", "-c", IS_COMPILED, cwd=tmp_path).stdout == "True\n"
    assert "PORT_ACTIVE" in run(programs / "softhca", "run", "--", "ibv_devinfo", "-v", cwd=tmp_path).stdout
    for command in ("rc -e", "rc -N", "uc", "ud", "srq"):
        result = run(programs / "softhca", "pair", "--", *pingpong(*command.split()), cwd=tmp_path)
        assert_verified(result.stdout)


def test_stock_programs_run_on_the_interpreted_hot_modules(pingpong, tmp_path):
    """`make quick` runs the engine's tests on them."""
    package = shutil.copytree(Path(softhca.__file__).parent, tmp_path / "softhca")
    for compiled in package.rglob("*.so"):
        if compiled.with_name(compiled.name.partition(".")[0] + ".py").exists():
            compiled.unlink()
    interpreted = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    assert run(sys.executable, "-c", IS_COMPILED, **interpreted).stdout == "False\n"
    assert_verified(run(sys.executable, "-m", "softhca", "pair", "--", *pingpong("rc"), **interpreted).stdout)
