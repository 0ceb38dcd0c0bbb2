"""The numbers and structures of route netlink. The names are those of <linux/rtnetlink.h> and its kin."""

from socket import AF_INET, AF_UNSPEC

from softhca.host.netlink.messages import BytesAttribute, NumberAttribute, TextAttribute
from softhca.verbs.errors import invalid
from softhca.wire.layout import L, Layout, u8, u16, u32

# Each kind of object has four kinds of message: NEW, DEL, GET and SET. The answer to a GET is a NEW.
ACTIONS = 4
GET = 2
RTM_NEWLINK, RTM_GETLINK = 16, 18
RTM_NEWADDR, RTM_GETADDR = 20, 22
RTM_NEWROUTE, RTM_GETROUTE = 24, 26
RTM_GETNEIGH = 30
RTM_NEWRULE, RTM_GETRULE = 32, 34
RTM_MAX = 123

# How far away a destination is, or how far an address is valid
RT_SCOPE_UNIVERSE = 0
RT_SCOPE_LINK = 253
RT_SCOPE_HOST = 254


class InterfaceInfo(Layout, size=16):
    """`struct ifinfomsg`"""

    family = u8(0)
    hardware_type = u16(2)
    index = u32(4)
    flags = u32(8)


IFLA_ADDRESS = BytesAttribute(1)
IFLA_BROADCAST = BytesAttribute(2)
IFLA_IFNAME = TextAttribute(3)
IFLA_MTU = NumberAttribute(4, bits=32)
IFLA_LINK = NumberAttribute(5, bits=32)
IFLA_TXQLEN = NumberAttribute(13, bits=32)
IFLA_OPERSTATE = NumberAttribute(16, bits=8)
IFLA_LINKMODE = NumberAttribute(17, bits=8)
IFLA_LINKINFO = BytesAttribute(18)
IFLA_GROUP = NumberAttribute(27, bits=32)
IFLA_CARRIER = NumberAttribute(33, bits=8)
IFLA_ALT_IFNAME = TextAttribute(53)
# Inside IFLA_LINKINFO
IFLA_INFO_KIND = TextAttribute(1)
IFLA_INFO_DATA = BytesAttribute(2)
# Inside IFLA_INFO_DATA, for IP over InfiniBand (IPoIB)
IFLA_IPOIB_PKEY = NumberAttribute(1, bits=16)
IFLA_IPOIB_MODE = NumberAttribute(2, bits=16)
IPOIB_MODE_DATAGRAM = 0
IF_OPER_UNKNOWN, IF_OPER_DOWN, IF_OPER_UP = 0, 2, 6


class AddressInfo(Layout, size=8):
    """`struct ifaddrmsg`"""

    family = u8(0)
    prefix_length = u8(1)
    flags = u8(2)
    scope = u8(3)
    index = u32(4)


class AddressLifetimes(Layout, size=16):
    """`struct ifa_cacheinfo`"""

    preferred = u32(0)
    valid = u32(4)


IFA_ADDRESS = BytesAttribute(1)
IFA_LOCAL = BytesAttribute(2)
IFA_LABEL = TextAttribute(3)
IFA_BROADCAST = BytesAttribute(4)
IFA_CACHEINFO = BytesAttribute(6)
IFA_FLAGS = NumberAttribute(8, bits=32)
IFA_F_PERMANENT = 0x80
INFINITY_LIFE_TIME = 0xFFFFFFFF


class RouteInfo(Layout, size=12):
    """`struct rtmsg`. A rule has the same structure, with its action as `kind`."""

    family = u8(0)
    prefix_length = u8(1)
    table = u8(4)
    protocol = u8(5)
    scope = u8(6)
    kind = u8(7)
    flags = u32(8)


RTA_DST = BytesAttribute(1)
RTA_SRC = BytesAttribute(2)
RTA_OIF = NumberAttribute(4, bits=32)
RTA_PRIORITY = NumberAttribute(6, bits=32)  # `ip` calls it the metric.
RTA_PREFSRC = BytesAttribute(7)
RTA_TABLE = NumberAttribute(15, bits=32)
RT_TABLE_DEFAULT, RT_TABLE_MAIN, RT_TABLE_LOCAL = 253, 254, 255
RTN_UNICAST, RTN_LOCAL = 1, 2
RTPROT_KERNEL, RTPROT_BOOT = 2, 3  # Who has added the route
RTNH_F_LINKDOWN = 0x10
RTM_F_CLONED = 0x200  # The route is the result of a look-up, and not an entry of a table.
FRA_PRIORITY = NumberAttribute(6, bits=32)
FRA_TABLE = NumberAttribute(15, bits=32)
FR_ACT_TO_TBL = 1


def parse_head(layout: type[L], payload: bytes) -> L:
    if len(payload) < layout.SIZE:
        raise invalid(f"the request has {len(payload)} bytes, expected at least {layout.SIZE}")
    return layout.parse(payload)


def asks_for_ipv4(payload: bytes) -> bool:
    """Whether a dump covers IPv4. Old programs send nothing but the family."""
    return not payload or payload[0] in (AF_UNSPEC, AF_INET)
