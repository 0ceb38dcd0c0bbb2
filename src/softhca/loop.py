"""The daemon's event loop: the scheduler on the real clock, asleep in epoll whenever it has no work."""

from __future__ import annotations

import select
import time
from collections.abc import Callable
from typing import Final, final

from softhca.native import await_descriptors, monotonic_ns, yield_processor
from softhca.scheduler import MICROSECOND, MILLISECOND, NEVER, SECOND, Balance, Scheduler, Timer

FOR_EVER: Final = -1
LONGEST_SLEEP: Final = 3600 * SECOND
# These count in beats. A beat is a microsecond, or the time of a few system calls if that is longer.
BUSY_POLL_INTERVAL: Final = 100  # a system call at each step would show
IDLE_POLL_INTERVAL: Final = 10
LINGER: Final = 200  # an answer often comes sooner than falling asleep and waking would pay
LONG_TURN: Final = 20  # a small message takes less
ANSWER_TIME: Final = 40  # what a polling program needs to answer one
LONG_ABSENCE: Final = 500  # whoever keeps the processor this long never gives way, except to a sleeper
SHYNESS: Final = 20  # times such an absence: how long the loop then does not linger
CALLS_IN_A_BEAT: Final = 3
CALIBRATIONS: Final = 20


def measure_beat(epoll: int) -> int:
    """Under emulation everything takes many times as long."""
    shortest: int = NEVER
    for _ in range(CALIBRATIONS):
        start = monotonic_ns()
        await_descriptors(epoll, 0)
        shortest = min(shortest, monotonic_ns() - start)
    return max(shortest * CALLS_IN_A_BEAT, MICROSECOND)


class Source:
    """Work that a program announces in shared memory, which is cheaper to look at than to be woken for."""

    def __init__(self) -> None:
        self.is_attended = False
        self.heard_at = 0

    def fetch(self) -> bool:
        """Returns whether there was any."""
        raise NotImplementedError

    def rest(self) -> bool:
        """Asks to be woken from now on. Returns False if work came meanwhile."""
        raise NotImplementedError


@final
class Loop:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.epoll = select.epoll()
        self.epoll_number: int = self.epoll.fileno()
        self.beat: int = measure_beat(self.epoll_number)
        self.handlers: dict[int, Callable[[], None]] = {}
        self.sources: list[Source] = []
        self.is_running = False
        self.polled_at = 0
        self.idle_since = 0
        self.alert_until = 0
        self.shy_until = 0
        self.after_work: Timer | None = None  # started by any work, so it never keeps an idle loop awake
        self.after_work_delay = 0
        scheduler.now = monotonic_ns()

    def watch(self, descriptor: int, handler: Callable[[], None], events: int = select.EPOLLIN) -> None:
        if descriptor in self.handlers:
            self.epoll.modify(descriptor, events)
        else:
            self.epoll.register(descriptor, events)
        self.handlers[descriptor] = handler

    def unwatch(self, descriptor: int) -> None:
        """Call it before closing the descriptor."""
        if self.handlers.pop(descriptor, None) is not None:
            self.epoll.unregister(descriptor)

    def attend(self, source: Source) -> None:
        """Looks at a source at every step, until it has been quiet for a while."""
        source.heard_at = self.scheduler.now
        if not source.is_attended:
            source.is_attended = True
            self.sources.append(source)

    def expect_requests(self) -> None:
        """A program that has asked through a descriptor is likely to ask again at once."""
        self.alert_until = self.scheduler.now + LINGER * self.beat

    def stop(self) -> None:
        self.is_running = False

    def run(self) -> None:
        scheduler = self.scheduler
        # The same clock as ours, which compiled code can call but cannot pass on.
        scheduler.balance = Balance(time.monotonic_ns, LONG_TURN * self.beat, ANSWER_TIME * self.beat)
        self.is_running = True
        while self.is_running:
            now = monotonic_ns()
            self.look_at_sources(now)
            if scheduler.is_ready(now):
                if now - self.polled_at > BUSY_POLL_INTERVAL * self.beat:
                    self.poll(0)
            elif self.sources or scheduler.is_busy() or self.shy_until <= now < self.alert_until:
                self.linger(now)
            else:
                self.poll(self.time_to_alarm(now))
            if scheduler.is_busy():
                self.idle_since = NEVER
                if self.after_work is not None and not self.after_work.is_running():
                    self.after_work.start(self.after_work_delay)
            scheduler.step(max(now, self.polled_at))

    def look_at_sources(self, now: int) -> None:
        patience: int = 0 if now < self.shy_until else LINGER * self.beat
        for index in range(len(self.sources) - 1, -1, -1):
            source: Source = self.sources[index]
            try:
                if source.fetch():
                    source.heard_at = now
                elif now - source.heard_at >= patience and source.rest():
                    source.is_attended = False
                    del self.sources[index]
            except Exception as error:
                self.scheduler.on_bug(error)

    def linger(self, now: int) -> None:
        """The program whose answer we wait for may need this very processor."""
        self.idle_since = min(self.idle_since, now)
        is_due: bool = now - max(self.idle_since, self.polled_at) > IDLE_POLL_INTERVAL * self.beat
        if (is_due or now < self.alert_until) and self.poll(0):
            return
        if now >= self.shy_until:
            yield_processor()
            absence = monotonic_ns() - now
            if absence > LONG_ABSENCE * self.beat:
                self.shy_until = now + min(absence * SHYNESS, SECOND)

    def time_to_alarm(self, now: int) -> int:
        """In milliseconds, rounded up."""
        alarm = self.scheduler.next_alarm()
        return FOR_EVER if alarm == NEVER else -(-min(max(alarm - now, 0), LONGEST_SLEEP) // MILLISECOND)

    def poll(self, milliseconds: int) -> bool:
        """Returns whether any descriptor was ready."""
        descriptors = await_descriptors(self.epoll_number, milliseconds)
        self.scheduler.now = self.polled_at = monotonic_ns()
        for descriptor in descriptors:
            handler = self.handlers.get(descriptor)
            if handler is not None:
                try:
                    handler()
                except Exception as error:
                    self.scheduler.on_bug(error)
        return len(descriptors) > 0
