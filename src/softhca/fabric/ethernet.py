"""An Ethernet for RoCE ports, made of the same links and switches.

Its switches forward by a link address, as they would by a MAC. It takes the place of the LID in ports and
bursts, and no program sees it.
"""

from collections.abc import Callable
from typing import Final

from softhca.wire.headers import FIRST_MULTICAST_LID
from softhca.wire.roce import is_multicast_gid

GATEWAY: Final = 0
EVERY_GROUP: Final = FIRST_MULTICAST_LID  # reaches each port that is in any group; its adapter sorts them


class Ethernet:
    def __init__(self) -> None:
        self.neighbours: dict[bytes, int] = {}
        """Link addresses by GID: what ARP would find."""
        self.leads_outside: Callable[[bytes, bytes], bool] = lambda sgid, dgid: False

    def resolve(self, sgid: bytes, dgid: bytes) -> int | None:
        if dgid in self.neighbours:
            return self.neighbours[dgid]
        if is_multicast_gid(dgid):
            return EVERY_GROUP
        return GATEWAY if self.leads_outside(sgid, dgid) else None
