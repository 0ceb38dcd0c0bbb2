"""What an adapter shows on its PCI Express bus, from which programs learn its kind and its slot's speed.

Every PCI function has a configuration space. Its header holds the ids of the vendor and the device, a class
that says what kind of device it is, and the base address registers (BARs), which place the device's own
registers in the host's address space. A list of capabilities follows. That of PCI Express has the link's
speed and width, where the speed is a generation of the standard and the width a number of lanes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag

from softhca.wire.layout import Layout, u8, u16, u32, u64

FIRST_BAR = 0x10
BAR_SIZE, BAR_PAIR_SIZE = 4, 8  # a 64-bit address takes two registers
BAR_64_BIT = 0x4
BAR_PREFETCHABLE = 0x8
BAR_FLAGS = 0xF
HAS_CAPABILITIES = 0x10
EXPRESS_VERSION = 2
LINK_GENERATION, LINK_WIDTH, LINK_WIDTH_SHIFT = 0xF, 0x3F0, 4
# softhca has no registered vendor id. This one spells "SH", as our GUIDs do, and pci.ids does not list it.
SOFTHCA_VENDOR = 0x5348
MELLANOX_VENDOR = 0x15B3
MELLANOX_OUI = 0x0002C9  # InfiniBand names a vendor by its IEEE number, and not by its PCI id.


class SofthcaProduct(IntEnum):
    """The device ids under our vendor id."""

    SOFT_ADAPTER = 1
    ROOT_PORT = 2


class PciClass(IntEnum):
    ETHERNET_CONTROLLER = 0x0200
    INFINIBAND_CONTROLLER = 0x0207
    BRIDGE = 0x0604
    INFINIBAND_BUS = 0x0C06  # The first InfiniBand cards had this class.


class PciCommand(IntFlag):
    MEMORY = 0x2
    BUS_MASTER = 0x4
    PARITY_ERRORS = 0x40
    SYSTEM_ERRORS = 0x100
    INTX_DISABLED = 0x400


class CapabilityId(IntEnum):
    POWER_MANAGEMENT = 0x01
    MSIX = 0x11
    EXPRESS = 0x10


class ConfigSpace(Layout, size=0x100):
    """The header, and the capabilities at the offsets where the InfiniHost has them."""

    vendor = u16(0x00)
    device = u16(0x02)
    command = u16(0x04)
    status = u16(0x06)
    revision = u8(0x08)
    class_code = u16(0x0A)
    cache_line = u8(0x0C)
    header_type = u8(0x0E)
    subsystem_vendor = u16(0x2C)
    subsystem = u16(0x2E)
    first_capability = u8(0x34)
    interrupt_line = u8(0x3C)
    interrupt_pin = u8(0x3D)
    power_id = u8(0x40)
    power_next = u8(0x41)
    power_version = u16(0x42)
    power_state = u16(0x44)
    express_id = u8(0x60)
    express_version = u16(0x62)
    device_capabilities = u32(0x64)
    device_control = u16(0x68)
    link_capabilities = u32(0x6C)
    link_control = u16(0x70)
    link_status = u16(0x72)
    msix_id = u8(0x84)
    msix_next = u8(0x85)
    msix_control = u16(0x86)
    msix_table = u32(0x88)
    msix_pending = u32(0x8C)

    def bar_address(self, bar: int) -> int:
        return self.get64(bar_register(bar), u64(0)) & ~BAR_FLAGS


@dataclass(frozen=True)
class Bar:
    size: int
    is_prefetchable: bool


def bar_register(bar: int) -> int:
    return FIRST_BAR + bar * BAR_SIZE


@dataclass(frozen=True)
class PciIdentity:
    """All that sysfs shows of an adapter as a PCI function follows from this."""

    config: ConfigSpace
    driver: str
    """The name of the kernel's driver. The table in shim/paths.c must list its folder."""
    bars: Mapping[int, Bar] = field(default_factory=dict)


def encode_link(generation: int, lanes: int) -> int:
    return generation | lanes << LINK_WIDTH_SHIFT


def decode_link(register: int) -> tuple[int, int]:
    """Returns the generation and the number of lanes, from a link's capabilities or its status."""
    return register & LINK_GENERATION, (register & LINK_WIDTH) >> LINK_WIDTH_SHIFT


def plain_config(product: int, class_code: PciClass, link: int) -> ConfigSpace:
    """The configuration space of a device that has no registers and no interrupts, with our vendor id."""
    return ConfigSpace(
        vendor=SOFTHCA_VENDOR,
        device=product,
        command=PciCommand.MEMORY | PciCommand.BUS_MASTER,
        status=HAS_CAPABILITIES,
        class_code=class_code,
        first_capability=ConfigSpace.express_id.offset,
        express_id=CapabilityId.EXPRESS,
        express_version=EXPRESS_VERSION,
        link_capabilities=link,
        link_status=link,
    )
