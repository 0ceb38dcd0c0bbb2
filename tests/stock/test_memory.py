"""A program's memory and processes, as an adapter treats them: order, pinning, threads, forks and exits."""

import os
import re
import signal
from collections import Counter
from contextlib import contextmanager

import pytest
from harness import ADAPTERS, SOFTHCA, compile_program, counter, descriptors, run, wait_for, watched_fabric

KEPT = [
    "unmap_all",
    "unmap_a_part",
    "unmap_through_syscall",
    "map_a_file_over_it",
    "discard",
    "free_with_a_receive_posted",
    "shrink_by_realloc",
    "shrink_the_heap",
    "shrink_a_threads_heap",
    "lower_the_break",
    "end_the_thread",
    "detach_a_segment",
    "detach_a_segment_with_two_regions",
    "detach_the_rest_of_a_segment",
    "attach_a_segment_over_it",
    "remap_over_it",
    "unmap_one_of_two_views",
]
LOST = ["punch_a_hole", "unload_a_library"]
LOST_TO_RAW_CALLS = ["raw_unmap", "raw_map_over_it", "raw_discard"]
HARMLESS = [
    "remap",
    "grow_a_partly_registered_mapping",
    "grow_by_realloc",
    "protect_private_memory",
    "protect_shared_memory",
    "protect_up_to_a_hole",
    "fail_to_replace_it",
    "give_harmless_advice",
    "free_a_small_block",
    "deregister_late",
]
OLD_PAGES = r"MR 0x\w+: process \d+ has freed or unmapped its registered memory at 0x\w+: as on hardware"
NOWHERE = r"MR 0x\w+: a write went nowhere: process \d+ has freed or unmapped"
FAILED_READ = r"REM_OP_ERR: .* the region's memory was freed or unmapped"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    for name in ("order", "pinning", "processes", "refuse"):
        compile_program(name, folder)
    (folder / "library.c").write_text("char buffer[1 << 18] __attribute__((aligned(4096)));")
    run("gcc", "-shared", "-fPIC", folder / "library.c", "-o", folder / "library.so")
    return folder


@pytest.fixture(scope="module", params=ADAPTERS)
def node(request):
    """It has two adapters, so that one program's data crosses the switch."""
    with watched_fabric(adapter=request.param, nodes=1, devices=2, quiet=True) as fabric:
        yield fabric.node("node1")


@contextmanager
def explaining(node, *expected):
    """The block must cause exactly these explanations, send data through a port, and leave no objects."""
    fabric, sent = node.fabric, counter(node, "port_xmit_data")
    start, before = fabric.explanations_so_far(), descriptors(fabric)
    yield
    wait_for(lambda: not any(device["objects"] for device in fabric.status()["nodes"][0]["devices"]))
    wait_for(lambda: descriptors(fabric) <= before)
    lines = fabric.explanations(start)
    assert len(lines) == len(expected), lines
    assert all(map(re.search, expected, lines)), lines
    assert counter(node, "port_xmit_data") > sent


def pinning(node, built, name, *refused):
    command = [built / "refuse", *refused, "--", built / "pinning", name, built / "library.so"]
    assert run(*command, env=node.environment()).stderr == ""


with_and_without_userfaultfd = pytest.mark.parametrize("refused", ["nothing", "userfaultfd"])


@with_and_without_userfaultfd
@pytest.mark.parametrize("name", KEPT)
def test_a_region_keeps_its_pages_and_spares_new_memory(node, built, name, refused):
    with explaining(node, OLD_PAGES):
        pinning(node, built, name, refused)


@with_and_without_userfaultfd
def test_kept_pages_last_while_any_region_has_them(node, built, refused):
    with explaining(node, OLD_PAGES, OLD_PAGES):
        pinning(node, built, "overlap_regions", refused)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("unmap_among_many_regions", [OLD_PAGES]), ("never_deregister", [NOWHERE, FAILED_READ])],
)
def test_more_regions_than_can_be_listed_or_kept(built, name, expected):
    with (
        watched_fabric(nodes=1, devices=2, quiet=True) as fabric,
        explaining(fabric.node("node1"), *expected),
    ):
        pinning(fabric.node("node1"), built, name)


@pytest.mark.parametrize(
    ("name", "refused"), [(name, "userfaultfd") for name in LOST] + [(name, "") for name in LOST_TO_RAW_CALLS]
)
def test_without_its_pages_a_write_goes_nowhere_and_a_read_fails(node, built, name, refused):
    with explaining(node, NOWHERE, FAILED_READ):
        pinning(node, built, name, refused)


@with_and_without_userfaultfd
@pytest.mark.parametrize("name", [*HARMLESS, "change_it_during_dma"])
def test_a_region_goes_on_working(node, built, name, refused):
    with explaining(node):
        pinning(node, built, name, refused)


@pytest.mark.parametrize("name", ["raw_remap", "use_a_userfaultfd_too"])
def test_a_region_goes_on_working_with_userfaultfd(node, built, name):
    with explaining(node):
        pinning(node, built, name)


def test_an_on_demand_region_follows_the_address(built):
    with watched_fabric(nodes=1, devices=2, quiet=True) as fabric:
        node = fabric.node("node1")
        with explaining(node, "REM_OP_ERR: .* made inaccessible"):
            pinning(node, built, "follow_the_address_on_demand")


@pytest.mark.parametrize("refused", ["nothing", "PROCMAP_QUERY", "process_vm"])
def test_a_fabric_that_is_refused_a_system_call_does_the_same(built, refused):
    names = [*KEPT, *HARMLESS, "refuse_what_linux_cannot_pin"]
    script = 'for name in "$@"; do "$0" $name || exit; done'
    command = [SOFTHCA, "run", "--devices", 2, "--", "sh", "-c", script, built / "pinning", *names]
    lines = run(built / "refuse", refused, "--", *command).stderr.splitlines()
    endings = Counter(re.sub(r".* at 0x\w+:? ", "", line).partition(",")[0] for line in lines)
    assert endings == {
        "as on hardware": len(KEPT),
        "lies past the end of its file": 1,
        "is not mapped": 1,
        "is read-only": 1,
    }


def test_registering_does_not_read_the_list_of_mappings(built, tmp_path):
    """The list of a program with thousands of mappings takes milliseconds to read."""

    def reads_the_list(refused, name):
        tracer = ["strace", "--follow-forks", "--decode-fds", "--trace=read", "--output", tmp_path / "trace"]
        run(*tracer, built / "refuse", refused, "--", SOFTHCA, "run", "--", built / "pinning", name)
        return bool(
            re.search(r"/task/\d+/maps>, .* = \d{2,}$", (tmp_path / "trace").read_text(), re.MULTILINE)
        )

    assert not reads_the_list("nothing", "refuse_what_linux_cannot_pin")
    assert not reads_the_list("PROCMAP_QUERY", "free_a_small_block")
    assert reads_the_list("PROCMAP_QUERY", "refuse_what_linux_cannot_pin")  # to say what is wrong


@pytest.mark.parametrize(
    "name",
    [
        "end_main_before_opening",
        "end_main_after_opening",
        "become_undumpable",
        "use_the_parents_qps",
        "use_a_context_after_a_bare_fork",
        "work_side_by_side",
        "leave_the_parents_region_to_the_parent",
        "close_in_the_parent_first",
        "send_and_exit",
        "send_and_exit_at_once",
        "send_and_exec",
    ],
)
def test_threads_and_processes_come_and_go(node, built, name):
    with explaining(node):
        assert run(built / "processes", name, env=node.environment()).stderr == ""


def test_a_daemon_goes_on_with_its_contexts_but_not_with_its_parents_regions(node, built):
    with explaining(node, "LOC_PROT_ERR: .* the process that registered it has ended"):
        result = run(built / "processes", "daemonise", env=node.environment())
        assert (result.stdout, result.stderr) == ("went on\n", "")


def test_a_program_that_is_killed_while_it_registers_is_not_explained(node, built):
    environment = node.environment() | {"DAEMON": str(node.fabric.pid)}
    with explaining(node):
        try:
            run(built / "processes", "be_killed_while_registering", env=environment, status=-signal.SIGALRM)
        finally:
            os.kill(node.fabric.pid, signal.SIGCONT)


def test_a_child_uses_what_librdmacm_has_opened(node, built):
    assert run(built / "processes", "use_rdma_cm_in_a_child", env=node.environment()).stderr == ""


@pytest.mark.parametrize(
    "name",
    [
        "last_word_of_a_write",
        "flag_after_a_write",
        "last_word_of_a_send",
        "last_word_of_a_read",
        "read_a_busy_word",
        "fail_to_swap",
    ],
)
def test_a_processor_sees_dma_in_order_and_words_whole(adapter, built, name):
    one_processor = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    fabric = [SOFTHCA, "run", "--adapter", adapter, "--devices", 2]
    assert int(run(*one_processor, *fabric, "--", built / "order", name, 1).stdout) > 0
