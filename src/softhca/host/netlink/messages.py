"""The format of netlink messages, which all its protocols share.

A message is a header and a payload. The payload may begin with a fixed structure. The rest is a row of
attributes, each with its length, a number that says what it means, and a value. A value may itself be a row
of attributes. Messages and attributes are padded to four bytes, and numbers are in the host's byte order.
"""

import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

from softhca.verbs.errors import invalid
from softhca.wire.layout import Layout, u16, u32

ALIGNMENT = 4
# The kinds of message that every protocol has. A protocol's own kinds begin at FIRST_PROTOCOL_KIND.
NLMSG_ERROR = 2
NLMSG_DONE = 3
FIRST_PROTOCOL_KIND = 0x10
# The flags of a message
NLM_F_REQUEST = 0x1
NLM_F_MULTI = 0x2
NLM_F_ACK = 0x4
NLM_F_DUMP = 0x300
NLM_F_CAPPED = 0x100  # An acknowledgement with this flag repeats only the header of its request.
ATTRIBUTE_HEADER = struct.Struct("=HH")  # the length and the number
ATTRIBUTE_NUMBER_MASK = 0x3FFF  # The two bits above the number are flags.
STATUS = struct.Struct("=i")  # 0, or a negative errno


class NetlinkHeader(Layout, size=16):
    length = u32(0)
    kind = u16(4)
    flags = u16(6)
    sequence = u32(8)
    port_id = u32(12)
    """The address of the program's socket."""


class NetlinkMessage(NamedTuple):
    kind: int
    payload: bytes
    ends_datagram: bool = False
    """In a dump, this sends the message without waiting for more that would fit beside it."""


def aligned(length: int) -> int:
    return length + -length % ALIGNMENT


def padded(data: bytes) -> bytes:
    return data.ljust(aligned(len(data)), b"\0")


def split_messages(datagram: bytes) -> Iterator[tuple[NetlinkHeader, bytes]]:
    """The header and the payload of each message. Like Linux, this ignores all from a wrong length on."""
    start = 0
    while len(datagram) - start >= NetlinkHeader.SIZE:
        header = NetlinkHeader.parse(datagram, start)
        if not NetlinkHeader.SIZE <= header.length <= len(datagram) - start:
            return
        yield header, datagram[start + NetlinkHeader.SIZE : start + header.length]
        start += aligned(header.length)


class BytesAttribute:
    """One meaning that an attribute can have. Calling it with a value gives the attribute's bytes."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __call__(self, *parts: bytes) -> bytes:
        """The parts are joined, so they may be the attributes that are nested in this one."""
        value = b"".join(parts)
        return padded(ATTRIBUTE_HEADER.pack(ATTRIBUTE_HEADER.size + len(value), self.number) + value)


class TextAttribute:
    def __init__(self, number: int) -> None:
        self.raw = BytesAttribute(number)

    def __call__(self, value: str) -> bytes:
        return self.raw(value.encode(), b"\0")


class NumberAttribute:
    def __init__(self, number: int, bits: int) -> None:
        self.raw = BytesAttribute(number)
        self.size = bits // 8

    def __call__(self, value: int) -> bytes:
        """A value that is too large wraps around, as a counter does."""
        return self.raw((value % 256**self.size).to_bytes(self.size, sys.byteorder))


class ReceivedAttributes:
    """The attributes of a message. A method returns None for one that is absent."""

    def __init__(self, data: bytes) -> None:
        self.values: dict[int, bytes] = {}
        start = 0
        while len(data) - start >= ATTRIBUTE_HEADER.size:
            length, number = ATTRIBUTE_HEADER.unpack_from(data, start)
            if not ATTRIBUTE_HEADER.size <= length <= len(data) - start:
                break
            self.values[number & ATTRIBUTE_NUMBER_MASK] = data[start + ATTRIBUTE_HEADER.size : start + length]
            start += aligned(length)

    def raw(self, attribute: BytesAttribute, size: int) -> bytes | None:
        """The first `size` bytes of the value."""
        if (value := self.values.get(attribute.number)) is None:
            return None
        if len(value) < size:
            raise invalid(f"attribute {attribute.number} has {len(value)} bytes, expected {size}")
        return value[:size]

    def number(self, attribute: NumberAttribute) -> int | None:
        value = self.raw(attribute.raw, attribute.size)
        return None if value is None else int.from_bytes(value, sys.byteorder)

    def text(self, attribute: TextAttribute) -> str | None:
        value = self.values.get(attribute.raw.number)
        return None if value is None else value.partition(b"\0")[0].decode(errors="replace")
