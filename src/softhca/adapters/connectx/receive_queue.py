"""A ConnectX's receive queues. Each work queue element (WQE) is a scatter list of a fixed size.

The doorbell record counts the WQEs that have been posted. A QP's own queue is a ring. A shared receive queue
(SRQ) is a linked list, because its messages come from several QPs and can complete in any order, and the
program posts a WQE again as soon as it is free.
"""

from __future__ import annotations

from typing import Final, final

from softhca.adapters.connectx.formats import (
    COUNTER_MASK,
    END_OF_LIST,
    LinkSegment,
    PointerSegment,
    QueueRecord,
)
from softhca.adapters.connectx.send_queue import read_pointer
from softhca.native import Buffer, order
from softhca.transport.queues import ReceiveQueue
from softhca.transport.work import Wqe
from softhca.verbs.queue_memory import QueueMemory

LOADED_AT_ONCE: Final = 16  # Loading a queue that is copied takes a system call.


@final
class ReceiveWorkQueue(ReceiveQueue):
    """`count` WQEs of `wqe_size` bytes at `offset` of `memory`. Both numbers are powers of two."""

    def __init__(
        self,
        pd: int,
        is_shared: bool,
        memory: QueueMemory,
        offset: int,
        count: int,
        wqe_size: int,
        record: QueueMemory,
    ) -> None:
        ReceiveQueue.__init__(self, pd, is_shared)
        self.memory = memory
        self.offset = offset
        self.count = count
        self.wqe_size = wqe_size
        self.record = record
        self.header_size: int = LinkSegment.SIZE if is_shared else 0  # The scatter list follows the header.
        self.is_linked = is_shared  # An SRQ can be a ring too, but only through DevX.
        self.index = 0  # of the next WQE
        self.counter = 0  # So many WQEs have been fetched, in 16 bits.
        self.ready = 0  # At least so many further WQEs are posted.
        self.loaded = 0  # So many of those are loaded, if they follow each other in memory.

    def reset(self) -> None:
        """The program sets its counter in the record back to 0 too."""
        self.index = self.counter = self.ready = self.loaded = 0

    def posted(self) -> int:
        if self.count and self.record.load(0, QueueRecord.SIZE):
            self.ready = (self.record.buffer.get(0, QueueRecord.receives) - self.counter) & COUNTER_MASK
            order()
        return self.ready

    def fetch(self) -> Wqe | None:
        if not self.ready and not self.posted():
            return None
        start: int = self.offset + self.index * self.wqe_size
        if not self.loaded:
            count: int = min(self.ready, self.count - self.index, LOADED_AT_ONCE)
            if not self.memory.load(start, count * self.wqe_size):
                return None
            self.loaded = count
        queue: Buffer = self.memory.buffer
        wqe = Wqe()
        wqe.wr_id = self.index if self.is_linked else self.counter
        at: int = start + self.header_size
        while at < start + self.wqe_size:
            lkey: int = queue.get(at, PointerSegment.lkey)
            if lkey == END_OF_LIST:
                break
            read_pointer(wqe, queue, at, lkey)
            at += PointerSegment.SIZE
        following: int = queue.get(start, LinkSegment.next_index) if self.is_linked else self.index + 1
        self.loaded = self.loaded - 1 if following == self.index + 1 else 0
        self.index = following & (self.count - 1)
        self.counter = (self.counter + 1) & COUNTER_MASK
        self.ready -= 1
        return wqe

    def peek_all(self) -> list[Wqe]:
        index, counter = self.index, self.counter
        fetched = [self.fetch() for _ in range(min(self.posted(), self.count))]
        self.index, self.counter = index, counter
        self.ready = self.loaded = 0
        return [wqe for wqe in fetched if wqe is not None]
