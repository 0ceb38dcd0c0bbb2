"""Methods on memory regions (MR) and on device memory (DM), which is memory inside the adapter."""

from errno import EFAULT, ENOENT, EOPNOTSUPP, EPERM

from softhca.host.uverbs.ioctl.abi import FREE_DM, Advice, AdvisedRange, MrMethod
from softhca.host.uverbs.ioctl.table import METHODS, IoctlCall
from softhca.host.uverbs.memory import region_access
from softhca.verbs import Access
from softhca.verbs.device import WRITING_ACCESS
from softhca.verbs.errors import RoutineRefusal, VerbError, invalid, unsupported
from softhca.verbs.methods import (
    LONGEST_ATTRIBUTE,
    BytesIn,
    BytesOut,
    DestroyedHandle,
    FlagsIn,
    HandleIn,
    NewHandle,
    NumberIn,
    ObjectType,
    Output,
)
from softhca.verbs.objects import DeviceMemory, MemoryRegion, ProtectionDomain, Registration

ADVICE_FLUSH = 1  # With this flag, the call returns only when the pages are present, and reports a failure.
ANY_ACCESS = 0xFFFFFFFF  # `region_access` checks the flags.

METHODS.declare_destructor(ObjectType.DM, FREE_DM, "ibv_free_dm", DestroyedHandle(0, DeviceMemory))


@METHODS.declare(
    ObjectType.MR,
    MrMethod.REG_DM_MR,
    "ibv_reg_dm_mr",
    NewHandle(0),
    offset=NumberIn(1),
    length=NumberIn(2),
    pd=HandleIn(3, ProtectionDomain),
    access=FlagsIn(4, ANY_ACCESS),
    block=HandleIn(5, DeviceMemory),
    lkey=BytesOut(6, 4),
    rkey=BytesOut(7, 4),
)
def reg_dm_mr(
    call: IoctlCall,
    offset: int,
    length: int,
    pd: ProtectionDomain,
    access: int,
    block: DeviceMemory,
    lkey: Output,
    rkey: Output,
) -> MemoryRegion:
    if not access & Access.ZERO_BASED:
        raise invalid("a region of device memory needs IBV_ACCESS_ZERO_BASED")
    region = call.device.register_device_memory(pd, block, offset, length, region_access(access))
    lkey.store_number(region.lkey)
    rkey.store_number(region.rkey)
    return region


@METHODS.declare(
    ObjectType.MR,
    MrMethod.REG_DMABUF_MR,
    "ibv_reg_dmabuf_mr",
    NewHandle(0),
    pd=HandleIn(1, ProtectionDomain),
    offset=NumberIn(2),
    length=NumberIn(3),
    iova=NumberIn(4),
    descriptor=NumberIn(5, 4),
    access=FlagsIn(6, ANY_ACCESS),
    lkey=BytesOut(7, 4),
    rkey=BytesOut(8, 4),
)
def reg_dmabuf_mr(call: IoctlCall, **arguments: object) -> MemoryRegion:
    """This is Linux's answer for a driver without dma-buf. Libraries ask, to learn if GPU memory works."""
    raise RoutineRefusal(EOPNOTSUPP, "no adapter here can reach another device's memory")


@METHODS.declare(
    ObjectType.MR,
    MrMethod.ADVISE_MR,
    "ibv_advise_mr",
    pd=HandleIn(0, ProtectionDomain),
    advice=NumberIn(1),
    flags=FlagsIn(2, ADVICE_FLUSH),
    ranges=BytesIn(3, AdvisedRange.SIZE, LONGEST_ATTRIBUTE),
)
def advise_mr(call: IoctlCall, pd: ProtectionDomain, advice: int, flags: int, ranges: bytes) -> None:
    """Asks to make on-demand pages present. Our DMA does that by itself, so only the checks are left."""
    if not call.device.attributes.has_on_demand_paging:
        raise unsupported("on-demand paging")
    if len(ranges) % AdvisedRange.SIZE:
        raise invalid(f"{len(ranges)} bytes are no list of scatter/gather entries")
    if advice > max(Advice):
        raise unsupported(f"the advice {advice}")
    regions = {
        entry.resource.lkey: entry.resource.registration for entry in call.resources.mrs.entries.values()
    }
    writes = advice == Advice.PREFETCH_WRITE
    for offset in range(0, len(ranges), AdvisedRange.SIZE):
        part = AdvisedRange.parse(ranges, offset)
        if (registered := regions.get(part.lkey)) is None or not registered.memory.is_on_demand:
            raise VerbError(ENOENT, f"L_Key {part.lkey:#x} is not that of an on-demand region")
        if registered.pd is not pd:
            raise VerbError(EPERM, f"L_Key {part.lkey:#x} belongs to another protection domain")
        if writes and not registered.access & WRITING_ACCESS:
            raise VerbError(EPERM, f"L_Key {part.lkey:#x} does not allow writing")
        if flags & ADVICE_FLUSH:
            address = address_in_program(registered, part)
            if advice != Advice.PREFETCH_NO_FAULT and part.length:
                call.caller.process.memory.check_pinnable(address, part.length, writes)


def address_in_program(registered: Registration, part: AdvisedRange) -> int:
    offset = part.address - registered.iova
    if not 0 <= offset <= registered.memory.length - part.length:
        raise VerbError(
            EFAULT, f"L_Key {part.lkey:#x} does not cover {part.length} bytes at {part.address:#x}"
        )
    return registered.memory.address + offset
