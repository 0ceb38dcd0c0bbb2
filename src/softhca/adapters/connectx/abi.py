"""The mlx5 provider's own part of each command and response (mlx5-abi.h in Linux)."""

from enum import IntEnum, IntFlag

from softhca.wire.layout import Layout, Octets, u8, u16, u32, u64

ABI_VERSION = 1
CQE_VERSION = 1  # In this version, a CQE names its QP by an index that the provider has chosen.


class MmapCommand(IntEnum):
    """The provider maps page `command << MMAP_INDEX_BITS | index` of the device file."""

    UAR = 0
    UNCACHED_UAR = 3
    DYNAMIC_UAR = 6
    CLOCK_INFO = 7
    DEVICE_MEMORY = 8


MMAP_INDEX_BITS = 8
FIXED_PAGES = max(MmapCommand) + 1 << MMAP_INDEX_BITS


def mmap_page(command: MmapCommand, index: int = 0) -> int:
    return command << MMAP_INDEX_BITS | index


class ContextFlags(IntFlag):
    DEVX = 1


class LibraryCapabilities(IntFlag):
    ALLOCATES_UARS = 2


class CommandsWithData(IntFlag):
    """The commands for which the driver has a response of its own."""

    QUERY_DEVICE = 1
    CREATE_AH = 2


class Mlx5ContextRequest(Layout, size=32):
    """A BlueFlame register is the part of a UAR to which a program rings for a send, by copying its WQE."""

    registers = u32(0)
    low_latency_registers = u32(4)
    flags = u32(8)
    comp_mask = u32(12)
    max_cqe_version = u8(16)
    library_capabilities = u64(24)


class Mlx5ContextResponse(Layout, size=72):
    qp_table_size = u32(0)
    register_size = u32(4)
    registers = u32(8)
    cache_line_size = u32(12)
    max_send_wqe_size = u16(16)
    max_receive_wqe_size = u16(18)
    max_send_blocks = u32(20)
    max_recv_wr = u32(24)
    max_srq_recv_wr = u32(28)
    ports = u16(32)
    comp_mask = u32(36)
    response_length = u32(40)
    cqe_version = u8(44)
    commands_with_data = u8(45)
    clock_info_versions = u8(47)
    log_uar_size = u32(56)
    uars_per_page = u32(60)
    dynamic_registers = u32(64)


CLOCK_INFO_VERSIONS = 1  # This has a bit for each version of the page.


class ClockInfo(Layout, size=56):
    """Turns the card's clock into the time of day: `nanoseconds + (clock - cycles) * multiplier >> shift`."""

    nanoseconds = u64(8)
    cycles = u64(16)
    multiplier = u32(32)
    shift = u32(36)
    mask = u64(40)
    overflow_period = u64(48)
    """For so many nanoseconds a copy of this page stays good."""


class Mlx5DeviceFlags(IntFlag):
    CQE_128B_PAD = 2


class Mlx5DeviceResponse(Layout, size=104):
    """The fields that are left out describe Ethernet offloads and CQE compression."""

    response_length = u32(4)
    flags = u32(60)


class Mlx5NumberResponse(Layout, size=8):
    """The card's number for a new PD, CQ or SRQ."""

    number = u32(0)


class Mlx5AhResponse(Layout, size=16):
    response_length = u32(0)
    mac = Octets(4, 6)


class Mlx5CqFlags(IntFlag):
    CQE_128B_PAD = 1
    UAR_PAGE_INDEX = 2


class Mlx5CreateCq(Layout, size=24):
    buffer = u64(0)
    record = u64(8)
    cqe_size = u32(16)
    is_compressed = u8(20)
    flags = u16(22)


class Mlx5ResizeCq(Layout, size=16):
    buffer = u64(0)
    cqe_size = u16(8)


class Mlx5CreateSrq(Layout, size=32):
    buffer = u64(0)
    record = u64(8)
    user_index = u32(24)


class Mlx5QpFlags(IntFlag):
    SIGNATURE = 1 << 0
    """Each receive WQE begins with a segment that has a checksum."""
    SCATTER_TO_CQE = 1 << 1
    """The card may put a short message into the CQE, in place of the buffer. Ours never does."""
    REGISTER_INDEX = 1 << 3
    DCT = 1 << 4
    DCI = 1 << 5
    ALLOW_SCATTER_TO_CQE = 1 << 8
    UAR_PAGE_INDEX = 1 << 10


class Mlx5CreateQp(Layout, size=48):
    """The buffer holds the receive queue, and then the send queue."""

    buffer = u64(0)
    record = u64(8)
    send_blocks = u32(16)
    receives = u32(20)
    log_receive_size = u32(24)
    flags = u32(28)
    user_index = u32(32)
    register_index = u32(36)
    access_key = u64(40)


class Mlx5QpResponse(Layout, size=40):
    register_index = u32(0)


class Mlx5ModifyQpResponse(Layout, size=8):
    response_length = u32(0)
    dct_number = u32(4)
