"""The daemon's log handlers, which write explanations and the trace to standard error."""

import logging
import os
import select
import sys
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from softhca.scheduler import SECOND, Scheduler, Timer
from softhca.support.text import printable
from softhca.trace import EXPLANATIONS, TRACE, select_topics

KEPT_LINES = 200
LINES_AT_ONCE = 20
LINE_INTERVAL = SECOND // 2


def write_if_ready(data: bytes) -> None:
    """Drops what standard error has no room for: if we waited for its reader, the whole fabric would too."""
    with suppress(OSError):
        while data and select.select([], [sys.stderr], [], 0)[1]:
            data = data[os.write(sys.stderr.fileno(), data[: select.PIPE_BUF]) :]


def write_line(text: str) -> None:
    write_if_ready(f"softhca: {printable(text)}".encode()[: select.PIPE_BUF - 1] + b"\n")


class TraceWriter(logging.Handler):
    """Unlike the explainer, it waits for its reader, because a trace with gaps would mislead."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            print(printable(f"softhca: {record.getMessage()}"), file=sys.stderr, flush=True)


@dataclass
class Allowance:
    spent_until: int = 0
    withheld: int = 0


class Explainer(logging.Handler):
    """Each node has its own allowance, so that a noisy program cannot drown the others."""

    def __init__(self, scheduler: Scheduler, quiet: bool) -> None:
        super().__init__()
        self.scheduler = scheduler
        self.quiet = quiet
        self.count = 0
        self.kept: deque[tuple[int, str]] = deque(maxlen=KEPT_LINES)
        self.allowances: dict[str, Allowance] = {}
        self.timer = Timer(scheduler, self.report_withheld)

    def recent(self, start: int) -> tuple[int, list[str]]:
        """How many there have been, and those from number `start` on that are still kept."""
        return self.count, [line for number, line in self.kept if number >= start]

    def emit(self, record: logging.LogRecord) -> None:
        node, line = vars(record)["node"], record.getMessage()
        self.kept.append((self.count, printable(line)))
        self.count += 1
        if self.quiet:
            return
        now = self.scheduler.now
        allowance = self.allowances.setdefault(node, Allowance())
        if allowance.spent_until - now >= LINES_AT_ONCE * LINE_INTERVAL:
            allowance.withheld += 1
            if not self.timer.is_running():
                self.timer.start(LINES_AT_ONCE * LINE_INTERVAL)
            return
        allowance.spent_until = max(allowance.spent_until, now) + LINE_INTERVAL
        write_line(line)

    def report_withheld(self) -> None:
        for node, allowance in self.allowances.items():
            if allowance.withheld:
                write_line(f"{node}: {allowance.withheld} more failures were not explained")
                allowance.withheld = 0


def start_logging(explainer: Explainer, topics: Collection[str]) -> None:
    EXPLANATIONS.addHandler(explainer)
    TRACE.addHandler(TraceWriter())
    select_topics(topics)
