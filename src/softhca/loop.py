"""The daemon's event loop: the scheduler on the real clock, asleep in epoll whenever it has no work."""

from __future__ import annotations

import select
from collections.abc import Callable
from typing import Final, final

from softhca.native import monotonic_ns
from softhca.scheduler import MICROSECOND, NEVER, SECOND, Scheduler, Timer

MAX_EVENTS: Final = 32
POLL_INTERVAL: Final = 20 * MICROSECOND  # while there is work; a system call for each round would show
LONGEST_SLEEP: Final = 3600 * SECOND


@final
class Loop:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.epoll = select.epoll()
        self.handlers: dict[int, Callable[[], None]] = {}
        self.is_running = False
        self.polled_at = 0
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

    def stop(self) -> None:
        self.is_running = False

    def run(self) -> None:
        scheduler = self.scheduler
        self.is_running = True
        while self.is_running:
            now = monotonic_ns()
            if not scheduler.is_busy():
                alarm = scheduler.next_alarm()
                self.poll(-1 if alarm == NEVER else min(max(alarm - now, 0), LONGEST_SLEEP))
            elif now - self.polled_at > POLL_INTERVAL:
                self.poll(0)
            if scheduler.is_busy() and self.after_work is not None and not self.after_work.is_running():
                self.after_work.start(self.after_work_delay)
            scheduler.run_round(max(now, self.polled_at))

    def poll(self, timeout: int) -> None:
        events = self.epoll.poll(None if timeout < 0 else timeout / SECOND, MAX_EVENTS)
        self.scheduler.now = self.polled_at = monotonic_ns()
        for descriptor, _ in events:
            handler = self.handlers.get(descriptor)
            if handler is not None:
                try:
                    handler()
                except Exception as error:
                    self.scheduler.on_bug(error)
