"""rdma-core's own test suite must give exactly the outcomes that suite_outcomes.txt lists."""

import pytest
import suite
from harness import ADAPTERS, softhca

CONFIGURATIONS = [*((adapter, "ib") for adapter in ADAPTERS), ("soft", "roce"), ("connectx", "roce")]


@pytest.mark.slow
@pytest.mark.parametrize(("adapter", "link"), CONFIGURATIONS)
def test_each_test_of_the_suite_has_its_expected_outcome(adapter, link, tmp_path):
    options = ("--adapter", adapter, "--link", link, "--quiet")
    log = softhca("run", *options, "--", *suite.unpack(tmp_path, adapter == "connectx"), status=None).stderr
    suite.assert_outcomes(log, f"{adapter}/{link}")


def test_on_roce_the_soft_adapter_must_pass_all_that_soft_roce_passes():
    """This keeps the table from being weakened. The test above holds the adapter to the table."""
    ours, theirs = map(suite.expected_outcomes, ("soft/roce", "rxe/roce"))
    assert {ours[name] for name, outcome in theirs.items() if outcome == "ok"} == {"ok"}
