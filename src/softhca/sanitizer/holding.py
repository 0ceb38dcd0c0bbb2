"""Decides when the work that is held back for one open device may go on.

A send, READ or atomic waits in its queue until the program polls in vain, or sleeps on a completion event.
A message that has arrived is acknowledged, but is written to its receive only when the program polls that
receive's completion queue (CQ). Both are legal: nothing is promised about a buffer before its completion.

Some programs never poll, and watch their memory instead. So all work goes on by itself after a short time.
That time is counted in ticks, and a tick does not count if the program had no processor during it.
"""

from __future__ import annotations

from collections import deque
from typing import Protocol

from softhca.host.doorbell_area import DoorbellHeader
from softhca.host.doorbells import DoorbellRing
from softhca.sanitizer.starvation import StarvationCheck
from softhca.scheduler import MILLISECOND, NEVER, Timer
from softhca.transport.qp import QueuePair
from softhca.transport.queues import Arming

TICK = MILLISECOND
HOLD_TICKS = 6
MAX_STARVED_TICKS = 200
# We cannot see the polls of a program that reads its CQs itself, and each of its messages would take the
# whole time. So after this many holds in a row have run out, those that no verb has announced get shorter.
MAX_EXPIRED_HOLDS = 32
SHORT_HOLD_TICKS = 1
CQ_BITS = DoorbellHeader.holds_receives.width
ALL_CQS = (1 << CQ_BITS) - 1


class SendHolder(Protocol):
    qp: QueuePair

    def release_sends(self, count: int) -> None: ...


class WriteHolder(Protocol):
    qp: QueuePair

    def release_writes(self) -> None: ...


def has_armed_cq(qp: QueuePair) -> bool:
    return any(cq.arming is not Arming.DISARMED for cq in (qp.queues.send_cq, qp.queues.receive_cq))


class Holds:
    def __init__(self, ring: DoorbellRing, pid: int) -> None:
        self.pid = pid
        """The process that has used the device last."""
        self.area = ring.area
        self.task_queue = ring.task_queue
        self.scheduler = ring.loop.scheduler
        self.sends: deque[tuple[int, SendHolder, int]] = deque()
        """The deadline, the queue and the number of the requests, oldest first."""
        self.writes: dict[WriteHolder, tuple[int, int]] = {}
        """The deadline, and the bit of the receive CQ."""
        self.expired = 0
        """How many holds in a row have run out, with no poll or sleep between them."""
        self.ticks = self.starved_ticks = 0
        self.starvation = StarvationCheck()
        self.timer = Timer(self.scheduler, self.on_tick)

    def new_deadline(self, is_announced: bool) -> int:
        if not self.timer.is_running():
            self.timer.start(TICK)
        return self.ticks + (
            HOLD_TICKS if is_announced or self.expired < MAX_EXPIRED_HOLDS else SHORT_HOLD_TICKS
        )

    def hold_sends(self, queue: SendHolder, count: int, is_announced: bool) -> None:
        self.sends.append((self.new_deadline(is_announced), queue, count))
        self.area.put(0, DoorbellHeader.holds_sends, 1)

    def hold_writes(self, qp: WriteHolder, cq_handle: int) -> None:
        if qp not in self.writes:
            self.writes[qp] = self.new_deadline(False), 1 << cq_handle % CQ_BITS
            self.show_writes()

    def forget_writes(self, qp: WriteHolder) -> bool:
        """Returns whether any were held."""
        if self.writes.pop(qp, None) is None:
            return False
        self.show_writes()
        return True

    def show_writes(self) -> None:
        self.area.put(0, DoorbellHeader.holds_receives, sum({bit for _, bit in self.writes.values()}))

    def forget_sends(self, queue: SendHolder) -> None:
        self.sends = deque(one for one in self.sends if one[1] is not queue)

    def release_sends(self, due_by: int = NEVER) -> None:
        # The work belongs to this program's task queue, whichever one is running.
        interrupted, self.scheduler.current_queue = self.scheduler.current_queue, self.task_queue
        while self.sends and self.sends[0][0] <= due_by:
            _, queue, count = self.sends.popleft()
            queue.release_sends(count)
        self.scheduler.current_queue = interrupted
        self.area.put(0, DoorbellHeader.holds_sends, bool(self.sends))

    def release_writes(self, cq_bits: int = ALL_CQS, due_by: int = NEVER) -> None:
        due = [qp for qp, (deadline, bit) in self.writes.items() if bit & cq_bits and deadline <= due_by]
        for qp in due:
            del self.writes[qp]
        self.show_writes()
        for qp in due:
            qp.release_writes()

    def release_all(self) -> None:
        self.release_writes()
        self.release_sends()

    def on_poll(self, cq_bits: int) -> None:
        self.expired = 0
        self.release_writes(cq_bits)

    def on_empty_poll(self) -> None:
        self.expired = 0
        self.release_sends()

    def on_sleep(self) -> None:
        """A program that has armed no CQ waits for something else, such as a socket."""
        holders: list[SendHolder | WriteHolder] = [*self.writes, *(queue for _, queue, _ in self.sends)]
        if any(has_armed_cq(holder.qp) for holder in holders):
            self.expired = 0
            self.release_all()

    def on_tick(self) -> None:
        held = len(self.sends) + len(self.writes)
        if held and self.starved_ticks < MAX_STARVED_TICKS and self.starvation.is_starved(self.pid):
            self.starved_ticks += 1
        else:
            self.ticks, self.starved_ticks = self.ticks + 1, 0
            self.release_writes(due_by=self.ticks)
            self.release_sends(due_by=self.ticks)
            self.expired += len(self.sends) + len(self.writes) < held
        if self.sends or self.writes:
            self.timer.start(TICK)
