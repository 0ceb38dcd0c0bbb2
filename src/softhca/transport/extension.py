"""The points at which a vendor's extension of a reliable connection plugs into a QP. opfn.py is one.

An extension can send requests of its own, which are called internal. They take PSNs among the program's
requests and are sent again like them, but the program never learns of them: they take no slot of its send
queue, get no completion, and count against none of its limits.
"""

from __future__ import annotations

from softhca.native import U64
from softhca.transport.codes import QpState
from softhca.transport.work import SendWqe
from softhca.wire.burst import Burst


class Extension:
    def on_state(self, state: QpState) -> None:
        """The QP has entered this state."""
        raise NotImplementedError

    def on_send(self, burst: Burst) -> None:
        """The QP is about to send this request or response, whose headers may still be changed."""
        raise NotImplementedError

    def on_receive(self, burst: Burst) -> None:
        """This request or response has passed the QP's header checks."""
        raise NotImplementedError

    def next_request(self) -> SendWqe | None:
        """The requester asks this before it takes the program's next request. The result is an atomic."""
        raise NotImplementedError

    def on_response(self, request: SendWqe, value: U64) -> None:
        """The peer has answered an internal request with this value."""
        raise NotImplementedError

    def on_timeout(self, request: SendWqe) -> None:
        """An internal request has used up its retries. The QP carries on."""
        raise NotImplementedError

    def claims(self, request: Burst) -> bool:
        """Whether this request of the peer is an atomic that `respond` answers, in place of memory."""
        raise NotImplementedError

    def respond(self, request: Burst) -> U64:
        raise NotImplementedError
