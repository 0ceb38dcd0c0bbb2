"""Settings and fixtures for all tests. CONTRIBUTING.md says which target of `make` runs which tests."""

import os
import random
from itertools import groupby

import pytest
from extra import is_extra
from harness import ROOT
from hypothesis import HealthCheck, settings
from pingpongs import Pingpong

# The tests in these folders start fabrics and real programs. All others run in pytest's own process.
FOLDERS_WITH_PROGRAMS = {ROOT / "tests/stock", ROOT / "tests/guest"}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--shuffle", type=int, metavar="SEED", help="run files and their tests in a random order"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if os.geteuid() == 0 and any(item.path.parent in FOLDERS_WITH_PROGRAMS for item in items):
        advice = "run `make test`, or pytest as an ordinary user"
        pytest.exit(f"root passes permission checks that stop other users: {advice}", 1)
    for item in items:
        if is_extra(item.nodeid):
            item.add_marker(pytest.mark.extra)
    if (seed := config.getoption("shuffle")) is not None:
        # A file's tests stay together, so that they still share its fixtures.
        chance = random.Random(seed)
        files = [list(tests) for _, tests in groupby(items, key=lambda item: item.path)]
        items[:] = [
            item for tests in chance.sample(files, len(files)) for item in chance.sample(tests, len(tests))
        ]


@pytest.fixture(scope="session")
def pingpong(tmp_path_factory):
    return Pingpong(tmp_path_factory.mktemp("pingpong"))
