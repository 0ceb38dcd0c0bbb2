"""Changes the order in which the responder of one connection reaches its program's memory.

A responder need not fetch the data of a READ before it executes later requests. Only the requester can
prevent that, with the fence flag, by which it sends nothing until the READ is complete (IBA 10.8.3.3). So
`overtaking-writes` keeps the response back for a pause, and makes the writes that arrive meanwhile.

Writes to a region with IBV_ACCESS_RELAXED_ORDERING may reach memory in any order, as the manual page of
ibv_reg_mr says. So `relaxed-ordering` cuts a payload into pieces, and keeps some of them back for a pause.
They are still written before any completion, acknowledgement, READ or atomic, and before any later write to a
region without the flag.
"""

from itertools import pairwise
from random import Random
from typing import NamedTuple

from softhca.native import Transfer
from softhca.scheduler import MICROSECOND, MILLISECOND, Timer
from softhca.transport.choices import Reordering
from softhca.transport.codes import Access, QpState
from softhca.transport.keys import ANY_QP, AccessError, Region
from softhca.transport.responder import Responder
from softhca.wire.burst import Burst
from softhca.wire.headers import TIME_UNIT
from softhca.wire.opcodes import Operation

SHORTEST_PAUSE, LONGEST_PAUSE = 500 * MICROSECOND, MILLISECOND
CACHE_LINE = 64  # A payload is cut only between cache lines, so that no word is ever half written.
MAX_CUTS = 3
LATE_CHANCE = 0.5


class Piece(NamedTuple):
    """`length` bytes, from `start` in a burst's payload, that belong at `address` in a region."""

    region: Region
    address: int
    start: int
    length: int

    def add_to(self, transfer: Transfer, burst: Burst) -> None:
        transfer.source(burst.payload, burst.offset + self.start)
        self.region.map(transfer, self.address - self.region.start, self.length)

    def cut(self, random: Random) -> list["Piece"]:
        end = self.address + self.length
        lines = range(self.address + CACHE_LINE - self.address % CACHE_LINE, end, CACHE_LINE)
        cuts = sorted(random.sample(lines, min(len(lines), MAX_CUTS)))
        return [
            Piece(self.region, first, self.start + first - self.address, last - first)
            for first, last in pairwise([self.address, *cuts, end])
        ]


class AwkwardOrder(Reordering):
    """`overtaking` and `relaxed` are the streams of those kinds, or None for a kind that is off.

    `unfinished` is shared by an adapter's responders. It has those that keep pieces back, as its keys.
    """

    def __init__(
        self,
        responder: Responder,
        overtaking: Random | None,
        relaxed: Random | None,
        unfinished: dict["AwkwardOrder", None],
    ) -> None:
        self.responder = responder
        self.qp = responder.qp
        self.scatter = responder.receiver.scatter
        self.overtaking = overtaking
        self.relaxed = relaxed
        self.unfinished = unfinished
        self.late: dict[int, list[Piece]] = {}
        """The pieces that are kept back, by the index of their burst among the queued placements."""
        self.timer = Timer(self.qp.scheduler, lambda: self.qp.scheduler.soon(responder))

    def pause(self, random: Random) -> None:
        """The peer must not run out of patience, and its timeout is most likely the same as this QP's."""
        if not self.timer.is_running():
            pause = random.randint(SHORTEST_PAUSE, LONGEST_PAUSE)
            self.timer.start(min(pause, (TIME_UNIT << self.qp.timeout) // 2) if self.qp.timeout else pause)

    def holds_turn(self) -> bool:
        if not self.timer.is_running():
            return False
        if self.late:
            return True
        if self.overtaking is not None and self.responder.responses.queue:
            self.responder.write()
            return True
        self.timer.stop()
        return False

    def stop(self) -> None:
        self.timer.cancel()
        self.late = {}
        self.unfinished.pop(self, None)

    # READs

    def before_response(self, operation: Operation) -> None:
        if self.overtaking is not None:
            self.responder.finish_earlier_work()  # These writes thereby overtake the READs that still wait.
            if operation is Operation.RDMA_READ and not self.responder.responses.queue:
                self.pause(self.overtaking)

    # Relaxed ordering

    def takes_payload(self, burst: Burst, region: Region | None) -> bool:
        if self.relaxed is None or not burst.length:
            return False
        ranges = self.destinations(burst, region) if self.may_reorder() else []
        if not ranges or not all(one.region.access & Access.RELAXED_ORDERING for one in ranges):
            self.queue_late_pieces()
            return False
        pieces = [piece for one in ranges for piece in one.cut(self.relaxed)]
        # The first piece of a pause is always late, and the end of a message never is. Programs watch that.
        is_late = [self.relaxed.random() < LATE_CHANCE for _ in pieces]
        is_late[-1] &= not burst.tail.ends
        if not self.late:
            is_late[0] = True
            self.unfinished[self] = None
            self.pause(self.relaxed)
        late = [piece for piece, waits in zip(pieces, is_late, strict=True) if waits]
        transfer = Transfer()
        for piece in (piece for piece, waits in zip(pieces, is_late, strict=True) if not waits):
            piece.add_to(transfer, burst)
        transfer.write()
        # After a fault all pieces wait, so that the responder meets the fault itself and reports it.
        self.late[self.scatter.placements.count] = pieces if transfer.error else late
        return True

    def may_reorder(self) -> bool:
        """No piece passes a queued write to an ordered region, and only the other kind passes a READ."""
        passes_read = self.overtaking is None and self.responder.responses.queue
        return not (self.scatter.transfer.size or passes_read)

    def destinations(self, burst: Burst, region: Region | None) -> list[Piece]:
        """A SEND has no `region`. If its receive has a wrong key, the responder is left to find that out."""
        responder, receive = self.responder, self.responder.receiver.wqe
        if region is not None:
            return [Piece(region, responder.address + responder.received, 0, burst.length)]
        assert receive is not None
        ranges, offset, start = [], responder.received, 0
        pd = responder.receiver.target.queue.pd
        for sge in receive.sges:
            if (length := min(sge.length - offset, burst.length - start)) > 0:
                try:
                    found = self.qp.keys.check(
                        sge.lkey, pd, ANY_QP, Access.LOCAL_WRITE, sge.address, sge.length
                    )
                except AccessError:
                    return []
                ranges.append(Piece(found, sge.address + offset, start, length))
                start += length
            offset = max(offset - sge.length, 0)
        return ranges

    def queue_late_pieces(self) -> None:
        for index, pieces in self.late.items():
            placement = self.scatter.placements.peek(index)
            for piece in pieces:
                piece.add_to(self.scatter.transfer, placement.burst)
            placement.end = self.scatter.transfer.size
        self.late = {}
        self.unfinished.pop(self, None)

    def finish_writes(self) -> None:
        if self.qp.state is QpState.ERR or self.qp.state is QpState.RESET:
            self.stop()
        else:
            self.responder.write()
