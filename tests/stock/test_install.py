"""Installations outside the checkout."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from harness import ROOT, run

import softhca

IS_COMPILED = "import softhca.transport.requester as module; print(module.__file__.endswith('.so'))"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_stock_programs_on_the_compiled_engine(tmp_path, source):
    (package,) = (ROOT / "build/wheel").glob("softhca-*.whl") if source == "wheel" else [f"git+file://{ROOT}"]
    programs = tmp_path / "a venv/bin"
    run(sys.executable, "-m", "venv", programs.parent)
    run(programs / "pip", "install", package, cwd=tmp_path, timeout=550, env=os.environ | {"CFLAGS": "-O0"})
    assert run(programs / "python", "-c", IS_COMPILED, cwd=tmp_path).stdout == "True\n"
    assert "PORT_ACTIVE" in run(programs / "softhca", "run", "--", "ibv_devinfo", "-v", cwd=tmp_path).stdout
    for command in ("rc -e", "rc -N", "uc", "ud", "srq"):
        service, *options = command.split()
        result = run(
            programs / "softhca", "pair", "--", f"ibv_{service}_pingpong", "-c", *options, cwd=tmp_path
        )
        assert result.stdout.count("1000 iters in") == 2


@pytest.mark.timeout(300)
def test_the_hot_modules_behave_the_same_when_interpreted(tmp_path):
    package = shutil.copytree(Path(softhca.__file__).parent, tmp_path / "softhca")
    for compiled in package.rglob("*.so"):
        if compiled.with_name(compiled.name.partition(".")[0] + ".py").exists():
            compiled.unlink()
    interpreted = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}, "timeout": 280}
    assert run(sys.executable, "-c", IS_COMPILED, **interpreted).stdout == "False\n"
    options = ("-qx", "-p", "no:cacheprovider", "-k", "not random and not reader")
    run(sys.executable, "-m", "pytest", *options, ROOT / "tests/engine", **interpreted)
    assert (
        "iters" in run(sys.executable, "-m", "softhca", "pair", "--", "ibv_rc_pingpong", **interpreted).stdout
    )
