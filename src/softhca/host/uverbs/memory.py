"""Commands on protection domains (PD), memory regions (MR) and windows (MW), and address handles (AH)."""

from dataclasses import replace

from softhca.host.uverbs import abi
from softhca.host.uverbs.addresses import read_address
from softhca.host.uverbs.pinning import Pinning
from softhca.host.uverbs.table import UverbsCall, command
from softhca.verbs import Access, WindowType
from softhca.verbs.commands import UverbsOpcode
from softhca.verbs.errors import check_range, invalid, unsupported

KNOWN_ACCESS = sum(Access)
ACCESS_ON_DEMAND = 1 << 6
ACCESS_HUGETLB = 1 << 7
ACCESS_FLUSH = 1 << 8 | 1 << 9
ACCESS_OPTIONAL = 0x3FF00000  # These are hints that a device may ignore.
# Mellanox's drivers accept ZERO_BASED for a region and ignore it. Only `iova` sets its first address.
IGNORED_ACCESS = ACCESS_OPTIONAL & ~Access.RELAXED_ORDERING.value | ACCESS_HUGETLB | Access.ZERO_BASED.value


@command(UverbsOpcode.ALLOC_PD, abi.Nothing, abi.Handle)
def alloc_pd(call: UverbsCall, request: abi.Nothing, response: abi.Handle) -> None:
    response.handle = call.resources.pds.add(call.device.alloc_pd(call.user)).handle


@command(UverbsOpcode.DEALLOC_PD, abi.Handle)
def dealloc_pd(call: UverbsCall, request: abi.Handle, response: None) -> None:
    call.resources.pds.destroy(request.handle)


def region_access(flags: int) -> int:
    """Checks the flags of ibv_reg_mr, and returns those that a device gets."""
    access = flags & ~(IGNORED_ACCESS | ACCESS_ON_DEMAND | ACCESS_FLUSH)
    if unknown := access & ~KNOWN_ACCESS:
        raise invalid(f"the access flags {unknown:#x} are unknown")
    if flags & ACCESS_FLUSH:
        raise unsupported("the FLUSH operation")
    return access


@command(UverbsOpcode.REG_MR, abi.RegMr, abi.MrResponse)
def reg_mr(call: UverbsCall, request: abi.RegMr, response: abi.MrResponse) -> None:
    resources = call.resources
    access, is_on_demand = region_access(request.access), bool(request.access & ACCESS_ON_DEMAND)
    pinning = Pinning(resources, call.caller, request.start, request.length, is_on_demand)
    pd = resources.pds[request.pd]
    region = call.device.register_memory(pd, pinning.memory, access, request.iova, call.user)
    pinning.give_to(region)
    response.handle, response.lkey, response.rkey = resources.mrs.add(region).handle, region.lkey, region.rkey


@command(UverbsOpcode.REREG_MR, abi.ReregMr, abi.ReregResponse)
def rereg_mr(call: UverbsCall, request: abi.ReregMr, response: abi.ReregResponse) -> None:
    """As in Linux, new pages are pinned before the old ones are released, so both count against the limit."""
    if not request.flags:
        raise invalid("flags is 0, so nothing is to change")
    if unknown := request.flags & ~sum(abi.ReregFlags):
        raise unsupported(f"the flags {unknown:#x}")
    region = call.subject = call.resources.mrs[request.handle]
    if (wanted := region.registration) is None:
        raise invalid("only a region that ibv_reg_mr has made can be changed")
    memory, pinning = wanted.memory, None
    if request.flags & abi.ReregFlags.ACCESS:
        wanted = replace(wanted, access=region_access(request.access))
        memory = replace(memory, is_on_demand=bool(request.access & ACCESS_ON_DEMAND))
    if request.flags & abi.ReregFlags.PD:
        wanted = replace(wanted, pd=call.resources.pds[request.pd])
    if request.flags & abi.ReregFlags.TRANSLATION:
        wanted = replace(wanted, iova=request.iova)
        memory = replace(memory, address=request.start, length=request.length)
    if request.flags & abi.ReregFlags.TRANSLATION or memory != wanted.memory:
        pinning = Pinning(call.resources, call.caller, memory.address, memory.length, memory.is_on_demand)
        wanted = replace(wanted, memory=pinning.memory)
    call.device.reregister_memory(region, wanted, call.user)
    if pinning is not None:
        pinning.give_to(region)
    response.lkey, response.rkey = region.lkey, region.rkey


@command(UverbsOpcode.DEREG_MR, abi.Handle)
def dereg_mr(call: UverbsCall, request: abi.Handle, response: None) -> None:
    call.resources.forget_pages(call.resources.mrs.destroy(request.handle).resource)


@command(UverbsOpcode.ALLOC_MW, abi.AllocMw, abi.MwResponse)
def alloc_mw(call: UverbsCall, request: abi.AllocMw, response: abi.MwResponse) -> None:
    check_range("the window's type", request.kind, min(WindowType), max(WindowType))
    window = call.device.alloc_mw(call.resources.pds[request.pd], WindowType(request.kind))
    response.handle, response.rkey = call.resources.mws.add(window).handle, window.rkey


@command(UverbsOpcode.DEALLOC_MW, abi.Handle)
def dealloc_mw(call: UverbsCall, request: abi.Handle, response: None) -> None:
    call.resources.mws.destroy(request.handle)


@command(UverbsOpcode.CREATE_AH, abi.CreateAh, abi.Handle)
def create_ah(call: UverbsCall, request: abi.CreateAh, response: abi.Handle) -> None:
    handle = call.device.create_ah(call.resources.pds[request.pd], read_address(request.av), call.user)
    response.handle = call.resources.ahs.add(handle).handle


@command(UverbsOpcode.DESTROY_AH, abi.Handle)
def destroy_ah(call: UverbsCall, request: abi.Handle, response: None) -> None:
    call.resources.ahs.destroy(request.handle)
