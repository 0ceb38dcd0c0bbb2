"""Commands for event queues (EQs), completion queues (CQs) and shared receive queues (SRQs).

The driver allocates a queue's buffer, describes it in a context, and hands that to the card with SW2HW. QUERY
returns the context with its current indexes, and HW2SW takes it back.
"""

from softhca.adapters.infinihost.core import CardCore
from softhca.adapters.infinihost.cq import CardCq
from softhca.adapters.infinihost.errors import require
from softhca.adapters.infinihost.events import CardEq
from softhca.adapters.infinihost.firmware.command import HcrRequest, command
from softhca.adapters.infinihost.formats.commands import NO_OUTPUT, UNMAP_EVENTS, CommandStatus, HcrOpcode
from softhca.adapters.infinihost.formats.contexts import (
    STRIDE_SHIFT,
    ArbelSrqContext,
    CqContext,
    EqContext,
    QueueStatus,
    TavorSrqContext,
)
from softhca.adapters.infinihost.formats.entries import (
    CQ_ACCESS_VIOLATION,
    CQ_OVERRUN,
    WQE_SHIFT,
    Cqe,
    Eqe,
    EventType,
    QueueEqe,
)
from softhca.adapters.infinihost.formats.registers import FIRST_MSIX_INTERRUPT
from softhca.adapters.infinihost.receive_queues import CardReceiveQueue, ChainedReceives, CountedReceives
from softhca.adapters.infinihost.tables import NUMBER_MASK
from softhca.adapters.infinihost.translation import UNTRANSLATED, QueuePages
from softhca.transport.codes import Access, Event
from softhca.wire.layout import U64_LIMIT, WORD_BITS

MAX_SRQ_LIMIT = 0xFFFF


def require_size(kind: str, log_size: int, log_max: int) -> None:
    require(
        0 < log_size <= log_max,
        f"2 ** {log_size} {kind} entries, expected 2 to 2 ** {log_max}",
        CommandStatus.EXCEED_LIM,
    )


def require_buffer(start: int, log_size: int, entry_size: int) -> None:
    require(
        start % entry_size == 0 and start + (entry_size << log_size) <= U64_LIMIT,
        f"no queue can start at {start:#x}",
    )


@command(HcrOpcode.SW2HW_EQ)
def accept_eq(card: CardCore, request: HcrRequest) -> None:
    index = card.tables.eqs.claim(request.modifier, card.events.queues)
    context, is_memfree = request.read(EqContext), card.profile.is_memfree
    require_size("EQ", context.log_size, card.profile.limits.log_max_eq_sz)
    require_buffer(context.start, context.log_size, Eqe.SIZE)
    require(
        context.interrupt < FIRST_MSIX_INTERRUPT + card.vectors,
        f"there is no interrupt {context.interrupt:#x}",
    )
    lkey = context.lkey if context.is_translated else UNTRANSLATED
    memory = QueuePages(
        card.keys, lkey, context.arbel_pd if is_memfree else context.tavor_pd, Access.LOCAL_WRITE
    )
    card.tables.eqs.store(index, context)
    card.events.queues[index] = CardEq(context, memory, is_memfree)


@command(HcrOpcode.QUERY_EQ, HcrOpcode.HW2SW_EQ)
def return_eq(card: CardCore, request: HcrRequest) -> None:
    index = card.tables.eqs.find(request.modifier, card.events.queues)
    if not request.op_modifier & NO_OUTPUT:
        request.reply(card.events.queues[index].context)
    if request.opcode == HcrOpcode.HW2SW_EQ:
        del card.events.queues[index]


@command(HcrOpcode.MAP_EQ)
def route_events(card: CardCore, request: HcrRequest) -> None:
    index = card.tables.eqs.find(request.modifier & ~UNMAP_EVENTS, card.events.queues)
    for kind in (kind for kind in EventType if request.in_param >> kind & 1):
        if not request.modifier & UNMAP_EVENTS:
            card.events.routes[kind] = index
        elif card.events.routes.get(kind) == index:
            del card.events.routes[kind]


def set_cq_buffer(card: CardCore, cq: CardCq, context: CqContext) -> None:
    require_size("CQ", context.log_size, card.profile.limits.log_max_cq_sz)
    require_buffer(context.start, context.log_size, Cqe.SIZE)
    lkey = context.lkey if context.is_translated else UNTRANSLATED
    cq.use_buffer(
        QueuePages(card.keys, lkey, context.pd, Access.LOCAL_WRITE), context.start, 1 << context.log_size
    )


@command(HcrOpcode.SW2HW_CQ)
def accept_cq(card: CardCore, request: HcrRequest) -> None:
    number, is_memfree = request.modifier & NUMBER_MASK, card.profile.is_memfree
    index = card.tables.cqs.claim(number, card.queues.cqs)
    context = request.read(CqContext)
    card.check_uar(context.uar)
    record = card.record(context.uar, context.consumer_record) if is_memfree else None
    cq = CardCq(context.uar, record, card.posted_writes(context.uar))
    set_cq_buffer(card, cq, context)
    if context.uar in card.posted_write_flushers:  # Only a program's doorbells are posted.
        card.hca.resources.adopt_program_cq(cq)

    def report_error(event: Event) -> None:
        card.explain(f"CQ {number:#x}: CQ_ERR: {cq.fault or f'its {cq.size} entries overran'}")
        entry = QueueEqe(kind=EventType.CQ_ERROR, number=number)
        entry.syndrome = CQ_ACCESS_VIOLATION if cq.fault else CQ_OVERRUN
        card.events.post(entry, None if is_memfree else context.error_eqn)

    completion = QueueEqe(kind=EventType.COMPLETION, number=number)
    cq.on_completion, cq.on_event = lambda: card.events.post(completion, context.completion_eqn), report_error
    cq.ignores_overrun = bool(context.ignores_overrun)
    card.tables.cqs.store(index, context)
    card.queues.cqs[index], card.cq_contexts[index] = cq, context


@command(HcrOpcode.RESIZE_CQ)
def resize_cq(card: CardCore, request: HcrRequest) -> None:
    """The card only switches to the new buffer. The driver copies the entries that it has not polled yet."""
    index = card.tables.cqs.find(request.modifier, card.queues.cqs)
    cq, new, context = card.queues.cqs[index], request.read(CqContext), card.cq_contexts[index]
    cq.release_late_entries()
    unpolled = cq.update_consumer()
    reason = f"{(1 << new.log_size) - 1} entries are too few for the {unpolled} that are in the queue"
    require(unpolled < 1 << new.log_size, reason, CommandStatus.BAD_SIZE)
    new.is_translated, new.pd = context.is_translated, context.pd
    set_cq_buffer(card, cq, new)
    context.start, context.log_size, context.lkey = new.start, new.log_size, new.lkey


@command(HcrOpcode.QUERY_CQ, HcrOpcode.HW2SW_CQ)
def return_cq(card: CardCore, request: HcrRequest) -> None:
    index = card.tables.cqs.find(request.modifier, card.queues.cqs)
    cq, context = card.queues.cqs[index], card.cq_contexts[index]
    context.producer, context.consumer = cq.producer & cq.index_mask, cq.consumer & cq.index_mask
    if cq.is_overrun:
        context.status = QueueStatus.WRITE_FAILED if cq.fault else QueueStatus.OVERFLOW
    if not request.op_modifier & NO_OUTPUT:
        request.reply(context)
    if request.opcode == HcrOpcode.HW2SW_CQ:
        cq.is_overrun = True  # a QP that still names it fails, and writes nothing
        del card.queues.cqs[index], card.cq_contexts[index]


def make_srq(card: CardCore, context: ArbelSrqContext | TavorSrqContext) -> CardReceiveQueue:
    log_max = card.profile.limits.log_max_srq_sz
    memory = QueuePages(card.keys, context.lkey, context.pd, Access.LOCAL_READ)
    base = context.base_high << WORD_BITS
    if isinstance(context, TavorSrqContext):
        require(context.wqe_size, "its WQEs have no size")
        return ChainedReceives(
            memory, base, context.uar, context.wqe_size, 1 << log_max, card.posted_writes(context.uar)
        )
    require_size("SRQ", context.log_size, log_max + 1)  # one WQE is always spare
    record, first = card.record(context.uar, context.record), context.first_wqe << WQE_SHIFT
    stride = 1 << context.log_stride + STRIDE_SHIFT
    return CountedReceives(True, memory, base, context.uar, record, first, 1 << context.log_size, stride)


@command(HcrOpcode.SW2HW_SRQ)
def accept_srq(card: CardCore, request: HcrRequest) -> None:
    number = request.modifier & NUMBER_MASK
    index = card.tables.srqs.claim(number, card.queues.srqs)
    context = request.read(ArbelSrqContext) if card.profile.is_memfree else request.read(TavorSrqContext)
    card.check_uar(context.uar)
    srq = make_srq(card, context)
    srq.on_event = lambda event: card.events.post(QueueEqe(kind=EventType.SRQ_LIMIT, number=number))
    card.tables.srqs.store(index, context)
    card.queues.srqs[index], card.srq_contexts[index] = srq, context


@command(HcrOpcode.ARM_SRQ)
def arm_srq(card: CardCore, request: HcrRequest) -> None:
    srq = card.queues.srqs[card.tables.srqs.find(request.modifier, card.queues.srqs)]
    require(request.in_param <= MAX_SRQ_LIMIT, f"the limit {request.in_param} exceeds {MAX_SRQ_LIMIT}")
    srq.limit = request.in_param


@command(HcrOpcode.QUERY_SRQ, HcrOpcode.HW2SW_SRQ)
def return_srq(card: CardCore, request: HcrRequest) -> None:
    index = card.tables.srqs.find(request.modifier, card.queues.srqs)
    srq, context = card.queues.srqs[index], card.srq_contexts[index]
    is_release = request.opcode == HcrOpcode.HW2SW_SRQ
    is_used = is_release and any(qp.engine.queues.receive is srq for qp in card.queues.qps.values())
    require(not is_used, "a QP still uses it", CommandStatus.RESOURCE_BUSY)
    context.limit, context.posted = srq.limit, min(srq.posted(), MAX_SRQ_LIMIT)
    if not request.op_modifier & NO_OUTPUT:
        request.reply(context)
    if is_release:
        del card.queues.srqs[index], card.srq_contexts[index]
