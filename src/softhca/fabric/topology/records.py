"""What the forms of topology file have in common."""

import re

from softhca.fabric.rates import Width
from softhca.fabric.switch import MAX_SWITCH_PORTS
from softhca.fabric.topology.plan import End, NodePlan, PortPlan, TopologyError, TopologyPlan
from softhca.wire.headers import FIRST_MULTICAST_LID

MAX_LINE = 1024
MAX_LMC = 7
QUOTED_LENGTH = 60  # A message quotes this many characters of a line.
WIDTHS = {width.lanes: width for width in Width}


def pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


def unreadable(line: int, text: str) -> TopologyError:
    if len(text) > MAX_LINE:
        return TopologyError(line, f"it is longer than {MAX_LINE} characters")
    return TopologyError(
        line, f"cannot read {text[:QUOTED_LENGTH]!r}: is it cut short or added to, or are its quotes changed?"
    )


def width_of(line: int, lanes: int) -> Width:
    if lanes not in WIDTHS:
        raise TopologyError(line, f"the width is {lanes}, expected 1, 2, 4, 8 or 12")
    return WIDTHS[lanes]


def set_address(port: PortPlan, lid: int, lmc: int = 0) -> None:
    """Keeps the first valid local identifier (LID). A port that no manager had reached shows 0 or 65535."""
    if not port.lid and lid < FIRST_MULTICAST_LID and lmc <= MAX_LMC:
        port.lid, port.lmc = lid, lmc


class TopologyReader:
    """Makes a plan from the lines of a file."""

    def __init__(self) -> None:
        self.plan = TopologyPlan()
        self.nodes: dict[str, NodePlan] = {}
        self.port_owners: dict[tuple[bool, int], NodePlan] = {}

    def read_line(self, line: int, text: str) -> None:
        raise NotImplementedError

    def finish(self) -> TopologyPlan:
        raise NotImplementedError

    def add_port(self, line: int, is_switch: bool, guid: int, number: int, lid: int, description: str) -> End:
        """Adds a port from a row that has the port's globally unique identifier (GUID) but not its node's.

        Most adapters give port n the node's GUID plus n. Ports that share a GUID belong to one node, as on a
        switch, or on an XDR adapter that has a port in each plane of the fabric.
        """
        if not (lowest := 0 if is_switch else 1) <= number <= MAX_SWITCH_PORTS:
            raise TopologyError(line, f"the port is {number}, expected {lowest} to {MAX_SWITCH_PORTS}")
        if (node := self.port_owners.get((is_switch, guid))) is None:
            node_guid = guid if is_switch else max(guid - number, 0)
            name = f"{'S' if is_switch else 'H'}-{node_guid:016x}"
            if name not in self.nodes:
                self.nodes[name] = self.plan.add(
                    NodePlan(name, is_switch, description or name, line=line, guid=node_guid)
                )
            node = self.port_owners[is_switch, guid] = self.nodes[name]
        node.port(number)
        port = node.port(0 if is_switch else number)
        port.guid = guid
        set_address(port, lid)
        return node, number

    def take_as_origin(self, last_row: End | None) -> None:
        """Takes the last row for the port on which the tool ran.

        The forms with a row for each port list the nodes in the reverse order of their discovery.
        """
        if last_row is not None and last_row in self.plan.plugged and not last_row[0].is_switch:
            self.plan.origin = last_row
