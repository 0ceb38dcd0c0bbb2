"""The two models of the card: their ids, firmware versions and limits.

QUERY_DEV_LIM returns a profile's `limits` to the driver, and the firmware checks commands against the same
object, so what the card reports and what it enforces cannot differ.
"""

from dataclasses import dataclass

from softhca.adapters.infinihost.formats.contexts import CqContext, EqContext, Mpt, Mtt, QpContext
from softhca.adapters.infinihost.formats.limits import DeviceLimits
from softhca.adapters.infinihost.formats.registers import ARBEL_DEVICE, TAVOR_DEVICE
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.port import FOUR_DATA_VLS
from softhca.fabric.rates import Speed, Width
from softhca.verbs.numbers import log2
from softhca.verbs.pci import MELLANOX_OUI
from softhca.wire.headers import MTU_BY_CODE, MTU_CODES
from softhca.wire.mad import PortCapability

REVISION = 0xA0
BOARD_ID = b"MT_0370130002"
SYSTEM_GUID_OFFSET = 3
PORT_CAPABILITIES = (
    PortCapability.AUTOMATIC_MIGRATION
    | PortCapability.SYSTEM_IMAGE_GUID
    | PortCapability.COMMUNICATION_MANAGEMENT
    | PortCapability.CLIENT_REREGISTRATION
)

# These offsets in BAR 0 are this firmware's own choice. A driver learns them from QUERY_FW.
EQ_ARM = 0x80800
EQ_SET_CI = 0x80A00
ERROR_BUFFER = 0x80C00
ERROR_WORDS = 16
INTA_PIN = 8  # the card's bit in the clear-interrupt register, which a driver learns from QUERY_ADAPTER
MAX_EQS = 64

COMMON_LIMITS = {
    "log_max_qp": 24,
    "log2_rsvd_qps": 10,
    "log_max_srqs": 10,
    "log2_rsvd_srqs": 6,
    "log_max_cq": 24,
    "log2_rsvd_cqs": 7,
    "log_max_cq_sz": 17,
    "log_max_eq": log2(MAX_EQS),
    "num_rsvd_eqs": 0,  # iPXE asks for 64 more than this
    "log_max_eq_sz": 17,
    "log_max_mpts": 24,
    "log2_rsvd_mrws": 4,
    "log_max_mrw_sz": 64,
    "log_max_mtts": 24,
    "log2_rsvd_mtts": 4,
    "log_max_ra_res_qp": 7,
    "log_max_ra_req_qp": 7,
    "log_max_ra_res_global": 24,
    "num_ports": 2,
    "max_vl": FOUR_DATA_VLS,
    "max_port_width": Width.X1 | Width.X4,
    "max_mtu": MTU_CODES[2048],
    "local_ca_ack_delay": 15,
    "stat_rate_support": 0b1111,  # a bit for each code in formats/addresses.py
    "log_max_gid": 5,
    "log_max_pkey": 6,
    **dict.fromkeys(("rc", "uc", "ud", "srq", "pkv", "qkv", "apm", "atm", "avp", "udm"), 1),
    "log_pg_sz": 12,
    "uar_sz": 3,  # 8 MiB
    "num_rsvd_uars": 1,
    "log_max_mcg": 13,
    "log_max_qp_mcg": 8,
    "log_max_pd": 24,
    "qpc_entry_sz": QpContext.SIZE,
    "eqpc_entry_sz": 32,
    "eec_entry_sz": QpContext.SIZE,  # the card has no EE contexts, but iPXE aligns its tables to these sizes
    "eeec_entry_sz": 32,
    "cqc_entry_sz": CqContext.SIZE,
    "eqc_entry_sz": EqContext.SIZE,
    "srq_entry_sz": 32,
    "uar_scratch_entry_sz": 32,
}


@dataclass(frozen=True)
class Profile:
    is_memfree: bool
    device_id: int
    firmware: tuple[int, int, int]
    limits: DeviceLimits

    def equip(self, adapter: ChannelAdapter) -> None:
        """Gives an adapter of the subnet what this card shows before any driver runs."""
        if len(adapter.ports) > self.limits.num_ports:
            has = f"{adapter.description} has {len(adapter.ports)} ports"
            raise ValueError(f"{has}, and an InfiniHost at most {self.limits.num_ports}")
        adapter.vendor_id, adapter.device_id, adapter.revision = MELLANOX_OUI, self.device_id, REVISION
        if adapter.system_guid == adapter.guid:
            adapter.system_guid = adapter.guid + SYSTEM_GUID_OFFSET
        for port in adapter.ports.values():
            port.size_tables(1 << self.limits.log_max_pkey, 1 << self.limits.log_max_gid)
            port.mtu = port.mtu_cap = MTU_BY_CODE[self.limits.max_mtu]
            port.vl_cap, port.top_speed, port.capabilities = self.limits.max_vl, Speed.DDR, PORT_CAPABILITIES


ARBEL = Profile(
    is_memfree=True,
    device_id=ARBEL_DEVICE,
    firmware=(5, 3, 0),
    limits=DeviceLimits(
        **COMMON_LIMITS,
        log_max_qp_sz=14,
        log_max_srq_sz=14,
        max_desc_sz_sq=496,
        max_sg_sq=30,
        max_desc_sz_rq=512,
        max_sg_rq=30,
        num_rsvd_pds=4,
        mpt_entry_sz=Mpt.SIZE,
        mtt_entry_sz=Mtt.SIZE,
        max_icm_size=1 << 32,
    ),
)
TAVOR = Profile(
    is_memfree=False,
    device_id=TAVOR_DEVICE,
    firmware=(4, 8, 930),
    limits=DeviceLimits(
        **COMMON_LIMITS, log_max_qp_sz=16, log_max_srq_sz=16, log_max_av=17, max_desc_sz_sq=1008, max_sg_sq=60
    ),
)
