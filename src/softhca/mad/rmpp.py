"""RMPP: messages of many MADs, sent in windows that the receiver acknowledges (IBA 13.6)."""

from collections.abc import Callable
from enum import IntEnum

from softhca.mad.messages import RMPP_DATA_OFFSETS, MadAddress, message_of, packet_of
from softhca.native import Buffer
from softhca.scheduler import SECOND, Scheduler, Timer
from softhca.wire.mad import MAD_SIZE, RESPONSE_BIT, Rmpp, RmppType

VERSION = 1
HEADER_SIZE = 36  # the rest of a segment counts as payload, though it repeats the class's header
NO_RESPONSE_TIME = 0x1F
WINDOW = 32
ACK_TIMEOUT = 2 * SECOND
RETRIES = 3
SEGMENT_TIMEOUT = 40 * SECOND
MAX_MESSAGE = 64 << 20
MAX_TRANSFERS = 1024  # that one port receives at once
Key = tuple[int, int, int, int]
Transmit = Callable[[Buffer, MadAddress], None]


class Abort(IntEnum):
    RESOURCES_EXHAUSTED = 1
    INCONSISTENT_LENGTH = 119
    INCONSISTENT_FIRST = 120
    WINDOW_TOO_SMALL = 122
    SEGMENT_TOO_BIG = 123
    UNSUPPORTED_VERSION = 125
    TOO_MANY_RETRIES = 126


def key_of(mad: Rmpp, peer: MadAddress, is_reply: bool = False) -> Key:
    """Names a transfer. What the receiver sends back has the opposite response bit."""
    return mad.transaction, mad.mad_class, peer.lid, bool(mad.method & RESPONSE_BIT) ^ is_reply


def control(about: Rmpp, kind: RmppType, segment: int = 0, window: int = 0, status: int = 0) -> Rmpp:
    mad = Rmpp.at(packet_of(about, 0, RMPP_DATA_OFFSETS[about.mad_class]))
    mad.method ^= RESPONSE_BIT
    mad.rmpp_version, mad.rmpp_type, mad.rmpp_time, mad.rmpp_status = VERSION, kind, NO_RESPONSE_TIME, status
    mad.is_first, mad.is_last, mad.segment, mad.extent = False, False, segment, window
    return mad


class Sender:
    def __init__(
        self, engine: "Engine", message: Buffer, peer: MadAddress, on_end: Callable[[bool], None]
    ) -> None:
        self.engine = engine
        self.message = message
        self.peer = peer
        self.on_end = on_end
        self.head = Rmpp.at(packet_of(message, 0, min(message.size, MAD_SIZE)))
        self.offset = RMPP_DATA_OFFSETS[self.head.mad_class]
        self.room = MAD_SIZE - self.offset
        self.length = max(message.size - self.offset, 0)
        self.count = max(-(-self.length // self.room), 1)
        self.sent = self.acknowledged = 0
        self.window = 1
        self.retries = RETRIES
        self.timer = Timer(engine.scheduler, self.time_out)

    def segment(self, number: int) -> Rmpp:
        mad = Rmpp.at(packet_of(self.head, 0, self.offset))
        start = (number - 1) * self.room
        size = min(self.room, self.length - start)
        if size:
            mad.copy(self.offset, self.message, self.offset + start, size)
        mad.rmpp_version, mad.rmpp_type, mad.rmpp_status = VERSION, RmppType.DATA, 0
        mad.rmpp_time, mad.segment = NO_RESPONSE_TIME, number
        mad.is_active, mad.is_first, mad.is_last = True, number == 1, number == self.count
        repeated = self.offset - HEADER_SIZE
        if mad.is_first:
            mad.extent = self.length + self.count * repeated
        else:
            mad.extent = size + repeated if mad.is_last else 0
        return mad

    def fill_window(self) -> None:
        self.timer.start(ACK_TIMEOUT)
        while self.sent < min(self.window, self.count):
            self.sent += 1
            self.engine.transmit(self.segment(self.sent), self.peer)

    def hear(self, mad: Rmpp) -> None:
        if mad.rmpp_type != RmppType.ACK:
            self.end(False)
        elif mad.extent < mad.segment:
            self.abort(Abort.WINDOW_TOO_SMALL)
        elif mad.segment > min(self.window, self.count):
            self.abort(Abort.SEGMENT_TOO_BIG)
        elif mad.segment == self.count:
            self.end(True)
        elif mad.segment >= self.acknowledged:
            if mad.segment > self.acknowledged:
                self.retries = RETRIES
            self.acknowledged, self.window = mad.segment, max(self.window, mad.extent)
            self.fill_window()

    def time_out(self) -> None:
        self.retries -= 1
        if self.retries < 0:
            self.abort(Abort.TOO_MANY_RETRIES)
        else:
            self.sent = self.acknowledged
            self.fill_window()

    def abort(self, status: Abort) -> None:
        mad = control(self.segment(1), RmppType.ABORT, status=status)
        mad.method = self.head.method
        self.engine.transmit(mad, self.peer)
        self.end(False)

    def cancel(self) -> None:
        self.timer.cancel()
        if self.engine.senders.get(key := key_of(self.head, self.peer)) is self:
            del self.engine.senders[key]

    def end(self, is_delivered: bool) -> None:
        self.cancel()
        self.on_end(is_delivered)


class Assembly:
    def __init__(self, timer: Timer) -> None:
        self.timer = timer
        self.received = 0
        self.window = 1
        self.message = bytearray()


class Engine:
    """The transfers of one port, in both directions."""

    def __init__(self, scheduler: Scheduler, transmit: Transmit) -> None:
        self.scheduler = scheduler
        self.transmit = transmit
        self.senders: dict[Key, Sender] = {}
        self.assemblies: dict[Key, Assembly] = {}

    def send(self, message: Buffer, peer: MadAddress, on_end: Callable[[bool], None]) -> Sender:
        sender = Sender(self, message, peer, on_end)
        if (earlier := self.senders.get(key := key_of(sender.head, peer))) is not None:
            earlier.end(False)
        self.senders[key] = sender
        sender.fill_window()
        return sender

    def take_control(self, packet: Buffer, peer: MadAddress) -> bool:
        """Returns whether it was an ACK, STOP or ABORT of one of our transfers."""
        mad = Rmpp.at(packet)
        if mad.rmpp_type == RmppType.DATA:
            return False
        if (sender := self.senders.get(key_of(mad, peer, is_reply=True))) is not None:
            sender.hear(mad)
            return True
        return mad.rmpp_type != RmppType.ACK and self.forget(key_of(mad, peer))

    def forget(self, key: Key) -> bool:
        if (assembly := self.assemblies.pop(key, None)) is not None:
            assembly.timer.cancel()
        return assembly is not None

    def acknowledge_again(self, packet: Buffer, peer: MadAddress) -> None:
        """A last segment that belongs to no transfer means that our last ACK was lost."""
        mad = Rmpp.at(packet)
        if mad.rmpp_type == RmppType.DATA and mad.is_last:
            self.transmit(control(mad, RmppType.ACK, mad.segment, mad.segment), peer)

    def assemble(self, packet: Buffer, peer: MadAddress) -> Buffer | None:
        """Takes a segment. After the last one, returns the first one's headers with all the data."""
        mad = Rmpp.at(packet)
        if mad.rmpp_type != RmppType.DATA:
            return None
        key = key_of(mad, peer)
        if (problem := self.find_problem(mad, key)) is not None:
            self.forget(key)
            self.transmit(control(mad, RmppType.ABORT, status=problem), peer)
            return None
        if key not in self.assemblies:
            if not mad.is_first:
                self.acknowledge_again(mad, peer)
                return None
            self.assemblies[key] = Assembly(Timer(self.scheduler, lambda: self.expire(key)))
        assembly = self.assemblies[key]
        is_next = mad.segment == assembly.received + 1
        if is_next:
            start = 0 if mad.is_first else RMPP_DATA_OFFSETS[mad.mad_class]
            end = HEADER_SIZE + mad.extent if mad.is_last and mad.extent else MAD_SIZE
            assembly.message += mad.read(start, end - start)
            assembly.received += 1
            assembly.timer.start(SEGMENT_TIMEOUT)
        is_whole = is_next and mad.is_last
        if is_whole or mad.segment == assembly.window or mad.segment <= assembly.received - is_next:
            if assembly.received == assembly.window and not is_whole:
                assembly.window += WINDOW
            self.transmit(control(mad, RmppType.ACK, assembly.received, assembly.window), peer)
        if not is_whole:
            return None
        self.forget(key)
        return message_of(bytes(assembly.message))

    def expire(self, key: Key) -> None:
        self.forget(key)

    def find_problem(self, mad: Rmpp, key: Key) -> Abort | None:
        if mad.rmpp_version != VERSION:
            return Abort.UNSUPPORTED_VERSION
        if mad.is_first != (mad.segment == 1):
            return Abort.INCONSISTENT_FIRST
        if (
            mad.is_last
            and mad.extent
            and not RMPP_DATA_OFFSETS[mad.mad_class] <= HEADER_SIZE + mad.extent <= MAD_SIZE
        ):
            return Abort.INCONSISTENT_LENGTH
        if key in self.assemblies:
            is_full = len(self.assemblies[key].message) > MAX_MESSAGE
        else:
            is_full = len(self.assemblies) >= MAX_TRANSFERS
        return Abort.RESOURCES_EXHAUSTED if is_full else None
