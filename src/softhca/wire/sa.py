"""The records of subnet administration (IBA 15.2.5).

The subnet administrator (SA) is a database beside the subnet manager. Any port can query it with management
datagrams (MADs), most often for a PathRecord, which says how to address a peer, or to join a multicast group.

A query carries a record as a template, and a component mask with one bit for each component (field) of that
record. The bits that are set say which components must match. A record's `COMPONENTS` lists the names in the
order of those bits. A component that cannot be matched here has an empty name, and one that takes two bits
appears twice.
"""

from enum import IntEnum, IntFlag
from typing import ClassVar, Final

from softhca.wire.layout import Layout, Nested, Octets, bits
from softhca.wire.mad import MAD_SIZE, NodeInfo, PortInfo, RmppMad, SmInfo, SwitchInfo

SA_CLASS_VERSION: Final = 2
SA_DATA_OFFSET: Final = 56
ATTRIBUTE_OFFSET_UNIT: Final = 8
PACKET_LIFETIME: Final = 18  # A lifetime is 4.096 µs times two to this power, so this is about a second.
RATE_CODES: Final = {  # The code of each rate in Gb/s.
    2.5: 2,
    10: 3,
    30: 4,
    5: 5,
    20: 6,
    40: 7,
    60: 8,
    80: 9,
    120: 10,
    14: 11,
    56: 12,
    112: 13,
    168: 14,
    25: 15,
    100: 16,
    200: 17,
    300: 18,
    28: 19,
    50: 20,
    400: 21,
    600: 22,
    800: 23,
    1200: 24,
}
GIGABITS_BY_CODE: Final = {code: gigabits for gigabits, code in RATE_CODES.items()}


class SaCapability(IntFlag):
    UD_MULTICAST = 1 << 9
    CAPABILITY_MASK_MATCH = 1 << 13


class SaStatus(IntEnum):
    NO_RESOURCES = 1 << 8
    REQUEST_INVALID = 2 << 8
    NO_RECORDS = 3 << 8
    TOO_MANY_RECORDS = 4 << 8
    INVALID_GID = 5 << 8
    INSUFFICIENT_COMPONENTS = 6 << 8


class Selector(IntEnum):
    """How a record's MTU, rate or lifetime must compare with that of the query."""

    GREATER = 0
    LESS = 1
    EXACTLY = 2
    BEST = 3


EXACT: Final = dict.fromkeys(("mtu_selector", "rate_selector", "lifetime_selector"), Selector.EXACTLY)


class JoinState(IntFlag):
    """The kinds of membership in a multicast group. A port can hold several at once."""

    FULL = 1
    NON_MEMBER = 2
    SEND_ONLY = 4
    SEND_ONLY_FULL = 8


class SaMad(RmppMad, size=MAD_SIZE):
    sm_key = bits(36, 0, 64)
    attribute_offset = bits(44, 16, 16)  # The distance from one record of a table to the next.
    component_mask = bits(48, 0, 64)
    payload = Octets(SA_DATA_OFFSET, MAD_SIZE - SA_DATA_OFFSET)


class SaRecord(Layout, size=0):
    ATTRIBUTE: ClassVar[int]
    COMPONENTS: ClassVar[tuple[str, ...]]


class NodeRecord(SaRecord, size=112):
    ATTRIBUTE = 0x11
    COMPONENTS = ("lid", "", *(f"info.{name}" for name in NodeInfo.FIELDS), "description")
    lid = bits(0, 16, 16)
    info = Nested(4, NodeInfo)
    description = Octets(44, 64)


class PortInfoRecord(SaRecord, size=72):
    ATTRIBUTE = 0x12
    COMPONENTS = (
        "lid",
        "port",
        "options",
        "",
        "info.gid_prefix",
        "info.lid",
        "info.sm_lid",
        "info.capabilities",
    )
    lid = bits(0, 16, 16)
    port = bits(0, 8, 8)
    options = bits(0, 0, 8)
    info = Nested(4, PortInfo)


class SwitchInfoRecord(SaRecord, size=24):
    ATTRIBUTE = 0x14
    COMPONENTS = ("lid",)
    lid = bits(0, 16, 16)
    info = Nested(4, SwitchInfo)


class SmInfoRecord(SaRecord, size=32):
    ATTRIBUTE = 0x18
    COMPONENTS = ("lid", "", "info.guid", "", "", "info.priority", "info.state")
    lid = bits(0, 16, 16)
    info = Nested(4, SmInfo)


class LinkRecord(SaRecord, size=8):
    ATTRIBUTE = 0x20
    COMPONENTS = ("from_lid", "from_port", "to_port", "to_lid")
    from_lid = bits(0, 16, 16)
    from_port = bits(0, 8, 8)
    to_port = bits(0, 0, 8)
    to_lid = bits(4, 16, 16)


class PathRecord(SaRecord, size=64):
    ATTRIBUTE = 0x35
    COMPONENTS = (
        *("service_id", "service_id", "dgid", "sgid", "dlid", "slid", "is_raw", "", "flow_label"),
        *("hop_limit", "traffic_class", "is_reversible", "path_count", "pkey", "qos_class", "sl"),
        *("mtu_selector", "mtu", "rate_selector", "rate", "lifetime_selector", "lifetime", "preference"),
    )
    service_id = bits(0, 0, 64)
    dgid = Octets(8, 16)
    sgid = Octets(24, 16)
    dlid = bits(40, 16, 16)
    slid = bits(40, 0, 16)
    is_raw = bits(44, 31, 1)
    flow_label = bits(44, 8, 20)
    hop_limit = bits(44, 0, 8)
    traffic_class = bits(48, 24, 8)
    is_reversible = bits(48, 23, 1)
    path_count = bits(48, 16, 7)
    pkey = bits(48, 0, 16)
    qos_class = bits(52, 20, 12)
    sl = bits(52, 16, 4)
    mtu_selector = bits(52, 14, 2)
    mtu = bits(52, 8, 6)
    rate_selector = bits(52, 6, 2)
    rate = bits(52, 0, 6)
    lifetime_selector = bits(56, 30, 2)
    lifetime = bits(56, 24, 6)
    preference = bits(56, 16, 8)


class McMemberRecord(SaRecord, size=56):
    ATTRIBUTE = 0x38
    COMPONENTS = (
        *("mgid", "port_gid", "qkey", "mlid", "mtu_selector", "mtu", "traffic_class", "pkey"),
        *("rate_selector", "rate", "lifetime_selector", "lifetime", "sl", "flow_label", "hop_limit"),
        *("scope", "join_state", "is_proxy"),
    )
    mgid = Octets(0, 16)
    port_gid = Octets(16, 16)
    qkey = bits(32, 0, 32)
    mlid = bits(36, 16, 16)
    mtu_selector = bits(36, 14, 2)
    mtu = bits(36, 8, 6)
    traffic_class = bits(36, 0, 8)
    pkey = bits(40, 16, 16)
    rate_selector = bits(40, 14, 2)
    rate = bits(40, 8, 6)
    lifetime_selector = bits(40, 6, 2)
    lifetime = bits(40, 0, 6)
    sl = bits(44, 28, 4)
    flow_label = bits(44, 8, 20)
    hop_limit = bits(44, 0, 8)
    scope = bits(48, 28, 4)
    join_state = bits(48, 24, 4)
    is_proxy = bits(48, 23, 1)
