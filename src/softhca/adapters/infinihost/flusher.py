"""Flushes receives that are posted to a queue pair (QP) in the error state.

Such a receive must complete with a flush error. But an Arbel has no receive doorbell, and the shim holds back
a Tavor's, so nothing tells the card of the new request. The card has to poll for it.
"""

from softhca.scheduler import MILLISECOND, Scheduler, Timer
from softhca.transport.codes import QpState
from softhca.transport.qp import QueuePair

LONGEST_INTERVAL = 256 * MILLISECOND


class ReceiveFlusher:
    """Polls the QPs that are in the error state. The interval doubles each time that it finds nothing."""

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
