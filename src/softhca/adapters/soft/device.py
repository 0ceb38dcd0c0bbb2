"""The soft adapter as a device of the verbs interface: its limits, and the objects that it creates."""

from collections.abc import Callable
from mmap import PAGESIZE

from softhca.adapters.direct.device import MAX_ATTACHMENTS, MAX_GROUPS, PORT_CAPABILITIES, DirectDevice
from softhca.adapters.direct.memory import NUMBER_LIMIT
from softhca.adapters.soft.abi import ABI_VERSION
from softhca.adapters.soft.addresses import SoftAh, SoftPd
from softhca.adapters.soft.context import KernelOwner, QueueOwner, SoftContext
from softhca.adapters.soft.qp import SoftQp
from softhca.adapters.soft.queues import SoftCq, SoftSrq
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.port import EIGHT_DATA_VLS
from softhca.scheduler import Scheduler
from softhca.transport.attributes import AddressVector
from softhca.transport.work import MAX_MESSAGE
from softhca.verbs.attributes import (
    PAGE_SIZE_LIMIT,
    AtomicCap,
    CqFlags,
    DeviceAttributes,
    DeviceFlags,
    firmware_version,
)
from softhca.verbs.commands import mask_without
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import ProtectionDomain
from softhca.verbs.pci import PciClass, PciIdentity, SofthcaProduct, encode_link, plain_config
from softhca.verbs.qp import QpInit
from softhca.verbs.user import UserCall, UserInterface
from softhca.wire.layout import U64_LIMIT

PKEYS = 16
GIDS = 8
NO_VENDOR = 0xFFFFFF
PCI_LINK = encode_link(generation=4, lanes=16)  # This is enough for a port of 200 Gb/s.
# The provider maps each ring by itself, and Linux allows a process 65,530 mappings by default. A QP has two.
MAX_RINGS = 64000
MAX_QPS = MAX_RINGS // 2
MAX_RD_ATOMIC = 16
MAX_QUEUE_DEPTH = 32768
MAX_SGE = 32
MAX_CQ_DEPTH = (1 << 20) - 1
MAX_REGIONS = 1 << 18
MAX_PDS = 1 << 16
MAX_WINDOWS = 1 << 16
MAX_AHS = 1 << 18
LOG_ACK_DELAY = 15
MAX_GROUP_MEMBERS = 256
CAPABILITIES = (
    DeviceFlags.BAD_PKEY_CNTR
    | DeviceFlags.BAD_QKEY_CNTR
    | DeviceFlags.CURR_QP_STATE_MOD
    | DeviceFlags.PORT_ACTIVE_EVENT
    | DeviceFlags.SYS_IMAGE_GUID
    | DeviceFlags.RC_RNR_NAK_GEN
    | DeviceFlags.SRQ_RESIZE
    | DeviceFlags.MEM_WINDOW
    | DeviceFlags.MEM_WINDOW_TYPE_2B
    | DeviceFlags.AUTO_PATH_MIG
)


def equip(adapter: ChannelAdapter) -> None:
    """Sets what the adapter shows to the fabric before any driver runs: its vendor, and its ports' tables."""
    adapter.vendor_id = adapter.vendor_id or NO_VENDOR
    for port in adapter.ports.values():
        port.size_tables(PKEYS, GIDS)
        port.capabilities = PORT_CAPABILITIES
        port.vl_cap = EIGHT_DATA_VLS


def describe(adapter: ChannelAdapter) -> DeviceAttributes:
    return DeviceAttributes(
        fw_ver=firmware_version(1, 0, 0),
        node_guid=adapter.guid,
        sys_image_guid=adapter.system_guid,
        max_mr_size=U64_LIMIT - 1,
        page_size_cap=PAGE_SIZE_LIMIT - PAGESIZE,
        vendor_id=adapter.vendor_id,
        vendor_part_id=adapter.device_id,
        hw_ver=0,
        max_qp=MAX_QPS,
        max_qp_wr=MAX_QUEUE_DEPTH,
        device_cap_flags=CAPABILITIES,
        max_sge=MAX_SGE,
        max_sge_rd=MAX_SGE,
        max_cq=MAX_RINGS,
        max_cqe=MAX_CQ_DEPTH,
        max_mr=MAX_REGIONS,
        max_pd=MAX_PDS,
        max_qp_rd_atom=MAX_RD_ATOMIC,
        max_res_rd_atom=MAX_RD_ATOMIC * MAX_QPS,
        max_qp_init_rd_atom=MAX_RD_ATOMIC,
        atomic_cap=AtomicCap.HCA,
        max_mw=MAX_WINDOWS,
        max_mcast_grp=MAX_GROUPS,
        max_mcast_qp_attach=MAX_GROUP_MEMBERS,
        max_total_mcast_qp_attach=MAX_ATTACHMENTS,
        max_ah=MAX_AHS,
        max_srq=MAX_QPS,
        max_srq_wr=MAX_QUEUE_DEPTH - 1,
        max_srq_sge=MAX_SGE,
        max_pkeys=PKEYS,
        local_ca_ack_delay=LOG_ACK_DELAY,
        phys_port_cnt=len(adapter.ports),
        has_on_demand_paging=True,  # DMA goes by virtual address, so pages need not be present
    )


def describe_pci(class_code: PciClass) -> PciIdentity:
    config = plain_config(SofthcaProduct.SOFT_ADAPTER, class_code, PCI_LINK)
    config.subsystem_vendor, config.subsystem = config.vendor, config.device
    return PciIdentity(config, "softhca")


class SoftDevice(DirectDevice):
    max_message = MAX_MESSAGE
    reports_sm_change = True
    user_interface = UserInterface(
        provider="rxe",
        abi_version=ABI_VERSION,
        modalias="rdma_device:Nrxe",
        command_mask=mask_without(),
        has_extended_queues=True,
        sysfs={"hca_type": "softhca", "hw_rev": "0", "board_id": "softhca"},
    )

    def __init__(self, adapter: ChannelAdapter, scheduler: Scheduler, explain: Callable[[str], None]) -> None:
        super().__init__(adapter, scheduler, explain, describe(adapter))
        self.pci_identity = describe_pci(self.pci_class)
        self.kernel_owner = KernelOwner()
        self.ah_numbers = NumberPool(1, NUMBER_LIMIT)

    def owner_of(self, user: UserCall | None) -> QueueOwner:
        if user is None:
            return self.kernel_owner
        assert isinstance(user.context, SoftContext)
        return user.context

    def _open_context(self, user: UserCall) -> SoftContext:
        return SoftContext(self, user)

    def _alloc_pd(self, user: UserCall | None) -> SoftPd:
        return SoftPd(self, self.pd_numbers)

    def _create_ah(self, pd: ProtectionDomain, av: AddressVector, user: UserCall | None) -> SoftAh:
        assert isinstance(pd, SoftPd)
        return SoftAh(pd, self.ah_numbers, self.path_to(av), user)

    def _create_cq(self, entries: int, flags: CqFlags, user: UserCall | None) -> SoftCq:
        cq = SoftCq(self, self.owner_of(user), entries, self.explain, user)
        if user is not None:
            self.hca.resources.adopt_program_cq(cq.queue)
        return cq

    def _create_srq(self, pd: ProtectionDomain, max_wr: int, max_sge: int, user: UserCall | None) -> SoftSrq:
        return SoftSrq(self, self.owner_of(user), pd.number, max_wr, max_sge, user)

    def _create_qp(self, pd: ProtectionDomain, init: QpInit, user: UserCall | None) -> SoftQp:
        assert isinstance(pd, SoftPd)
        return SoftQp(self, pd, init, user)
