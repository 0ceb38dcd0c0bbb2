"""Reads what iblinkinfo prints: a row for each port, with its link and the port at the far end.

In the usual form, a heading names each node, and a row gives no GUID for the far end:

    Switch: 0x0002c90300000100 left:
               1    3[  ] ==( 4X  25.78125 Gbps Active/  LinkUp)==>   2    1[  ] "ann mlx5_0" ( )
    CA: ann mlx5_0:
          0x0002c90300000011      2    1[  ] ==( 4X  25.78125 Gbps Active/  LinkUp)==>   1    3[  ] ...

With -l, each row has the GUID and the description of both ends, but nothing says which nodes are switches.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from softhca.fabric.rates import Speed, Width
from softhca.fabric.topology.plan import End, NodePlan, TopologyError, TopologyPlan
from softhca.fabric.topology.records import (
    MAX_LINE,
    TopologyReader,
    pattern,
    set_address,
    unreadable,
    width_of,
)
from softhca.wire.headers import FIRST_MULTICAST_LID

GUID = r"0x([0-9a-f]{1,16})"
# The local identifier (LID), the port's number, and its label on the chassis.
PORT = r"(\d+)\s+(\d+)\s*\[[^\]]*\]"
HEADING = pattern(rf"Switch:?\s+{GUID}(?:\s(.*))?:|(?:CA|Router):(.*):")
ROW = pattern(rf'(?:{GUID}\s+(?:"(.*?)"\s+)?)?{PORT}\s*==\((.*?)\)==>\s*(.*)')
FAR_END = pattern(rf'(?:{GUID}\s+)?{PORT}\s*"(.*)"\s*\([^"]*\)')
NO_FAR_END = pattern(r'\[\s*\]\s*""\s*\(\s*\)|"Port not available"')
# A tool that is too old to know a width or speed prints its code in PortInfo, as "undefined (8)".
RATE = pattern(r"\s*(?:(\d+)X|undefined \((\d+)\))\s+(?:(\d+(?:\.\d+)?)\s+Gbps|undefined \((\d+)\))")
LINK_IS_DOWN = pattern(r"\bDown\s*/")
RECORD_START = pattern(r'Switch:?\s+0x|(CA|Router):|0x[0-9a-f]{16}\s+["\d]|\d+\s+\d+\s*\[|[^#].*\]\s*==\(')
SIGNALLING_RATES = {  # in Gb/s on each lane
    Speed.SDR: 2.5,
    Speed.DDR: 5.0,
    Speed.QDR: 10.0,
    Speed.FDR: 14.0625,
    Speed.EDR: 25.78125,
    Speed.HDR: 53.125,
    Speed.NDR: 106.25,
    Speed.XDR: 212.5,
}
ROUNDING = 0.01
USUAL_ADAPTER_PORTS = 2


class PortAddress(NamedTuple):
    """What a row says about a port. In the usual form, this is all that we learn about the far end."""

    lid: int
    number: int
    description: str


class PortRow(NamedTuple):
    line: int
    guid: int
    is_switch: bool | None
    """It is None in the -l form, which does not say."""
    near: PortAddress
    far: PortAddress | None
    far_guid: int | None
    rate: tuple[Width | None, Speed | None]


def is_record(text: str) -> bool:
    return "==(" in text and len(text) <= MAX_LINE and ROW.fullmatch(text) is not None


def read_rate(line: int, link: str) -> tuple[Width | None, Speed | None]:
    if LINK_IS_DOWN.search(link):
        return None, None
    if not (match := RATE.match(link)):
        raise TopologyError(line, f"cannot read a width and a speed in {link.strip()!r}")
    lanes, width_code, gigabits, speed_code = match.groups()
    if width_code and int(width_code) not in list(Width):
        raise TopologyError(line, f"the width has the unknown code {width_code}")
    width = width_of(line, int(lanes)) if lanes else Width(int(width_code))
    if "(FDR10)" in link.upper():
        return width, Speed.FDR10
    for speed, rate in SIGNALLING_RATES.items():
        if gigabits and math.isclose(float(gigabits), rate, rel_tol=ROUNDING):
            return width, speed
        if speed_code and speed == int(speed_code) * Speed.FDR:
            return width, speed
    known = ", ".join(map(str, SIGNALLING_RATES.values()))
    raise TopologyError(
        line, f"the speed of a lane is {gigabits or 'undefined'}, expected one of {known} Gbps"
    )


class IblinkinfoReader(TopologyReader):
    def __init__(self) -> None:
        super().__init__()
        self.heading: tuple[int | None, str] | None = None
        """The latest heading: the GUID if it is a switch's, and the node's description."""
        self.rows: list[PortRow] = []
        self.numbers: dict[object, set[int]] = defaultdict(set)
        """The port numbers that the file mentions for a node: by GUID, or else by LID and description."""
        self.described: set[int] = set()
        """The GUIDs that have rows of their own."""
        self.by_link: dict[tuple[PortAddress, PortAddress | None], set[End]] = defaultdict(set)
        self.by_lid: dict[tuple[int, str], NodePlan] = {}

    def read_line(self, line: int, text: str) -> None:
        if len(text) > MAX_LINE:
            if RECORD_START.match(text[:MAX_LINE]):
                raise unreadable(line, text)
        elif match := ROW.fullmatch(text):
            guid, description, lid, number, link, rest = match.groups()
            guid_value, is_switch, description = self.identify(line, guid, description)
            near = PortAddress(int(lid), int(number), description.strip())
            if far := FAR_END.fullmatch(rest):
                address = PortAddress(int(far[2]), int(far[3]), far[4].strip())
                far_guid = int(far[1], 16) if far[1] else None
                self.rows.append(
                    PortRow(line, guid_value, is_switch, near, address, far_guid, read_rate(line, link))
                )
            elif NO_FAR_END.fullmatch(rest):
                self.rows.append(PortRow(line, guid_value, is_switch, near, None, None, (None, None)))
            else:
                raise unreadable(line, text)
        elif match := HEADING.fullmatch(text):
            self.heading = int(match[1], 16) if match[1] else None, match[2] or match[3] or ""
        elif RECORD_START.match(text):
            raise unreadable(line, text)

    def identify(self, line: int, guid: str | None, description: str | None) -> tuple[int, bool | None, str]:
        """Returns the GUID of a row's port, whether its node is a switch, and the node's description."""
        if guid is not None and description is not None:
            return int(guid, 16), None, description
        if self.heading is not None:
            switch_guid, description = self.heading
            if guid is None and switch_guid is not None:
                return switch_guid, True, description
            if guid is not None and switch_guid is None:
                return int(guid, 16), False, description
        heading = "Switch:" if guid is None else "CA:"
        raise TopologyError(line, f"this port belongs to no node: a {heading} line must come first")

    def finish(self) -> TopologyPlan:
        for row in self.rows:
            self.described.add(row.guid)
            self.numbers[row.guid].add(row.near.number)
            if row.far is not None:
                self.numbers[row.far_guid or (row.far.lid, row.far.description)].add(row.far.number)
        ends = [self.add_near_end(row) for row in self.rows]
        for row, near in zip(self.rows, ends, strict=True):
            if row.far is not None:
                self.plan.connect(near, self.find_far_end(row, row.far, near[0]), *row.rate, row.line)
        self.take_as_origin(ends[-1])
        return self.plan

    def add_near_end(self, row: PortRow) -> End:
        """Adds a row's own port. If several ports have its GUID, they belong to a switch."""
        lid, number, description = row.near
        is_switch = len(self.numbers[row.guid]) > 1 if row.is_switch is None else row.is_switch
        end = self.add_port(row.line, is_switch, row.guid, number, lid, description)
        self.by_link[row.near, row.far].add(end)
        self.by_lid[lid, description] = end[0]
        return end

    def find_far_end(self, row: PortRow, far: PortAddress, near: NodePlan) -> End:
        if row.far_guid is not None:
            if row.far_guid in self.described:
                is_switch = (True, row.far_guid) in self.port_owners
            else:
                is_switch = self.seems_a_switch(row.far_guid, near)
            return self.add_port(row.line, is_switch, row.far_guid, far.number, far.lid, far.description)
        # The far end has a row of its own, which points back at this one. That identifies the port even
        # before a subnet manager has assigned LIDs.
        ends = self.by_link.get((far, row.near), set())
        if len(ends) > 1:
            raise TopologyError(
                row.line,
                f"{len(ends)} nodes called {far.description!r} with LID {far.lid} could be at the far end: "
                "save the topology with `iblinkinfo -l`, which tells their GUIDs",
            )
        return next(iter(ends)) if ends else (self.find_unlisted(row, far, near), far.number)

    def find_unlisted(self, row: PortRow, far: PortAddress, near: NodePlan) -> NodePlan:
        """Makes a node from its neighbours' rows, for a file that was trimmed, as by --switches-only."""
        if not 0 < far.lid < FIRST_MULTICAST_LID:
            raise TopologyError(
                row.line,
                f"{far.description!r} has no LID, and no row of its own for this link: "
                "save the topology with `iblinkinfo -l`, which tells its GUID",
            )
        key = far.lid, far.description
        if key not in self.by_lid:
            name = far.description or f"LID {far.lid}"
            node = NodePlan(name, self.seems_a_switch(key, near), name, line=row.line)
            set_address(node.port(0 if node.is_switch else far.number), far.lid)
            self.by_lid[key] = self.plan.add(node)
        return self.by_lid[key]

    def seems_a_switch(self, key: object, neighbour: NodePlan) -> bool:
        """Guesses the kind of a node that has no row of its own, from its neighbour and its port numbers."""
        numbers = self.numbers[key]
        return not neighbour.is_switch or len(numbers) > 1 or max(numbers) > USUAL_ADAPTER_PORTS
