"""Turns what the checks report into findings: it names their places, merges repeats, and prints each once.

The symbolizer can take seconds, and the daemon must go on serving meanwhile. So another thread waits for it.
"""

import os
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from softhca.api.findings import Call, Finding, FindingKind
from softhca.loop import Loop
from softhca.sanitizer.stacks import Stack, symbolize

MAX_REPORTS = 1000  # Past this many different ones, all further reports of a kind count as one finding.
NAMED_LEFTOVERS, SHOWN_LEFTOVERS = 50, 5
Calls = tuple[tuple[str, Stack], ...]


class ProgramId(NamedTuple):
    """The process that a finding is about."""

    node: str
    pid: int


@dataclass
class Report:
    """All occurrences of one kind with the same stacks. `latest` numbers the last among all occurrences."""

    count: int = 0
    latest: int = 0


def name_calls(calls: Calls) -> tuple[Call, ...]:
    return tuple(Call(role, frames) for role, stack in calls if (frames := symbolize(stack)))


class FindingLog:
    def __init__(
        self,
        loop: Loop,
        print_line: Callable[[str], None],
        suppressions: Sequence[tuple[str, str]],
        quiet: bool,
    ) -> None:
        self.print_line = print_line
        self.suppressions = suppressions
        self.quiet = quiet
        self.occurrences = 0
        self.reports: dict[tuple[str, Calls], Report] = {}
        self.findings: dict[object, tuple[Finding, list[Report]]] = {}
        """Reports of one kind make one finding if they show the same frames for their first call."""
        self.symbolizer = ThreadPoolExecutor(max_workers=1)
        self.pending: deque[tuple[Future[tuple[Call, ...]], Callable[[tuple[Call, ...]], None]]] = deque()
        self.wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        loop.watch(self.wakeup, self.publish_ready)

    def report(
        self, kind: FindingKind, program: ProgramId, message: str, *involved: tuple[str, Stack]
    ) -> None:
        """`involved` has a verb and a stack for each call, the mistaken one first. A stack may be empty."""
        calls = tuple(one for one in involved if one[1])
        if (kind.name, calls) not in self.reports and len(self.reports) >= MAX_REPORTS:
            calls = ()
        if (report := self.reports.get((kind.name, calls))) is None:
            report = self.reports[kind.name, calls] = Report()
            self.when_named(calls, partial(self.add, Finding(kind.name, *program, message, (), 1), report))
        self.occurrences += 1
        report.count += 1
        report.latest = self.occurrences

    def when_named(self, calls: Calls, publish: Callable[[tuple[Call, ...]], None]) -> None:
        future = self.symbolizer.submit(name_calls, calls)
        self.pending.append((future, publish))
        future.add_done_callback(lambda _: os.eventfd_write(self.wakeup, 1))

    def publish_ready(self) -> None:
        os.eventfd_read(self.wakeup)
        while self.pending and self.pending[0][0].done():
            self.publish_next()

    def publish_all(self) -> None:
        while self.pending:
            self.publish_next()

    def publish_next(self) -> None:
        future, publish = self.pending.popleft()
        publish(future.result())

    def add(self, unnamed: Finding, report: Report, calls: tuple[Call, ...]) -> None:
        finding = replace(unnamed, calls=calls)
        if self.is_suppressed(finding):
            return
        shown = finding.kind, tuple(line for call in calls[:1] for line in call.lines())
        if shown not in self.findings:
            self.findings[shown] = finding, []
            for line in finding.lines():
                self.print_line(line)
        self.findings[shown][1].append(report)

    def is_suppressed(self, finding: Finding) -> bool:
        """A pattern may also name a module, since a stripped one has no names for its functions."""
        frames = [frame for call in finding.calls for frame in call.frames]
        names = [one.function for one in frames if one.function] + [
            os.path.basename(one.module) for one in frames
        ]
        return any(
            kind == finding.kind and (not pattern or any(is_named(name, pattern) for name in names))
            for kind, pattern in self.suppressions
        )

    def since(self, start: int) -> tuple[int, list[Finding]]:
        """How many occurrences there have been, and the findings that have one after the first `start`."""
        self.publish_all()
        return self.occurrences, [
            replace(finding, count=sum(one.count for one in reports))
            for finding, reports in self.findings.values()
            if any(one.latest > start for one in reports)
        ]

    def sum_up_leftovers(self, program: ProgramId, regions: Sequence[tuple[Stack, int]]) -> None:
        """Says which regions, with which lengths, were never deregistered. That is no finding."""
        if self.quiet or not regions:
            return
        counts = Counter(stack for stack, _ in regions).most_common(NAMED_LEFTOVERS)
        what = "1 region" if len(regions) == 1 else f"{len(regions)} regions"
        size = sum(length for _, length in regions)
        headline = f"{program.node}: process {program.pid} has left {what} registered, with {size} bytes"
        calls = tuple((str(count), stack) for stack, count in counts)
        self.when_named(calls, partial(self.print_leftovers, headline))

    def print_leftovers(self, headline: str, calls: tuple[Call, ...]) -> None:
        """The role of each call is its number of regions. Calls that look the same are added up."""
        counts: Counter[tuple[str, ...]] = Counter()
        for call in calls:
            counts[tuple(Call("registered", call.frames).lines())] += int(call.role)
        self.print_line(headline)
        for (first, *callers), count in counts.most_common(SHOWN_LEFTOVERS):
            for line in (f"  {count} {first.lstrip()}", *callers):
                self.print_line(line)


def is_named(name: str, pattern: str) -> bool:
    """The name of a C++ function ends with its parameters, which a pattern may leave out."""
    return any(fnmatchcase(one, pattern) for one in (name, name.partition("(")[0]))
