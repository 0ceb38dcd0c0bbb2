"""What follows from each class of error that a responder finds in a request (IBA 9.9.3).

On a reliable service the responder sends a negative acknowledgement (NAK) whose code tells the requester what
went wrong, and both QPs go to the error state. Both programs are told. The requester's program gets a
completion with an error status. The responder's program gets one too if the message has taken a receive,
and an asynchronous event if it has not.

On an unreliable service nobody answers. A bad request is dropped and the QP carries on. Only a local error,
which is one in the responder's own receive or memory, ends the QP.
"""

from dataclasses import dataclass
from errno import EFAULT, EPERM, ESRCH, ESTALE
from typing import Final

from softhca.transport.codes import Event, Status
from softhca.wire.headers import NakCode

NO_SUCH_QP: Final[str] = "has no such QP, or it is in the RESET state"


@dataclass(frozen=True, eq=False)
class ErrorClass:
    nak: NakCode
    status: Status
    """Completes the receive that the message has taken."""
    event: Event
    """Is raised if the message has taken no receive."""
    is_local: bool = False


INVALID_REQUEST: Final[ErrorClass] = ErrorClass(
    NakCode.INVALID_REQUEST, Status.REM_INV_REQ_ERR, Event.QP_REQ_ERR
)
ACCESS_VIOLATION: Final[ErrorClass] = ErrorClass(
    NakCode.REMOTE_ACCESS_ERROR, Status.LOC_ACCESS_ERR, Event.QP_ACCESS_ERR
)
LOCAL_LENGTH_ERROR: Final[ErrorClass] = ErrorClass(
    NakCode.INVALID_REQUEST, Status.LOC_LEN_ERR, Event.QP_FATAL, is_local=True
)
LOCAL_PROTECTION_ERROR: Final[ErrorClass] = ErrorClass(
    NakCode.REMOTE_OPERATIONAL_ERROR, Status.LOC_PROT_ERR, Event.QP_FATAL, is_local=True
)
MALFORMED_RECEIVE: Final[ErrorClass] = ErrorClass(
    NakCode.REMOTE_OPERATIONAL_ERROR, Status.LOC_QP_OP_ERR, Event.QP_FATAL, is_local=True
)
# A request names an XRC SRQ that does not exist, or one of another domain. The specification gives that a NAK
# code and events of their own. Linux's verbs have neither, and Mellanox's adapters report these instead.
XRC_VIOLATION: Final[ErrorClass] = ErrorClass(
    NakCode.INVALID_REQUEST, Status.REM_INV_REQ_ERR, Event.QP_ACCESS_ERR
)
# Anyone can send a long datagram, so it counts as the sender's mistake and cannot end the QP.
DATAGRAM_TOO_LONG: Final[ErrorClass] = ErrorClass(
    NakCode.INVALID_REQUEST, Status.LOC_LEN_ERR, Event.QP_REQ_ERR
)

LOCAL_ERRORS: Final[dict[Status, ErrorClass]] = {
    one.status: one for one in (LOCAL_LENGTH_ERROR, LOCAL_PROTECTION_ERROR, MALFORMED_RECEIVE)
}
"""The class of error for a receive that its adapter has marked with this status."""

REQUESTER_STATUS: Final[dict[int, Status]] = {
    NakCode.INVALID_REQUEST: Status.REM_INV_REQ_ERR,
    NakCode.REMOTE_ACCESS_ERROR: Status.REM_ACCESS_ERR,
    NakCode.REMOTE_OPERATIONAL_ERROR: Status.REM_OP_ERR,
}
"""The status with which the requester completes the request that a NAK refuses."""


class TransportError(Exception):
    """A check has failed. The text says why."""

    def __init__(self, error_class: ErrorClass, reason: str) -> None:
        super().__init__(reason)
        self.error_class = error_class


class ReceiverNotReady(Exception):
    """The message needs a receive and none is posted (RNR). This ends no QP, and RC tries again later."""


def status_after_fault(errno: int) -> Status:
    """How a send ends whose memory cannot be reached. If its program is gone, nobody needs an explanation."""
    return Status.WR_FLUSH_ERR if errno == ESRCH else Status.LOC_PROT_ERR


def describe_fault(errno: int) -> str:
    if errno == EFAULT:
        return "registered memory was unmapped or made inaccessible"
    if errno == ESTALE:
        return "the region's memory was freed or unmapped, or the process that registered it has ended"
    if errno == EPERM:
        return "the program no longer lets the fabric reach its memory (PR_SET_DUMPABLE, or setuid)"
    return f"access to the program's memory failed with errno {errno}"
