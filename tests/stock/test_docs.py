"""Runs each block of commands in the README and the manual, as a user would paste it."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from harness import PATIENCE, PROGRAMS, ROOT, run, softhca

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    f"{page.stem}-{number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S))
}
LEFT_OUT = re.compile(r"^make (quick|test)\b.*", re.MULTILINE)  # these commands run the tests themselves
MAKE = f'make() {{ command make -C "{ROOT}" "$@"; }}\n'


def with_marks(name):
    needs_a_guest = "softhca vm" in BLOCKS[name][1]
    return pytest.param(name, marks=[pytest.mark.slow] if needs_a_guest else [])


@pytest.mark.parametrize("name", list(map(with_marks, BLOCKS)))
def test_a_block_succeeds(name, tmp_path):
    language, text = BLOCKS[name]
    (tmp_path / "examples").mkdir()
    shutil.copy(ROOT / "examples/test_ibverbs.py", tmp_path / "examples")
    if "./program" in text:
        run("mpicc", "-o", tmp_path / "program", PROGRAMS / "allreduce.c")
    script = MAKE + LEFT_OUT.sub("", text)
    command = ["bash", "-ec", script] if language == "sh" else [sys.executable, "-c", text]
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",  # an ordinary user's, on Debian
        "XDG_RUNTIME_DIR": str(tmp_path),
    }
    with open(tmp_path / "printed", "w+") as printed:
        streams = {"stdin": subprocess.DEVNULL, "stdout": printed, "stderr": printed}
        block = subprocess.Popen(command, cwd=tmp_path, env=environment, process_group=0, **streams)
        try:
            status = block.wait(PATIENCE)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(block.pid, signal.SIGTERM)
            softhca("down", env=environment, status=None)
    output = (tmp_path / "printed").read_text(errors="replace")
    assert (status, "internal error" in output) == (0, False), output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
