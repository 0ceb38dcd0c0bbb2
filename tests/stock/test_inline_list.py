"""Inline data from a list of buffers, which older versions of the rxe provider lose."""

import pytest
from harness import PROGRAMS, run, softhca


@pytest.mark.parametrize("kind", ["soft", "connectx"])
def test_the_buffers_arrive_joined_and_too_many_bytes_are_refused(kind, tmp_path):
    program = tmp_path / "inline_list"
    run("gcc", PROGRAMS / "inline_list.c", "-libverbs", "-o", program)
    assert softhca("run", "--adapter", kind, "--", program).stdout == "one, two\n"
