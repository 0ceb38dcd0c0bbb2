"""Turns a fabric's status into a graph in which every node and edge already has its place.

A dot for each adapter would be a tangle at a hundred nodes. So each switch is a box that lists its adapters,
and only the other cables are lines.
"""

import math
import re
from collections.abc import Iterator
from statistics import mode

from softhca.cli.links import (
    Json,
    PortNames,
    dead_switches,
    defects_of,
    is_down,
    shared_defects,
    touches,
    width_and_speed,
)
from softhca.cli.picture import markup
from softhca.cli.picture.arrangement import Arrangement, Curve, port_key
from softhca.cli.picture.boxes import Box, ListedAdapter
from softhca.cli.picture.legend import Legend
from softhca.cli.picture.load import SHADES, LoadScale, Shade
from softhca.cli.picture.markup import attributes, cell, coloured, table
from softhca.cli.status import totals
from softhca.cli.table import count
from softhca.support.text import printable

TROUBLE_WIDTH = 2.5
MANY_CABLES, THIN_LINE = 200, 0.5
SCREEN_WIDTH = 2000  # A wider picture is seen scaled down, so its marks are made larger.
ARROW_OFFSET = 3.5  # The arrows of a link's two directions lie so far to the left and right of its cable.
ARROW_LENGTH, ARROW_SIZE = 8, 0.7
NOTE_POSITIONS = (0.5, 0.25, 0.75)  # Notes take turns at these points of their cables.


def position(point: complex) -> str:
    """Graphviz's y grows upwards."""
    return f"{point.real:.1f},{-point.imag:.1f}"


def spline(curve: Curve) -> str:
    return " ".join(map(position, curve))


def node(name: str, centre: complex, label: str, **values: object) -> str:
    return f'"{name}" [{attributes(pos=position(centre), **values)} label=<{label}>]'


def switch_box(switch: Json, shows_load: bool) -> Box:
    details = ["dead"] * switch["dead"] + [f"LID {switch['lid']}"] * bool(switch["lid"])
    detail = ", ".join([*details, count(switch["ports"], "port")])
    return Box(switch["guid"], printable(switch["name"]), detail, switch["ports"], shows_load, switch["dead"])


class Picture:
    def __init__(self, status: Json, shows_load: bool) -> None:
        self.status = status
        self.dead = dead_switches(status)
        self.shared_defects = shared_defects(status)
        self.load = LoadScale(status) if shows_load else None
        self.boxes = {switch["guid"]: switch_box(switch, shows_load) for switch in status["switches"]}
        self.cables: list[Json] = []
        self.adapter_links: list[Json] = []
        for link in status["links"]:
            one, other = (end["guid"] in self.boxes for end in link["ends"])
            (self.cables if one == other else self.adapter_links).append(link)
        self.cable_rate, self.adapter_rate = map(self.usual_rate, (self.cables, self.adapter_links))
        self.add_adapters()
        self.arrangement = Arrangement(self.boxes, self.cables)
        self.emphasis = math.sqrt(max(self.arrangement.width / SCREEN_WIDTH, 1))

    def defects(self, link: Json) -> list[str]:
        return [one for one in defects_of(link) if one not in self.shared_defects]

    def usual_rate(self, links: list[Json]) -> str:
        rates = [width_and_speed(link) for link in links if not self.defects(link)]
        return mode(rates) if rates else ""

    def note(self, link: Json, usual_rate: str) -> str:
        """A word or two beside a link that has a defect or an unusual rate. The legend has the rest."""
        if defects := self.defects(link):
            return re.split("[,:]", defects[0])[0]
        return "" if width_and_speed(link) == usual_rate else width_and_speed(link)

    def add_adapters(self) -> None:
        """An adapter gets a box of its own only if it is cabled to another adapter, or to nothing."""
        devices = {one["guid"]: (host, one) for host in self.status["nodes"] for one in host["devices"]}
        names = {guid: printable(f"{host['name']} {one['name']}") for guid, (host, one) in devices.items()}
        listed = set()
        for link in self.adapter_links:
            near, far = sorted(link["ends"], key=lambda end: end["guid"] in devices)
            name = names[far["guid"]] + f":{far['port']}" * (far["port"] > 1)
            adapter = ListedAdapter(
                near, far, name, self.note(link, self.adapter_rate), bool(self.defects(link))
            )
            self.boxes[near["guid"]].adapters.append(adapter)
            listed.add(far["guid"])
        for box in self.boxes.values():
            box.adapters.sort(key=lambda adapter: adapter.switch_end["port"])
        listed -= {end["guid"] for link in self.cables for end in link["ends"]}
        for guid, (_, device) in devices.items():
            if guid not in listed:
                self.boxes[guid] = Box(guid, names[guid], "adapter", len(device["ports"]))

    def paint(self, end: Json) -> tuple[str, str] | None:
        if self.load and (direction := self.load.busy.get(port_key(end))):
            shade = self.load.shade(direction)
            return shade.background, shade.text
        return None

    def caption(self) -> Iterator[str]:
        yield totals(self.status)
        rates = {self.cable_rate, self.adapter_rate} - {""}
        if len(rates) > 1:
            yield f"Unless marked, adapters have {self.adapter_rate}, and lines are {self.cable_rate}."
        elif rates:
            yield f"Unless marked, links are {rates.pop()}."

    def legend(self) -> Legend:
        legend = Legend(PortNames(self.status), self.arrangement.width)
        for sentence in self.caption():
            legend.add_sentence(sentence)
        if self.shared_defects:
            legend.add_sentence(f"All links: {'; '.join(self.shared_defects)}", markup.TROUBLE_COLOUR)
        links = [link for link in self.status["links"] if self.defects(link) and not touches(link, self.dead)]
        links.sort(key=is_down, reverse=True)
        legend.add_trouble(self.dead, [(link, self.defects(link)) for link in links])
        if self.load:
            legend.add_load(self.load)
        return legend

    def statements(self) -> Iterator[str]:
        legend = self.legend()
        # The layout "nop2" keeps the places that nodes and edges have.
        yield "graph [layout=nop2 outputorder=edgesfirst pad=0.2]"
        yield f"graph [labelloc=t fontname={markup.TEXT_FONT} fontsize={legend.font_size}]"
        yield f"graph [label=<{legend.label()}>]"
        yield f"node [shape=plain fontname={markup.BOX_FONT} fontsize={markup.FONT_SIZE}]"
        colour = markup.IDLE_COLOUR if self.load else markup.LINE_COLOUR
        line_width = THIN_LINE if len(self.cables) > MANY_CABLES and not self.load else 1
        yield f"edge [{attributes(color=colour, penwidth=line_width)}]"
        for box in self.boxes.values():
            for name, x, y, label in box.nodes(self.paint):
                yield node(name, complex(x, y), label)
        for link in self.cables:
            one, other = link["ends"]
            yield f'"{one["guid"]}" -- "{other["guid"]}" [pos="{spline(self.arrangement.curve(one, other))}"]'
        yield from self.arrows()
        yield from self.layer("trouble", list(self.trouble_lines()))
        yield from self.notes()

    def layer(self, name: str, edges: list[str]) -> Iterator[str]:
        """Graphviz draws edges in the order of their nodes. So these belong to a new, invisible node."""
        if edges:
            box = next(iter(self.boxes.values()))
            yield f'{name} [pos="{position(complex(box.x, box.y))}" label="" style=invis]'
            yield from (f"{name} -- {name} [{edge}]" for edge in edges)

    def arrows(self) -> Iterator[str]:
        """The busiest directions come last, so that nothing hides them."""
        if self.load is None:
            return
        edges: dict[Shade, list[str]] = {shade: [] for shade in SHADES}
        for sender, direction in self.load.busy.items():
            if sender in self.arrangement.ports:
                curve = self.arrangement.curve(direction.sender, direction.receiver)
                curve = curve.on_the_right(ARROW_OFFSET)
                side = self.arrangement.ports[port_key(direction.receiver)][1]
                shaft = curve._replace(end=curve.end + side * ARROW_LENGTH * 1j)
                shade = self.load.shade(direction)
                pos = f"e,{position(curve.end)} {spline(shaft)}"
                edges[shade].append(
                    attributes(
                        pos=pos,
                        dir="forward",
                        color=shade.background,
                        penwidth=round(shade.line_width * self.emphasis, 1),
                        arrowsize=ARROW_SIZE,
                    )
                )
        for number, layer in enumerate(edges.values()):
            yield from self.layer(f"load{number}", layer)

    def trouble_lines(self) -> Iterator[str]:
        for link in filter(self.defects, self.cables):
            yield attributes(
                pos=spline(self.arrangement.curve(*link["ends"])),
                color=markup.TROUBLE_COLOUR,
                penwidth=1 if touches(link, self.dead) else round(TROUBLE_WIDTH * self.emphasis, 1),
                style="dashed" if is_down(link) else "solid",
            )

    def notes(self) -> Iterator[str]:
        marked = (
            link for link in self.cables if self.note(link, self.cable_rate) and not touches(link, self.dead)
        )
        for number, link in enumerate(marked):
            background, colour = (
                (markup.TROUBLE_COLOUR, "white") if self.defects(link) else ("white", markup.LINE_COLOUR)
            )
            text = cell(coloured(self.note(link, self.cable_rate), colour))
            label = table([[text]], border=1, color=colour, bgcolor=background, cellpadding=1)
            centre = self.arrangement.curve(*link["ends"]).at(NOTE_POSITIONS[number % len(NOTE_POSITIONS)])
            yield node(f"note{number}", centre, label, fontsize=round(markup.FONT_SIZE * self.emphasis))


def graph_of(status: Json, shows_load: bool) -> str:
    return (
        "graph fabric {\n"
        + "".join(f"  {line}\n" for line in Picture(status, shows_load).statements())
        + "}\n"
    )
