"""The `fabric` fixture. pytest finds this plugin once softhca is installed."""

import os
import traceback
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import pytest

from softhca.api.client import Fabric
from softhca.api.environment import NODE_VARIABLE
from softhca.support.errors import FabricError, InternalError

if TYPE_CHECKING:
    import pluggy

# A test's fabric, and the numbers of explanations and of findings that it had before the test began.
WATCHED = pytest.StashKey[tuple[Fabric, int, int | None]]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "fabric(**options): the options of the test's own softhca fabric")


@pytest.fixture
def fabric(request: pytest.FixtureRequest) -> Iterator[Fabric]:
    """A softhca fabric: the one that pytest runs on, or else a new one."""
    marker = request.node.get_closest_marker("fabric")
    joined = Fabric.current() if marker is None and NODE_VARIABLE in os.environ else None
    with joined or Fabric(**({} if marker is None else marker.kwargs)) as running:
        request.node.stash[WATCHED] = running, running.explanations_so_far(), running.findings_so_far()
        yield running
        if joined is not None:
            joined.fault("clear")


def fail_on_internal_error(watched: Fabric, report: pytest.TestReport) -> None:
    """Fails the test after an internal error, because even a pass or a skip cannot be trusted then."""
    try:
        watched.check()
    except InternalError as error:
        text = "".join(traceback.format_exception_only(error))
        if report.failed:
            report.sections.append(("softhca's internal error", text))
        else:
            report.outcome, report.longrepr = "failed", text
            vars(report).pop("wasxfail", None)


def describe_findings(item: pytest.Item) -> str:
    watched, _, start = item.stash[WATCHED]
    with suppress(FabricError):  # That is reported as an internal error.
        return "" if start is None else "\n\n".join(map(str, watched.findings(start)))
    return ""


# This fails the test's call itself, so an xfail mark can expect a finding.
@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    if WATCHED in item.stash and (findings := describe_findings(item)):
        pytest.fail(findings, pytrace=False)


# With `tryfirst`, this wrapper is the last to change the report, so an xfail mark cannot hide an internal
# error.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, "pluggy.Result[pytest.TestReport]", None]:
    report = (yield).get_result()
    if report.when == "call" and WATCHED in item.stash:
        watched, start, _ = item.stash[WATCHED]
        fail_on_internal_error(watched, report)
        if report.failed:
            if (findings := describe_findings(item)) and findings not in report.longreprtext:
                report.sections.append(("softhca's findings", findings))
            with suppress(FabricError):
                report.sections.append(("softhca's explanations", "\n".join(watched.explanations(start))))
