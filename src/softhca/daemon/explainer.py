"""Keeps the newest explanations for `softhca logs` and the Python API, and limits how many reach the log."""

import logging
from collections import deque
from dataclasses import dataclass

from softhca.daemon.log import DAEMON_LOG
from softhca.scheduler import SECOND, Scheduler, Timer
from softhca.support.text import printable

KEPT_LINES = 2000
KEPT_LENGTH = 4096
LINES_AT_ONCE = 20
LINE_INTERVAL = SECOND // 2


@dataclass
class RateLimit:
    """Lets LINES_AT_ONCE lines through, and then one in each LINE_INTERVAL."""

    used_until: int = 0
    """Each line that passes moves this time forward by one interval."""
    suppressed: int = 0


class Explainer(logging.Filter):
    """A filter for the logger of explanations.

    Each node has its own rate limit, so that one program's many failures cannot hide those of the others.
    """

    def __init__(self, scheduler: Scheduler, quiet: bool) -> None:
        super().__init__()
        self.scheduler = scheduler
        self.quiet = quiet
        self.count = 0
        self.kept: deque[tuple[int, float, str]] = deque(maxlen=KEPT_LINES)
        """Each has its number, its time of day as `time.time` gives it, and its text."""
        self.limits: dict[str, RateLimit] = {}
        self.timer = Timer(scheduler, self.report_suppressed)

    def recent(self, start: int) -> tuple[int, list[tuple[float, str]]]:
        """Returns how many explanations there have been, and the kept ones from number `start` on."""
        return self.count, [(time, line) for number, time, line in self.kept if number >= start]

    def filter(self, record: logging.LogRecord) -> bool:
        self.kept.append((self.count, record.created, printable(record.getMessage()[:KEPT_LENGTH])))
        self.count += 1
        if self.quiet:
            return False
        now = self.scheduler.now
        limit = self.limits.setdefault(vars(record)["node"], RateLimit())
        if limit.used_until - now >= LINES_AT_ONCE * LINE_INTERVAL:
            limit.suppressed += 1
            if not self.timer.is_running():
                self.timer.start(LINES_AT_ONCE * LINE_INTERVAL)
            return False
        limit.used_until = max(limit.used_until, now) + LINE_INTERVAL
        return True

    def report_suppressed(self) -> None:
        for node, limit in self.limits.items():
            if limit.suppressed:
                DAEMON_LOG.warning("%s: %d more failures were not explained", node, limit.suppressed)
                limit.suppressed = 0
