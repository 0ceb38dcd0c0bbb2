"""Capture files in the pcap format, which Wireshark and tcpdump read.

A file is a header, which names the link type, and then one record for each frame. A record has the time, the
number of bytes that were kept, the frame's full length, and the kept bytes. RoCE frames are plain Ethernet.
An InfiniBand frame is wrapped in a record of Endace's Extensible Record Format (ERF), because Wireshark
decodes that with no settings.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from typing import Final

from softhca.wire import frames
from softhca.wire.burst import Burst
from softhca.wire.ethernet import UdpFrame, find_transport
from softhca.wire.headers import ICRC_SIZE
from softhca.wire.opcodes import PLAIN_FRAME
from softhca.wire.packet import decode_transport
from softhca.wire.transport_headers import padding_for

FILE_HEADER: Final = struct.Struct("<IHH8xII")
RECORD_HEADER: Final = struct.Struct("<IIII")  # seconds, nanoseconds, bytes kept, bytes in all
ERF_TIME: Final = struct.Struct("<Q")  # seconds, with a fraction
ERF_FRACTION_BITS: Final = 32
ERF_HEADER: Final = struct.Struct(">BBH2xH")  # type, flags, the record's length, the frame's length
ERF_SIZE: Final = ERF_TIME.size + ERF_HEADER.size
ERF_INFINIBAND: Final = 21
ERF_VARYING_LENGTH: Final = 0x04
NANOSECOND_MAGIC: Final = 0xA1B23C4D
# This matches the start of any capture: pcap in microseconds or nanoseconds and in either byte order, or
# pcapng.
SIGNATURE: Final = rb"\A(\xa1\xb2(\xc3\xd4|\x3c\x4d)|(\xd4\xc3|\x4d\x3c)\xb2\xa1|\n\r\r\n)"
VERSION: Final = (2, 4)
NANOSECONDS: Final = 10**9
LARGEST_FRAME: Final = 0xFFFF


class LinkType(IntEnum):
    ETHERNET = 1
    ERF = 197


def file_header(link: LinkType) -> bytes:
    return FILE_HEADER.pack(NANOSECOND_MAGIC, *VERSION, LARGEST_FRAME, link)


def record(link: LinkType, time: int, packet: Burst, has_payload: bool) -> bytes:
    frame = frames.infiniband_frame(packet) if link is LinkType.ERF else frames.ethernet_frame(packet)
    size = len(frame)
    if not has_payload and packet.head is PLAIN_FRAME:
        frame = frame[: UdpFrame.SIZE]  # This much holds all of ARP, and the ports of TCP and UDP over IPv4.
    elif not has_payload:
        checksums = ICRC_SIZE + (frames.VCRC_SIZE if link is LinkType.ERF else 0)
        frame = frame[: -(packet.length + padding_for(packet.length) + checksums)]
    if link is LinkType.ERF:
        erf = ERF_HEADER.pack(ERF_INFINIBAND, ERF_VARYING_LENGTH, ERF_SIZE + len(frame), size)
        frame, size = ERF_TIME.pack((time << ERF_FRACTION_BITS) // NANOSECONDS) + erf + frame, ERF_SIZE + size
    return RECORD_HEADER.pack(*divmod(time, NANOSECONDS), len(frame), size) + frame


def read_frames(data: bytes) -> Iterator[bytes]:
    """Yields the frames of a capture. A payload that was not captured reads as zeros."""
    at, skipped = FILE_HEADER.size, ERF_SIZE * (FILE_HEADER.unpack_from(data)[-1] == LinkType.ERF)
    while at + RECORD_HEADER.size <= len(data):
        *_, kept, size = RECORD_HEADER.unpack_from(data, at)
        at += RECORD_HEADER.size + kept
        if at <= len(data):
            yield data[at - kept : at].ljust(size, b"\0")[skipped:]


def read_packets(data: bytes) -> Iterator[Burst]:
    """Yields the packets of a capture that softhca wrote, but not a guest's plain frames.

    RoCE packets lose their IP addresses.
    """
    for frame in read_frames(data):
        if FILE_HEADER.unpack_from(data)[-1] == LinkType.ERF:
            yield frames.read_infiniband_frame(frame)
        elif (start := find_transport(frame)) is not None:
            with suppress(ValueError):  # A guest may send an opcode that softhca does not know.
                yield decode_transport(frame[start:-ICRC_SIZE])
