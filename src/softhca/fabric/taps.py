"""What watches or harms the packets that one port sends. A port without a tap pays nothing."""

from collections import deque
from collections.abc import Callable
from random import Random

from softhca.fabric.faults import Chance, Delay, Mishap, Nth, Rate
from softhca.fabric.port import Port, Tap
from softhca.fabric.port_states import PortState
from softhca.scheduler import MILLISECOND, SECOND, Scheduler, Timer
from softhca.wire.burst import Burst
from softhca.wire.headers import PERMISSIVE_LID, WORD_SIZE

LONGEST_HOLD = MILLISECOND  # for a reordered packet that nothing overtakes
MAX_QUEUED_WORDS = (64 << 20) // WORD_SIZE
BITS_PER_WORD = 8 * WORD_SIZE
Watcher = Callable[[Burst], None]


class Impairment:
    """One direction of a bad cable."""

    def __init__(self, port: Port, scheduler: Scheduler, seed: int) -> None:
        self.port = port
        self.scheduler = scheduler
        # Each direction has its own sequence, so that traffic elsewhere does not change its choices.
        self.random = Random(f"{seed} {port.node.guid} {port.number}")
        self.chances: dict[Mishap, float] = {}
        self.countdowns: list[Nth] = []
        self.delay = 0
        self.rate = 0.0
        self.held: list[Burst] = []
        self.hold_timer = Timer(scheduler, self.release)
        self.queue: deque[tuple[int, Burst]] = deque()
        self.queued_words = 0
        self.free_at = 0
        self.queue_timer = Timer(scheduler, self.drain)

    def add(self, fault: Chance | Nth | Delay | Rate) -> None:
        match fault:
            case Chance(mishap, probability):
                self.chances[mishap] = probability
            case Nth():
                self.countdowns.append(fault)
            case Delay(nanoseconds):
                self.delay = nanoseconds
            case Rate(bits_per_second):
                self.rate = bits_per_second

    def choose(self, burst: Burst, index: int) -> Mishap | None:
        chosen = None
        for mishap, probability in self.chances.items():
            if self.random.random() < probability:
                chosen = chosen or mishap
        for place, nth in reversed(list(enumerate(self.countdowns))):
            if nth.opcode is burst.opcode_at(index):
                self.countdowns[place] = Nth(nth.mishap, nth.opcode, nth.number - 1)
                if nth.number == 1:
                    chosen = self.countdowns.pop(place).mishap
        return chosen

    def send(self, burst: Burst) -> None:
        start = 0
        for index in range(burst.count if self.chances or self.countdowns else 0):
            if (mishap := self.choose(burst, index)) is not None:
                if start < index:
                    self.pass_on(burst.slice(start, index))
                self.harm(burst.slice(index, index + 1), mishap)
                start = index + 1
        if start < burst.count:
            self.pass_on(burst.slice(start, burst.count) if start else burst)

    def harm(self, packet: Burst, mishap: Mishap) -> None:
        if mishap is Mishap.DUPLICATE:
            self.pass_on(packet)
            self.pass_on(packet)
        elif mishap is Mishap.REORDER:
            if not self.held:
                self.hold_timer.start(LONGEST_HOLD)
            self.held.append(packet)
        elif mishap is Mishap.DROP:
            self.discard(packet, "a fault drops packets")
        elif (peer := self.port.peer()) is not None:  # its CRCs are wrong, so the receiver drops it
            peer.counters.rcv_errors += 1
            peer.counters.symbol_errors += 1
            packet.lose(f"a fault corrupts packets from {self.port}")

    def discard(self, burst: Burst, reason: str) -> None:
        self.port.counters.xmit_discards += burst.count
        burst.lose(f"{reason} at {self.port}")

    def pass_on(self, burst: Burst) -> None:
        self.enqueue(burst)
        self.release()

    def release(self) -> None:
        held, self.held = self.held, []
        for packet in held:
            self.enqueue(packet)

    def enqueue(self, burst: Burst) -> None:
        now = self.scheduler.now
        if not (self.delay or self.rate or self.queue):
            self.deliver(burst)
        elif self.queued_words > MAX_QUEUED_WORDS:
            self.discard(burst, "a slow link's queue is full")
        else:
            duration = round(burst.words() * BITS_PER_WORD * SECOND / self.rate) if self.rate else 0
            self.port.counters.xmit_wait += burst.words() * (self.free_at > now)
            self.free_at = max(self.free_at, now) + duration
            self.queue.append((self.free_at + self.delay, burst))
            self.queued_words += burst.words()
            if len(self.queue) == 1:
                self.queue_timer.start(self.free_at + self.delay - now)

    def drain(self, is_final: bool = False) -> None:
        while self.queue and (is_final or self.queue[0][0] <= self.scheduler.now):
            burst = self.queue.popleft()[1]
            self.queued_words -= burst.words()
            self.deliver(burst)
        if self.queue:
            self.queue_timer.start(self.queue[0][0] - self.scheduler.now)

    def deliver(self, burst: Burst) -> None:
        link = self.port.link
        if link is not None and self.port.state is not PortState.DOWN:
            link.carry(burst, link.across(self.port))

    def end(self) -> None:
        """What is on its way arrives at once."""
        self.release()
        self.drain(is_final=True)


class PortTap(Tap):
    def __init__(self, port: Port) -> None:
        self.port = port
        self.impairment: Impairment | None = None
        self.link_watchers: list[Watcher] = []
        self.source_watchers: list[Watcher] = []
        """They see only what starts here, so that watching all ports shows each packet once."""

    def is_source(self, burst: Burst) -> bool:
        """Each switch on a directed route sends the SMP anew."""
        own = self.port.node.ports.get(0)
        return own is None or burst.slid == PERMISSIVE_LID or own.has_lid(burst.slid)

    def see(self, burst: Burst) -> None:
        for watch in self.source_watchers:
            watch(burst)

    def send(self, burst: Burst) -> None:
        if self.source_watchers and self.is_source(burst):
            self.see(burst)
        for watch in self.link_watchers:
            watch(burst)
        if self.impairment is not None:
            self.impairment.send(burst)
        elif (link := self.port.link) is not None:
            link.carry(burst, link.across(self.port))


def tap_of(port: Port) -> PortTap:
    if not isinstance(port.tap, PortTap):
        port.tap = PortTap(port)
    return port.tap


def remove_idle_tap(port: Port) -> None:
    tap = tap_of(port)
    if not (tap.impairment or tap.link_watchers or tap.source_watchers):
        port.tap = None
