"""Counts and explains the requests that a port drops because no agent serves them.

A Get or a Set is refused with a response, so its sender knows. Any other request is dropped in silence, and
its sender can only time out.
"""

from softhca.fabric.counters import Counters
from softhca.mad.messages import MadAddress
from softhca.mad.tracing import describe_peer, name_of
from softhca.trace import explain
from softhca.wire.mad import Mad, MadClass, Method

# These only announce something. They still come for a while after the program that wanted them has ended.
ANNOUNCEMENTS = (Method.TRAP, Method.TRAP_REPRESS, Method.REPORT)
ADVICE: dict[int, str] = {
    MadClass.SUBNET_ADMINISTRATION: "start a subnet manager",
    MadClass.COMMUNICATION_MANAGEMENT: "start the server before its client",
}
USUAL_ADVICE = "call umad_register there, with this method in its mask, before the peer sends"


class UnservedRequests:
    """Those of one node or device, which `place` names. Each class and method is explained once."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.explained: set[tuple[int, int]] = set()

    def add(self, mad: Mad, peer: MadAddress, port: int, counters: Counters) -> None:
        if mad.method in ANNOUNCEMENTS:
            return
        counters.dropped_mads += 1
        if (mad.mad_class, mad.method) not in self.explained:
            self.explained.add((mad.mad_class, mad.method))
            explain(
                self.place,
                f"port {port} dropped {name_of(mad)} from {describe_peer(mad, peer)}: no agent serves that "
                f"class and method; {ADVICE.get(mad.mad_class, USUAL_ADVICE)}",
            )
