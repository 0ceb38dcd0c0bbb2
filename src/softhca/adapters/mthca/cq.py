"""Completion queues (CQs), as the driver creates and polls them.

A CQ is a ring of completion queue entries (CQEs), each with an ownership bit. The driver sets every bit to
"hardware" at first. To poll, it reads entries until it meets one that the card still owns, gives them back by
setting their bits again, and tells the card its new consumer index. A program's provider does this by itself,
so `poll` serves only kernel users.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from softhca.adapters.infinihost.formats.commands import NO_OUTPUT, CommandStatus, HcrOpcode
from softhca.adapters.infinihost.formats.contexts import CqContext
from softhca.adapters.infinihost.formats.entries import (
    CQE_OPCODES,
    INDEX_MASK,
    RECEIVE_ERROR,
    SEND_ERROR,
    SYNDROMES,
    Cqe,
    ErrorCqe,
)
from softhca.adapters.infinihost.formats.registers import (
    CQ_DOORBELL,
    ArbelCqCommand,
    CqDoorbell,
    RecordKind,
    TavorCqCommand,
)
from softhca.adapters.mthca.abi import MthcaCreateCq, MthcaNumberResponse, MthcaResizeCq
from softhca.adapters.mthca.context import context_of
from softhca.adapters.mthca.hcr import CommandFailed
from softhca.adapters.mthca.memory import QueueBuffer
from softhca.native import Buffer
from softhca.transport.codes import CompletionFlags, CompletionOpcode, Status
from softhca.transport.work import Completion
from softhca.verbs.errors import invalid
from softhca.verbs.numbers import log2, power_of_two
from softhca.verbs.queues import VerbsCq
from softhca.verbs.user import UserCall

if TYPE_CHECKING:  # The device keeps a table of these objects, and each of them uses the device.
    from softhca.adapters.mthca.device import MthcaDevice

RESIZE = 1  # RESIZE_CQ's opcode modifier
EMPTY_CQE = bytes(Cqe(hardware_owns=1))
STATUSES = {syndrome: status for status, syndrome in SYNDROMES.items()}
# Each key says whether a CQE is for a send, and gives its opcode. Each value has the completion's opcode, and
# says whether it has immediate data.
COMPLETION_OPCODES = {
    (opcode < CompletionOpcode.RECV, code): (
        opcode,
        code != codes[0] or opcode is CompletionOpcode.RECV_RDMA_WITH_IMM,
    )
    for opcode, codes in CQE_OPCODES.items()
    for code in codes
}


def is_send(cqe: Cqe) -> bool:
    return cqe.opcode == SEND_ERROR or (cqe.opcode != RECEIVE_ERROR and bool(cqe.is_send))


def read_completion(cqe: Cqe) -> Completion:
    completion = Completion()
    completion.qpn = cqe.qpn
    if cqe.opcode in (SEND_ERROR, RECEIVE_ERROR):
        completion.status = STATUSES[ErrorCqe.at(cqe).syndrome]
        completion.hide_undefined()
        return completion
    completion.opcode, has_immediate = COMPLETION_OPCODES[is_send(cqe), cqe.opcode]
    completion.flags = has_immediate * CompletionFlags.WITH_IMM | cqe.has_grh * CompletionFlags.GRH
    completion.byte_len, completion.source_qp, completion.slid = cqe.byte_count, cqe.source_qp, cqe.slid
    completion.sl, completion.dlid_path_bits = cqe.sl, cqe.dlid_path_bits
    if has_immediate:
        completion.immediate = cqe.immediate
    else:
        completion.pkey_index = cqe.pkey_index
    return completion


class MthcaCq(VerbsCq):
    device: MthcaDevice

    def __init__(self, device: MthcaDevice, entries: int, user: UserCall | None) -> None:
        super().__init__(device)
        self.commands, self.is_memfree = device.hardware.commands, device.hardware.is_memfree
        self.consumer = 0
        self.buffer: QueueBuffer | None = None
        self.records: list[int] = []
        self.size = power_of_two(entries + 1)
        context = CqContext(is_translated=1, log_size=log2(self.size))
        context.error_eqn = context.completion_eqn = device.events.number
        if user is not None:
            request, owner = user.parse(MthcaCreateCq), context_of(user)
            self.uar, self.memory = owner.uar, owner.use_queue(user, request.lkey)
            context.lkey, context.pd = request.lkey, device.regions.mrs[request.lkey].entry.mpt.pd
            context.consumer_record = owner.use_record(user, request.consumer_record, request.consumer_page)
            context.arm_record = owner.use_record(user, request.arm_record, request.arm_page)
        else:
            self.uar, self.buffer = device.uar, self.new_buffer(self.size)
            self.memory = self.buffer.memory
            context.lkey, context.pd = self.buffer.entry.key, device.driver_pd
        self.number = context.cqn = device.cq_slots.take()
        if user is None and self.is_memfree:
            context.consumer_record, self.consumer_record = self.uar.take_record(
                RecordKind.CQ_CONSUMER, self.number
            )
            context.arm_record, self.arm_record = self.uar.take_record(RecordKind.CQ_ARM, self.number)
            self.records = [context.consumer_record, context.arm_record]
        context.uar = self.uar.index
        self.commands.run(HcrOpcode.SW2HW_CQ, self.number, context)
        self.entries, device.cqs[self.number] = self.size - 1, self
        if user is not None:
            user.response = bytes(MthcaNumberResponse(number=self.number))

    def new_buffer(self, size: int) -> QueueBuffer:
        buffer = QueueBuffer(self.device.regions, self.device.driver_pd, size * Cqe.SIZE)
        buffer.memory.write(0, EMPTY_CQE * size)
        return buffer

    def entry(self, index: int) -> Cqe:
        return Cqe.at(self.memory, index % self.size * Cqe.SIZE)

    def unpolled(self) -> Iterator[Cqe]:
        for index in range(self.consumer, self.consumer + self.size):
            if (cqe := self.entry(index)).hardware_owns:
                return
            yield cqe

    def consume(self, count: int) -> None:
        for index in range(self.consumer, self.consumer + count):
            self.entry(index).hardware_owns = 1
        self.consumer = (self.consumer + count) & INDEX_MASK
        if self.is_memfree:
            self.consumer_record.counter = self.consumer
        elif count:
            self.ring(TavorCqCommand.INCREMENT_CI, count - 1)

    def ring(self, command: int, parameter: int) -> None:
        self.uar.ring(CQ_DOORBELL, CqDoorbell(command=command, cqn=self.number, parameter=parameter))

    def poll(self, count: int) -> list[Completion]:
        completions: list[Completion] = []
        done = 0
        for cqe in self.unpolled():
            while len(completions) < count:
                completions.append(read_completion(cqe))
                following = self.device.qps[cqe.qpn].finish(completions[-1], is_send(cqe), cqe.wqe_address)
                if following is None:
                    done += 1
                    break
                # Tavor writes one error CQE for a whole chain of requests. So the entry stays in the
                # ring, and is rewritten as the flush of the chain's next request.
                cqe.wqe_address, ErrorCqe.at(cqe).syndrome = following, SYNDROMES[Status.WR_FLUSH_ERR]
            else:
                break
        self.consume(done)
        return completions

    def clean(self, qpn: int) -> list[Cqe]:
        """Removes the entries of a queue pair (QP) that is being reset, and returns them."""
        entries = [Cqe.parse(bytes(cqe)) for cqe in self.unpolled()]
        removed = [cqe for cqe in entries if cqe.qpn == qpn]
        for place, cqe in enumerate((cqe for cqe in entries if cqe.qpn != qpn), len(removed)):
            self.entry(self.consumer + place).write(0, cqe)
        self.consume(len(removed))
        return removed

    def count_entries_of(self, qpn: int) -> int:
        """Scans the whole ring, because the driver does not know the consumer index of a program's CQ."""
        slots = (
            Cqe.at(self.memory, at) for at in range(0, min(self.size * Cqe.SIZE, self.memory.size), Cqe.SIZE)
        )
        return sum(cqe.qpn == qpn and not cqe.hardware_owns for cqe in slots)

    def request_notification(self, solicited_only: bool = False) -> None:
        if self.is_memfree:
            self.arm_record.counter = self.consumer
            self.ring(ArbelCqCommand.ARM_SOLICITED if solicited_only else ArbelCqCommand.ARM, self.consumer)
        else:
            self.ring(TavorCqCommand.ARM_SOLICITED if solicited_only else TavorCqCommand.ARM, INDEX_MASK)

    def run_resize(self, size: int, lkey: int) -> None:
        try:
            self.commands.run(
                HcrOpcode.RESIZE_CQ, self.number, CqContext(log_size=log2(size), lkey=lkey), RESIZE
            )
        except CommandFailed as failure:
            if failure.status is CommandStatus.BAD_SIZE:
                raise invalid(f"the CQ holds more than {size - 1} entries") from None
            raise

    def _resize(self, entries: int, user: UserCall | None) -> None:
        size = power_of_two(entries + 1)
        if user is not None:
            lkey = user.parse(MthcaResizeCq).lkey
            memory = context_of(user).use_queue(user, lkey)
            self.run_resize(size, lkey)
        else:
            memory = self.move_entries(size)
        self.memory, self.size, self.entries = memory, size, size - 1

    def move_entries(self, size: int) -> Buffer:
        """Gives the card a new buffer, and copies the unpolled entries into it."""
        assert self.buffer is not None
        new = self.new_buffer(size)
        try:
            self.run_resize(size, new.entry.key)
        except Exception:
            new.free()
            raise
        entries = list(self.unpolled())
        if not self.is_memfree:  # the card keeps its producer index modulo the old size
            self.consumer = ((self.consumer + len(entries)) % self.size - len(entries)) & INDEX_MASK
        for index, cqe in enumerate(entries, self.consumer):
            new.memory.write(index % size * Cqe.SIZE, cqe)
        self.buffer.free()
        self.buffer = new
        return new.memory

    def _destroy(self) -> None:
        self.commands.run(HcrOpcode.HW2SW_CQ, self.number, op_modifier=NO_OUTPUT)
        del self.device.cqs[self.number]
        self.device.cq_slots.give_back(self.number)
        for record in self.records:
            self.uar.records.give_back(record)
        if self.buffer is not None:
            self.buffer.free()
