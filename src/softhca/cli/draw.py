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
from typing import Any

from softhca.cli.status import printable, totals
from softhca.options import FabricError

FORMATS = {".svg": "svg", ".png": "png", ".dot": None, ".gv": None}
MAX_SWITCHES = 512  # Graphviz takes minutes beyond
LAYOUT_TIMEOUT = 300
ROWS_PER_COLUMN = 12
SWITCH_COLOUR, LINE_COLOUR, DOWN_COLOUR = "#dbe7f6", "#5b7699", "#cc3333"
FEW_LINES = 24  # each gets a label; among more, only the unusual ones do
Json = dict[str, Any]


def text(words: str) -> str:
    """Graphviz expands backslashes, even in HTML labels."""
    return html.escape(printable(words)).replace("\\", "\\\\") or " "


def rate(link: Json) -> str:
    return "down" if link["state"] == "DOWN" else f"{link['width']} {link['speed']}"


def box(title: str, detail: str, entries: list[str]) -> str:
    columns = max(math.ceil(len(entries) / ROWS_PER_COLUMN), 1)
    height = math.ceil(len(entries) / columns)
    rows = [f'<td colspan="{columns}" bgcolor="{SWITCH_COLOUR}"><b>{text(title)}</b><br/>{detail}</td>']
    rows += [
        "".join(f'<td align="left">{entry}</td>' for entry in entries[row::height]) for row in range(height)
    ]
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return (
        f'<<table border="1" cellborder="0" cellspacing="0" cellpadding="2" bgcolor="white">{body}</table>>'
    )


def levels(leaves: list[str], neighbours: dict[str, set[str]]) -> dict[str, int]:
    found = dict.fromkeys(leaves, 0)
    for guid in (queue := list(leaves)):
        for other in sorted(neighbours[guid] - found.keys()):
            found[other] = found[guid] + 1
            queue.append(other)
    return found


def statements(status: Json) -> Iterator[str]:
    switches = {switch["guid"]: switch for switch in status["switches"]}
    adapters = {
        device["guid"]: f"{node['name']} {device['name']}"
        for node in status["nodes"]
        for device in node["devices"]
    }
    listed: dict[str, list[tuple[int, str]]] = defaultdict(list)
    bundles: Counter[tuple[str, str, str]] = Counter()
    neighbours: dict[str, set[str]] = defaultdict(set)
    usual = Counter(map(rate, status["links"])).most_common(1)[0][0] if status["links"] else ""
    alone = dict(adapters)
    for link in status["links"]:
        near, far = sorted(link["ends"], key=lambda end: (end["guid"] not in switches, end["guid"]))
        if near["guid"] in switches and far["guid"] in adapters:
            colour = DOWN_COLOUR if rate(link) == "down" else LINE_COLOUR
            note = "" if rate(link) == usual else f' <font color="{colour}">{rate(link)}</font>'
            entry = f'<font color="{LINE_COLOUR}">{near["port"]}</font> {text(adapters[far["guid"]])}{note}'
            listed[near["guid"]].append((near["port"], entry))
            alone.pop(far["guid"], None)
        else:
            bundles[near["guid"], far["guid"], rate(link)] += 1
            neighbours[near["guid"]].add(far["guid"])
            neighbours[far["guid"]].add(near["guid"])
    caption = totals(status) + (f". Links are {usual} unless marked." if usual else "")
    yield f'graph [label="{caption}" labelloc=t fontname=Helvetica]'
    yield "graph [rankdir=LR ranksep=2 nodesep=0.15 splines=line]"
    yield "node [shape=plain fontname=Helvetica fontsize=11]"
    yield f'edge [color="{LINE_COLOUR}" fontname=Helvetica fontsize=10]'
    for guid, switch in switches.items():
        entries = [entry for _, entry in sorted(listed.get(guid, []))]
        detail = f"LID {switch['lid']}, {switch['ports']} ports"
        yield f'"{guid}" [label={box(switch["name"], detail, entries)}]'
    for guid, name in adapters.items():
        if guid in alone or guid in neighbours:
            yield f'"{guid}" [shape=box label=<{text(name)}>]'
    # A spine may have an adapter or two, such as its own aggregation node.
    most = max(map(len, listed.values()), default=0)
    level = levels(
        [guid for guid, entries in listed.items() if len(entries) > math.isqrt(most) // 2], neighbours
    )
    counts = Counter(bundles.values()).most_common(1)
    if len(bundles) > FEW_LINES:
        yield f'graph [label="{caption} A plain line is {counts[0][0]} of them."]'
    for (one, other, speed), cables in bundles.items():
        upper, lower = sorted((one, other), key=lambda guid: -level.get(guid, 0))
        is_plain = len(bundles) > FEW_LINES and (speed, cables) == (usual, counts[0][0])
        label = "" if is_plain else f' xlabel="{cables} x {speed}" penwidth=2'
        colour = f' color="{DOWN_COLOUR}" style=dashed' if speed == "down" else ""
        sides = "" if upper == lower else " tailport=e headport=w"
        yield f'"{upper}" -- "{lower}" [{label}{colour}{sides}]'


def check_target(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise FabricError(f"cannot tell the format of {str(path)!r}: end its name in .svg, .png or .dot")
    if FORMATS[path.suffix.lower()] and not shutil.which("dot"):
        raise FabricError("SVG and PNG need Graphviz: sudo apt-get install graphviz, or draw a .dot file")


def draw(status: Json, path: Path) -> None:
    picture = ("graph fabric {\n" + "".join(f"  {line}\n" for line in statements(status)) + "}\n").encode()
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
