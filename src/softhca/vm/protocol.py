"""The messages of vfio-user.

Each message is a `Header` and a body. Most bodies are the structures that Linux's VFIO interface passes by
ioctl, in the host's byte order, and `argsz` is the room that the sender has for one. A device's address
ranges are called regions: the first six are its base address registers (BARs), and region 7 is its
configuration space.
"""

from enum import IntEnum, IntFlag

from softhca.wire.layout import Layout, u16, u32, u64

MAJOR, MINOR = 0, 0
MAX_DESCRIPTORS = 16
MAX_TRANSFER = 4096
MAX_MESSAGE = 2 * MAX_TRANSFER
TYPE_MASK = 0xF
CONFIG_REGION = 7
REGIONS = 9
INTERRUPT_KINDS = 3  # INTx, MSI and MSI-X


class VfioCommand(IntEnum):
    VERSION = 1
    DMA_MAP = 2
    DMA_UNMAP = 3
    DEVICE_GET_INFO = 4
    DEVICE_GET_REGION_INFO = 5
    DEVICE_GET_IRQ_INFO = 7
    DEVICE_SET_IRQS = 8
    REGION_READ = 9
    REGION_WRITE = 10
    DEVICE_RESET = 13


class HeaderFlags(IntFlag):
    REPLY = 0x1
    NO_REPLY = 0x10
    ERROR = 0x20


class Header(Layout, size=16):
    """A reply repeats the `identity` and the `command` of its request. `length` includes the header."""

    identity = u16(0)
    command = u16(2)
    length = u32(4)
    flags = u32(8)
    error = u32(12)


class Version(Layout, size=4):
    """The capabilities follow, as JSON with a zero at its end."""

    major = u16(0)
    minor = u16(2)


class VfioAccess(IntFlag):
    READ = 1
    WRITE = 2


class DmaMap(Layout, size=32):
    argsz = u32(0)
    flags = u32(4)
    offset = u64(8)
    address = u64(16)
    length = u64(24)


UNMAP_ALL = 2


class DmaUnmap(Layout, size=24):
    argsz = u32(0)
    flags = u32(4)
    address = u64(8)
    length = u64(16)


class VfioDeviceFlags(IntFlag):
    RESET = 1
    PCI = 2


class DeviceInfo(Layout, size=16):
    argsz = u32(0)
    flags = u32(4)
    regions = u32(8)
    interrupt_kinds = u32(12)


class RegionInfo(Layout, size=32):
    argsz = u32(0)
    flags = u32(4)
    index = u32(8)
    length = u64(16)


class InterruptKind(IntEnum):
    INTX = 0
    MSIX = 2


class InterruptFlags(IntFlag):
    EVENTFD = 1
    MASKABLE = 2
    AUTOMASKED = 4


class InterruptInfo(Layout, size=16):
    argsz = u32(0)
    flags = u32(4)
    kind = u32(8)
    count = u32(12)


class SetFlags(IntFlag):
    NO_DATA = 0x1
    EVENTFD = 0x4
    MASK = 0x8
    UNMASK = 0x10
    TRIGGER = 0x20


class SetInterrupts(Layout, size=20):
    argsz = u32(0)
    flags = u32(4)
    kind = u32(8)
    start = u32(12)
    count = u32(16)


class RegionAccess(Layout, size=16):
    """A read or a write. The data follows, in the request of a write and in the reply to a read."""

    offset = u64(0)
    region = u32(8)
    count = u32(12)


class VfioError(Exception):
    """A command is refused with `errno`. An empty reason marks a routine refusal, which is not explained."""

    def __init__(self, errno: int, reason: str) -> None:
        super().__init__(reason)
        self.errno = errno
