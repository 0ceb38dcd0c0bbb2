"""RoCE v2 packets as *segments*: many UDP datagrams in one buffer, for one system call.

With segmentation offload, a program hands Linux a buffer and a segment size, and the kernel or the network
card cuts it into datagrams. All but the last must have that size. Receiving works the other way round.

Each packet's invariant CRC (ICRC) covers the identification field of its IP header, which the kernel writes.
On an unconnected socket that never fragments, the field is 0 in the first segment, and counts up from there.
"""

from __future__ import annotations

from typing import Final, final

import anycrc

from softhca.native import Buffer, Field, Fifo, allocate
from softhca.wire.burst import Burst
from softhca.wire.headers import ICRC_SIZE, Grh
from softhca.wire.layout import u8, u32
from softhca.wire.roce import (
    BTH_VARIANT_BYTE,
    UDP_PORT,
    address_of,
    invariant_headers,
    ipv4_header,
    udp_header,
)
from softhca.wire.transport_headers import (
    append_packet,
    read_packet,
    transport_size,
    write_next_middle,
    write_transport,
)

MAX_SEGMENTS: Final = 64
MAX_UDP_PAYLOAD: Final = 65507
MAX_CACHED: Final = 1024  # This limits the peers that are kept, and the CRCs that are kept for each.
ALL_ONES: Final = 0xFF
VARIANT_BYTE: Final[Field] = u8(BTH_VARIANT_BYTE)
ICRC: Final[Field] = u32(0)
crc32 = anycrc.Model("CRC32").calc  # For a long packet, this takes less than half as long as zlib.


@final
class SegmentPeer:
    """What stays the same for one destination. Making an IP header takes longer than sending its packet."""

    def __init__(self, grh: Grh) -> None:
        self.grh = grh
        self.socket_address: tuple[str, int] = (str(address_of(grh.dgid)), UDP_PORT)
        self.crcs: dict[int, int] = {}

    def header_crc(self, size: int, identification: int) -> int:
        """The CRC of the IP and UDP headers. `size` is that of the packet from its BTH to its padding."""
        key: int = size * MAX_SEGMENTS + identification
        crc: int | None = self.crcs.get(key)
        if crc is None:
            if len(self.crcs) == MAX_CACHED:
                self.crcs.clear()
            ip = ipv4_header(self.grh, size + ICRC_SIZE)
            ip.identification = identification
            crc = self.crcs[key] = crc32(invariant_headers(ip, udp_header(size)))
        return crc


@final
class SegmentWriter:
    """A queue of bursts. `fill` turns its first packets into segments, and `remove` drops those once sent."""

    def __init__(self) -> None:
        self.bursts: Fifo[Burst] = Fifo()
        self.first_index = 0  # The packets before this one of the first burst have been sent.
        self.max_segments: int = MAX_SEGMENTS
        self.buffer: Buffer = Buffer(MAX_UDP_PAYLOAD)
        self.view = memoryview(self.buffer)
        self.size = 0
        self.segment_size = 0
        self.count = 0
        self.peers: dict[bytes, SegmentPeer] = {}

    def fill(self) -> SegmentPeer:
        """Returns where the segments go. The queue must not be empty."""
        self.size = self.count = 0
        first: Burst = self.bursts.peek(0)
        peer = self.peer_of(first)
        for position in range(self.bursts.count):
            burst: Burst = self.bursts.peek(position)
            if burst.grh is not first.grh and self.peer_of(burst) is not peer:
                break
            for index in range(0 if position else self.first_index, burst.count):
                if not self.add(burst, index, peer):
                    return peer
        return peer

    def peer_of(self, burst: Burst) -> SegmentPeer:
        grh: Grh | None = burst.grh
        assert grh is not None
        dgid: bytes = grh.dgid
        peer: SegmentPeer | None = self.peers.get(dgid)
        if peer is None:
            if len(self.peers) == MAX_CACHED:
                self.peers.clear()
            peer = self.peers[dgid] = SegmentPeer(grh)
        return peer

    def add(self, burst: Burst, index: int, peer: SegmentPeer) -> bool:
        """Returns False if the packet must wait for the next system call."""
        size = transport_size(burst, index)
        if not self.count:
            self.segment_size = size + ICRC_SIZE
        is_closed: bool = self.count == self.max_segments or self.size != self.count * self.segment_size
        if is_closed or size + ICRC_SIZE > min(self.segment_size, MAX_UDP_PAYLOAD - self.size):
            return False
        buffer, at = self.buffer, self.size
        if self.count and 1 < index < burst.count - 1:
            write_next_middle(buffer, at, at - self.segment_size, burst, index)
        else:
            write_transport(buffer, at, burst, index)
        variant = buffer.get(at, VARIANT_BYTE)
        buffer.put(at, VARIANT_BYTE, ALL_ONES)
        buffer.put(at + size, ICRC, crc32(self.view[at : at + size], peer.header_crc(size, self.count)))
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
