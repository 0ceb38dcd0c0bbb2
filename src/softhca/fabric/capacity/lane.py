"""A virtual lane (VL) in one direction of a link: the packets that wait for it, and its credits (IBA 7.9).

A credit stands for 64 bytes of the lane's buffer at the other end. Sending a packet spends credits, and they
come back when the packet has left that buffer. An adapter empties its buffer at once. A switch does so only
when the packet has gone out through its next link.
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
class Lane:
    def __init__(self, number: int, transmitter: Task, scheduler: Scheduler) -> None:
        self.number = number
        self.transmitter = transmitter
        self.scheduler = scheduler
        self.queue: Fifo[QueuedBurst] = Fifo()
        self.size = 0  # The queue holds so many bytes.
        self.credits_spent = 0
        self.head_since = 0  # Since then its first packet has been first.
        self.is_waiting = False  # It has a packet that could go, if it had the credits and the link.
        self.is_deadlocked = False

    def push(self, entry: QueuedBurst) -> None:
        if not self.queue.count:
            self.head_since = entry.queued_at
        self.queue.push(entry)
        self.size += entry.size

    def take(self, packets: int, now: int) -> QueuedBurst:
        """Removes so many packets of the first burst."""
        head: QueuedBurst = self.queue.peek(0)
        self.head_since = now
        self.is_deadlocked = False
        self.size -= head.size
        if packets == head.burst.count:
            self.queue.take()
            return head
        part = head.split(packets)
        self.size += head.size
        return part


@final
class Arrival:
    """The room that a burst takes in the buffer at the end of a lane.

    A switch may queue the burst at several exits, or send it in parts. Each of those counts as a user.
    """

    def __init__(self, lane: Lane, credits_taken: int, complete_at: int, switches: int) -> None:
        self.lane = lane
        self.credits = credits_taken
        self.complete_at = complete_at  # A switch begins to forward a burst before its last byte has come.
        self.switches = switches  # The burst has passed so many before it came here.
        self.users = 1
        lane.credits_spent += credits_taken

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.lane.credits_spent -= self.credits
            if self.lane.queue.count:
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
        if arrival is not None:
            arrival.users += 1

    def split(self, packets: int) -> QueuedBurst:
        """Returns the first packets, and keeps the others."""
        first = QueuedBurst(self.burst.slice(0, packets), self.arrival, self.overhead, self.queued_at)
        self.burst = self.burst.slice(packets, self.burst.count)
        self.size = self.burst.size_on_link(self.overhead)
        return first

    def free_buffer(self) -> None:
        if self.arrival is not None:
            self.arrival.release()
