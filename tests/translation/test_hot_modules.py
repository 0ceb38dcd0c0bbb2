"""The project's own hot modules. These checks need no compiler, so `make quick` runs them."""

import ast
import tomllib

import pytest
from harness import ROOT

from softhca.fabric.switch import Switch
from softhca.wire.burst import Burst
from softhca.wire.opcodes import OPCODES
from tools.project import Project
from tools.staging import translate


@pytest.fixture(scope="module")
def project():
    hot = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["softhca"]["compiled"]
    return Project(ROOT / "src", ROOT / "native", hot)


def test_every_hot_module_can_be_translated(project, tmp_path):
    assert set(translate(project, tmp_path)) == {"softhca.native", *project.hot}


def test_a_compiled_class_is_final_exactly_if_nothing_derives_from_it(project):
    """A final class's methods are called directly. Those of any other first look for an override in Python.

    mypy does not read the tests and the examples, so it would not notice if they derived from a final class.
    """
    paths = (path for folder in ("src", "tests", "examples") for path in (ROOT / folder).rglob("*.py"))
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    classes = (node for node in nodes if isinstance(node, ast.ClassDef))
    bases = {
        ast.unparse(base).partition("[")[0].rpartition(".")[2] for node in classes for base in node.bases
    }
    compiled = [kind for name in project.hot for kind in project.module(name).compiled_classes]
    assert [kind.name for kind in compiled if kind.is_final and kind.name in bases] == []
    assert [kind.name for kind in compiled if not kind.is_final and kind.name not in bases] == []


def test_a_method_of_a_subclass_in_python_is_called_from_a_hot_module():
    """`make test` runs this on the compiled Switch."""
    forwarded = []

    class RecordingSwitch(Switch):
        def forward(self, burst, port):
            forwarded.append((burst, port.number))

    switch, opcode = RecordingSwitch(1, "switch", 2), next(iter(OPCODES.values()))
    burst = Burst(opcode, opcode)
    burst.dlid = 5
    switch.receive(burst, switch.ports[1])
    assert forwarded == [(burst, 1)]
