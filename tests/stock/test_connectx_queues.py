"""How the daemon reaches the queues that the mlx5 provider allocates, and how it learns of their work."""

import os
import re
import signal
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE

import pytest
from harness import ADAPTERS, compile_program, is_idle, read_until, run, wait_for, watched_fabric

from softhca import Fabric, FabricError

WITH_AND_WITHOUT_USERFAULTFD = pytest.mark.parametrize(
    "refused", [[], ["userfaultfd"]], ids=["with_userfaultfd", "without_userfaultfd"]
)
WAYS_TO_GIVE_UP = [
    "destroy",
    "destroy_an_srq",
    "resize",
    "fail_to_create",
    "close_with_objects_left",
    "destroy_in_a_child",
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("queues")
    compile_program("own_queues", folder, "-lmlx5")
    compile_program("progress", folder, "-rdynamic", "-ldl")
    for name in ("freed_queues", "refuse"):
        compile_program(name, folder)
    return folder


@pytest.fixture(scope="module")
def node():
    with watched_fabric(adapter="connectx", nodes=1) as fabric:
        yield fabric.node("node1")


def own_queues(built, scenario, refused=()):
    return [built / "refuse", *refused, "--", built / "own_queues", scenario]


@contextmanager
def obedient(node, built, refused=()):
    """A program with two connected QPs. `program.do` gives it a command, and waits until that is done."""
    with node.popen(
        own_queues(built, "obey_commands", refused), stdin=PIPE, stdout=PIPE, bufsize=0
    ) as program:
        program.tell = lambda command: program.stdin.write(f"{command}\n".encode())
        program.finish = lambda: read_until(program.stdout.fileno(), b"\n")
        program.do = lambda command: program.tell(command) and program.finish()
        try:
            yield program
        finally:
            program.kill()


def status(pid, name):
    return re.search(rf"^{name}:\s+(\w+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)[1]


def kicks(program):
    """How often the shim has woken the daemon, which never resets the counter of that eventfd."""
    files = "".join(path.read_text() for path in Path(f"/proc/{program.pid}/fdinfo").iterdir())
    return int(re.search(r"eventfd-count:\s+(\w+)", files)[1], 16)


@WITH_AND_WITHOUT_USERFAULTFD
@pytest.mark.parametrize(
    "scenario",
    [
        "plain",
        "never_yield",
        "allocator_of_a_domain",
        "exchange_on_many_pairs",
        "exchange_on_many_copied_pairs",
        "child_overwrites_the_queues",
        "child_makes_its_own_queues",
        "send_and_close",
    ],
)
def test_a_program_writes_its_own_requests_and_reads_its_own_completions(node, built, scenario, refused):
    assert run(*own_queues(built, scenario, refused), env=node.environment()).stderr == ""


@pytest.mark.parametrize(
    "scenario",
    [
        "allocator_of_whole_pages",
        "allocator_of_a_context",
        "allocator_of_shared_memory",
        "map_over_a_copied_cq",
        "register_the_heap",
        "more_queues_than_are_shared",
    ],
)
def test_queues_leave_the_rest_of_a_programs_memory_as_it_is(node, built, scenario):
    assert run(*own_queues(built, scenario), env=node.environment()).stderr == ""


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_child_cannot_reach_its_parent_through_the_pages_of_former_queues(adapter, built):
    with watched_fabric(adapter=adapter, nodes=1, quiet=True) as fabric:
        for scenario in WAYS_TO_GIVE_UP:
            run(built / "freed_queues", scenario, env=fabric.node("node1").environment())


def test_an_idle_fabric_sleeps_until_the_program_stores_to_a_doorbell(node, built):
    with obedient(node, built) as program:
        for command in ("exchange", "exchange", "use_thread_domain", "exchange", "write_send", "arm"):
            program.do(command)
            wait_for(lambda: is_idle(node.fabric))
        assert kicks(program) == 0


def test_without_userfaultfd_a_timer_finds_the_work(node, built):
    with obedient(node, built, ["userfaultfd"]) as program:
        for command in ("exchange", "write_send", "arm"):
            program.do(command)
            awake = int(status(node.fabric.pid, "voluntary_ctxt_switches"))
            wait_for(lambda since=awake: int(status(node.fabric.pid, "voluntary_ctxt_switches")) > since + 3)
        assert kicks(program) == 0
    wait_for(lambda: is_idle(node.fabric))


@pytest.mark.parametrize("verb", ["ibv_post_send", "ibv_wr_complete", "ibv_req_notify_cq", "ibv_post_recv"])
def test_without_userfaultfd_a_verb_does_not_wait_for_the_timer(node, built, verb):
    with obedient(node, built, ["userfaultfd"]) as program:
        program.do("break_a_qp")
        wait_for(lambda: program.do(verb) and kicks(program))


@WITH_AND_WITHOUT_USERFAULTFD
def test_a_receive_that_is_written_in_the_error_state_is_flushed(node, built, refused):
    with obedient(node, built, refused) as program:
        for command in ("break_a_qp", "write_receive", "write_receive"):
            program.do(command)


def test_a_store_to_a_doorbell_goes_on_when_the_daemon_dies(built):
    with (
        suppress(FabricError),
        Fabric(adapter="connectx", nodes=1) as fabric,
        obedient(fabric.node("node1"), built) as program,
    ):
        program.do("ibv_req_notify_cq")
        wait_for(lambda: is_idle(fabric))
        os.kill(fabric.pid, signal.SIGSTOP)
        try:
            wait_for(lambda: status(fabric.pid, "State") == "T")
            program.tell("write_send")
            # For a thread that waits outside a system call, this file begins with -1.
            wait_for(lambda: Path(f"/proc/{program.pid}/syscall").read_text().startswith("-1"))
        finally:
            os.kill(fabric.pid, signal.SIGKILL)
        said = program.finish()
    assert said == "write_send\n"


def test_queues_count_against_the_limit_on_locked_memory():
    with watched_fabric(adapter="connectx", nodes=1, memlock="64K") as fabric:
        result = run("ibv_rc_pingpong", "-r", 2000, env=fabric.node("node1").environment(), status=1)
        assert "Couldn't create CQ" in result.stderr
        assert "exceed the memlock limit" in fabric.log()


def test_the_polling_loop_of_ucx_yields_and_each_plugin_keeps_its_own_ucx(node, built, tmp_path):
    plugins = []
    for factor in (1, 7):
        library, plugin = tmp_path / f"libucp{factor}.so", tmp_path / f"plugin{factor}.so"
        shared = ["gcc", "-O2", "-shared", "-fPIC", "-x", "c", "-", "-x", "none", "-o"]
        run(*shared, library, input=f"int ucp_worker_progress(int *events) {{ return *events * {factor}; }}")
        source = (
            "int ucp_worker_progress(int *); int plugin_progress(int *w) { return ucp_worker_progress(w); }"
        )
        run(*shared, plugin, library, input=source)
        plugins.append(plugin)
    assert run(built / "progress", *plugins, env=node.environment()).stdout.splitlines() == [
        "0 events, 0 yields",
        "1 events, 1 yields",
        "0 events, 0 yields",
        "7 events, 0 yields",
    ]
