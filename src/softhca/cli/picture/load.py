"""The colours of `softhca draw --load`, and their legend.

The link that holds a job back is the one that needs longest for its traffic. So a direction's load is its
traffic divided by its rate, and a 1X link stands out among 4X links that have carried the same bytes.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from softhca.cli.links import Direction, Json, directions, width_and_speed
from softhca.cli.picture.arrangement import port_key
from softhca.cli.picture.markup import IDLE_COLOUR, TEXT_COLOUR, cell, coloured, escape, table


class Shade(NamedTuple):
    background: str
    text: str
    line_width: float


# Each shade is darker and wider than the one before, so the order does not depend on seeing colours.
SHADES = (
    Shade("#d3e88a", TEXT_COLOUR, 1.5),
    Shade("#7fcdaa", TEXT_COLOUR, 2.2),
    Shade("#2fa5c4", TEXT_COLOUR, 3),
    Shade("#2260b0", "white", 4),
    Shade("#12124f", "white", 5),
)
IDLE_SHARE = 0.02  # This leaves out directions that carry only acknowledgements or management packets.
BUSIEST_LISTED = 6
BYTE_UNITS = ("B", "kB", "MB", "GB", "TB")
KILO = 1000


def describe_bytes(count: float) -> str:
    for unit in BYTE_UNITS:
        if round(count) < KILO or unit == BYTE_UNITS[-1]:
            break
        count /= KILO
    return f"{count:.3g} {unit}"


class LoadScale:
    def __init__(self, status: Json, names: dict[str, str]) -> None:
        self.names = names
        ranked = sorted(directions(status), key=lambda one: -one.busy_time)
        self.longest = ranked[0].busy_time if ranked else 0
        self.busy = {port_key(one.sender): one for one in ranked if self.share(one) >= IDLE_SHARE}
        """The directions that get a colour, by their sending ports, the busiest first."""

    def share(self, direction: Direction) -> float:
        return direction.busy_time / self.longest if self.longest else 0

    def shade(self, direction: Direction) -> Shade:
        """It goes by the percentage that the legend prints."""
        return SHADES[math.ceil(round(self.share(direction) * 100) * len(SHADES) / 100) - 1]

    def place(self, end: Json) -> str:
        return f"{self.names[end['guid']]}:{end['port']}"

    def swatches(self, padding: int) -> str:
        step = 100 // len(SHADES)
        cells = [cell(f"under {IDLE_SHARE:.0%}", border=1, color=IDLE_COLOUR)]
        cells += [
            cell(coloured(f"to {step * number}%", shade.text), bgcolor=shade.background)
            for number, shade in enumerate(SHADES, 1)
        ]
        return table([cells], cellpadding=padding)

    def busiest(self, padding: int) -> str:
        headings = ("Busiest: from", "to", "link", "sent", "load", "waited for credits")
        rows = [[cell(f"<b>{heading}</b>", align="left") for heading in headings]]
        for one in list(self.busy.values())[:BUSIEST_LISTED]:
            texts = (
                self.place(one.sender),
                self.place(one.receiver),
                width_and_speed(one.link),
                describe_bytes(one.sent),
                f"{self.share(one):.0%}",
                f"{one.sender['waited']:.2f} s",
            )
            rows.append([cell(escape(f"{text}   "), align="left") for text in texts])
        return table(rows, cellpadding=padding // 4, border=1, color=IDLE_COLOUR)

    def legend(self, padding: int) -> Iterator[str]:
        """Yields the lines of the legend, as HTML."""
        if not self.busy:
            yield "No link has carried traffic yet."
            return
        yield "Load is the traffic since the start, divided by the link's rate. The busiest link has 100%."
        yield "A port has the colour of what it has sent. An adapter shows what came in and went out."
        yield self.swatches(padding)
        yield self.busiest(padding)
