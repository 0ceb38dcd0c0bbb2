"""Turns a fabric's status into a graph in which every node and edge already has its place.

A dot for each adapter would be a tangle at a hundred nodes. So each switch is a box that lists its adapters,
and only the other cables are lines.
"""

from collections.abc import Iterator
from statistics import mode

from softhca.cli.links import Json, is_down, names_by_guid, trouble_of, width_and_speed
from softhca.cli.picture import markup
from softhca.cli.picture.arrangement import Arrangement, Curve, port_key
from softhca.cli.picture.boxes import Box, ListedAdapter
from softhca.cli.picture.load import SHADES, LoadScale
from softhca.cli.picture.markup import attributes, cell, coloured, escape, table
from softhca.cli.status import totals
from softhca.support.text import printable

LEGEND_FONT_SIZE = 12
LEGEND_SCALE = 110  # In a wide picture, the legend's letters are this many times smaller than its width.
TROUBLE_WIDTH = 2.5
MANY_CABLES, THIN_LINE = 200, 0.5
ARROW_OFFSET = 3.5  # The arrows of a link's two directions lie so far to the left and right of its cable.
ARROW_LENGTH = 9
NOTE_POSITIONS = (0.5, 0.35, 0.65, 0.2, 0.8)  # Notes take turns at these points of their cables.


def position(point: complex) -> str:
    """Graphviz's y grows upwards."""
    return f"{point.real:.1f},{-point.imag:.1f}"


def spline(curve: Curve) -> str:
    return " ".join(map(position, curve))


def node(name: str, centre: complex, label: str) -> str:
    return f'"{name}" [pos="{position(centre)}" label=<{label}>]'


class Picture:
    def __init__(self, status: Json, shows_load: bool) -> None:
        self.totals = totals(status)
        self.names = names_by_guid(status)
        self.load = LoadScale(status, self.names) if shows_load else None
        self.boxes = {
            one["guid"]: Box(
                one["guid"],
                printable(one["name"]),
                f"LID {one['lid']}, " * bool(one["lid"]) + f"{one['ports']} ports",
                one["ports"],
                shows_load,
            )
            for one in status["switches"]
        }
        self.cables: list[Json] = []
        self.adapter_links: list[Json] = []
        for link in status["links"]:
            one, other = (end["guid"] in self.boxes for end in link["ends"])
            (self.cables if one == other else self.adapter_links).append(link)
        self.cable_rate, self.adapter_rate = (
            mode(map(width_and_speed, links)) if links else "" for links in (self.cables, self.adapter_links)
        )
        self.add_adapters({one["guid"]: one for host in status["nodes"] for one in host["devices"]})
        self.arrangement = Arrangement(self.boxes, self.cables)

    def add_adapters(self, devices: dict[str, Json]) -> None:
        """An adapter gets a box of its own only if it is cabled to another adapter, or to nothing."""
        listed = set()
        for link in self.adapter_links:
            near, far = sorted(link["ends"], key=lambda end: end["guid"] in devices)
            name = self.names[far["guid"]] + f":{far['port']}" * (far["port"] > 1)
            adapter = ListedAdapter(near, far, name, note_on(link, self.adapter_rate), bool(trouble_of(link)))
            self.boxes[near["guid"]].adapters.append(adapter)
            listed.add(far["guid"])
        for box in self.boxes.values():
            box.adapters.sort(key=lambda adapter: adapter.switch_end["port"])
        listed -= {end["guid"] for link in self.cables for end in link["ends"]}
        for guid, device in devices.items():
            if guid not in listed:
                self.boxes[guid] = Box(
                    guid, self.names[guid], "adapter", len(device["ports"]), shows_load=False
                )

    def paint(self, end: Json) -> tuple[str, str] | None:
        if self.load and (direction := self.load.busy.get(port_key(end))):
            shade = self.load.shade(direction)
            return shade.background, shade.text
        return None

    def caption(self) -> str:
        rates = {self.cable_rate, self.adapter_rate} - {""}
        if len(rates) > 1:
            usual = f"{self.adapter_rate} from switches to adapters, and otherwise {self.cable_rate},"
        else:
            usual = "".join(rates)
        return f"{self.totals}." + f" Links are {usual} unless marked." * bool(rates)

    def statements(self) -> Iterator[str]:
        font_size = max(LEGEND_FONT_SIZE, round(self.arrangement.width / LEGEND_SCALE))
        padding = font_size // 3
        lines = [escape(self.caption()), *(self.load.legend(padding) if self.load else ())]
        rows = [[cell(line)] for line in lines]
        legend = table(rows, cellspacing=padding)
        # The layout "nop2" keeps the places that nodes and edges have.
        yield "graph [layout=nop2 outputorder=edgesfirst pad=0.2]"
        yield f"graph [label=<{legend}> labelloc=t fontname={markup.TEXT_FONT} fontsize={font_size}]"
        yield f"node [shape=plain fontname={markup.BOX_FONT} fontsize={markup.FONT_SIZE}]"
        colour = markup.IDLE_COLOUR if self.load else markup.LINE_COLOUR
        line_width = THIN_LINE if len(self.cables) > MANY_CABLES else 1
        yield f"edge [{attributes(color=colour, penwidth=line_width)}]"
        for box in self.boxes.values():
            for name, x, y, label in box.nodes(self.paint):
                yield node(name, complex(x, y), label)
        for link in self.cables:
            one, other = link["ends"]
            yield f'"{one["guid"]}" -- "{other["guid"]}" [pos="{spline(self.arrangement.curve(one, other))}"]'
        yield from self.arrows()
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
        edges: dict[object, list[str]] = {shade: [] for shade in SHADES}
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
                        penwidth=shade.line_width,
                        arrowsize=0.6,
                    )
                )
        for number, layer in enumerate(edges.values()):
            yield from self.layer(f"load{number}", layer)

    def notes(self) -> Iterator[str]:
        edges = []
        marked = [(link, note) for link in self.cables if (note := note_on(link, self.cable_rate))]
        for number, (link, note) in enumerate(marked):
            curve = self.arrangement.curve(*link["ends"])
            colour = markup.TROUBLE_COLOUR if trouble_of(link) else markup.LINE_COLOUR
            if trouble_of(link):
                style = "dashed" if is_down(link) else "solid"
                edges.append(attributes(pos=spline(curve), color=colour, penwidth=TROUBLE_WIDTH, style=style))
            label = table(
                [[cell(coloured(note, colour))]], border=1, color=colour, bgcolor="white", cellpadding=1
            )
            yield node(f"note{number}", curve.at(NOTE_POSITIONS[number % len(NOTE_POSITIONS)]), label)
        yield from self.layer("trouble", edges)


def note_on(link: Json, usual_rate: str) -> str:
    return trouble_of(link) or ("" if width_and_speed(link) == usual_rate else width_and_speed(link))


def graph_of(status: Json, shows_load: bool) -> str:
    return (
        "graph fabric {\n"
        + "".join(f"  {line}\n" for line in Picture(status, shows_load).statements())
        + "}\n"
    )
