"""What the card shows in PCI configuration space: its ids, its capabilities and the sizes of its BARs."""

from softhca.adapters.infinihost.formats import registers
from softhca.adapters.infinihost.formats.registers import CONTROL_BAR, DDR_BAR, UAR_BAR
from softhca.adapters.infinihost.profile import REVISION, Profile
from softhca.verbs.pci import MELLANOX_VENDOR, Bar, ConfigSpace, PciClass, encode_link

MIB = 1 << 20
DDR_SIZE = 128 * MIB
MSIX_VECTORS = 32
# In the PCI Express capability
EXTENDED_TAGS = 0x20
READS_OF_512_BYTES = 0x2000
LINK = encode_link(generation=1, lanes=8)
HAS_L0S = 0x400


def config_space(profile: Profile) -> ConfigSpace:
    return ConfigSpace(
        vendor=MELLANOX_VENDOR,
        device=profile.device_id,
        revision=REVISION,
        class_code=PciClass.INFINIBAND_BUS,
        subsystem_vendor=MELLANOX_VENDOR,
        subsystem=profile.device_id,
        power_version=2,
        express_version=1,
        device_capabilities=EXTENDED_TAGS,
        device_control=READS_OF_512_BYTES,
        link_capabilities=LINK | HAS_L0S,
        link_status=LINK,
        msix_table=registers.MSIX_TABLE,
        msix_pending=registers.MSIX_PENDING,
    )


def bars(profile: Profile) -> dict[int, Bar]:
    common = {CONTROL_BAR: Bar(MIB, False), UAR_BAR: Bar(MIB << profile.limits.uar_sz, True)}
    return common if profile.is_memfree else common | {DDR_BAR: Bar(DDR_SIZE, True)}
