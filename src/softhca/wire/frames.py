"""Whole frames, as they are on a cable, with their CRCs (IBA 7.8)."""

from typing import Final

import anycrc

from softhca.wire import roce
from softhca.wire.burst import Burst
from softhca.wire.headers import ICRC_SIZE, Grh, Lrh, NextHeader
from softhca.wire.packet import decode, encode, encode_transport, global_header

VCRC_SIZE: Final = 2
VCRC: Final = anycrc.CRC(width=16, poly=0x100B, init=0xFFFF, refin=True, refout=True, xorout=0xFFFF)
ETHERTYPE_IPV4: Final = b"\x08\x00"
ETHERTYPE_IPV6: Final = b"\x86\xdd"
LOCAL_MAC_PREFIX: Final = b"\x02\x00"
IPV4_SIZE: Final = 4


def masked_grh(data: bytes) -> bytes:
    grh = Grh.parse(data)
    grh.traffic_class, grh.flow_label, grh.hop_limit = 0xFF, 0xFFFFF, 0xFF
    return bytes(grh)


def invariant_crc(packet: bytes) -> bytes:
    """What a switch may change counts as ones, and with a GRH also what a router may change."""
    lrh, rest = Lrh.parse(packet), packet[Lrh.SIZE :]
    if lrh.next_header == NextHeader.GRH:
        return roce.crc_over(roce.NO_LRH + masked_grh(rest), rest[Grh.SIZE :])
    lrh.vl = 0xF
    return roce.crc_over(bytes(lrh), rest)


def with_crcs(packet: bytes) -> bytes:
    packet += invariant_crc(packet)
    return packet + int(VCRC.calc(packet)).to_bytes(VCRC_SIZE, "little")


def infiniband_frame(packet: Burst) -> bytes:
    return with_crcs(encode(packet))


def read_infiniband_frame(frame: bytes) -> Burst:
    return decode(frame[: -ICRC_SIZE - VCRC_SIZE])


def ethernet_frame(packet: Burst) -> bytes:
    """RoCE v2. The fabric has no MAC addresses, so these are made from the ends of the GIDs."""
    grh, transport = packet.grh, encode_transport(packet)
    assert grh is not None
    macs = b"".join(LOCAL_MAC_PREFIX + gid[-IPV4_SIZE:] for gid in (grh.dgid, grh.sgid))
    udp = roce.UdpHeader(source_port=roce.UDP_PORT, destination_port=roce.UDP_PORT)
    udp.length = udp.SIZE + len(transport) + ICRC_SIZE
    if roce.is_ipv4(grh.dgid):
        ip = roce.ipv4_header(grh, len(transport) + ICRC_SIZE)
        return (
            macs
            + ETHERTYPE_IPV4
            + bytes(ip)
            + bytes(udp)
            + transport
            + roce.icrc(ip, roce.UDP_PORT, transport)
        )
    ip6, masked_udp = bytes(roce.network_header(global_header(packet, grh))), roce.UdpHeader.parse(bytes(udp))
    masked_udp.checksum = roce.CHECKSUM_MASK
    icrc = roce.crc_over(roce.NO_LRH + masked_grh(ip6) + bytes(masked_udp), transport)
    return macs + ETHERTYPE_IPV6 + ip6 + bytes(udp) + transport + icrc
