from functools import cache

import pytest
import suite
from harness import SHARED, softhca


@pytest.fixture(scope="module")
def run_suite(tmp_path_factory):
    command = suite.unpack(tmp_path_factory.mktemp("suite"))

    @cache
    def outcomes(adapter, link="ib"):
        return suite.outcomes(
            softhca(
                "run", "--adapter", adapter, "--link", link, "--quiet", "--", *command, status=None
            ).stderr
        )

    return outcomes


def test_the_suite_has_no_failure(run_suite, adapter):
    outcomes = run_suite(adapter)
    assert outcomes["FAIL"] | outcomes["ERROR"] == set()
    assert len(outcomes["ok"]) >= (100 if adapter == "soft" else 56)  # a few skip at random


def test_the_suite_has_no_failure_on_roce(run_suite):
    outcomes = run_suite("soft", "roce")
    assert outcomes["FAIL"] | outcomes["ERROR"] == set()
    assert len(outcomes["ok"]) >= 103


@pytest.mark.skipif(not SHARED.exists(), reason="Soft-RoCE's outcomes are not part of this project")
def test_on_roce_it_passes_all_that_soft_roce_passes(run_suite):
    lines = map(str.split, (SHARED / "data/rxe-suite.txt").read_text().splitlines())
    theirs = {words[1] for words in lines if words[0] == "PASS"}
    assert theirs - run_suite("soft", "roce")["ok"] == set()
