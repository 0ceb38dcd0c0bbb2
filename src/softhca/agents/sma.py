"""The subnet management agent (SMA), through which a subnet manager reads and sets a node (IBA 14.2).

Every switch and adapter has one. It answers subnet management packets (SMPs) that get or set one attribute.
A Set is answered with the attribute's new value, just as a Get is. A manager can protect a port with a
management key (M_Key), which each later SMP must then carry.

Each attribute has a getter, and a setter unless it is read-only. Both take the port that the SMP has arrived
through and the SMP's attribute modifier, and they refuse by raising `Refused`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

import softhca.agents.port_info as ports  # A compiled function is a value only as its module's attribute.
from softhca.agents.tables import (
    get_guids,
    get_lft,
    get_mft,
    get_pkeys,
    get_sl_to_vl,
    get_switch_info,
    get_vl_arbitration,
    set_guids,
    set_lft,
    set_mft,
    set_pkeys,
    set_sl_to_vl,
    set_switch_info,
    set_vl_arbitration,
)
from softhca.fabric.port import Port
from softhca.fabric.switch import Switch
from softhca.mad.messages import turn_into_response
from softhca.native import Buffer
from softhca.wire.mad import (
    BASE_VERSION,
    SMP_CLASS_VERSION,
    SMP_DATA_OFFSET,
    SMP_DATA_SIZE,
    MadStatus,
    Method,
    NodeInfo,
    NodeType,
    PortInfo,
    Refused,
    Smp,
    SmpAttribute,
)

# A Set always needs the M_Key. What a Get without it meets depends on these levels (IBA 14.2.4.1).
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
    info = NodeInfo()
    info.base_version = BASE_VERSION
    info.class_version = SMP_CLASS_VERSION
    info.node_type = NodeType.SWITCH if is_switch else NodeType.CHANNEL_ADAPTER
    info.port_count = len(node.ports) - is_switch  # A switch's port 0 does not count.
    info.system_guid = node.system_guid
    info.node_guid = node.guid
    info.port_guid = port.guid
    info.partition_cap = len(port.pkeys)
    info.device_id = node.device_id
    info.revision = node.revision
    info.local_port = arrival.number
    info.vendor_id = node.vendor_id
    return info.read(0, NodeInfo.SIZE)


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
    SmpAttribute.LINEAR_FORWARDING_TABLE: (get_lft, set_lft),
    SmpAttribute.MULTICAST_FORWARDING_TABLE: (get_mft, set_mft),
}


def answer_smp(arrival: Port, smp: Smp, is_local: bool) -> bool:
    """Turns a Get or a Set into its response. Returns False if a wrong M_Key means that it gets none."""
    port = arrival.end_port()
    is_set: bool = smp.method == Method.SET
    has_key: bool = is_local or port.m_key in (0, smp.m_key)
    if not has_key and (is_set or port.m_key_protection >= REFUSES_GET):
        port.counters.mkey_violations += 1
        port.node.firmware.key_checked(port, False)
        return False
    if has_key and port.m_key and not is_local:
        port.node.firmware.key_checked(port, True)
    turn_into_response(smp)
    try:
        get_or_set(arrival, smp, is_set)
    except Refused as refusal:
        smp.status = refusal.status
    if not has_key and port.m_key_protection == HIDES_KEY and smp.attribute == SmpAttribute.PORT_INFO:
        PortInfo.at(smp, SMP_DATA_OFFSET).m_key = 0
    return True


def get_or_set(arrival: Port, smp: Smp, is_set: bool) -> None:
    if smp.base_version != BASE_VERSION or smp.class_version != SMP_CLASS_VERSION:
        raise Refused(MadStatus.BAD_VERSION)
    handlers = ATTRIBUTES.get(smp.attribute)
    if handlers is None:
        raise Refused(MadStatus.UNSUPPORTED_ATTRIBUTE)
    getter, setter = handlers
    payload: Buffer = smp.part(SMP_DATA_OFFSET, SMP_DATA_SIZE)
    if is_set:
        if setter is None:
            raise Refused(MadStatus.UNSUPPORTED_ATTRIBUTE)
        setter(arrival, smp.modifier, payload.read(0, SMP_DATA_SIZE))
    value = getter(arrival, smp.modifier)
    payload.clear(0, SMP_DATA_SIZE)
    payload.write(0, value)
    smp.status = MadStatus.OK
