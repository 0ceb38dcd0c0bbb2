"""The daemon's event loop: it runs the scheduler on the real clock, and sleeps in epoll when it has no work.

Falling asleep and being woken takes longer than a small message does. So after some work the loop first
busy-waits for a short time, during which it looks at shared memory and yields the processor.
"""

from __future__ import annotations

import select
import time
from collections.abc import Callable
from typing import Final, final

from softhca.native import await_descriptors, monotonic_ns, yield_processor
from softhca.scheduler import MICROSECOND, MILLISECOND, NEVER, SECOND, Scheduler, Timer, TimeShare

FOR_EVER: Final = -1
LONGEST_SLEEP: Final = 3600 * SECOND
LONGEST_EXACT_SLEEP: Final = 20 * MILLISECOND
# The next six are in time units. A unit is a microsecond or, if longer, the time of a few system calls.
BUSY_POLL_INTERVAL: Final = 100  # A call of epoll at every step would slow a busy fabric down.
IDLE_POLL_INTERVAL: Final = 10
BUSY_WAIT_TIME: Final = 200
LONG_TURN: Final = 20  # A small message takes less than this.
ANSWER_TIME: Final = 40  # A polling program needs about this long to answer a message.
# If a yield takes this long, another process is spinning on our core. The loop then sleeps instead, because
# the kernel prefers a process that has just woken. It does so for BACKOFF_FACTOR times the yield's length.
LONG_YIELD: Final = 500
BACKOFF_FACTOR: Final = 20
CALLS_IN_A_UNIT: Final = 3
CALIBRATIONS: Final = 20


def measure_time_unit(epoll: int) -> int:
    """The unit is measured, because on an emulated processor everything takes many times as long."""
    shortest: int = NEVER
    for _ in range(CALIBRATIONS):
        start = monotonic_ns()
        await_descriptors(epoll, 0)
        shortest = min(shortest, monotonic_ns() - start)
    return max(shortest * CALLS_IN_A_UNIT, MICROSECOND)


class PolledSource:
    """Shared memory in which a program announces work. Looking at it is cheaper than being woken."""

    def __init__(self) -> None:
        self.is_polled = False
        self.active_at = 0

    def fetch(self) -> bool:
        """Takes the work that has been announced. Returns whether there was any."""
        raise NotImplementedError

    def request_wakeup(self) -> bool:
        """Asks to be woken from now on. Returns False if work came meanwhile."""
        raise NotImplementedError


@final
class Loop:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.epoll = select.epoll()
        self.epoll_number: int = self.epoll.fileno()
        self.time_unit: int = measure_time_unit(self.epoll_number)
        self.handlers: dict[int, Callable[[], None]] = {}
        self.unwatched: list[int] = []  # since the last poll
        self.sources: list[PolledSource] = []
        self.polled_after_sleep: list[PolledSource] = []
        self.is_running = False
        self.polled_at = 0
        self.idle_since = 0
        self.expects_requests_until = 0
        self.backoff_until = 0
        # Any work starts this timer. Unlike a periodic one, it does not keep an idle loop awake.
        self.after_work: Timer | None = None
        self.after_work_delay = 0
        scheduler.now = monotonic_ns()

    def watch(self, descriptor: int, handler: Callable[[], None], events: int = select.EPOLLIN) -> None:
        if descriptor in self.handlers:
            self.epoll.modify(descriptor, events)
        else:
            self.epoll.register(descriptor, events)
        self.handlers[descriptor] = handler

    def unwatch(self, descriptor: int) -> None:
        """This must be called before the descriptor is closed."""
        if self.handlers.pop(descriptor, None) is not None:
            self.epoll.unregister(descriptor)
            self.unwatched.append(descriptor)

    def start_polling(self, source: PolledSource) -> None:
        """Looks at a source at every step, until it has been quiet for a while."""
        source.active_at = self.scheduler.now
        if not source.is_polled:
            source.is_polled = True
            self.sources.append(source)

    def poll_after_sleep(self, source: PolledSource) -> None:
        """Starts to poll a source again once the loop has slept, whatever has woken it."""
        if source not in self.polled_after_sleep:
            self.polled_after_sleep.append(source)

    def expect_requests(self) -> None:
        """A program that has asked through a descriptor is likely to ask again at once."""
        self.expects_requests_until = self.scheduler.now + BUSY_WAIT_TIME * self.time_unit

    def stop(self) -> None:
        self.is_running = False

    def run(self) -> None:
        scheduler = self.scheduler
        # This is the same clock as native.monotonic_ns, which compiled code cannot pass as a value.
        scheduler.time_share = TimeShare(
            time.monotonic_ns, LONG_TURN * self.time_unit, ANSWER_TIME * self.time_unit
        )
        self.is_running = True
        while self.is_running:
            now = monotonic_ns()
            self.poll_sources(now)
            if scheduler.is_ready(now):
                if now - self.polled_at > BUSY_POLL_INTERVAL * self.time_unit:
                    self.poll(0)
            elif (
                self.sources or scheduler.is_busy() or self.backoff_until <= now < self.expects_requests_until
            ):
                self.busy_wait(now)
            else:
                self.sleep(now)
                while self.polled_after_sleep:
                    self.start_polling(self.polled_after_sleep.pop())
            if scheduler.is_busy():
                self.idle_since = NEVER
                if self.after_work is not None and not self.after_work.is_running():
                    self.after_work.start(self.after_work_delay)
            scheduler.step(max(now, self.polled_at))

    def poll_sources(self, now: int) -> None:
        quiet_time: int = 0 if now < self.backoff_until else BUSY_WAIT_TIME * self.time_unit
        for index in range(len(self.sources) - 1, -1, -1):
            source: PolledSource = self.sources[index]
            try:
                if source.fetch():
                    source.active_at = now
                elif now - source.active_at >= quiet_time and source.request_wakeup():
                    source.is_polled = False
                    del self.sources[index]
            except Exception as error:
                self.scheduler.on_internal_error(error)

    def busy_wait(self, now: int) -> None:
        """One step of waiting. It yields, since the program that must answer may need this very core."""
        self.idle_since = min(self.idle_since, now)
        is_due: bool = now - max(self.idle_since, self.polled_at) > IDLE_POLL_INTERVAL * self.time_unit
        if (is_due or now < self.expects_requests_until) and self.poll(0):
            return
        if now >= self.backoff_until:
            yield_processor()
            yield_time = monotonic_ns() - now
            if yield_time > LONG_YIELD * self.time_unit:
                self.backoff_until = now + min(yield_time * BACKOFF_FACTOR, SECOND)

    def sleep(self, now: int) -> None:
        """epoll counts in milliseconds. select is more exact, but costs a second system call."""
        wait = self.scheduler.next_alarm() - now
        if self.scheduler.is_time_critical and 0 < wait < LONGEST_EXACT_SLEEP:
            select.select([self.epoll_number], [], [], float(wait) / SECOND)
            self.poll(0)
        else:
            self.poll(self.time_to_alarm(now))

    def time_to_alarm(self, now: int) -> int:
        """The time until the next alarm in milliseconds, rounded up."""
        alarm = self.scheduler.next_alarm()
        return FOR_EVER if alarm == NEVER else -(-min(max(alarm - now, 0), LONGEST_SLEEP) // MILLISECOND)

    def poll(self, milliseconds: int) -> bool:
        """Returns whether any descriptor was ready."""
        descriptors = await_descriptors(self.epoll_number, milliseconds)
        self.scheduler.now = self.polled_at = monotonic_ns()
        if self.unwatched:
            self.unwatched = []
        for descriptor in descriptors:
            handler = self.handlers.get(descriptor)
            # An earlier handler may have closed this descriptor, and another may have reused its number.
            if handler is not None and descriptor not in self.unwatched:
                try:
                    handler()
                except Exception as error:
                    self.scheduler.on_internal_error(error)
        return len(descriptors) > 0
