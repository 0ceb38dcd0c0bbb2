import pytest
import suite
from harness import SHARED, softhca


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    command = suite.unpack(tmp_path_factory.mktemp("suite"))
    return suite.outcomes(softhca("run", "--quiet", "--", *command, status=None).stderr)


def test_the_suite_has_no_failure(outcomes):
    assert outcomes["FAIL"] | outcomes["ERROR"] == set()
    assert len(outcomes["ok"]) >= 80


@pytest.mark.skipif(not SHARED.exists(), reason="Soft-RoCE's outcomes are not part of this project")
def test_it_passes_what_soft_roce_passes_apart_from_rdma_cm_and_roce(outcomes):
    lines = map(str.split, (SHARED / "data/rxe-suite.txt").read_text().splitlines())
    theirs = {words[1] for words in lines if words[0] == "PASS"}
    assert {
        name for name in theirs & outcomes["skipped"] if "rdmacm" not in name and "roce" not in name
    } == set()
