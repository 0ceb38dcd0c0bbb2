"""`--awkward`: each kind fails a wrong program of programs/awkward.c, and spares its mended twin."""

import re
import sys
from contextlib import ExitStack
from functools import lru_cache, partial

import pytest
from harness import (
    ADAPTERS,
    PROGRAMS,
    compile_program,
    mpirun,
    run,
    serve_and_call,
    softhca,
    together,
    verified_bytes,
    verify,
    wait_for,
    watched_fabric,
)
from pingpongs import assert_verified, fi_pingpong

DIRECT = ["soft", "connectx"]
# For each kind, its wrong programs, the adapters on which it fails them, and a part of the check that fails.
WRONG = {
    "large-numbers": [
        ("keeps_a_qp_number_in_16_bits", ADAPTERS, "wc.qp_num == kept"),
        ("takes_a_negative_key_for_an_error", ADAPTERS, "remote->rkey"),
        ("takes_a_negative_lid_for_an_error", ADAPTERS, "lid_of"),
    ],
    "strict-arming": [("sleeps_without_polling_after_the_arming", ADAPTERS, "has_event")],
    "empty-events": [("expects_an_entry_for_each_event", ADAPTERS, "has_entry")],
    "late-completions": [("polls_once_after_some_other_call", ADAPTERS, "has_entry")],
    "unordered-cqs": [("expects_the_receive_once_the_send_is_complete", ADAPTERS, "has_entry")],
    "overtaking-writes": [("overwrites_what_it_is_reading", ADAPTERS, "is_all")],
    "relaxed-ordering": [
        ("watches_the_last_byte", DIRECT, "is_all"),
        ("watches_the_last_byte_of_a_receive", DIRECT, "is_all"),
        ("watches_a_flag_that_follows_the_data", DIRECT, "is_all"),
    ],
    "exact-sizes": [
        ("posts_more_sends_than_it_asked_for", ["soft"], "ibv_post_send"),
        ("posts_more_receives_than_it_asked_for", ["soft"], "ibv_post_recv"),
        ("posts_more_shared_receives_than_it_asked_for", ["soft"], "ibv_post_srq_recv"),
        ("leaves_more_entries_than_it_asked_for", ["soft"], "has_entry"),
        ("sends_more_inline_than_it_asked_for", ["soft", "infinihost", "infinihost-tavor"], "ibv_post_send"),
    ],
    "cm-races": [
        ("lets_its_client_connect_before_it_listens", ADAPTERS, "CONNECT_REQUEST"),
        ("expects_the_event_of_an_id_that_it_destroys", ADAPTERS, "EAGAIN"),
    ],
}
CASES = [
    pytest.param(kind, case, adapter, check, id=f"{kind}-{case}-{adapter}")
    for kind, cases in WRONG.items()
    for case, adapters, check in cases
    for adapter in adapters
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_program("awkward", tmp_path_factory.mktemp("awkward"))


@pytest.fixture(scope="module")
def environment():
    """A function that gives the environment of a node. Its fabric has every adapter.

    An awkward fabric lasts until a test asks for other kinds.
    """
    start = partial(watched_fabric, nodes=len(ADAPTERS), adapter=",".join(ADAPTERS))
    with start() as plain, ExitStack() as latest:

        @lru_cache(maxsize=1)
        def awkward(kinds):
            latest.close()
            return latest.enter_context(start(awkward=kinds))

        def environment(adapter, kinds):
            fabric = awkward(kinds) if kinds else plain
            return fabric.node(f"node{ADAPTERS.index(adapter) + 1}").environment()

        yield environment


@pytest.mark.parametrize(("kind", "case", "adapter", "check"), CASES)
def test_a_kind_fails_a_wrong_program_and_spares_its_twin(program, environment, kind, case, adapter, check):
    run(program, case, env=environment(adapter, False))
    assert check in run(program, case, env=environment(adapter, kind), status=1).stderr
    run(program, case, "mended", env=environment(adapter, kind))


@pytest.mark.parametrize("case", ["races_with_the_arming", "destroys_qps_whose_completions_are_due"])
def test_a_correct_program_passes_under_every_kind(program, environment, adapter, case):
    run(program, case, env=environment(adapter, ",".join(WRONG)))


def test_strict_arming_loses_no_event_of_an_entry_that_comes_just_after_it(program, environment, adapter):
    run(program, "races_with_the_arming", env=environment(adapter, "strict-arming"))


def test_a_sleep_that_strict_arming_never_ends_is_explained(program):
    with (
        watched_fabric(awkward="strict-arming") as fabric,
        fabric.node().popen([program, "sleeps_for_ever"]) as sleeper,
    ):
        try:
            (line,) = wait_for(fabric.explanations)
        finally:
            sleeper.kill()
    assert "waits, but the CQ was armed only afterwards; before each sleep, " in line


@pytest.mark.parametrize("adapter", ["soft", "infinihost"])
def test_the_seed_that_a_fabric_announces_repeats_its_numbers(program, adapter):
    def show(*options):
        return softhca("run", "--adapter", adapter, *options, program, "show_numbers")

    first = show("--awkward")
    seed = int(re.fullmatch(r"softhca: awkward: --seed (\d+) repeats these choices\n", first.stderr)[1])
    again = show("--seed", seed, "--awkward=large-numbers")
    assert (again.stdout, again.stderr) == (first.stdout, "")
    assert show("--seed", seed + 1, "--awkward").stdout != first.stdout


def test_the_marker_takes_a_list_of_kinds(tmp_path):
    (tmp_path / "test_it.py").write_text("""
import pytest

@pytest.mark.fabric(awkward=["large-numbers", "cm-races"])
def test_lid(fabric):
    assert fabric.status()["switches"][0]["lid"] < 0x8000
""")
    report = run(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", cwd=tmp_path, status=1).stdout
    assert re.search(r"assert \d{5} < 32768.*--seed \d+ repeats", report, re.DOTALL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--awkward=late", "--awkward has 'late', expected some of large-numbers, "),
        ("--awkward exact-sizes", "Kinds follow an equals sign: --awkward=exact-sizes"),
        ("--awkward=exact-sizes --adapter connectx", "--awkward=exact-sizes can do nothing here: "),
        ("--awkward=relaxed-ordering --adapter infinihost,soft --nodes 1", "has no relaxed ordering"),
    ],
)
def test_a_kind_that_cannot_work_is_refused_in_one_line(options, message):
    (line,) = softhca("run", *options.split(), "--", "true", status=125).stderr.splitlines()
    assert message in line


# Stock programs under the default kinds


@pytest.fixture(scope="module", params=DIRECT)
def awkward_fabric(request):
    with watched_fabric(adapter=request.param, awkward=True, seed=1) as fabric:
        yield fabric
        assert fabric.explanations() == []


def pair(fabric, *command):
    return softhca("pair", "--", *command, env=fabric.node().environment()).stdout


@pytest.mark.parametrize("command", ["rc -e", "uc", "ud -e", "srq -e"])
def test_pingpong(awkward_fabric, pingpong, command):
    assert_verified(pair(awkward_fabric, *pingpong(*command.split(), "-n", 100)), 100)


def test_verified_data(awkward_fabric, tmp_path):
    verify(*awkward_fabric.nodes, tmp_path)


@pytest.mark.parametrize("command", ["ib_send_lat -e", "ib_write_bw"])
def test_perftest(awkward_fabric, command):
    assert re.search(r"^ \d+ +100 ", pair(awkward_fabric, *command.split(), "-F", "-n", 100), re.MULTILINE)


def test_rping(awkward_fabric):
    one, other = awkward_fabric.nodes
    command = ["rping", "-V", "-v", "-C", "20"]
    _, client = serve_and_call((one, [*command, "-s"]), (other, [*command, "-c", "-a", one.address]))
    assert client.count("ping data: ") == 20


def test_libfabric(awkward_fabric):
    fi_pingpong(awkward_fabric.node().environment(), "rdm", 65536)


def test_ucx_that_sleeps(awkward_fabric, tmp_path):
    tags = compile_program("ucx_tags", tmp_path, "-lucp", "-lucs")
    sides = zip(awkward_fabric.nodes, ("ping", "pong"), strict=True)
    for result in together(*((node, [tags, side, tmp_path, "22", "sleep"]) for node, side in sides)):
        assert verified_bytes(result) > 0


def test_mpi(awkward_fabric, tmp_path):
    run("mpicc", "-O1", "-o", tmp_path / "allreduce", PROGRAMS / "allreduce.c")
    assert mpirun(awkward_fabric.node(), 2, tmp_path / "allreduce").stdout.count("of 2 checked") == 2


@pytest.mark.parametrize("adapter", DIRECT)
def test_correct_programs_have_no_findings_under_the_sanitizer_too(program, adapter, tmp_path):
    with watched_fabric(adapter=adapter, awkward=True, sanitize=True, seed=1) as fabric:
        verify(*fabric.nodes, tmp_path)
        run(program, "overwrites_what_it_is_reading", "mended", env=fabric.node().environment())
        run(program, "watches_the_last_byte_of_a_receive", "mended", env=fabric.node().environment())
        assert fabric.findings() == []
