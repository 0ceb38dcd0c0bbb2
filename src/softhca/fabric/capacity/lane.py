"""A virtual lane (VL) in one direction of a link: the packets that wait for it, and its credits (IBA 7.9).

A credit stands for 64 bytes of the lane's buffer at the other end. Sending a packet spends credits, and they
come back when the packet has left that buffer. An adapter empties its buffer at once. A switch does so only
when the packet has gone out through its next link.

Packets that have come into a switch through different ports may all want the same lane of one exit. They wait
in one queue for each entry, and the lane takes equally many bytes from each.
"""

from __future__ import annotations

from typing import Final, final

from softhca.native import Fifo
from softhca.scheduler import Scheduler, Task
from softhca.wire.burst import Burst

CREDIT_SIZE: Final = 64
BUFFER_CREDITS: Final = (128 * 1024) // CREDIT_SIZE


def credits_for(size: int) -> int:
    return (size + CREDIT_SIZE - 1) // CREDIT_SIZE


@final
class InputQueue:
    def __init__(self) -> None:
        self.bursts: Fifo[QueuedBurst] = Fifo()
        self.bytes_served = 0

    def first(self) -> QueuedBurst:
        return self.bursts.peek(0)


@final
class Lane:
    def __init__(self, number: int, transmitter: Task, scheduler: Scheduler) -> None:
        self.number = number
        self.transmitter = transmitter
        self.scheduler = scheduler
        self.inputs: dict[Lane | None, InputQueue] = {}  # None stands for the node's own packets.
        self.filled: list[InputQueue] = []
        self.size = 0  # The queues hold so many bytes.
        self.bytes_served = 0  # A queue that has been empty goes on from here, so it has nothing to make up.
        self.credits_spent = 0
        self.head_since = 0  # Since then it has had packets, and has sent none.
        self.is_waiting = False  # It has a packet that could go, if it had the credits and the link.
        self.is_deadlocked = False

    def push(self, entry: QueuedBurst) -> None:
        source: Lane | None = None if entry.arrival is None else entry.arrival.lane
        queue: InputQueue | None = self.inputs.get(source)
        if queue is None:
            queue = self.inputs[source] = InputQueue()
        if not self.size:
            self.head_since = entry.queued_at
        if not queue.bursts.count:
            queue.bytes_served = max(queue.bytes_served, self.bytes_served)
            self.filled.append(queue)
        queue.bursts.push(entry)
        self.size += entry.size

    def next_input(self, now: int) -> InputQueue:
        """The least served queue whose burst is ready, or else the one whose burst will be ready first."""
        queue: InputQueue
        best: InputQueue = self.filled[0]
        for queue in self.filled:
            lead: int = max(best.first().ready_at, now) - max(queue.first().ready_at, now)
            if lead > 0 or (lead == 0 and queue.bytes_served < best.bytes_served):
                best = queue
        return best

    def oldest_input(self) -> InputQueue:
        queue: InputQueue
        oldest: InputQueue = self.filled[0]
        for queue in self.filled:
            if queue.first().queued_at < oldest.first().queued_at:
                oldest = queue
        return oldest

    def take(self, queue: InputQueue, packets: int, now: int) -> QueuedBurst:
        """Removes so many packets of a queue's first burst."""
        entry = queue.first()
        if packets < entry.burst.count:
            entry = entry.split(packets)
        else:
            queue.bursts.take()
        if not queue.bursts.count:
            self.filled.remove(queue)
        self.size -= entry.size
        self.head_since = now
        self.is_deadlocked = False
        self.bytes_served = max(self.bytes_served, queue.bytes_served)
        queue.bytes_served += entry.size
        return entry

    def entries(self) -> list[QueuedBurst]:
        return [entry for queue in self.filled for entry in queue.bursts]


@final
class Arrival:
    """The room that a burst takes in the buffer at the end of a lane.

    A switch may queue the burst at several exits, or send it in parts. Each of those counts as a user.
    """

    def __init__(self, lane: Lane, credits_taken: int, complete_at: int, hops_left: int) -> None:
        self.lane = lane
        self.credits = credits_taken
        self.complete_at = complete_at  # A switch begins to forward a burst before its last byte has come.
        self.hops_left = hops_left  # So many more switches may forward the burst, unless it is in a loop.
        self.users = 1
        lane.credits_spent += credits_taken

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.lane.credits_spent -= self.credits
            if self.lane.size:
                self.lane.scheduler.soon(self.lane.transmitter)


@final
class QueuedBurst:
    """`arrival` is None if the burst begins its way at this node. `overhead` is in bytes for each packet."""

    def __init__(self, burst: Burst, arrival: Arrival | None, overhead: int, now: int) -> None:
        self.burst = burst
        self.arrival = arrival
        self.overhead = overhead
        self.size: int = burst.size_on_link(overhead)
        self.queued_at = now
        self.ready_at = now
        if arrival is not None:
            arrival.users += 1

    def split(self, packets: int) -> QueuedBurst:
        """Returns the first packets, and keeps the others."""
        first = QueuedBurst(self.burst.slice(0, packets), self.arrival, self.overhead, self.queued_at)
        self.burst = self.burst.slice(packets, self.burst.count)
        self.size -= first.size
        return first

    def free_buffer(self) -> None:
        if self.arrival is not None:
            self.arrival.release()
