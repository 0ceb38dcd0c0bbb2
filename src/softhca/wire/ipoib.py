"""IP over InfiniBand (IPoIB, RFC 4391), as far as address resolution needs it.

IPoIB carries IP packets in unreliable datagrams. InfiniBand has no broadcast, so all IPoIB interfaces of a
partition join one multicast group, the broadcast group. The address resolution protocol (ARP) works as on
Ethernet: a request goes to that group, and the owner of the IP address replies with its hardware address.
Here a hardware address is a queue pair number (QPN) and a port's global identifier (GID).
"""

from enum import IntEnum
from ipaddress import IPv4Address, IPv6Address
from typing import Final

from softhca.wire.layout import Layout, Octets, bits

ARP_ETHERTYPE: Final = 0x0806
IP_ETHERTYPE: Final = 0x0800
INFINIBAND_HARDWARE: Final = 32
HARDWARE_ADDRESS_SIZE: Final = 20
IP_ADDRESS_SIZE: Final = 4
BROADCAST: Final = IPv4Address("255.255.255.255")
BROADCAST_QKEY: Final = 0x0B1B

# The parts of a multicast GID (MGID). The two dictionaries are indexed by the IP version.
LINK_LOCAL_GROUP: Final = bytes.fromhex("ff12")
IP_SIGNATURES: Final = {4: 0x40, 6: 0x60}
GROUP_MASKS: Final = {4: (1 << 28) - 1, 6: (1 << 80) - 1}
GROUP_SIZE: Final = 10


class MgidSignature(IntEnum):
    """The byte of an MGID that keeps the groups of IPoIB apart from rdma_cm's own."""

    IPOIB = 0x1B
    RDMA_CM = 0x01


class ArpOperation(IntEnum):
    REQUEST = 1
    REPLY = 2


class Arp(Layout, size=60):
    """An ARP packet, with the four bytes of the IPoIB header before it."""

    ethertype = bits(0, 16, 16)
    hardware_type = bits(4, 16, 16)
    protocol_type = bits(4, 0, 16)
    hardware_size = bits(8, 24, 8)
    protocol_size = bits(8, 16, 8)
    operation = bits(8, 0, 16)
    sender_qpn = bits(12, 0, 24)
    sender_gid = Octets(16, 16)
    sender_ip = bits(32, 0, 32)
    target_qpn = bits(36, 0, 24)
    target_gid = Octets(40, 16)
    target_ip = bits(56, 0, 32)


ARP_CONSTANTS: Final = {
    "ethertype": ARP_ETHERTYPE,
    "hardware_type": INFINIBAND_HARDWARE,
    "protocol_type": IP_ETHERTYPE,
    "hardware_size": HARDWARE_ADDRESS_SIZE,
    "protocol_size": IP_ADDRESS_SIZE,
}


def parse_arp(datagram: bytes) -> Arp | None:
    """Returns None if an IPoIB datagram is anything else."""
    if len(datagram) < Arp.SIZE:
        return None
    arp = Arp.parse(datagram)
    return arp if all(getattr(arp, name) == value for name, value in ARP_CONSTANTS.items()) else None


def mgid_of(
    group: IPv4Address | IPv6Address, pkey: int, signature: MgidSignature = MgidSignature.IPOIB
) -> bytes:
    """Maps an IP multicast address, or the broadcast address, to the MGID of its group in a partition."""
    number = int(group) if group == BROADCAST else int(group) & GROUP_MASKS[group.version]
    prefix = LINK_LOCAL_GROUP + bytes([IP_SIGNATURES[group.version], signature])
    return prefix + pkey.to_bytes(2) + number.to_bytes(GROUP_SIZE)
