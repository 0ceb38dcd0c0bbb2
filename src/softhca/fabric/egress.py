"""A port's egress: the one way from a port onto its link.

A sound link here has no speed limit, so the egress hands each burst to the link in a plain call. When it has
more to do, a burst passes these steps in order:

1. Captures see it.
2. An impairment, which is a faulty cable, may drop, corrupt, duplicate or reorder its packets.
3. If links have a capacity, it waits in the transmitter for its turn and its credits (see capacity/).
4. It waits for as long as the link's delay requires.

Senders ask the egress's transmitter and its pacer before they make packets, so nothing piles up.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Final, final

from softhca.fabric.capacity.lane import Arrival
from softhca.fabric.capacity.transmitter import Transmitter
from softhca.fabric.counters import Loss
from softhca.fabric.pacing import Pacer
from softhca.fabric.port_states import PortState
from softhca.scheduler import Scheduler, Task, Timer
from softhca.wire.burst import Burst
from softhca.wire.headers import PERMISSIVE_LID, WORD_SIZE

if TYPE_CHECKING:  # A port owns its egress, and the egress needs the port's link and counters.
    from softhca.fabric.link import Link
    from softhca.fabric.port import Port

MAX_QUEUED_WORDS: Final = (64 << 20) // WORD_SIZE

Watcher = Callable[[Burst], None]


@final
class Egress:
    def __init__(self, port: Port) -> None:
        self.port = port
        self.link_watchers: tuple[Watcher, ...] = ()
        # These see only packets that start here, so that watching all ports shows each packet once.
        self.source_watchers: tuple[Watcher, ...] = ()
        self.impairment: Watcher | None = None  # It calls `enqueue` with the packets that it lets through.
        self.transmitter: Transmitter | None = None
        self.delay_line: DelayLine | None = None
        self.pacer: Pacer | None = None
        self.words_sent = 0  # Unlike PortXmitData, no program clears this, and no fault raises it.
        self.waited = 0  # The nanoseconds behind PortXmitWait. Unlike that counter, nobody clears them.
        self.lane_waits: dict[int, int] = {}  # The ticks for which each VL had a packet, and was not sending.
        self.lane_discards: dict[int, int] = {}  # The packets of each VL that have waited too long.

    def send(self, burst: Burst, link: Link, entry: int) -> None:
        """The link is up. A packet that is neither impaired nor held crosses it at once."""
        if self.source_watchers or self.link_watchers or self.transmitter is not None:
            burst = self.port.put_on_lane(burst, entry)
            self.show(burst)
        if self.impairment is not None:
            self.impairment(burst)
        elif self.transmitter is not None or self.delay_line is not None:
            self.enqueue(burst)
        else:
            link.carry(burst, link.far if self.port is link.near else link.near)

    def enqueue(self, burst: Burst) -> None:
        if self.transmitter is None:
            self.propagate(burst, None)
        else:
            self.transmitter.add(burst)

    def propagate(self, burst: Burst, arrival: Arrival | None) -> None:
        if self.delay_line is None:
            self.hand_over(burst, arrival)
        else:
            self.delay_line.add(burst, arrival)

    def hand_over(self, burst: Burst, arrival: Arrival | None) -> None:
        """A switch that queues the burst finds `arrival` in its node, and keeps that room in its buffer."""
        port = self.port
        if port.link is None or port.state is PortState.DOWN:
            port.node.drop(burst, f"{port} is DOWN")
        else:
            peer: Port = port.link.across(port)
            peer.node.arrival = arrival
            try:
                port.link.carry(burst, peer)
            finally:
                peer.node.arrival = None
        if arrival is not None:
            arrival.release()

    # Captures

    def show(self, burst: Burst) -> None:
        # A switch is the source of its own packets, and sends a directed route SMP anew at each hop.
        own: Port | None = self.port.node.ports.get(0)
        if own is None or burst.slid == PERMISSIVE_LID or own.has_lid(burst.slid):
            self.show_at_source(burst)
        for watch in self.link_watchers:
            watch(burst)

    def show_at_source(self, burst: Burst) -> None:
        """This is also called for packets that no link of the fabric carries: loopback, or from outside."""
        for watch in self.source_watchers:
            watch(burst)

    def watch(self, watcher: Watcher, only_as_source: bool) -> None:
        if only_as_source:
            self.source_watchers += (watcher,)
        else:
            self.link_watchers += (watcher,)

    def unwatch(self, watcher: Watcher) -> None:
        self.source_watchers = tuple([one for one in self.source_watchers if one != watcher])
        self.link_watchers = tuple([one for one in self.link_watchers if one != watcher])

    # A long link

    def delay(self) -> int:
        return 0 if self.delay_line is None else self.delay_line.delay

    def set_delay(self, delay: int, scheduler: Scheduler) -> None:
        if self.delay_line is None:
            self.delay_line = DelayLine(self, scheduler)
        self.delay_line.delay = delay

    def remove_delay(self) -> None:
        """What is still on its way arrives at once."""
        line = self.delay_line
        self.delay_line = None
        if line is not None:
            line.send_due(True)

    # Holding senders back

    def pace(self, lid: int, scheduler: Scheduler) -> Pacer:
        """Names a destination that has no flow control, and so loses what it cannot take."""
        if self.pacer is None:
            self.pacer = Pacer(scheduler)
        self.pacer.lids.add(lid)
        return self.pacer

    def is_paced(self, dlid: int) -> bool:
        return self.pacer is not None and dlid in self.pacer.lids

    def time_waited(self) -> int:
        """A transmitter counts its waiting only when it runs, and a blocked one may not run for long."""
        if self.transmitter is not None and self.transmitter.is_blocked:
            self.transmitter.count_waiting(self.transmitter.clock.now())
        return self.waited

    def forget(self, senders: tuple[Task, ...]) -> None:
        """These senders no longer want the turn that they were promised."""
        if self.transmitter is not None:
            for sender in senders:
                self.transmitter.senders.forget(sender)
        if self.pacer is not None:
            self.pacer.forget(senders)


@final
class DelayLine:
    """Holds each burst until the link's delay has passed."""

    def __init__(self, egress: Egress, scheduler: Scheduler) -> None:
        self.egress = egress
        self.scheduler = scheduler
        self.delay = 0
        # Each begins with the times at which it has come, and at which it goes on.
        self.entries: deque[tuple[int, int, Burst, Arrival | None]] = deque()
        self.words = 0
        self.timer = Timer(scheduler, self.on_timer)

    def add(self, burst: Burst, arrival: Arrival | None) -> None:
        if not (self.delay or self.entries):
            self.egress.hand_over(burst, arrival)
        elif arrival is None and self.words > MAX_QUEUED_WORDS:
            port: Port = self.egress.port
            port.discard(burst, Loss.SWITCH_LIFETIME, f"a delayed link's queue is full at {port}")
        else:
            self.entries.append((self.scheduler.now, self.scheduler.now + self.delay, burst, arrival))
            self.words += burst.words()
            if len(self.entries) == 1:
                self.timer.start(self.delay)

    def on_timer(self) -> None:
        self.send_due(False)

    def send_due(self, is_all_due: bool) -> None:
        """The bursts leave the line first, because one in a routing loop comes back during this call."""
        burst: Burst
        now = self.scheduler.now
        due: list[tuple[int, int, Burst, Arrival | None]] = []
        while self.entries and (is_all_due or self.entries[0][1] <= now):
            due.append(self.entries.popleft())
        for since, _, burst, arrival in due:
            self.words -= burst.words()
            self.egress.hand_over(burst.after_waiting(self.egress.port.node, now - since), arrival)
        if self.entries:
            self.timer.start(self.entries[0][1] - now)


def empty_delay_lines(lines: list[DelayLine]) -> None:
    """What is on these lines arrives at once and in order, even if its way leads over several of them."""
    line: DelayLine
    delays = [line.delay for line in lines]
    for line in lines:
        line.delay = 0
    for line in lines:
        line.send_due(True)
    for line, delay in zip(lines, delays, strict=True):
        line.delay = delay
