"""The interface of /dev/infiniband/umad, as in Linux's rdma/ib_user_mad.h."""

from enum import IntEnum
from typing import Final

from softhca.wire.layout import Layout, Octets, bits, u8, u16, u32

ABI_VERSION: Final = 5
MAX_AGENTS: Final = 32
USER_RMPP: Final = 1  # With this flag, the program itself cuts and joins long messages.
OLD_HEADER_SIZE: Final = 56  # The header has no P_Key index until a program asks for one.


class UmadIoctl(IntEnum):
    REGISTER_AGENT = 0xC01C1B01
    UNREGISTER_AGENT = 0x40041B02
    ENABLE_PKEY = 0x1B03
    REGISTER_AGENT2 = 0xC0281B04


class UmadHeader(Layout, size=64):
    """Stands before each message that a program writes or reads, and has the address of the peer."""

    agent = u32(0)
    status = u32(4)
    timeout_ms = u32(8)
    retries = u32(12)
    length = u32(16)
    qpn = bits(20, 0, 32)
    qkey = bits(24, 0, 32)
    lid = bits(28, 16, 16)
    sl = u8(30)
    path_bits = u8(31)
    has_grh = u8(32)
    gid_index = u8(33)
    hop_limit = u8(34)
    traffic_class = u8(35)
    gid = Octets(36, 16)
    flow_label = bits(52, 0, 32)
    pkey_index = u16(56)


class AgentId(Layout, size=4):
    agent = u32(0)


class AgentRegistration(AgentId, size=28):
    """The argument of REGISTER_AGENT. `methods` has a bit for each method that the agent serves."""

    methods = Octets(4, 16)
    qpn = u8(20)
    mad_class = u8(21)
    class_version = u8(22)
    oui = Octets(23, 3)
    rmpp_version = u8(26)


class AgentRegistration2(AgentId, size=40):
    qpn = u32(4)
    mad_class = u8(8)
    class_version = u8(9)
    flags = u32(12)
    methods = Octets(16, 16)
    oui = u32(32)
    rmpp_version = u8(36)
