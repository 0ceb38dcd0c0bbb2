"""The rewriting of layouts' fields in hot modules must keep their meaning."""

import importlib
from pathlib import Path

import pytest

from softhca import native
from softhca.wire.mad import Smp

ROOT = Path(__file__).parents[2]
HEAD = "from softhca.wire.mad import PortInfo, Smp\n"


@pytest.fixture
def staged(monkeypatch):
    """Gives a function's text as Cython would get it, and the function as written and as rewritten."""
    monkeypatch.syspath_prepend(ROOT)
    project = importlib.import_module("tools.project")
    layout_access = importlib.import_module("tools.layout_access")

    def stage(source):
        module = project.Module(
            project.Project(ROOT / "src", ROOT / "native", []), "softhca.sample", HEAD + source
        )
        text = layout_access.rewrite_layout_access(module)
        assert text.count("\n") == module.text.count("\n")
        written, rewritten = {}, {"new_layout": native.new_layout, "view_layout": native.view_layout}
        exec(module.text, written)
        exec(text, rewritten)
        return text, written["sample"], rewritten["sample"]

    return stage


def test_fields_are_read_and_written_by_direct_calls(staged):
    text, written, rewritten = staged("""
def sample(smp: Smp):
    info = PortInfo.at(smp, 64)
    info.lid = (
        smp.hop_count + smp.method
    )  # a comment
    copy = Smp()
    copy.m_key = smp.transaction
    return bytes(smp), bytes(copy), type(copy), type(info)
""")
    for call in ("Smp.method.read(smp)", "Smp.transaction.read64(smp)", "PortInfo.lid.write(info, "):
        assert call in text
    assert "view_layout(PortInfo, PortInfo.SIZE, smp, 64)" in text
    assert "new_layout(Smp, Smp.SIZE)" in text
    values = {"method": 2, "hop_count": 5, "transaction": 2**64 - 1}
    assert rewritten(Smp(**values)) == written(Smp(**values))


def test_a_value_that_does_not_fit_its_field_is_still_refused(staged):
    text, _, rewritten = staged("def sample(smp: Smp):\n    smp.method = 256\n")
    assert "Smp.method.write(smp, 256)" in text
    with pytest.raises(OverflowError, match="does not fit 8 bits"):
        rewritten(Smp())


@pytest.mark.parametrize(
    "body",
    [
        "return smp.payload",
        "smp.method += 1",
        "smp.method, smp.status = 1, 2",
        "return f'{smp.method}'",
        "return [smp.method for smp in others]",
        "return lambda smp: smp.method",
        "smp = others[0]; return smp.method",
    ],
)
def test_other_uses_are_left_to_the_descriptor(staged, body):
    source = f"def sample(smp: Smp, others):\n    {body}\n"
    assert staged(source)[0] == HEAD + source
