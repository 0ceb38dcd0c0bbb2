"""Commands on protection domains, memory regions, memory windows and address handles."""

from functools import partial

from softhca.host.memory.pins import Pin, page_span
from softhca.host.uverbs import abi
from softhca.host.uverbs.addresses import read_address
from softhca.host.uverbs.file import VerbsFile
from softhca.host.uverbs.table import Call, command
from softhca.verbs import Access, WindowType
from softhca.verbs.commands import Opcode
from softhca.verbs.device import Memory
from softhca.verbs.errors import check_range, invalid, unsupported

ACCESS_ON_DEMAND = 1 << 6
ACCESS_HUGETLB = 1 << 7
ACCESS_FLUSH = 1 << 8 | 1 << 9
ACCESS_OPTIONAL = 0x3FF00000  # hints, such as relaxed ordering, that a device may ignore
# Mellanox's drivers accept ZERO_BASED for a region and ignore it: the iova alone sets the first address.
IGNORED_ACCESS = ACCESS_OPTIONAL | ACCESS_HUGETLB | Access.ZERO_BASED.value


@command(Opcode.ALLOC_PD, abi.Nothing, abi.Handle)
def alloc_pd(call: Call, request: abi.Nothing, response: abi.Handle) -> None:
    response.handle = call.file.pds.add(call.file.device.alloc_pd(call.user)).handle


@command(Opcode.DEALLOC_PD, abi.Handle)
def dealloc_pd(call: Call, request: abi.Handle, response: None) -> None:
    call.file.pds.destroy(request.handle)


def region_access(flags: int) -> int:
    """Checks the flags of ibv_reg_mr, and returns the rights among them."""
    access = flags & ~(IGNORED_ACCESS | ACCESS_ON_DEMAND | ACCESS_FLUSH)
    if unknown := access & ~sum(Access):
        raise invalid(f"the access flags {unknown:#x} are unknown")
    if flags & ACCESS_FLUSH:
        raise unsupported("the FLUSH operation")
    return access


def explain_region(file: VerbsFile, key: int, text: str) -> None:
    file.host.explain(f"{file.device.name}: MR {key:#x}: {text}")


@command(Opcode.REG_MR, abi.RegMr, abi.MrResponse)
def reg_mr(call: Call, request: abi.RegMr, response: abi.MrResponse) -> None:
    file = call.file
    access = region_access(request.access)
    process, is_on_demand = call.caller.process, bool(request.access & ACCESS_ON_DEMAND)
    pin = Pin(process.memory, is_on_demand, file.is_in_use)
    memory = Memory(pin, request.start, request.length, is_on_demand)
    start, size = (0, 0) if is_on_demand else page_span(memory.address, memory.length)
    file.host.locks.check(process.pid, size)
    region = file.device.register_memory(file.pds[request.pd], memory, access, request.iova, call.user)
    file.host.locks.regions[region] = process.pid, size
    process.tracker.pin(pin, start, size)
    file.pins[region] = pin
    pin.explain = partial(explain_region, file, region.lkey)
    region.unpin = partial(process.tracker.unpin, pin)
    region.length = memory.length
    response.handle, response.lkey, response.rkey = file.mrs.add(region).handle, region.lkey, region.rkey


@command(Opcode.DEREG_MR, abi.Handle)
def dereg_mr(call: Call, request: abi.Handle, response: None) -> None:
    region = call.file.mrs.destroy(request.handle).resource
    del call.file.host.locks.regions[region], call.file.pins[region]


@command(Opcode.ALLOC_MW, abi.AllocMw, abi.MwResponse)
def alloc_mw(call: Call, request: abi.AllocMw, response: abi.MwResponse) -> None:
    check_range("the window's type", request.kind, min(WindowType), max(WindowType))
    window = call.file.device.alloc_mw(call.file.pds[request.pd], WindowType(request.kind))
    response.handle, response.rkey = call.file.mws.add(window).handle, window.rkey


@command(Opcode.DEALLOC_MW, abi.Handle)
def dealloc_mw(call: Call, request: abi.Handle, response: None) -> None:
    call.file.mws.destroy(request.handle)


@command(Opcode.CREATE_AH, abi.CreateAh, abi.Handle)
def create_ah(call: Call, request: abi.CreateAh, response: abi.Handle) -> None:
    handle = call.file.device.create_ah(call.file.pds[request.pd], read_address(request.av), call.user)
    response.handle = call.file.ahs.add(handle).handle


@command(Opcode.DESTROY_AH, abi.Handle)
def destroy_ah(call: Call, request: abi.Handle, response: None) -> None:
    call.file.ahs.destroy(request.handle)
