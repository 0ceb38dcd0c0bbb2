"""Awkward completions and completion events, for one completion queue (CQ) of a program.

Nothing says how soon a finished request appears in its CQ, or in which order two CQs get their entries. So
`late-completions` keeps an adapter's entries back, and then adds them all at once, in their order.
`unordered-cqs` does that for each CQ by itself, so that the entries of two CQs pass each other.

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
# A program sees two CQs pass each other only if it runs between their releases. On a busy machine that takes
# a gap longer than the kernel's time slice, so under `unordered-cqs` some clumps wait this long.
RARE_DELAY = 10 * MILLISECOND
RARE_DELAY_CHANCE = 0.1
SMALLEST_CLUMP, LARGEST_CLUMP = 2, 64
EMPTY_EVENT_CHANCE = 0.5


class Clump:
    """Entries that are kept back, until a delay has passed or enough of them have gathered."""

    def __init__(self, scheduler: Scheduler, random: Random, has_rare_delays: bool) -> None:
        self.scheduler = scheduler
        self.random = random
        self.has_rare_delays = has_rare_delays
        self.held: list[tuple[CompletionQueue, Completion, Task]] = []
        self.size = 0
        self.timer = Timer(scheduler, self.release)

    def add(self, cq: CompletionQueue, completion: Completion, on_overrun: Task) -> None:
        if not self.held:
            self.size = self.random.randint(SMALLEST_CLUMP, LARGEST_CLUMP)
            is_rare = self.has_rare_delays and self.random.random() < RARE_DELAY_CHANCE
            self.timer.start(RARE_DELAY if is_rare else self.random.randint(SHORTEST_DELAY, LONGEST_DELAY))
        self.held.append((cq, completion, on_overrun))
        if len(self.held) >= self.size:
            self.release()

    def release(self) -> None:
        self.timer.cancel()
        held, self.held = self.held, []
        for cq, completion, on_overrun in held:
            if not cq.add(completion):
                self.scheduler.soon(on_overrun)


class AwkwardCq(CqChoices):
    """`clump` and the stream `empty_events` are None if their kinds are off."""

    def __init__(self, clump: Clump | None, empty_events: Random | None, is_strict: bool) -> None:
        self.clump = clump
        self.empty_events = empty_events
        self.is_strict = is_strict
        self.newest_at_arming = 0

    def hold(self, cq: CompletionQueue, completion: Completion, on_overrun: Task) -> bool:
        if self.clump is not None:
            self.clump.add(cq, completion, on_overrun)
        return self.clump is not None

    def release(self) -> None:
        if self.clump is not None:
            self.clump.release()

    def on_stored(self, cq: CompletionQueue) -> None:
        """The program may have armed the CQ and found it empty just before this entry was stored.

        If the adapter learned of that arming only later, it would take the entry for an earlier one.
        """
        if self.is_strict:
            fence()
            cq.notice_arming()

    def notifies_at_arming(self, newest: int, has_unreported_entry: bool) -> bool:
        """Each entry causes at most one empty event, so a program that has no traffic can still sleep."""
        has_new_entry = newest > self.newest_at_arming
        self.newest_at_arming = max(newest, self.newest_at_arming)
        if has_unreported_entry:
            return not self.is_strict
        if self.empty_events is None or not has_new_entry:
            return False
        return self.empty_events.random() < EMPTY_EVENT_CHANCE
