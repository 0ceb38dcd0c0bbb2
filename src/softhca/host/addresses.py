"""The ranges of IPv4 addresses that a fabric uses.

A node has two kinds of address, as a host in a real cluster does:

- The *node address* is the one that its name resolves to. It is in the loopback range, so any process on the
  machine can reach the node's TCP and UDP servers there. Each fabric claims a part of that range for itself.
- Each cabled port of an adapter has a *port address*, and one more for each further partition that it is in.
  These are the same in every fabric. They are no loopback addresses, because they appear in packets, and
  Linux in a guest would take any loopback address for its own.
"""

from ipaddress import IPv4Address, IPv4Network, IPv6Address
from typing import NamedTuple

IpAddress = IPv4Address | IPv6Address
LOCALHOST = IPv4Address("127.0.0.1")
EVERYWHERE = IPv4Network("0.0.0.0/0")
LOOPBACK_NETWORK = IPv4Network("127.0.0.0/8")
# The first fabric on a machine has its node addresses here. Inside every other one, these name its own nodes.
NODE_NETWORK = IPv4Network("127.77.0.0/16")
PORT_NETWORK = IPv4Network("198.18.0.0/15")  # RFC 2544 keeps this range off the internet.
FIRST_PORTS, FURTHER_PORTS = PORT_NETWORK.subnets()
# Each partition gets a network of the same size as PORT_NETWORK from this reserved range.
PARTITION_NETWORKS = IPv4Network("240.0.0.0/4")


class RdmaPeer(NamedTuple):
    """Where rdma_cm finds the host that has a given address."""

    port_address: IpAddress
    knows_node_addresses: bool
    """A guest or a host outside the fabric does not, so a request to it must have port addresses."""


def is_port_address(address: IpAddress) -> bool:
    return address in PORT_NETWORK or address in PARTITION_NETWORKS


def is_outside(address: IPv4Address) -> bool:
    """Whether an address can be that of a real host, outside the fabric."""
    is_ours = address in NODE_NETWORK or is_port_address(address)
    return not (is_ours or address.is_unspecified or address.is_multicast)
