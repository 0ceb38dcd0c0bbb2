"""A command replaces only a file of the kind that it writes."""

import os
import shutil
from pathlib import Path

import pytest
from harness import run, softhca

from softhca import Fabric, FabricError


@pytest.mark.parametrize("is_link", [False, True])
def test_a_forgotten_name_does_not_cost_the_program(tmp_path, is_link):
    program = Path(shutil.copy("/bin/true", tmp_path / "mytest"))
    (tmp_path / "link").symlink_to(program)
    target = tmp_path / "link" if is_link else program
    (line,) = softhca("run", "--capture", target, "argument", status=125).stderr.splitlines()
    assert "is not a capture" in line
    assert program.read_bytes() == Path("/bin/true").read_bytes()


@pytest.mark.parametrize("mode", [0o600, 0o200])
def test_the_api_keeps_a_file_that_is_no_capture_or_cannot_be_read(tmp_path, mode):
    notes = tmp_path / "notes.pcap"
    notes.write_text("my notes")
    notes.chmod(mode)
    with pytest.raises(FabricError, match="a capture"), Fabric(capture=notes):
        pass
    notes.chmod(0o600)
    assert notes.read_text() == "my notes"


@pytest.mark.parametrize("form", ["empty", "ours", "pcap", "pcapng"])
def test_an_earlier_capture_is_replaced(tmp_path, form):
    first, second = tmp_path / "first", tmp_path / "second"
    softhca("run", "--capture", first, "--", "smpquery", "nodeinfo", 2)
    if form.startswith("pcap"):
        run("tshark", "-r", first, "-F", form, "-w", second)
    else:
        second.write_bytes(first.read_bytes() if form == "ours" else b"")
    assert run("tshark", "-r", first).stdout
    softhca("run", "--capture", second, "--", "true")
    assert (second.stat().st_size > 0, run("tshark", "-r", second).stdout) == (True, "")


def test_a_capture_goes_to_no_terminal():
    ours, theirs = os.openpty()
    with open(ours), open(theirs):
        refused = softhca("run", "--capture", os.ttyname(theirs), "--", "true", status=125)
    assert "terminal" in refused.stderr


@pytest.mark.parametrize("suffix", ["svg", "png", "dot"])
def test_a_picture_replaces_only_a_picture(tmp_path, suffix):
    picture = tmp_path / f"net.{suffix}"
    softhca("draw", "--nodes", 2, picture)
    small = picture.read_bytes()
    softhca("draw", "--nodes", 3, picture)
    assert picture.read_bytes() != small
    picture.write_text(topology := 'Hca 1 "graph"\n')
    (line,) = softhca("draw", "--topology", picture, picture, status=125).stderr.splitlines()
    assert ("exists and is not" in line, picture.read_text()) == (True, topology)
