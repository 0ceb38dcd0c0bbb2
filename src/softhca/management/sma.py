"""The subnet management agent of an adapter: what a subnet manager reads and sets (IBA 14.2.5)."""

import struct
from collections.abc import Callable

from softhca.fabric.port import GUID_SIZE, NO_GID, PhysicalState, Port, PortState
from softhca.fabric.rates import Speed, Width
from softhca.wire.headers import FIRST_MULTICAST_LID, MTU_BY_CODE, MTU_CODES
from softhca.wire.mad import (
    BASE_VERSION,
    GUIDS_PER_BLOCK,
    PKEYS_PER_BLOCK,
    SMP_CLASS_VERSION,
    SMP_DATA_SIZE,
    MadStatus,
    Method,
    NodeInfo,
    NodeType,
    PortInfo,
    Smp,
    SmpAttribute,
)

PKEY_BLOCK = struct.Struct(f">{PKEYS_PER_BLOCK}H")
MAX_VIOLATIONS = 0xFFFF
RESPONSE_TIME = 16
NO_CHANGE = 0
# The state that a port must be in before a manager may ask for each other one.
PREDECESSORS = {PortState.ARMED: PortState.INIT, PortState.ACTIVE: PortState.ARMED}


class Refused(Exception):
    def __init__(self, status: MadStatus = MadStatus.INVALID_VALUE) -> None:
        self.status = status


def get_node_description(port: Port, modifier: int) -> bytes:
    return port.node.description.encode()[:SMP_DATA_SIZE]


def get_node_info(port: Port, modifier: int) -> bytes:
    node = port.node
    info = NodeInfo(
        base_version=BASE_VERSION,
        class_version=SMP_CLASS_VERSION,
        node_type=NodeType.CHANNEL_ADAPTER,
        port_count=len(node.ports),
        system_guid=node.system_guid,
        node_guid=node.guid,
        port_guid=port.guid,
        partition_cap=len(port.pkeys),
        device_id=node.device_id,
        revision=node.revision,
        local_port=port.number,
        vendor_id=node.vendor_id,
    )
    return bytes(info)


def addressed_port(port: Port, modifier: int) -> Port:
    """Port 0 means the one that the SMP came through."""
    if modifier and modifier not in port.node.ports:
        raise Refused
    return port.node.ports[modifier] if modifier else port


def get_port_info(arrival: Port, modifier: int) -> bytes:
    port = addressed_port(arrival, modifier)
    width, speed = (port.link.width, port.link.speed) if port.link else (Width.X4, Speed.SDR)
    extended = speed // Speed.FDR  # FDR and faster have fields of their own
    speed = min(speed, Speed.QDR)
    info = PortInfo(
        gid_prefix=port.gids[0][:-GUID_SIZE],
        lid=port.lid,
        sm_lid=port.sm_lid,
        capabilities=port.capabilities,
        local_port=arrival.number,
        width_enabled=width | Width.X1,
        width_supported=width | Width.X1,
        width_active=width,
        speed_supported=speed * 2 - 1,
        speed_enabled=speed * 2 - 1,
        speed_active=speed,
        extended_speed_supported=max(extended * 2 - 1, 0),
        extended_speed_enabled=max(extended * 2 - 1, 0),
        extended_speed_active=extended,
        state=port.state,
        physical_state=port.physical_state,
        link_down_default=PhysicalState.POLLING,
        lmc=port.lmc,
        neighbor_mtu=MTU_CODES[port.mtu],
        mtu_cap=MTU_CODES[port.mtu_cap],
        sm_sl=port.sm_sl,
        vl_cap=port.vl_cap,
        operational_vls=port.vl_cap,
        pkey_violations=min(port.counters.pkey_violations, MAX_VIOLATIONS),
        qkey_violations=min(port.counters.qkey_violations, MAX_VIOLATIONS),
        guid_cap=len(port.gids),
        subnet_timeout=port.subnet_timeout,
        response_time=RESPONSE_TIME,
    )
    return bytes(info)


def set_port_info(arrival: Port, modifier: int, data: bytes) -> None:
    port, info = addressed_port(arrival, modifier), PortInfo.parse(data)
    if (
        max(info.lid, info.sm_lid) >= FIRST_MULTICAST_LID
        or not 0 < info.neighbor_mtu <= MTU_CODES[port.mtu_cap]
    ):
        raise Refused
    if info.state not in (NO_CHANGE, PortState.DOWN) and not any(
        (info.state, port.state) == step for step in PREDECESSORS.items()
    ):
        raise Refused
    port.lid, port.lmc, port.sm_lid, port.sm_sl = info.lid, info.lmc, info.sm_lid, info.sm_sl
    port.mtu, port.subnet_timeout = MTU_BY_CODE[info.neighbor_mtu], info.subnet_timeout
    port.gids = [gid if gid == NO_GID else info.gid_prefix + gid[-GUID_SIZE:] for gid in port.gids]
    if info.state == PortState.DOWN and port.link is not None:
        port.link.retrain()
    elif info.state in PREDECESSORS:
        port.set_state(PortState(info.state))


def block(length: int, size: int, number: int) -> range:
    if number * size >= length:
        raise Refused
    return range(number * size, min(number * size + size, length))


def get_pkeys(port: Port, modifier: int) -> bytes:
    return b"".join(
        port.pkeys[index].to_bytes(2) for index in block(len(port.pkeys), PKEYS_PER_BLOCK, modifier)
    )


def set_pkeys(port: Port, modifier: int, data: bytes) -> None:
    for index, pkey in zip(
        block(len(port.pkeys), PKEYS_PER_BLOCK, modifier), PKEY_BLOCK.unpack(data), strict=False
    ):
        port.pkeys[index] = pkey


def get_guids(port: Port, modifier: int) -> bytes:
    return b"".join(
        port.gids[index][-GUID_SIZE:] for index in block(len(port.gids), GUIDS_PER_BLOCK, modifier)
    )


def set_guids(port: Port, modifier: int, data: bytes) -> None:
    """The first GUID is the manufacturer's, and stays."""
    for place, index in enumerate(block(len(port.gids), GUIDS_PER_BLOCK, modifier)):
        guid = data[place * GUID_SIZE : (place + 1) * GUID_SIZE]
        if index:
            port.gids[index] = port.gids[0][:-GUID_SIZE] + guid if any(guid) else NO_GID


ATTRIBUTES: dict[int, tuple[Callable[[Port, int], bytes], Callable[[Port, int, bytes], None] | None]] = {
    SmpAttribute.NODE_DESCRIPTION: (get_node_description, None),
    SmpAttribute.NODE_INFO: (get_node_info, None),
    SmpAttribute.PORT_INFO: (get_port_info, set_port_info),
    SmpAttribute.PKEY_TABLE: (get_pkeys, set_pkeys),
    SmpAttribute.GUID_INFO: (get_guids, set_guids),
}


def answer_smp(port: Port, smp: Smp) -> None:
    """Turns a Get or a Set into its response."""
    is_set, smp.method = smp.method == Method.SET, Method.GET_RESPONSE
    try:
        if (smp.base_version, smp.class_version) != (BASE_VERSION, SMP_CLASS_VERSION):
            raise Refused(MadStatus.BAD_VERSION)
        if smp.attribute not in ATTRIBUTES:
            raise Refused(MadStatus.UNSUPPORTED_ATTRIBUTE)
        get, put = ATTRIBUTES[smp.attribute]
        if is_set:
            if put is None:
                raise Refused(MadStatus.UNSUPPORTED_ATTRIBUTE)
            put(port, smp.modifier, smp.payload)
        smp.payload = get(port, smp.modifier)
    except Refused as refusal:
        smp.status = refusal.status
