"""Compares the two ends of a connection.

Each program sets its own queue pair (QP) up from what its peer has told it, and no packet carries these
attributes. So a real adapter cannot notice a disagreement until some later message happens to depend on it.
"""

from __future__ import annotations

from typing import NamedTuple

from softhca.api.findings import MTU_MISMATCH, PSN_MISMATCH, QPN_MISMATCH, READ_LIMIT_MISMATCH, FindingKind
from softhca.sanitizer.log import FindingLog, ProgramId
from softhca.sanitizer.memory import RegionKeys
from softhca.sanitizer.stacks import Stack
from softhca.transport.codes import Access, QpState
from softhca.transport.qp import QueuePair
from softhca.wire.headers import PSN_MASK

RECEIVING_STATES = (QpState.RTR, QpState.RTS, QpState.SQD, QpState.SQE)
FETCHING_ACCESS = Access.REMOTE_READ | Access.REMOTE_ATOMIC


class Transition(NamedTuple):
    """The call that took a QP to RTR or to RTS, and the first packet sequence number (PSN) that it gave."""

    stack: Stack
    psn: int


class End:
    """One QP. `ends` has all that the sanitizer watches, by their numbers, and `keys` are its adapter's."""

    def __init__(
        self, qp: QueuePair, owner: ProgramId, log: FindingLog, keys: RegionKeys, ends: dict[int, list[End]]
    ) -> None:
        self.qp = qp
        self.owner = owner
        self.log = log
        self.keys = keys
        self.ends = ends
        self.rtr: Transition | None = None
        self.rts: Transition | None = None
        self.peer: End | None = None
        self.is_path_compared = self.are_sends_compared = self.is_destroyed = False
        ends.setdefault(qp.number, []).append(self)

    def __str__(self) -> str:
        return f"QP {self.qp.number:#x} of process {self.owner.pid} on {self.owner.node}"

    def report(self, kind: FindingKind, message: str, *calls: tuple[str, Stack]) -> None:
        self.log.report(kind, self.owner, f"QP {self.qp.number:#x}: {message}", *calls)

    def enter(self, state: QpState, stack: Stack) -> None:
        qp = self.qp
        if state is QpState.RTR:
            self.rtr = Transition(stack, qp.responder.expected_psn)
        elif state is QpState.RTS and qp.state is QpState.RTR:
            self.rts = Transition(stack, qp.outstanding.next_psn & PSN_MASK)
        elif state is QpState.RESET:
            self.rtr = self.rts = self.peer = None
            self.is_path_compared = self.are_sends_compared = False

    def destroy(self) -> None:
        """Ends that have never sent are compared here, provided that they are still connected."""
        if (peer := self.find_peer()) is not None and peer.leads_to(self):
            self.compare_with(peer)
        self.is_destroyed = True
        self.ends[self.qp.number].remove(self)
        if not self.ends[self.qp.number]:
            del self.ends[self.qp.number]

    def leads_to(self, other: End) -> bool:
        return self.qp.dest_qpn == other.qp.number and other.qp.port.has_lid(self.qp.path.dlid)

    def find_peer(self) -> End | None:
        """A guest's QP, or one on another machine, is not known. Two subnets may have the same addresses."""
        if (
            self.rtr is not None
            and self.qp.rules.has_fixed_peer
            and (self.peer is None or self.peer.is_destroyed)
        ):
            found = [one for one in self.ends.get(self.qp.dest_qpn, ()) if self.leads_to(one)]
            self.peer = found[0] if len(found) == 1 else None
        return self.peer

    def is_receiving(self) -> bool:
        return self.qp.state in RECEIVING_STATES

    def may_receive(self) -> bool:
        """Whether a message may still arrive."""
        peer = self.find_peer()
        has_sender = not self.qp.rules.has_fixed_peer or (
            peer is not None and peer.qp.state is not QpState.ERR
        )
        return self.is_receiving() and has_sender

    def describe_unreadiness(self, needs_receive: bool) -> str:
        """Why the peer could not take a message now. The text is empty if it could.

        Programs may rightly rely on retries when a busy peer runs out of receives, so only the first counts.
        """
        if (peer := self.find_peer()) is None:  # An InfiniHost knows nothing of a QP in that state.
            return "was in the RESET state"
        qp = peer.qp
        if qp.state in (QpState.RESET, QpState.INIT):
            return f"was in the {qp.state.name} state"
        queue = qp.queues.receive
        is_first = not qp.responder.responses.msn and qp.responder.receiver.wqe is None
        if needs_receive and is_first and peer.is_receiving() and not queue.is_shared and not queue.posted():
            return "had not posted its first receive"
        return ""

    def compare_with(self, peer: End) -> None:
        """Call this at the first send, because until then either end may still be connected anew."""
        if not (self.is_receiving() and peer.is_receiving()):
            return
        self.compare_paths(peer)
        if peer.leads_to(self):
            peer.is_path_compared = True
            self.compare_sends(peer)
            peer.compare_sends(self)

    def compare_paths(self, peer: End) -> None:
        if self.is_path_compared or self.rtr is None or peer.rtr is None:
            return
        self.is_path_compared = True
        calls = ("modified", self.rtr.stack), ("its peer was modified", peer.rtr.stack)
        if not peer.leads_to(self):
            message = f"it is connected to {peer}, which is connected to {peer.qp.describe_peer()}"
            self.report(QPN_MISMATCH, message, *calls)
        elif self.qp.mtu != peer.qp.mtu:
            message = f"its path MTU is {self.qp.mtu}, and that of its peer, {peer}, is {peer.qp.mtu}"
            self.report(MTU_MISMATCH, message, *calls)

    def compare_sends(self, peer: End) -> None:
        """A peer that serves no READ or atomic at all is no mismatch, as the first one would fail plainly."""
        if self.are_sends_compared or self.rts is None or peer.rtr is None:
            return
        self.are_sends_compared = True
        if not (self.qp.rules.sends and peer.qp.rules.receives):
            return
        calls = ("modified", self.rts.stack), ("its peer was modified", peer.rtr.stack)
        if self.rts.psn != peer.rtr.psn:
            message = (
                f"its sq_psn is {self.rts.psn:#x}, and its peer, {peer}, has the rq_psn {peer.rtr.psn:#x}"
            )
            self.report(PSN_MISMATCH, message, *calls)
        allowed, accepted = self.qp.max_rd_atomic, peer.qp.max_dest_rd_atomic
        if self.qp.rules.is_reliable and peer.qp.access & FETCHING_ACCESS and 0 < accepted < allowed:
            message = (
                f"its max_rd_atomic is {allowed}, and its peer, {peer}, has the max_dest_rd_atomic {accepted}"
            )
            self.report(READ_LIMIT_MISMATCH, message, *calls)
