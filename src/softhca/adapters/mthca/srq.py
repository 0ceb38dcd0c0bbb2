"""Shared receive queues (SRQs), from which several queue pairs take their receives."""

from __future__ import annotations

from typing import TYPE_CHECKING

from softhca.adapters.infinihost.formats.commands import NO_OUTPUT, HcrOpcode
from softhca.adapters.infinihost.formats.contexts import STRIDE_SHIFT, ArbelSrqContext, TavorSrqContext
from softhca.adapters.infinihost.formats.entries import Control, DataSegment
from softhca.adapters.infinihost.formats.registers import RecordKind
from softhca.adapters.mthca.abi import MthcaCreateSrq, MthcaNumberResponse
from softhca.adapters.mthca.context import context_of
from softhca.adapters.mthca.geometry import WqeRing, round_count, stride_for
from softhca.adapters.mthca.memory import QueueBuffer
from softhca.adapters.mthca.work_queues import MthcaSharedQueue
from softhca.verbs.numbers import log2
from softhca.verbs.queues import VerbsSrq
from softhca.verbs.requests import ReceiveRequest
from softhca.verbs.user import UserCall

if TYPE_CHECKING:  # The device keeps a table of these objects, and each of them uses the device.
    from softhca.adapters.mthca.device import MthcaDevice


class MthcaSrq(VerbsSrq):
    device: MthcaDevice

    def __init__(
        self, device: MthcaDevice, pd: int, max_wr: int, max_sge: int, user: UserCall | None
    ) -> None:
        super().__init__(device)
        self.commands, self.is_memfree = device.hardware.commands, device.hardware.is_memfree
        stride = stride_for(Control.SIZE + max_sge * DataSegment.SIZE)
        ring = WqeRing(0, round_count(max_wr + 1, self.is_memfree), stride, max_sge)
        self.max_wr, self.max_sge = ring.count - 1, max_sge
        self.buffer: QueueBuffer | None = None
        self.record_index: int | None = None
        if user is not None:
            request, owner = user.parse(MthcaCreateSrq), context_of(user)
            owner.use_queue(user, request.lkey)
            uar, lkey = owner.uar, request.lkey
            index = owner.use_record(user, request.record, request.record_page)
            self.number = device.srq_slots.take()
            user.response = bytes(MthcaNumberResponse(number=self.number))
        else:
            self.number, self.buffer = device.srq_slots.take(), QueueBuffer(device.regions, pd, ring.end)
            uar, lkey, index, record = device.uar, self.buffer.entry.key, 0, None
            if self.is_memfree:
                index, record = uar.take_record(RecordKind.SRQ, self.number)
                self.record_index = index
            self.queue = MthcaSharedQueue(self.buffer.memory, ring, uar, self.number, record)
        context: ArbelSrqContext | TavorSrqContext
        if self.is_memfree:
            context = ArbelSrqContext(log_size=log2(ring.count), srqn=self.number, record=index)
            context.log_stride = log2(stride) - STRIDE_SHIFT
        else:
            context = TavorSrqContext(wqe_size=stride >> STRIDE_SHIFT)
        context.pd, context.lkey, context.uar = pd, lkey, uar.index
        self.commands.run(HcrOpcode.SW2HW_SRQ, self.number, context)
        device.srqs[self.number] = self

    def query_limit(self) -> int:
        if self.is_memfree:
            return self.commands.query(ArbelSrqContext, HcrOpcode.QUERY_SRQ, self.number).limit
        return self.commands.query(TavorSrqContext, HcrOpcode.QUERY_SRQ, self.number).limit

    def post_receive(self, *requests: ReceiveRequest) -> None:
        self.queue.post(requests)

    def _arm(self, limit: int) -> None:
        self.commands.run(HcrOpcode.ARM_SRQ, self.number, limit)

    def _destroy(self) -> None:
        self.commands.run(HcrOpcode.HW2SW_SRQ, self.number, op_modifier=NO_OUTPUT)
        del self.device.srqs[self.number]
        self.device.srq_slots.give_back(self.number)
        if self.record_index is not None:
            self.device.uar.records.give_back(self.record_index)
        if self.buffer is not None:
            self.buffer.free()
