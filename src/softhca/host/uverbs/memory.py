"""Commands on protection domains (PD), memory regions (MR) and windows (MW), and address handles (AH)."""

from functools import partial

from softhca.host.memory.pins import Pin, page_span
from softhca.host.uverbs import abi
from softhca.host.uverbs.addresses import read_address
from softhca.host.uverbs.resources import FileResources
from softhca.host.uverbs.table import UverbsCall, command
from softhca.verbs import Access, WindowType
from softhca.verbs.commands import UverbsOpcode
from softhca.verbs.device import Memory
from softhca.verbs.errors import check_range, invalid, unsupported

ACCESS_ON_DEMAND = 1 << 6
ACCESS_HUGETLB = 1 << 7
ACCESS_FLUSH = 1 << 8 | 1 << 9
ACCESS_OPTIONAL = 0x3FF00000  # These are hints, such as relaxed ordering, that a device may ignore.
# Mellanox's drivers accept ZERO_BASED for a region and ignore it. Only `iova` sets its first address.
IGNORED_ACCESS = ACCESS_OPTIONAL | ACCESS_HUGETLB | Access.ZERO_BASED.value


@command(UverbsOpcode.ALLOC_PD, abi.Nothing, abi.Handle)
def alloc_pd(call: UverbsCall, request: abi.Nothing, response: abi.Handle) -> None:
    response.handle = call.resources.pds.add(call.device.alloc_pd(call.user)).handle


@command(UverbsOpcode.DEALLOC_PD, abi.Handle)
def dealloc_pd(call: UverbsCall, request: abi.Handle, response: None) -> None:
    call.resources.pds.destroy(request.handle)


def region_access(flags: int) -> int:
    """Checks the flags of ibv_reg_mr, and returns the rights among them."""
    access = flags & ~(IGNORED_ACCESS | ACCESS_ON_DEMAND | ACCESS_FLUSH)
    if unknown := access & ~sum(Access):
        raise invalid(f"the access flags {unknown:#x} are unknown")
    if flags & ACCESS_FLUSH:
        raise unsupported("the FLUSH operation")
    return access


def explain_region(resources: FileResources, key: int, text: str) -> None:
    resources.explain(f"MR {key:#x}: {text}")


@command(UverbsOpcode.REG_MR, abi.RegMr, abi.MrResponse)
def reg_mr(call: UverbsCall, request: abi.RegMr, response: abi.MrResponse) -> None:
    resources = call.resources
    access = region_access(request.access)
    process, is_on_demand = call.caller.process, bool(request.access & ACCESS_ON_DEMAND)
    pin = Pin(process.memory, is_on_demand, call.caller.is_file_in_use)
    memory = Memory(pin, request.start, request.length, is_on_demand)
    start, size = (0, 0) if is_on_demand else page_span(memory.address, memory.length)
    resources.locks.check(process.pid, size)
    region = call.device.register_memory(resources.pds[request.pd], memory, access, request.iova, call.user)
    resources.locks.regions[region] = process.pid, size
    process.tracker.pin(pin, start, size)
    resources.pins[region] = pin
    pin.explain = partial(explain_region, resources, region.lkey)
    region.unpin = partial(process.tracker.unpin, pin)
    region.length = memory.length
    response.handle, response.lkey, response.rkey = resources.mrs.add(region).handle, region.lkey, region.rkey


@command(UverbsOpcode.DEREG_MR, abi.Handle)
def dereg_mr(call: UverbsCall, request: abi.Handle, response: None) -> None:
    region = call.resources.mrs.destroy(request.handle).resource
    del call.resources.locks.regions[region], call.resources.pins[region]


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
