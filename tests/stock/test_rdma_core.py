from functools import cache

import pytest
import suite
from harness import SHARED, softhca


@pytest.fixture(scope="module")
def run_suite(tmp_path_factory):
    command = suite.unpack(tmp_path_factory.mktemp("suite"))

    @cache
    def outcomes(adapter):
        return suite.outcomes(
            softhca("run", "--adapter", adapter, "--quiet", "--", *command, status=None).stderr
        )

    return outcomes


def test_the_suite_has_no_failure(run_suite, adapter):
    outcomes = run_suite(adapter)
    assert outcomes["FAIL"] | outcomes["ERROR"] == set()
    assert len(outcomes["ok"]) >= (80 if adapter == "soft" else 48)


@pytest.mark.skipif(not SHARED.exists(), reason="Soft-RoCE's outcomes are not part of this project")
def test_it_passes_what_soft_roce_passes_apart_from_rdma_cm_and_roce(run_suite):
    outcomes = run_suite("soft")
    lines = map(str.split, (SHARED / "data/rxe-suite.txt").read_text().splitlines())
    theirs = {words[1] for words in lines if words[0] == "PASS"}
    assert {
        name for name in theirs & outcomes["skipped"] if "rdmacm" not in name and "roce" not in name
    } == set()
