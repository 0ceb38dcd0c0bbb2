"""How an adapter shares one lane of its port between its queue pairs (QPs).

An adapter reads a message from memory only when its link can take it, so no packets pile up. Here a QP's
requester or responder asks before it makes packets. If the lane is full, the QPs wait in a row, and each in
its turn may make one burst's worth.

A QP's path can also name a *static rate*, which keeps a fast port from flooding a slower one (IBA 9.11). The
QP then pauses after each burst, and the other QPs use the link meanwhile.
"""

from __future__ import annotations

from typing import Final, final

from softhca.fabric.capacity.clock import LinkClock
from softhca.fabric.capacity.lane import Lane
from softhca.fabric.capacity.timing import PICOSECONDS, LinkTiming, burst_size_for
from softhca.native import Fifo
from softhca.scheduler import Task
from softhca.wire.backlog import Backlog
from softhca.wire.burst import packets_for
from softhca.wire.headers import ICRC_SIZE, Bth, Lrh

LEAST_HEADERS: Final[int] = Lrh.SIZE + Bth.SIZE + ICRC_SIZE


@final
class Sender(Task):
    """Stands for a requester or a responder. As a task, it runs when the pause of its static rate is over."""

    def __init__(self, task: Task) -> None:
        Task.__init__(self)
        self.task = task
        self.waits_for: SenderQueue | None = None
        self.backlog: Backlog | None = None  # It is that of the peer whose responses are held back.
        self.paused_until = 0

    def begin_wait(self, queue: SenderQueue, backlog: Backlog | None) -> None:
        self.waits_for = queue
        self.backlog = backlog
        if backlog is not None:
            backlog.responses += 1

    def end_wait(self) -> None:
        if self.backlog is not None:
            self.backlog.responses -= 1
        self.waits_for = None
        self.backlog = None

    def run(self) -> None:
        if self.waits_for is not None:
            self.waits_for.add(self)


@final
class SenderQueue(Task):
    """As a task, it gives the next sender its turn."""

    def __init__(self, lane: Lane, clock: LinkClock, burst_size: int) -> None:
        Task.__init__(self)
        self.lane = lane
        self.clock = clock
        self.burst_size = burst_size
        self.waiting: Fifo[Sender] = Fifo()
        self.current: Sender | None = None
        self.bytes_left = burst_size  # So much more may be made before the transmitter next runs.

    def admits(self, sender: Sender) -> bool:
        is_free: bool = not self.waiting.count and self.lane.size < self.burst_size
        return self.bytes_left > 0 and (sender is self.current or is_free)

    def add(self, sender: Sender) -> None:
        self.waiting.push(sender)
        self.clock.scheduler.soon(self.lane.transmitter)

    def offer_turn(self, burst_size: int) -> None:
        """The transmitter calls this each time that it has run."""
        self.burst_size = self.bytes_left = burst_size
        if self.waiting.count and self.lane.size < burst_size:
            self.clock.run_sender(self)

    def run(self) -> None:
        self.clock.scheduler.soon(self.lane.transmitter)
        while self.waiting.count and self.lane.size < self.burst_size:
            sender: Sender = self.waiting.take()
            if sender.waits_for is not None:  # Otherwise its QP has been reset or destroyed.
                sender.end_wait()
                self.current, self.bytes_left = sender, self.burst_size
                self.clock.scheduler.perform(sender.task)
                self.current = None
                return


@final
class Senders:
    """All senders of one port."""

    def __init__(self, clock: LinkClock, timing: LinkTiming) -> None:
        self.clock = clock
        self.timing = timing
        self.by_task: dict[Task, Sender] = {}
        self.queues: dict[Lane, SenderQueue] = {}

    def grant(
        self, task: Task, lane: Lane, length: int, mtu: int, static_rate: int, backlog: Backlog | None
    ) -> int:
        """How many packets of `length` bytes a task may make now. If none, it runs again when it may."""
        sender: Sender | None = self.by_task.get(task)
        if sender is None:
            sender = self.by_task[task] = Sender(task)
        queue: SenderQueue | None = self.queues.get(lane)
        if queue is None:
            queue = self.queues[lane] = SenderQueue(lane, self.clock, self.timing.burst_size)
        if sender.waits_for is not None:
            return 0
        now = self.clock.now()
        if sender.paused_until > now or not queue.admits(sender):
            sender.begin_wait(queue, backlog)
            if sender.paused_until > now:
                self.clock.run_at(sender.paused_until, sender)
            else:
                queue.add(sender)
            return 0
        static_byte_time = self.timing.static_byte_time(static_rate)
        allowed = min(queue.bytes_left, burst_size_for(static_byte_time))
        packets = min(packets_for(length, mtu), max(allowed // mtu, 1))
        size = min(length, packets * mtu) + packets * (LEAST_HEADERS + self.timing.overhead)
        queue.bytes_left -= size
        # A sender that had to wait for its turn may make up for that time, by at most one burst.
        made_up: int = queue.burst_size * static_byte_time // PICOSECONDS if sender is queue.current else 0
        began = max(sender.paused_until, now - made_up)
        sender.paused_until = began + size * static_byte_time // PICOSECONDS
        self.clock.scheduler.soon(lane.transmitter)
        return packets

    def offer_turns(self) -> None:
        queue: SenderQueue
        for queue in self.queues.values():
            queue.offer_turn(self.timing.burst_size)

    def forget(self, task: Task) -> None:
        sender: Sender | None = self.by_task.pop(task, None)
        if sender is not None:
            sender.end_wait()

    def release_all(self) -> None:
        """The port no longer holds anyone back."""
        sender: Sender
        for sender in self.by_task.values():
            if sender.waits_for is not None:
                sender.end_wait()
                self.clock.scheduler.later(sender.task)
