"""The points at which a checker watches a queue pair (QP), and may delay its work. sanitizer/ has one."""

from __future__ import annotations

from softhca.transport.codes import QpState
from softhca.transport.work import SendWqe
from softhca.wire.burst import Burst


class QpObserver:
    def before_state(self, state: QpState) -> None:
        """The QP is about to enter this state, and has the attributes that come with it already."""
        raise NotImplementedError

    def on_payload(self, request: SendWqe, burst: Burst) -> None:
        """The requester has read the burst's payload from the program's memory."""
        raise NotImplementedError

    def holds_writes(self) -> bool:
        """Whether the responder's queued writes, with their completions, are to stay queued for now."""
        raise NotImplementedError

    def on_destroy(self) -> None:
        raise NotImplementedError
