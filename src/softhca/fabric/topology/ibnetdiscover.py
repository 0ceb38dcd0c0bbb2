"""Reads what ibnetdiscover prints, in its default, grouped and -p forms, and ibsim's hand-written form.

The default form has a line for each node, and then a line for each of its cables:

    Switch  36 "S-0002c90300000100"  # "left" base port 0 lid 1 lmc 0
    [3]  "H-0002c90300000010"[1](2c90300000011)  # "ann mlx5_0" lid 2 4xEDR

The -p form has one row for each port, with both ends of its cable.

A line that begins like one of these records must be complete. We skip any other line, as a heading, a comment
or a warning.
"""

import re
from dataclasses import dataclass
from itertools import chain

from softhca.fabric.rates import Speed, Width
from softhca.fabric.switch import MAX_SWITCH_PORTS
from softhca.fabric.topology.plan import End, NodePlan, PortPlan, TopologyError, TopologyPlan
from softhca.fabric.topology.records import (
    MAX_LINE,
    TopologyReader,
    pattern,
    set_address,
    unreadable,
    width_of,
)

GUID = r"(?:0x)?([0-9a-f]{1,16})"
PORT = rf"\[\s*(\d+)\s*\](?:\s*\[ext\s+[\d/]+\])?(?:\s*\({GUID}\))?"
PORT_ROW = rf"(CA|SW|RT)\s+(\d+)\s+(\d+)\s+{GUID}"
COLUMNS = re.compile(PORT_ROW).groups
SETTING = pattern(
    rf"(vendid|devid|sysimgguid|(?:switch|ca|rt|hca)guid)\s*=\s*{GUID}(?:\({GUID}\))?\s*(?:#.*)?"
)
NODE = pattern(r'(Switch|Ca|Hca|Rt)\s+(\d+)\s*"([^"]+)"([^#]*)(?:#(.*))?')
CABLE = pattern(rf'{PORT}\s*"([^"]+)"\s*{PORT}([^#]*)(?:#(.*))?')
CABLE_ROW = pattern(rf"{PORT_ROW}\s(.*?)-\s+{PORT_ROW}(?:\s+\(\s*'(.*?)'\s+-\s+'(.*)'\s*\))?")
LONE_ROW = pattern(rf"{PORT_ROW}\s[^'-]*(?:'(.*)')?")
LABELLED_PORT = pattern(r"\[\s*\d+(/\d+)+\s*\]\s*[(\"]")
RECORD_START = pattern(
    r"\[\s*\d{1,3}\s*\]\s*[^\w\s]|\[\d{0,3}\]?$|(Switch|Ca|Hca|Rt|SW)\s+(\d|\")|(vendid|devid|\w*guid)\s*=|include\s+\""
)
GUID_NAME = pattern(r"([SHR])-([0-9a-f]{16})")
ADDRESS = pattern(r"\blid\s+(\d+)(?:\s+lmc\s+(\d+))?")
RATE = pattern(r"\b(\d+)x\s*(?:([a-z]DR(?:10)?)\b)?")
# ibnetdiscover names the node that it ran on in its heading, and with -s in its first line of progress.
ORIGIN = pattern(
    rf"#\s*Initiated from node\s+{GUID}(?:\s+port\s+{GUID})?|DR path [^>]*; 0 -> new [a-z ]+\{{{GUID}\}}"
)
IBSIM_OPTION = pattern(r"\b([wse])\s*=\s*(\d+)")
IBSIM_SPEEDS = {
    **{("s", speed.value): speed for speed in (Speed.SDR, Speed.DDR, Speed.QDR)},
    **{("e", speed // Speed.FDR): speed for speed in (Speed.FDR, Speed.EDR, Speed.HDR, Speed.NDR)},
}


@dataclass(slots=True)
class CableLine:
    """A cable as one end describes it. We read it last, since the other end may be defined further down."""

    line: int
    node: NodePlan
    match: re.Match[str]


def is_record(text: str) -> bool:
    return len(text) <= MAX_LINE and bool(NODE.fullmatch(text) or CABLE_ROW.fullmatch(text))


def split_comment(comment: str | None) -> tuple[str, str | None, str]:
    """Returns the text before, inside and after the quotes. A description may itself hold quotes."""
    before, quote, rest = (comment or "").partition('"')
    inside, closing, after = rest.rpartition('"')
    return (before, inside, after) if quote and closing else (before, None, before)


def read_address(port: PortPlan, text: str) -> None:
    if found := ADDRESS.search(text):
        set_address(port, int(found[1]), int(found[2] or 0))


def read_rate(line: int, text: str, options: str = "") -> tuple[Width | None, Speed | None]:
    found = RATE.search(text)
    lanes, name = (int(found[1]), found[2]) if found else (None, None)
    if name and name.upper() not in Speed.__members__:
        raise TopologyError(line, f"the speed is {name}, expected one of {', '.join(Speed.__members__)}")
    speeds = [Speed[name.upper()]] if name else []
    for key, value in IBSIM_OPTION.findall(options.lower()):
        if key == "w":
            lanes = int(value)
        elif (key, int(value)) in IBSIM_SPEEDS:
            speeds.append(IBSIM_SPEEDS[key, int(value)])
        elif int(value):
            raise TopologyError(line, f"{key}={value} is no speed: expected s=1, 2 or 4, or e=1, 2, 4 or 8")
    return None if lanes is None else width_of(line, lanes), max(speeds, default=None)


class IbnetdiscoverReader(TopologyReader):
    def __init__(self) -> None:
        super().__init__()
        self.settings: dict[str, int] = {}
        self.current: NodePlan | None = None
        self.cable_lines: list[CableLine] = []
        self.origin_guids: list[int] = []
        self.last_row: End | None = None

    def read_line(self, line: int, text: str) -> None:
        if len(text) > MAX_LINE:
            if RECORD_START.match(text):
                raise unreadable(line, text)
        elif match := CABLE.fullmatch(text):
            if self.current is None:
                raise TopologyError(
                    line, "this port belongs to no node: a Switch, Ca or Hca line must come first"
                )
            self.cable_lines.append(CableLine(line, self.current, match))
        elif match := SETTING.fullmatch(text):
            key, value, port_guid = (group.lower() for group in match.groups("0"))
            self.settings[key if key in ("vendid", "devid", "sysimgguid") else "guid"] = int(value, 16)
            self.settings["portguid"] = int(port_guid, 16) or self.settings.get("portguid", 0)
            self.current = None
        elif match := NODE.fullmatch(text):
            self.read_node(line, match)
        elif match := CABLE_ROW.fullmatch(text):
            *columns, near_description, far_description = match.groups()
            near = self.last_row = self.read_row(line, columns[:COLUMNS], near_description)
            far = self.read_row(line, columns[-COLUMNS:], far_description)
            self.plan.connect(near, far, *read_rate(line, columns[COLUMNS]), line)
        elif match := LONE_ROW.fullmatch(text):
            *columns, description = match.groups()
            self.last_row = self.read_row(line, columns, description)
        elif match := ORIGIN.match(text):
            self.origin_guids = self.origin_guids or [int(guid, 16) for guid in match.groups() if guid]
        elif LABELLED_PORT.match(text):
            raise TopologyError(
                line, "the port has the label of its cage, and not the number that a manager uses"
            )
        elif RECORD_START.match(text):
            raise unreadable(line, text)

    def read_node(self, line: int, match: re.Match[str]) -> None:
        kind, count, name, _, comment = match.groups()
        if not 1 <= int(count) <= MAX_SWITCH_PORTS:
            raise TopologyError(line, f"{name!r} has {count} ports, expected 1 to {MAX_SWITCH_PORTS}")
        settings, self.settings = self.settings, {}
        _, description, after = split_comment(comment)
        node = NodePlan(
            name, kind.lower() == "switch", name if description is None else description, int(count), line
        )
        if (known := self.nodes.get(name)) is not None:
            if (known.is_switch, known.port_count) != (node.is_switch, node.port_count):
                raise TopologyError(line, f"{name!r} is defined differently in line {known.line}")
            self.current = known
            return
        named = GUID_NAME.fullmatch(name)
        node.guid = settings.get("guid") or (int(named[2], 16) if named else 0)
        node.system_guid = settings.get("sysimgguid", 0)
        node.vendor_id, node.device_id = settings.get("vendid", 0), settings.get("devid", 0)
        if node.is_switch:
            node.port(0).guid = settings.get("portguid", 0)
            node.has_enhanced_port = "enhanced" in after.lower()
            read_address(node.port(0), after)
        self.current = self.nodes[name] = self.plan.add(node)

    def read_row(self, line: int, columns: list[str], description: str | None) -> End:
        kind, lid, number, guid = columns
        return self.add_port(
            line, kind.upper() == "SW", int(guid, 16), int(number), int(lid), description or ""
        )

    def find_node(self, line: int, name: str, description: str | None) -> NodePlan:
        """Finds the node at a cable's end. If a trimmed file lacks it, we make it from the cable's line."""
        if name not in self.nodes:
            if not (named := GUID_NAME.fullmatch(name)):
                raise TopologyError(line, f"{name!r} is not defined by any Switch, Ca or Hca line")
            node = NodePlan(
                name, named[1].upper() == "S", description or name, line=line, guid=int(named[2], 16)
            )
            self.nodes[name] = self.plan.add(node)
        return self.nodes[name]

    def read_cable(self, cable_line: CableLine) -> None:
        line, node = cable_line.line, cable_line.node
        number, guid, name, far_number, far_guid, options, comment = cable_line.match.groups()
        before, description, after = split_comment(comment)
        far = self.find_node(line, name, description)
        self.plan.connect(
            (node, int(number)), (far, int(far_number)), *read_rate(line, f"{options} {after}", options), line
        )
        for owner, index, text in ((node, number, guid), (far, far_number, far_guid)):
            if text and not owner.is_switch:
                port = owner.port(int(index))
                if port.guid not in (0, int(text, 16)):
                    raise TopologyError(
                        line, f"port {index} of {owner.name!r} has GUID {port.guid:x} elsewhere"
                    )
                port.guid = int(text, 16)
        if not node.is_switch:
            read_address(node.port(int(number)), before)
        if not far.port_count and description is not None:
            read_address(far.port(0 if far.is_switch else int(far_number)), after)

    def find_origin(self) -> End | None:
        """Finds the port on which ibnetdiscover ran: by its own GUID if possible, else by its adapter's."""
        ends = [(node, number) for node, number in self.plan.plugged if not node.is_switch]
        by_port = (end for end in ends if end[0].port(end[1]).guid == self.origin_guids[-1])
        by_node = (end for end in ends if end[0].guid == self.origin_guids[0])
        return next(chain(by_port, by_node), None)

    def finish(self) -> TopologyPlan:
        for cable_line in self.cable_lines:
            self.read_cable(cable_line)
        if self.origin_guids:
            self.plan.origin = self.find_origin()
        else:
            self.take_as_origin(self.last_row)
        return self.plan
