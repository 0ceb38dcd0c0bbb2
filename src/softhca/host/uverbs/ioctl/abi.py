"""The layouts of the ioctl ABI (rdma_user_ioctl_cmds.h and ib_user_ioctl_verbs.h in Linux)."""

from enum import IntEnum

from softhca.host.uverbs.abi import PortResponse
from softhca.wire.layout import Layout, Octets, u16, u32, u64

RDMA_VERBS_IOCTL = 0xC0181B01
# The flags of an attribute
MANDATORY = 1
VALID_OUTPUT = 2
INLINE_SIZE = 8
FREE_DM = 1  # The method that allocates device memory has a driver's attributes, so the driver declares it.
ALLOC_ASYNC_FILE = 0
OPTIONAL_MR_ACCESS = 1  # With this bit, GET_CONTEXT says that ibv_reg_mr may pass optional flags.


class IoctlHeader(Layout, size=24):
    """The attributes follow it, and `length` includes them."""

    length = u16(0)
    object_type = u16(2)
    method = u16(4)
    attribute_count = u16(6)
    reserved = u64(8)
    driver_id = u32(16)
    reserved_too = u32(20)


class IoctlAttribute(Layout, size=16):
    """`data` is a handle, a descriptor, an input of up to INLINE_SIZE bytes, or else an address."""

    number = u16(0)
    length = u16(2)
    flags = u16(4)
    reserved = u16(6)
    data = u64(8)


class DeviceMethod(IntEnum):
    QUERY_PORT = 2
    GET_CONTEXT = 3
    QUERY_GID_TABLE = 5
    QUERY_GID_ENTRY = 6


class MrMethod(IntEnum):
    REG_DM_MR = 0
    ADVISE_MR = 2
    REG_DMABUF_MR = 4


class PortResponseEx(PortResponse, size=48):
    port_cap_flags2 = u16(40)
    active_speed_ex = u32(44)


class GidEntry(Layout, size=32):
    gid = Octets(0, 16)
    index = u32(16)
    port = u32(20)
    kind = u32(24)
    interface = u32(28)


class Advice(IntEnum):
    PREFETCH = 0
    PREFETCH_WRITE = 1
    PREFETCH_NO_FAULT = 2


class AdvisedRange(Layout, size=16):
    address = u64(0)
    length = u32(8)
    lkey = u32(12)
