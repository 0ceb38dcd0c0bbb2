"""One process reaches the limits that ibv_devinfo -v states.

All of them take several minutes, so the slow ones that no other resource bounds run only with ALL_LIMITS=1.
"""

import os
from itertools import product

import pytest
from harness import ADAPTERS, PROGRAMS, run, softhca

QUICK = ["sizes", "max_mcast_qp_attach"]
SLOW = ["qp", "cq", "pd", "mr", "mw", "ah", "srq", "mcast_grp", "total_mcast_qp_attach"]
CASES = list(product(ADAPTERS, QUICK))
if os.environ.get("ALL_LIMITS"):
    CASES += product(ADAPTERS, [f"max_{name}" for name in SLOW])
else:
    CASES += product(
        ["soft", "infinihost"], ["max_qp", "max_cq", "max_mcast_grp", "max_total_mcast_qp_attach"]
    )
    CASES += [("infinihost", "max_pd")]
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
