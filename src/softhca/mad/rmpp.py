"""The reliable multi-packet transaction protocol (RMPP), for messages that exceed one MAD (IBA 13.6).

A management datagram (MAD) has 256 bytes, and a table from the subnet administrator can have megabytes. RMPP
cuts such a message into numbered segments, each of which repeats the message's headers. The sender may send
only the segments in a window, which at first holds one. The receiver acknowledges the end of the window, and
each acknowledgement (ACK) also says where the next window ends. If no ACK comes, the sender starts again
after the last segment that was acknowledged. Either side can end a transfer with an ABORT.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from softhca.mad.messages import RMPP_DATA_OFFSETS, MadAddress, copy_packet, message_of
from softhca.mad.tracing import trace_sent
from softhca.native import Buffer
from softhca.scheduler import SECOND, Scheduler, Timer
from softhca.trace import TRACE_MAD
from softhca.wire.mad import MAD_SIZE, RESPONSE_BIT, Mad, RmppMad, RmppType

RMPP_VERSION = 1
# All that follows the RMPP header counts in `payload_length`, even the class's header in each segment.
PAYLOAD_OFFSET = 36
NO_RESPONSE_TIME = 0x1F
WINDOW = 32
ACK_TIMEOUT = 2 * SECOND
RETRIES = 3
SEGMENT_TIMEOUT = 40 * SECOND
MAX_MESSAGE = 64 << 20
MAX_REASSEMBLIES = 1024  # One port receives at most this many messages at once.
Transmit = Callable[[Mad, MadAddress], None]


class RmppStatus(IntEnum):
    """Why a transfer is aborted."""

    RESOURCES_EXHAUSTED = 1
    INCONSISTENT_LENGTH = 119
    INCONSISTENT_FIRST = 120
    WINDOW_TOO_SMALL = 122
    SEGMENT_TOO_BIG = 123
    UNSUPPORTED_VERSION = 125
    TOO_MANY_RETRIES = 126


class TransferKey(NamedTuple):
    transaction: int
    mad_class: int
    lid: int
    is_response: bool


def transfer_key(mad: Mad, peer: MadAddress, is_from_receiver: bool = False) -> TransferKey:
    """What a transfer's receiver sends has the opposite response bit to that of the data."""
    is_response = bool(mad.method & RESPONSE_BIT) ^ is_from_receiver
    return TransferKey(mad.transaction, mad.mad_class, peer.lid, is_response)


def control_packet(data: RmppMad, kind: RmppType) -> RmppMad:
    """A packet with the headers of `data`, as the receiver of `data` sends it."""
    mad = RmppMad.at(copy_packet(data, 0, RMPP_DATA_OFFSETS[data.mad_class]))
    mad.method ^= RESPONSE_BIT
    mad.rmpp_version, mad.rmpp_type, mad.rmpp_time = RMPP_VERSION, kind, NO_RESPONSE_TIME
    mad.is_first = mad.is_last = False
    mad.rmpp_status = mad.segment = mad.new_window_last = 0
    return mad


def ack_packet(data: RmppMad, segment: int, window_last: int) -> RmppMad:
    mad = control_packet(data, RmppType.ACK)
    mad.segment, mad.new_window_last = segment, window_last
    return mad


def abort_packet(data: RmppMad, status: RmppStatus) -> RmppMad:
    mad = control_packet(data, RmppType.ABORT)
    mad.rmpp_status = status
    return mad


class RmppSender:
    """Sends one message. Its headers are those of `head`. `on_end` hears whether all of it arrived."""

    def __init__(
        self, rmpp: RmppPort, head: Mad, message: Buffer, peer: MadAddress, on_end: Callable[[bool], None]
    ) -> None:
        self.rmpp = rmpp
        self.head = head
        self.message = message
        self.peer = peer
        self.on_end = on_end
        self.key = transfer_key(head, peer)
        self.data_offset = RMPP_DATA_OFFSETS[head.mad_class]
        self.data_per_segment = MAD_SIZE - self.data_offset
        self.data_length = max(message.size - self.data_offset, 0)
        self.last_segment = max(-(-self.data_length // self.data_per_segment), 1)
        self.last_sent = self.last_acknowledged = 0
        self.window_last = 1
        self.retries = RETRIES
        self.timer = Timer(rmpp.scheduler, self.time_out)

    def segment(self, number: int) -> RmppMad:
        mad = RmppMad.at(copy_packet(self.head, 0, self.data_offset))
        start = (number - 1) * self.data_per_segment
        size = min(self.data_per_segment, self.data_length - start)
        if size:
            mad.copy(self.data_offset, self.message, self.data_offset + start, size)
        mad.rmpp_version, mad.rmpp_type, mad.rmpp_status = RMPP_VERSION, RmppType.DATA, 0
        mad.rmpp_time, mad.segment = NO_RESPONSE_TIME, number
        mad.is_active, mad.is_first, mad.is_last = True, number == 1, number == self.last_segment
        # The first segment states the payload of the whole message, and the last one states its own.
        class_header_size = self.data_offset - PAYLOAD_OFFSET
        if mad.is_first:
            mad.payload_length = self.data_length + self.last_segment * class_header_size
        else:
            mad.payload_length = size + class_header_size if mad.is_last else 0
        return mad

    def fill_window(self) -> None:
        self.timer.start(ACK_TIMEOUT)
        while self.last_sent < min(self.window_last, self.last_segment):
            self.last_sent += 1
            self.rmpp.transmit(self.segment(self.last_sent), self.peer)

    def receive_control(self, mad: RmppMad) -> None:
        if mad.rmpp_type != RmppType.ACK:
            self.end(False)
        elif mad.new_window_last < mad.segment:
            self.abort(RmppStatus.WINDOW_TOO_SMALL)
        elif mad.segment > min(self.window_last, self.last_segment):
            self.abort(RmppStatus.SEGMENT_TOO_BIG)
        elif mad.segment == self.last_segment:
            self.end(True)
        elif mad.segment >= self.last_acknowledged:
            if mad.segment > self.last_acknowledged:
                self.retries = RETRIES
            self.last_acknowledged = mad.segment
            self.window_last = max(self.window_last, mad.new_window_last)
            self.fill_window()

    def time_out(self) -> None:
        self.retries -= 1
        if TRACE_MAD.is_on:
            action = "gets no RMPP ACK and " + ("gives up on" if self.retries < 0 else "retransmits")
            trace_sent(self.rmpp.place, action, self.segment(self.last_acknowledged + 1), self.peer)
        if self.retries < 0:
            self.abort(RmppStatus.TOO_MANY_RETRIES)
        else:
            self.last_sent = self.last_acknowledged
            self.fill_window()

    def abort(self, status: RmppStatus) -> None:
        mad = abort_packet(self.segment(1), status)
        mad.method = self.head.method  # The sender's ABORT travels in the direction of the data.
        self.rmpp.transmit(mad, self.peer)
        self.end(False)

    def cancel(self) -> None:
        self.timer.close()
        if self.rmpp.senders.get(self.key) is self:
            del self.rmpp.senders[self.key]

    def end(self, is_delivered: bool) -> None:
        self.cancel()
        self.on_end(is_delivered)


class Reassembly:
    """The part of one message that has arrived. `timer` discards it if the next segment does not come."""

    def __init__(self, timer: Timer) -> None:
        self.timer = timer
        self.last_received = 0
        self.window_last = 1
        self.is_complete = False
        self.message = bytearray()

    def add(self, mad: RmppMad) -> bool:
        """Keeps a segment if it is the next one. Returns whether the sender needs an ACK now.

        It does at the end of the window and of the message, and after a duplicate, since that means that an
        ACK was lost.
        """
        is_duplicate = mad.segment <= self.last_received
        if mad.segment == self.last_received + 1:
            start = 0 if mad.is_first else RMPP_DATA_OFFSETS[mad.mad_class]
            end = PAYLOAD_OFFSET + mad.payload_length if mad.is_last and mad.payload_length else MAD_SIZE
            self.message += mad.read(start, end - start)
            self.last_received += 1
            self.is_complete = bool(mad.is_last)
            self.timer.start(SEGMENT_TIMEOUT)
        needs_ack = self.is_complete or is_duplicate or mad.segment == self.window_last
        if needs_ack and self.last_received == self.window_last and not self.is_complete:
            self.window_last += WINDOW
        return needs_ack


class RmppPort:
    """The transfers of one port, in both directions."""

    def __init__(self, scheduler: Scheduler, transmit: Transmit, place: str) -> None:
        self.scheduler = scheduler
        self.transmit = transmit
        self.place = place
        self.senders: dict[TransferKey, RmppSender] = {}
        self.reassemblies: dict[TransferKey, Reassembly] = {}

    def send(
        self, head: Mad, message: Buffer, peer: MadAddress, on_end: Callable[[bool], None]
    ) -> RmppSender:
        sender = RmppSender(self, head, message, peer, on_end)
        if (earlier := self.senders.get(sender.key)) is not None:
            earlier.end(False)
        self.senders[sender.key] = sender
        sender.fill_window()
        return sender

    def receive_control(self, mad: RmppMad, peer: MadAddress) -> bool:
        """Handles an ACK, STOP or ABORT of one of the port's transfers. Returns whether `mad` was one."""
        if mad.rmpp_type == RmppType.DATA:
            return False
        if (sender := self.senders.get(transfer_key(mad, peer, is_from_receiver=True))) is not None:
            sender.receive_control(mad)
            return True
        key = transfer_key(mad, peer)
        if mad.rmpp_type == RmppType.ACK or key not in self.reassemblies:
            return False
        self.discard(key)
        return True

    def receive_segment(self, mad: RmppMad, peer: MadAddress) -> Buffer | None:
        """Returns the message once it is complete: the headers of its first segment, and all the data."""
        if mad.rmpp_type != RmppType.DATA:
            return None
        key = transfer_key(mad, peer)
        if (problem := self.find_problem(mad, key)) is not None:
            self.discard(key)
            self.transmit(abort_packet(mad, problem), peer)
            return None
        if key not in self.reassemblies:
            if not mad.is_first:
                self.receive_stray_segment(mad, peer)
                return None
            self.reassemblies[key] = Reassembly(Timer(self.scheduler, partial(self.discard, key)))
        reassembly = self.reassemblies[key]
        if reassembly.add(mad):
            self.transmit(ack_packet(mad, reassembly.last_received, reassembly.window_last), peer)
        if not reassembly.is_complete:
            return None
        self.discard(key)
        return message_of(bytes(reassembly.message))

    def receive_stray_segment(self, mad: RmppMad, peer: MadAddress) -> None:
        """A last segment that belongs to no transfer means that our last ACK was lost, so it gets another."""
        if mad.rmpp_type == RmppType.DATA and mad.is_last:
            self.transmit(ack_packet(mad, mad.segment, mad.segment), peer)

    def discard(self, key: TransferKey) -> None:
        if (reassembly := self.reassemblies.pop(key, None)) is not None:
            reassembly.timer.cancel()

    def find_problem(self, mad: RmppMad, key: TransferKey) -> RmppStatus | None:
        if mad.rmpp_version != RMPP_VERSION:
            return RmppStatus.UNSUPPORTED_VERSION
        if mad.is_first != (mad.segment == 1):
            return RmppStatus.INCONSISTENT_FIRST
        end = PAYLOAD_OFFSET + mad.payload_length
        if mad.is_last and mad.payload_length and not RMPP_DATA_OFFSETS[mad.mad_class] <= end <= MAD_SIZE:
            return RmppStatus.INCONSISTENT_LENGTH
        if key in self.reassemblies:
            is_full = len(self.reassemblies[key].message) > MAX_MESSAGE
        else:
            is_full = len(self.reassemblies) >= MAX_REASSEMBLIES
        return RmppStatus.RESOURCES_EXHAUSTED if is_full else None
