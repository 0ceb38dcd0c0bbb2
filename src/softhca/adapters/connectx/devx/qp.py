"""CREATE_QP: a queue pair (QP) whose buffer, with the receive queue and then the send queue, is in a UMEM."""

from functools import partial

from softhca.adapters.connectx.abi import Mlx5CreateQp, Mlx5QpFlags
from softhca.adapters.connectx.cq import ConnectXCq
from softhca.adapters.connectx.devx.events import DevxObject
from softhca.adapters.connectx.devx.formats import CreateQpInput, DevxOpcode, DevxService, RqType
from softhca.adapters.connectx.devx.table import DevxCall, DevxFunction, command, refuse_features
from softhca.adapters.connectx.devx.umem import QueuePlace
from softhca.adapters.connectx.formats import UNIT
from softhca.adapters.connectx.qp import ConnectXQp
from softhca.adapters.connectx.srq import ConnectXSrq
from softhca.adapters.connectx.xrc import XrcSrq
from softhca.adapters.direct.memory import DirectPd
from softhca.verbs.errors import invalid
from softhca.verbs.numbers import log2
from softhca.verbs.qp import QpCapacity, QpInit
from softhca.wire.opcodes import Service

SERVICES: dict[int, Service] = {DevxService.RC: Service.RC, DevxService.DC: Service.DC}


class DevxQp(ConnectXQp, DevxObject):
    pass


def find_srq(call: DevxCall, number: int) -> ConnectXSrq:
    if isinstance(srq := call.find(ConnectXSrq, "srqn", number), XrcSrq):
        raise invalid(f"srqn is {number:#x}, and that SRQ serves only the QPs of its XRC domain")
    return srq


@command(DevxFunction.CREATE, CreateQpInput, DevxOpcode.CREATE_QP)
def create_qp(call: DevxCall, request: CreateQpInput) -> DevxQp:
    device, context = call.device, request.context
    refuse_features(
        context, "offload_type", "wq_signature", "send_dbr_mode", "log_num_dci_stream_channels", "page_offset"
    )
    if (service := SERVICES.get(context.service)) is None:
        raise invalid(f"st is {context.service}, expected {DevxService.RC} (RC) or {DevxService.DC} (DCI)")
    if context.rq_type not in list(RqType):
        raise invalid(f"rq_type is {context.rq_type}, expected 0 (its own), 1 (an RMP) or 3 (none)")
    # A DC initiator (DCI) receives nothing, whatever its context says.
    rq_type = RqType.NONE if context.service == DevxService.DC else context.rq_type
    call.check_uar(context.uar_page)
    pd = call.find(DirectPd, "pd", context.pd)
    send_cq = call.find(ConnectXCq, "cqn_snd", context.cqn_snd)
    recv_cq = call.find(ConnectXCq, "cqn_rcv", context.cqn_rcv)
    srq = find_srq(call, context.srqn) if rq_type == RqType.SHARED else None
    place = QueuePlace(call, request.umem_id, context.dbr_umem_id)
    queues = Mlx5CreateQp(
        buffer=request.umem_offset,
        record=context.dbr_addr,
        send_blocks=0 if context.no_sq else 1 << context.log_sq_size,
        user_index=context.user_index,
        flags=Mlx5QpFlags.UAR_PAGE_INDEX,
    )
    if rq_type == RqType.OWN:
        queues.receives = 1 << context.log_rq_size
        queues.log_receive_size = log2(UNIT) + context.log_rq_stride
    init = QpInit(service, send_cq, recv_cq, QpCapacity(max_send_wr=queues.send_blocks), srq)
    make = partial(DevxQp, device, device.paths, pd.number, init, queues, place.translate(queues))
    uses = (pd, send_cq, recv_cq, srq, place.buffer, place.record)
    return device.objects.create(DevxQp.KIND, device.attributes.max_qp, make, *uses)
