import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart():
    if os.geteuid() == 0:
        pytest.exit(
            "root passes checks that stop other users: run `make test`, or pytest as an ordinary user", 1
        )
