"""A node's two IPv4 addresses.

Programs know a node by an address in the loopback range. So the address that they give to rdma_cm also works
for a TCP connection, over which many of them exchange their parameters. But Linux takes every loopback
address for its own, and a guest on the fabric runs Linux. So in packets the node has a second address, with
the same host part in another network.
"""

from ipaddress import IPv4Address, IPv4Network, IPv6Address
from typing import TypeVar

IpAddress = IPv4Address | IPv6Address
A = TypeVar("A", bound=IpAddress)
LOCALHOST = IPv4Address("127.0.0.1")  # To rdma_cm, this means the caller's own node.
LOOPBACK_NETWORK = IPv4Network("127.0.0.0/8")
NODE_NETWORK = IPv4Network("127.77.0.0/16")
WIRE_NETWORK = IPv4Network("198.18.0.0/16")


def translate(address: A, source: IPv4Network, target: IPv4Network) -> A | IPv4Address:
    return target[int(address) - int(source[0])] if address in source else address


def is_outside(address: IPv4Address) -> bool:
    """Whether an address can be that of a real host, outside the fabric."""
    is_ours = address in NODE_NETWORK or address in WIRE_NETWORK
    return not (is_ours or address.is_unspecified or address.is_multicast or address.is_reserved)


def to_wire(address: A) -> A | IPv4Address:
    return translate(address, NODE_NETWORK, WIRE_NETWORK)


def from_wire(address: A) -> A | IPv4Address:
    return translate(address, WIRE_NETWORK, NODE_NETWORK)
