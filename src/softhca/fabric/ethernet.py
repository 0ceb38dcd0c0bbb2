"""An Ethernet for ports that speak RoCE (RDMA over Converged Ethernet), made of the same links and switches.

Its switches forward by a link address, as they would by a MAC. It takes the place of the LID in ports and
bursts, and no program sees it.
"""

from collections.abc import Callable
from typing import Final

from softhca.wire.headers import FIRST_MULTICAST_LID
from softhca.wire.roce import IPV4_PREFIX, LOCAL_MAC_PREFIX, is_multicast_gid

GATEWAY: Final = 0  # All hosts outside the fabric have this link address.
# This link address reaches each guest, and each port that is in any multicast group. The receiver then checks
# the group's address.
EVERY_GROUP: Final = FIRST_MULTICAST_LID


class Ethernet:
    def __init__(self) -> None:
        self.neighbours: dict[bytes, int] = {}
        """The link address of each GID, which ARP would find on a real Ethernet."""
        self.leads_outside: Callable[[bytes, bytes], bool] = lambda sgid, dgid: False

    def resolve(self, sgid: bytes, dgid: bytes) -> int | None:
        if dgid in self.neighbours:
            return self.neighbours[dgid]
        if is_multicast_gid(dgid):
            return EVERY_GROUP
        return GATEWAY if self.leads_outside(sgid, dgid) else None

    def resolve_mac(self, mac: bytes) -> int:
        """A frame for an unknown MAC address goes where a broadcast goes, as on a real Ethernet."""
        return self.neighbours.get(IPV4_PREFIX + mac.removeprefix(LOCAL_MAC_PREFIX), EVERY_GROUP)
