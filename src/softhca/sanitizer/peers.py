"""Compares the two ends of a connection.

Each program sets its own queue pair (QP) up from what its peer has told it, and no packet carries these
attributes. So a real adapter cannot notice a disagreement until some later message happens to depend on it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from softhca.api.findings import MTU_MISMATCH, PSN_MISMATCH, QPN_MISMATCH, READ_LIMIT_MISMATCH, FindingKind
from softhca.sanitizer.log import Culprit
from softhca.sanitizer.stacks import Stack
from softhca.transport.codes import Access, QpState
from softhca.transport.qp import QueuePair
from softhca.wire.headers import PSN_MASK

RECEIVING_STATES = (QpState.RTR, QpState.RTS, QpState.SQD, QpState.SQE)
FETCHING_ACCESS = Access.REMOTE_READ | Access.REMOTE_ATOMIC


class Step(NamedTuple):
    """The call that took a QP to RTR or to RTS, and the first PSN that it gave."""

    stack: Stack
    psn: int


@dataclass(eq=False)
class End:
    qp: QueuePair
    owner: Culprit
    rtr: Step | None = None
    rts: Step | None = None

    def __str__(self) -> str:
        return f"QP {self.qp.number:#x} of process {self.owner.pid} on {self.owner.node}"

    def enter(self, state: QpState, stack: Stack) -> None:
        qp = self.qp
        if state is QpState.RTR:
            self.rtr = Step(stack, qp.responder.expected_psn)
        elif state is QpState.RTS and qp.state is QpState.RTR:
            self.rts = Step(stack, qp.outstanding.next_psn & PSN_MASK)
        elif state is QpState.RESET:
            self.rtr = self.rts = None

    def leads_to(self, other: "End") -> bool:
        return self.qp.dest_qpn == other.qp.number and other.qp.port.has_lid(self.qp.path.dlid)

    def is_receiving(self) -> bool:
        return self.qp.state in RECEIVING_STATES


class Mismatch(NamedTuple):
    kind: FindingKind
    message: str
    own: Step
    peers: Step


def compare_paths(own: End, peer: End) -> Iterator[Mismatch]:
    """Both ends must be receiving."""
    assert own.rtr is not None
    assert peer.rtr is not None
    if not peer.leads_to(own):
        message = f"it is connected to {peer}, which is connected to {peer.qp.describe_peer()}"
        yield Mismatch(QPN_MISMATCH, message, own.rtr, peer.rtr)
    elif own.qp.mtu != peer.qp.mtu:
        message = f"its path MTU is {own.qp.mtu}, and that of its peer, {peer}, is {peer.qp.mtu}"
        yield Mismatch(MTU_MISMATCH, message, own.rtr, peer.rtr)


def compare_direction(sender: End, receiver: End) -> Iterator[Mismatch]:
    """A peer that serves no READ or atomic at all is no mismatch: the first one would fail plainly."""
    if (
        sender.rts is None
        or receiver.rtr is None
        or not (sender.qp.rules.sends and receiver.qp.rules.receives)
    ):
        return
    if (sent := sender.rts.psn) != (expected := receiver.rtr.psn):
        message = f"its sq_psn is {sent:#x}, and the rq_psn of its peer, {receiver}, is {expected:#x}"
        yield Mismatch(PSN_MISMATCH, message, sender.rts, receiver.rtr)
    allowed, accepted = sender.qp.max_rd_atomic, receiver.qp.max_dest_rd_atomic
    serves_fetches = accepted and receiver.qp.access & FETCHING_ACCESS
    if sender.qp.rules.is_reliable and allowed > accepted and serves_fetches:
        message = f"its max_rd_atomic is {allowed}, and its peer, {receiver}, accepts {accepted}"
        yield Mismatch(READ_LIMIT_MISMATCH, message, sender.rts, receiver.rtr)


def describe_unreadiness(peer: End | None, needs_receive: bool) -> str:
    """Why a peer could not take a message now. The text is empty if it could.

    Programs may rightly rely on retries when a busy peer runs out of receives, so only the first counts.
    Even that does not if the sender retries for ever, which the caller must rule out.
    """
    if peer is None:  # An InfiniHost knows nothing of a QP in that state.
        return "was in the RESET state"
    qp = peer.qp
    if qp.state in (QpState.RESET, QpState.INIT):
        return f"was in the {qp.state.name} state"
    if (
        needs_receive
        and not qp.responder.responses.msn
        and not qp.queues.receive.is_shared
        and peer.is_receiving()
    ):
        return (
            ""
            if qp.queues.receive.posted() or qp.responder.receiver.wqe
            else "had not posted its first receive"
        )
    return ""
