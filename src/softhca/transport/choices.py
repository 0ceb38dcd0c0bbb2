"""The points at which an adapter may make another legal choice than a ConnectX does. awkward/ makes them.

The choices of a completion queue are in queues.py.
"""

from __future__ import annotations

from softhca.scheduler import Task
from softhca.transport.keys import Region
from softhca.transport.queues import CqChoices
from softhca.wire.burst import Burst
from softhca.wire.opcodes import Operation


class Reordering:
    """Chooses the order in which one responder reads and writes its program's memory."""

    def before_response(self, operation: Operation) -> None:
        """A READ or an atomic has arrived, and is about to be executed."""
        raise NotImplementedError

    def takes_payload(self, burst: Burst, region: Region | None) -> bool:
        """Whether it sees to the write of this payload itself. `region` is that of a WRITE."""
        raise NotImplementedError

    def queue_late_pieces(self) -> None:
        """Adds what it has kept back to the responder's queued writes."""
        raise NotImplementedError

    def holds_turn(self) -> bool:
        """Whether the responder is to do nothing for now. It is then given another turn later."""
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError


class AdapterChoices:
    def choices_for_cq(self) -> CqChoices:
        raise NotImplementedError

    def reordering_for(self, responder: Task) -> Reordering | None:
        raise NotImplementedError

    def release_completions(self) -> None:
        """Adds the completions that it has kept back in their common order."""
        raise NotImplementedError

    def finish_writes(self) -> None:
        """Makes the writes that any responder has kept back."""
        raise NotImplementedError
