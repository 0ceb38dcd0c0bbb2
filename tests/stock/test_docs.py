"""Runs each block of commands in the README and the manual, as a user would paste it."""

import os
import re
import shlex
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
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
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


TOUR = re.findall(r"^```sh\n(.*?)^```(.*?)(?=^```sh|\Z)", (ROOT / "docs/tour.md").read_text(), re.M | re.S)


def without_random_numbers(line):
    return re.sub(r"0x[\da-f]{4,}|(?<=port )\d{5}|(?<= 127\.)\d+", "N", line)


@pytest.mark.parametrize(("command", "text"), TOUR, ids=range(len(TOUR)))
def test_the_tour_shows_lines_that_its_commands_print(command, text):
    printed = softhca(*shlex.split(command)[1:]).stderr
    real = re.sub(r"softhca: |(?<=: )softhca0: ", "", printed).splitlines()
    shown = "".join(re.findall(r"^```text\n(.*?)^```", text, re.M | re.S)).splitlines()
    assert shown
    assert set(map(without_random_numbers, shown)) - set(map(without_random_numbers, real)) == set()


@pytest.mark.parametrize("page", ["tour", "architecture"])
def test_the_files_and_methods_that_a_guide_to_the_code_names_exist(page):
    text = (ROOT / f"docs/{page}.md").read_text()
    files = [path for top in ("src", "shim", "native", "tests", "tools") for path in (ROOT / top).rglob("*")]
    files.append(ROOT / "setup.py")
    named = re.findall(r"`([\w/]+\.(?:py|c|pxi))`", text)
    assert named
    assert [name for name in named if not any(path.match(name) for path in files)] == []
    code = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    for owner, method in re.findall(r"`([A-Z]\w+)\.([a-z_]+)`", text):
        assert re.search(rf"^class {owner}\b.*\n(?:(?: .*)?\n)*?    def {method}\(", code, re.M), (
            owner,
            method,
        )
