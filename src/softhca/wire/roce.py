"""RDMA over Converged Ethernet, version 2 (RoCE v2, IBA annex A17).

RoCE v2 keeps InfiniBand's transport, and replaces the layers below it. Ethernet, IP and UDP headers take the
place of the local and global route headers (LRH and GRH). The UDP payload, sent to port 4791, runs from the
base transport header (BTH) to the invariant CRC (ICRC; see frames.py). There is no subnet manager, and a
port's global identifier (GID) is an IP address. An IPv4 address becomes the GID ::ffff:a.b.c.d.

Inside the fabric, a RoCE packet keeps its addresses in a GRH, which has the same layout as an IPv6 header.
These functions make the real headers where someone sees them: in a capture, on the real network, and in front
of a received datagram.

The older RoCE v1 (annex A16) has no IP and UDP headers. It keeps the GRH, and puts it straight into an
Ethernet frame, so it cannot cross a router.
"""

import struct
import zlib
from enum import IntEnum
from ipaddress import IPv4Address, IPv6Address
from typing import Final

from softhca.native import Buffer
from softhca.wire.headers import (
    GRH_IP_VERSION,
    ICRC_SIZE,
    MTU_CODES,
    MULTICAST_GID_PREFIX,
    AtomicEth,
    Bth,
    Grh,
    XrcEth,
)
from softhca.wire.ipoib import IP_ADDRESS_SIZE
from softhca.wire.layout import Layout, Nested, Octets, bits

UDP_PORT: Final = 4791
UDP_PROTOCOL: Final = 17
HOP_LIMIT: Final = 64
IPV4_VERSION: Final = 4
IPV4_HEADER_WORDS: Final = 5
IPV4_PREFIX: Final[bytes] = bytes(10) + b"\xff\xff"
LOCAL_MAC_PREFIX: Final = b"\x02\x00"  # The first byte marks an address that no vendor has assigned.
# `packet_type` returns one of these three.
ROCE_V1_PACKET: Final = 0
IPV6_PACKET: Final = 1
IPV4_PACKET: Final = 2
NO_LRH: Final = b"\xff" * 8
BTH_VARIANT_BYTE: Final = 4  # This byte of the BTH has the congestion marks, which a switch may set.
CHECKSUM_MASK: Final = 0xFFFF


class GidType(IntEnum):
    """The protocol of the packets whose source is this entry of a GID table. The values are the verbs'."""

    INFINIBAND = 0
    ROCE_V1 = 1
    ROCE_V2 = 2


class RoceV1Grh(Grh, size=Grh.SIZE):
    """The GRH of a RoCE v1 packet. On Ethernet, any other GRH stands for the IP header of RoCE v2."""


class Ipv4Header(Layout, size=20):
    version = bits(0, 28, 4)
    words = bits(0, 24, 4)
    tos = bits(0, 16, 8)
    length = bits(0, 0, 16)
    identification = bits(4, 16, 16)
    dont_fragment = bits(4, 14, 1)
    ttl = bits(8, 24, 8)
    protocol = bits(8, 16, 8)
    checksum = bits(8, 0, 16)
    source = Octets(12, IP_ADDRESS_SIZE)
    destination = Octets(16, IP_ADDRESS_SIZE)


class UdpHeader(Layout, size=8):
    source_port = bits(0, 16, 16)
    destination_port = bits(0, 0, 16)
    length = bits(4, 16, 16)
    checksum = bits(4, 0, 16)


class Ipv4Receive(Layout, size=Grh.SIZE):
    """What the buffer of a datagram that came over IPv4 has in place of a GRH."""

    header = Nested(20, Ipv4Header)


def mtu_within(interface_mtu: int) -> int:
    """The largest InfiniBand MTU whose packets fit an interface. It allows for headers as Linux does."""
    headers = Grh.SIZE + UdpHeader.SIZE + Bth.SIZE + XrcEth.SIZE + AtomicEth.SIZE + ICRC_SIZE
    return max((mtu for mtu in MTU_CODES if mtu + headers <= interface_mtu), default=min(MTU_CODES))


def gid_of(address: IPv4Address) -> bytes:
    return IPV4_PREFIX + address.packed


def address_of(gid: bytes) -> IPv4Address:
    return IPv4Address(gid[len(IPV4_PREFIX) :])


def mac_of(gid: bytes) -> bytes:
    """The fabric forwards by no MAC address, so one is made from the IP address wherever one is shown."""
    return LOCAL_MAC_PREFIX + gid[-IP_ADDRESS_SIZE:]


def is_ipv4(gid: bytes) -> bool:
    return gid.startswith(IPV4_PREFIX)


def show_gid(gid: bytes) -> str:
    return str(address_of(gid) if is_ipv4(gid) else IPv6Address(gid))


def is_multicast_gid(gid: bytes) -> bool:
    return gid[0] == MULTICAST_GID_PREFIX or (is_ipv4(gid) and address_of(gid).is_multicast)


def ipv4_header(route: Grh, length: int) -> Ipv4Header:
    """Returns the IPv4 header for `length` bytes from the BTH to the end of the ICRC.

    It is the header that Linux sends from an unconnected socket that never fragments.
    """
    header = Ipv4Header(
        version=IPV4_VERSION,
        words=IPV4_HEADER_WORDS,
        tos=route.traffic_class,
        length=Ipv4Header.SIZE + UdpHeader.SIZE + length,
        dont_fragment=True,
        ttl=route.hop_limit,
        protocol=UDP_PROTOCOL,
        source=route.sgid[len(IPV4_PREFIX) :],
        destination=route.dgid[len(IPV4_PREFIX) :],
    )
    header.checksum = -sum(struct.unpack(f"!{Ipv4Header.SIZE // 2}H", bytes(header))) % CHECKSUM_MASK
    return header


def ip_header(grh: Grh) -> Ipv4Header | Grh:
    """Returns a packet's IP header. For IPv6 that is its GRH, changed to say that UDP follows."""
    if is_ipv4(grh.dgid):
        return ipv4_header(grh, grh.payload_length)
    header = Grh.parse(bytes(grh))
    header.next_header, header.payload_length = UDP_PROTOCOL, grh.payload_length + UdpHeader.SIZE
    return header


def network_header(grh: Grh) -> Buffer:
    """Returns the 40 bytes that a receive buffer gets in front of a datagram's payload."""
    header = grh if isinstance(grh, RoceV1Grh) else ip_header(grh)
    return header if isinstance(header, Grh) else Ipv4Receive(header=header)


def packet_type(grh: Grh) -> int:
    """Returns what a datagram's completion has in place of the service level (SL), which Ethernet lacks.

    Mellanox adapters report the IP version there, and UCX depends on it.
    """
    if isinstance(grh, RoceV1Grh):
        return ROCE_V1_PACKET
    return IPV4_PACKET if is_ipv4(grh.dgid) else IPV6_PACKET


def route_of(received: Grh) -> Grh:
    """Returns the addresses from the 40 bytes in front of a received datagram, on InfiniBand or RoCE."""
    if received.ip_version == GRH_IP_VERSION:
        return received
    header = Ipv4Receive.at(received).header
    sgid, dgid = IPV4_PREFIX + header.source, IPV4_PREFIX + header.destination
    return Grh(traffic_class=header.tos, hop_limit=header.ttl, sgid=sgid, dgid=dgid)


def udp_header(transport_size: int, source_port: int = UDP_PORT) -> UdpHeader:
    length = UdpHeader.SIZE + transport_size + ICRC_SIZE
    return UdpHeader(source_port=source_port, destination_port=UDP_PORT, length=length)


def invariant_part(header: Ipv4Header | Grh) -> bytes:
    """Returns the start of what the ICRC covers. The LRH and the fields that a router may change are ones."""
    if isinstance(header, Grh):
        return NO_LRH + bytes(header.with_ones(Grh.traffic_class, Grh.flow_label, Grh.hop_limit))
    return NO_LRH + bytes(header.with_ones(Ipv4Header.tos, Ipv4Header.ttl, Ipv4Header.checksum))


def icrc(ip: Ipv4Header | Grh, source_port: int, transport: bytes) -> bytes:
    """Returns the ICRC of a RoCE v2 packet. `transport` runs from the BTH to the end of the padding."""
    return crc_over(invariant_headers(ip, udp_header(len(transport), source_port)), transport)


def invariant_headers(ip: Ipv4Header | Grh, udp: UdpHeader) -> bytes:
    """Returns all that the ICRC covers before the BTH."""
    return invariant_part(ip) + bytes(udp.with_ones(UdpHeader.checksum))


def crc_over(masked_headers: bytes, transport: bytes) -> bytes:
    """Returns the ICRC, given the headers before the BTH with their variant fields set to ones."""
    covered = transport[:BTH_VARIANT_BYTE] + b"\xff" + transport[BTH_VARIANT_BYTE + 1 :]
    return zlib.crc32(masked_headers + covered).to_bytes(ICRC_SIZE, "little")
