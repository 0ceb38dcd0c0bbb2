"""`softhca top`: the traffic of each link, over the last interval."""

import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

from softhca.api.client import Fabric
from softhca.cli.table import table
from softhca.support.text import printable

HEADINGS = ("FROM", "TO", "STATE", "MB/S", "PACKETS/S", "RETRIES", "DISCARDS", "ERRORS")
MEGABYTES_PER_WORD = 4e-6
CLEAR_SCREEN = "\x1b[H\x1b[J"


def directions(status: dict[str, Any]) -> Iterator[Sequence[dict[str, Any]]]:
    for link in status["links"]:
        yield link["ends"]
        yield link["ends"][::-1]


def render(before: dict[str, Any], after: dict[str, Any], seconds: float, lines: int | None) -> str:
    """Returns the table, with the busiest links first. Retries, discards and errors are totals."""
    rows = []
    for (old, _), (sender, receiver) in zip(directions(before), directions(after), strict=True):
        now = sender["counters"]
        words, packets = (
            max(now[name] - old["counters"][name], 0) / seconds for name in ("xmit_data", "xmit_packets")
        )
        places = [f"{printable(end['node'])}:{end['port']}" for end in (sender, receiver)]
        totals = (now["retries"], now["xmit_discards"], receiver["counters"]["rcv_errors"])
        rows.append(
            (words, (*places, sender["state"], f"{words * MEGABYTES_PER_WORD:.2f}", round(packets), *totals))
        )
    rows.sort(key=lambda row: -row[0])
    return table([HEADINGS, *(row for _, row in rows)][:lines])


def show(fabric: Fabric, interval: float, times: int | None) -> None:
    is_terminal = sys.stdout.isatty()
    before, then = fabric.status(), time.monotonic()
    for _ in islice(count(), times):
        time.sleep(interval)
        after, now = fabric.status(), time.monotonic()
        lines = shutil.get_terminal_size().lines - 1 if is_terminal else None
        print(CLEAR_SCREEN * is_terminal + render(before, after, now - then, lines), flush=True)
        before, then = after, now
