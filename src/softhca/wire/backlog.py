"""Tells a reliable requester whether its packets are only waiting for slow links.

On hardware, the fullest queues hold a packet for far less time than a QP's ACK timeout. Links that run a
thousand times slower would make the same queues look like a loss. A real wire has no such record.
"""

from __future__ import annotations

from typing import Final, final

NO_MARK: Final = -1


@final
class Backlog:
    """Counts the packets of one QP's requests, and of the responses to them, that wait in the fabric."""

    def __init__(self) -> None:
        self.requests = 0
        self.responses = 0
        self.requests_ever = 0
        self.requests_at_last_timeout = 0
        # Only the requests up to this count can excuse a timeout. Later ones would excuse it for ever.
        self.mark: int = NO_MARK
        self.was_waiting = False

    def add(self, packets: int, is_response: bool) -> None:
        """`packets` is negative when they leave a queue."""
        if is_response:
            self.responses += packets
        else:
            self.requests += packets

    def restart(self) -> None:
        """The requester has got an acknowledgement, or begins a retry."""
        self.mark = NO_MARK

    def excuses_timeout(self) -> bool:
        """Whether anything that would bring the awaited ACK has been in a queue since the last timeout."""
        if self.mark == NO_MARK:
            self.mark = self.requests_ever
            self.was_waiting = self.requests_ever != self.requests_at_last_timeout
        self.requests_at_last_timeout = self.requests_ever
        was_waiting = self.was_waiting
        self.was_waiting = self.responses > 0 or self.requests_ever - self.requests < self.mark
        return was_waiting or self.was_waiting
