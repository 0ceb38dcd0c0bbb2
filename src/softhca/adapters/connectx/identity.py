"""What a ConnectX-5 says about itself: its ids, its limits and the size of its tables.

The values are those that `ibv_devinfo -v` shows for a real card, less the features that this one lacks.
"""

from mmap import PAGESIZE

from softhca.adapters.connectx.device_memory import DEVICE_MEMORY_SIZE
from softhca.adapters.direct.device import MAX_ATTACHMENTS, MAX_GROUPS, PORT_CAPABILITIES
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.port import FOUR_DATA_VLS
from softhca.scheduler import MILLISECOND
from softhca.verbs.attributes import AtomicCap, CqFlags, DeviceAttributes, DeviceFlags, firmware_version
from softhca.verbs.pci import (
    BAR_64_BIT,
    BAR_PREFETCHABLE,
    MELLANOX_OUI,
    MELLANOX_VENDOR,
    Bar,
    PciClass,
    PciIdentity,
    bar_register,
    encode_link,
    plain_config,
)
from softhca.wire.layout import U64_LIMIT, u64
from softhca.wire.roce import GidType

NAME_PATTERN = "mlx5_%d"
DEVICE_ID = 0x1017
SYSFS_FILES = {"hca_type": f"MT{DEVICE_ID}", "hw_rev": "0x0", "board_id": "MT_0000000010"}
PCI_LINK = encode_link(generation=3, lanes=16)
BAR_ADDRESS, BAR_LENGTH = 0xC0000000, 32 << 20
PKEYS = 128
INFINIBAND_GIDS, ROCE_GIDS = 8, 255
MAX_QPS = 1 << 18
MAX_OBJECTS = 1 << 24  # of CQs, PDs and keys
MAX_SRQS = 1 << 23
MAX_AHS = (1 << 31) - 1
MAX_QUEUE_DEPTH = 1 << 15
MAX_CQ_DEPTH = (1 << 22) - 1
MAX_SGE, MAX_SRQ_SGE = 30, 31
MAX_RD_ATOMIC = 16
MAX_GROUP_MEMBERS = 240
LOG_ACK_DELAY = 16
MAX_MODERATION_COUNT, MAX_MODERATION_PERIOD = 0xFFFF, 0xFFF
CAPABILITIES = (
    DeviceFlags.BAD_PKEY_CNTR
    | DeviceFlags.BAD_QKEY_CNTR
    | DeviceFlags.AUTO_PATH_MIG
    | DeviceFlags.CHANGE_PHY_PORT
    | DeviceFlags.PORT_ACTIVE_EVENT
    | DeviceFlags.SYS_IMAGE_GUID
    | DeviceFlags.RC_RNR_NAK_GEN
    | DeviceFlags.MEM_WINDOW
    | DeviceFlags.XRC
    | DeviceFlags.MEM_MGT_EXTENSIONS
    | DeviceFlags.MEM_WINDOW_TYPE_2B
)


def equip(adapter: ChannelAdapter) -> None:
    """Sets what the adapter shows the fabric before any driver runs. Its links keep their speeds."""
    adapter.vendor_id, adapter.device_id, adapter.revision = MELLANOX_OUI, DEVICE_ID, 0
    for port in adapter.ports.values():
        port.size_tables(PKEYS, INFINIBAND_GIDS)
        port.roce_versions, port.roce_gid_count = (GidType.ROCE_V1, GidType.ROCE_V2), ROCE_GIDS
        port.capabilities = PORT_CAPABILITIES
        port.vl_cap = FOUR_DATA_VLS


def describe(adapter: ChannelAdapter) -> DeviceAttributes:
    return DeviceAttributes(
        fw_ver=firmware_version(16, 35, 4030),
        node_guid=adapter.guid,
        sys_image_guid=adapter.system_guid,
        max_mr_size=U64_LIMIT - 1,
        page_size_cap=U64_LIMIT - PAGESIZE,
        vendor_id=MELLANOX_OUI,
        vendor_part_id=DEVICE_ID,
        hw_ver=0,
        max_qp=MAX_QPS,
        max_qp_wr=MAX_QUEUE_DEPTH,
        device_cap_flags=CAPABILITIES,
        max_sge=MAX_SGE,
        max_sge_rd=MAX_SGE,
        max_cq=MAX_OBJECTS,
        max_cqe=MAX_CQ_DEPTH,
        max_mr=MAX_OBJECTS,
        max_pd=MAX_OBJECTS,
        max_qp_rd_atom=MAX_RD_ATOMIC,
        max_res_rd_atom=MAX_RD_ATOMIC * MAX_QPS,
        max_qp_init_rd_atom=MAX_RD_ATOMIC,
        atomic_cap=AtomicCap.HCA,
        max_mw=MAX_OBJECTS,
        max_mcast_grp=MAX_GROUPS,
        max_mcast_qp_attach=MAX_GROUP_MEMBERS,
        max_total_mcast_qp_attach=MAX_ATTACHMENTS,
        max_ah=MAX_AHS,
        max_srq=MAX_SRQS,
        max_srq_wr=MAX_QUEUE_DEPTH - 1,
        max_srq_sge=MAX_SRQ_SGE,
        max_pkeys=PKEYS,
        local_ca_ack_delay=LOG_ACK_DELAY,
        phys_port_cnt=len(adapter.ports),
        has_on_demand_paging=True,
        cq_flags=CqFlags.TIMESTAMPS | CqFlags.IGNORE_OVERRUN,
        hca_core_clock=MILLISECOND,  # The clock counts nanoseconds, and this field is in kHz.
        timestamp_mask=U64_LIMIT // 2 - 1,
        max_cq_moderation_count=MAX_MODERATION_COUNT,
        max_cq_moderation_period=MAX_MODERATION_PERIOD,
        max_dm_size=DEVICE_MEMORY_SIZE,
    )


def describe_pci(class_code: PciClass) -> PciIdentity:
    config = plain_config(DEVICE_ID, class_code, PCI_LINK)
    config.vendor = config.subsystem_vendor = MELLANOX_VENDOR
    config.subsystem = DEVICE_ID
    config.put(bar_register(0), u64(0), BAR_ADDRESS | BAR_64_BIT | BAR_PREFETCHABLE)
    return PciIdentity(config, "mlx5_core", {0: Bar(BAR_LENGTH, is_prefetchable=True)})
