"""Management datagrams (IBA 13.4), and the subnet management attributes of an adapter (IBA 14.2.5)."""

from enum import IntEnum, IntFlag
from typing import Final

from softhca.wire.layout import Layout, Octets, bits

MAD_SIZE: Final = 256
BASE_VERSION: Final = 1
SMP_CLASS_VERSION: Final = 1
SMP_DATA_OFFSET: Final = 64
SMP_DATA_SIZE: Final = 64
PKEYS_PER_BLOCK: Final = 32
GUIDS_PER_BLOCK: Final = 8


class MadClass(IntEnum):
    SUBNET_LID_ROUTED = 0x01
    SUBNET_DIRECTED_ROUTE = 0x81


SMP_CLASSES: Final = (MadClass.SUBNET_LID_ROUTED, MadClass.SUBNET_DIRECTED_ROUTE)


class Method(IntEnum):
    GET = 0x01
    SET = 0x02
    GET_RESPONSE = 0x81


class MadStatus(IntEnum):
    OK = 0
    BAD_VERSION = 1 << 2
    UNSUPPORTED_METHOD = 2 << 2
    UNSUPPORTED_ATTRIBUTE = 3 << 2
    INVALID_VALUE = 7 << 2


class SmpAttribute(IntEnum):
    NODE_DESCRIPTION = 0x10
    NODE_INFO = 0x11
    GUID_INFO = 0x14
    PORT_INFO = 0x15
    PKEY_TABLE = 0x16
    SM_INFO = 0x20


class NodeType(IntEnum):
    CHANNEL_ADAPTER = 1
    SWITCH = 2


class PortCapability(IntFlag):
    IS_SM = 1 << 1
    TRAP = 1 << 3
    AUTOMATIC_MIGRATION = 1 << 5
    SL_MAPPING = 1 << 6
    LED_INFO = 1 << 9
    SM_DISABLED = 1 << 10
    SYSTEM_IMAGE_GUID = 1 << 11
    EXTENDED_SPEEDS = 1 << 14
    COMMUNICATION_MANAGEMENT = 1 << 16
    VENDOR_CLASS = 1 << 20
    CAPABILITY_MASK_NOTICE = 1 << 22
    CLIENT_REREGISTRATION = 1 << 25


class Mad(Layout, size=MAD_SIZE):
    base_version = bits(0, 24, 8)
    mad_class = bits(0, 16, 8)
    class_version = bits(0, 8, 8)
    method = bits(0, 0, 8)
    is_returning = bits(4, 31, 1)  # of a directed route
    status = bits(4, 16, 15)
    transaction = bits(8, 0, 64)
    attribute = bits(16, 16, 16)
    modifier = bits(20, 0, 32)


class Smp(Mad, size=MAD_SIZE):
    m_key = bits(24, 0, 64)
    payload = Octets(SMP_DATA_OFFSET, SMP_DATA_SIZE)


class NodeInfo(Layout, size=40):
    base_version = bits(0, 24, 8)
    class_version = bits(0, 16, 8)
    node_type = bits(0, 8, 8)
    port_count = bits(0, 0, 8)
    system_guid = bits(4, 0, 64)
    node_guid = bits(12, 0, 64)
    port_guid = bits(20, 0, 64)
    partition_cap = bits(28, 16, 16)
    device_id = bits(28, 0, 16)
    revision = bits(32, 0, 32)
    local_port = bits(36, 24, 8)
    vendor_id = bits(36, 0, 24)


class PortInfo(Layout, size=64):
    m_key = bits(0, 0, 64)
    gid_prefix = Octets(8, 8)
    lid = bits(16, 16, 16)
    sm_lid = bits(16, 0, 16)
    capabilities = bits(20, 0, 32)
    m_key_lease = bits(24, 0, 16)
    local_port = bits(28, 24, 8)
    width_enabled = bits(28, 16, 8)
    width_supported = bits(28, 8, 8)
    width_active = bits(28, 0, 8)
    speed_supported = bits(32, 28, 4)
    state = bits(32, 24, 4)
    physical_state = bits(32, 20, 4)
    link_down_default = bits(32, 16, 4)
    m_key_protection = bits(32, 14, 2)
    lmc = bits(32, 8, 3)
    speed_active = bits(32, 4, 4)
    speed_enabled = bits(32, 0, 4)
    neighbor_mtu = bits(36, 28, 4)
    sm_sl = bits(36, 24, 4)
    vl_cap = bits(36, 20, 4)
    vl_high_limit = bits(36, 8, 8)
    vl_arbitration_high_cap = bits(36, 0, 8)
    vl_arbitration_low_cap = bits(40, 24, 8)
    mtu_cap = bits(40, 16, 4)
    vl_stall_count = bits(40, 13, 3)
    head_of_queue_life = bits(40, 8, 5)
    operational_vls = bits(40, 4, 4)
    m_key_violations = bits(44, 16, 16)
    pkey_violations = bits(44, 0, 16)
    qkey_violations = bits(48, 16, 16)
    guid_cap = bits(48, 8, 8)
    client_reregister = bits(48, 7, 1)
    subnet_timeout = bits(48, 0, 5)
    response_time = bits(52, 24, 5)
    local_physical_errors = bits(52, 20, 4)
    overrun_errors = bits(52, 16, 4)
    extended_speed_active = bits(60, 12, 4)
    extended_speed_supported = bits(60, 8, 4)
    extended_speed_enabled = bits(60, 0, 5)
