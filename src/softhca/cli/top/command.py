"""Samples the fabric once in each interval, and shows the readings on a terminal or writes them to a pipe."""

import io
import math
import os
import sys
import time
from collections.abc import Iterable
from itertools import count, islice

from softhca.api.client import Fabric
from softhca.cli.links import PortNames
from softhca.cli.top.columns import plain_table
from softhca.cli.top.readings import readings_between
from softhca.support.errors import FabricError


def write_tables(fabric: Fabric, interval: float, rounds: Iterable[int]) -> None:
    before = fabric._traffic()
    for _ in rounds:
        time.sleep(interval)
        after = fabric._traffic()
        print(plain_table(readings_between(before, after)), flush=True)
        before = after


def draw_screens(fabric: Fabric, interval: float, rounds: Iterable[int]) -> None:
    from softhca.cli.top.dashboard import Dashboard
    from softhca.cli.top.terminal import Terminal

    names, terminal = PortNames(fabric.status(counters=False)), Terminal()
    before = fabric._traffic()
    painter = Dashboard(names, before, before).lines
    with terminal.taken():
        for _ in rounds:
            if not terminal.show_until(time.monotonic() + interval, painter):
                return
            after = fabric._traffic()
            painter = Dashboard(names, before, after).lines
            before = after
    terminal.leave_behind(painter)


def show(fabric: Fabric, interval: float, times: int | None) -> None:
    if math.isnan(interval):
        raise FabricError("--interval is not a number")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The locale may lack a character of a name or of a bar.
    can_draw = sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
    (draw_screens if can_draw else write_tables)(fabric, interval, islice(count(), times))
