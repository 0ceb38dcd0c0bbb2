"""The subnet management agent of a switch or an adapter: what a subnet manager reads and sets (IBA 14.2)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

import softhca.agents.port_info as ports  # imported by name, a compiled function is no object
from softhca.agents.tables import (
    get_guids,
    get_multicast_routes,
    get_pkeys,
    get_sl_to_vl,
    get_switch_info,
    get_unicast_routes,
    get_vl_arbitration,
    set_guids,
    set_multicast_routes,
    set_pkeys,
    set_sl_to_vl,
    set_switch_info,
    set_unicast_routes,
    set_vl_arbitration,
)
from softhca.fabric.port import Port
from softhca.fabric.switch import Switch
from softhca.native import Buffer
from softhca.wire.mad import (
    BASE_VERSION,
    SMP_CLASS_VERSION,
    SMP_DATA_OFFSET,
    SMP_DATA_SIZE,
    MadClass,
    MadStatus,
    Method,
    NodeInfo,
    NodeType,
    PortInfo,
    Refused,
    Smp,
    SmpAttribute,
)

# What a Get with the wrong M_Key meets, by the port's level of protection (IBA 14.2.4.1)
HIDES_KEY: Final = 1
REFUSES_GET: Final = 2
Getter = Callable[[Port, int], bytes]
Setter = Callable[[Port, int, bytes], None]


def get_node_description(arrival: Port, modifier: int) -> bytes:
    return arrival.node.description.encode()[:SMP_DATA_SIZE]


def get_node_info(arrival: Port, modifier: int) -> bytes:
    node = arrival.node
    port = arrival.end_port()
    is_switch: bool = isinstance(node, Switch)
    info = Buffer(NodeInfo.SIZE)
    info.put(0, NodeInfo.base_version, BASE_VERSION)
    info.put(0, NodeInfo.class_version, SMP_CLASS_VERSION)
    info.put(0, NodeInfo.node_type, NodeType.SWITCH if is_switch else NodeType.CHANNEL_ADAPTER)
    info.put(0, NodeInfo.port_count, len(node.ports) - is_switch)
    info.put(0, NodeInfo.system_guid, node.system_guid)
    info.put(0, NodeInfo.node_guid, node.guid)
    info.put(0, NodeInfo.port_guid, port.guid)
    info.put(0, NodeInfo.partition_cap, len(port.pkeys))
    info.put(0, NodeInfo.device_id, node.device_id)
    info.put(0, NodeInfo.revision, node.revision)
    info.put(0, NodeInfo.local_port, arrival.number)
    info.put(0, NodeInfo.vendor_id, node.vendor_id)
    return info.read(0, info.size)


ATTRIBUTES: Final[dict[int, tuple[Getter, Setter | None]]] = {
    SmpAttribute.NODE_DESCRIPTION: (get_node_description, None),
    SmpAttribute.NODE_INFO: (get_node_info, None),
    SmpAttribute.PORT_INFO: (ports.get_port_info, ports.set_port_info),
    SmpAttribute.MELLANOX_PORT_INFO: (ports.get_mellanox_port_info, ports.set_mellanox_port_info),
    SmpAttribute.PKEY_TABLE: (get_pkeys, set_pkeys),
    SmpAttribute.GUID_INFO: (get_guids, set_guids),
    SmpAttribute.SL_TO_VL_TABLE: (get_sl_to_vl, set_sl_to_vl),
    SmpAttribute.VL_ARBITRATION_TABLE: (get_vl_arbitration, set_vl_arbitration),
    SmpAttribute.SWITCH_INFO: (get_switch_info, set_switch_info),
    SmpAttribute.LINEAR_FORWARDING_TABLE: (get_unicast_routes, set_unicast_routes),
    SmpAttribute.MULTICAST_FORWARDING_TABLE: (get_multicast_routes, set_multicast_routes),
}


def answer_smp(arrival: Port, smp: Buffer, is_trusted: bool) -> bool:
    """Turns a Get or a Set into its response. Returns False if its M_Key earns it none."""
    port = arrival.end_port()
    is_set: bool = smp.get(0, Smp.method) == Method.SET
    has_key: bool = is_trusted or port.m_key in (0, smp.get64(0, Smp.m_key))
    if not has_key and (is_set or port.m_key_protection >= REFUSES_GET):
        port.counters.mkey_violations += 1
        port.node.firmware.key_checked(port, False)
        return False
    if has_key and port.m_key and not is_trusted:
        port.node.firmware.key_checked(port, True)
    smp.put(0, Smp.method, Method.GET_RESPONSE)
    smp.put(0, Smp.is_returning, smp.get(0, Smp.mad_class) == MadClass.SUBNET_DIRECTED_ROUTE)
    try:
        access(arrival, smp, is_set)
    except Refused as refusal:
        smp.put(0, Smp.status, refusal.status)
    is_port_info: bool = smp.get(0, Smp.attribute) == SmpAttribute.PORT_INFO
    if is_port_info and not has_key and port.m_key_protection == HIDES_KEY:
        smp.put(SMP_DATA_OFFSET, PortInfo.m_key, 0)
    return True


def access(arrival: Port, smp: Buffer, is_set: bool) -> None:
    if smp.get(0, Smp.base_version) != BASE_VERSION or smp.get(0, Smp.class_version) != SMP_CLASS_VERSION:
        raise Refused(MadStatus.BAD_VERSION)
    handlers = ATTRIBUTES.get(smp.get(0, Smp.attribute))
    if handlers is None:
        raise Refused(MadStatus.UNSUPPORTED_ATTRIBUTE)
    get, put = handlers
    modifier = smp.get(0, Smp.modifier)
    if is_set:
        if put is None:
            raise Refused(MadStatus.UNSUPPORTED_ATTRIBUTE)
        put(arrival, modifier, smp.read(SMP_DATA_OFFSET, SMP_DATA_SIZE))
    value = get(arrival, modifier)
    smp.clear(SMP_DATA_OFFSET, SMP_DATA_SIZE)
    smp.write(SMP_DATA_OFFSET, value)
    smp.put(0, Smp.status, MadStatus.OK)
