"""Awkward completions and completion events, for one completion queue (CQ) of a program.

Nothing says how soon a finished request appears in its CQ, or in which order two CQs get their entries. So
`late-completions` keeps entries back, and then adds them all at once, in their order.

Arming a CQ promises an event only for an entry that is added afterwards (IBA 11.4.2.2), and `strict-arming`
gives no other. The manual page of ibv_get_cq_event warns that an event may come for an entry that has been
polled already. `empty-events` answers some armings with such an event, which uses the arming up.
"""

from random import Random

from softhca.native import fence
from softhca.scheduler import MICROSECOND, MILLISECOND, Scheduler, Task, Timer
from softhca.transport.queues import CompletionQueue, CqChoices
from softhca.transport.work import Completion

SHORTEST_DELAY, LONGEST_DELAY = 100 * MICROSECOND, MILLISECOND
SMALLEST_CLUMP, LARGEST_CLUMP = 2, 64
EMPTY_EVENT_CHANCE = 0.5


class AwkwardCq(CqChoices):
    """`delays` and `empty_events` are the streams of those kinds, or None for a kind that is off."""

    def __init__(
        self, scheduler: Scheduler, delays: Random | None, empty_events: Random | None, is_strict: bool
    ) -> None:
        self.scheduler = scheduler
        self.delays = delays
        self.empty_events = empty_events
        self.is_strict = is_strict
        self.held: list[tuple[CompletionQueue, Completion, Task]] = []
        self.clump_size = 0
        self.timer = Timer(scheduler, self.release)
        self.newest_at_arming = 0

    def hold(self, cq: CompletionQueue, completion: Completion, on_overrun: Task) -> bool:
        if self.delays is None:
            return False
        if not self.held:
            self.clump_size = self.delays.randint(SMALLEST_CLUMP, LARGEST_CLUMP)
            self.timer.start(self.delays.randint(SHORTEST_DELAY, LONGEST_DELAY))
        self.held.append((cq, completion, on_overrun))
        if len(self.held) >= self.clump_size:
            self.release()
        return True

    def release(self) -> None:
        self.timer.cancel()
        held, self.held = self.held, []
        for cq, completion, on_overrun in held:
            if not cq.add(completion):
                self.scheduler.soon(on_overrun)

    def on_stored(self, cq: CompletionQueue) -> None:
        """The program may have armed the CQ and found it empty just before this entry was stored.

        If the adapter learned of that arming only later, it would take the entry for an earlier one.
        """
        if self.is_strict:
            fence()
            cq.notice_arming()

    def notifies_at_arming(self, newest: int, has_unreported_entry: bool) -> bool:
        """Each entry causes at most one empty event, so a program that has no traffic can still sleep."""
        has_new_entry, self.newest_at_arming = (
            newest > self.newest_at_arming,
            max(newest, self.newest_at_arming),
        )
        if has_unreported_entry:
            return not self.is_strict
        if self.empty_events is None or not has_new_entry:
            return False
        return self.empty_events.random() < EMPTY_EVENT_CHANCE
