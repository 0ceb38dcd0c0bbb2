"""The Ethernet frames that a guest sends and receives, and the address resolution protocol (ARP, RFC 826).

A frame begins with the MAC addresses of its destination and its source, and with an EtherType, which says
what follows. A host that knows only its peer's IP address broadcasts an ARP request, and the peer replies
with its MAC address.

A frame that holds RoCE v2 over IPv4 crosses the fabric as the transport packet in it, so that any node can
receive it. Every other one is a *plain frame*, which only a guest can use.
"""

from contextlib import suppress
from typing import Final

from softhca.wire import roce
from softhca.wire.burst import Burst
from softhca.wire.headers import GRH_IP_VERSION, GRH_NEXT_IS_BTH, ICRC_SIZE, MAC_SIZE, MULTICAST_QPN, Grh
from softhca.wire.ipoib import ARP_ETHERTYPE, IP_ADDRESS_SIZE, IP_ETHERTYPE, ArpOperation
from softhca.wire.layout import Layout, Nested, Octets, bits
from softhca.wire.opcodes import PLAIN_FRAME
from softhca.wire.packet import decode_transport

IPV6_ETHERTYPE: Final = 0x86DD
ROCE_V1_ETHERTYPE: Final = 0x8915
ETHERNET_HARDWARE: Final = 1
# The MAC address of a multicast group is one of these prefixes, followed by the low bits of its IP address.
IPV4_GROUPS, IPV4_GROUP_BITS = 0x01005E000000, 23
IPV6_GROUPS, IPV6_GROUP_BITS = 0x333300000000, 32
# The flag "more fragments" and the fragment's offset. Both are zero in an IPv4 packet that is whole.
IPV4_FRAGMENT: Final = bits(4, 0, 14)


class EthernetHeader(Layout, size=14):
    destination = Octets(0, MAC_SIZE)
    source = Octets(6, MAC_SIZE)
    ethertype = bits(10, 0, 16)


class UdpFrame(Layout, size=42):
    """The headers in front of the transport packet, for RoCE v2 over IPv4."""

    ethernet = Nested(0, EthernetHeader)
    ip = Nested(14, roce.Ipv4Header)
    udp = Nested(34, roce.UdpHeader)


class ArpFrame(Layout, size=42):
    ethernet = Nested(0, EthernetHeader)
    hardware_type = bits(14, 16, 16)
    protocol_type = bits(14, 0, 16)
    hardware_size = bits(18, 24, 8)
    protocol_size = bits(18, 16, 8)
    operation = bits(18, 0, 16)
    sender_mac = Octets(22, MAC_SIZE)
    sender_ip = Octets(28, IP_ADDRESS_SIZE)
    target_mac = Octets(32, MAC_SIZE)
    target_ip = Octets(38, IP_ADDRESS_SIZE)


ARP_REQUEST: Final = {
    "hardware_type": ETHERNET_HARDWARE,
    "protocol_type": IP_ETHERTYPE,
    "hardware_size": MAC_SIZE,
    "protocol_size": IP_ADDRESS_SIZE,
    "operation": ArpOperation.REQUEST,
}


def destination_mac(gid: bytes) -> bytes:
    if not roce.is_multicast_gid(gid):
        return roce.mac_of(gid)
    prefix, width = (IPV4_GROUPS, IPV4_GROUP_BITS) if roce.is_ipv4(gid) else (IPV6_GROUPS, IPV6_GROUP_BITS)
    return (prefix + int.from_bytes(gid) % (1 << width)).to_bytes(MAC_SIZE)


def parse_arp_request(frame: bytes) -> ArpFrame | None:
    """Returns None if the frame is anything else."""
    if len(frame) < ArpFrame.SIZE or (arp := ArpFrame.parse(frame)).ethernet.ethertype != ARP_ETHERTYPE:
        return None
    return arp if all(getattr(arp, name) == value for name, value in ARP_REQUEST.items()) else None


def arp_reply(request: ArpFrame, mac: bytes) -> bytes:
    reply = ArpFrame.parse(bytes(request))
    reply.ethernet = EthernetHeader(destination=request.sender_mac, source=mac, ethertype=ARP_ETHERTYPE)
    reply.operation = ArpOperation.REPLY
    reply.sender_mac, reply.sender_ip = mac, request.target_ip
    reply.target_mac, reply.target_ip = request.sender_mac, request.sender_ip
    return bytes(reply)


def parse_roce_headers(frame: bytes) -> UdpFrame | None:
    """Returns None unless the frame holds one whole RoCE v2 packet over IPv4."""
    if len(frame) < UdpFrame.SIZE:
        return None
    headers = UdpFrame.parse(frame)
    ip, udp = headers.ip, headers.udp
    is_roce = (
        headers.ethernet.ethertype == IP_ETHERTYPE
        and (ip.version, ip.words) == (roce.IPV4_VERSION, roce.IPV4_HEADER_WORDS)
        and (ip.protocol, udp.destination_port) == (roce.UDP_PROTOCOL, roce.UDP_PORT)
        and not ip.get(0, IPV4_FRAGMENT)
        and ip.length == ip.SIZE + udp.length
        and UdpFrame.SIZE + ICRC_SIZE <= EthernetHeader.SIZE + ip.length <= len(frame)
    )
    return headers if is_roce else None


def find_transport(frame: bytes) -> int | None:
    """Where the transport packet begins, in a frame of any version of RoCE. It is None for other frames."""
    ethertype, after_grh = EthernetHeader.parse(frame).ethertype, EthernetHeader.SIZE + Grh.SIZE
    if ethertype == ROCE_V1_ETHERTYPE:
        return after_grh
    if ethertype == IPV6_ETHERTYPE and len(frame) >= after_grh + roce.UdpHeader.SIZE:
        ip, udp = Grh.parse(frame, EthernetHeader.SIZE), roce.UdpHeader.parse(frame, after_grh)
        is_roce = (ip.next_header, udp.destination_port) == (roce.UDP_PROTOCOL, roce.UDP_PORT)
        return after_grh + udp.SIZE if is_roce else None
    return None if parse_roce_headers(frame) is None else UdpFrame.SIZE


def plain_frame(frame: bytes) -> Burst:
    """No QP has the number that it is sent to, so a node that is not a guest drops it."""
    burst = Burst(PLAIN_FRAME, PLAIN_FRAME)
    burst.frame, burst.length, burst.dest_qp = frame, len(frame), MULTICAST_QPN
    return burst


def read_ethernet_frame(frame: bytes) -> Burst:
    """Returns a burst without link addresses. Raises ValueError for a RoCE packet whose ICRC is wrong."""
    if (headers := parse_roce_headers(frame)) is None:
        return plain_frame(frame)
    ip = headers.ip
    end = EthernetHeader.SIZE + ip.length
    transport = frame[UdpFrame.SIZE : end - ICRC_SIZE]
    if roce.icrc(ip, headers.udp.source_port, transport) != frame[end - ICRC_SIZE : end]:
        raise ValueError("its ICRC is wrong")
    with suppress(ValueError):  # Another guest may know an opcode that softhca does not.
        packet = decode_transport(transport)
        packet.frame = frame
        packet.grh = Grh(
            ip_version=GRH_IP_VERSION,
            traffic_class=ip.tos,
            next_header=GRH_NEXT_IS_BTH,
            hop_limit=ip.ttl,
            sgid=roce.IPV4_PREFIX + ip.source,
            dgid=roce.IPV4_PREFIX + ip.destination,
        )
        return packet
    return plain_frame(frame)
