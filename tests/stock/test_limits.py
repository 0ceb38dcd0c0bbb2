"""One process reaches the limits that ibv_devinfo -v states.

Reaching all of them takes several minutes. So `make test-slow` reaches a selection of the slow ones,
and all of them only if ALL_LIMITS=1 is set. A ConnectX states the real card's millions of objects, which
would not fit into memory.
"""

import os
from itertools import product

import pytest
from harness import ADAPTERS, PROGRAMS, run, softhca

QUICK = ["sizes", "max_mcast_qp_attach"]
SLOW = ["qp", "cq", "pd", "mr", "mw", "ah", "srq", "mcast_grp", "total_mcast_qp_attach"]
if os.environ.get("ALL_LIMITS"):
    SLOW_CASES = [*product(sorted({*ADAPTERS} - {"connectx"}), [f"max_{name}" for name in SLOW])]
else:
    SELECTED = ["max_qp", "max_cq", "max_mcast_grp", "max_total_mcast_qp_attach"]
    SLOW_CASES = [*product(["soft", "infinihost"], SELECTED), ("infinihost", "max_pd")]
CASES = [*product(ADAPTERS, QUICK), *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES)]
PATIENCE = 600


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("programs") / "limits"
    run("gcc", "-O1", PROGRAMS / "limits.c", "-libverbs", "-o", path)
    return path


@pytest.mark.timeout(PATIENCE)
@pytest.mark.parametrize(("adapter", "limit"), CASES)
def test_a_stated_limit_can_be_reached(program, adapter, limit):
    result = softhca("run", "--adapter", adapter, "--", program, limit, timeout=PATIENCE)
    assert result.stdout == "reached\n", result.stderr
