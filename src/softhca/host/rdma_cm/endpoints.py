"""An address with a port number, as programs write it (a sockaddr) and as connection requests carry it.

Besides IPv4 and IPv6 there is InfiniBand's own address family, AF_IB. Its address is a port's global
identifier (GID), and it has a 64-bit service ID in place of the port number.
"""

from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from socket import AF_INET, AF_INET6
from typing import Self

from softhca.host.addresses import LOCALHOST, IpAddress
from softhca.verbs.errors import invalid
from softhca.wire.cm import IpCmHeader
from softhca.wire.headers import DEFAULT_PKEY, GID_SIZE
from softhca.wire.ipoib import IP_ADDRESS_SIZE
from softhca.wire.layout import Layout, Octets, bits, u16

AF_IB = 27
PORT_BITS = 16
PORT_MASK = (1 << PORT_BITS) - 1
WHOLE_SERVICE_ID = (1 << 64) - 1
LOCALHOSTS = (LOCALHOST, IPv6Address("::1"))


class SocketAddress(Layout, size=4):
    family = u16(0)
    port = bits(0, 0, 16)


class Ipv4SocketAddress(SocketAddress, size=16):
    host = Octets(4, IP_ADDRESS_SIZE)


class Ipv6SocketAddress(SocketAddress, size=28):
    host = Octets(8, GID_SIZE)


class IbSocketAddress(Layout, size=48):
    family = u16(0)
    pkey = bits(0, 0, 16)
    gid = Octets(8, GID_SIZE)
    service_id = bits(24, 0, 64)
    service_mask = bits(32, 0, 64)


@dataclass(frozen=True)
class Endpoint:
    family: int
    host: IpAddress
    """With AF_IB, this is a GID."""
    port: int = 0
    space: int = 0
    """With AF_IB, this is the port space: the part of the service ID above the port number."""

    def __str__(self) -> str:
        return f"{self.host} port {self.port}"

    @classmethod
    def wildcard(cls, family: int) -> Self:
        return cls(family, IPv4Address(0) if family == AF_INET else IPv6Address(0))

    @classmethod
    def from_gid(cls, gid: bytes, service_id: int = 0) -> Self:
        return cls(AF_IB, IPv6Address(gid), service_id & PORT_MASK, service_id >> PORT_BITS)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        head = SocketAddress.parse(data)
        if head.family == AF_INET:
            return cls(AF_INET, IPv4Address(Ipv4SocketAddress.parse(data).host), head.port)
        if head.family == AF_INET6:
            return cls(AF_INET6, IPv6Address(Ipv6SocketAddress.parse(data).host), head.port)
        if head.family == AF_IB and len(data) >= IbSocketAddress.SIZE:
            native = IbSocketAddress.parse(data)
            return cls.from_gid(native.gid, native.service_id & native.service_mask)
        raise invalid(f"this command takes no address of family {head.family}")

    def __bytes__(self) -> bytes:
        if self.family != AF_IB:
            kind = Ipv4SocketAddress if self.family == AF_INET else Ipv6SocketAddress
            return bytes(kind(family=self.family, port=self.port, host=self.host.packed))
        native = IbSocketAddress(family=AF_IB, pkey=DEFAULT_PKEY, gid=self.host.packed)
        native.service_id, native.service_mask = self.space << PORT_BITS | self.port, WHOLE_SERVICE_ID
        return bytes(native)


def write_ip_header(source: Endpoint, destination: Endpoint) -> bytes:
    """The start of a request's private data. With AF_IB it is empty, and the program may write its own."""
    if source.family == AF_IB:
        return b""
    header = IpCmHeader(ip_version=source.host.version, source_port=source.port)
    header.source = int(source.host).to_bytes(GID_SIZE)
    header.destination = int(destination.host).to_bytes(GID_SIZE)
    return bytes(header)


def read_ip_header(private_data: bytes, port: int) -> tuple[Endpoint, Endpoint] | None:
    """The source and the destination, or None if there is no valid header."""
    header = IpCmHeader.parse(private_data)
    hosts = header.source, header.destination
    source: IpAddress
    destination: IpAddress
    if header.version == 0 and header.ip_version == IPv4Address(0).version:
        family = AF_INET
        source, destination = (IPv4Address(host[-IP_ADDRESS_SIZE:]) for host in hosts)
    elif header.version == 0 and header.ip_version == IPv6Address(0).version:
        family = AF_INET6
        source, destination = map(IPv6Address, hosts)
    else:
        return None
    return Endpoint(family, source, header.source_port), Endpoint(family, destination, port)
