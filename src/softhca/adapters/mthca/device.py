"""The mthca device: the driver's entry points.

Creating the device probes the card: it starts the firmware, sets up an event queue, reserves numbers for QP0
and QP1, and opens the ports. The card has no commands to query a port. Instead the driver passes a management
datagram (MAD) to the card's own subnet management agent (SMA) with the command MAD_IFC, and reads the answer.
"""

from __future__ import annotations

from errno import EIO

from softhca.adapters.infinihost.formats.addresses import AddressFormat
from softhca.adapters.infinihost.formats.commands import (
    HAS_SENDER,
    IGNORE_B_KEY,
    IGNORE_M_KEY,
    SENDER_SHIFT,
    SPECIAL_PORTS,
    CommandStatus,
    HcrOpcode,
    InitIb,
    MadBox,
    SetIb,
)
from softhca.adapters.infinihost.formats.entries import EVENT_TYPES, PORT_ACTIVE, EventType, PortEqe, QueueEqe
from softhca.adapters.mthca.ah import MthcaAh
from softhca.adapters.mthca.context import MthcaContext
from softhca.adapters.mthca.cq import MthcaCq
from softhca.adapters.mthca.events import MthcaEq
from softhca.adapters.mthca.hardware import Hardware, IndexAllocator
from softhca.adapters.mthca.hcr import CommandFailed
from softhca.adapters.mthca.identity import PDS, describe_device, describe_interface, describe_pci
from softhca.adapters.mthca.memory import DmaMr, Fmr, MthcaMr, RegionAllocator
from softhca.adapters.mthca.multicast import MthcaMulticast
from softhca.adapters.mthca.pd import MthcaPd
from softhca.adapters.mthca.qp import MthcaQp
from softhca.adapters.mthca.srq import MthcaSrq
from softhca.adapters.mthca.uar import Uar
from softhca.adapters.pci import PciFunction
from softhca.fabric.port import NO_GID
from softhca.fabric.rates import signalling_rate
from softhca.scheduler import Scheduler
from softhca.transport.attributes import AddressVector
from softhca.transport.codes import Event
from softhca.transport.work import MAX_MESSAGE
from softhca.verbs.attributes import CqFlags, PortAttributes
from softhca.verbs.device import Device, Memory
from softhca.verbs.errors import VerbError
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import ProtectionDomain, Resource
from softhca.verbs.qp import QpInit, SpecialQp
from softhca.verbs.user import UserCall
from softhca.wire import mad
from softhca.wire.headers import GSI_QPN, GUID_SIZE, SMI_QPN
from softhca.wire.mad import GUIDS_PER_BLOCK, PKEYS_PER_BLOCK, NodeInfo, PortInfo, Smp, SmpAttribute

EVENTS = {kind: event for event, kind in EVENT_TYPES.items()}
PKEY_SIZE = 2


class MthcaDevice(Device):
    has_fixed_tables = True

    def __init__(self, pci: PciFunction, scheduler: Scheduler) -> None:
        super().__init__()
        hardware = self.hardware = Hardware(pci)
        limits, tables, memory = hardware.limits, hardware.tables, hardware.memory
        self.bus = pci.bus
        self.addresses = AddressFormat(hardware.is_memfree, 1 << limits.log_max_gid, self.gigabits_of)
        self.cqs: dict[int, MthcaCq] = {}
        self.srqs: dict[int, MthcaSrq] = {}
        self.qps: dict[int, MthcaQp] = {}
        self.pd_numbers = NumberPool(limits.num_rsvd_pds, PDS)
        self.uar_numbers = NumberPool(limits.num_rsvd_uars, tables.uars.count)
        self.first_special = 1 << limits.log2_rsvd_qps
        self.qp_slots = IndexAllocator(
            memory, self.first_special + 2 * SPECIAL_PORTS, tables.qps, tables.extended_qps, tables.rdbs
        )
        self.cq_slots = IndexAllocator(memory, 1 << limits.log2_rsvd_cqs, tables.cqs)
        self.srq_slots = IndexAllocator(memory, 1 << limits.log2_rsvd_srqs, tables.srqs)
        self.regions, self.groups = RegionAllocator(hardware), MthcaMulticast(hardware)
        self.driver_pd, self.uar = self.pd_numbers.take(), Uar(hardware, self.uar_numbers.take())
        self.events = MthcaEq(self.regions, self.driver_pd, self.uar, scheduler, self.handle_event)
        hardware.cleanup.callback(self.events.free)
        for role in (SMI_QPN, GSI_QPN):
            hardware.commands.run(
                HcrOpcode.CONF_SPECIAL_QP, self.first_special + role * SPECIAL_PORTS, op_modifier=role
            )
        setup = InitIb(mtu_cap=limits.max_mtu, width_cap=limits.max_port_width, vl_cap=limits.max_vl)
        setup.gids, setup.pkeys = 1 << limits.log_max_gid, 1 << limits.log_max_pkey
        for port in range(1, limits.num_ports + 1):
            hardware.commands.run(HcrOpcode.INIT_IB, port, setup)
        node = NodeInfo.parse(self.query_sma(1, SmpAttribute.NODE_INFO))
        self.description = (
            self.query_sma(1, SmpAttribute.NODE_DESCRIPTION).rstrip(b"\0").decode(errors="replace")
        )
        self.attributes = describe_device(hardware, node)
        self.user_interface = describe_interface(hardware, node)
        self.pci_identity = describe_pci(hardware)

    def close(self) -> None:
        self.hardware.cleanup.close()
        self.bus.revoke_all()

    def handle_event(self, entry: QueueEqe) -> None:
        if entry.kind == EventType.COMPLETION:
            if entry.number in self.cqs:
                self.cqs[entry.number].notify()
            return
        kind = EventType(entry.kind)
        if kind is EventType.PORT_CHANGE:
            change = PortEqe.at(entry)
            self.raise_event(
                Event.PORT_ACTIVE if change.subtype == PORT_ACTIVE else Event.PORT_ERR, change.port
            )
        elif kind is EventType.LOCAL_CATASTROPHE:
            self.raise_event(Event.DEVICE_FATAL)
        elif (queue := self.find_queue(kind, entry.number)) is not None:
            queue.raise_event(EVENTS[kind])

    def find_queue(self, kind: EventType, number: int) -> Resource | None:
        if kind is EventType.CQ_ERROR:
            return self.cqs.get(number)
        return self.srqs.get(number) if kind is EventType.SRQ_LIMIT else self.qps.get(number)

    def take_qp_index(self, special: SpecialQp | None) -> int:
        """QP0 and QP1 of each port have fixed places in the table, just after the reserved ones."""
        if special is None:
            return self.qp_slots.take()
        index = self.first_special + special.number * SPECIAL_PORTS + special.port - 1
        self.qp_slots.acquire(index)
        return index

    def give_back_qp_index(self, index: int, special: SpecialQp | None) -> None:
        if special is None:
            self.qp_slots.give_back(index)
        else:
            self.qp_slots.release(index)

    def query_sma(self, port: int, attribute: SmpAttribute, modifier: int = 0) -> bytes:
        """Gets an attribute from the card's own SMA."""
        smp = Smp(base_version=mad.BASE_VERSION, class_version=mad.SMP_CLASS_VERSION, method=mad.Method.GET)
        smp.mad_class, smp.attribute, smp.modifier = mad.MadClass.SUBNET_LID_ROUTED, attribute, modifier
        answer = self._process_mad(port, bytes(smp), None)
        if answer is None or (response := Smp.parse(answer)).status:
            raise VerbError(EIO, f"the card does not give its {attribute.name}")
        return response.payload

    def query_port_info(self, port: int) -> PortInfo:
        return PortInfo.parse(self.query_sma(port, SmpAttribute.PORT_INFO, port))

    def _process_mad(self, port: int, mad: bytes, slid: int | None) -> bytes | None:
        flags = IGNORE_M_KEY | IGNORE_B_KEY if slid is None else HAS_SENDER
        try:
            modifier = port | (slid or 0) << SENDER_SHIFT
            return self.hardware.commands.query(
                MadBox, HcrOpcode.MAD_IFC, modifier, MadBox(mad=mad), flags
            ).mad
        except CommandFailed as failure:
            if failure.status is CommandStatus.BAD_PKT:
                return None
            raise

    def _query_port(self, port: int) -> PortAttributes:
        info, limits = self.query_port_info(port), self.hardware.limits
        return PortAttributes.from_port_info(
            info, 1 << limits.log_max_gid, 1 << limits.log_max_pkey, MAX_MESSAGE
        )

    def gigabits_of(self, port: int) -> float:
        attributes = self.query_port(port)
        return signalling_rate(attributes.active_width, attributes.active_speed)

    def _modify_port(self, port: int, flags: int, reset_qkey_counter: bool) -> None:
        self.hardware.commands.run(
            HcrOpcode.SET_IB, port, SetIb(capabilities=flags, resets_qkey_counter=reset_qkey_counter)
        )

    def _query_gid(self, port: int, index: int) -> bytes:
        block, place = divmod(index, GUIDS_PER_BLOCK)
        guid = self.query_sma(port, SmpAttribute.GUID_INFO, block)[place * GUID_SIZE :][:GUID_SIZE]
        return self.query_port_info(port).gid_prefix + guid if any(guid) else NO_GID

    def _query_pkey(self, port: int, index: int) -> int:
        block, place = divmod(index, PKEYS_PER_BLOCK)
        return int.from_bytes(
            self.query_sma(port, SmpAttribute.PKEY_TABLE, block)[place * PKEY_SIZE :][:PKEY_SIZE]
        )

    def _open_context(self, user: UserCall) -> MthcaContext:
        return MthcaContext(self, self.hardware, self.uar_numbers, self.regions.mrs, user)

    def _alloc_pd(self, user: UserCall | None) -> MthcaPd:
        return MthcaPd(self, self.pd_numbers, self.regions, user)

    def _register_memory(
        self, pd: ProtectionDomain, memory: Memory, access: int, iova: int, user: UserCall | None
    ) -> MthcaMr:
        return MthcaMr(self, self.regions, pd.number, memory, access, iova, user)

    def _get_dma_mr(self, pd: ProtectionDomain, access: int) -> DmaMr:
        return DmaMr(self, self.regions, pd.number, access)

    def _alloc_fmr(self, pd: ProtectionDomain, access: int, max_pages: int) -> Fmr:
        return Fmr(self, self.regions, pd.number, access, max_pages)

    def _create_ah(self, pd: ProtectionDomain, av: AddressVector, user: UserCall | None) -> MthcaAh:
        assert isinstance(pd, MthcaPd)
        return MthcaAh(self.hardware, self.addresses, pd, av)

    def _create_cq(self, entries: int, flags: CqFlags, user: UserCall | None) -> MthcaCq:
        return MthcaCq(self, entries, user)

    def _create_srq(self, pd: ProtectionDomain, max_wr: int, max_sge: int, user: UserCall | None) -> MthcaSrq:
        return MthcaSrq(self, pd.number, max_wr, max_sge, user)

    def _create_qp(self, pd: ProtectionDomain, init: QpInit, user: UserCall | None) -> MthcaQp:
        assert isinstance(pd, MthcaPd)
        return MthcaQp(self, pd, init, user)
