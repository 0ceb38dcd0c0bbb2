"""PortInfo: how a subnet manager reads a port, gives it an address and activates it (IBA 14.2.5.6).

A port whose link has come up waits in the state INIT. The manager sets its local identifier (LID) and the
manager's own LID, and then moves it to ARMED and to ACTIVE, with one Set for each step. The same attribute
has the link's width, speed and maximum transfer unit (MTU), and the port's management key (M_Key).

A Set always carries the whole attribute. In the fields for states, rates and the MTU, zero means no change.
"""

from __future__ import annotations

from typing import Final

from softhca.fabric.capacity.arbiter import ARBITRATION_ENTRIES
from softhca.fabric.port import EVERY_RATE, NO_GID, Port
from softhca.fabric.port_states import PhysicalState, PortState
from softhca.fabric.rates import Speed, Width, speeds_up_to, widths_up_to
from softhca.mad.messages import message_of
from softhca.native import Field
from softhca.wire.headers import FIRST_MULTICAST_LID, GUID_SIZE, MTU_BY_CODE, MTU_CODES
from softhca.wire.mad import MellanoxPortInfo, PortCapability, PortCapability2, PortInfo, Refused

COMMON_CAPABILITIES: Final = (
    PortCapability.TRAP
    | PortCapability.SL_MAPPING
    | PortCapability.SYSTEM_IMAGE_GUID
    | PortCapability.EXTENDED_SPEEDS
    | PortCapability.CAPABILITY_MASK_2
)
CAPABILITIES_2: Final = (
    PortCapability2.WIDTH_2X
    | PortCapability2.SPEED_HDR
    | PortCapability2.SPEED_NDR
    | PortCapability2.EXTENDED_SPEEDS_2
    | PortCapability2.SPEED_XDR
)
MAX_VIOLATIONS: Final = 0xFFFF
RESPONSE_TIME: Final = 16  # An agent answers within 4.096 µs times two to this power.
NO_CHANGE: Final = 0
PORT_NUMBER_MASK: Final = 0x7FFFFFFF  # The modifier's top bit says that the manager knows extended speeds.
# PortInfo splits the bits of a Speed mask over three fields, and leaves out FDR10.
BASE_SPEEDS: Final = 0x07
FDR10: Final = 0x08
EXTENDED_SPEEDS: Final = 0xF0
EXTENDED_SHIFT: Final = 4
EXTENDED_SPEEDS_2: Final = 0x100
EXTENDED_2_SHIFT: Final = 8
NO_EXTENDED_SPEEDS: Final = 0x1E
# These fields have no effect here, and are only kept to be read back.
OTHER_SETTINGS: Final[tuple[Field, ...]] = (
    PortInfo.vl_stall_count,
    PortInfo.local_physical_errors,
    PortInfo.overrun_errors,
)
# The state that a port must be in before a manager may ask for each other one.
PREDECESSORS: Final[dict[int, PortState]] = {
    PortState.ARMED: PortState.INIT,
    PortState.ACTIVE: PortState.ARMED,
}


def addressed_port(arrival: Port, number: int) -> Port:
    """The port that a request names. On an adapter, 0 means the port that the request has come through."""
    port: Port | None = arrival.node.ports.get(number)
    if port is not None:
        return port
    if number:
        raise Refused
    return arrival


def supported_widths(port: Port) -> int:
    return widths_up_to(Width.X4 if port.link is None else port.link.top_width)


def supported_speeds(port: Port) -> int:
    return speeds_up_to(port.top_speed if port.link is None else port.link.top_speed)


def get_port_info(arrival: Port, modifier: int) -> bytes:
    port = addressed_port(arrival, modifier & PORT_NUMBER_MASK)
    info = PortInfo()
    if port.end_port() is port:  # Of a switch's ports, only port 0 has an address.
        describe_end_port(port, info)
    describe_rates(port, info)
    info.local_port = arrival.number
    info.state = port.state
    info.physical_state = port.physical_state
    info.link_down_default = PhysicalState.POLLING
    info.neighbor_mtu = MTU_CODES[port.mtu]
    info.mtu_cap = MTU_CODES[port.mtu_cap]
    info.vl_cap = port.vl_cap
    info.vl_arbitration_high_cap = ARBITRATION_ENTRIES
    info.vl_arbitration_low_cap = ARBITRATION_ENTRIES
    info.operational_vls = port.vls_in_use()
    info.vl_high_limit = port.vl_high_limit
    info.enforces_inbound = port.enforces_inbound
    info.enforces_outbound = port.enforces_outbound
    info.head_of_queue_life = port.head_of_queue_life if port.end_port() is not port else 0
    for index in range(len(port.other_settings)):  # It is empty until the first Set.
        field: Field = OTHER_SETTINGS[index]
        field.write(info, port.other_settings[index])
    return info.read(0, PortInfo.SIZE)


def describe_end_port(port: Port, info: PortInfo) -> None:
    info.m_key = port.m_key
    info.m_key_lease = port.m_key_lease
    info.m_key_protection = port.m_key_protection
    info.gid_prefix = port.gids[0][:-GUID_SIZE]
    info.lid = port.lid
    info.lmc = port.lmc
    info.sm_lid = port.sm_lid
    info.sm_sl = port.sm_sl
    info.capabilities = port.capabilities
    if port.capabilities & PortCapability.CAPABILITY_MASK_2:
        info.capabilities_2 = CAPABILITIES_2
    info.m_key_violations = min(port.counters.mkey_violations, MAX_VIOLATIONS)
    info.pkey_violations = min(port.counters.pkey_violations, MAX_VIOLATIONS)
    info.qkey_violations = min(port.counters.qkey_violations, MAX_VIOLATIONS)
    info.guid_cap = len(port.gids)
    info.subnet_timeout = port.subnet_timeout
    info.response_time = RESPONSE_TIME


def describe_rates(port: Port, info: PortInfo) -> None:
    widths = supported_widths(port)
    speeds = supported_speeds(port)
    speed: int = Speed.SDR
    if port.link is not None:
        speed = port.link.speed
    elif port.number == 0:
        speed = port.top_speed
    info.width_supported = widths
    info.width_enabled = widths & port.widths_enabled
    info.width_active = Width.X4 if port.link is None else port.link.width
    info.speed_supported = speeds & BASE_SPEEDS
    info.speed_enabled = speeds & port.speeds_enabled & BASE_SPEEDS
    info.speed_active = speed if speed & BASE_SPEEDS else Speed.QDR
    enabled: int = speeds & port.speeds_enabled
    info.extended_speed_supported = (speeds & EXTENDED_SPEEDS) >> EXTENDED_SHIFT
    info.extended_speed_enabled = (enabled & EXTENDED_SPEEDS) >> EXTENDED_SHIFT
    # For a link that is faster than a field can show, that field shows its own highest speed.
    extended: int = Speed.NDR if speed & EXTENDED_SPEEDS_2 else speed
    info.extended_speed_active = extended >> EXTENDED_SHIFT
    info.extended_speed_2_supported = speeds >> EXTENDED_2_SHIFT
    info.extended_speed_2_enabled = enabled >> EXTENDED_2_SHIFT
    info.extended_speed_2_active = speed >> EXTENDED_2_SHIFT


def set_port_info(arrival: Port, modifier: int, data: bytes) -> None:
    port = addressed_port(arrival, modifier & PORT_NUMBER_MASK)
    info = PortInfo.at(message_of(data))
    check_port_info(port, info)
    if port.end_port() is port:
        configure_end_port(port, info)
    else:
        port.head_of_queue_life = info.head_of_queue_life
        port.enforces_inbound = info.enforces_inbound != 0
        port.enforces_outbound = info.enforces_outbound != 0
    port.operational_vls = info.operational_vls or port.operational_vls
    port.vl_high_limit = info.vl_high_limit
    port.other_settings = tuple([field.read(info) for field in OTHER_SETTINGS])
    if info.neighbor_mtu != NO_CHANGE:
        port.mtu = MTU_BY_CODE[info.neighbor_mtu]
    enable_rates(port, info)
    change_state(port, info.state, info.physical_state)
    port.node.port_changed(port)
    port.update_transmitter()


def check_port_info(port: Port, info: PortInfo) -> None:
    state = info.state
    physical_state = info.physical_state
    widths = info.width_enabled
    speeds = info.speed_enabled
    if (
        max(info.lid, info.sm_lid) >= FIRST_MULTICAST_LID
        or info.neighbor_mtu > MTU_CODES[port.mtu_cap]
        or info.operational_vls > port.vl_cap
        or (widths != NO_CHANGE and not widths & supported_widths(port))
        or (speeds != NO_CHANGE and not speeds & supported_speeds(port) & BASE_SPEEDS)
        or (state > PortState.DOWN and PREDECESSORS.get(state) is not port.state)
        or physical_state > PhysicalState.DISABLED
        or (port.number == 0 and physical_state == PhysicalState.DISABLED)
    ):
        raise Refused


def configure_end_port(port: Port, info: PortInfo) -> None:
    port.m_key = info.m_key
    port.m_key_lease = info.m_key_lease
    port.m_key_protection = info.m_key_protection
    port.lid = info.lid
    port.lmc = info.lmc
    port.sm_lid = info.sm_lid
    port.sm_sl = info.sm_sl
    port.subnet_timeout = info.subnet_timeout
    prefix = info.gid_prefix
    if not port.gids[0].startswith(prefix):
        port.gids = [gid if gid == NO_GID else prefix + gid[-GUID_SIZE:] for gid in port.gids]
    # Writing zero clears a count of violations.
    if not info.m_key_violations:
        port.counters.mkey_violations = 0
    if not info.pkey_violations:
        port.counters.pkey_violations = 0
    if not info.qkey_violations:
        port.counters.qkey_violations = 0


def enable_speeds(port: Port, group: int, speeds: int) -> None:
    port.speeds_enabled = port.speeds_enabled & ~group | speeds & group


def enable_rates(port: Port, info: PortInfo) -> None:
    """The enabled widths and speeds take effect when the link next trains."""
    widths = info.width_enabled
    speeds = info.speed_enabled
    extended = info.extended_speed_enabled
    extended_2 = info.extended_speed_2_enabled
    if widths != NO_CHANGE:
        port.widths_enabled = widths
    if speeds != NO_CHANGE:
        enable_speeds(port, BASE_SPEEDS, speeds)
    if extended != NO_CHANGE:
        enable_speeds(
            port, EXTENDED_SPEEDS, 0 if extended == NO_EXTENDED_SPEEDS else extended << EXTENDED_SHIFT
        )
        # A faster port that is held below FDR falls back to a standard speed.
        if supported_speeds(port) & EXTENDED_SPEEDS and extended == NO_EXTENDED_SPEEDS:
            enable_speeds(port, FDR10, 0)
    if extended_2 != NO_CHANGE:
        enable_speeds(port, EXTENDED_SPEEDS_2, extended_2 << EXTENDED_2_SHIFT)


def change_state(port: Port, state: int, physical_state: int) -> None:
    """A new physical state, or the state DOWN, takes the link down. It comes up again unless disabled."""
    if physical_state != NO_CHANGE:
        port.is_disabled = physical_state == PhysicalState.DISABLED
    if physical_state != NO_CHANGE or state == PortState.DOWN:
        port.node.firmware.retrain(port)
    elif state != NO_CHANGE:
        port.set_state(PortState.ARMED if state == PortState.ARMED else PortState.ACTIVE)


def get_mellanox_port_info(arrival: Port, modifier: int) -> bytes:
    port = addressed_port(arrival, modifier)
    speeds = supported_speeds(port)
    info = MellanoxPortInfo(
        fdr10_supported=speeds & FDR10 != 0,
        fdr10_enabled=speeds & port.speeds_enabled & FDR10 != 0,
        fdr10_active=port.link is not None and port.link.speed is Speed.FDR10,
    )
    return bytes(info)


def set_mellanox_port_info(arrival: Port, modifier: int, data: bytes) -> None:
    enabled = EVERY_RATE if MellanoxPortInfo.parse(data).fdr10_enabled else 0
    enable_speeds(addressed_port(arrival, modifier), FDR10, enabled)
