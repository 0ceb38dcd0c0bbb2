"""Whole frames, as they are on a cable, with their checksums (IBA 7.8).

An InfiniBand packet ends with two cyclic redundancy checks (CRCs). The 32-bit invariant CRC (ICRC) protects
it from end to end. It treats the few fields that a switch or router may change as all ones, so it stays the
same along the way. The 16-bit variant CRC (VCRC) covers every byte, and each link computes it anew. A RoCE
frame has the ICRC too, but Ethernet's own checksum takes the place of the VCRC.

Inside a fabric, packets are objects and carry no CRC. These functions are for capture files and guests.
"""

from typing import Final

import anycrc

from softhca.wire import roce
from softhca.wire.burst import Burst
from softhca.wire.ethernet import IPV6_ETHERTYPE, ROCE_V1_ETHERTYPE, EthernetHeader, destination_mac
from softhca.wire.headers import ICRC_SIZE, Grh, Lrh, NextHeader
from softhca.wire.ipoib import IP_ETHERTYPE
from softhca.wire.packet import decode, encode, encode_transport, global_header

VCRC_SIZE: Final = 2
VCRC: Final = anycrc.CRC(width=16, poly=0x100B, init=0xFFFF, refin=True, refout=True, xorout=0xFFFF)


def invariant_crc(packet: bytes) -> bytes:
    """Returns the ICRC of a packet that begins with its local route header (LRH).

    A switch may change the virtual lane. If the packet has a global route header (GRH), a router may also
    replace the whole LRH, and change parts of the GRH.
    """
    lrh, rest = Lrh.parse(packet), packet[Lrh.SIZE :]
    if lrh.next_header == NextHeader.GRH:
        return roce.crc_over(roce.invariant_part(Grh.parse(rest)), rest[Grh.SIZE :])
    return roce.crc_over(bytes(lrh.with_ones(Lrh.vl)), rest)


def with_crcs(packet: bytes) -> bytes:
    packet += invariant_crc(packet)
    return packet + int(VCRC.calc(packet)).to_bytes(VCRC_SIZE, "little")


def infiniband_frame(packet: Burst) -> bytes:
    return with_crcs(encode(packet))


def read_infiniband_frame(frame: bytes) -> Burst:
    return decode(frame[: -ICRC_SIZE - VCRC_SIZE])


def ethernet_frame(packet: Burst) -> bytes:
    """Returns the frame that a guest has sent, or else makes a RoCE frame."""
    if packet.frame is not None:
        return packet.frame
    assert packet.grh is not None
    grh, transport = global_header(packet, packet.grh), encode_transport(packet)
    header = EthernetHeader(destination=destination_mac(grh.dgid), source=roce.mac_of(grh.sgid))
    if isinstance(grh, roce.RoceV1Grh):
        header.ethertype = ROCE_V1_ETHERTYPE
        return bytes(header) + bytes(grh) + transport + roce.crc_over(roce.invariant_part(grh), transport)
    ip = roce.ip_header(grh)
    header.ethertype = IPV6_ETHERTYPE if isinstance(ip, Grh) else IP_ETHERTYPE
    headers = bytes(header) + bytes(ip) + bytes(roce.udp_header(len(transport)))
    return headers + transport + roce.icrc(ip, roce.UDP_PORT, transport)
