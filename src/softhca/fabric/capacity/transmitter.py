"""The transmitter of a port: it puts the packets of the port's lanes onto its link, one burst at a time.

A burst keeps the link busy for as long as its bytes take, with all headers. An adapter gets it when its last
byte has come. A switch *cuts through*: it begins to forward a burst as soon as it has seen the header.

A switch discards a packet that has waited too long, so that one blocked lane cannot stop a fabric for ever
(IBA 18.2.5.4). The *head-of-queue lifetime* limits the time at the front of a lane, and the *switch lifetime*
the whole time in the switch. Both are slowed down with the links.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from softhca.fabric.capacity.arbiter import Arbiter
from softhca.fabric.capacity.clock import LinkClock
from softhca.fabric.capacity.lane import BUFFER_CREDITS, Arrival, InputQueue, Lane, QueuedBurst, credits_for
from softhca.fabric.capacity.senders import Senders
from softhca.fabric.capacity.timing import LinkTiming
from softhca.fabric.counters import Loss
from softhca.fabric.port_states import PortState
from softhca.fabric.rates import data_rate
from softhca.scheduler import MILLISECOND, NEVER, Task, Timer
from softhca.wire.burst import Burst
from softhca.wire.headers import MANAGEMENT_VL

if TYPE_CHECKING:  # A port's egress owns the transmitter.
    from softhca.fabric.port import Port

# No credits hold back VL15, or what a node sends without asking: acknowledgements and its firmware's answers.
MAX_UNCREDITED_BYTES: Final = 4 << 20
MAX_HEADER_SIZE: Final = 128
WATCH_INTERVAL: Final = 100 * MILLISECOND


@final
class Transmitter(Task):
    """It runs whenever a packet comes, credits return, or a time that it has waited for is reached."""

    def __init__(self, port: Port, clock: LinkClock, timing: LinkTiming, deadlock_watch: Timer) -> None:
        Task.__init__(self)
        self.port = port
        self.clock = clock
        self.timing = timing
        self.deadlock_watch = deadlock_watch
        self.lanes: dict[int, Lane] = {}
        self.senders = Senders(clock, timing)
        self.arbiter: Arbiter | None = None  # It is made on first use, from the port's tables.
        self.sending: QueuedBurst | None = None
        self.undelivered: Arrival | None = None  # The other end gets `sending` only when it is complete.
        self.free_at = 0
        self.ready_alarm: int = NEVER  # It has asked the clock for a run at each of these times.
        self.lifetime_alarm: int = NEVER
        self.ran_at = 0
        self.lacks_credits = False  # Some lane has a packet, but not the credits for it.
        self.is_blocked = False  # The link is idle for that reason.

    def lane(self, number: int) -> Lane:
        lane: Lane | None = self.lanes.get(number)
        if lane is None:
            lane = self.lanes[number] = Lane(number, self, self.clock.scheduler)
        return lane

    def add(self, burst: Burst) -> None:
        lane = self.lane(burst.vl)
        arrival: Arrival | None = self.port.node.arrival
        if arrival is None and lane.size > MAX_UNCREDITED_BYTES:
            reason = f"the queue of VL {lane.number} is full at {self.port}"
            self.port.discard(burst, Loss.SWITCH_LIFETIME, reason)
            return
        if burst.backlog is not None:
            burst.backlog.add(burst.count, burst.head.is_response)
            if arrival is None and not burst.head.is_response:
                burst.backlog.requests_ever += burst.count
        entry = QueuedBurst(burst, arrival, self.timing.overhead, self.clock.now())
        if arrival is not None:  # Coming in over a slower link, it begins so late that it does not run dry.
            entry.ready_at = arrival.complete_at - self.timing.duration(entry.size)
        lane.push(entry)
        self.clock.scheduler.soon(self)

    def on_port_change(self) -> None:
        """The port's state, its link's rate or its tables may be new."""
        self.arbiter = None
        link = self.port.link
        if link is not None:
            link.capacity = self.timing.follow(data_rate(link.width, link.speed))
        if self.lanes:
            self.clock.scheduler.soon(self)

    def run(self) -> None:
        lane: Lane
        now = self.clock.now()
        self.count_waiting(now)
        if self.sending is not None and now >= self.free_at:
            self.finish(self.sending)
        for lane in self.lanes.values():
            self.discard_expired(lane, now)
        while self.sending is None and self.start_next(now):
            if self.sending is not None and self.free_at == now:  # A link without a limit takes no time.
                self.finish(self.sending)
        self.plan_next_run(now)
        self.senders.offer_turns()

    # Sending

    def start_next(self, now: int) -> bool:
        """Returns whether any lane could send."""
        lane: Lane
        ready = 0
        for lane in self.lanes.values():
            if lane.size and self.can_send(lane, lane.next_input(now).first(), now):
                ready |= 1 << lane.number
        if ready >> MANAGEMENT_VL:
            lane = self.lane(MANAGEMENT_VL)
            self.start(lane, lane.take(lane.next_input(now), 1, now), now)
        elif ready:
            self.arbitrate(ready, now)
        return ready != 0

    def arbitrate(self, ready: int, now: int) -> None:
        if self.arbiter is None:
            self.arbiter = Arbiter(self.port.low_priority, self.port.high_priority, self.port.vl_high_limit)
        arbiter: Arbiter = self.arbiter
        lane = self.lane(arbiter.choose(ready))
        queue = lane.next_input(now)
        head = queue.first()
        allowed: int = (arbiter.allowance - 1) // (head.size // head.burst.count) + 1
        entry = lane.take(queue, min(self.packets_at_once(head.burst), allowed), now)
        arbiter.charge(entry.size)
        self.start(lane, entry, now)

    def can_send(self, lane: Lane, head: QueuedBurst, now: int) -> bool:
        return head.ready_at <= now and self.has_credits(lane, head)

    def packets_at_once(self, burst: Burst) -> int:
        return 1 if burst.count == 1 else min(burst.count, max(self.timing.burst_size // burst.mtu, 1))

    def credits_needed(self, head: QueuedBurst) -> int:
        packets = self.packets_at_once(head.burst)
        is_whole: bool = packets == head.burst.count
        return credits_for(head.size if is_whole else packets * (head.burst.mtu + MAX_HEADER_SIZE))

    def credit_limit(self) -> int:
        """A link with a delay gets the larger buffer that it needs to reach its rate, as long cables do."""
        return BUFFER_CREDITS + credits_for(self.timing.bytes_in(self.port.egress.delay()))

    def has_credits(self, lane: Lane, head: QueuedBurst) -> bool:
        if lane.number == MANAGEMENT_VL:
            return True
        return lane.credits_spent + self.credits_needed(head) <= self.credit_limit()

    def start(self, lane: Lane, entry: QueuedBurst, now: int) -> None:
        self.sending = entry
        self.free_at = now + self.timing.duration(entry.size)
        if self.free_at > now:
            self.clock.run_at(self.free_at, self)
        self.port.count_sent(entry.burst)
        hops_left: int = self.timing.switch_count if entry.arrival is None else entry.arrival.hops_left - 1
        self.undelivered = Arrival(lane, credits_for(entry.size), self.free_at, hops_left)
        if self.timing.leads_to_switch and lane.number != MANAGEMENT_VL and not self.port.egress.delay():
            self.deliver(entry.burst)

    def deliver(self, burst: Burst) -> None:
        arrival = self.undelivered
        if arrival is not None:
            self.undelivered = None
            leave_queue(burst)
            self.port.egress.propagate(burst, arrival)

    def finish(self, entry: QueuedBurst) -> None:
        self.sending = None
        self.deliver(entry.burst)
        entry.free_buffer()

    # Waiting

    def count_waiting(self, now: int) -> None:
        """Adds the time since the last run to PortXmitWait, and to the counters of the lanes."""
        lane: Lane
        egress = self.port.egress
        if now == self.ran_at:
            return
        ticks = self.timing.ticks_until(now) - self.timing.ticks_until(self.ran_at)
        if self.is_blocked:
            egress.waited += now - self.ran_at
            self.port.counters.xmit_wait += ticks
        for lane in self.lanes.values():
            if lane.is_waiting:
                egress.lane_waits[lane.number] = egress.lane_waits.get(lane.number, 0) + ticks
        self.ran_at = now

    def plan_next_run(self, now: int) -> None:
        lane: Lane
        ready_at: int = NEVER
        end_of_life: int = NEVER
        self.lacks_credits = False
        for lane in self.lanes.values():
            lane.is_waiting = False
            if not lane.size:
                continue
            head = lane.next_input(now).first()
            end_of_life = min(end_of_life, self.head_of_queue_end(lane), self.switch_lifetime_end(lane))
            if head.ready_at > now:
                ready_at = min(ready_at, head.ready_at)
            else:
                lane.is_waiting = self.sending is None or self.sending.burst.vl != lane.number
                self.lacks_credits |= not self.has_credits(lane, head)
        self.is_blocked = self.lacks_credits and self.sending is None
        self.ready_alarm = self.set_alarm(self.ready_alarm, ready_at, now)
        self.lifetime_alarm = self.set_alarm(self.lifetime_alarm, end_of_life, now)
        if self.lacks_credits and not self.deadlock_watch.is_running():
            self.deadlock_watch.start(WATCH_INTERVAL)

    def set_alarm(self, alarm: int, time: int, now: int) -> int:
        """Alarms cannot be cancelled. So an earlier one is kept, and the run that it causes sets the next."""
        if now < alarm <= time:
            return alarm
        if time != NEVER:
            self.clock.run_at(time, self)
        return time

    # Discarding

    def head_of_queue_end(self, lane: Lane) -> int:
        return self.timing.end_of_life(lane.head_since, self.port.head_of_queue_life, lane.is_deadlocked)

    def switch_lifetime_end(self, lane: Lane) -> int:
        oldest = lane.oldest_input().first()
        return self.timing.end_of_life(oldest.queued_at, self.port.node.lifetime, lane.is_deadlocked)

    def discard_expired(self, lane: Lane, now: int) -> None:
        port = self.port
        is_deadlocked = lane.is_deadlocked
        while lane.size:
            queue: InputQueue = lane.oldest_input()
            head = queue.first()
            if not (port.state is PortState.ACTIVE or port.passes_management(head.burst)):
                loss = Loss.INACTIVE
                reason = f"{port} is {port.state.name}"
            elif self.switch_lifetime_end(lane) <= now:
                loss = Loss.SWITCH_LIFETIME
                reason = f"its packets waited for VL {lane.number} of {port} beyond the switch lifetime"
            elif self.head_of_queue_end(lane) <= now:
                loss = Loss.HOQ_LIFETIME
                reason = (
                    f"its packets waited for VL {lane.number} of {port} beyond the head-of-queue lifetime"
                )
            else:
                return
            lane.take(queue, head.burst.count, now)
            lane.is_deadlocked = is_deadlocked and lane.size > 0
            leave_queue(head.burst)
            head.free_buffer()
            port.discard(head.burst, loss, reason)

    def take_all(self) -> list[QueuedBurst]:
        """Gives up all that has not reached the other end, for the caller to deliver."""
        lane: Lane
        entry: QueuedBurst
        entries: list[QueuedBurst] = []
        if self.sending is not None and self.undelivered is not None:
            entries.append(self.sending)
        self.sending = None
        self.undelivered = None
        for lane in self.lanes.values():
            for entry in lane.entries():
                self.port.count_sent(entry.burst)
                entries.append(entry)
        self.lanes = {}
        self.is_blocked = False
        for entry in entries:
            leave_queue(entry.burst)
        return entries


def leave_queue(burst: Burst) -> None:
    if burst.backlog is not None:
        burst.backlog.add(-burst.count, burst.head.is_response)
