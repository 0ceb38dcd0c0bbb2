"""A plan: the nodes and cables of a topology, as a file or a generator describes them.

A file may describe a node or a cable several times, and the plan refuses a line that contradicts an earlier
one. Each node and port has a globally unique identifier (GUID). A port may also have the address that a
subnet manager gave it: a local identifier (LID), and a LID mask control (LMC), which gives it 2**LMC
consecutive LIDs.
"""

from dataclasses import dataclass, field

from softhca.fabric.rates import Speed, Width, narrower
from softhca.fabric.switch import MAX_SWITCH_PORTS

MAX_SWITCHES = 4096
MAX_ADAPTERS = 32768
# This counts all ports, with a cable or without, because they take most of a fabric's memory.
MAX_PORTS = 200_000
# The GUIDs of an adapter's ports and of its system follow its own, and must fit 64 bits too.
MAX_ADAPTER_GUID = (1 << 64) - 1 - MAX_SWITCH_PORTS
AGGREGATION_NODE_IDS = (0x2C9, 0xCF09)  # Its vendor id and its device id.


class TopologyError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        """`line` is 0 if the problem lies in no one line."""
        super().__init__(f"line {line}: {problem}" if line else problem)


@dataclass(slots=True)
class PortPlan:
    guid: int = 0
    lid: int = 0
    lmc: int = 0


@dataclass(eq=False, slots=True)
class NodePlan:
    """A switch or an adapter. A field is zero if the source does not give it."""

    name: str
    """What the source calls it."""
    is_switch: bool
    description: str
    port_count: int = 0
    line: int = 0
    guid: int = 0
    system_guid: int = 0
    vendor_id: int = 0
    device_id: int = 0
    has_enhanced_port: bool = False
    ports: dict[int, PortPlan] = field(default_factory=dict)

    def port(self, number: int) -> PortPlan:
        return self.ports.setdefault(number, PortPlan())

    @property
    def is_aggregation_node(self) -> bool:
        """Whether it is the part of a Mellanox switch that computes reductions (SHARP).

        In a topology, that part looks like an adapter.
        """
        is_called_so = "aggregation node" in self.description.lower()
        return is_called_so or (self.vendor_id, self.device_id) == AGGREGATION_NODE_IDS


End = tuple[NodePlan, int]


@dataclass(slots=True)
class Cable:
    near: End
    far: End
    width: Width | None
    speed: Speed | None
    line: int


def describe(end: End) -> str:
    return f"port {end[1]} of {end[0].name!r}"


class TopologyPlan:
    def __init__(self) -> None:
        self.switches: list[NodePlan] = []
        self.adapters: list[NodePlan] = []
        self.cables: list[Cable] = []
        self.plugged: dict[End, Cable] = {}
        self.origin: End | None = None
        """The adapter's port from which the fabric was discovered, if the source names it."""

    def add(self, node: NodePlan) -> NodePlan:
        nodes, limit = (self.switches, MAX_SWITCHES) if node.is_switch else (self.adapters, MAX_ADAPTERS)
        if len(nodes) == limit:
            raise TopologyError(
                node.line, f"a fabric has at most {limit} {'switches' if node.is_switch else 'adapters'}"
            )
        if not node.is_switch and node.guid > MAX_ADAPTER_GUID:
            raise TopologyError(node.line, f"GUID {node.guid:#x} leaves no room for those of its ports")
        nodes.append(node)
        return node

    def connect(
        self, near: End, far: End, width: Width | None = None, speed: Speed | None = None, line: int = 0
    ) -> None:
        """Adds a cable. Both ends may describe it, and if their widths or speeds differ, the lower counts."""
        if near == far:
            raise TopologyError(line, f"{describe(near)} is cabled to itself")
        for end, other in ((near, far), (far, near)):
            node, number = end
            if not 1 <= number <= (node.port_count or MAX_SWITCH_PORTS):
                highest = node.port_count or MAX_SWITCH_PORTS
                raise TopologyError(line, f"there is no {describe(end)}, whose ports are 1 to {highest}")
            known = self.plugged.get(end)
            if known is not None and other not in (known.near, known.far):
                taken_by = describe(known.far if known.near == end else known.near)
                raise TopologyError(
                    line,
                    f"{describe(end)} leads to {describe(other)} here, "
                    f"but to {taken_by} in line {known.line}",
                )
        if (cable := self.plugged.get(near)) is None:
            self.plugged[near] = self.plugged[far] = Cable(near, far, width, speed, line)
            self.cables.append(self.plugged[near])
        else:
            cable.width = narrower(width, cable.width) if width and cable.width else width or cable.width
            cable.speed = min(speed, cable.speed) if speed and cable.speed else speed or cable.speed

    def finish(self) -> None:
        """Gives each node as many ports as its cables need, and refuses a GUID that two nodes share."""
        for node, number in self.plugged:
            node.port_count = max(node.port_count, number)
        owners: dict[int, NodePlan] = {}
        port_owners: dict[int, NodePlan] = {}
        for node in (*self.switches, *self.adapters):
            node.port_count = max(node.port_count, 1, *node.ports)
            for known, guid in (
                (owners, node.guid),
                *((port_owners, port.guid) for port in node.ports.values()),
            ):
                if guid and known.setdefault(guid, node) is not node:
                    other = known[guid]
                    raise TopologyError(
                        node.line, f"GUID {guid:#018x} is also that of {other.name!r} in line {other.line}"
                    )
