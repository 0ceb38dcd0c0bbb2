"""The text above a picture: what the fabric has, what is wrong with it, and what the colours mean."""

from collections.abc import Iterable, Iterator, Sequence

from softhca.cli.links import Json, PortNames, width_and_speed
from softhca.cli.picture.load import PERCENT_PER_SHADE, SHADES, LoadScale
from softhca.cli.picture.markup import IDLE_COLOUR, TEXT_COLOUR, TROUBLE_COLOUR, cell, coloured, escape, table

LEAST_FONT_SIZE = 12
LETTERS_ACROSS = 130  # The legend grows with a wide picture, so that it is readable without zooming in.
MAX_LISTED = 6
BYTE_UNITS = ("B", "kB", "MB", "GB", "TB")
KILO = 1000


def describe_bytes(count: float) -> str:
    for unit in BYTE_UNITS:
        if round(count) < KILO or unit == BYTE_UNITS[-1]:
            break
        count /= KILO
    return f"{count:.3g} {unit}"


class Legend:
    def __init__(self, names: PortNames, picture_width: float) -> None:
        self.names = names
        self.font_size = max(LEAST_FONT_SIZE, round(picture_width / LETTERS_ACROSS))
        self.padding = self.font_size // 3
        self.lines: list[str] = []

    def label(self) -> str:
        return table(([cell(line)] for line in self.lines), cellspacing=self.padding)

    def add_sentence(self, sentence: str, colour: str = TEXT_COLOUR) -> None:
        self.lines.append(coloured(sentence, colour))

    def add_table(self, headings: Sequence[str], rows: Iterable[Sequence[str]], colour: str) -> None:
        cells = [[cell(f"<b>{heading}</b>", align="left") for heading in headings]]
        cells += [[cell(escape(f"{text}   "), align="left") for text in row] for row in rows]
        self.lines.append(table(cells, cellpadding=self.padding // 3, border=1, color=colour))

    def add_trouble(self, dead: list[str], defects: list[tuple[Json, list[str]]]) -> None:
        rows: list[Sequence[str]] = [
            (self.names.of_node(guid), "all of its neighbours", "dead switch") for guid in dead
        ]
        rows += [(*map(self.names.of, link["ends"]), "; ".join(found)) for link, found in defects]
        if rows[MAX_LISTED:]:
            rows[MAX_LISTED:] = [(f"and {len(rows) - MAX_LISTED} more", "", "")]
        if rows:
            self.add_table(("Trouble between", "and", " "), rows, TROUBLE_COLOUR)

    def add_load(self, load: LoadScale) -> None:
        if not load.busy:
            self.add_sentence("No link has carried traffic yet.")
            return
        self.add_sentence(
            "Load is the traffic since the start divided by the link's rate. The highest is 100%."
        )
        self.add_sentence(
            "A port has the colour of what it has sent. Adapters show what came in and went out."
        )
        self.lines.append(table([self.swatches()], cellpadding=self.padding))
        rows = (
            (
                self.names.of(one.sender),
                self.names.of(one.receiver),
                width_and_speed(one.link),
                describe_bytes(one.sent),
                f"{load.share(one):.0%}",
                f"{one.sender['waited']:.2f} s",
            )
            for one in list(load.busy.values())[:MAX_LISTED]
        )
        self.add_table(
            ("Busiest from", "to", "link", "sent", "load", "waited for credits"), rows, IDLE_COLOUR
        )

    def swatches(self) -> Iterator[str]:
        yield cell("idle", border=1, color=IDLE_COLOUR)
        for number, shade in enumerate(SHADES, 1):
            yield cell(coloured(f"to {PERCENT_PER_SHADE * number}%", shade.text), bgcolor=shade.background)
