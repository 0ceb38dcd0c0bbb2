"""Holds senders back from destinations that have no flow control, such as the hosts of a real network.

A reliable QP learns from its losses how much such a destination takes (transport/congestion_window.py). But
nothing ever answers an unreliable QP, so all of those together get a fixed pace.
"""

from __future__ import annotations

from typing import Final, final

from softhca.scheduler import MILLISECOND, Scheduler, Task, Timer

# With Linux's default size, a socket's buffer holds about 180 packets. So it survives a pause of a few ticks.
PACKETS_PER_TICK: Final = 32
TICK: Final = MILLISECOND


@final
class Pacer:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.lids: set[int] = set()
        self.packets: int = PACKETS_PER_TICK  # The unreliable QPs may still send so many in this tick.
        self.is_stopped = False  # The way out is full, so nobody may send.
        self.waiting: list[Task] = []
        self.timer = Timer(scheduler, self.on_tick)

    def grant(self, sender: Task, wanted: int, is_reliable: bool) -> int:
        """How many packets a sender may make. If none, it gets a turn as soon as it may."""
        granted: int = 0 if self.is_stopped else wanted
        if granted and not is_reliable:
            granted = min(wanted, self.packets)
            self.packets -= granted
            if not self.timer.is_running():
                self.timer.start(TICK)
        if not granted and sender not in self.waiting:
            self.waiting.append(sender)
        return granted

    def on_tick(self) -> None:
        self.packets = PACKETS_PER_TICK
        self.wake()

    def set_stopped(self, is_stopped: bool) -> None:
        self.is_stopped = is_stopped
        if not is_stopped:
            self.wake()

    def wake(self) -> None:
        waiting, self.waiting = self.waiting, []
        # The sender that began to wait first is the one that has sent last, so it goes last now.
        for task in waiting[1:] + waiting[:1]:
            self.scheduler.later(task)

    def forget(self, senders: tuple[Task, ...]) -> None:
        self.waiting = [task for task in self.waiting if task not in senders]
