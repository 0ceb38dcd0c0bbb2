"""What every id of the communication manager (CM) has: a number, a state, a peer, and retransmission.

An id is one end of a connection (connection.py), or of a service ID resolution (sidr.py). It has at most one
message that waits for an answer, and one timer.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from enum import Enum, auto

from softhca.host.ib_cm.describe import TITLES, describe_message
from softhca.host.ib_cm.handler import IGNORE_EVENTS, CmHandler
from softhca.mad.dispatch import Dispatcher
from softhca.mad.messages import MadAddress
from softhca.scheduler import Timer
from softhca.trace import TRACE_CM
from softhca.wire.cm import CM_CLASS_VERSION, CmMessage
from softhca.wire.headers import TIME_UNIT
from softhca.wire.mad import BASE_VERSION, MadClass, Method

RESPONSE_TIMEOUT = 20  # 4.3 s, as in Linux.
MAX_RETRIES = 15  # As many as the field of a REQ holds, as in Linux.
LONGEST_TIMEOUT = 24  # 69 s. A peer could ask us to wait for hours, so longer times are cut to this.
HIGHEST_ID = (1 << CmMessage.local_id.width) - 1


def timeout_ns(exponent: int) -> int:
    """Converts the value of a timeout field to nanoseconds."""
    return TIME_UNIT << min(exponent, LONGEST_TIMEOUT)


class CmState(Enum):
    """The states of IBA 12.9, spelled as in Linux. An MRA changes only the timer here, and not the state."""

    IDLE = auto()
    REQ_SENT = auto()
    REQ_RCVD = auto()
    REP_SENT = auto()
    REP_RCVD = auto()
    ESTABLISHED = auto()
    DREQ_SENT = auto()
    DREQ_RCVD = auto()
    TIMEWAIT = auto()
    SIDR_REQ_SENT = auto()
    SIDR_REQ_RCVD = auto()


class CmPort:
    """What the ids of one port share: their table, and the way down to the MAD layer."""

    def __init__(self, dispatcher: Dispatcher, guid: int, last_number: int) -> None:
        self.dispatcher = dispatcher
        self.place = dispatcher.place
        self.guid = guid
        """The globally unique identifier (GUID) of the port's adapter."""
        self.last_number = last_number
        self.ids: dict[int, BaseCmId] = {}

    def next_number(self) -> int:
        """Gives a communication id or a transaction id. It skips 0, which in a message means "not known"."""
        self.last_number = self.last_number % HIGHEST_ID + 1
        return self.last_number

    def unused_id(self) -> int:
        candidates = (self.next_number() for _ in range(len(self.ids) + 1))
        return next(number for number in candidates if number not in self.ids)

    def send(self, message: CmMessage, transaction: int, peer: MadAddress, is_repeated: bool = False) -> None:
        """Every CM message has the method Send, so the MAD layer would take an answer for a new request.

        `Dispatcher.send` would then replace its transaction id, which must stay that of the request. So the
        message is transmitted directly.
        """
        message.base_version, message.mad_class = BASE_VERSION, MadClass.COMMUNICATION_MANAGEMENT
        message.class_version, message.method = CM_CLASS_VERSION, Method.SEND
        message.attribute, message.transaction = message.ATTRIBUTE, transaction
        if TRACE_CM.is_on:
            action = "retransmits" if is_repeated else "sends"
            TRACE_CM.log(self.place, f"CM {action} {describe_message(message, 'to', peer)}")
        self.dispatcher.transmit(message, peer)


class BaseCmId(ABC):
    def __init__(self, port: CmPort, peer: MadAddress, handler: CmHandler = IGNORE_EVENTS) -> None:
        self.port = port
        self.peer = peer
        self.handler = handler
        self.state = CmState.IDLE
        self.local_id = port.unused_id()
        self.transaction = self.local_id
        self.timer = Timer(port.dispatcher.scheduler, self.on_timeout)
        self.response_timeout = timeout_ns(RESPONSE_TIMEOUT)
        self.max_retries = MAX_RETRIES
        self.retries_left = 0
        self.unanswered: CmMessage | None = None
        port.ids[self.local_id] = self

    def trace(self, text: str) -> None:
        TRACE_CM.log(self.port.place, f"CM id {self.local_id:#x}: {text}")

    def set_state(self, state: CmState) -> None:
        if TRACE_CM.is_on and state is not self.state:
            self.trace(f"{self.state.name} to {state.name}")
        self.state = state

    def send(self, message: CmMessage) -> None:
        self.port.send(message, self.transaction, self.peer)

    def retransmit(self, message: CmMessage) -> None:
        self.port.send(message, self.transaction, self.peer, is_repeated=True)

    def send_until_answered(self, message: CmMessage) -> None:
        self.unanswered, self.retries_left = message, self.max_retries
        self.timer.start(self.response_timeout)
        self.send(message)

    def stop_retransmitting(self) -> None:
        self.unanswered = None
        self.timer.cancel()

    def on_timeout(self) -> None:
        """The answer to `unanswered` has not come in time."""
        assert self.unanswered is not None
        if self.retries_left:
            self.retries_left -= 1
            self.timer.start(self.response_timeout)
            self.retransmit(self.unanswered)
            return
        if TRACE_CM.is_on:
            self.trace(f"gives up on its {TITLES[type(self.unanswered)]} after {self.max_retries} retries")
        self.give_up()

    def give_up(self) -> None:
        self.release()
        self.handler.on_unreachable()

    def release(self) -> None:
        """Removes the id from its port's tables. It sends nothing to the peer."""
        self.stop_retransmitting()
        self.timer.close()  # It refers back to the id, and such a cycle would wait for the garbage collector.
        self.port.ids.pop(self.local_id, None)
        self.set_state(CmState.IDLE)

    def destroy(self) -> None:
        """The user is done with the id, and gets no more events. The id may live on, to inform the peer."""
        self.handler = IGNORE_EVENTS
        self.shut_down()

    @abstractmethod
    def shut_down(self) -> None:
        """Sends whatever the peer needs to end its side too, and makes sure that the id will be released."""
