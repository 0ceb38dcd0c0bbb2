"""Decides when the daemon looks at the doorbell records of an open device, and how it is woken for them."""

from __future__ import annotations

from typing import Final, final

from softhca.host.doorbell_area import DoorbellHeader
from softhca.host.doorbells import DoorbellRing
from softhca.host.provider_queues.registers import UarRegisters
from softhca.host.provider_queues.traps import UarTraps
from softhca.host.provider_queues.words import WatchedWords
from softhca.loop import Loop, PolledSource
from softhca.native import Buffer, fence
from softhca.scheduler import MICROSECOND, MILLISECOND, SECOND, TaskQueue, Timer
from softhca.verbs.doorbell import RECEIVE_POSTED, SEND_POSTED

# Copying records takes a system call. Unless a UAR shows that the program has rung, we do it only this often.
COPY_INTERVAL: Final = 50 * MICROSECOND
MANY_RECORDS: Final = 1024
# The timer waits for a fraction of the time for which the program has been quiet, within these bounds.
QUIET_FRACTION: Final = 16
SHORTEST_WAIT: Final = MILLISECOND
LONGEST_WAIT: Final = 20 * MILLISECOND
LONGEST_WAIT_TO_FLUSH: Final = SECOND  # Only receives of a QP in the error state can wait this long.


@final
class RecordSource(PolledSource):
    def __init__(self, ring: DoorbellRing) -> None:
        PolledSource.__init__(self)
        self.loop: Loop = ring.loop
        self.area: Buffer = ring.area
        self.task_queue: TaskQueue = ring.task_queue
        self.words = WatchedWords()
        self.registers = UarRegisters()
        self.traps: list[UarTraps] = []
        """One for each process that uses the device."""
        self.timer = Timer(self.loop.scheduler, self.on_timer)

    def fetch(self) -> bool:
        now = self.loop.scheduler.now
        if (
            self.words.copied
            and not self.registers.have_changed(now)
            and now < self.words.looked_at + COPY_INTERVAL
        ):
            return False
        return self.look(False)

    def look_at_all(self) -> bool:
        """Records that are copied or many take long, so they are skipped unless the program has rung."""
        is_slow: bool = self.words.copied > 0 or self.words.announced > MANY_RECORDS
        if is_slow and not self.words.unannounced and not self.registers.take_stores():
            return False
        return self.look(True)

    def look(self, at_all: bool) -> bool:
        scheduler = self.loop.scheduler
        # The tasks that these records start belong to this program's task queue, whichever one is running.
        interrupted = scheduler.current_queue
        scheduler.current_queue = self.task_queue
        try:
            return self.words.look_at_all(scheduler.now) if at_all else self.words.look_at_some(scheduler.now)
        finally:
            scheduler.current_queue = interrupted

    def catch_up(self) -> None:
        """Takes all work that the program has posted so far."""
        if self.look_at_all():
            self.start_polling()

    def start_polling(self) -> None:
        self.area.put(0, DoorbellHeader.wants_scan, 0)
        self.loop.start_polling(self)

    def on_fault(self) -> None:
        """The store has not been made yet, so the registers cannot show it."""
        self.look(True)
        self.start_polling()

    def wake(self) -> None:
        """The shim has kicked, which it may also do when nothing was posted."""
        self.catch_up()
        self.on_timer()

    def on_timer(self) -> None:
        if not self.is_polled and not self.request_wakeup():
            self.start_polling()

    def reconsider(self) -> None:
        """There is a new word or a new process, for which the way of waking that was chosen may not do."""
        self.active_at = self.loop.scheduler.now
        self.area.put(0, DoorbellHeader.wants_scan, SEND_POSTED | RECEIVE_POSTED)
        if self.timer.deadline > self.active_at + SHORTEST_WAIT:
            self.timer.start(SHORTEST_WAIT)

    def request_wakeup(self) -> bool:
        wanted: int = RECEIVE_POSTED if self.words.unannounced else 0
        if self.words.announced and not self.set_traps():
            wanted |= SEND_POSTED
        self.area.put(0, DoorbellHeader.wants_scan, wanted)
        fence()
        if self.look_at_all():  # The program may have posted before the traps or the flag were set.
            self.area.put(0, DoorbellHeader.wants_scan, 0)
            self.active_at = self.loop.scheduler.now
            return False
        if wanted:
            longest: int = LONGEST_WAIT if wanted & SEND_POSTED else LONGEST_WAIT_TO_FLUSH
            quiet_time: int = self.loop.scheduler.now - self.active_at
            self.timer.start(min(max(quiet_time // QUIET_FRACTION, SHORTEST_WAIT), longest))
        else:
            self.timer.cancel()
        return True

    def set_traps(self) -> bool:
        """Returns whether the next store to a UAR will wake the daemon, in whichever process it is made."""
        for traps in self.traps:
            if not traps.protect_all():
                if traps.awaits_store():
                    self.loop.poll_after_sleep(self)
                return False
        return True

    def close(self) -> None:
        self.words.clear()
        self.registers.words.clear()
        self.timer.cancel()
