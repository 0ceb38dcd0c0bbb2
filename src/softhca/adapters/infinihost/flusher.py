"""Receives that are posted to a QP in the error state must be flushed, and no doorbell need tell of them."""

from softhca.scheduler import MILLISECOND, Scheduler, Timer
from softhca.transport.codes import QpState
from softhca.transport.qp import QueuePair

LONGEST_INTERVAL = 256 * MILLISECOND


class ReceiveFlusher:
    """Looks at those QPs again and again, ever less often while it finds nothing."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.qps: dict[QueuePair, None] = {}
        self.interval = MILLISECOND
        self.timer = Timer(scheduler, self.poll)

    def watch(self, qp: QueuePair, state: QpState) -> None:
        if state is QpState.ERR and not qp.queues.receive.is_shared:
            self.qps[qp] = None
            self.interval = MILLISECOND
            self.timer.start(self.interval)
        else:
            self.qps.pop(qp, None)

    def poll(self) -> None:
        waiting = [qp for qp in self.qps if qp.queues.receive.posted()]
        for qp in waiting:
            qp.ring_receive_doorbell()
        self.interval = MILLISECOND if waiting else min(self.interval * 2, LONGEST_INTERVAL)
        if self.qps:
            self.timer.start(self.interval)
