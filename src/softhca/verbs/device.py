"""The table of device operations: what a device reports about itself, and the objects that it creates."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from errno import EBUSY, ENODATA
from mmap import PAGESIZE

from softhca.fabric.counters import Counters, HwCounters
from softhca.fabric.port import NO_GID
from softhca.native import AddressSpace, Buffer, LocalSpace
from softhca.transport.attributes import AddressVector
from softhca.transport.codes import Access, Event
from softhca.transport.windows import WindowType
from softhca.verbs.attributes import CoreCapability, CqFlags, DeviceAttributes, PortAttributes, PortImmutable
from softhca.verbs.errors import VerbError, check_range, invalid, unsupported
from softhca.verbs.methods import VerbsMethod
from softhca.verbs.multicast import MulticastAttachments
from softhca.verbs.objects import (
    AddressHandle,
    DeviceMemory,
    FastMemoryRegion,
    MemoryRegion,
    MemoryWindow,
    ProtectionDomain,
    Registration,
    UserContext,
)
from softhca.verbs.pci import PciIdentity
from softhca.verbs.port_events import events_of_set
from softhca.verbs.qp import QpInit, SpecialQp, VerbsQp
from softhca.verbs.queues import VerbsCq, VerbsSrq
from softhca.verbs.registry import ObjectRegistry
from softhca.verbs.user import UserCall, UserInterface
from softhca.verbs.xrc import XrcOperations
from softhca.wire.headers import GSI_QPN, GUID_SIZE, SMI_QPN, Grh, Lrh
from softhca.wire.layout import U64_LIMIT
from softhca.wire.mad import (
    MAD_SIZE,
    SMP_CLASSES,
    SMP_DATA_SIZE,
    MadClass,
    MadStatus,
    Method,
    Smp,
    SmpAttribute,
)
from softhca.wire.opcodes import Service
from softhca.wire.roce import GidType

REMOTE_WRITING = (Access.REMOTE_WRITE | Access.REMOTE_ATOMIC).value
WRITING_ACCESS = REMOTE_WRITING | (Access.LOCAL_WRITE | Access.MW_BIND).value


@dataclass(frozen=True)
class Memory:
    """A range of an address space, to be registered as a memory region."""

    space: AddressSpace
    address: int
    length: int
    is_on_demand: bool = False
    """On-demand memory is not pinned, and need not be mapped until a work request touches it."""

    @classmethod
    def local(cls, buffer: Buffer, address: int) -> Memory:
        """A buffer of this process, seen at `address`."""
        return cls(LocalSpace(buffer, address), address, buffer.size)


def check_access(access: int) -> None:
    if access & REMOTE_WRITING and not access & Access.LOCAL_WRITE.value:
        raise invalid("REMOTE_WRITE and REMOTE_ATOMIC need LOCAL_WRITE too")


class Device(ABC):
    """An adapter with its driver. Its ports are numbered from 1.

    An operation that a program has asked for gets a `UserCall`. Without one, the caller is a kernel user:
    code inside the daemon, such as the layer for management datagrams.
    """

    name: str
    index: int
    """The host that registers the device sets these two, and never gives the number to another device."""
    description: str
    attributes: DeviceAttributes
    user_interface: UserInterface
    pci_identity: PciIdentity
    min_srq_wr = 1
    services: tuple[Service, ...] = (Service.RC, Service.UC, Service.UD)
    xrc: XrcOperations | None = None
    """A device whose `services` include XRC has this."""
    has_fixed_tables = False
    """Whether the driver itself refuses objects when a table is full, which may be past the stated limit."""
    reports_sm_change = False
    """Whether the driver raises SM_CHANGE when a port's subnet manager gets a new LID or service level.

    Linux's drivers that answer SMPs in software do so (qib, hfi1). Those of Mellanox's cards do not.
    """
    grants_exact_sizes = False
    """Whether a program's queues get the sizes that it asks for, where the driver would round them up."""
    has_relaxed_ordering = False
    """Whether the device acts on a region's flag RELAXED_ORDERING."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Event, int], None]] = []
        """Each is called with the events of the device and its ports, and the port's number or 0."""
        self.objects = ObjectRegistry(enforces_limits=not self.has_fixed_tables)
        self.multicast = MulticastAttachments()
        self.special_qps: set[SpecialQp | None] = set()
        self.immutables: dict[int, PortImmutable] = {}
        """The length of each port's GID table. It never changes, and querying a port is slow."""
        # Whoever connects the adapter to a fabric sets the next three, because no driver can provide them.
        self.port_counters: Mapping[int, Counters] = {}
        """Each port's traffic and error counters, for sysfs. They are always current, and only to be read."""
        self.hw_counters: Mapping[int, HwCounters] = {}
        """The same for each port's counters of the transport layer."""
        self.on_multicast: Callable[[int, int, bool], None] = lambda port, lid, is_attached: None
        """Tells the fabric that a QP has attached to, or detached from, the group with this LID."""

    def close(self) -> None:  # noqa: B027
        """Releases all that the driver holds. Objects that are left become useless."""

    def raise_event(self, event: Event, port: int = 0) -> None:
        for listener in list(self.listeners):
            listener(event, port)

    def listen_to_group(self, port: int, lid: int, is_attached: bool) -> None:
        self.on_multicast(port, lid, is_attached)

    # Operations on the device and its ports

    def describe_to_provider(self, user: UserCall) -> None:  # noqa: B027
        """Adds the driver's own part to the response of the extended QUERY_DEVICE."""

    def find_method(self, object_type: int, method: int) -> VerbsMethod | None:
        """A driver that has ioctl methods of its own looks them up in its `MethodTable`."""
        return None

    def protocol(self, port: int) -> CoreCapability:
        """Whether a port is InfiniBand or RDMA over Converged Ethernet (RoCE), and what follows from that."""
        return CoreCapability.INFINIBAND

    def check_port(self, port: int) -> None:
        check_range("port_num", port, 1, self.attributes.phys_port_cnt)

    def check_address(self, av: AddressVector) -> None:
        """Refuses an address vector that this device could not send to."""
        self.check_source(av)

    def check_source(self, av: AddressVector) -> None:
        """Checks the parts of an address vector that do not name the destination."""
        self.check_port(av.port)
        if av.route is None and self.protocol(av.port).needs_grh:
            raise invalid("a RoCE address needs a GRH: set is_global, and give a GID index")
        check_range("sl", av.sl, 0, (1 << Lrh.sl.width) - 1)
        if av.route is not None:
            check_range("flow_label", av.route.flow_label, 0, (1 << Grh.flow_label.width) - 1)
            if self.query_gid(av.port, av.route.sgid_index) == NO_GID:
                reason = f"sgid_index {av.route.sgid_index} is an empty entry; see ibv_devinfo -v"
                raise VerbError(ENODATA, reason)

    def query_port(self, port: int) -> PortAttributes:
        self.check_port(port)
        return self._query_port(port)

    def query_gid(self, port: int, index: int) -> bytes:
        """An entry of the port's table of global identifiers (GIDs), which are its 128-bit addresses.

        On RoCE an unused entry is all zeros. On InfiniBand it has the subnet's prefix, and only the second
        half is zero.
        """
        check_range("the GID index", index, 0, self.port_immutable(port).gid_tbl_len - 1)
        gid = self._query_gid(port, index)
        if gid == NO_GID and not self.protocol(port).is_roce:
            return self._query_gid(port, 0)[:-GUID_SIZE] + bytes(GUID_SIZE)
        return gid

    def gid_type(self, port: int, index: int) -> GidType:
        return GidType.INFINIBAND

    def default_gid_indexes(self, port: int) -> Iterator[int]:
        """The entries that the host itself uses. Like Linux, it prefers RoCE v2 to v1."""
        indexes = range(self.port_immutable(port).gid_tbl_len)
        return (index for index in indexes if self.gid_type(port, index) is not GidType.ROCE_V1)

    def find_gid(self, port: int, gid: bytes) -> int | None:
        """The index of a GID in the port's table, or None."""
        indexes = () if gid == NO_GID else self.default_gid_indexes(port)
        return next((index for index in indexes if self._query_gid(port, index) == gid), None)

    def query_pkey(self, port: int, index: int) -> int:
        """An entry of the port's table of partition keys (P_Keys), which say whom the port may talk to."""
        self.check_port(port)
        check_range("pkey_index", index, 0, self.attributes.max_pkeys - 1)
        return self._query_pkey(port, index)

    def port_immutable(self, port: int) -> PortImmutable:
        """The properties of a port that never change."""
        if port not in self.immutables:
            now = self.query_port(port)
            self.immutables[port] = PortImmutable(
                now.pkey_tbl_len, now.gid_tbl_len, self.protocol(port), MAD_SIZE, now.max_mtu
            )
        return self.immutables[port]

    def modify_device(self, description: str) -> None:
        """Sets the node description, which management tools show as the node's name."""
        check_range("the description's length", len(description.encode()), 0, SMP_DATA_SIZE)
        self.description = description

    def modify_port(
        self, port: int, set_flags: int = 0, clear_flags: int = 0, reset_qkey_counter: bool = False
    ) -> None:
        """Sets and clears capability flags of a port, such as the one that announces a subnet manager."""
        flags = (self.query_port(port).port_cap_flags | set_flags) & ~clear_flags
        self._modify_port(port, flags, reset_qkey_counter)

    def process_mad(self, port: int, mad: bytes, slid: int | None = None) -> bytes | None:
        """Lets the device's own agents answer a management datagram (MAD), and returns their response.

        `slid` is the sender's local identifier (LID), or None if the sender is on this node.
        """
        self.check_port(port)
        check_range("the MAD's length", len(mad), MAD_SIZE, MAD_SIZE)
        request = Smp.parse(mad)
        if request.mad_class not in SMP_CLASSES:
            return self._process_mad(port, mad, slid)
        if request.attribute == SmpAttribute.SM_INFO:  # A subnet manager answers that, not the device.
            return None
        old = self.query_port(port) if request.method == Method.SET else None
        if (answer := self._process_mad(port, mad, slid)) is None or request.method == Method.TRAP_REPRESS:
            return None
        response = Smp.parse(answer)
        if response.status == MadStatus.OK and old is not None:
            for event in events_of_set(request, old):
                if event is not Event.SM_CHANGE or self.reports_sm_change:
                    self.raise_event(event, port)
        elif response.status == MadStatus.OK and request.attribute == SmpAttribute.NODE_DESCRIPTION:
            response.payload = self.description.encode()
        response.is_returning = request.mad_class == MadClass.SUBNET_DIRECTED_ROUTE
        return bytes(response)

    # Operations that create objects

    def is_exact_for(self, user: UserCall | None) -> bool:
        return self.grants_exact_sizes and user is not None

    def open_context(self, user: UserCall) -> UserContext:
        """Creates the driver's state for a program that has opened the device."""
        return self.objects.create(UserContext.KIND, None, lambda: self._open_context(user))

    def alloc_pd(self, user: UserCall | None = None) -> ProtectionDomain:
        return self.objects.create(
            ProtectionDomain.KIND,
            self.attributes.max_pd,
            lambda: self._alloc_pd(user),
            for_kernel=user is None,
        )

    def register_memory(
        self,
        pd: ProtectionDomain,
        memory: Memory,
        access: int,
        iova: int | None = None,
        user: UserCall | None = None,
    ) -> MemoryRegion:
        """Creates a memory region with these access rights.

        Work requests address its first byte as `iova`, the I/O virtual address. By default that is the
        memory's own address.
        """
        wanted = Registration(pd, memory, access, memory.address if iova is None else iova)
        self.check_registration(wanted, user)
        region = self.objects.create(
            MemoryRegion.KIND,
            self.attributes.max_mr,
            lambda: self._register_memory(pd, memory, access, wanted.iova, user),
            pd,
        )
        region.registration, region.length = wanted, memory.length
        return region

    def reregister_memory(
        self, region: MemoryRegion, wanted: Registration, user: UserCall | None = None
    ) -> None:
        """Changes a region's memory, protection domain or rights. If this fails, the region is unchanged."""
        present = region.registration
        assert present is not None
        begins_writing = wanted.access & WRITING_ACCESS and not present.access & WRITING_ACCESS
        # Pages that are pinned already need no check, and the program may have unmapped them.
        self.check_registration(wanted, user if begins_writing or wanted.memory != present.memory else None)
        self._reregister_memory(region, wanted)
        self.objects.set_uses(region, wanted.pd)
        region.registration, region.length = wanted, wanted.memory.length

    def check_registration(self, wanted: Registration, user: UserCall | None) -> None:
        memory, access, start = wanted.memory, wanted.access, wanted.iova
        check_range("length", memory.length, 0, self.attributes.max_mr_size)
        if not memory.length and not memory.address % PAGESIZE:
            raise invalid("length is 0 and the address begins a page, so the region covers no page")
        if max(start, memory.address) + memory.length > U64_LIMIT:
            raise invalid(f"{memory.length} bytes at {memory.address:#x} pass the end of the address space")
        if (start - memory.address) % PAGESIZE:
            raise invalid(f"iova {start:#x} and address {memory.address:#x} differ within a page")
        check_access(access)
        if memory.is_on_demand and not self.attributes.has_on_demand_paging:
            raise unsupported("on-demand paging")
        if user is not None and not memory.is_on_demand:
            user.process.check_memory(memory.address, memory.length, bool(access & WRITING_ACCESS))

    def register_device_memory(
        self, pd: ProtectionDomain, block: DeviceMemory, offset: int, length: int, access: int
    ) -> MemoryRegion:
        """Creates a region for a part of the adapter's own memory. Its first byte has the address 0."""
        check_access(access)
        whole = block.memory
        if offset + length > whole.length:
            raise invalid(f"{length} bytes at offset {offset} pass the end of the {whole.length} allocated")
        memory = Memory(whole.space, whole.address + offset, length)
        region = self.objects.create(
            MemoryRegion.KIND,
            self.attributes.max_mr,
            lambda: self._register_memory(pd, memory, access, 0, None),
            pd,
            block,
        )
        region.length = length
        return region

    def get_dma_mr(self, pd: ProtectionDomain, access: int) -> MemoryRegion:
        """Creates a region for a kernel user, whose addresses are those of the device's bus."""
        return self.objects.create(
            MemoryRegion.KIND, self.attributes.max_mr, lambda: self._get_dma_mr(pd, access), pd
        )

    def alloc_fmr(self, pd: ProtectionDomain, access: int, max_pages: int) -> FastMemoryRegion:
        """Creates a fast memory region (FMR), which has no pages until it is mapped."""
        return self.objects.create(
            MemoryRegion.KIND, self.attributes.max_mr, lambda: self._alloc_fmr(pd, access, max_pages), pd
        )

    def alloc_mw(self, pd: ProtectionDomain, kind: WindowType) -> MemoryWindow:
        return self.objects.create(
            MemoryWindow.KIND, self.attributes.max_mw or None, lambda: self._alloc_mw(pd, kind), pd
        )

    def create_ah(
        self, pd: ProtectionDomain, av: AddressVector, user: UserCall | None = None
    ) -> AddressHandle:
        self.check_address(av)
        return self.objects.create(
            AddressHandle.KIND, self.attributes.max_ah or None, lambda: self._create_ah(pd, av, user), pd
        )

    def create_cq(self, entries: int, user: UserCall | None = None, flags: int = CqFlags.NONE) -> VerbsCq:
        """The completion queue may have more entries than were asked for."""
        check_range("cqe", entries, 1, self.attributes.max_cqe)
        if unknown := flags & ~self.attributes.cq_flags.value:
            raise unsupported(f"the CQ flags {unknown:#x} (1 asks for timestamps, 2 ignores overruns)")
        return self.objects.create(
            VerbsCq.KIND,
            self.attributes.max_cq,
            lambda: self._create_cq(entries, CqFlags(flags), user),
            for_kernel=user is None,
        )

    def create_srq(
        self, pd: ProtectionDomain, max_wr: int, max_sge: int, user: UserCall | None = None
    ) -> VerbsSrq:
        """`max_wr` limits its work requests, and `max_sge` the scatter/gather entries of each."""
        self.check_srq(max_wr, max_sge)
        return self.objects.create(
            VerbsSrq.KIND, self.attributes.max_srq, lambda: self._create_srq(pd, max_wr, max_sge, user), pd
        )

    def check_srq(self, max_wr: int, max_sge: int) -> None:
        limits = self.attributes
        if not limits.max_srq:
            raise unsupported("SRQs")
        check_range("max_wr", max_wr, self.min_srq_wr, limits.max_srq_wr)
        check_range("max_sge", max_sge, 0, limits.max_srq_sge)

    def check_service(self, service: Service) -> None:
        if service not in self.services:
            raise unsupported(f"{service.name} QPs, only {', '.join(one.name for one in self.services)}")

    def create_qp(self, pd: ProtectionDomain, init: QpInit, user: UserCall | None = None) -> VerbsQp:
        limits, asked = self.attributes, init.capacity
        self.check_service(init.service)
        check_range("max_send_wr", asked.max_send_wr, 0, limits.max_qp_wr)
        check_range("max_send_sge", asked.max_send_sge, 0, limits.max_sge)
        if init.srq is None:
            check_range("max_recv_wr", asked.max_recv_wr, 0, limits.max_qp_wr)
            check_range("max_recv_sge", asked.max_recv_sge, 0, limits.max_sge)
        if init.special is not None:
            self.check_port(init.special.port)
            lowest = SMI_QPN if self.protocol(init.special.port).has_smi else GSI_QPN
            check_range("a special QP's number", init.special.number, lowest, GSI_QPN)
            if init.special in self.special_qps:
                raise VerbError(EBUSY, f"port {init.special.port} has its QP{init.special.number} already")
        uses = (pd, init.send_cq, init.recv_cq, init.srq)
        qp = self.objects.create(VerbsQp.KIND, limits.max_qp, lambda: self._create_qp(pd, init, user), *uses)
        if init.special is not None:
            self.special_qps.add(init.special)
        return qp

    # What a driver implements. The operations that are not abstract are optional.

    @abstractmethod
    def _modify_port(self, port: int, flags: int, reset_qkey_counter: bool) -> None: ...

    @abstractmethod
    def _process_mad(self, port: int, mad: bytes, slid: int | None) -> bytes | None: ...

    @abstractmethod
    def _query_port(self, port: int) -> PortAttributes: ...

    @abstractmethod
    def _query_gid(self, port: int, index: int) -> bytes: ...

    @abstractmethod
    def _query_pkey(self, port: int, index: int) -> int: ...

    def _open_context(self, user: UserCall) -> UserContext:
        return UserContext(self)

    @abstractmethod
    def _alloc_pd(self, user: UserCall | None) -> ProtectionDomain: ...

    @abstractmethod
    def _register_memory(
        self, pd: ProtectionDomain, memory: Memory, access: int, iova: int, user: UserCall | None
    ) -> MemoryRegion: ...

    def _reregister_memory(self, region: MemoryRegion, wanted: Registration) -> None:
        """The region may get new keys. It must not use its former memory afterwards."""
        raise unsupported("re-registering a region")

    def _get_dma_mr(self, pd: ProtectionDomain, access: int) -> MemoryRegion:
        raise unsupported("DMA regions")

    def _alloc_fmr(self, pd: ProtectionDomain, access: int, max_pages: int) -> FastMemoryRegion:
        raise unsupported("FMRs")

    def _alloc_mw(self, pd: ProtectionDomain, kind: WindowType) -> MemoryWindow:
        raise unsupported("memory windows")

    @abstractmethod
    def _create_ah(self, pd: ProtectionDomain, av: AddressVector, user: UserCall | None) -> AddressHandle: ...

    @abstractmethod
    def _create_cq(self, entries: int, flags: CqFlags, user: UserCall | None) -> VerbsCq: ...

    @abstractmethod
    def _create_srq(
        self, pd: ProtectionDomain, max_wr: int, max_sge: int, user: UserCall | None
    ) -> VerbsSrq: ...

    @abstractmethod
    def _create_qp(self, pd: ProtectionDomain, init: QpInit, user: UserCall | None) -> VerbsQp: ...
