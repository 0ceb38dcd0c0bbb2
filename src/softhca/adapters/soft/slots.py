"""When a slot of a program's work queue is free again. shim/slots.h is the other half.

On hardware, the provider library frees a request's slot when the program polls its completion or, for a send,
a later one. A program that posts more than that allows is refused. The rxe provider keeps no such count, and
we learn too late what has been polled. So the shim counts, inside the program's own call to poll:

- Each completion carries a *receipt*, which names its QP. The shim reads it and takes it out.
- A send's receipt says how many sends have finished. The shim moves the send ring's consumer index, which the
  provider takes as the limit of its posts, to one queue's depth beyond those.
- For receives the shim counts the slots that are taken, and refuses to take more than we allow.
- A QP gets a new *generation* when it is reset or destroyed. The shim drops completions of an older one, as
  Mellanox's providers take them out of the CQ, and we free their slots at once.

Nothing here protects the daemon, which trusts only its own indexes of the rings.
"""

from __future__ import annotations

from typing import Final

from softhca.adapters.soft.abi import QpSlots, ReceiveSlots
from softhca.adapters.soft.rings import SendRing
from softhca.native import Buffer, fence
from softhca.transport.context import Queues
from softhca.transport.queues import CompletionQueue, ReceiveQueue
from softhca.transport.work import Completion
from softhca.verbs.user import QUEUE_HANDLES

RECEIVES_START: Final = QUEUE_HANDLES * QpSlots.SIZE
COUNT_MASK: Final = (1 << ReceiveSlots.allowed.width) - 1
GENERATIONS: Final = 0xFFFF  # they start at 1, so that zeroed memory matches none


def table_size() -> int:
    return RECEIVES_START + 2 * QUEUE_HANDLES * ReceiveSlots.SIZE


class SlotTable:
    """The counts of one open device. Receive queues are indexed by QP handle, and SRQs come after those."""

    def __init__(self, memory: Buffer) -> None:
        self.memory = memory
        self.generation = 0

    def new_generation(self) -> int:
        self.generation = self.generation % GENERATIONS + 1
        return self.generation

    def empty_receives(self, queue: int, depth: int) -> None:
        at = RECEIVES_START + queue * ReceiveSlots.SIZE
        self.memory.put(at, ReceiveSlots.allowed, self.memory.get(at, ReceiveSlots.taken) + depth)

    def allow_more_receives(self, queue: int, count: int) -> None:
        """The count is negative for an SRQ that shrinks."""
        at = RECEIVES_START + queue * ReceiveSlots.SIZE
        allowed = self.memory.get(at, ReceiveSlots.allowed) + count
        self.memory.put(at, ReceiveSlots.allowed, allowed & COUNT_MASK)


class CountedQueues(Queues):
    """The queues of a program's QP."""

    def __init__(
        self,
        send: SendRing,
        receive: ReceiveQueue,
        send_cq: CompletionQueue,
        receive_cq: CompletionQueue,
        table: SlotTable,
        receive_depth: int,
    ) -> None:
        Queues.__init__(self, send, receive, send_cq, receive_cq)
        self.send_ring = send
        self.table = table
        self.receive_depth = receive_depth
        self.handle = 0
        self.receive_index = 0
        self.receives_completed = 0

    def start_counting(self, handle: int, receive_index: int) -> None:
        self.handle = handle
        self.receive_index = receive_index
        memory, at = self.table.memory, handle * QpSlots.SIZE
        memory.put(at, QpSlots.send_ring, self.send_ring.ring.offset)
        memory.put(at, QpSlots.send_depth, self.send_ring.depth)
        memory.put(at, QpSlots.receive_queue, receive_index)
        self.receives_completed = memory.get(at, QpSlots.receives_polled)
        self.reset()

    def add_receipt(self, completion: Completion) -> None:
        completion.qp_handle = self.handle
        completion.generation = self.send_ring.generation
        completion.sends_finished = self.send_ring.finished
        self.receives_completed += completion.is_receive()

    def reset(self) -> None:
        memory, at = self.table.memory, self.handle * QpSlots.SIZE
        self.send_ring.generation = self.table.new_generation()
        memory.put(at, QpSlots.generation, self.send_ring.generation)
        fence()
        Queues.reset(self)
        polled = memory.get(at, QpSlots.receives_polled)
        if self.receive.is_shared:
            self.table.allow_more_receives(self.receive_index, self.receives_completed - polled)
        else:
            self.table.empty_receives(self.receive_index, self.receive_depth)
        self.receives_completed = polled
