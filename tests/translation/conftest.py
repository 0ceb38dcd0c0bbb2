import shutil
from textwrap import dedent

import pytest
from harness import ROOT

from tools.project import Project
from tools.staging import translate


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """Translates a package of the given hot modules, and returns the source and the .pxd of the last one."""
    monkeypatch.chdir(tmp_path)
    package = tmp_path / "src/softhca"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    shutil.copy(ROOT / "src/softhca/native.pyi", package)
    shutil.copy(ROOT / "src/softhca/wire/layout.py", package)

    def translate_modules(**texts):
        for name, text in texts.items():
            (package / f"{name}.py").write_text(dedent(text).lstrip("\n"))
        hot = [f"softhca.{name}" for name in texts]
        staged = translate(
            Project(package.parent.relative_to(tmp_path), ROOT / "native", hot), tmp_path / "stage"
        )
        source = staged[hot[-1]]
        return source.read_text(), source.with_suffix(".pxd").read_text()

    return translate_modules
