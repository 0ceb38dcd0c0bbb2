"""Gives the links of a subnet their capacities, and each port the transmitter that keeps to it.

Back pressure must be able to reach every sender. So as soon as one link has a limit, all ports get a
transmitter. Those of the other links take no time, but they too wait for credits.
"""

from math import inf

from softhca.fabric.capacity.clock import LinkClock
from softhca.fabric.capacity.deadlock import DeadlockWatch
from softhca.fabric.capacity.lane import QueuedBurst
from softhca.fabric.capacity.timing import LinkTiming
from softhca.fabric.capacity.transmitter import Transmitter
from softhca.fabric.egress import empty_delay_lines
from softhca.fabric.link import Link
from softhca.fabric.port import Port
from softhca.fabric.rates import data_rate
from softhca.fabric.subnet import Subnet
from softhca.fabric.switch import Switch
from softhca.scheduler import SECOND, Scheduler, Timer
from softhca.trace import explain

LAG_SECONDS = 2
TOLERATED_LOSS = 0.05  # If the links lose more of their time than this, rates that users measure are wrong.
LAG_WARNING_PAUSE = 60 * SECOND


class FlowControl:
    def __init__(self, subnet: Subnet, scheduler: Scheduler, slowdown: float | None = None) -> None:
        self.subnet = subnet
        self.scheduler = scheduler
        self.slowdown = slowdown
        self.rates: dict[Link, float] = {}
        self.transmitters: dict[Port, Transmitter] = {}
        self.clock = LinkClock(scheduler, self.on_lost_time)
        self.deadlock_watch = DeadlockWatch(self.clock)
        self.update_timer = Timer(scheduler, self.update)
        self.lag_timer = Timer(scheduler, self.check_lag)
        self.lag_began = (0, 0)
        """The scheduler's time when the clock began to lose time, and what it had lost by then."""
        self.silent_until = 0

    def set_rate(self, link: Link, bits_per_second: float | None) -> None:
        """None ends the fault. A fault may name all links, so they share one update."""
        if bits_per_second is not None:
            self.rates[link] = bits_per_second
        elif self.rates.pop(link, None) is None:
            return
        self.update_timer.start(0)

    def update(self) -> None:
        is_needed = self.slowdown is not None or bool(self.rates)
        self.scheduler.is_time_critical = is_needed
        if not is_needed:
            self.remove_transmitters()
            return
        if not self.transmitters:
            self.empty_cables()
        factors = [data_rate(link.width, link.speed) / rate for link, rate in self.rates.items()]
        time_scale = max([self.slowdown or 1, *factors])
        for link in self.subnet.links:
            for port in (link.near, link.far):
                transmitter = self.transmitters.get(port) or self.add_transmitter(port, link.across(port))
                timing = transmitter.timing
                timing.slowdown, timing.fixed_rate = self.slowdown, self.rates.get(link)
                timing.time_scale = time_scale
                transmitter.on_port_change()
        self.deadlock_watch.transmitters = list(self.transmitters.values())

    def empty_cables(self) -> None:
        """A burst that is still on a delayed link has no lane, so later ones could pass it in a switch."""
        ports = [port for link in self.subnet.links for port in (link.near, link.far)]
        empty_delay_lines([line for port in ports if (line := port.egress.delay_line) is not None])

    def add_transmitter(self, port: Port, peer: Port) -> Transmitter:
        is_ethernet = any(adapter.ports[1].is_roce() for adapter in self.subnet.adapters[:1])
        timing = LinkTiming(is_ethernet, isinstance(peer.node, Switch), len(self.subnet.switches))
        transmitter = Transmitter(port, self.clock, timing, self.deadlock_watch.timer)
        self.transmitters[port] = port.egress.transmitter = transmitter
        return transmitter

    def remove_transmitters(self) -> None:
        """What waits arrives at once. What has come furthest goes first, which keeps each flow in order."""
        waiting: list[tuple[Port, QueuedBurst]] = []
        for port, transmitter in self.transmitters.items():
            port.egress.transmitter = None
            waiting += [(port, entry) for entry in transmitter.take_all()]
            transmitter.senders.release_all()
        self.clock.cancel_steps()
        waiting.sort(key=lambda item: inf if item[1].arrival is None else item[1].arrival.hops_left)
        for port, entry in waiting:
            port.egress.propagate(entry.burst, None)
        for link in self.subnet.links:
            link.capacity = None
        self.transmitters, self.deadlock_watch.transmitters = {}, ()

    def on_lost_time(self) -> None:
        """A single pause, as when the machine is suspended, is not worth a warning."""
        if not self.lag_timer.is_running() and self.scheduler.now >= self.silent_until:
            self.lag_began = (self.scheduler.now, self.clock.lost)
            self.lag_timer.start(LAG_SECONDS * SECOND)

    def check_lag(self) -> None:
        began, lost_before = self.lag_began
        loss = (self.clock.lost - lost_before) / (self.scheduler.now - began)
        if loss > TOLERATED_LOSS:
            self.silent_until = self.scheduler.now + LAG_WARNING_PAUSE
            remedy = "lower the rate= faults" if self.slowdown is None else "raise --slowdown"
            explain(
                "the fabric",
                f"it cannot keep up with the rates asked for: for {LAG_SECONDS} s, all links have run at "
                f"{1 - loss:.0%} of their rates; {remedy}, unless other programs were taking the processors",
            )
