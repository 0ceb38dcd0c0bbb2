"""A completion queue (CQ) of the card: a ring in host memory into which it writes one entry (CQE) for each
finished request.

The driver does not read a producer index. Each CQE has an ownership bit instead, which the card clears as its
very last write, so a driver that sees the bit clear also sees the whole entry. In return, the driver reports
its consumer index, by which the card knows that a slot is free again. A CQE names its request by the address
of the work queue element (WQE), and the driver looks the wr_id up.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, final

from softhca.adapters.bus import PAGE_MASK, BusError
from softhca.adapters.infinihost.formats.entries import (
    CQE_OPCODES,
    INDEX_MASK,
    RECEIVE_ERROR,
    SEND_ERROR,
    SYNDROMES,
    Cqe,
    ErrorCqe,
)
from softhca.adapters.infinihost.icm import RecordReader
from softhca.adapters.infinihost.translation import QueuePages
from softhca.native import U64, Buffer, order
from softhca.transport.codes import CompletionFlags, Status
from softhca.transport.queues import CompletionQueue
from softhca.transport.work import Completion

# The card uses a WQE's 32-bit address as the wr_id that transport/ carries. This bit above the address marks
# a request that gets no CQE, because a Tavor driver derives its completion from the error CQE before it.
IMPLIED: Final[U64] = 1 << 32


@final
class CardCq(CompletionQueue):
    """On an Arbel the indexes count up to 32 bits, and the driver keeps the consumer index in `record`. On a
    Tavor they wrap at the queue's size, and the consumer index comes by doorbell.
    """

    def __init__(
        self, uar: int, record: RecordReader | None, deliver_doorbells: Callable[[], object]
    ) -> None:
        CompletionQueue.__init__(self)
        self.uar = uar
        self.record = record
        self.deliver_doorbells = deliver_doorbells
        self.memory: QueuePages | None = None
        self.start: U64 = 0
        self.size = 0
        self.index_mask = 0
        self.producer = 0
        self.consumer = 0
        self.ignores_overrun = False
        self.fault = ""

    def use_buffer(self, memory: QueuePages, start: U64, size: int) -> None:
        unpolled = self.unpolled()
        self.producer &= self.index_mask
        self.consumer = self.producer - unpolled
        self.memory = memory
        self.start = start
        self.size = size
        self.index_mask = size - 1 if self.record is None else INDEX_MASK

    def unpolled(self) -> int:
        return (self.producer - self.consumer) & self.index_mask

    def update_consumer(self) -> int:
        """Learns how far the driver has polled. Returns how many entries are still unpolled."""
        if self.record is None:
            self.deliver_doorbells()
        else:
            self.consumer = self.record.read()
        return self.unpolled()

    def notice_arming(self) -> None:
        self.deliver_doorbells()

    def inspect(self) -> int | None:
        self.notice_arming()
        return self.update_consumer()

    def name_request(self, what: str, wr_id: U64) -> str:
        """The program's wr_id stays in the provider library, so the card never learns it."""
        return what

    def takes(self, completion: Completion) -> bool:
        return not completion.wr_id & IMPLIED

    def store(self, completion: Completion) -> bool:
        capacity: int = min(self.size, self.index_mask)
        if self.unpolled() >= capacity and self.update_consumer() >= capacity and not self.ignores_overrun:
            return False
        address: U64 = self.start + (self.producer & (self.size - 1)) * Cqe.SIZE
        assert self.memory is not None
        try:
            page = self.memory.page(address, Cqe.SIZE)
        except BusError as error:
            self.fault = str(error)
            return False
        write_entry(page, address & PAGE_MASK, completion)
        self.producer = (self.producer + 1) & INDEX_MASK
        return True


def write_entry(page: Buffer, at: int, completion: Completion) -> None:
    is_send: bool = not completion.is_receive()
    has_immediate: bool = completion.flags & CompletionFlags.WITH_IMM != 0
    page.clear(at, Cqe.hardware_owns.offset)
    page.put(at, Cqe.qpn, completion.qpn)
    page.put(at, Cqe.wqe_address, completion.wr_id)
    if completion.status is Status.SUCCESS:
        page.put(at, Cqe.byte_count, completion.byte_len)
        page.put(at, Cqe.opcode, CQE_OPCODES[completion.opcode][has_immediate])
    else:
        page.put(at, ErrorCqe.syndrome, SYNDROMES[completion.status])
        page.put(at, Cqe.opcode, SEND_ERROR if is_send else RECEIVE_ERROR)
    if completion.status is Status.SUCCESS and not is_send:
        page.put(at, Cqe.source_qp, completion.source_qp)
        page.put(at, Cqe.sl, completion.sl)
        page.put(at, Cqe.has_grh, completion.flags & CompletionFlags.GRH != 0)
        page.put(at, Cqe.dlid_path_bits, completion.dlid_path_bits)
        page.put(at, Cqe.slid, completion.slid)
        if has_immediate:
            page.put(at, Cqe.immediate, completion.immediate)
        else:
            page.put(at, Cqe.pkey_index, completion.pkey_index)
    page.put(at, Cqe.is_send, is_send)
    order()
    page.put(at, Cqe.hardware_owns, 0)
