"""The card's receive queues and shared receive queues (SRQs).

A receive is a work queue element (WQE) in host memory: a link to the next WQE, followed by a scatter list.
The card fetches one when a message arrives. An Arbel learns how many have been posted from a counter in a
doorbell record. A Tavor is told of each chain of new WQEs by a doorbell.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, final

from softhca.adapters.bus import PAGE_MASK, BusError
from softhca.adapters.infinihost.formats.contexts import STRIDE_SHIFT
from softhca.adapters.infinihost.formats.entries import (
    COUNTER_MASK,
    END_OF_LIST,
    WQE_SHIFT,
    Control,
    DataSegment,
)
from softhca.adapters.infinihost.icm import RecordReader
from softhca.adapters.infinihost.send_queue import WqeChain
from softhca.adapters.infinihost.translation import QueuePages
from softhca.native import U64, order
from softhca.transport.codes import Status
from softhca.transport.queues import ReceiveQueue
from softhca.transport.work import Wqe

ADDRESS_MASK: Final = 0xFFFFFFFF


class CardReceiveQueue(ReceiveQueue):
    def __init__(self, is_shared: bool, memory: QueuePages, base: U64, uar: int) -> None:
        ReceiveQueue.__init__(self, memory.pd, is_shared)
        self.memory = memory
        self.base = base
        self.uar = uar
        self.next_address = 0  # This and the size come from the link in the WQE that was read last.
        self.next_size = 0

    def read(self, address: int, size: int) -> Wqe:
        wqe = Wqe()
        wqe.wr_id = address
        try:
            page = self.memory.page(self.base + address, max(size, Control.SIZE))
        except BusError as error:
            wqe.fail(Status.LOC_PROT_ERR, f"the WQE cannot be read: {error}")
            return wqe
        at = address & PAGE_MASK
        end = at + size
        self.next_address = page.get(at, Control.next_wqe) << WQE_SHIFT
        self.next_size = page.get(at, Control.next_size)
        at += Control.SIZE
        while at < end:
            lkey = page.get(at, DataSegment.lkey)
            length = page.get(at, DataSegment.length)
            if lkey == END_OF_LIST and not length:  # on Tavor, a region can have this key
                break
            wqe.add_sge(page.get64(at, DataSegment.address), length, lkey)
            at += DataSegment.SIZE
        return wqe


@final
class CountedReceives(CardReceiveQueue):
    """An Arbel's queue. A QP's WQEs lie in ring order. An SRQ's are linked, as they complete in any order."""

    def __init__(
        self,
        is_shared: bool,
        memory: QueuePages,
        base: U64,
        uar: int,
        record: RecordReader,
        first: int,
        size: int,
        stride: int,
    ) -> None:
        CardReceiveQueue.__init__(self, is_shared, memory, base, uar)
        self.record = record
        self.first = first
        self.size = size
        self.stride = stride
        self.taken = 0
        self.next_address = first

    def posted(self) -> int:
        count = (self.record.read() - self.taken) & COUNTER_MASK
        order()
        return count if count <= self.size else 0

    def fetch(self) -> Wqe | None:
        if not self.posted():
            return None
        in_ring = (self.first + (self.taken & (self.size - 1)) * self.stride) & ADDRESS_MASK
        self.taken += 1
        return self.read(self.next_address if self.is_shared else in_ring, self.stride)

    def peek_all(self) -> list[Wqe]:
        taken, next_address = self.taken, self.next_address
        fetched = [self.fetch() for _ in range(self.posted())]
        self.taken, self.next_address = taken, next_address
        return [wqe for wqe in fetched if wqe is not None]


@final
class ChainedReceives(CardReceiveQueue):
    """A Tavor's queue. An SRQ's WQEs all have `fixed_size`. A QP's get their size from the link to them."""

    def __init__(
        self,
        memory: QueuePages,
        base: U64,
        uar: int,
        fixed_size: int,
        depth: int,
        deliver: Callable[[], object],
    ) -> None:
        CardReceiveQueue.__init__(self, fixed_size != 0, memory, base, uar)
        self.fixed_size = fixed_size
        self.depth = depth
        self.deliver_doorbells = deliver
        self.chains: list[WqeChain] = []
        self.count = 0

    def add(self, chain: WqeChain) -> bool:
        if self.count + chain.count > self.depth:
            return False
        self.chains.append(chain)
        self.count += chain.count
        return True

    def posted(self) -> int:
        self.deliver_doorbells()
        return self.count

    def fetch(self) -> Wqe | None:
        if not self.count and not self.posted():
            return None
        chain: WqeChain = self.chains[0]
        wqe = self.read(chain.address, (self.fixed_size or chain.size) << STRIDE_SHIFT)
        chain.address = self.next_address
        chain.size = self.next_size
        chain.count -= 1
        self.count -= 1
        if not chain.count:
            del self.chains[0]
        return wqe

    def peek_all(self) -> list[Wqe]:
        chain: WqeChain
        wqes: list[Wqe] = []
        self.deliver_doorbells()
        for chain in self.chains:
            address, size = chain.address, chain.size
            for _ in range(chain.count):
                wqes.append(self.read(address, (self.fixed_size or size) << STRIDE_SHIFT))
                address, size = self.next_address, self.next_size
        return wqes

    def reset(self) -> None:
        self.chains = []
        self.count = 0
