"""What connections and service lookups share: an id, a peer, and a message that is repeated."""

from __future__ import annotations

from typing import TYPE_CHECKING

from softhca.mad.messages import MadAddress
from softhca.scheduler import Timer
from softhca.wire.cm import TIME_UNIT, Message, Rej, Rep, SidrRep

if TYPE_CHECKING:
    from softhca.host.ib_cm.manager import CommunicationManager

RESPONSE_TIMEOUT = 20  # 4.3 s, and as many retries as the field holds: Linux's choices
MAX_RETRIES = 15
LONGEST_TIMEOUT = 24  # 69 s; a peer may ask for hours


def duration(exponent: int) -> int:
    return TIME_UNIT << min(exponent, LONGEST_TIMEOUT)


class Owner:
    """Who hears how an exchange goes. This one is deaf: it stands in once the real one has left."""

    def replied(self, reply: Rep) -> None:
        """It must `confirm` or `reject`."""

    def established(self) -> None: ...

    def rejected(self, rejection: Rej) -> None: ...

    def unreachable(self) -> None: ...

    def disconnected(self, is_answered: bool) -> None: ...

    def left_timewait(self) -> None:
        """No packet of the connection is in flight any more, so its QP can be used again."""

    def looked_up(self, reply: SidrRep) -> None: ...


NOBODY = Owner()


class Exchange:
    def __init__(self, manager: CommunicationManager, peer: MadAddress, owner: Owner) -> None:
        self.manager = manager
        self.peer = peer
        self.owner = owner
        self.local_id = manager.enter(self)
        self.transaction = self.local_id
        self.timer = Timer(manager.scheduler, self.expire)
        self.timeout = duration(RESPONSE_TIMEOUT)
        self.max_retries = MAX_RETRIES
        self.retries = 0
        self.unanswered: Message | None = None

    def send(self, message: Message) -> None:
        self.manager.send(message, self.transaction, self.peer)

    def insist(self, message: Message) -> None:
        """Sends it again and again, until `settle`."""
        self.unanswered, self.retries = message, self.max_retries
        self.timer.start(self.timeout)
        self.send(message)

    def settle(self) -> None:
        self.unanswered = None
        self.timer.cancel()

    def expire(self) -> None:
        if self.unanswered is None or not self.retries:
            self.give_up()
            return
        self.retries -= 1
        self.timer.start(self.timeout)
        self.send(self.unanswered)

    def give_up(self) -> None:
        self.end()
        self.owner.unreachable()

    def end(self) -> None:
        """Forgets the exchange, without a word to the peer."""
        self.settle()
        self.manager.exchanges.pop(self.local_id, None)

    def abandon(self) -> None:
        """The owner leaves. The peer is told whatever it needs to let go too."""
        self.owner = NOBODY
        self.end()
