"""softhca with a developer's other tools."""

import sys

import pytest
from harness import PROGRAMS, ROOT, compile_program, run, softhca

WITH_UCX = ["-Wl,--no-as-needed", "-l:libucs.so.0"]


@pytest.mark.parametrize(
    ("flags", "wrapper"),
    [
        (["-fsanitize=address"], []),
        ([], ["valgrind", "-q", "--error-exitcode=9", "--undef-value-errors=no"]),
        (
            ["-g"],
            [
                "gdb",
                "-nx",
                "-batch",
                "-return-child-result",
                "-ex",
                "break ibv_dereg_mr",
                "-ex",
                "run",
                "-ex",
                "continue",
            ],
        ),
    ],
    ids=["AddressSanitizer", "valgrind", "gdb"],
)
def test_a_program_works_under(adapter, tmp_path, flags, wrapper):
    run("gcc", *flags, PROGRAMS / "loopback.c", "-libverbs", "-o", tmp_path / "program")
    assert "arrived\n" in softhca("run", "--adapter", adapter, "--", *wrapper, tmp_path / "program").stdout


@pytest.mark.parametrize(
    ("flags", "wrapper", "name"),
    [
        (["-fsanitize=address"], [], "change_it_during_dma"),
        (["-fsanitize=thread"], ["setarch", "--addr-no-randomize"], "end_the_thread"),
        ([], ["valgrind", "-q", "--error-exitcode=9", "--undef-value-errors=no"], "remap"),
        (WITH_UCX, [], "shrink_the_heap"),
        (WITH_UCX, [], "lower_the_break"),
    ],
    ids=["AddressSanitizer", "ThreadSanitizer", "valgrind", "UCX's sbrk", "UCX's brk"],
)
def test_pinning_works_beside_others_that_watch_memory_calls(tmp_path, flags, wrapper, name):
    program = compile_program("pinning", tmp_path, *flags)
    assert softhca("run", "--quiet", "--", *wrapper, program, name).stderr == ""


def test_a_librarys_own_tests_run_under_pytest():
    pytest_command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        ROOT / "examples/test_ibverbs.py",
    ]
    assert "1 passed" in softhca("run", "--", *pytest_command).stdout
