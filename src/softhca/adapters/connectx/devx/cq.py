"""CREATE_CQ: a completion queue (CQ) in a UMEM."""

from functools import partial

from softhca.adapters.connectx.abi import Mlx5CreateCq
from softhca.adapters.connectx.context import CQ_DOORBELL
from softhca.adapters.connectx.cq import CQE_SIZES, ConnectXCq
from softhca.adapters.connectx.devx.events import EVENT_QUEUE_NUMBER, DevxChannel, DevxEvent, DevxObject
from softhca.adapters.connectx.devx.formats import CreateCqInput, DevxOpcode
from softhca.adapters.connectx.devx.table import DevxCall, DevxFunction, command, refuse_features
from softhca.adapters.connectx.devx.umem import QueuePlace
from softhca.adapters.connectx.formats import CqDoorbellRegister
from softhca.verbs.attributes import CqFlags
from softhca.verbs.errors import check_range, invalid
from softhca.verbs.methods import EventChannel
from softhca.verbs.numbers import log2


class DevxCq(ConnectXCq, DevxObject):
    def subscribe(self, events: list[int], channel: DevxChannel, cookie: bytes) -> None:
        super().subscribe(events, channel, cookie)
        if DevxEvent.COMPLETION in events and self.on_completion is None:
            self.connect_channel(partial(self.report, DevxEvent.COMPLETION))

    def driver_channels(self) -> list[EventChannel]:
        return [one.channel for one in self.subscriptions if one.event == DevxEvent.COMPLETION]


@command(DevxFunction.CREATE, CreateCqInput, DevxOpcode.CREATE_CQ)
def create_cq(call: DevxCall, request: CreateCqInput) -> DevxCq:
    device, context = call.device, request.context
    refuse_features(context, "is_collapsed", "cqe_comp_en", "page_offset")
    check_range("log_cq_size", context.log_cq_size, 0, log2(device.attributes.max_cqe + 1))
    check_range("cqe_sz", context.cqe_sz, 0, len(CQE_SIZES) - 1)
    check_range("c_eqn", context.eqn, EVENT_QUEUE_NUMBER, EVENT_QUEUE_NUMBER)
    call.check_uar(context.uar_page)
    place = QueuePlace(call, request.umem_id, context.dbr_umem_id)
    if not place.buffer.is_writable:
        raise invalid(f"the adapter writes to a CQ, and {place.buffer} lacks LOCAL_WRITE")
    user = place.translate(
        Mlx5CreateCq(buffer=request.umem_offset, record=context.dbr_addr, cqe_size=CQE_SIZES[context.cqe_sz])
    )
    flags = CqFlags.IGNORE_OVERRUN if context.ignores_overrun else CqFlags.NONE
    make = partial(DevxCq, device, device.cq_numbers, (1 << context.log_cq_size) - 1, flags, user)
    cq = device.objects.create(DevxCq.KIND, device.attributes.max_cq, make, place.buffer, place.record)
    cq.entries = cq.queue.size  # The verbs keep one entry back for a resize, and DevX does not.
    uar = call.method.user.process.fixed_page(context.uar_page)
    cq.queue.register = CqDoorbellRegister.at(uar, CQ_DOORBELL)
    return cq
