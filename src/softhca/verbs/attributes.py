"""What devices and ports report. The names are those of `ibv_device_attr` and `ibv_port_attr`."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from enum import IntEnum, IntFlag

from softhca.fabric.port_states import PhysicalState, PortState
from softhca.fabric.rates import Speed, Width
from softhca.wire.headers import MTU_BY_CODE
from softhca.wire.mad import PortInfo

FIRMWARE_VERSION = struct.Struct(">3H")  # major, minor and subminor
PAGE_SIZE_LIMIT = 1 << 32  # `page_size_cap` has a bit for each page size, and our devices stay below this


def firmware_version(major: int, minor: int, subminor: int) -> int:
    return int.from_bytes(FIRMWARE_VERSION.pack(major, minor, subminor))


class DeviceFlags(IntFlag):
    """The optional features of a device, with the values of `ibv_device_cap_flags`."""

    BAD_PKEY_CNTR = 1 << 1
    BAD_QKEY_CNTR = 1 << 2
    AUTO_PATH_MIG = 1 << 4
    CHANGE_PHY_PORT = 1 << 5
    UD_AV_PORT_ENFORCE = 1 << 6
    CURR_QP_STATE_MOD = 1 << 7
    PORT_ACTIVE_EVENT = 1 << 10
    SYS_IMAGE_GUID = 1 << 11
    RC_RNR_NAK_GEN = 1 << 12
    SRQ_RESIZE = 1 << 13
    MEM_WINDOW = 1 << 17
    XRC = 1 << 20
    MEM_MGT_EXTENSIONS = 1 << 21
    MEM_WINDOW_TYPE_2B = 1 << 24


class CqFlags(IntFlag):
    """The options of a completion queue (CQ), with the values of `ib_uverbs_ex_create_cq_flags`."""

    NONE = 0
    TIMESTAMPS = 1
    """Each completion has the time of the device's clock."""
    IGNORE_OVERRUN = 2
    """A full CQ overwrites its oldest entry, and does not fail."""


class CoreCapability(IntFlag):
    """A port's protocol, and the services that come with it. The values are those of Linux."""

    MAD = 0x1
    SMI = 0x2
    CM = 0x4
    SA = 0x10
    AF_IB = 0x1000
    ETHERNET_AH = 0x2000
    PROTOCOL_IB = 0x100000
    PROTOCOL_ROCE_V2 = 0x800000
    INFINIBAND = MAD | SMI | CM | SA | AF_IB | PROTOCOL_IB
    ROCE_V2 = MAD | CM | AF_IB | ETHERNET_AH | PROTOCOL_ROCE_V2

    @property
    def is_roce(self) -> bool:
        """Whether the port runs RDMA over Converged Ethernet, and not InfiniBand."""
        return CoreCapability.PROTOCOL_ROCE_V2 in self

    @property
    def has_smi(self) -> bool:
        """Whether it has the subnet management interface, which is queue pair 0."""
        return CoreCapability.SMI in self

    @property
    def has_sa(self) -> bool:
        """Whether its subnet has an administrator, which answers queries for paths and multicast groups."""
        return CoreCapability.SA in self

    @property
    def needs_grh(self) -> bool:
        """Whether every address must have the fields of a global route header."""
        return CoreCapability.ETHERNET_AH in self


@dataclass(frozen=True)
class PortImmutable:
    pkey_tbl_len: int
    gid_tbl_len: int
    core_cap_flags: CoreCapability
    max_mad_size: int
    max_mtu: int


class AtomicCap(IntEnum):
    """With HCA, an atomic operation is atomic only with respect to others that this adapter executes."""

    NONE = 0
    HCA = 1


@dataclass(frozen=True, kw_only=True)
class DeviceAttributes:
    """A device's identity and limits.

    In the names, `wr` is a work request, `sge` a scatter/gather entry and `cqe` a completion queue entry.
    `rd_atom` counts the RDMA READs and atomic operations that may be outstanding at once.
    """

    fw_ver: int
    node_guid: int
    sys_image_guid: int
    max_mr_size: int
    page_size_cap: int
    vendor_id: int
    vendor_part_id: int
    hw_ver: int
    max_qp: int
    max_qp_wr: int
    device_cap_flags: DeviceFlags
    max_sge: int
    max_sge_rd: int
    max_cq: int
    max_cqe: int
    max_mr: int
    max_pd: int
    max_qp_rd_atom: int
    max_res_rd_atom: int
    max_qp_init_rd_atom: int
    atomic_cap: AtomicCap
    max_mw: int
    max_mcast_grp: int
    max_mcast_qp_attach: int
    max_total_mcast_qp_attach: int
    max_ah: int
    max_srq: int
    max_srq_wr: int
    max_srq_sge: int
    max_pkeys: int
    local_ca_ack_delay: int
    phys_port_cnt: int
    has_on_demand_paging: bool = False
    cq_flags: CqFlags = CqFlags.NONE
    """The options that its completion queues can have."""
    hca_core_clock: int = 0
    """The frequency, in kHz, of the clock that stamps completions."""
    timestamp_mask: int = 0
    max_cq_moderation_count: int = 0
    max_cq_moderation_period: int = 0
    max_dm_size: int = 0
    """How many bytes of the adapter's own memory programs can allocate."""

    @property
    def firmware(self) -> str:
        return ".".join(map(str, FIRMWARE_VERSION.unpack(self.fw_ver.to_bytes(FIRMWARE_VERSION.size))))


@dataclass(frozen=True, kw_only=True)
class PortAttributes:
    """A port's state, addresses and limits.

    `lid` is its local identifier, the address by which switches forward. It answers to 2 ** `lmc` of them.
    `sm` is the subnet manager, `sl` a service level, and `vl` a virtual lane. The maximum transfer unit (MTU)
    is the largest payload of a packet.
    """

    state: PortState
    phys_state: PhysicalState
    max_mtu: int
    """Both MTUs are in bytes, where libibverbs has a code."""
    active_mtu: int
    gid_tbl_len: int
    pkey_tbl_len: int
    port_cap_flags: int
    port_cap_flags2: int
    max_msg_sz: int
    bad_pkey_cntr: int
    qkey_viol_cntr: int
    lid: int
    lmc: int
    sm_lid: int
    sm_sl: int
    max_vl_num: int
    subnet_timeout: int
    active_width: Width
    active_speed: Speed

    @classmethod
    def from_port_info(cls, info: PortInfo, gids: int, pkeys: int, max_message: int) -> PortAttributes:
        """From the attribute that a subnet manager sees, two table lengths and the largest message size."""
        return cls(
            state=PortState(info.state),
            phys_state=PhysicalState(info.physical_state),
            max_mtu=MTU_BY_CODE[info.mtu_cap],
            active_mtu=MTU_BY_CODE[info.neighbor_mtu],
            gid_tbl_len=gids,
            pkey_tbl_len=pkeys,
            port_cap_flags=info.capabilities,
            port_cap_flags2=info.capabilities_2,
            max_msg_sz=max_message,
            bad_pkey_cntr=info.pkey_violations,
            qkey_viol_cntr=info.qkey_violations,
            lid=info.lid,
            lmc=info.lmc,
            sm_lid=info.sm_lid,
            sm_sl=info.sm_sl,
            max_vl_num=info.vl_cap,
            subnet_timeout=info.subnet_timeout,
            active_width=Width(info.width_active),
            active_speed=Speed(
                info.extended_speed_2_active * Speed.XDR
                or info.extended_speed_active * Speed.FDR
                or info.speed_active
            ),
        )
