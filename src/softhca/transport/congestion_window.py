"""How much a reliable requester keeps in flight to a peer that has no flow control.

InfiniBand loses no packets, so its transport has nothing like TCP's congestion control. But behind an
ordinary UDP socket, whatever exceeds the socket's buffer is lost. So on such a path a QP does as TCP does
(RFC 5681). It has a *window* of packets that may be unacknowledged. The window doubles with each round trip
until the first loss. After that it grows by one packet for each round trip, and each loss halves it.

Two things are particular to RDMA. A READ's response is as long as its request says, so a long READ is asked
for in pieces that fit the window. And a QP's ACK timeout may be seconds, which is far too long for an
everyday loss. So after a silence of a few round trips the QP sends again, without using up one of its
retries.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, final

from softhca.native import Fifo
from softhca.scheduler import MILLISECOND, SECOND, Scheduler, Timer
from softhca.transport.outstanding import Outstanding

MIN_WINDOW: Final = 2
FIRST_WINDOW: Final = 32
MAX_WINDOW: Final = 2048
BURSTS_PER_WINDOW: Final = 4  # Each asks for an ACK, so that the next can leave before the window is empty.
# The retransmission timeout (RTO) is the silence after which the QP sends again, as in TCP (RFC 6298).
MIN_RTO: Final = 4 * MILLISECOND
FIRST_RTO: Final = 20 * MILLISECOND
MAX_RTO: Final = SECOND
ROUND_TRIPS_PER_RTO: Final = 3
SMOOTHING: Final = 8  # Each sample moves the estimated round trip by one part in so many.
NOT_TIMED: Final = -1


@final
class CongestionWindow:
    def __init__(
        self, outstanding: Outstanding, scheduler: Scheduler, on_silence: Callable[[], None]
    ) -> None:
        self.outstanding = outstanding
        self.scheduler = scheduler
        self.size: int = FIRST_WINDOW
        self.threshold: int = MAX_WINDOW  # Up to this size, the window doubles.
        self.acked_psn: int = outstanding.unacked_psn
        self.acked_since_growth = 0
        self.was_full = False  # A window that is not used up proves nothing, and does not grow.
        self.piece_ends: Fifo[int] = Fifo()  # The PSN after each READ and atomic that awaits its response.
        self.timed_psn: int = NOT_TIMED  # A round trip ends when all before this PSN is acknowledged.
        self.timed_at = 0
        self.ambiguous_psn: int = NOT_TIMED  # An ACK before this PSN may be for either of two copies.
        self.round_trip = 0
        self.rto: int = FIRST_RTO
        self.timer = Timer(scheduler, on_silence)

    def has_room(self) -> bool:
        has_room = self.outstanding.check_window(self.size)
        self.was_full |= not has_room
        return has_room

    def burst_packets(self) -> int:
        return max(self.size // BURSTS_PER_WINDOW, 1)

    def end_of_piece(self, end_psn: int, max_pieces: int) -> int:
        """Up to which PSN the next request for a response may go, or `send_psn` if it must wait.

        A repeated request keeps its end, because a responder repeats only what one earlier request has
        covered.
        """
        end: int
        outstanding = self.outstanding
        while self.piece_ends.count and self.piece_ends.peek(0) <= outstanding.unacked_psn:
            self.piece_ends.take()
        for index in range(self.piece_ends.count):
            end = self.piece_ends.peek(index)
            if end > outstanding.send_psn:
                return end
        if self.piece_ends.count >= max_pieces:
            self.was_full = outstanding.is_blocked = True
            return outstanding.send_psn
        end = min(outstanding.send_psn + max(self.size // min(max_pieces, BURSTS_PER_WINDOW), 1), end_psn)
        self.piece_ends.push(end)
        return end

    def update(self, awaits_ack: bool) -> None:
        """The completer calls this after each turn in which the QP has sent or received anything."""
        outstanding = self.outstanding
        acked = outstanding.unacked_psn - self.acked_psn
        self.acked_psn = outstanding.unacked_psn
        if acked and self.was_full:
            self.grow(acked)
        self.time_round_trip()
        if not awaits_ack:
            self.timer.stop()
        elif acked or not (self.timer.is_running() or self.rto > MAX_RTO):
            self.timer.start(min(self.rto, MAX_RTO))

    def grow(self, acked: int) -> None:
        self.was_full = False
        self.acked_since_growth += acked
        if self.size < self.threshold:
            self.size = min(self.size + acked, self.threshold)
        elif self.acked_since_growth >= self.size:
            self.size = min(self.size + 1, MAX_WINDOW)
        else:
            return
        self.acked_since_growth = 0

    def time_round_trip(self) -> None:
        outstanding = self.outstanding
        if NOT_TIMED < self.timed_psn <= outstanding.unacked_psn:
            sample = self.scheduler.now - self.timed_at
            self.round_trip += (sample - self.round_trip) // (SMOOTHING if self.round_trip else 1)
            self.rto = max(ROUND_TRIPS_PER_RTO * max(self.round_trip, sample), MIN_RTO)
            self.timed_psn = NOT_TIMED
        if self.timed_psn == NOT_TIMED and outstanding.send_psn > max(
            self.ambiguous_psn, outstanding.unacked_psn
        ):
            self.timed_psn, self.timed_at = outstanding.send_psn, self.scheduler.now

    def on_loss(self) -> None:
        self.size = self.threshold = max(self.size // 2, MIN_WINDOW)
        self.acked_since_growth = 0
        self.on_rewind()

    def on_silence(self) -> None:
        """Unlike after a NAK, the packets that were sent before may still be answered."""
        self.on_loss()
        self.ambiguous_psn = self.outstanding.sent_psn
        self.rto = min(self.rto, MAX_RTO) * 2

    def on_rewind(self) -> None:
        self.timed_psn = self.ambiguous_psn = NOT_TIMED
        self.timer.stop()
