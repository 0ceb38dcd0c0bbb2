"""The ports, addresses and memory of a device whose verbs act on transport/ directly."""

from collections.abc import Callable
from dataclasses import replace

from softhca.adapters.direct.memory import NUMBER_LIMIT, DirectMr, DirectMw, KeyAllocator
from softhca.adapters.direct.roce import roce_device, roce_path, roce_port
from softhca.agents.answers import answer_mad, change_port
from softhca.agents.port_info import COMMON_CAPABILITIES, get_port_info
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.ethernet import EVERY_GROUP
from softhca.fabric.port import Port
from softhca.scheduler import Scheduler
from softhca.transport.attributes import AddressVector
from softhca.transport.codes import Event
from softhca.transport.context import Resources
from softhca.transport.hca import Hca, MulticastTable
from softhca.transport.path import Path
from softhca.transport.windows import WindowType
from softhca.verbs.attributes import CoreCapability, DeviceAttributes, PortAttributes
from softhca.verbs.device import Device, Memory
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import MemoryRegion, ProtectionDomain, Registration
from softhca.verbs.pci import PciClass
from softhca.verbs.user import UserCall
from softhca.wire.headers import MULTICAST_QPN
from softhca.wire.mad import PortCapability, PortInfo
from softhca.wire.roce import GidType

FIRST_QPN = 0x10
DISTINCT_GUIDS, NUMBERS_PER_GUID = 0x1000, 0x10
MAX_GROUPS = 8192
# When a program ends, the whole fabric waits while its QPs are detached. This limit keeps that wait short.
MAX_ATTACHMENTS = 1 << 15
PORT_CAPABILITIES = (
    COMMON_CAPABILITIES
    | PortCapability.AUTOMATIC_MIGRATION
    | PortCapability.COMMUNICATION_MANAGEMENT
    | PortCapability.CAPABILITY_MASK_NOTICE
    | PortCapability.CLIENT_REREGISTRATION
)


class DirectDevice(Device):
    max_message: int

    def __init__(
        self,
        adapter: ChannelAdapter,
        scheduler: Scheduler,
        explain: Callable[[str], None],
        attributes: DeviceAttributes,
    ) -> None:
        super().__init__()
        self.adapter = adapter
        self.scheduler = scheduler
        self.explain = explain
        self.is_roce = adapter.ports[1].is_roce()
        self.description = adapter.description
        self.attributes = roce_device(attributes) if self.is_roce else attributes
        self.pci_class = PciClass.ETHERNET_CONTROLLER if self.is_roce else PciClass.INFINIBAND_CONTROLLER
        # Each adapter starts its QP numbers and keys at another value. So a program that uses its own number
        # in place of its peer's fails here, as it would on hardware.
        self.first_skip = adapter.guid % DISTINCT_GUIDS * NUMBERS_PER_GUID
        self.keys = KeyAllocator(self.first_skip)
        self.qp_numbers = NumberPool(FIRST_QPN, MULTICAST_QPN, self.first_skip)
        self.pd_numbers = NumberPool(1, NUMBER_LIMIT)
        self.hca = Hca(Resources(adapter, self.keys.table, scheduler, explain), MulticastTable())
        adapter.report_ports_to(self.port_changed)

    def port_changed(self, port: Port, is_active: bool) -> None:
        self.raise_event(Event.PORT_ACTIVE if is_active else Event.PORT_ERR, port.number)

    def protocol(self, port: int) -> CoreCapability:
        return CoreCapability.ROCE_V2 if self.is_roce else CoreCapability.INFINIBAND

    def gid_type(self, port: int, index: int) -> GidType:
        return self.adapter.ports[port].gid_type(index)

    def check_address(self, av: AddressVector) -> None:
        super().check_address(av)
        self.path_to(av)

    def path_to(self, av: AddressVector) -> Path:
        return roce_path(self.adapter.ports[av.port], av) if self.is_roce else Path(av)

    def listen_to_group(self, port: int, lid: int, is_attached: bool) -> None:
        super().listen_to_group(port, EVERY_GROUP if self.is_roce else lid, is_attached)

    def _query_port(self, port: int) -> PortAttributes:
        own = self.adapter.ports[port]
        info = PortInfo.parse(get_port_info(own, port))
        attributes = PortAttributes.from_port_info(info, len(own.gids), len(own.pkeys), self.max_message)
        # PortInfo has the same code for FDR10 and QDR, so the link itself is asked.
        if own.link is not None and own.link.speed != attributes.active_speed:
            attributes = replace(attributes, active_speed=own.link.speed)
        return roce_port(attributes) if self.is_roce else attributes

    def _modify_port(self, port: int, flags: int, reset_qkey_counter: bool) -> None:
        change_port(self.adapter.ports[port], flags, reset_qkey_counter)

    def _process_mad(self, port: int, mad: bytes, slid: int | None) -> bytes | None:
        return answer_mad(self.adapter.ports[port], mad, slid)

    def _query_gid(self, port: int, index: int) -> bytes:
        return self.adapter.ports[port].gids[index]

    def _query_pkey(self, port: int, index: int) -> int:
        return self.adapter.ports[port].pkeys[index]

    def _register_memory(
        self, pd: ProtectionDomain, memory: Memory, access: int, iova: int, user: UserCall | None
    ) -> DirectMr:
        return DirectMr(self, self.keys, pd.number, memory, access, iova)

    def _reregister_memory(self, region: MemoryRegion, wanted: Registration) -> None:
        assert isinstance(region, DirectMr)
        region.change(wanted)

    def _alloc_mw(self, pd: ProtectionDomain, kind: WindowType) -> DirectMw:
        return DirectMw(self, self.keys, pd.number, kind)
