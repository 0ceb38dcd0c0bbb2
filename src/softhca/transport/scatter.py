"""Collects the payloads that must be written to a program's memory, so that one system call writes them all.

It remembers which packets each part came from, so that a fault can be reported for the right packet.
"""

from __future__ import annotations

from typing import final

from softhca.native import Fifo, Transfer, short_lived
from softhca.transport.queues import CompletionQueue
from softhca.transport.work import Completion
from softhca.wire.burst import Burst


@final
@short_lived
class Placement:
    """A burst whose payload ends at byte `end` of the transfer, and the completion that waits for it."""

    def __init__(self, burst: Burst) -> None:
        self.burst = burst
        self.end = 0
        self.completion: Completion | None = None
        self.cq: CompletionQueue | None = None

    def packets_before(self, moved: int) -> int:
        """How many of the burst's packets were written whole when the transfer stopped at byte `moved`."""
        return max(moved - (self.end - self.burst.length), 0) // max(self.burst.mtu, 1)


@final
class Scatter:
    """After `transfer.write()`, those placements that end after `transfer.moved` have failed."""

    def __init__(self) -> None:
        self.transfer = Transfer()
        self.placements: Fifo[Placement] = Fifo()

    def prepare(self, burst: Burst) -> Transfer:
        """The caller adds the destination of the burst's payload to the transfer, then calls `commit`."""
        self.transfer.source(burst.payload, burst.offset)
        return self.transfer

    def commit(self, burst: Burst) -> Placement:
        placement = Placement(burst)
        placement.end = self.transfer.size
        self.placements.push(placement)
        return placement

    def abandon(self) -> None:
        self.placements.keep(0)
        self.transfer.truncate(0)
