"""The commands that change the state of a queue pair (QP), or ask for its context.

Each change of state has a command of its own, which carries a whole context. The fields that the verbs
require for that change always count. Those that the verbs only allow count if `opt_param_mask` names them.
"""

from typing import Any

from softhca.adapters.connectx.address_vectors import STATIC_RATES, encode_rate
from softhca.adapters.connectx.devx.formats import (
    DevxInput,
    DevxOpcode,
    DevxPath,
    DevxQpContext,
    DevxService,
    ModifyQpInput,
    OptionalParameters,
    QueryQpOutput,
)
from softhca.adapters.connectx.devx.table import DevxCall, DevxError, DevxFunction, DevxStatus, command
from softhca.adapters.connectx.qp import ConnectXQp
from softhca.adapters.connectx.umr import read_rights, write_rights
from softhca.transport.attributes import AddressVector, QpAttributes
from softhca.transport.codes import Access, QpState
from softhca.transport.states import attributes_of
from softhca.verbs.errors import check_range, invalid
from softhca.verbs.numbers import log2
from softhca.wire.headers import MTU_BY_CODE, MTU_CODES
from softhca.wire.route import GlobalRoute

STEPS: dict[int, tuple[QpState, QpState]] = {
    DevxOpcode.RST2INIT_QP: (QpState.RESET, QpState.INIT),
    DevxOpcode.INIT2RTR_QP: (QpState.INIT, QpState.RTR),
    DevxOpcode.RTR2RTS_QP: (QpState.RTR, QpState.RTS),
}
# The card numbers two of the states the other way round than the verbs do.
STATE_CODES = {state: state.value for state in QpState} | {QpState.SQE: 4, QpState.SQD: 5}
OPTIONAL_RIGHTS = {
    OptionalParameters.REMOTE_READ: Access.REMOTE_READ,
    OptionalParameters.REMOTE_WRITE: Access.REMOTE_WRITE,
    OptionalParameters.REMOTE_ATOMIC: Access.REMOTE_ATOMIC,
}
OPTIONAL_ATTRIBUTES = {
    OptionalParameters.PKEY_INDEX: "pkey_index",
    OptionalParameters.Q_KEY: "qkey",
    OptionalParameters.RNR_TIMEOUT: "min_rnr_timer",
}
# These attributes are fields of the context, under the name on the right.
PLAIN_FIELDS = {
    "dest_qpn": "remote_qpn",
    "rq_psn": "next_rcv_psn",
    "sq_psn": "next_send_psn",
    "retry_cnt": "retry_count",
    "rnr_retry": "rnr_retry",
    "min_rnr_timer": "min_rnr_nak",
    "qkey": "q_key",
}
DSCP_SHIFT = 2  # On RoCE, the traffic class has the DSCP of the IP header above two bits for congestion.
MIGRATED = 3


def read_mtu(code: int) -> int:
    check_range("mtu", code, min(MTU_BY_CODE), max(MTU_BY_CODE))
    return MTU_BY_CODE[code]


def read_path(path: DevxPath, is_roce: bool) -> AddressVector:
    """On RoCE the fabric finds the peer by its GID, so the MAC address and the UDP port are not read."""
    traffic_class = path.dscp << DSCP_SHIFT if is_roce else path.tclass
    route = GlobalRoute(path.rgid_rip, path.src_addr_index, path.flow_label, path.hop_limit, traffic_class)
    port, rate = path.vhca_port_num, STATIC_RATES[path.stat_rate]
    if is_roce:
        return AddressVector(0, port, path.eth_prio, 0, rate, route)
    return AddressVector(path.rlid, port, path.sl, path.mlid, rate, route if path.grh else None)


def write_path(path: DevxPath, av: AddressVector, is_roce: bool) -> None:
    path.stat_rate = encode_rate(av.static_rate)
    if is_roce:
        path.eth_prio = av.sl
    else:
        path.rlid, path.sl, path.mlid, path.grh = av.dlid, av.sl, av.source_path_bits, av.route is not None
    if (route := av.route) is not None:
        path.rgid_rip, path.src_addr_index = route.dgid, route.sgid_index
        path.flow_label, path.hop_limit = route.flow_label, route.hop_limit
        path.tclass, path.dscp = route.traffic_class, route.traffic_class >> DSCP_SHIFT


def read_attribute(context: DevxQpContext, name: str, is_roce: bool) -> Any:
    match name:
        case "av":
            return read_path(context.path, is_roce)
        case "port":
            return context.path.vhca_port_num
        case "pkey_index":
            return context.path.pkey_index
        case "timeout":
            return context.path.ack_timeout
        case "path_mtu":
            return read_mtu(context.mtu)
        case "access_flags":
            return read_rights(context)
        case "max_qp_rd_atomic":
            return 1 << context.log_sra_max
        case "max_dest_rd_atomic":
            return 1 << context.log_rra_max
    return getattr(context, PLAIN_FIELDS[name])


@command(DevxFunction.MODIFY, ModifyQpInput, *STEPS)
def advance_qp(call: DevxCall, request: ModifyQpInput, qp: ConnectXQp) -> None:
    origin, target = STEPS[request.opcode]
    mask, context, present = request.opt_param_mask, request.context, qp.engine.state
    if present is not origin:
        raise DevxError(DevxStatus.BAD_QP_STATE, f"the QP is in {present.name}, not in {origin.name}")
    if unknown := mask & ~sum(OptionalParameters):
        raise invalid(f"this adapter does not support the bits {unknown:#x} of opt_param_mask")
    required, allowed = attributes_of(qp.engine.type, origin, target)
    names = required | allowed & {name for bit, name in OPTIONAL_ATTRIBUTES.items() if mask & bit}
    change = QpAttributes(**{name: read_attribute(context, name, call.device.is_roce) for name in names})
    if "access_flags" in allowed:
        changing = sum(right for bit, right in OPTIONAL_RIGHTS.items() if mask & bit)
        change.access_flags = qp.engine.access & ~changing | read_rights(context) & changing
    change.state = target
    qp.modify(change)


@command(DevxFunction.MODIFY, DevxInput, DevxOpcode.TO_ERR_QP, DevxOpcode.TO_RST_QP)
def stop_qp(call: DevxCall, request: DevxInput, qp: ConnectXQp) -> None:
    """Unlike the verbs, the firmware allows both in every state."""
    qp.engine.set_state(QpState.ERR if request.opcode == DevxOpcode.TO_ERR_QP else QpState.RESET)


@command(DevxFunction.QUERY, DevxInput, DevxOpcode.QUERY_QP)
def query_qp(call: DevxCall, request: DevxInput, qp: ConnectXQp) -> QueryQpOutput:
    engine, attributes, queues = qp.engine, qp.query(), qp.queues
    context = DevxQpContext(
        state=STATE_CODES[engine.state],
        service=DevxService[engine.service.name],
        pm_state=MIGRATED,
        pd=engine.pd,
        mtu=MTU_CODES[engine.mtu],
        log_msg_max=log2(call.device.max_message),
        log_sra_max=log2(engine.max_rd_atomic),
        log_rra_max=log2(engine.max_dest_rd_atomic),
        no_sq=not queues.send_queue.blocks,
        log_sq_size=log2(queues.send_queue.blocks),
        user_index=queues.user_index,
        **{field: getattr(attributes, name) for name, field in PLAIN_FIELDS.items()},
    )
    write_rights(context, engine.access)
    path = context.path
    path.vhca_port_num = engine.port.number
    path.pkey_index, path.ack_timeout = engine.pkey_index, engine.timeout
    write_path(path, engine.path.av, call.device.is_roce)
    return QueryQpOutput(context=context)
