"""Counts the free slots of work queues. shim/slots.h declares the same structures for the shim.

On hardware, the provider library frees a request's slot when the program polls its completion or, for a send,
a later one. A program that posts more than that allows is refused. The rxe provider keeps no such count, and
the adapter learns too late what has been polled. So the shim counts, inside the program's own call to poll:

- Each completion carries a *receipt*, which names its queue pair (QP). The shim reads the receipt and removes
  it.
- A send's receipt says how many sends have finished. The shim moves the send ring's consumer index, which the
  provider takes as the limit of its posts, to one queue's depth beyond those.
- For receives, the shim counts the slots that are taken, and refuses to take more than the adapter allows.
- A QP gets a new *generation* when it is reset or destroyed. The shim drops the completions of an older
  generation, just as Mellanox's providers remove them from the completion queue, and the adapter frees their
  slots at once.

kernel_users.py does the shim's part for kernel users. The counts do not protect the daemon, which trusts only
its own indexes of the rings.
"""

from __future__ import annotations

from typing import Final, final

from softhca.adapters.soft.abi import CompletionRingPlace, QpSlots, ReceiveSlots
from softhca.adapters.soft.rings import ReceiveRing, SendRing
from softhca.native import Buffer, fence
from softhca.transport.context import Queues
from softhca.transport.queues import CompletionQueue
from softhca.transport.work import Completion
from softhca.verbs.user import QUEUE_HANDLES

RECEIVES_START: Final = QUEUE_HANDLES * QpSlots.SIZE
COMPLETIONS_START: Final = RECEIVES_START + 2 * QUEUE_HANDLES * ReceiveSlots.SIZE
COUNT_MASK: Final = (1 << ReceiveSlots.allowed.width) - 1
GENERATIONS: Final = 0xFFFF  # they start at 1, so that zeroed memory matches none


def table_size() -> int:
    return COMPLETIONS_START + QUEUE_HANDLES * CompletionRingPlace.SIZE


@final
class SlotTable:
    """The counts of one user. A program's counts lie in `shared`, where its shim finds them by handle.

    A kernel user has no such table: each of its queues gets a few bytes of its own.
    """

    def __init__(self, shared: Buffer | None) -> None:
        self.shared = shared
        self.generation = 0

    def new_generation(self) -> int:
        self.generation = self.generation % GENERATIONS + 1
        return self.generation

    def qp_slots(self, handle: int) -> Buffer:
        return self.entry(handle * QpSlots.SIZE, QpSlots.SIZE)

    def receive_slots(self, index: int) -> Buffer:
        """The index is the handle of a QP or of a shared receive queue (SRQ)."""
        return self.entry(RECEIVES_START + index * ReceiveSlots.SIZE, ReceiveSlots.SIZE)

    def place_completion_ring(self, handle: int, offset: int) -> None:
        at: int = COMPLETIONS_START + handle % QUEUE_HANDLES * CompletionRingPlace.SIZE
        self.entry(at, CompletionRingPlace.SIZE).put(0, CompletionRingPlace.offset, offset)

    def entry(self, offset: int, size: int) -> Buffer:
        return Buffer(size) if self.shared is None else self.shared.part(offset, size)


def free_all_receives(slots: Buffer, depth: int) -> None:
    slots.put(0, ReceiveSlots.allowed, slots.get(0, ReceiveSlots.taken) + depth)


def allow_more_receives(slots: Buffer, count: int) -> None:
    """The count is negative for an SRQ that shrinks."""
    slots.put(0, ReceiveSlots.allowed, (slots.get(0, ReceiveSlots.allowed) + count) & COUNT_MASK)


@final
class CountedQueues(Queues):
    """The queues of one QP, with the counts of their slots."""

    def __init__(
        self,
        send: SendRing,
        receive: ReceiveRing,
        send_cq: CompletionQueue,
        receive_cq: CompletionQueue,
        table: SlotTable,
    ) -> None:
        Queues.__init__(self, send, receive, send_cq, receive_cq)
        self.send_ring = send
        self.receive_ring = receive
        self.table = table
        self.receives_completed = 0
        # `start_counting` replaces these, once the QP has a handle.
        self.handle = 0
        self.slots: Buffer = Buffer(QpSlots.SIZE)
        self.receive_slots: Buffer = Buffer(ReceiveSlots.SIZE)

    def start_counting(self, handle: int, receive_index: int, receive_slots: Buffer) -> None:
        self.handle = handle
        self.receive_slots = receive_slots
        self.slots = self.table.qp_slots(handle)
        self.slots.put(0, QpSlots.send_ring, self.send_ring.ring.offset)
        self.slots.put(0, QpSlots.send_depth, self.send_ring.depth)
        self.slots.put(0, QpSlots.receive_queue, receive_index)
        self.receives_completed = self.slots.get(0, QpSlots.receives_polled)
        self.reset()

    def add_receipt(self, completion: Completion) -> None:
        completion.qp_handle = self.handle
        completion.generation = self.send_ring.generation
        completion.sends_finished = self.send_ring.finished
        self.receives_completed += completion.is_receive()

    def reset(self) -> None:
        self.send_ring.generation = self.table.new_generation()
        self.slots.put(0, QpSlots.generation, self.send_ring.generation)
        fence()
        Queues.reset(self)
        polled = self.slots.get(0, QpSlots.receives_polled)
        if self.receive_ring.is_shared:
            allow_more_receives(self.receive_slots, self.receives_completed - polled)
        else:
            free_all_receives(self.receive_slots, self.receive_ring.depth)
        self.receives_completed = polled
