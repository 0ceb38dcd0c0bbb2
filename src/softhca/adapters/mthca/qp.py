"""Queue pairs (QPs), as the driver creates and modifies them.

Creating a QP takes no command: the driver only allocates an index and a buffer. The card learns of the QP
with its first change of state, from RESET to INIT. Each later transition is a command of its own, whose
mailbox holds a QP context with the new attributes.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from softhca.adapters.infinihost.formats.attributes import OPTIONAL_BITS, read_attributes, write_attributes
from softhca.adapters.infinihost.formats.commands import FROM_ANY_STATE, NO_OUTPUT, REPORT_DRAINED, HcrOpcode
from softhca.adapters.infinihost.formats.contexts import (
    DRAINING,
    MLX_SERVICE,
    SERVICE_CODES,
    STRIDE_SHIFT,
    TRANSITIONS,
    QpContext,
    QpParameters,
)
from softhca.adapters.infinihost.formats.entries import WQE_OPCODES, Control, MlxControl
from softhca.adapters.infinihost.formats.registers import DoorbellRecord, RecordKind, TavorCqCommand
from softhca.adapters.mthca import wqes
from softhca.adapters.mthca.abi import MthcaCreateQp
from softhca.adapters.mthca.context import context_of
from softhca.adapters.mthca.cq import MthcaCq, is_send
from softhca.adapters.mthca.geometry import WqeRing, size_qp
from softhca.adapters.mthca.memory import QueueBuffer
from softhca.adapters.mthca.pd import MthcaPd
from softhca.adapters.mthca.srq import MthcaSrq
from softhca.adapters.mthca.work_queues import MthcaReceiveQueue, MthcaSendQueue, SendDescriptor
from softhca.transport.attributes import QpAttributes
from softhca.transport.codes import Access, QpState, SendFlags, Status
from softhca.transport.work import Completion
from softhca.verbs.errors import check_range, invalid, unsupported
from softhca.verbs.numbers import log2
from softhca.verbs.qp import QpInit, VerbsQp
from softhca.verbs.requests import ReceiveRequest, Segment, SendRequest
from softhca.verbs.user import UserCall
from softhca.wire.headers import PERMISSIVE_LID, SMI_QPN

if TYPE_CHECKING:  # The device keeps a table of these objects, and each of them uses the device.
    from softhca.adapters.mthca.device import MthcaDevice

COMMANDS = {step: opcode for opcode, step in TRANSITIONS.items()}
HEADER_ROOM = 128  # bytes for the packet headers of each send on QP0 or QP1
LOG_MAX_MESSAGE = 31


class MthcaQp(VerbsQp):
    device: MthcaDevice

    def __init__(self, device: MthcaDevice, pd: MthcaPd, init: QpInit, user: UserCall | None) -> None:
        super().__init__(device, init)
        hardware = device.hardware
        self.commands, self.is_memfree = hardware.commands, hardware.is_memfree
        assert isinstance(init.send_cq, MthcaCq)
        assert isinstance(init.recv_cq, MthcaCq)
        self.send_cq, self.recv_cq = init.send_cq, init.recv_cq
        self.srq = init.srq if isinstance(init.srq, MthcaSrq) else None
        receive, send, self.capacity = size_qp(init, hardware.limits, self.is_memfree)
        if device.is_exact_for(user):  # The provider relies on the other sizes being rounded as it does.
            self.capacity = replace(self.capacity, max_inline_data=init.capacity.max_inline_data)
        self.access = self.responder_depth = 0
        self.buffer: QueueBuffer | None = None
        self.records: list[int] = []
        self.context = QpContext(pd=pd.number, signals_all=init.signals_all, log_max_message=LOG_MAX_MESSAGE)
        if user is not None:
            self.use_provider_queues(user)
        self.index = device.take_qp_index(init.special)
        self.number = self.index if init.special is None else init.special.number
        if user is None:
            self.allocate_queues(pd, receive, send)
        self.fill_context(receive, send)
        device.qps[self.index] = self

    def use_provider_queues(self, user: UserCall) -> None:
        request, owner, context = user.parse(MthcaCreateQp), context_of(user), self.context
        owner.use_queue(user, request.lkey)
        context.uar, context.wqe_lkey = owner.uar.index, request.lkey
        context.sq_record = owner.use_record(user, request.send_record, request.send_page)
        context.rq_record = owner.use_record(user, request.receive_record, request.receive_page)

    def allocate_queues(self, pd: MthcaPd, receive: WqeRing, send: WqeRing) -> None:
        uar, context = self.device.uar, self.context
        self.headers_start = send.end
        headers = send.count * HEADER_ROOM if self.init.special else 0
        self.buffer = QueueBuffer(self.device.regions, pd.number, send.end + headers)
        context.uar, context.wqe_lkey = uar.index, self.buffer.entry.key
        send_record: DoorbellRecord | None = None
        receive_record: DoorbellRecord | None = None
        if self.is_memfree:
            context.sq_record, send_record = uar.take_record(RecordKind.SQ, self.index)
            context.rq_record, receive_record = uar.take_record(RecordKind.RQ, self.index)
            self.records = [context.sq_record, context.rq_record]
        self.sends = MthcaSendQueue(self.buffer.memory, send, uar, self.index, send_record)
        self.receives = MthcaReceiveQueue(self.buffer.memory, receive, uar, self.index, receive_record)

    def fill_context(self, receive: WqeRing, send: WqeRing) -> None:
        """Fills in the part of the context that never changes."""
        context = self.context
        context.service = MLX_SERVICE if self.init.special else SERVICE_CODES[self.init.service]
        context.qpn = self.index
        context.send_cqn, context.receive_cqn = self.send_cq.number, self.recv_cq.number
        if self.srq is not None:
            context.has_srq, context.srqn = 1, self.srq.number
        if self.is_memfree:
            context.log_rq_size, context.log_sq_size = log2(receive.count), log2(send.count)
            context.log_rq_stride = log2(receive.stride) - STRIDE_SHIFT
            context.log_sq_stride = log2(send.stride) - STRIDE_SHIFT
            context.sq_base = send.start

    def query_context(self) -> QpContext:
        return self.commands.query(QpParameters, HcrOpcode.QUERY_QP, self.index).context

    def query(self) -> QpAttributes:
        context = self.query_context()
        attributes = read_attributes(context, self.device.addresses, context.primary.port)
        if attributes.alt_path is not None and not attributes.alt_path.port:
            attributes.alt_path = None
        return attributes

    def is_draining(self) -> bool:
        return self.query_context().state == DRAINING

    def _modify(self, change: QpAttributes, current: QpState, user: UserCall | None) -> None:
        target = change.state
        assert target is not None
        if target is QpState.RESET:
            self.reset()
            return
        if target is QpState.ERR:
            self.commands.run(HcrOpcode.TO_ERR_QP, self.index)
            return
        access = self.access if change.access_flags is None else change.access_flags
        depth = self.responder_depth if change.max_dest_rd_atomic is None else change.max_dest_rd_atomic
        # The context holds the depth as a logarithm, so a depth of 0 must forbid READs and atomics.
        if change.given() & {"access_flags", "max_dest_rd_atomic"}:
            change = replace(change, access_flags=access if depth else access & Access.REMOTE_WRITE)
        parameters = QpParameters(context=self.context)
        parameters.optional = sum(OPTIONAL_BITS.get(name, 0) for name in change.given())
        write_attributes(parameters.context, change, self.device.addresses)
        flags = REPORT_DRAINED if change.en_sqd_async_notify else 0
        self.commands.run(COMMANDS[current, target], self.index | flags, parameters)
        self.access, self.responder_depth = access, depth

    def reset(self) -> None:
        self.commands.run(HcrOpcode.TO_RST_QP, self.index, op_modifier=FROM_ANY_STATE | NO_OUTPUT)
        if self.buffer is None:
            self.ring_for_provider()
            return
        for cqe in (cqe for cq in {self.send_cq, self.recv_cq} for cqe in cq.clean(self.index)):
            if self.srq is not None and not is_send(cqe):
                self.srq.queue.finish(cqe.wqe_address)
        self.sends.reset()
        self.receives.reset()

    def ring_for_provider(self) -> None:
        """Rings the receive CQ's doorbell in the place of a Tavor provider.

        After a reset, the provider removes the QP's entries from both CQs, and rings the same doorbell for
        each. The shim sees only the last of those two stores, so the first would be lost.
        """
        if self.is_memfree or self.send_cq is self.recv_cq or not self.send_cq.count_entries_of(self.index):
            return
        if count := self.recv_cq.count_entries_of(self.index):
            self.recv_cq.ring(TavorCqCommand.INCREMENT_CI, count - 1)

    def finish(self, completion: Completion, is_send: bool, address: int) -> int | None:
        """Adds the wr_id and the QP's number to a completion, and frees its work queue element (WQE). If the
        same CQ entry also stands for a following WQE, returns that WQE's address.
        """
        queue = self.sends if is_send else self.receives if self.srq is None else self.srq.queue
        completion.qpn, completion.wr_id = self.number, queue.finish(address)
        completion.port = self.init.special.port if self.init.special else 0
        is_chain = is_send and completion.status is not Status.SUCCESS and not self.is_memfree
        return self.sends.chained_after(address) if is_chain else None

    def post_send(self, *requests: SendRequest) -> None:
        self.sends.post(map(self.build_send, requests))

    def build_send(self, request: SendRequest) -> SendDescriptor:
        if request.opcode not in WQE_OPCODES:
            raise unsupported(request.opcode.name)
        control = Control(immediate=request.immediate, signaled=bool(request.flags & SendFlags.SIGNALED))
        control.solicited = bool(request.flags & SendFlags.SOLICITED)
        if request.inline is None:
            data = wqes.data_segments(request.segments, self.capacity.max_send_sge)
        else:
            check_range("the inline length", len(request.inline), 0, self.capacity.max_inline_data)
            data = wqes.inline(request.inline)
        if self.init.special is None:
            data = wqes.operands(request, self.init.service) + data
        else:
            data = self.write_headers(request, MlxControl.at(control)) + data + wqes.ICRC_PLACE
        fence = bool(request.flags & SendFlags.FENCE)
        return SendDescriptor(request.wr_id, WQE_OPCODES[request.opcode], fence, bytes(control) + data)

    def write_headers(self, request: SendRequest, control: MlxControl) -> bytes:
        """Builds the packet headers of a send on QP0 or QP1. Returns a segment that points to them."""
        assert self.buffer is not None
        assert self.init.special is not None
        self.sends.check_room()
        length = (
            sum(part.length for part in request.segments) if request.inline is None else len(request.inline)
        )
        headers = wqes.packet_headers(self.device, self.init.special, request, length)
        av = wqes.address_handle(request).av
        control.is_vl15, control.keeps_slid = self.number == SMI_QPN, av.dlid == PERMISSIVE_LID
        control.sl, control.dlid = av.sl, av.dlid
        address = self.headers_start + self.sends.head % self.sends.ring.count * HEADER_ROOM
        self.buffer.memory.write(address, headers)
        return wqes.data_segments([Segment(address, len(headers), self.buffer.entry.key)], 1)

    def post_receive(self, *requests: ReceiveRequest) -> None:
        if self.srq is not None:
            raise invalid("a QP with an SRQ takes no receives")
        self.receives.post(requests)

    def _attach_multicast(self, gid: bytes, lid: int) -> None:
        self.device.groups.attach(gid, self.index)

    def _detach_multicast(self, gid: bytes, lid: int) -> None:
        self.device.groups.detach(gid, self.index)

    def _destroy(self) -> None:
        self.reset()
        del self.device.qps[self.index]
        self.device.give_back_qp_index(self.index, self.init.special)
        for record in self.records:
            self.device.uar.records.give_back(record)
        if self.buffer is not None:
            self.buffer.free()
