"""The layouts of management datagrams (IBA 13.4), and of the attributes of subnet management (IBA 14.2.5).

InfiniBand is managed through its own links, by management datagrams (MADs) of exactly 256 bytes. A MAD's
header names a class, which is a protocol; a method, such as Get or Set; and an attribute, which is the
structure to read or write. The attribute modifier picks one of several, such as a port or a block of a table.
A response has the same transaction id as its request.

The MADs of the two subnet management classes are subnet management packets (SMPs). With them a subnet manager
(SM) discovers the nodes, gives each port its local identifier (LID), and fills the switches' forwarding
tables. They go to queue pair 0 (QP0) on virtual lane 15 (VL15), which works before a port is active. The MADs
of all other classes are general management packets (GMPs), and go to QP1.
"""

from enum import IntEnum, IntFlag
from typing import Final

from softhca.native import Field
from softhca.wire.layout import Layout, Octets, bits, u8

MAD_SIZE: Final = 256
BASE_VERSION: Final = 1
SMP_CLASS_VERSION: Final = 1
SMP_DATA_OFFSET: Final = 64
SMP_DATA_SIZE: Final = 64
PKEYS_PER_BLOCK: Final = 32
GUIDS_PER_BLOCK: Final = 8
MAD_HEADER_SIZE: Final = 24
RESPONSE_BIT: Final = 0x80
MAX_HOPS: Final = 63
INITIAL_PATH_OFFSET: Final = 128
RETURN_PATH_OFFSET: Final = 192
# The two lists of ports in a directed-route SMP, with one field for each hop.
INITIAL_PATH: Final[tuple[Field, ...]] = tuple(u8(INITIAL_PATH_OFFSET + hop) for hop in range(MAX_HOPS + 1))
RETURN_PATH: Final[tuple[Field, ...]] = tuple(u8(RETURN_PATH_OFFSET + hop) for hop in range(MAX_HOPS + 1))
# A MAD of these vendor classes names its vendor by an organizationally unique identifier (OUI).
FIRST_OUI_CLASS: Final = 0x30
LAST_OUI_CLASS: Final = 0x4F


class MadClass(IntEnum):
    SUBNET_LID_ROUTED = 0x01
    SUBNET_ADMINISTRATION = 0x03
    PERFORMANCE = 0x04
    DEVICE_MANAGEMENT = 0x06
    COMMUNICATION_MANAGEMENT = 0x07
    DEVICE_ADMINISTRATION = 0x10
    BOOT_INFORMATION = 0x12
    SUBNET_DIRECTED_ROUTE = 0x81


SMP_CLASSES: Final[tuple[int, ...]] = (MadClass.SUBNET_LID_ROUTED, MadClass.SUBNET_DIRECTED_ROUTE)


class Method(IntEnum):
    GET = 0x01
    SET = 0x02
    SEND = 0x03
    TRAP = 0x05
    REPORT = 0x06
    TRAP_REPRESS = 0x07
    GET_TABLE = 0x12
    DELETE = 0x15
    GET_RESPONSE = 0x81


class MadStatus(IntEnum):
    OK = 0
    BAD_VERSION = 1 << 2
    UNSUPPORTED_ATTRIBUTE = 3 << 2
    INVALID_VALUE = 7 << 2


class Refused(Exception):
    """Makes an agent answer the request that it is handling with this status."""

    def __init__(self, status: int = MadStatus.INVALID_VALUE) -> None:
        self.status = status


class SmpAttribute(IntEnum):
    NOTICE = 0x02
    NODE_DESCRIPTION = 0x10
    NODE_INFO = 0x11
    SWITCH_INFO = 0x12
    GUID_INFO = 0x14
    PORT_INFO = 0x15
    PKEY_TABLE = 0x16
    SL_TO_VL_TABLE = 0x17
    VL_ARBITRATION_TABLE = 0x18
    LINEAR_FORWARDING_TABLE = 0x19
    MULTICAST_FORWARDING_TABLE = 0x1B
    SM_INFO = 0x20
    MELLANOX_PORT_INFO = 0xFF90


class NodeType(IntEnum):
    CHANNEL_ADAPTER = 1
    SWITCH = 2


class PortCapability(IntFlag):
    """PortInfo's CapabilityMask."""

    IS_SM = 1 << 1
    TRAP = 1 << 3
    AUTOMATIC_MIGRATION = 1 << 5
    SL_MAPPING = 1 << 6
    SM_DISABLED = 1 << 10
    SYSTEM_IMAGE_GUID = 1 << 11
    SWITCH_PKEY_TRAP = 1 << 12
    EXTENDED_SPEEDS = 1 << 14
    CAPABILITY_MASK_2 = 1 << 15
    COMMUNICATION_MANAGEMENT = 1 << 16
    CAPABILITY_MASK_NOTICE = 1 << 22
    CLIENT_REREGISTRATION = 1 << 25
    IP_BASED_GIDS = 1 << 26  # Linux gives the bit this meaning on RoCE ports.


class PortCapability2(IntFlag):
    """PortInfo's CapabilityMask2."""

    WIDTH_2X = 1 << 4
    SPEED_HDR = 1 << 5
    SPEED_NDR = 1 << 10
    EXTENDED_SPEEDS_2 = 1 << 11
    SPEED_XDR = 1 << 12


class Trap(IntEnum):
    LINK_STATE_CHANGED = 128
    CAPABILITIES_CHANGED = 144
    BAD_PKEY = 257
    BAD_QKEY = 258
    BAD_PKEY_AT_SWITCH_PORT = 259


class Mad(Layout, size=MAD_SIZE):
    """A MAD of any class, with the fields of the common header."""

    base_version = bits(0, 24, 8)
    mad_class = bits(0, 16, 8)
    class_version = bits(0, 8, 8)
    method = bits(0, 0, 8)
    is_returning = bits(4, 31, 1)  # The D bit: a directed-route SMP is on its way back.
    status = bits(4, 16, 15)
    transaction = bits(8, 0, 64)
    attribute = bits(16, 16, 16)
    modifier = bits(20, 0, 32)


class Smp(Mad, size=MAD_SIZE):
    """A subnet management packet. Only a directed route uses the hops, `dr_slid`, `dr_dlid` and the paths."""

    hop_pointer = bits(4, 8, 8)
    hop_count = bits(4, 0, 8)
    m_key = bits(24, 0, 64)
    dr_slid = bits(32, 16, 16)
    dr_dlid = bits(32, 0, 16)
    payload = Octets(SMP_DATA_OFFSET, SMP_DATA_SIZE)
    initial_path = Octets(INITIAL_PATH_OFFSET, MAX_HOPS + 1)


def new_smp(method: Method, attribute: SmpAttribute, payload: bytes = b"") -> Smp:
    return Smp(
        base_version=BASE_VERSION,
        mad_class=MadClass.SUBNET_LID_ROUTED,
        class_version=SMP_CLASS_VERSION,
        method=method,
        attribute=attribute,
        payload=payload,
    )


class RmppType(IntEnum):
    DATA = 1
    ACK = 2
    STOP = 3
    ABORT = 4


class RmppMad(Mad, size=MAD_SIZE):
    """A MAD with the header of the reliable multi-packet transaction protocol, RMPP (IBA 13.6.2)."""

    rmpp_version = bits(24, 24, 8)
    rmpp_type = bits(24, 16, 8)
    rmpp_time = bits(24, 11, 5)
    is_last = bits(24, 10, 1)
    is_first = bits(24, 9, 1)
    is_active = bits(24, 8, 1)
    rmpp_status = bits(24, 0, 8)
    segment = bits(28, 0, 32)
    payload_length = bits(32, 0, 32)  # Of a DATA packet.
    new_window_last = bits(32, 0, 32)  # Of an ACK: the highest segment that the receiver will accept.


class VendorMad(RmppMad, size=MAD_SIZE):
    oui = bits(36, 0, 24)


CLASS_PORT_INFO: Final = 0x01  # Every class but subnet management has this attribute.


class ClassPortInfo(Layout, size=72):
    base_version = bits(0, 24, 8)
    class_version = bits(0, 16, 8)
    capabilities = bits(0, 0, 16)
    response_time = bits(4, 0, 5)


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
    enforces_inbound = bits(40, 3, 1)  # This and the next say whether a switch's port checks P_Keys.
    enforces_outbound = bits(40, 2, 1)
    m_key_violations = bits(44, 16, 16)
    pkey_violations = bits(44, 0, 16)
    qkey_violations = bits(48, 16, 16)
    guid_cap = bits(48, 8, 8)
    client_reregister = bits(48, 7, 1)
    subnet_timeout = bits(48, 0, 5)
    response_time = bits(52, 24, 5)
    local_physical_errors = bits(52, 20, 4)
    overrun_errors = bits(52, 16, 4)
    extended_speed_2_active = bits(56, 29, 2)
    extended_speed_2_supported = bits(56, 27, 2)
    extended_speed_2_enabled = bits(56, 24, 3)
    capabilities_2 = bits(60, 16, 16)
    extended_speed_active = bits(60, 12, 4)
    extended_speed_supported = bits(60, 8, 4)
    extended_speed_enabled = bits(60, 0, 5)


class MellanoxPortInfo(Layout, size=16):
    """A vendor's attribute. It alone shows the speed FDR10, which PortInfo reports as QDR."""

    fdr10_supported = bits(4, 0, 8)
    fdr10_enabled = bits(8, 0, 8)
    fdr10_active = bits(12, 0, 8)


class SwitchInfo(Layout, size=20):
    """The linear forwarding table (LFT) is for unicast, and the MFT for multicast. A top is a last LID."""

    lft_cap = bits(0, 16, 16)
    mft_cap = bits(4, 16, 16)
    lft_top = bits(4, 0, 16)
    lifetime = bits(8, 3, 5)
    port_state_changed = bits(8, 2, 1)
    enforcement_cap = bits(12, 0, 16)  # The length of the P_Key table of each port but port 0.
    can_enforce_inbound = bits(16, 31, 1)
    can_enforce_outbound = bits(16, 30, 1)
    has_enhanced_port = bits(16, 27, 1)
    mft_top = bits(16, 0, 16)


class SmInfo(Layout, size=24):
    guid = bits(0, 0, 64)
    sm_key = bits(8, 0, 64)
    activity = bits(16, 0, 32)
    priority = bits(20, 28, 4)
    state = bits(20, 24, 4)


class Notice(Layout, size=64):
    """What a trap reports. The fields after `issuer_lid` depend on the trap."""

    is_generic = bits(0, 31, 1)
    severity = bits(0, 24, 7)
    producer = bits(0, 0, 24)
    trap = bits(4, 16, 16)
    issuer_lid = bits(4, 0, 16)
    switch_lid = bits(8, 0, 16)  # Of trap 128.
    port_lid = bits(12, 16, 16)  # Of trap 144.
    capabilities = bits(16, 0, 32)  # Of trap 144.


class BadKeyNotice(Notice, size=64):
    """Traps 257 and 258: the headers of a packet whose P_Key or Q_Key an end port has refused."""

    slid = bits(12, 16, 16)
    dlid = bits(12, 0, 16)
    key = bits(16, 0, 32)
    sl = bits(20, 28, 4)
    source_qp = bits(20, 0, 24)
    dest_qp = bits(24, 0, 24)
    sgid = Octets(28, 16)
    dgid = Octets(44, 16)


class SwitchPkeyNotice(Notice, size=64):
    """Trap 259: the same for a port of a switch. A switch says which of the fields it has filled in."""

    has_dgid = bits(8, 7, 1)
    has_sgid = bits(8, 6, 1)
    has_dest_qp = bits(8, 5, 1)
    has_source_qp = bits(8, 4, 1)
    has_sl = bits(8, 3, 1)
    has_key = bits(8, 2, 1)
    has_dlid = bits(8, 1, 1)
    has_slid = bits(8, 0, 1)
    slid = bits(12, 16, 16)
    dlid = bits(12, 0, 16)
    key = bits(16, 16, 16)
    sl = bits(18, 28, 4)
    source_qp = bits(18, 0, 24)
    dest_qp = bits(22, 0, 24)
    sgid = Octets(26, 16)
    dgid = Octets(42, 16)
    reporting_lid = bits(56, 0, 16)
    port = bits(60, 24, 8)
