"""The box of a switch. It lists the switch's adapters, and has its other ports along its top and bottom."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from softhca.cli.links import Json
from softhca.cli.picture.markup import (
    LINE_COLOUR,
    LINE_HEIGHT,
    MARGIN,
    SPACE,
    SWITCH_COLOUR,
    TEXT_COLOUR,
    TROUBLE_COLOUR,
    cell,
    coloured,
    table,
    text_width,
)

MAX_LINES = 24  # A longer list of adapters gets another column.
TITLE_HEIGHT = 2 * LINE_HEIGHT
BORDER = 1
UP, DOWN = -1, 1  # The sides of a box. Our y grows downwards.
LOAD_WIDTH = text_width(" out")
Painter = Callable[[Json], tuple[str, str] | None]
"""Gives the colours of the background and of the text for an end of a link, if it has sent enough."""


class ListedAdapter(NamedTuple):
    switch_end: Json
    adapter_end: Json
    name: str
    note: str
    is_trouble: bool


@dataclass
class Box:
    guid: str
    title: str
    detail: str
    highest_port: int
    shows_load: bool = False
    is_dead: bool = False
    adapters: list[ListedAdapter] = field(default_factory=list)
    ports: dict[int, list[Json]] = field(default_factory=lambda: {UP: [], DOWN: []})
    """For each side, the ends of the links that leave it, from left to right."""
    x: float = 0  # This and the next are the centre.
    y: float = 0
    height: int = 0  # The boxes of a row are equally high, so that no cable passes behind one.

    @property
    def port_width(self) -> int:
        return text_width(str(self.highest_port).zfill(2))

    def columns(self) -> list[list[ListedAdapter]]:
        lines = math.ceil(len(self.adapters) / (math.ceil(len(self.adapters) / MAX_LINES) or 1)) or 1
        return [self.adapters[start : start + lines] for start in range(0, len(self.adapters), lines)]

    def column_width(self, column: list[ListedAdapter]) -> int:
        names = max(text_width(f" {one.name} {one.note}".rstrip()) for one in column)
        return self.port_width + names + 2 * LOAD_WIDTH * self.shows_load

    def width(self) -> int:
        listed = sum(map(self.column_width, self.columns()))
        ports = max(map(len, self.ports.values())) * self.port_width
        return max(listed, ports, text_width(self.title) + MARGIN, text_width(self.detail)) + 2 * BORDER

    def least_height(self) -> int:
        return TITLE_HEIGHT + LINE_HEIGHT * max(map(len, self.columns()), default=0) + 2 * BORDER

    def port_positions(self) -> Iterator[tuple[Json, float, float, int]]:
        """Yields each end, the point at which its cable begins, and its side."""
        for side, ends in self.ports.items():
            for index, end in enumerate(ends):
                x = self.x + (index - (len(ends) - 1) / 2) * self.port_width
                yield end, x, self.y + side * (self.height / 2 + LINE_HEIGHT), side

    def port_cell(self, end: Json, paint: Painter) -> str:
        background, colour = paint(end) or ("white", TEXT_COLOUR)
        size = {"width": self.port_width, "height": LINE_HEIGHT}
        return cell(coloured(str(end["port"]), colour), bgcolor=background, border=BORDER, **size)

    def adapter_cells(self, adapter: ListedAdapter, width: int, paint: Painter) -> Iterator[str]:
        port = coloured(str(adapter.switch_end["port"]), LINE_COLOUR)
        yield cell(port, width=self.port_width, height=LINE_HEIGHT, align="right")
        background, colour = (TROUBLE_COLOUR, "white") if adapter.is_trouble else ("white", TEXT_COLOUR)
        name = SPACE + coloured(adapter.name, colour)
        if adapter.note:
            name += f"<b>{SPACE}{coloured(adapter.note, colour)}</b>"
        width -= self.port_width + 2 * LOAD_WIDTH * self.shows_load
        yield cell(name, bgcolor=background, align="left", width=width)
        if self.shows_load:
            for word, sender in (("in", adapter.switch_end), ("out", adapter.adapter_end)):
                if colours := paint(sender):
                    yield cell(coloured(word, colours[1]), bgcolor=colours[0], width=LOAD_WIDTH)
                else:
                    yield cell(width=LOAD_WIDTH)

    def label(self, paint: Painter) -> str:
        background, colour = (TROUBLE_COLOUR, "white") if self.is_dead else (SWITCH_COLOUR, TEXT_COLOUR)
        title = f"<b>{coloured(self.title, colour)}</b><br/>{coloured(self.detail, colour)}"
        rows = [cell(title, bgcolor=background, width=self.width() - 2 * BORDER, height=TITLE_HEIGHT)]
        if columns := self.columns():
            widths = list(map(self.column_width, columns))
            widths[-1] += self.width() - 2 * BORDER - sum(widths)
            lists = [
                table(
                    (self.adapter_cells(one, width, paint) for one in column),
                    fixedsize="true",
                    width=width,
                    height=len(column) * LINE_HEIGHT,
                    valign="top",
                )
                for column, width in zip(columns, widths, strict=True)
            ]
            rows.append(cell(table([[cell(one, valign="top") for one in lists]])))
        if spare := self.height - self.least_height():
            rows.append(cell(height=spare))
        return table(([row] for row in rows), border=BORDER, color=LINE_COLOUR, bgcolor="white")

    def nodes(self, paint: Painter) -> Iterator[tuple[str, float, float, str]]:
        """Yields the name, the centre and the label of each node that Graphviz draws for this box."""
        yield self.guid, self.x, self.y, self.label(paint)
        for side, ends in self.ports.items():
            if ends:
                label = table([[self.port_cell(end, paint) for end in ends]], color=LINE_COLOUR)
                yield (
                    f"{self.guid} ports {side}",
                    self.x,
                    self.y + side * (self.height + LINE_HEIGHT) / 2,
                    label,
                )
