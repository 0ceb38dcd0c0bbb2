"""`--trace`: how it is asked for, and that its lines reach any reader without stopping the fabric.

The InfiniHost's topic, `card`, stands for all topics here, because a single verb makes it print.
"""

import os
import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from harness import PATIENCE, SOFTHCA, run, scenario, softhca, wait_for

from softhca import Fabric, FabricError
from softhca.api.options import TRACE_TOPICS
from softhca.cli.processes import process_tree
from softhca.daemon.explainer import LINES_AT_ONCE
from softhca.daemon.log import MAX_BACKLOG_BYTES

CARD = ("--adapter", "infinihost")
CARD_LINE = "softhca: node1: mthca0: command QUERY_FW"
OPFN_PINGPONG = ("ibv_rc_pingpong", "-m", 4096, "-n", 2)
# Each round makes the card trace two commands with their fields, and ends with a dot on standard output.
REGISTER_MEMORY = """
import ctypes as c, os, sys
verbs = c.CDLL("libibverbs.so.1")
def call(name, *arguments):
    getattr(verbs, name).restype = c.c_void_p
    return c.c_void_p(getattr(verbs, name)(*arguments) or sys.exit(name + " failed"))
device = c.c_void_p.from_address(call("ibv_get_device_list", None).value)
domain, memory = call("ibv_alloc_pd", call("ibv_open_device", device)), c.create_string_buffer(1)
for _ in range(int(sys.argv[1])):
    assert verbs.ibv_dereg_mr(call("ibv_reg_mr", domain, memory, c.c_size_t(1), 1)) == 0
    os.write(1, b".")
"""
ROUND_LINE = "command HW2SW_MPT"
LEAST_BYTES_OF_A_ROUND = 400


def register_memory(rounds):
    return [sys.executable, "-c", REGISTER_MEMORY, str(rounds)]


@pytest.mark.parametrize(
    "words",
    [
        ["--trace", "--", "ibv_devinfo"],
        ["--trace", "ibv_devinfo"],
        ["--trace", "--quiet", "--node", "node1", "ibv_devinfo"],
        ["--trace=card", "ibv_devinfo"],
        ["--trace=opfn, CARD", "--", "ibv_devinfo"],
    ],
    ids=" ".join,
)
def test_run_traces_and_does_not_take_the_command_for_a_topic(words):
    result = softhca("run", *CARD, *words)
    assert ("mthca0" in result.stdout, CARD_LINE in result.stderr) == (True, True)


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_the_commands_own_trace_option_is_left_to_it(separator):
    result = softhca("run", *CARD, *separator, "echo", "--trace", "card")
    assert (result.stdout, result.stderr) == ("--trace card\n", "")


def test_another_options_value_may_read_like_it():
    assert "there is no node '--trace':" in softhca("run", "--node", "--trace", "true", status=125).stderr


def test_pair_traces_only_the_chosen_topics():
    def traced(*options):
        lines = softhca("pair", "--opfn", *options, "--", *OPFN_PINGPONG).stderr
        return "OPFN reply" in lines, "QUERY_FW" in lines

    assert traced("--trace") == traced("--trace=opfn") == (True, False)
    assert traced("--trace=card") == (False, False)
    assert softhca("run", *CARD, "--trace=opfn", "ibv_devinfo").stderr == ""


@pytest.mark.parametrize("option", ["--trace", "--trace=card"])
def test_a_fabric_that_is_up_traces_into_its_log(option, tmp_path):
    env = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    softhca("up", *CARD, option, env=env)
    try:
        assert softhca("exec", "node1", "ibv_devinfo", env=env).stderr == ""
    finally:
        softhca("down", env=env)
    (log,) = tmp_path.glob("*/log")
    assert CARD_LINE in log.read_text()


def test_draw_does_not_take_its_file_for_a_topic(tmp_path):
    softhca("draw", "--trace", tmp_path / "fabric.dot")
    assert "node2" in (tmp_path / "fabric.dot").read_text()


@pytest.mark.parametrize("option", ["--trace", "--trace=card"])
def test_vm_starts_a_fabric_that_traces(option, tmp_path):
    """The socket needs no guest. Node 2's card is traced when a program boots it."""
    command = [SOFTHCA, "vm", option, "--socket", tmp_path / "card"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "vfio-user" in process.stdout.readline()
            folder = (tmp_path / "card").readlink().parent
            softhca("exec", "node2", "true", env=os.environ | {"SOFTHCA_FABRIC": str(folder)})
        finally:
            process.terminate()
        assert CARD_LINE.replace("node1", "node2") in process.communicate(timeout=PATIENCE)[1]


@pytest.mark.parametrize(
    ("trace", "is_traced"),
    [(True, True), ("card,opfn", True), (["card"], True), (["opfn"], False), (False, False)],
)
def test_the_keyword_of_fabric(trace, is_traced, capfd):
    with Fabric(adapter="infinihost", trace=trace) as fabric:
        fabric.node("node1")
    assert (CARD_LINE in capfd.readouterr().err) == is_traced


def test_a_failed_test_shows_the_trace_that_its_marker_asks_for(tmp_path):
    (tmp_path / "test_it.py").write_text("""
import pytest

@pytest.mark.fabric(adapter="infinihost", trace=True)
def test_all_topics(fabric):
    assert not fabric.node("node1")

@pytest.mark.fabric(adapter="infinihost", trace="card")
def test_one_topic(fabric):
    assert not fabric.node("node2")
""")
    report = run(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", cwd=tmp_path, status=1).stdout
    assert (CARD_LINE in report, CARD_LINE.replace("node1", "node2") in report) == (True, True)


@pytest.mark.parametrize(
    ("topics", "named"), [("cards", "'cards'"), ("", "''"), ("card,", "''"), ("\x1b[2J", r"'\x1b[2j'")]
)
def test_an_unknown_or_empty_topic_gets_one_line_that_lists_the_topics(topics, named):
    message = f"--trace has {named}, expected some of {', '.join(TRACE_TOPICS)}"
    result = softhca("run", f"--trace={topics}", "--", "echo", "ran", status=125)
    assert (result.stdout, result.stderr) == ("", f"softhca: {message}\n")
    with pytest.raises(FabricError, match=re.escape(message)):
        Fabric(trace=topics)


def test_topics_without_the_equals_sign_get_one_line_that_shows_it():
    result = softhca("run", "--trace", "mad,cm", "--", "true", status=125)
    assert result.stderr == "softhca: Topics follow an equals sign: --trace=mad,cm\n"


def test_the_trace_has_no_rate_limit_and_explanations_keep_theirs():
    count = 10 * LINES_AT_ONCE
    assert softhca("run", *CARD, "--trace", *register_memory(count)).stderr.count(ROUND_LINE) == count
    lines = softhca("run", *CARD, "--trace", "--", *scenario("forget_an_attribute", count)).stderr
    shown = lines.count("ibv_modify_qp failed")
    assert f"node1: {count - shown} more failures were not explained" in lines


def test_a_name_in_the_trace_cannot_control_a_terminal_or_begin_a_line():
    """The names that a topology file gives are cleaned when it is read, so this one is logged directly."""
    script = """
from softhca import trace
from softhca.daemon.log import StderrHandler
StderrHandler().install()
trace.select_topics(["card"])
trace.TRACE_CARD.log("a\\x1b]0;%s\\x07\\nsofthca: b\\udcff", "100%d")
"""
    assert run(sys.executable, "-c", script).stderr == "softhca: a?]0;%s??softhca: b?: 100%d\n"


def test_the_names_of_a_topology_file_stay_text_in_the_trace(tmp_path):
    (tmp_path / "net").write_text(
        'Switch 8 "s" # "top\x1b]0;%s\x07\x9b2J"\n[1] "a"[1]\nHca 1 "a" # "host\x1b]0;%s\x07 mthca0"\n'
    )
    result = softhca("run", *CARD, "--topology", tmp_path / "net", "--trace", "ibnetdiscover")
    assert CARD_LINE in result.stderr
    assert all(line.isprintable() for line in result.stderr.split("\n"))


@contextmanager
def traced_into_a_full_pipe(*command):
    """Yields `softhca run`, whose standard error has no room, and the stream that nobody has read yet."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, b"\n" * select.PIPE_BUF)
    for descriptor in (reader, writer):
        os.set_blocking(descriptor, True)
    arguments = [SOFTHCA, "run", *CARD, "--trace=card", "--", *command]
    with (
        subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=writer) as process,
        open(reader) as stream,
    ):
        os.close(writer)
        try:
            yield process, stream
        finally:
            process.kill()


def test_a_reader_that_reads_nothing_until_the_end_holds_nobody_up_and_loses_no_line():
    with traced_into_a_full_pipe(*register_memory(300)) as (process, stream):
        assert (process.communicate(timeout=PATIENCE)[0], process.returncode) == (b"." * 300, 0)
        lines = stream.read().lstrip().splitlines()
    assert sum(ROUND_LINE in line for line in lines) == 300
    assert all(line.startswith("softhca: node1: mthca0: ") for line in lines)


def test_a_reader_that_comes_late_gets_the_trace_and_the_explanations_from_an_idle_fabric():
    script = '"$@"; echo idle; read line'
    with traced_into_a_full_pipe("sh", "-c", script, "sh", *scenario("forget_an_attribute")) as (run, stream):
        assert b"idle\n" in iter(run.stdout.readline, b"")
        assert any(line.startswith(CARD_LINE) for line in stream)
        assert any("ibv_modify_qp failed" in line for line in stream)
        assert run.poll() is None


def waits_for_its_reader(owner):
    """Of the descendants of `softhca run`, only a daemon with a full backlog sleeps in select."""
    places = (Path(f"/proc/{pid}/wchan").read_text() for pid in process_tree(owner.pid)[1:])
    return any(re.search("select|poll_schedule", place) for place in places)


@contextmanager
def behind_a_full_backlog():
    rounds = MAX_BACKLOG_BYTES // LEAST_BYTES_OF_A_ROUND
    with traced_into_a_full_pipe(*register_memory(rounds)) as (process, stream):
        assert process.stdout.read(1) == b"."
        wait_for(lambda: waits_for_its_reader(process), PATIENCE)
        yield process, stream, rounds


def test_behind_a_full_backlog_the_fabric_waits_and_loses_no_line():
    with behind_a_full_backlog() as (process, stream, rounds):
        assert (stream.read().count(ROUND_LINE), process.wait(PATIENCE)) == (rounds, 0)


def test_behind_a_full_backlog_a_signal_still_ends_the_run():
    with behind_a_full_backlog() as (process, _, _):
        process.terminate()
        assert process.wait(PATIENCE) == 128 + signal.SIGTERM


def test_a_reader_that_goes_away_harms_no_program():
    script = 'ibv_devinfo >/dev/null; echo started; read line; exec "$@"'
    with traced_into_a_full_pipe("sh", "-c", script, "sh", *register_memory(300)) as (process, stream):
        assert process.stdout.readline() == b"started\n"
        stream.close()
        assert (process.communicate(b"\n", timeout=PATIENCE)[0], process.returncode) == (b"." * 300, 0)


def test_a_closed_standard_error_harms_no_program():
    result = softhca("run", *CARD, "--trace", "ibv_devinfo", preexec_fn=lambda: os.close(2))
    assert "PORT_ACTIVE" in result.stdout
