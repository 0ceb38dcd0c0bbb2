"""`softhca draw`: a picture of the fabric, laid out by Graphviz.

A dot for each adapter and a line for each cable would be a tangle at a hundred nodes. So each switch is
a box that lists its adapters, and parallel cables are one line.
"""

import html
import math
import shutil
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mode
from typing import Any

from softhca.cli.status import totals
from softhca.support.errors import FabricError
from softhca.support.overwriting import check_replaceable
from softhca.support.text import printable

FORMATS = {".svg": "svg", ".png": "png", ".dot": None, ".gv": None}
KINDS = {  # For each format, what messages call such a file, and how we recognize one.
    "svg": ("an SVG picture", rb"\A(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<svg\b"),
    "png": ("a PNG picture", rb"\A\x89PNG"),
    None: ("a Graphviz graph", rb"(?m)^[ \t]*(strict\s+)?(di)?graph\b[^\n{]*\s*\{"),
}
MAX_SWITCHES = 512  # With more switches, Graphviz takes minutes.
LAYOUT_TIMEOUT = 300
ROWS_PER_COLUMN = 12
SWITCH_COLOUR, LINE_COLOUR, DOWN_COLOUR = "#dbe7f6", "#5b7699", "#cc3333"
FEW_LINES = 24  # Up to this many lines each get a label. With more, only the unusual ones do.
Json = dict[str, Any]


def escape(words: str) -> str:
    """Escapes text for an HTML label. Graphviz expands backslashes even there."""
    return html.escape(printable(words)).replace("\\", "\\\\") or " "


def rate(link: Json) -> str:
    return "down" if link["state"] == "DOWN" else f"{link['width']} {link['speed']}"


def box(title: str, detail: str, entries: list[str]) -> str:
    columns = max(math.ceil(len(entries) / ROWS_PER_COLUMN), 1)
    height = math.ceil(len(entries) / columns)
    rows = [f'<td colspan="{columns}" bgcolor="{SWITCH_COLOUR}"><b>{escape(title)}</b><br/>{detail}</td>']
    rows += [
        "".join(f'<td align="left">{entry}</td>' for entry in entries[row::height]) for row in range(height)
    ]
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return (
        f'<<table border="1" cellborder="0" cellspacing="0" cellpadding="2" bgcolor="white">{body}</table>>'
    )


def distances(starts: list[str], neighbours: dict[str, set[str]]) -> dict[str, int]:
    """Returns how many hops each node is from the nearest of `starts`."""
    found = dict.fromkeys(starts, 0)
    for guid in (queue := list(starts)):
        for other in sorted(neighbours[guid] - found.keys()):
            found[other] = found[guid] + 1
            queue.append(other)
    return found


class Picture:
    def __init__(self, status: Json) -> None:
        self.totals = totals(status)
        self.switches = {switch["guid"]: switch for switch in status["switches"]}
        self.adapters = {
            device["guid"]: f"{node['name']} {device['name']}"
            for node in status["nodes"]
            for device in node["devices"]
        }
        self.usual_rate = mode(map(rate, status["links"])) if status["links"] else ""
        # The adapters that each box lists, by switch and port.
        self.entries: dict[str, dict[int, str]] = defaultdict(dict)
        self.listed: set[str] = set()
        self.bundles: Counter[tuple[str, str, str]] = Counter()
        self.neighbours: dict[str, set[str]] = defaultdict(set)
        for link in status["links"]:
            self.add(link)
        # A switch's level is its distance from the leaf switches, which have many adapters. A spine switch
        # may have a few too, such as its own aggregation node.
        few = math.isqrt(max(map(len, self.entries.values()), default=0)) // 2
        self.levels = distances(
            [guid for guid, one in self.entries.items() if len(one) > few], self.neighbours
        )
        self.plain_cables = mode(self.bundles.values()) if len(self.bundles) > FEW_LINES else 0

    def add(self, link: Json) -> None:
        near, far = sorted(link["ends"], key=lambda end: (end["guid"] not in self.switches, end["guid"]))
        if near["guid"] in self.switches and far["guid"] in self.adapters:
            colour = DOWN_COLOUR if rate(link) == "down" else LINE_COLOUR
            note = "" if rate(link) == self.usual_rate else f' <font color="{colour}">{rate(link)}</font>'
            number = f'<font color="{LINE_COLOUR}">{near["port"]}</font>'
            self.entries[near["guid"]][near["port"]] = f"{number} {escape(self.adapters[far['guid']])}{note}"
            self.listed.add(far["guid"])
        else:
            self.bundles[near["guid"], far["guid"], rate(link)] += 1
            self.neighbours[near["guid"]].add(far["guid"])
            self.neighbours[far["guid"]].add(near["guid"])

    def statements(self) -> Iterator[str]:
        caption = self.totals + (f". Links are {self.usual_rate} unless marked." if self.usual_rate else "")
        caption += f" Cables in a plain line: {self.plain_cables}." if self.plain_cables else ""
        # The gap is in inches. Many lines need more room to be told apart.
        gap = max(math.isqrt(len(self.bundles)) // 3, 2)
        yield f'graph [label="{caption}" labelloc=t fontname=Helvetica]'
        yield f"graph [rankdir=LR ranksep={gap} nodesep=0.15 splines=line]"
        yield "node [shape=plain fontname=Helvetica fontsize=11]"
        yield f'edge [color="{LINE_COLOUR}" fontname=Helvetica fontsize=10]'
        for guid, switch in self.switches.items():
            entries = [entry for _, entry in sorted(self.entries.get(guid, {}).items())]
            detail = f"LID {switch['lid']}, {switch['ports']} ports"
            yield f'"{guid}" [label={box(switch["name"], detail, entries)}]'
        for guid, name in self.adapters.items():
            if guid not in self.listed or guid in self.neighbours:
                yield f'"{guid}" [shape=box label=<{escape(name)}>]'
        for number, pod in enumerate(self.pods()):
            members = " ".join(f'"{guid}"' for guid in pod)
            yield f'subgraph cluster{number} {{label="" color="{SWITCH_COLOUR}" {members}}}'
        for (one, other, speed), cables in self.bundles.items():
            upper, lower = sorted((one, other), key=lambda guid: -self.levels.get(guid, 0))
            is_plain = (speed, cables) == (self.usual_rate, self.plain_cables)
            label = "" if is_plain else f' xlabel="{cables} x {speed}" penwidth=2'
            colour = f' color="{DOWN_COLOUR}" style=dashed' if speed == "down" else ""
            sides = "" if upper == lower else " tailport=e headport=w"
            yield f'"{upper}" -- "{lower}" [{label}{colour}{sides}]'

    def pods(self) -> Iterator[list[str]]:
        """Yields the pods of a three-level tree: the groups that stay connected without the top level."""
        top = max(self.levels.values(), default=0)
        lower = {guid for guid, level in self.levels.items() if level < top} if top > 1 else set()
        inside = {guid: self.neighbours[guid] & lower for guid in lower}
        while lower:
            pod = list(distances([min(lower)], inside))
            lower.difference_update(pod)
            yield pod


def check_target(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise FabricError(f"cannot tell the format of {str(path)!r}: end its name in .svg, .png or .dot")
    if FORMATS[path.suffix.lower()] and not shutil.which("dot"):
        raise FabricError("SVG and PNG need Graphviz: sudo apt-get install graphviz, or draw a .dot file")
    check_replaceable(path, *KINDS[FORMATS[path.suffix.lower()]])


def draw(status: Json, path: Path) -> None:
    picture = (
        "graph fabric {\n" + "".join(f"  {line}\n" for line in Picture(status).statements()) + "}\n"
    ).encode()
    if kind := FORMATS[path.suffix.lower()]:
        if len(status["switches"]) > MAX_SWITCHES:
            raise FabricError(f"a picture holds at most {MAX_SWITCHES} switches: draw a .dot file instead")
        try:
            command = ["dot", f"-T{kind}", "-Gmclimit=0.2", "-Gnslimit=2"]
            result = subprocess.run(
                command, input=picture, capture_output=True, timeout=LAYOUT_TIMEOUT, check=True
            )
        except subprocess.SubprocessError as error:
            raise FabricError(f"Graphviz failed: {error}") from None
        picture = result.stdout
    try:
        path.write_bytes(picture)
    except OSError as error:
        raise FabricError(f"cannot write {str(path)!r}: {error.strerror}") from None
