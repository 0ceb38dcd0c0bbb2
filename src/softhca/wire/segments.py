"""RoCE v2 packets as *segments*: many UDP datagrams in one buffer, for one system call.

With segmentation offload, a program hands Linux a buffer and a segment size, and the kernel or the network
card cuts it into datagrams. All but the last must have that size. Receiving works the other way round.

Each packet's invariant CRC (ICRC) covers the identification field of its IP header, which the kernel writes.
On an unconnected socket that never fragments, the field is 0 in the first segment, and counts up from there.
"""

from __future__ import annotations

import zlib
from typing import Final, final

from softhca.native import Buffer, Field, Fifo, allocate
from softhca.wire.burst import Burst
from softhca.wire.headers import ICRC_SIZE, Grh
from softhca.wire.layout import u8, u32
from softhca.wire.roce import BTH_VARIANT_BYTE, invariant_headers, ipv4_header, udp_header
from softhca.wire.transport_headers import append_packet, read_packet, transport_size, write_transport

MAX_SEGMENTS: Final = 64
MAX_UDP_PAYLOAD: Final = 65507
MAX_KNOWN_CRCS: Final = 4096
ALL_ONES: Final = 0xFF
VARIANT_BYTE: Final[Field] = u8(BTH_VARIANT_BYTE)
ICRC: Final[Field] = u32(0)


@final
class HeaderCrcs:
    """The CRCs of the IP and UDP headers to one peer. Making such a header takes longer than sending it."""

    def __init__(self, grh: Grh) -> None:
        self.grh = grh
        self.known: dict[int, int] = {}

    def find(self, size: int, identification: int) -> int:
        """`size` is that of the packet from its BTH on, without the ICRC."""
        key: int = size * MAX_SEGMENTS + identification
        crc: int | None = self.known.get(key)
        if crc is None:
            if len(self.known) == MAX_KNOWN_CRCS:
                self.known.clear()
            ip = ipv4_header(self.grh, size + ICRC_SIZE)
            ip.identification = identification
            crc = self.known[key] = zlib.crc32(invariant_headers(ip, udp_header(size)))
        return crc


@final
class SegmentWriter:
    """A queue of bursts. `fill` turns its first packets into segments, and `remove` drops those once sent."""

    def __init__(self) -> None:
        self.bursts: Fifo[Burst] = Fifo()
        self.first_index = 0  # The packets before this one of the first burst have been sent.
        self.max_segments: int = MAX_SEGMENTS
        self.buffer: Buffer = Buffer(MAX_UDP_PAYLOAD)
        self.size = 0
        self.segment_size = 0
        self.count = 0
        self.dgid = b""
        self.crcs: dict[bytes, HeaderCrcs] = {}

    def fill(self) -> None:
        """The queue must not be empty."""
        self.size = self.count = 0
        for position in range(self.bursts.count):
            burst: Burst = self.bursts.peek(position)
            grh: Grh | None = burst.grh
            assert grh is not None
            if position and grh.dgid != self.dgid:
                return
            self.dgid = grh.dgid
            crcs = self.crcs_for(grh)
            for index in range(0 if position else self.first_index, burst.count):
                if not self.add(burst, index, crcs):
                    return

    def crcs_for(self, grh: Grh) -> HeaderCrcs:
        crcs: HeaderCrcs | None = self.crcs.get(self.dgid)
        if crcs is None:
            if len(self.crcs) == MAX_KNOWN_CRCS:
                self.crcs.clear()
            crcs = self.crcs[self.dgid] = HeaderCrcs(grh)
        return crcs

    def add(self, burst: Burst, index: int, crcs: HeaderCrcs) -> bool:
        """Returns False if the packet must wait for the next system call."""
        size = transport_size(burst, index)
        if not self.count:
            self.segment_size = size + ICRC_SIZE
        is_closed: bool = self.count == self.max_segments or self.size != self.count * self.segment_size
        if is_closed or size + ICRC_SIZE > min(self.segment_size, MAX_UDP_PAYLOAD - self.size):
            return False
        buffer, at = self.buffer, self.size
        write_transport(buffer, at, burst, index)
        variant = buffer.get(at, VARIANT_BYTE)
        buffer.put(at, VARIANT_BYTE, ALL_ONES)
        buffer.put(at + size, ICRC, zlib.crc32(buffer.part(at, size), crcs.find(size, self.count)))
        buffer.put(at, VARIANT_BYTE, variant)
        self.size += size + ICRC_SIZE
        self.count += 1
        return True

    def remove(self) -> None:
        left: int = self.first_index + self.count
        while self.bursts.count:
            burst: Burst = self.bursts.peek(0)
            if left < burst.count:
                break
            left -= burst.count
            self.bursts.take()
        self.first_index = left

    def take_rest_of_first(self) -> Burst:
        """Removes what is left of the first burst."""
        burst: Burst = self.bursts.take()
        first_index, self.first_index = self.first_index, 0
        return burst.slice(first_index, burst.count)


def read_segments(buffer: Buffer, size: int, segment_size: int, bursts: list[Burst]) -> list[str]:
    """Joins the packets into bursts, which it appends. Returns the fault of each segment that is no packet.

    The ICRC is not checked, because a socket does not show the identification field.
    """
    faults: list[str] = []
    payload = allocate(size)
    burst: Burst | None = None
    offset = 0
    for at in range(0, max(size, 1), max(segment_size, 1)):
        length: int = min(segment_size, size - at) - ICRC_SIZE
        try:
            if burst is None or not append_packet(burst, buffer, at, length):
                burst = read_packet(buffer, at, length, payload, offset)
                bursts.append(burst)
            offset = burst.offset + burst.length
        except ValueError as error:
            faults.append(str(error))
    return faults
