"""DevX through libmlx5, with the commands of programs/devx.py. test_stacks.py has UCX on top of it."""

from subprocess import PIPE

import pytest
from harness import devx_program, run, wait_for, watched_fabric


@pytest.fixture
def node():
    with watched_fabric(adapter="connectx") as fabric:
        yield fabric.node("node1")
        wait_for(lambda: not fabric.status()["nodes"][0]["devices"][0]["objects"])


def explanations_of(node, name):
    run(*devx_program(name), env=node.environment())
    return node.fabric.explanations()


def test_a_wrong_command_gets_the_firmwares_refusal_and_one_line(node):
    causes = [
        "command 0x930 gets the status BAD_OP",
        "the input has 268 bytes, expected 272",
        "CREATE_CQ must be given to mlx5dv_devx_obj_create",
        "the handle is that of another object",
        "the QP is in RESET, not in INIT",
        "is_collapsed is 1",
        "1024 bytes at offset 131008 pass the end of UMEM",
        "8 bytes at offset 131068 pass the end of UMEM",
        "this CQ is still used by QP",
        "this UMEM is still used by",
    ]
    for cause, line in zip(causes, explanations_of(node, "give_wrong_commands"), strict=True):
        assert cause in line


def test_a_command_cannot_name_the_objects_of_another_context(node):
    assert any(
        "this context has no such PD" in line for line in explanations_of(node, "name_foreign_objects")
    )


def test_an_indirect_key_leads_to_its_parts_while_they_are_registered(node):
    (line,) = explanations_of(node, "write_through_an_indirect_key")
    assert "REM_ACCESS_ERR" in line
    assert "no memory region of the same PD" in line


def test_objects_report_the_events_that_are_subscribed_to(node):
    overrun, fatal = explanations_of(node, "wait_for_events")
    assert ("CQ_ERR" in overrun, "QP_FATAL" in fatal) == (True, True)


def test_a_dci_sends_to_a_dct(node):
    assert explanations_of(node, "send_to_a_dct") == []


def test_status_and_traces_show_devx_objects_until_their_program_is_killed():
    with watched_fabric(adapter="connectx", trace="state") as fabric:
        with fabric.node("node1").popen(devx_program("hold_objects"), stdout=PIPE) as program:
            try:
                assert program.stdout.readline() == b"ready\n"
                state = fabric.status()["nodes"][0]
            finally:
                program.kill()
        qp, dct = state["processes"][0]["qps"]
        assert [(one["service"], one["state"]) for one in (qp, dct)] == [("RC", "RTS"), ("DCT", "RTR")]
        assert {"QP": 2, "CQ": 1, "SRQ": 1, "MR": 2, "UMEM": 1}.items() <= state["devices"][0][
            "objects"
        ].items()
        assert f"QP {qp['number']:#x}: goes from RTR to RTS" in fabric.log()
        wait_for(lambda: not fabric.status()["nodes"][0]["devices"][0]["objects"])
