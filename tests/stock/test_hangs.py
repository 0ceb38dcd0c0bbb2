"""A hang gets one line with its reason, and a program that does not hang gets none.

A hang takes seconds to show, so all programs run at once, on a fabric that has one node for each adapter.
"""

import re
from contextlib import ExitStack, contextmanager
from subprocess import PIPE

import pytest
from harness import ADAPTERS, SOFTHCA, compile_program, devx_program, is_idle, run, wait_for, watched_fabric

UNACKNOWLEDGED = "process {{pid}} has waited 3 s in {}: it has acknowledged {} {}events, and {} gave it 1; "
ASLEEP = (
    r"CQ 0x\w+: process {{pid}} has slept 3 s in {} on the CQ's channel: 1 completion of QP 0x\w+ waits, "
    "but the CQ is not armed; before each sleep, call ibv_req_notify_cq "
)
HANGS = {
    "destroy_cq": r"CQ 0x\w+: "
    + UNACKNOWLEDGED.format("ibv_destroy_cq", 0, "completion ", "ibv_get_cq_event"),
    "acknowledge_twice": UNACKNOWLEDGED.format("ibv_destroy_cq", 2, "completion ", "ibv_get_cq_event"),
    "destroy_overrun_cq": UNACKNOWLEDGED.format("ibv_destroy_cq", 0, "asynchronous ", "ibv_get_async_event"),
    "destroy_qp": r"QP 0x\w+: "
    + UNACKNOWLEDGED.format("ibv_destroy_qp", 0, "asynchronous ", "ibv_get_async_event"),
    "destroy_srq": UNACKNOWLEDGED.format("ibv_destroy_srq", 0, "asynchronous ", "ibv_get_async_event"),
    **{
        name: UNACKNOWLEDGED.format(f"rdma_{name}", 0, "", "rdma_get_cm_event")
        for name in ("destroy_id", "migrate_id", "leave_multicast")
    },
    "sleep_in_get_cq_event": ASLEEP.format("ibv_get_cq_event"),
    **{f"sleep_in_{call}": ASLEEP.format(call) for call in ("poll", "select", "epoll_wait")},
    "arm_only_for_receives": ASLEEP.format("ibv_get_cq_event"),
    "post_no_receive": r"dropped a datagram from QP 0x\w+ of process {pid} on {node}: .* posted; UD ",
    "post_too_few_receives": "dropped 2 datagrams, the last from .* and has received nothing for 3 s",
}
HEALTHY = ["reuse_memory", "sleep_on_something_else", "leave_an_event_unread", "sleep_beside_a_busy_thread"]
HOLDERS = ["hold_queues", "hold_queues_with_an_srq", "destroy_a_qp_with_completions"]
RECEIVERS = {"receiver": "that QP, with ibv_post_recv", "srq_receiver": "its SRQ, with ibv_post_srq_recv"}
TWINS = ["wrong", "mended"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return compile_program("hangs", tmp_path_factory.mktemp("hangs"))


@contextmanager
def running(node, *command):
    environment = node.environment() | {"NODE_ADDRESS": node.address}
    with node.popen(command, env=environment, stdin=PIPE, stdout=PIPE, text=True, bufsize=1) as program:
        try:
            yield program
        finally:
            program.kill()


def await_ready(*programs):
    for program in programs:
        assert program.stdout.readline() == "ready\n", program.args


class Ward:
    """All the programs, by adapter, name and twin, and the lines that they have caused."""

    def __init__(self, fabric, built, stack):
        self.fabric, self.built, self.stack = fabric, built, stack
        self.nodes = dict(zip(ADAPTERS, fabric.nodes, strict=True))
        self.programs = {}

    def start(self, adapter, name, twin, key=None):
        program = self.stack.enter_context(running(self.nodes[adapter], self.built, name, twin))
        self.programs[adapter, key or name, twin] = program
        return program

    def start_pair(self, adapter, name, twin):
        """The sender is on the next node, which has another kind of adapter."""
        receiver, sender = (
            self.start(adapter, name, twin),
            self.start(after(adapter), "sender", twin, f"to_{name}"),
        )
        addresses = [one.stdout.readline() for one in (sender, receiver)]
        for program, peer in zip((receiver, sender), addresses, strict=True):
            program.stdin.write(peer)
            await_ready(program)

    def lines_of(self, program):
        return [line for line in self.fabric.explanations() if re.search(rf"process {program.pid}\b", line)]

    def state_of(self, adapter, name, twin="wrong"):
        processes = (one for node in self.fabric.status()["nodes"] for one in node["processes"])
        return next(one for one in processes if one["pid"] == self.programs[adapter, name, twin].pid)


def after(adapter):
    return ADAPTERS[(ADAPTERS.index(adapter) + 1) % len(ADAPTERS)]


@pytest.fixture(scope="module")
def ward(built):
    with watched_fabric(nodes=len(ADAPTERS), adapter=",".join(ADAPTERS)) as fabric, ExitStack() as stack:
        ward = Ward(fabric, built, stack)
        for adapter in ADAPTERS:
            await_ready(*[ward.start(adapter, name, twin) for name in HANGS for twin in TWINS])
            for name in RECEIVERS:
                for twin in TWINS:
                    ward.start_pair(adapter, name, twin)
        await_ready(
            *[ward.start(adapter, name, "wrong") for adapter in ADAPTERS for name in HOLDERS + HEALTHY]
        )
        # This kind of hang takes longest to show. Once it has, every earlier program has had its time.
        last = ward.start("soft", "sleep_in_poll", "wrong", "last")
        wait_for(lambda: ward.lines_of(last))
        for adapter in ADAPTERS:
            ward.programs[adapter, "sleep_beside_a_busy_thread", "wrong"].terminate()
        yield ward


@pytest.mark.parametrize("name", HANGS)
def test_a_hang_is_explained_once_and_its_mended_twin_is_not(ward, adapter, name):
    wrong, mended = (ward.programs[adapter, name, twin] for twin in TWINS)
    (line,) = wait_for(lambda: ward.lines_of(wrong))
    node = ward.nodes[adapter].name
    assert re.match(f"{node}: .*{HANGS[name].format(pid=wrong.pid, node=node)}", line), line
    assert (ward.lines_of(mended), mended.poll()) == ([], None)


@pytest.mark.parametrize("name", RECEIVERS)
def test_endless_rnr_retries_name_both_sides(ward, adapter, name):
    receiver, sender = (
        ward.programs[adapter, name, "wrong"],
        ward.programs[after(adapter), f"to_{name}", "wrong"],
    )
    receiving, sending = (
        ward.state_of(*key)["qps"][0]["number"] for key in ((adapter, name), (after(adapter), f"to_{name}"))
    )
    (line,) = wait_for(lambda: ward.lines_of(sender))
    assert line.startswith(f"{ward.nodes[after(adapter)].name}: ")
    assert f"QP {sending:#x}: process {sender.pid} has waited 3 s for its SEND" in line
    assert (
        f"QP {receiving:#x} of process {receiver.pid} on {ward.nodes[adapter].name} has no receive posted"
        in line
    )
    assert line.endswith(RECEIVERS[name])
    assert ward.lines_of(ward.programs[adapter, name, "mended"]) == []


@pytest.mark.parametrize("name", HEALTHY + HOLDERS)
def test_a_program_that_only_resembles_a_hang_is_not_blamed(ward, adapter, name):
    assert ward.lines_of(ward.programs[adapter, name, "wrong"]) == []


def test_status_shows_what_waits_in_each_queue(ward, adapter):
    for name, has_srq in (("hold_queues", False), ("hold_queues_with_an_srq", True)):
        state = ward.state_of(adapter, name)
        cqs = [(cq["unpolled"], cq["armed"], cq["solicited_only"]) for cq in state["cqs"]]
        assert cqs == [(2, False, False), (0, True, has_srq)]
        assert [qp["receives"] for qp in state["qps"]] == [2, 2 * has_srq]
        assert [qp["recv_cq"] for qp in state["qps"]] == [cq["handle"] for cq in state["cqs"]]
        assert state["srqs"] == [{"handle": state["qps"][0]["srq"], "receives": 2}] * has_srq
    assert ward.state_of(adapter, "destroy_a_qp_with_completions")["cqs"][0]["unpolled"] == 0
    assert [ward.state_of(adapter, "post_no_receive", twin)["qps"][0]["dropped"] for twin in TWINS] == [3, 0]


def test_status_prints_the_same_for_people(ward):
    text = run(SOFTHCA, "status", env=ward.nodes["soft"].environment()).stdout
    for name, pattern in (
        ("hold_queues", r"CQ 0x\w+ +\d+ entries, 2 unpolled, not armed"),
        ("hold_queues", r"CQ 0x\w+ +\d+ entries, 0 unpolled, armed"),
        ("hold_queues_with_an_srq", r"CQ .* armed for solicited completions"),
        ("hold_queues_with_an_srq", r"QP .* 2 receives in SRQ 0x\w+"),
        ("post_no_receive", r"QP .* 0 receives, 3 dropped for want of a receive"),
    ):
        assert re.search(rf" {ward.programs['soft', name, 'wrong'].pid} +softhca0 +{pattern}$", text, re.M)


def test_a_completion_that_a_timer_adds_to_a_quiet_fabric_is_noticed(built):
    with watched_fabric(nodes=1) as fabric, running(fabric.node(), built, "sleep_through_a_failure", "wrong"):
        wait_for(lambda: "has slept 3 s" in fabric.log())
        assert "RETRY_EXC_ERR" in fabric.explanations()[0]


def test_status_finds_a_sleep_that_began_after_the_fabric_had_stopped_looking(built):
    """The sanitizer stands between the shim and the device, and must not hide the process."""
    with (
        watched_fabric(nodes=1, sanitize=True) as fabric,
        running(fabric.node(), built, "sleep_after_input", "wrong") as program,
    ):
        await_ready(program)
        wait_for(lambda: is_idle(fabric))
        program.stdin.write("\n")
        wait_for(lambda: fabric.status() and "has slept 3 s" in fabric.log())


def test_the_queues_of_devx_are_watched_too_and_the_fabric_then_sleeps():
    with (
        watched_fabric(adapter="connectx", nodes=1) as fabric,
        running(fabric.node(), *devx_program("sleep_without_arming")) as program,
    ):
        await_ready(program)
        (line,) = wait_for(fabric.explanations)
        assert f"process {program.pid} has slept 3 s in select on the CQ's channel: 2 completions" in line
        (state,) = fabric.status()["nodes"][0]["processes"]
        assert [(cq["unpolled"], cq["armed"]) for cq in state["cqs"]] == [
            (2, False),
            (0, True),
            (None, False),
        ]
        assert (state["qps"][0]["receives"], state["srqs"][0]["receives"]) == (2, 2)
        wait_for(lambda: is_idle(fabric))
