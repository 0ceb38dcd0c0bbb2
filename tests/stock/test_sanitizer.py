"""`--sanitize` on small programs that each make one mistake, and on their mended twins."""

import os
import re
import shutil
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from harness import (
    ADAPTERS,
    PROGRAMS,
    ROOT,
    SOFTHCA,
    compile_program,
    is_idle,
    run,
    softhca,
    wait_for,
    watched_fabric,
)

from softhca import Fabric, FabricError
from softhca.api.findings import FINDING_KINDS, SHOWN_FRAMES

RUNS = 20
HAS_FINDINGS = 123
KINDS = {
    "reuse": "buffer-changed",
    "extended_reuse": "buffer-changed",
    "free_early": "freed-in-use",
    "unmap_early": "freed-in-use",
    "free_a_receive": "freed-in-use",
    "deregister_early": "deregistered-in-use",
    "deregister_a_shared_receive": "deregistered-in-use",
    "stale_source": "stale-registration",
    "stale_target": "stale-registration",
    "stale_receive": "stale-registration",
    "stale_key": "stale-key",
    "mtu": "mtu-mismatch",
    "psn": "psn-mismatch",
    "qpn": "qpn-mismatch",
    "reads": "read-limit-mismatch",
    "write_too_soon": "peer-not-ready",
    "send_too_soon": "peer-not-ready",
    "never_signal": "unsignaled-queue",
    "long_inline": "inline-too-long",
    "extended_long_inline": "inline-too-long",
}
# An InfiniHost's provider has no ibv_wr functions.
CASES = [
    (one, name) for one in ADAPTERS for name in KINDS if not ("infinihost" in one and "extended" in name)
]


@pytest.fixture(scope="module")
def mistakes(tmp_path_factory):
    return compile_program("mistakes", tmp_path_factory.mktemp("mistakes"), "-g")


@pytest.fixture(scope="module")
def fabrics():
    """Gives the fabric with an adapter, with or without the sanitizer. Each is started once."""
    with ExitStack() as stack:
        yield cache(
            lambda adapter, **options: stack.enter_context(watched_fabric(adapter=adapter, **options))
        )


def marked_lines(name):
    """The line that the source marks for each role."""
    lines = enumerate((PROGRAMS / "mistakes.c").read_text().splitlines(), start=1)
    return {
        role: number for number, line in lines for role in re.findall(rf"\b{name}: ([\w ]+?)(?:,| \*/)", line)
    }


def repeat(fabric, program, *arguments, runs=RUNS):
    """Returns what the runs print, and their findings."""
    start = fabric.findings_so_far()
    script = f'for run in $(seq {runs}); do "$@" || exit; done'
    printed = run("sh", "-c", script, "sh", program, *arguments, env=fabric.node().environment()).stdout
    return printed, None if start is None else fabric.findings(start)


@pytest.mark.parametrize(("adapter", "name"), CASES)
def test_a_mistake_that_passes_otherwise_is_found_in_every_run_at_its_lines(fabrics, mistakes, adapter, name):
    repeat(fabrics(adapter), mistakes, name, "wrong", runs=1)
    fabric = fabrics(adapter, sanitize=True, quiet=True)
    assert repeat(fabric, mistakes, name, "mended", runs=2)[1] == []
    runs = RUNS // 4 if "infinihost" in adapter else RUNS
    (finding,) = repeat(fabric, mistakes, name, "wrong", runs=runs)[1]
    assert (finding.kind, finding.count) == (KINDS[name], runs)
    shown = {call.role: call.frames[:SHOWN_FRAMES] for call in finding.calls}
    assert marked_lines(name)
    for role, line in marked_lines(name).items():
        assert (str(PROGRAMS / "mistakes.c"), line) in [(frame.file, frame.line) for frame in shown[role]]


@pytest.mark.parametrize("name", ["look_at_a_read", "look_at_a_receive"])
def test_a_look_before_the_completion_sees_old_data(fabrics, mistakes, adapter, name):
    assert repeat(fabrics(adapter, sanitize=True, quiet=True), mistakes, name, "wrong") == (
        "old\n" * RUNS,
        [],
    )


def test_what_only_resembles_a_mistake_is_clean(fabrics, mistakes, adapter):
    assert repeat(fabrics(adapter, sanitize=True, quiet=True), mistakes, "near_misses", "mended")[1] == []


def test_every_kind_is_tested_and_documented():
    manual = (ROOT / "docs/sanitizer.md").read_text()
    assert (
        set(KINDS.values())
        == set(FINDING_KINDS)
        == set(re.findall(r"^\| `([a-z]+-[a-z-]+)` \|", manual, re.M))
    )


def test_a_buffer_that_changes_while_the_peer_has_no_receive_is_found(fabrics, mistakes, adapter):
    (finding,) = repeat(
        fabrics(adapter, sanitize=True, quiet=True), mistakes, "reuse_during_retries", "wrong", runs=1
    )[1]
    assert finding.kind == "buffer-changed"


def test_a_buffer_that_changes_after_only_its_ack_was_lost_is_clean(mistakes):
    result = softhca(
        "run",
        "--sanitize",
        "--fault",
        "drop=RC_ACKNOWLEDGE:1",
        "--devices",
        2,
        "--trace=retry",
        "--",
        mistakes,
        "reuse_after_arrival",
        "mended",
    )
    assert "sends again" in result.stderr


def test_a_forked_child_is_checked_too(fabrics, mistakes):
    (finding,) = repeat(
        fabrics("soft", sanitize=True, quiet=True), mistakes, "reuse_in_a_child", "wrong", runs=2
    )[1]
    assert (finding.kind, finding.count) == ("buffer-changed", 2)


def test_programs_that_have_ended_leave_nothing_in_the_daemon(mistakes, adapter):
    with watched_fabric(adapter=adapter, sanitize=True, quiet=True) as fabric:
        for name in ("stale_key", "free_a_receive", "leave_registered"):
            repeat(fabric, mistakes, name, "wrong", runs=1)
        wait_for(lambda: "softhca-device" not in Path(f"/proc/{fabric.pid}/maps").read_text())
        wait_for(lambda: is_idle(fabric))


# What users see


def thrice(*command):
    return ["sh", "-c", '"$@"; "$@"; "$@"', "sh", *command]


def test_a_finding_is_printed_once_with_its_count_and_gives_status_123(mistakes):
    lines = softhca(
        "run", "--sanitize", "--quiet", "--", *thrice(mistakes, "free_early", "wrong"), status=HAS_FINDINGS
    ).stderr.splitlines()
    assert re.fullmatch(
        r"softhca: node1: process \d+: freed-in-use: QP 0x110: the buffer of RDMA_WRITE .*", lines[0]
    )
    place = rf"in free_early at \S*mistakes.c:{marked_lines('free_early')['freed']}"
    assert re.fullmatch(rf"softhca:   freed {place}", lines[1])
    assert [line.split(",")[0] for line in lines[-3:-1]] == [
        "softhca:   On hardware",
        "softhca:   To mend it",
    ]
    assert re.fullmatch(rf"softhca: finding 1 of 1: freed-in-use {place} \(3 times\)", lines[-1])
    assert sum("process" in line for line in lines) == 1


def test_the_status_of_a_program_that_fails_stays(mistakes):
    result = softhca("run", "--sanitize", "--", "sh", "-c", '"$0" reuse wrong; exit 7', mistakes, status=7)
    assert "buffer-changed" in result.stderr


def test_what_is_left_registered_is_summed_up_and_is_no_finding(mistakes, adapter):
    lines = softhca(
        "run", "--sanitize", "--adapter", adapter, "--", mistakes, "leave_registered", "wrong"
    ).stderr.splitlines()
    assert re.fullmatch(
        r"softhca: node1: process \d+ has left 3 regions registered, with 192 bytes", lines[0]
    )
    assert lines[1].startswith("softhca:   3 registered in expose at ")
    assert lines[-1].endswith(f"mistakes.c:{marked_lines('leave_registered')['registered']}")


@pytest.mark.parametrize(
    ("suppression", "status"),
    [
        ("freed-in-use", 0),
        ("freed-in-use:free_early", 0),
        (" Freed-In-Use : run_sc* ", 0),
        ("freed-in-use:mistakes", 0),
        ("freed-in-use:free", HAS_FINDINGS),
        ("buffer-changed:free_early", HAS_FINDINGS),
    ],
)
def test_a_finding_can_be_suppressed_by_kind_and_function(mistakes, suppression, status):
    options = ("--sanitize", "--suppress", "stale-key", "--suppress", suppression)
    result = softhca("run", *options, "--", mistakes, "free_early", "wrong", status=status)
    assert bool(result.stderr) == bool(status)


def test_wrong_uses_get_one_line():
    for options, line in (
        (["--sanitize", "--suppress", "leak"], "--suppress has 'leak', expected one of buffer-changed, "),
        (["--suppress", "stale-key"], "--suppress needs --sanitize"),
    ):
        (printed,) = softhca("run", *options, "--", "true", status=125).stderr.splitlines()
        assert printed.startswith(f"softhca: {line}")
    with Fabric() as fabric, pytest.raises(FabricError, match="start it with sanitize=True"):
        fabric.findings()


def test_without_a_symbolizer_a_finding_has_the_module_and_an_offset_that_leads_to_the_line(
    mistakes, tmp_path
):
    bare = os.environ | {"PATH": str(tmp_path)}
    printed = softhca(
        "run", "--sanitize", "--", mistakes, "free_early", "wrong", env=bare, status=HAS_FINDINGS
    ).stderr
    offset = re.search(rf"^softhca:   freed at {mistakes}\+(0x\w+)$", printed, re.M)[1]
    assert (
        f"mistakes.c:{marked_lines('free_early')['freed']}" in run("addr2line", "-e", mistakes, offset).stdout
    )


@pytest.mark.parametrize(
    ("flags", "place"),
    [
        (["-g", "-O0", "-no-pie"], r"in post at \S*ends.h:\d+"),
        (["-O0"], r"in post at \S*/a \?b/mistakes\+0x\w+"),
        (["-O0", "-s", "-rdynamic"], r"at \S*/a \?b/mistakes\+0x\w+"),
    ],
    ids=["fixed address", "no debug information", "stripped"],
)
def test_a_finding_says_no_more_about_a_place_than_the_program_does(flags, place, tmp_path):
    (folder := tmp_path / "a \x1bb").mkdir()
    program = compile_program("mistakes", folder, *flags)
    printed = softhca("run", "--sanitize", "--", program, "reuse", "wrong", status=HAS_FINDINGS).stderr
    assert re.fullmatch(f"softhca:   posted {place}", printed.splitlines()[1])


def test_a_command_that_joins_a_fabric_reports_only_its_own_findings(fabrics, mistakes):
    fabric = fabrics("soft", sanitize=True, quiet=True)
    repeat(fabric, mistakes, "mtu", "wrong", runs=1)
    pair = [
        SOFTHCA,
        "pair",
        "--",
        "sh",
        "-c",
        '"$0" reuse $1; shift; exec ibv_rc_pingpong -n 1 "$@"',
        mistakes,
    ]
    assert run(*pair, "mended", env=fabric.node().environment()).stderr == ""
    printed = run(*pair, "wrong", env=fabric.node().environment(), status=HAS_FINDINGS).stderr
    assert ("changed before the adapter had sent it" in printed, "mtu-mismatch" in printed) == (True, False)


USERS_TESTS = """
import pytest

@pytest.mark.parametrize("form", ["wrong", "mended"])
def test_it(fabric, form):
    fabric.node().run([{program!r}, "reuse", form], check=True)
"""


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_finding_fails_the_test_that_has_caused_it(mistakes, is_joined, tmp_path):
    marker = "" if is_joined else "pytestmark = pytest.mark.fabric(sanitize=True)"
    (tmp_path / "test_it.py").write_text(USERS_TESTS.format(program=str(mistakes)) + marker)
    command = [SOFTHCA, "run", "--sanitize", "--"] * is_joined + [sys.executable, "-m", "pytest", "-rf"]
    printed = run(*command, "-p", "no:cacheprovider", cwd=tmp_path, status=1).stdout
    assert re.search(r"FAILED test_it.py::test_it\[wrong\].* 1 failed, 1 passed", printed, re.DOTALL)
    assert f"mistakes.c:{marked_lines('reuse')['posted']}" in printed


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("reuse_buffer", "buffer-changed"),
        ("stale_registration", "stale-registration"),
        ("mtu_mismatch", "mtu-mismatch"),
    ],
)
def test_the_examples_pass_without_the_option_and_are_clean_once_mended(name, kind, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    run(
        "gcc",
        "-g",
        "-Wall",
        "-Wextra",
        "-Werror",
        f"examples/{name}.c",
        "-libverbs",
        "-o",
        name,
        cwd=tmp_path,
    )
    softhca("run", "--", f"./{name}", cwd=tmp_path)
    assert softhca("run", "--sanitize", "--", f"./{name}", "mended", cwd=tmp_path).stderr == ""
    printed = softhca("run", "--sanitize", "--", f"./{name}", cwd=tmp_path, status=HAS_FINDINGS).stderr
    assert f"finding 1 of 1: {kind} in " in printed
    manual = (ROOT / "README.md").read_text() + (ROOT / "docs/sanitizer.md").read_text()
    for shown in re.findall(
        rf"^```text\n(softhca: node1: process \d+: {kind}: .*?)^```", manual, re.M | re.S
    ):
        assert without_addresses(shown) == without_addresses(printed)


def without_addresses(text):
    return re.sub(r"process \d+|0x[\da-f]{8,}", "N", text)
