"""The events that the communication manager (CM) reports to the user of an id."""

from softhca.wire.cm import Rej, Rep, SidrRep


class CmHandler:
    """A user overrides the events that it wants. Linux calls this an `ib_cm_handler`."""

    def on_rep(self, rep: Rep) -> None:
        """The server has accepted. The user must answer with `send_rtu` or `send_rej`."""

    def on_established(self) -> None:
        """The client has confirmed our reply."""

    def on_rej(self, rej: Rej) -> None:
        """The peer has refused the connection, or has withdrawn its request."""

    def on_unreachable(self) -> None:
        """A request or a reply got no answer, in spite of all retransmissions."""

    def on_disconnected(self, has_timed_out: bool) -> None:
        """The peer has asked to disconnect, or our own request to do so was answered or has timed out."""

    def on_timewait_exit(self) -> None:
        """No packet of the connection is in the fabric any more, so its queue pair can be used again."""

    def on_sidr_rep(self, rep: SidrRep) -> None:
        """The peer has answered a service ID resolution."""


IGNORE_EVENTS = CmHandler()
"""The handler of an id that has no user yet, or whose user has destroyed it."""
