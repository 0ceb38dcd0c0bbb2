"""CREATE_DCT: a target of the dynamically connected (DC) transport, which is ready to receive at once."""

from functools import partial

from softhca.adapters.connectx.abi import Mlx5CreateQp
from softhca.adapters.connectx.cq import ConnectXCq
from softhca.adapters.connectx.devx.formats import CreateDctInput, DevxOpcode
from softhca.adapters.connectx.devx.qp import DevxQp, find_srq
from softhca.adapters.connectx.devx.states import read_mtu
from softhca.adapters.connectx.devx.table import DevxCall, DevxFunction, command, refuse_features
from softhca.adapters.connectx.umr import read_rights
from softhca.adapters.direct.memory import DirectPd
from softhca.transport.attributes import AddressVector, QpAttributes
from softhca.transport.codes import QpState
from softhca.verbs.errors import VerbError
from softhca.verbs.qp import QpInit
from softhca.wire.headers import GID_SIZE
from softhca.wire.opcodes import Service
from softhca.wire.route import GlobalRoute


@command(DevxFunction.CREATE, CreateDctInput, DevxOpcode.CREATE_DCT)
def create_dct(call: DevxCall, request: CreateDctInput) -> DevxQp:
    device, context = call.device, request.context
    refuse_features(context, "offload_type")
    pd = call.find(DirectPd, "pd", context.pd)
    cq, srq = call.find(ConnectXCq, "cqn", context.cqn), find_srq(call, context.srqn)
    route = GlobalRoute(
        bytes(GID_SIZE), context.my_addr_index, context.flow_label, context.hop_limit, context.tclass
    )
    steps = (
        QpAttributes(
            state=QpState.INIT,
            port=context.port,
            pkey_index=context.pkey_index,
            access_flags=read_rights(context),
        ),
        QpAttributes(
            state=QpState.RTR,
            av=AddressVector(0, context.port, route=route),
            path_mtu=read_mtu(context.mtu),
            min_rnr_timer=context.min_rnr_nak,
        ),
    )
    init = QpInit(Service.DC, cq, cq, srq=srq, is_target=True, dc_key=context.dc_access_key)
    make = partial(
        DevxQp, device, device.paths, pd.number, init, Mlx5CreateQp(user_index=context.user_index), None
    )
    dct = device.objects.create(DevxQp.KIND, device.attributes.max_qp, make, pd, cq, srq)
    try:
        for step in steps:
            dct.modify(step)
    except VerbError:
        dct.destroy()
        raise
    return dct
