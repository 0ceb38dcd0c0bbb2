"""Builds the subnet that a plan describes."""

from collections.abc import Callable

from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.node import FabricNode
from softhca.fabric.port_states import PortState
from softhca.fabric.rates import Speed, Width
from softhca.fabric.subnet import FIRST_ADAPTER_GUID, FIRST_SWITCH_GUID, GUIDS_PER_NODE, Subnet
from softhca.fabric.switch import Switch
from softhca.fabric.topology.plan import MAX_PORTS, NodePlan, TopologyError, TopologyPlan
from softhca.wire.headers import FIRST_MULTICAST_LID
from softhca.wire.mad import NodeInfo

USUAL_SPEED = Speed.EDR


def assign_guids(nodes: list[NodePlan], first: int, taken: set[int]) -> None:
    """Gives each node that lacks one a globally unique identifier (GUID), with room for its ports' GUIDs."""
    guid = first
    for node in nodes:
        while not node.guid:
            guid += GUIDS_PER_NODE
            if guid not in taken:
                node.guid = guid
                guid += 0 if node.is_switch else node.port_count // GUIDS_PER_NODE * GUIDS_PER_NODE


def apply_plan(node: FabricNode, plan: NodePlan) -> None:
    if plan.vendor_id >> NodeInfo.vendor_id.width or plan.device_id >> NodeInfo.device_id.width:
        raise TopologyError(plan.line, f"the vendid or devid of {plan.name!r} has too many digits")
    node.system_guid = plan.system_guid or plan.guid
    node.vendor_id, node.device_id = plan.vendor_id, plan.device_id
    for port in node.ports.values():
        port.top_speed = max(Speed)
    for number, port_plan in plan.ports.items():
        port = node.ports[number]
        port.lid, port.lmc = port_plan.lid, port_plan.lmc
        if port_plan.guid:
            port.set_guid(port_plan.guid)


def check_size(plan: TopologyPlan) -> None:
    ports = sum(node.port_count for node in (*plan.switches, *plan.adapters))
    if ports > MAX_PORTS:
        raise TopologyError(0, f"its nodes have {ports} ports in all, and a fabric has at most {MAX_PORTS}")
    lids = sum(1 << port.lmc for node in plan.adapters for port in node.ports.values() if port.lmc)
    lids += len(plan.switches) + sum(not node.is_switch and not node.port(n).lmc for node, n in plan.plugged)
    if lids >= FIRST_MULTICAST_LID:
        raise TopologyError(0, f"its ports need {lids} LIDs, and a subnet has {FIRST_MULTICAST_LID - 1}")


def build(plan: TopologyPlan, equip: Callable[[NodePlan, ChannelAdapter], None]) -> Subnet:
    """Builds the nodes and their links. A link is no faster than its ports.

    `equip` gives each adapter the properties of its kind, or raises ValueError.
    """
    check_size(plan)
    taken = {node.guid for node in (*plan.switches, *plan.adapters)}
    assign_guids(plan.switches, FIRST_SWITCH_GUID, taken)
    assign_guids(plan.adapters, FIRST_ADAPTER_GUID, taken)
    subnet = Subnet()
    built: dict[NodePlan, FabricNode] = {}
    for node in plan.switches:
        switch = built[node] = Switch(node.guid, node.description, node.port_count)
        apply_plan(switch, node)
        if node.has_enhanced_port:
            switch.has_enhanced_port, switch.ports[0].state = True, PortState.INIT
        subnet.switches.append(switch)
    for node in plan.adapters:
        adapter = built[node] = ChannelAdapter(node.guid, node.description, node.port_count)
        apply_plan(adapter, node)
        try:
            equip(node, adapter)
        except ValueError as error:
            raise TopologyError(node.line, str(error)) from None
        subnet.adapters.append(adapter)
    for cable in plan.cables:
        near, far = (built[node].ports[number] for node, number in (cable.near, cable.far))
        speed = min(cable.speed or USUAL_SPEED, near.top_speed, far.top_speed)
        subnet.connect(near, far, cable.width or Width.X4, speed)
    for built_node in built.values():  # A port reports no higher speed than the fastest link of its node.
        ports = built_node.ports.values()
        usual = max((port.link.speed for port in ports if port.link is not None), default=USUAL_SPEED)
        for port in ports:
            port.top_speed = min(port.top_speed, usual)
    return subnet
