"""Flow control for paths that leave the fabric. Its own links lose nothing, but a socket's buffer does."""

from typing import Final

from softhca.scheduler import MILLISECOND, Scheduler, Task, Timer

PACKETS_PER_TICK: Final = 32
TICK: Final = MILLISECOND
WINDOW: Final = 64  # packets that one QP leaves unacknowledged; a default buffer holds about 180


class Pacer:
    """An adapter's QPs share one. Datagrams and READ responses have no ACKs, so only time holds them back."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.allowance = PACKETS_PER_TICK
        self.waiting: list[Task] = []
        self.timer = Timer(scheduler, self.tick)

    def grant(self, task: Task, wanted: int) -> int:
        """How many packets it may send now. If none, it gets another turn when it may."""
        granted = min(wanted, self.allowance)
        self.allowance -= granted
        if not granted and task not in self.waiting:
            self.waiting.append(task)
        if not self.timer.is_running():
            self.timer.start(TICK)
        return granted

    def tick(self) -> None:
        self.allowance = PACKETS_PER_TICK
        waiting, self.waiting = self.waiting, []
        for task in waiting[1:] + waiting[:1]:  # the first to wait was the last to send
            self.scheduler.later(task)

    def forget(self, tasks: tuple[Task, ...]) -> None:
        self.waiting = [task for task in self.waiting if task not in tasks]
