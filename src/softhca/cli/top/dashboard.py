"""Fits the readings into a terminal. All text is rich's `Text`, so a name is never taken for markup."""

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from softhca.cli.links import Json, PortNames, dead_switches, is_down, shared_defects, touches
from softhca.cli.table import count
from softhca.cli.top.columns import COLUMNS
from softhca.cli.top.readings import Interval, Reading, readings_between
from softhca.support.text import printable

BAR = ""  # The heading of the column that draws the load and the waiting
ORDER = ("FROM", "TO", "LINK", "MB/S", "LOAD", "WAIT", BAR, "PACKETS/S", "RETRIES", "DISCARDS", "ERRORS")
# A terminal has as many columns as fit beside the names, in this order. The first four may shorten the names.
ESSENTIAL = ("LOAD", "WAIT", "MB/S", "LINK")
OPTIONAL = (BAR, "RETRIES", "DISCARDS", "ERRORS", "PACKETS/S")
LEFT_ALIGNED = ("FROM", "TO", "LINK", BAR)
LEAST_WIDTHS = {"MB/S": len("100.00"), BAR: 10}  # The columns would otherwise move with their values.
SHORTEST_NAME = 10
LEAST_PACE = 0.95
GAP = "  "
FRAME_LINES = 3  # The summary, the headings and the last line
TROUBLE_STYLE, OLD_TROUBLE_STYLE, FULL_STYLE, WAIT_STYLE = "bold red", "red", "bold cyan", "yellow"


def shortened(name: str, width: int) -> str:
    """Cuts out the middle, and keeps more of the end, where the numbers and the port stand."""
    if cell_len(name) <= width:
        return name
    head = set_cell_size(name, (width - 1) // 3) + "…"
    tails = (name[start:] for start in range(len(name) + 1))
    return head + next(tail for tail in tails if cell_len(head + tail) <= width)


def bar(reading: Reading) -> Text:
    width = LEAST_WIDTHS[BAR]
    sending = round((reading.load or 0) * width)
    waiting = min(round(reading.waiting * width), width - sending)
    return Text.assemble(("█" * sending, "cyan"), ("░" * waiting, WAIT_STYLE))


class Dashboard:
    def __init__(self, names: PortNames, before: Json, after: Json) -> None:
        self.names = names
        self.switches = {switch["guid"] for switch in after["switches"]}
        self.dead = dead_switches(after)
        self.shared_defects = shared_defects(after)
        self.interval = Interval.between(before, after)
        self.readings = readings_between(before, after, self.shared_defects)

    def cell(self, heading: str, reading: Reading) -> Text:
        if heading == BAR:
            return bar(reading)
        if heading in ("FROM", "TO"):
            return Text(self.names.of(reading.sender if heading == "FROM" else reading.receiver))
        styles = {
            "LINK": TROUBLE_STYLE * reading.is_failing,
            "LOAD": FULL_STYLE * reading.is_full,
            "WAIT": WAIT_STYLE * reading.is_held_back,
        }
        return Text(COLUMNS[heading](reading), styles.get(heading, ""))

    def column_widths(self, shown: list[Reading], width: int) -> dict[str, int]:
        def needed(heading: str) -> int:
            cells = (self.cell(heading, one).cell_len for one in shown)
            return max(len(heading), LEAST_WIDTHS.get(heading, 0), *cells)

        names = max(needed("FROM"), needed("TO"))
        widths, room = {}, width - len(GAP)
        has_bar = any(one.load is not None for one in shown)
        for heading in (*ESSENTIAL, *(one for one in OPTIONAL if one != BAR or has_bar)):
            left = room - needed(heading) - len(GAP)
            if left < 2 * (min(names, SHORTEST_NAME) if heading in ESSENTIAL else names):
                break
            widths[heading], room = needed(heading), left
        widths["FROM"] = widths["TO"] = max(min(names, room // 2), 1)
        return {heading: widths[heading] for heading in ORDER if heading in widths}

    def row(self, reading: Reading, widths: dict[str, int]) -> Text:
        cells = {heading: self.cell(heading, reading) for heading in widths}
        for heading in ("FROM", "TO"):
            cells[heading] = Text(shortened(cells[heading].plain, widths[heading]))
        return aligned(cells, widths, "dim" if reading.is_idle() and not reading.has_trouble else "")

    def trouble_entries(self) -> list[list[Reading | Text]]:
        """A link has a row for each direction that is in use, and then a line that says what is wrong."""
        notes = [f"! All links: {printable(defect)}" for defect in self.shared_defects]
        notes += [f"! {self.names.of_node(guid)} is dead: all of its links are down" for guid in self.dead]
        entries: list[list[Reading | Text]] = [[Text(note, TROUBLE_STYLE)] for note in notes]
        by_link: dict[int, list[Reading]] = {}
        for one in self.readings:
            if one.has_trouble and not touches(one.link, self.dead):
                by_link.setdefault(id(one.link), []).append(one)
        for first, second in by_link.values():
            style = TROUBLE_STYLE if first.is_failing else OLD_TROUBLE_STYLE
            note = Text(f"  ! {COLUMNS['TROUBLE'](first)}", style)
            entries.append([first, note] if second.is_idle() else [first, second, note])
        return entries

    def body(self, height: int) -> list[Reading | Text]:
        """Trouble comes first, but it leaves up to half of the lines to the busiest of the sound links."""
        sound = [one for one in self.readings if not one.has_trouble]
        room = height - min(sum(not one.is_idle() for one in sound), height // 2)
        entries = self.trouble_entries()
        lines: list[Reading | Text] = []
        for number, entry in enumerate(entries):
            if lines and len(lines) + len(entry) + (number + 1 < len(entries)) > room:
                lines.append(Text(f"! and {len(entries) - number} more: see `softhca status`", TROUBLE_STYLE))
                break
            lines += entry
        return [*lines, *sound][:height]

    def lines(self, width: int, height: int) -> list[Text]:
        body = self.body(max(height - FRAME_LINES, 1))
        shown = [one for one in body if isinstance(one, Reading)]
        widths = self.column_widths(shown, width)
        headings = aligned({heading: Text(heading) for heading in widths}, widths, "reverse")
        headings.align("left", width)
        rows = [self.row(one, widths) if isinstance(one, Reading) else one for one in body]
        lines = [self.summary(), headings, *rows, self.last_line()]
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        return lines[:height]

    def summary(self) -> Text:
        readings = self.readings
        links = readings_per_link(readings)
        down = sum(is_down(one.link) for one in links)
        impaired = sum(one.is_failing for one in links) - down
        full = len(readings_per_link([one for one in readings if one.is_full]))
        in_use = len(readings_per_link([one for one in readings if not one.is_idle()]))
        parts = [Text(f"{count(len(links), 'link')}: {in_use} in use")]
        for number, words, style in (
            (full, "full", FULL_STYLE),
            (down, "down", TROUBLE_STYLE),
            (impaired, "impaired", TROUBLE_STYLE),
        ):
            parts += [Text(f"{number} {words}", style)] * bool(number)
        sent = sum(one.megabytes_per_second for one in readings if one.sender["guid"] not in self.switches)
        return Text(", ").join(parts).append(f". Adapters send {sent:.1f} MB/s.")

    def last_line(self) -> Text:
        if (pace := self.interval.link_seconds / self.interval.seconds) < LEAST_PACE:
            return Text(
                f"q quits. The fabric cannot keep up: links run at {pace:.0%} of their rates.", TROUBLE_STYLE
            )
        if any(one.load is not None for one in self.readings):
            return Text("q quits. LOAD: share of capacity. WAIT: share of time without credits.", "dim")
        return Text("q quits. Links have no LOAD or WAIT, unless the fabric has --slowdown.", "dim")


def readings_per_link(readings: list[Reading]) -> list[Reading]:
    return list({id(one.link): one for one in readings}.values())


def aligned(cells: dict[str, Text], widths: dict[str, int], style: str) -> Text:
    for heading, text in cells.items():
        text.align("left" if heading in LEFT_ALIGNED else "right", widths[heading])
    return Text(GAP, style).join(cells.values())
