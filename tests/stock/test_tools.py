"""softhca with a developer's other tools."""

import sys

import pytest
from harness import PROGRAMS, ROOT, run, softhca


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
