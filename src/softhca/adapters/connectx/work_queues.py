"""The queues of one QP together, and the watch on the doorbell record that they share."""

from __future__ import annotations

from typing import final

from softhca.adapters.connectx.completion_queue import CqeRing
from softhca.adapters.connectx.formats import QueueRecord
from softhca.adapters.connectx.receive_queue import ReceiveWorkQueue
from softhca.adapters.connectx.send_queue import SendWorkQueue
from softhca.native import U64
from softhca.transport.codes import QpState
from softhca.transport.context import Queues
from softhca.transport.qp import QueuePair
from softhca.transport.queues import CompletionQueue
from softhca.transport.work import Completion
from softhca.verbs.doorbell import Doorbell, RecordWatch, RecordWatcher
from softhca.verbs.qp import SENDING_STATES


@final
class RecordDoorbell(Doorbell):
    """Rings for one counter of a QP's record, while it is started."""

    def __init__(self, qp: QueuePair, is_for_sends: bool) -> None:
        self.qp = qp
        self.is_for_sends = is_for_sends
        self.watch: RecordWatch | None = None

    def ring(self, value: U64) -> None:
        if self.is_for_sends:
            self.qp.ring_send_doorbell()
        else:
            self.qp.ring_receive_doorbell()

    def start(self, watcher: RecordWatcher, queue: SendWorkQueue) -> None:
        if self.watch is None:
            field = QueueRecord.send_blocks if self.is_for_sends else QueueRecord.receives
            self.watch = watcher.watch(queue.record, field.offset, self, self.is_for_sends)

    def stop(self) -> None:
        if self.watch is not None:
            self.watch.cancel()
        self.watch = None


@final
class WorkQueues(Queues):
    """Each CQE of this QP carries `user_index`, by which the program finds its own structure for the QP."""

    def __init__(
        self,
        send: SendWorkQueue,
        receive: ReceiveWorkQueue,
        send_cq: CqeRing,
        receive_cq: CqeRing,
        user_index: int,
    ) -> None:
        Queues.__init__(self, send, receive, send_cq, receive_cq)
        self.send_queue = send
        self.receive_queue = receive
        self.user_index = user_index
        self.watcher: RecordWatcher | None = None
        self.send_doorbell: RecordDoorbell | None = None
        self.receive_doorbell: RecordDoorbell | None = None

    def attach(self, qp: QueuePair, watcher: RecordWatcher | None) -> None:
        """A kernel user needs no watcher, because it rings by a call."""
        self.send_queue.qp = qp
        self.watcher = watcher
        if self.send_queue.blocks:
            self.send_doorbell = RecordDoorbell(qp, True)
        if self.receive_queue.count and not self.receive_queue.is_shared:
            self.receive_doorbell = RecordDoorbell(qp, False)

    def follow_state(self, state: QpState) -> None:
        """Call this with each new state of the QP, and with RESET before its memory is released.

        A receive is fetched when a message needs it. Only in the error state must it be noticed at once.
        """
        self.set_watched(self.send_doorbell, state in SENDING_STATES)
        self.set_watched(self.receive_doorbell, state is QpState.ERR)

    def set_watched(self, doorbell: RecordDoorbell | None, is_watched: bool) -> None:
        if doorbell is None or self.watcher is None:
            return
        if is_watched:
            doorbell.start(self.watcher, self.send_queue)
        else:
            doorbell.stop()

    def add_receipt(self, completion: Completion) -> None:
        completion.qp_handle = self.user_index


@final
class SrqCompletions(CompletionQueue):
    """The CQ as one XRC SRQ uses it. Its CQEs carry the SRQ's user index, since the QP may be another's."""

    def __init__(self, cq: CqeRing, user_index: int) -> None:
        CompletionQueue.__init__(self)
        self.cq = cq
        self.choices = cq.choices
        self.user_index = user_index

    def name_request(self, what: str, wr_id: U64) -> str:
        return self.cq.name_request(what, wr_id)

    def add(self, completion: Completion) -> bool:
        completion.qp_handle = self.user_index
        return self.cq.add(completion)
