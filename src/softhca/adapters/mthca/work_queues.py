"""Posting to the work queues of kernel users, as the provider does it for a program.

To post a send, the driver writes a work queue element (WQE) into the ring, links the previous WQE to it, and
rings the send doorbell. To post a receive on a Tavor, it rings a doorbell too. On an Arbel it only raises a
counter in a doorbell record, which the card reads when a message arrives. The card never sees a request's
wr_id: the driver keeps it, under the WQE's address.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from errno import ENOMEM

from softhca.adapters.infinihost.formats.contexts import STRIDE_SHIFT
from softhca.adapters.infinihost.formats.entries import COUNTER_MASK, WQE_SHIFT, Control
from softhca.adapters.infinihost.formats.registers import (
    RECEIVE_DOORBELL,
    SEND_DOORBELL,
    ArbelSendDoorbell,
    DoorbellRecord,
    ReceiveDoorbell,
    SendDoorbell,
    TavorSendDoorbell,
)
from softhca.adapters.mthca.geometry import WqeRing
from softhca.adapters.mthca.uar import Uar
from softhca.adapters.mthca.wqes import data_segments, scatter_list
from softhca.native import Buffer
from softhca.verbs.errors import VerbError
from softhca.verbs.requests import ReceiveRequest

MAX_CHAIN = 255
LINK_SIZE = Control.signaled.offset


@dataclass(frozen=True)
class SendDescriptor:
    """A send WQE without its link."""

    wr_id: int
    opcode: int
    fence: bool
    data: bytes


class MthcaWorkQueue:
    """`record` is the doorbell record in mem-free mode, and None in Tavor mode."""

    def __init__(
        self, memory: Buffer, ring: WqeRing, uar: Uar, number: int, record: DoorbellRecord | None
    ) -> None:
        self.memory, self.ring, self.uar, self.number, self.record = memory, ring, uar, number, record
        self.wr_ids: dict[int, int] = {}
        self.reset()

    def reset(self) -> None:
        self.head = self.tail = 0
        if self.record is not None:
            self.record.counter = 0

    def control(self, position: int) -> Control:
        return Control.at(self.memory, self.ring.address(position))

    def check_room(self) -> None:
        if self.head - self.tail >= self.ring.count:
            raise VerbError(ENOMEM, f"the queue is full, with {self.ring.count} requests")

    def finish(self, address: int) -> int:
        """Frees a WQE, and the unsignalled ones before it. Returns its wr_id."""
        index = (address - self.ring.start) // self.ring.stride
        self.tail += (index - self.tail) % self.ring.count + 1
        return self.wr_ids[address]

    def chained_after(self, address: int) -> int | None:
        control = Control.at(self.memory, address)
        return control.next_wqe << WQE_SHIFT if control.next_size and not control.next_has_doorbell else None


class MthcaSendQueue(MthcaWorkQueue):
    def post(self, descriptors: Iterable[SendDescriptor]) -> None:
        """If a request is refused, the requests before it are still posted."""
        chain: list[SendDescriptor] = []
        try:
            for descriptor in descriptors:
                self.write(descriptor, starts_chain=not chain)
                chain.append(descriptor)
                if len(chain) == MAX_CHAIN:
                    self.ring_for(chain)
                    chain = []
        finally:
            if chain:
                self.ring_for(chain)

    def write(self, descriptor: SendDescriptor, starts_chain: bool) -> None:
        self.check_room()
        address = self.ring.address(self.head)
        self.memory.write(address, descriptor.data)
        self.wr_ids[address] = descriptor.wr_id
        link = Control(
            next_wqe=address >> WQE_SHIFT, next_opcode=descriptor.opcode, next_fence=descriptor.fence
        )
        link.next_size = len(descriptor.data) >> STRIDE_SHIFT
        link.next_has_doorbell = starts_chain or self.record is not None
        self.control(self.head - 1).copy(0, link, 0, LINK_SIZE)
        self.head += 1

    def ring_for(self, chain: list[SendDescriptor]) -> None:
        first = self.head - len(chain)
        doorbell: SendDoorbell
        if self.record is None:
            doorbell = TavorSendDoorbell(wqe=self.ring.address(first) >> WQE_SHIFT)
        else:
            self.record.counter = self.head & COUNTER_MASK
            doorbell = ArbelSendDoorbell(count=len(chain), counter=first & COUNTER_MASK)
        doorbell.opcode, doorbell.fence, doorbell.qpn = chain[0].opcode, chain[0].fence, self.number
        doorbell.wqe_size = len(chain[0].data) >> STRIDE_SHIFT
        self.uar.ring(SEND_DOORBELL, doorbell)


class MthcaReceiveQueue(MthcaWorkQueue):
    def post(self, requests: Iterable[ReceiveRequest]) -> None:
        for request in requests:
            self.check_room()
            address = self.ring.address(self.head)
            if self.record is None:
                data = data_segments(request.segments, self.ring.max_sge)
            else:
                data = scatter_list(request.segments, self.ring.max_sge, self.ring.stride - Control.SIZE)
            self.memory.write(address + Control.SIZE, data)
            self.publish(address, request.wr_id, Control.SIZE + len(data) >> STRIDE_SHIFT)

    def publish(self, address: int, wr_id: int, size: int) -> None:
        """Tells the card of one new WQE. On a Tavor each gets its own doorbell, so it needs no link."""
        self.wr_ids[address] = wr_id
        self.head += 1
        if self.record is None:
            doorbell = ReceiveDoorbell(wqe=address >> WQE_SHIFT, wqe_size=size, number=self.number, count=1)
            self.uar.ring(RECEIVE_DOORBELL, doorbell)
        else:
            self.record.counter = self.head & COUNTER_MASK


class MthcaSharedQueue(MthcaReceiveQueue):
    """A shared receive queue. Its WQEs complete in any order, so the free ones form a linked list. The last
    free WQE is never posted, because the next one to become free is linked to it.
    """

    def reset(self) -> None:
        super().reset()
        self.free = deque([self.ring.start])
        for address in self.addresses():
            self.finish(address)

    def addresses(self) -> Iterator[int]:
        return map(self.ring.address, range(1, self.ring.count))

    def post(self, requests: Iterable[ReceiveRequest]) -> None:
        for request in requests:
            if len(self.free) == 1:
                raise VerbError(ENOMEM, f"the SRQ is full, with {self.ring.count - 1} requests")
            data = scatter_list(request.segments, self.ring.max_sge, self.ring.stride - Control.SIZE)
            self.memory.write(self.free[0] + Control.SIZE, data)
            self.publish(self.free.popleft(), request.wr_id, 0)

    def finish(self, address: int) -> int:
        Control.at(self.memory, self.free[-1]).next_wqe = address >> WQE_SHIFT
        self.free.append(address)
        return self.wr_ids.pop(address, 0)
