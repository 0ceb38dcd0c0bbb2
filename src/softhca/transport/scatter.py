"""Writes to memory are batched. This remembers which packets they came from, in case one faults."""

from __future__ import annotations

from errno import EFAULT, EPERM, ESTALE
from typing import final

from softhca.native import Fifo, Transfer, short_lived
from softhca.transport.work import Completion
from softhca.wire.burst import Burst


def describe_fault(error: int) -> str:
    if error == EFAULT:
        return "registered memory was unmapped or made inaccessible"
    if error == ESTALE:
        return "the region's memory was freed or unmapped, or the process that registered it has ended"
    if error == EPERM:
        return "the program no longer lets the fabric reach its memory (PR_SET_DUMPABLE, or setuid)"
    return f"access to the program's memory failed with errno {error}"


@short_lived
class Placement:
    """A burst whose payload ends at byte `end` of the batch, and the completion that waits for it."""

    def __init__(self, burst: Burst) -> None:
        self.burst = burst
        self.end = 0
        self.completion: Completion | None = None

    def packets_before(self, moved: int) -> int:
        """How many of the burst's packets were written whole when the batch stopped at byte `moved`."""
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
