"""Watches one queue pair (QP): it passes the transport's steps on to the checks, and holds messages back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, final

from softhca.native import U64
from softhca.sanitizer.holding import Holds
from softhca.sanitizer.outstanding import check_receives
from softhca.sanitizer.peers import End
from softhca.sanitizer.send_checks import SendChecks
from softhca.sanitizer.send_queue import HeldSendQueue
from softhca.sanitizer.stacks import Stack
from softhca.transport.codes import QpState
from softhca.transport.observer import QpObserver
from softhca.transport.qp import QueuePair
from softhca.transport.queues import Arming
from softhca.transport.scatter import Placement
from softhca.transport.work import SendWqe
from softhca.wire.burst import Burst
from softhca.wire.opcodes import Operation

MAX_HELD_WRITES: Final = 64
UNKNOWN: Final = -1


@final
class WatchedQp(QpObserver):
    """`siblings` has the watched QPs of its open device. `find_command` gives the current command's stack."""

    def __init__(
        self, end: End, holds: Holds, siblings: dict[int, WatchedQp], find_command: Callable[[], Stack]
    ) -> None:
        self.end = end
        self.qp: QueuePair = end.qp
        self.holds = holds
        self.siblings = siblings
        self.find_command = find_command
        self.checks = SendChecks(end)
        self.sends = HeldSendQueue(self.qp, holds, self.checks)
        self.receive_cq_handle: int = UNKNOWN  # An XRC target has no CQ of its own.
        self.max_send_wr: int = UNKNOWN  # It is 0 if not even the provider knows it.
        self.max_inline_data = 0
        self.qp.queues.send = self.sends
        self.qp.observer = self

    def before_state(self, state: QpState) -> None:
        """What has been acknowledged must be delivered, and not flushed."""
        if state is QpState.ERR and self.holds.forget_writes(self):
            self.release_writes()
        if state is QpState.RTR and self.end.keys.released:
            check_receives(self.end)
        self.end.enter(state, self.find_command())

    def on_destroy(self) -> None:
        self.end.destroy()
        self.holds.forget_writes(self)
        del self.siblings[self.qp.number]
        self.qp.observer = None

    def on_announced(self, stack: Stack, refused_inline: U64) -> None:
        self.sends.announce(stack)
        if self.max_send_wr:
            self.checks.check_capacity(self.max_send_wr, self.max_inline_data, refused_inline, stack)

    def on_payload(self, request: SendWqe, burst: Burst) -> None:
        self.checks.on_payload(request, burst)

    def holds_writes(self) -> bool:
        if self.may_hold_writes():
            self.holds.hold_writes(self, self.receive_cq_handle)
            return True
        self.holds.forget_writes(self)
        return False

    def may_hold_writes(self) -> bool:
        """An RDMA WRITE has no completion here, and it must not pass the messages that came before it."""
        placements = self.qp.responder.receiver.scatter.placements
        if not 0 < placements.count <= MAX_HELD_WRITES or self.receive_cq_handle == UNKNOWN:
            return False
        for index in range(placements.count):
            placement: Placement = placements.peek(index)
            if placement.completion is None and placement.burst.head.operation is not Operation.SEND:
                return False
        return self.qp.queues.receive_cq.arming is Arming.DISARMED

    def release_writes(self) -> None:
        if not self.qp.responder.write():
            self.qp.scheduler.soon(self.qp.responder)
