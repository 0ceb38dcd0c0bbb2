"""Commands for queue pairs (QPs).

There is no command that creates a QP. Each transition between two states has its own command, whose mailbox
holds a whole QP context. RST2INIT_QP brings the QP into being, and TO_RST_QP makes the card forget it. So any
QP that the card does not know is in the RESET state.
"""

from dataclasses import replace

from softhca.adapters.infinihost.core import CardCore
from softhca.adapters.infinihost.datagrams import AddressReader
from softhca.adapters.infinihost.doorbells import CardQp
from softhca.adapters.infinihost.errors import require
from softhca.adapters.infinihost.firmware.command import HcrRequest, command
from softhca.adapters.infinihost.formats.attributes import (
    ACCESS_FIELDS,
    OPTIONAL_BITS,
    read_attributes,
    write_attributes,
)
from softhca.adapters.infinihost.formats.commands import (
    FROM_ANY_STATE,
    NO_OUTPUT,
    REPORT_DRAINED,
    SPECIAL_PORTS,
    CommandStatus,
    HcrOpcode,
)
from softhca.adapters.infinihost.formats.contexts import (
    DRAINING,
    MLX_SERVICE,
    SERVICE_CODES,
    STRIDE_SHIFT,
    TRANSITIONS,
    OptionalField,
    QpContext,
    QpParameters,
)
from softhca.adapters.infinihost.formats.entries import EVENT_TYPES, QueueEqe
from softhca.adapters.infinihost.receive_queues import CardReceiveQueue, ChainedReceives, CountedReceives
from softhca.adapters.infinihost.send_queue import SendChains
from softhca.adapters.infinihost.tables import NUMBER_MASK
from softhca.adapters.infinihost.translation import QueuePages
from softhca.transport import states
from softhca.transport.attributes import QpAttributes
from softhca.transport.codes import Access, QpState
from softhca.transport.context import Queues
from softhca.transport.qp import QueuePair
from softhca.transport.services import SENDING_TYPES
from softhca.wire.headers import GSI_QPN
from softhca.wire.layout import WORD_BITS
from softhca.wire.opcodes import Service

SERVICES = {code: service for service, code in SERVICE_CODES.items()} | {MLX_SERVICE: Service.UD}


def state_of(card: CardCore, index: int) -> QpState:
    return card.queues.qps[index].engine.state if index in card.queues.qps else QpState.RESET


def special_role(card: CardCore, index: int) -> tuple[int, int] | None:
    """Returns 0 or 1 and the port's number if this index is a port's QP0 or QP1, and None otherwise."""
    roles = ((role, index - base + 1) for role, base in card.special_bases.items() if base)
    return next((role for role in roles if role[1] in card.adapter.ports), None)


def make_receive_queue(card: CardCore, context: QpContext, memory: QueuePages) -> CardReceiveQueue:
    base, uar = context.base_high << WORD_BITS, context.uar
    if context.has_srq:
        return card.queues.srqs[card.tables.srqs.find(context.srqn, card.queues.srqs)]
    if not card.profile.is_memfree:
        return ChainedReceives(
            memory, base, uar, 0, 1 << card.profile.limits.log_max_qp_sz, card.posted_writes(uar)
        )
    record, stride = card.record(uar, context.rq_record), 1 << context.log_rq_stride + STRIDE_SHIFT
    return CountedReceives(
        False, memory, base, uar, record, context.rq_base, 1 << context.log_rq_size, stride
    )


def create(card: CardCore, number: int, context: QpContext) -> None:
    index, limits = card.tables.qps.claim(number, card.queues.qps), card.profile.limits
    role = special_role(card, index)
    require(context.service in SERVICES, f"there is no service {context.service}")
    require((context.service == MLX_SERVICE) == (role is not None), "the special QPs, and only they, are MLX")
    sizes = max(context.log_sq_size, context.log_rq_size)
    require(sizes <= limits.log_max_qp_sz, f"2 ** {sizes} WQEs are too many", CommandStatus.EXCEED_LIM)
    card.check_uar(context.uar)
    send_cq, receive_cq = (
        card.queues.cqs[card.tables.cqs.find(cqn, card.queues.cqs)]
        for cqn in (context.send_cqn, context.receive_cqn)
    )
    memory = QueuePages(card.keys, context.wqe_lkey, context.pd, Access.LOCAL_READ)
    addresses = AddressReader(card.addresses, bool(card.setup.checks_av_port))
    send = SendChains(
        memory, context.base_high << WORD_BITS, addresses, 1 << limits.log_max_qp_sz, limits.max_desc_sz_sq
    )
    queues = Queues(send, make_receive_queue(card, context, memory), send_cq, receive_cq)
    if role is None:
        engine = card.hca.create_qp(number, SERVICES[context.service], context.pd, queues)
    else:
        engine = card.hca.create_special_qp(number, *role, context.pd, queues)
    engine.signals_all = bool(context.signals_all)
    engine.on_event = lambda event: card.events.post(QueueEqe(kind=EVENT_TYPES[event], number=number))
    engine.on_state = lambda state: card.flusher.watch(engine, state)
    send.qp, send.is_mlx = engine, role is not None
    qp = card.queues.qps[index] = CardQp(engine, context.uar, send)
    qp.ring_start, qp.ring_mask = context.sq_base, (1 << context.log_sq_size) - 1
    qp.ring_stride = 1 << context.log_sq_stride + STRIDE_SHIFT
    card.qp_contexts[index] = context
    card.tables.qps.store(index, context)


def read_change(
    card: CardCore, opcode: HcrOpcode, parameters: QpParameters, engine: QueuePair | None
) -> QpAttributes:
    """Takes the attributes that the transition requires, and the optional ones that the driver has marked."""
    context, limits = parameters.context, card.profile.limits
    service = SERVICES.get(context.service, Service.RC) if engine is None else engine.service
    required, allowed = states.attributes_of(SENDING_TYPES[service], *TRANSITIONS[opcode])
    names = required | {name for name in allowed if parameters.optional & OPTIONAL_BITS.get(name, 0)}
    if context.service == MLX_SERVICE if engine is None else engine.wire_number <= GSI_QPN:
        names -= {"port"}
    port = context.primary.port if engine is None or "port" in names else engine.port.number
    everything = read_attributes(context, card.addresses, port)
    change = QpAttributes(state=TRANSITIONS[opcode][1], **{name: getattr(everything, name) for name in names})
    if engine is not None and change.access_flags is not None:
        kept = sum(
            flag
            for flag, name in ACCESS_FIELDS.items()
            if not parameters.optional & OptionalField[name.upper()]
        )
        change.access_flags = change.access_flags & ~kept | engine.access & kept
    if engine is not None and change.av is not None:
        change.av = replace(change.av, port=change.port or engine.port.number)
    if "path_mtu" in names:
        require(
            0 < context.mtu <= limits.max_mtu,
            f"the MTU code is {context.mtu}, expected 1 to {limits.max_mtu}",
        )
    for path in (change, change.alt_path):
        if path is not None:
            require(path.port in (None, *card.adapter.ports), f"there is no port {path.port}")
            require((path.pkey_index or 0) < 1 << limits.log_max_pkey, f"there is no P_Key {path.pkey_index}")
    return change


@command(*TRANSITIONS)
def change_state(card: CardCore, request: HcrRequest) -> None:
    opcode, index = HcrOpcode(request.opcode), card.tables.qps.index(request.modifier)
    state, expected = state_of(card, index), TRANSITIONS[opcode][0]
    require(
        state is expected,
        f"QP {index:#x} is in {state.name}, not {expected.name}",
        CommandStatus.BAD_QP_STATE,
    )
    engine = None if state is QpState.RESET else card.queues.qps[index].engine
    if engine is not None and engine.is_draining:
        require(
            opcode is not HcrOpcode.SQD2SQD_QP, "its send queue is still draining", CommandStatus.BAD_QP_STATE
        )
    parameters = QpParameters() if opcode is HcrOpcode.RTS2SQD_QP else request.read(QpParameters)
    change = read_change(card, opcode, parameters, engine)
    change.en_sqd_async_notify = bool(request.modifier & REPORT_DRAINED)
    if engine is None:
        create(card, request.modifier & NUMBER_MASK, parameters.context)
    card.queues.qps[index].engine.modify(change)


@command(HcrOpcode.TO_ERR_QP)
def enter_error(card: CardCore, request: HcrRequest) -> None:
    index = card.tables.qps.index(request.modifier)
    require(index in card.queues.qps, f"QP {index:#x} is in RESET", CommandStatus.BAD_QP_STATE)
    card.queues.qps[index].engine.set_state(QpState.ERR)


@command(HcrOpcode.QUERY_QP)
def query(card: CardCore, request: HcrRequest) -> None:
    index, reply = card.tables.qps.index(request.modifier), QpParameters()
    if index in card.queues.qps:
        engine, reply.context = card.queues.qps[index].engine, card.qp_contexts[index]
        write_attributes(reply.context, engine.query(), card.addresses)
        if engine.is_draining:
            reply.context.state = DRAINING
    request.reply(reply)


@command(HcrOpcode.TO_RST_QP)
def reset(card: CardCore, request: HcrRequest) -> None:
    index = card.tables.qps.index(request.modifier)
    is_allowed = request.op_modifier & FROM_ANY_STATE or state_of(card, index) in (QpState.ERR, QpState.RESET)
    require(is_allowed, f"QP {index:#x} is not in ERR", CommandStatus.BAD_QP_STATE)
    if not request.op_modifier & NO_OUTPUT:
        query(card, request)
    if index in card.queues.qps:
        card.destroy_qp(index)


@command(HcrOpcode.CONF_SPECIAL_QP)
def choose_special_qps(card: CardCore, request: HcrRequest) -> None:
    """Sets the indexes of QP0 or of QP1, as the opcode modifier says. Port 1 gets the index in the input
    modifier, and port 2 the next. An index of 0 turns them off.
    """
    role, base = request.op_modifier, request.modifier and card.tables.qps.index(request.modifier)
    require(role <= GSI_QPN, "the card has no raw QPs", CommandStatus.BAD_OP)
    require(base % SPECIAL_PORTS == 0, f"QP {base:#x} is not even")
    require(not base or base != card.special_bases.get(GSI_QPN - role), "QP0 and QP1 cannot share a number")
    in_use = any(qp.engine.wire_number == role for qp in card.queues.qps.values())
    require(not in_use, f"QP{role} is not in RESET", CommandStatus.RESOURCE_BUSY)
    card.special_bases[role] = base
