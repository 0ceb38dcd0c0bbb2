"""The device: what it reports, and the objects that it creates."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from errno import EBUSY, ENODATA, ENOMEM
from mmap import PAGESIZE
from typing import TypeVar

from softhca.fabric.port import NO_GID
from softhca.native import AddressSpace, Buffer, LocalSpace
from softhca.transport.attributes import AddressVector
from softhca.transport.codes import Access, Event
from softhca.transport.windows import WindowType
from softhca.verbs.attributes import CoreCapability, DeviceAttributes, PortAttributes, PortImmutable
from softhca.verbs.errors import VerbError, check_range, invalid, unsupported
from softhca.verbs.objects import (
    AddressHandle,
    FastMemoryRegion,
    MemoryRegion,
    MemoryWindow,
    ProtectionDomain,
    Resource,
    UserContext,
    VerbsCq,
    VerbsSrq,
)
from softhca.verbs.qp import QpInit, SpecialQp, VerbsQp
from softhca.verbs.user import UserCall
from softhca.wire.headers import GSI_QPN, GUID_SIZE, SMI_QPN, Grh, Lrh
from softhca.wire.layout import U64_LIMIT
from softhca.wire.mad import (
    MAD_SIZE,
    SMP_CLASSES,
    SMP_DATA_SIZE,
    MadClass,
    MadStatus,
    Method,
    PortInfo,
    Smp,
    SmpAttribute,
)

R = TypeVar("R", bound=Resource)
WRITING_ACCESS = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC | Access.MW_BIND


@dataclass(frozen=True)
class UserInterface:
    """How user space finds and drives a device."""

    provider: str
    """The provider library of rdma-core."""
    abi_version: int
    modalias: str
    command_mask: int
    has_extended_cqs: bool = False
    sysfs: dict[str, str] = field(default_factory=dict)
    """The driver's own attributes."""
    bus_sysfs: dict[str, str] = field(default_factory=dict)
    """The attributes that the adapter has as a device on a bus, such as its PCI ids."""


@dataclass(frozen=True)
class Memory:
    """A range of an address space."""

    space: AddressSpace
    address: int
    length: int
    is_on_demand: bool = False
    """It need not be mapped until a work request touches it."""

    @classmethod
    def local(cls, buffer: Buffer, address: int) -> Memory:
        """A buffer of this process, seen at `address`."""
        return cls(LocalSpace(buffer, address), address, buffer.size)


def events_of_set(request: Smp, old_lid: int) -> Iterator[Event]:
    """A card reports none of these: its driver sees them in the SMPs that it passes on."""
    if request.attribute == SmpAttribute.PORT_INFO:
        info = PortInfo.parse(request.payload)
        if info.client_reregister:
            yield Event.CLIENT_REREGISTER
        if info.lid != old_lid:
            yield Event.LID_CHANGE
    elif request.attribute == SmpAttribute.PKEY_TABLE:
        yield Event.PKEY_CHANGE
    elif request.attribute == SmpAttribute.GUID_INFO:
        yield Event.GID_CHANGE


class Device(ABC):
    name_pattern: str
    """Such as "mthca%d". Registration turns it into `name`."""
    name: str
    description: str
    attributes: DeviceAttributes
    user_interface: UserInterface
    has_fixed_tables = False
    """It refuses an object when its table is full. That may be later than its stated limit."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Event, int], None]] = []
        """They hear the events of the device and its ports, with the port's number."""
        self.objects: Counter[str] = Counter()
        self.kernel_objects: defaultdict[str, set[Resource]] = defaultdict(set)
        """Those of `objects` that belong to users inside this process, such as the MAD layer."""
        self.abandoned: deque[Resource] = deque()
        """What programs have left behind, in an order in which it can be destroyed."""
        self.multicast_members: dict[bytes, set[VerbsQp]] = {}
        self.groups_of_programs: Counter[bytes] = Counter()
        self.attachments_of_programs = 0
        self.gid_counts: dict[int, int] = {}  # they never change, and a port query is slow
        self.special_qps: set[SpecialQp | None] = set()
        self.on_multicast: Callable[[int, int, bool], None] = lambda port, lid, is_attached: None

    def close(self) -> None:  # noqa: B027
        """Releases all that the driver holds. Objects that are left become useless."""

    def raise_event(self, event: Event, port: int = 0) -> None:
        for listener in list(self.listeners):
            listener(event, port)

    def is_at_limit(self, kind: str, limit: int | None) -> bool:
        return limit is not None and self.objects[kind] - len(self.kernel_objects[kind]) >= limit

    def is_kernels(self, resource: Resource | None) -> bool:
        return resource is not None and resource in self.kernel_objects[resource.KIND]

    def create(
        self,
        kind: str,
        limit: int | None,
        make: Callable[[], R],
        *uses: Resource | None,
        for_kernel: bool = False,
    ) -> R:
        """The stated limits are for programs, so what the kernel's side needs for itself does not count."""
        for_kernel = for_kernel or any(map(self.is_kernels, uses))
        while self.abandoned and self.is_at_limit(kind, limit):
            self.reap(1)
        if not (for_kernel or self.has_fixed_tables) and self.is_at_limit(kind, limit):
            raise VerbError(ENOMEM, f"the device's limit of {limit} {kind}s is reached")
        resource = make()
        self.objects[kind] += 1
        if for_kernel:
            self.kernel_objects[kind].add(resource)
        resource.uses = tuple(filter(None, uses))
        for used in resource.uses:
            used.users.add(resource)
        return resource

    def forget(self, resource: Resource) -> None:
        self.objects[resource.KIND] -= 1
        self.kernel_objects[resource.KIND].discard(resource)
        for used in resource.uses:
            used.users.discard(resource)

    def reap(self, count: int) -> None:
        for _ in range(min(count, len(self.abandoned))):
            self.abandoned.popleft().destroy()

    def check_port(self, port: int) -> None:
        check_range("port_num", port, 1, self.attributes.phys_port_cnt)

    def protocol(self, port: int) -> CoreCapability:
        return CoreCapability.INFINIBAND

    def listen_to_group(self, port: int, lid: int, is_attached: bool) -> None:
        self.on_multicast(port, lid, is_attached)

    def check_address(self, av: AddressVector) -> None:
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
        """An unused entry is all zeros on RoCE. On InfiniBand only its GUID is, after the subnet's prefix."""
        if port not in self.gid_counts:
            self.gid_counts[port] = self.query_port(port).gid_tbl_len
        check_range("the GID index", index, 0, self.gid_counts[port] - 1)
        gid = self._query_gid(port, index)
        if gid == NO_GID and not self.protocol(port).is_roce:
            return self._query_gid(port, 0)[:-GUID_SIZE] + bytes(GUID_SIZE)
        return gid

    def find_gid(self, port: int, gid: bytes) -> int | None:
        indexes = range(0 if gid == NO_GID else self.query_port(port).gid_tbl_len)
        return next((index for index in indexes if self._query_gid(port, index) == gid), None)

    def query_pkey(self, port: int, index: int) -> int:
        self.check_port(port)
        check_range("pkey_index", index, 0, self.attributes.max_pkeys - 1)
        return self._query_pkey(port, index)

    def port_immutable(self, port: int) -> PortImmutable:
        attributes = self.query_port(port)
        return PortImmutable(attributes.pkey_tbl_len, attributes.gid_tbl_len, self.protocol(port), MAD_SIZE)

    def modify_device(self, description: str) -> None:
        check_range("the description's length", len(description.encode()), 0, SMP_DATA_SIZE)
        self.description = description

    def modify_port(
        self, port: int, set_flags: int = 0, clear_flags: int = 0, reset_qkey_counter: bool = False
    ) -> None:
        flags = (self.query_port(port).port_cap_flags | set_flags) & ~clear_flags
        self._modify_port(port, flags, reset_qkey_counter)

    def process_mad(self, port: int, mad: bytes, slid: int | None = None) -> bytes | None:
        """Lets the device's own agents answer a MAD. `slid` is the sender's, or None if it is local."""
        self.check_port(port)
        check_range("the MAD's length", len(mad), MAD_SIZE, MAD_SIZE)
        request = Smp.parse(mad)
        if request.mad_class not in SMP_CLASSES:
            return self._process_mad(port, mad, slid)
        if request.attribute == SmpAttribute.SM_INFO:  # that is for a subnet manager
            return None
        old_lid = self.query_port(port).lid if request.method == Method.SET else 0
        if (answer := self._process_mad(port, mad, slid)) is None:
            return None
        response = Smp.parse(answer)
        if response.status == MadStatus.OK and request.method == Method.SET:
            for event in events_of_set(request, old_lid):
                self.raise_event(event, port)
        elif response.status == MadStatus.OK and request.attribute == SmpAttribute.NODE_DESCRIPTION:
            response.payload = self.description.encode()
        response.is_returning = request.mad_class == MadClass.SUBNET_DIRECTED_ROUTE
        return bytes(response)

    def open_context(self, user: UserCall) -> UserContext:
        return self.create(UserContext.KIND, None, lambda: self._open_context(user))

    def alloc_pd(self, user: UserCall | None = None) -> ProtectionDomain:
        return self.create(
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
        """Work requests address the region from `iova`, which is the memory's own address by default."""
        start = memory.address if iova is None else iova
        check_range("length", memory.length, 0, self.attributes.max_mr_size)
        if not memory.length and not memory.address % PAGESIZE:
            raise invalid("length is 0 and the address begins a page, so the region covers no page")
        if max(start, memory.address) + memory.length > U64_LIMIT:
            raise invalid(f"{memory.length} bytes at {memory.address:#x} pass the end of the address space")
        if (start - memory.address) % PAGESIZE:
            raise invalid(f"iova {start:#x} and address {memory.address:#x} differ within a page")
        if access & (Access.REMOTE_WRITE | Access.REMOTE_ATOMIC) and not access & Access.LOCAL_WRITE:
            raise invalid("REMOTE_WRITE and REMOTE_ATOMIC need LOCAL_WRITE too")
        if memory.is_on_demand and not self.attributes.has_on_demand_paging:
            raise unsupported("on-demand paging")
        if user is not None and not memory.is_on_demand:
            user.process.check_memory(memory.address, memory.length, bool(access & WRITING_ACCESS))
        return self.create(
            MemoryRegion.KIND,
            self.attributes.max_mr,
            lambda: self._register_memory(pd, memory, access, start, user),
            pd,
        )

    def get_dma_mr(self, pd: ProtectionDomain, access: int) -> MemoryRegion:
        """A region whose addresses are those of the device's bus."""
        return self.create(
            MemoryRegion.KIND, self.attributes.max_mr, lambda: self._get_dma_mr(pd, access), pd
        )

    def alloc_fmr(self, pd: ProtectionDomain, access: int, max_pages: int) -> FastMemoryRegion:
        return self.create(
            MemoryRegion.KIND, self.attributes.max_mr, lambda: self._alloc_fmr(pd, access, max_pages), pd
        )

    def alloc_mw(self, pd: ProtectionDomain, kind: WindowType) -> MemoryWindow:
        return self.create(
            MemoryWindow.KIND, self.attributes.max_mw or None, lambda: self._alloc_mw(pd, kind), pd
        )

    def create_ah(
        self, pd: ProtectionDomain, av: AddressVector, user: UserCall | None = None
    ) -> AddressHandle:
        self.check_address(av)
        return self.create(
            AddressHandle.KIND, self.attributes.max_ah or None, lambda: self._create_ah(pd, av, user), pd
        )

    def create_cq(self, entries: int, user: UserCall | None = None) -> VerbsCq:
        check_range("cqe", entries, 1, self.attributes.max_cqe)
        return self.create(
            VerbsCq.KIND,
            self.attributes.max_cq,
            lambda: self._create_cq(entries, user),
            for_kernel=user is None,
        )

    def create_srq(
        self, pd: ProtectionDomain, max_wr: int, max_sge: int, user: UserCall | None = None
    ) -> VerbsSrq:
        limits = self.attributes
        if not limits.max_srq:
            raise unsupported("SRQs")
        check_range("max_wr", max_wr, 1, limits.max_srq_wr)
        check_range("max_sge", max_sge, 0, limits.max_srq_sge)
        return self.create(
            VerbsSrq.KIND, limits.max_srq, lambda: self._create_srq(pd, max_wr, max_sge, user), pd
        )

    def create_qp(self, pd: ProtectionDomain, init: QpInit, user: UserCall | None = None) -> VerbsQp:
        limits, asked = self.attributes, init.capacity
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
        qp = self.create(VerbsQp.KIND, limits.max_qp, lambda: self._create_qp(pd, init, user), *uses)
        if init.special is not None:
            self.special_qps.add(init.special)
        return qp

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

    def _get_dma_mr(self, pd: ProtectionDomain, access: int) -> MemoryRegion:
        raise unsupported("DMA regions")

    def _alloc_fmr(self, pd: ProtectionDomain, access: int, max_pages: int) -> FastMemoryRegion:
        raise unsupported("FMRs")

    def _alloc_mw(self, pd: ProtectionDomain, kind: WindowType) -> MemoryWindow:
        raise unsupported("memory windows")

    @abstractmethod
    def _create_ah(self, pd: ProtectionDomain, av: AddressVector, user: UserCall | None) -> AddressHandle: ...

    @abstractmethod
    def _create_cq(self, entries: int, user: UserCall | None) -> VerbsCq: ...

    @abstractmethod
    def _create_srq(
        self, pd: ProtectionDomain, max_wr: int, max_sge: int, user: UserCall | None
    ) -> VerbsSrq: ...

    @abstractmethod
    def _create_qp(self, pd: ProtectionDomain, init: QpInit, user: UserCall | None) -> VerbsQp: ...
