"""CREATE_RMP: a receive memory pool (RMP), which is the card's name for a shared receive queue (SRQ).

Its work queue elements (WQEs) form a linked list, as with the verbs, or else a ring.
"""

from functools import partial

from softhca.adapters.connectx.abi import Mlx5CreateSrq
from softhca.adapters.connectx.devx.events import DevxObject
from softhca.adapters.connectx.devx.formats import RMP_READY, CreateRmpInput, DevxOpcode, WqType
from softhca.adapters.connectx.devx.table import DevxCall, DevxFunction, command, refuse_features
from softhca.adapters.connectx.devx.umem import QueuePlace
from softhca.adapters.connectx.formats import (
    MAX_QUEUE_LENGTH,
    MAX_RECEIVE_WQE_SIZE,
    LinkSegment,
    PointerSegment,
)
from softhca.adapters.connectx.srq import ConnectXSrq
from softhca.adapters.direct.memory import DirectPd
from softhca.verbs.errors import check_range


class DevxRmp(ConnectXSrq, DevxObject):
    pass


@command(DevxFunction.CREATE, CreateRmpInput, DevxOpcode.CREATE_RMP)
def create_rmp(call: DevxCall, request: CreateRmpInput) -> DevxRmp:
    device, context = call.device, request.context
    count, wqe_size = 1 << context.log_wq_sz, 1 << context.log_wq_stride
    refuse_features(request, "basic_cyclic_rcv_wqe")
    refuse_features(context, "wq_signature", "page_offset")
    check_range("state", request.state, RMP_READY, RMP_READY)
    check_range("wq_type", context.wq_type, min(WqType), max(WqType))
    check_range("the number of WQEs", count, 1, MAX_QUEUE_LENGTH)
    check_range("the size of a WQE", wqe_size, LinkSegment.SIZE + PointerSegment.SIZE, MAX_RECEIVE_WQE_SIZE)
    check_range("lwm", context.limit, 0, count - 1)
    pd = call.find(DirectPd, "pd", context.pd)
    place = QueuePlace(call, context.umem_id, context.dbr_umem_id)
    user = place.translate(Mlx5CreateSrq(buffer=context.umem_offset, record=context.dbr_addr))
    max_sge = (wqe_size - LinkSegment.SIZE) // PointerSegment.SIZE
    make = partial(DevxRmp, device, device.srq_numbers, pd.number, count - 1, max_sge, user)
    rmp = device.objects.create(DevxRmp.KIND, device.attributes.max_srq, make, pd, place.buffer, place.record)
    rmp.queue.is_linked = context.wq_type == WqType.LINKED_LIST
    rmp.modify(limit=context.limit)
    return rmp
