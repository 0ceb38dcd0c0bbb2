"""Receives that are posted to a QP in the error state must be flushed, and no doorbell need tell of them."""

from softhca.scheduler import MILLISECOND, Scheduler, Timer
from softhca.transport.codes import QpState
from softhca.transport.qp import QueuePair

LONGEST_PAUSE = 256 * MILLISECOND


class ReceiveFlusher:
    """Looks at those QPs again and again, ever less often while it finds nothing."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.qps: dict[QueuePair, None] = {}
        self.pause = MILLISECOND
        self.timer = Timer(scheduler, self.look)

    def watch(self, qp: QueuePair, state: QpState) -> None:
        if state is QpState.ERR and not qp.queues.receive.is_shared:
            self.qps[qp] = None
            self.pause = MILLISECOND
            self.timer.start(self.pause)
        else:
            self.qps.pop(qp, None)

    def look(self) -> None:
        waiting = [qp for qp in self.qps if qp.queues.receive.posted()]
        for qp in waiting:
            qp.ring_receive_doorbell()
        self.pause = MILLISECOND if waiting else min(self.pause * 2, LONGEST_PAUSE)
        if self.qps:
            self.timer.start(self.pause)
