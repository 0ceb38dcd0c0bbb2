"""Compiles the modules in sample/ as setup.py would, and compares what they do with the interpreted ones."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import ROOT, run

from softhca import native
from tools.project import Project
from tools.staging import DIRECTIVES, translate

pytestmark = pytest.mark.compiles

SAMPLE = Path(__file__).with_name("sample")
HOT = ["softhca.sample_base", "softhca.sample_leaf"]


def make_package(folder):
    """A package with the sample, and with those parts of the real one that the sample imports."""
    package = folder / "softhca"
    (package / "wire").mkdir(parents=True)
    for name in ("native.pyi", "wire/layout.py"):
        shutil.copy(ROOT / "src/softhca" / name, package / name)
    for path in (native.__file__, *SAMPLE.glob("sample_*.py")):
        shutil.copy(path, package)
    (package / "__init__.py").touch()
    return folder


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    return make_package(tmp_path_factory.mktemp("interpreted"))


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder, stage = make_package(tmp_path_factory.mktemp("compiled")), tmp_path_factory.mktemp("stage")
    staged = translate(Project(folder, ROOT / "native", HOT), stage)
    directives = [f"-X{name}={value}" for name, value in DIRECTIVES.items()]
    flags = ["-shared", "-fPIC", "-Werror", f"-I{sysconfig.get_path('include')}"]
    for source in map(staged.get, HOT):
        run(sys.executable, "-m", "cython", *directives, "-I", stage, source)
        run("gcc", *flags, source.with_suffix(".c"), "-o", folder / f"softhca/{source.stem}.so")
        (folder / "softhca" / source.name).unlink()
    return folder


def python(folder, *arguments, **options):
    return run(sys.executable, "-B", *arguments, env=os.environ | {"PYTHONPATH": str(folder)}, **options)


def test_compiled_code_does_what_interpreted_code_does(compiled, interpreted):
    expected = python(interpreted, SAMPLE / "observe.py").stdout.splitlines()
    assert expected[0] == "override in Python 1101"
    assert python(compiled, SAMPLE / "observe.py").stdout.splitlines() == expected


def test_a_compiled_final_class_cannot_be_derived_from(compiled):
    script = "from softhca.sample_leaf import Doubler\nclass Mine(Doubler): ..."
    assert "is not an acceptable base type" in python(compiled, "-c", script, status=1).stderr
