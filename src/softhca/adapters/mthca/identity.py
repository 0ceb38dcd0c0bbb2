"""What the driver reports about its card: its limits, and the names by which user space finds it."""

from softhca.adapters.bus import SLOT_SIZE
from softhca.adapters.infinihost.formats.commands import swap_words
from softhca.adapters.infinihost.formats.entries import Control, DataSegment
from softhca.adapters.mthca.abi import ABI_VERSION
from softhca.adapters.mthca.geometry import largest_wqe, max_sges
from softhca.adapters.mthca.hardware import Hardware
from softhca.adapters.mthca.memory import LARGE_PAGE
from softhca.adapters.mthca.multicast import MAX_MEMBERS
from softhca.adapters.mthca.tables import RDB_PER_QP
from softhca.adapters.mthca.uar import RECORDS, RECORDS_PER_PAGE
from softhca.verbs.attributes import (
    PAGE_SIZE_LIMIT,
    AtomicCap,
    DeviceAttributes,
    DeviceFlags,
    firmware_version,
)
from softhca.verbs.commands import UverbsOpcode, mask_without
from softhca.verbs.numbers import log2
from softhca.verbs.pci import ConfigSpace, PciIdentity
from softhca.verbs.user import UserInterface
from softhca.wire.mad import NodeInfo

PDS = 1 << 15
# When a program ends, the whole fabric waits while its QPs are detached. This limit keeps that wait short.
MAX_ATTACHMENTS = 1 << 13
# This many objects of each kind are set aside for the driver, the MAD layer, rdma_cm and the provider.
RESERVED = 64
# In mem-free mode each QP and CQ takes two of its program's doorbell records, and the provider leaves two
# pages of them unused. Two more pages are left for queues of the other kinds.
QUEUES_OF_A_PROGRAM = (RECORDS - 4 * RECORDS_PER_PAGE) // 2
FIXED_FLAGS = (
    DeviceFlags.CHANGE_PHY_PORT
    | DeviceFlags.PORT_ACTIVE_EVENT
    | DeviceFlags.SYS_IMAGE_GUID
    | DeviceFlags.RC_RNR_NAK_GEN
)
# The provider does the first four without the driver, and the card has no memory windows.
NO_COMMANDS = (
    *(UverbsOpcode.CREATE_AH, UverbsOpcode.DESTROY_AH, UverbsOpcode.POST_SEND, UverbsOpcode.REQ_NOTIFY_CQ),
    *(UverbsOpcode.ALLOC_MW, UverbsOpcode.DEALLOC_MW),
)
SRQ_COMMANDS = (
    UverbsOpcode.CREATE_SRQ,
    UverbsOpcode.MODIFY_SRQ,
    UverbsOpcode.QUERY_SRQ,
    UverbsOpcode.DESTROY_SRQ,
)


def describe_device(hardware: Hardware, node: NodeInfo) -> DeviceAttributes:
    """Linux reports the sizes of the card's tables. This driver reports how much of them one program can
    really use.
    """
    limits, tables, firmware = hardware.limits, hardware.tables, hardware.firmware
    spare = 0 if hardware.is_memfree else 1
    qps = min(tables.qps.count - (1 << limits.log2_rsvd_qps) - RESERVED, QUEUES_OF_A_PROGRAM)
    groups = tables.groups.count // 2  # the second half of the table takes any group, whatever its hash
    largest_srq_wqe = 1 << log2(largest_wqe(limits))  # Tavor's are a power of two
    srq_sges = (
        max_sges(limits) if hardware.is_memfree else (largest_srq_wqe - Control.SIZE) // DataSegment.SIZE
    )
    optional = {
        DeviceFlags.BAD_PKEY_CNTR: limits.pkv,
        DeviceFlags.BAD_QKEY_CNTR: limits.qkv,
        DeviceFlags.AUTO_PATH_MIG: limits.apm,
        DeviceFlags.UD_AV_PORT_ENFORCE: limits.avp,
    }
    return DeviceAttributes(
        fw_ver=firmware_version(firmware.major, firmware.minor, firmware.subminor),
        node_guid=node.node_guid,
        sys_image_guid=node.system_guid,
        max_mr_size=SLOT_SIZE - LARGE_PAGE,
        page_size_cap=PAGE_SIZE_LIMIT - (1 << limits.log_pg_sz),
        vendor_id=node.vendor_id,
        vendor_part_id=node.device_id,
        hw_ver=node.revision,
        max_qp=qps,
        max_qp_wr=(1 << limits.log_max_qp_sz) - spare,
        device_cap_flags=FIXED_FLAGS | sum(flag for flag, is_set in optional.items() if is_set),
        max_sge=max_sges(limits),
        max_sge_rd=max_sges(limits),
        max_cq=min(tables.cqs.count - (1 << limits.log2_rsvd_cqs) - RESERVED, QUEUES_OF_A_PROGRAM),
        max_cqe=(1 << limits.log_max_cq_sz) - 1,
        max_mr=tables.mpts.count - (1 << limits.log2_rsvd_mrws) - RESERVED,
        max_pd=PDS - limits.num_rsvd_pds - RESERVED,
        max_qp_rd_atom=RDB_PER_QP,
        max_res_rd_atom=RDB_PER_QP * qps,
        max_qp_init_rd_atom=1 << limits.log_max_ra_req_qp,
        atomic_cap=AtomicCap.HCA if limits.atm else AtomicCap.NONE,
        max_mw=0,
        max_mcast_grp=groups,
        max_mcast_qp_attach=MAX_MEMBERS,
        max_total_mcast_qp_attach=MAX_ATTACHMENTS,
        max_ah=0,
        max_srq=(tables.srqs.count - (1 << limits.log2_rsvd_srqs)) * limits.srq,
        max_srq_wr=(1 << limits.log_max_srq_sz) - spare,
        max_srq_sge=srq_sges,
        max_pkeys=1 << limits.log_max_pkey,
        local_ca_ack_delay=limits.local_ca_ack_delay,
        phys_port_cnt=limits.num_ports,
    )


def describe_interface(hardware: Hardware, node: NodeInfo) -> UserInterface:
    return UserInterface(
        provider="mthca",
        abi_version=ABI_VERSION,
        command_mask=mask_without(*NO_COMMANDS, *(() if hardware.limits.srq else SRQ_COMMANDS)),
        sysfs={
            "hw_rev": f"{node.revision:x}",
            "hca_type": "MT25208" if hardware.is_memfree else "MT25208 (MT23108 compat mode)",
            "board_id": swap_words(hardware.adapter_info.board_id).rstrip(b"\0").decode(),
        },
    )


def describe_pci(hardware: Hardware) -> PciIdentity:
    """The configuration space is read again, because it holds the BARs' addresses once the card runs."""
    config = ConfigSpace.parse(hardware.pci.read_config(0, ConfigSpace.SIZE))
    return PciIdentity(config, "ib_mthca", hardware.pci.bars)
