"""`--sanitize` on small programs that each make one mistake, and on their mended twins."""

import re
from contextlib import ExitStack
from functools import cache

import pytest
from harness import ADAPTERS, PROGRAMS, compile_program, run, watched_fabric

from softhca.api.findings import SHOWN_FRAMES

RUNS = 20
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
    (finding,) = repeat(fabric, mistakes, name, "wrong")[1]
    assert (finding.kind, finding.times) == (KINDS[name], RUNS)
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
