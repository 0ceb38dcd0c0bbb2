"""Gives each box its place, and each cable its curve.

Graphviz's own layouts put all leaf switches in one line, which makes a strip of a large fabric, and they
need minutes for it. Places that follow from the cabling alone also let two pictures be compared.
"""

import math
from typing import NamedTuple

from softhca.cli.links import Json, natural_order
from softhca.cli.picture.boxes import DOWN, UP, Box
from softhca.cli.picture.markup import LINE_HEIGHT
from softhca.cli.picture.rows import connected_parts, rows_of

BOX_GAP = 24
ROW_GAP = 110
ASPECT = 2.2  # Rows move apart until an island is at most so many times as wide as it is high.
# A cable within one row runs below it. The further it goes, the deeper, so that such cables stay apart.
LEAST_ARC_DEPTH, ARC_DEPTH, ARC_SLOPE = 35, 110, 0.12
SMALL_ISLAND_SPREAD = 2  # In an island with short rows, each box gets the room of so many.
SHORT_ROW = 4
PortKey = tuple[str, int]


def port_key(end: Json) -> PortKey:
    return end["guid"], end["port"]


class Curve(NamedTuple):
    """A cubic Bézier curve. A point is a complex number, x + yj."""

    start: complex
    first_control: complex
    second_control: complex
    end: complex

    def at(self, t: float) -> complex:
        return sum(math.comb(3, n) * t**n * (1 - t) ** (3 - n) * point for n, point in enumerate(self))

    def on_the_right(self, distance: float) -> "Curve":
        """Returns a curve that runs beside this one."""
        chord = self.end - self.start
        headings = (self.first_control - self.start, chord, chord, self.end - self.second_control)
        sideways = (heading / abs(heading) * distance * 1j for heading in headings)
        return Curve(*(point + offset for point, offset in zip(self, sideways, strict=True)))


class Arrangement:
    def __init__(self, boxes: dict[str, Box], cables: list[Json]) -> None:
        """`cables` are the links between boxes."""
        self.boxes = boxes
        neighbours: dict[str, set[str]] = {guid: set() for guid in boxes}
        for one, other in (link["ends"] for link in cables):
            if one["guid"] != other["guid"]:
                neighbours[one["guid"]].add(other["guid"])
                neighbours[other["guid"]].add(one["guid"])
        # A spine switch may have a few adapters too, such as its own aggregation node.
        few = math.isqrt(max((len(box.adapters) for box in boxes.values()), default=0)) // 2
        leaves = {guid for guid, box in boxes.items() if len(box.adapters) > few}
        guids = sorted(boxes, key=lambda guid: natural_order(boxes[guid].title))
        islands = [rows_of(island, leaves, neighbours) for island in connected_parts(guids, neighbours)]
        self.choose_sides(
            cables, {guid: number for rows in islands for number, row in enumerate(rows) for guid in row}
        )
        self.width = self.place_islands([[[boxes[guid] for guid in row] for row in rows] for rows in islands])
        self.sort_ports(cables)
        self.ports = {
            port_key(end): (complex(x, y), side)
            for box in boxes.values()
            for end, x, y, side in box.port_positions()
        }

    def choose_sides(self, cables: list[Json], row_numbers: dict[str, int]) -> None:
        for link in cables:
            for end, peer in (link["ends"], link["ends"][::-1]):
                side = UP if row_numbers[peer["guid"]] < row_numbers[end["guid"]] else DOWN
                self.boxes[end["guid"]].ports[side].append(end)

    def sort_ports(self, cables: list[Json]) -> None:
        """Ports are in the order of the boxes that they lead to, so that their cables do not cross."""
        order: dict[PortKey, tuple[float, PortKey]] = {}
        for link in cables:
            for end, peer in (link["ends"], link["ends"][::-1]):
                order[port_key(end)] = (self.boxes[peer["guid"]].x, min(map(port_key, link["ends"])))
        for box in self.boxes.values():
            for ends in box.ports.values():
                ends.sort(key=lambda end: order[port_key(end)])

    def place_islands(self, islands: list[list[list[Box]]]) -> float:
        """Sets the islands side by side, in as many lines as it takes, and returns the width of it all."""
        sizes = [place_rows(rows) for rows in islands]
        limit = math.sqrt(ASPECT * sum(width * height for width, height in sizes))
        left = top = bottom = right = 0.0
        for rows, (width, height) in zip(islands, sizes, strict=True):
            if left > limit:
                left, top = 0, bottom
            for box in (box for row in rows for box in row):
                box.x, box.y = box.x + left, box.y + top
            left, bottom = left + width, max(bottom, top + height)
            right = max(right, left)
        return right

    def curve(self, sender: Json, receiver: Json) -> Curve:
        (start, start_side), (end, end_side) = (self.ports[port_key(one)] for one in (sender, receiver))
        if start_side == end_side:
            depth = min(LEAST_ARC_DEPTH + ARC_SLOPE * abs(end - start), ARC_DEPTH) * 1j
            return Curve(start, start + depth, end + depth, end)
        # A cable leaves its port at a right angle, so that even a flat one shows which port that is.
        lead = (end - start).imag / 3 * 1j
        return Curve(start, start + lead, end - lead, end)


def place_rows(rows: list[list[Box]]) -> tuple[float, float]:
    """Spreads each row over the width of the widest, and returns the size of the island."""
    widths = [[box.width() for box in row] for row in rows]
    width: float = max(sum(row) + BOX_GAP * len(row) for row in widths)
    if len(rows) > 1 and max(map(len, rows)) <= SHORT_ROW:
        width *= SMALL_ISLAND_SPREAD
    heights = [max(box.least_height() for box in row) for row in rows]
    row_gap = max(ROW_GAP, (width / ASPECT - sum(heights)) / max(len(rows) - 1, 1))
    top = 0.0
    for row, row_widths, height in zip(rows, widths, heights, strict=True):
        gap = (width - sum(row_widths)) / len(row)
        left = gap / 2
        for box, box_width in zip(row, row_widths, strict=True):
            box.x, box.y, box.height = left + box_width / 2, top + height / 2, height
            left += box_width + gap
        top += height + row_gap
    has_arcs = any(box.ports[DOWN] for box in rows[-1])
    return width, top - row_gap + BOX_GAP + has_arcs * (ARC_DEPTH + LINE_HEIGHT)
