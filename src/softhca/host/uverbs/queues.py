"""Commands on completion channels, completion queues (CQ) and shared receive queues (SRQ)."""

from errno import EBADF

from softhca.host.events import EventFile, ObjectEvents, finish_events
from softhca.host.protocol import StepKind
from softhca.host.unacknowledged import IBV_CQ, IBV_SRQ
from softhca.host.uverbs import abi
from softhca.host.uverbs.table import UverbsCall, command
from softhca.verbs.commands import UverbsOpcode
from softhca.verbs.errors import VerbError, check_range, invalid, unsupported
from softhca.verbs.queues import VerbsSrq
from softhca.verbs.user import COMPLETION_VECTORS

CQ_MODERATE = 1  # This is the only bit of the mask in MODIFY_CQ.
# The bits of the mask in MODIFY_SRQ
SRQ_MAX_WR = 1
SRQ_LIMIT = 2


@command(UverbsOpcode.CREATE_COMP_CHANNEL, abi.Nothing, abi.ChannelResponse)
def create_comp_channel(call: UverbsCall, request: abi.Nothing, response: abi.ChannelResponse) -> None:
    call.event_file = call.resources.open_event_file(abi.CompletionEvent.SIZE)


def find_channel(call: UverbsCall, descriptor: int) -> EventFile:
    file = call.caller.files.get(descriptor)
    if not isinstance(file, EventFile) or file.record_size != abi.CompletionEvent.SIZE or not file.is_open:
        raise VerbError(EBADF, f"descriptor {descriptor} is no completion channel of this context")
    return file


@command(UverbsOpcode.CREATE_CQ, abi.CreateCq, abi.CqResponse)
def create_cq(call: UverbsCall, request: abi.CreateCq, response: abi.CqResponse, flags: int = 0) -> None:
    resources = call.resources
    check_range("comp_vector", request.comp_vector, 0, COMPLETION_VECTORS - 1)
    channel = None if request.comp_channel == abi.NO_CHANNEL else find_channel(call, request.comp_channel)
    cq = call.device.create_cq(request.entries, call.user, flags)
    entry = resources.cqs.add(cq, request.user_handle)
    resources.report_events(entry)
    if channel is not None:
        entry.completion_events = ObjectEvents(
            channel, bytes(abi.CompletionEvent(element=request.user_handle))
        )
        cq.connect_channel(entry.completion_events.post)
    if (doorbell := cq.make_doorbell(resources.doorbells.fetch)) is not None:
        resources.doorbells.targets[entry.handle] = doorbell
    response.handle, response.entries = entry.handle, cq.entries
    call.caller.reply.add(StepKind.HOOK_CONTEXT, request.user_handle)
    if call.device.attributes.hca_core_clock:  # No earlier command tells where the program's context lies.
        call.caller.reply.add(StepKind.HOOK_CLOCK, request.user_handle)


@command(UverbsOpcode.CREATE_CQ_EX, abi.CreateCqEx, abi.CqResponseEx)
def create_cq_ex(call: UverbsCall, request: abi.CreateCqEx, response: abi.CqResponseEx) -> None:
    check_range("comp_mask", request.comp_mask, 0, 0)
    create_cq(call, request, response, request.flags)


@command(UverbsOpcode.MODIFY_CQ, abi.ModifyCq)
def modify_cq(call: UverbsCall, request: abi.ModifyCq, response: None) -> None:
    if not request.mask or request.reserved:
        raise invalid("attr_mask is 0, or the reserved field is not")
    if request.mask != CQ_MODERATE:
        raise unsupported(f"the attributes {request.mask & ~CQ_MODERATE:#x} of a CQ")
    call.resources.cqs[request.handle].moderate(request.count, request.period)


@command(UverbsOpcode.RESIZE_CQ, abi.ResizeCq, abi.ResizeCqResponse)
def resize_cq(call: UverbsCall, request: abi.ResizeCq, response: abi.ResizeCqResponse) -> None:
    cq = call.resources.cqs[request.handle]
    cq.resize(request.entries, call.user)
    response.entries = cq.entries


@command(UverbsOpcode.REQ_NOTIFY_CQ, abi.NotifyCq)
def req_notify_cq(call: UverbsCall, request: abi.NotifyCq, response: None) -> None:
    call.resources.cqs[request.handle].request_notification(bool(request.solicited_only))


@command(UverbsOpcode.DESTROY_CQ, abi.PaddedHandle, abi.DestroyCqResponse)
def destroy_cq(call: UverbsCall, request: abi.Handle, response: abi.DestroyCqResponse) -> None:
    entry = call.resources.cqs.destroy(request.handle)
    call.resources.doorbells.targets.pop(request.handle, None)
    response.completion_events = finish_events(entry.completion_events)
    response.async_events = finish_events(entry.async_events)
    events_read = response.completion_events, response.async_events
    call.watch_destroy(f"CQ {entry.handle:#x}", IBV_CQ, entry.user_handle, events_read)


@command(UverbsOpcode.CREATE_SRQ, abi.CreateSrq, abi.SrqResponse)
def create_srq(call: UverbsCall, request: abi.CreateSrq, response: abi.SrqResponse) -> None:
    srq = call.device.create_srq(call.resources.pds[request.pd], request.max_wr, request.max_sge, call.user)
    add_srq(call, srq, request.user_handle, response)


def add_srq(call: UverbsCall, srq: VerbsSrq, user_handle: int, response: abi.SrqResponse) -> None:
    entry = call.resources.srqs.add(srq, user_handle)
    call.resources.report_events(entry)
    response.handle, response.max_wr, response.max_sge = entry.handle, srq.max_wr, srq.max_sge
    call.caller.reply.add(StepKind.HOOK_CONTEXT, user_handle)


@command(UverbsOpcode.MODIFY_SRQ, abi.ModifySrq)
def modify_srq(call: UverbsCall, request: abi.ModifySrq, response: None) -> None:
    max_wr = request.max_wr if request.mask & SRQ_MAX_WR else None
    limit = request.limit if request.mask & SRQ_LIMIT else None
    call.resources.srqs[request.handle].modify(max_wr, limit, call.user)


@command(UverbsOpcode.QUERY_SRQ, abi.PaddedHandle, abi.QuerySrqResponse)
def query_srq(call: UverbsCall, request: abi.Handle, response: abi.QuerySrqResponse) -> None:
    srq = call.resources.srqs[request.handle]
    response.max_wr, response.max_sge, response.limit = srq.max_wr, srq.max_sge, srq.query_limit()


@command(UverbsOpcode.DESTROY_SRQ, abi.PaddedHandle, abi.DestroyResponse)
def destroy_srq(call: UverbsCall, request: abi.Handle, response: abi.DestroyResponse) -> None:
    entry = call.resources.srqs.destroy(request.handle)
    response.async_events = finish_events(entry.async_events)
    call.watch_destroy(f"SRQ {entry.handle:#x}", IBV_SRQ, entry.user_handle, (response.async_events,))
