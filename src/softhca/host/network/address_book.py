"""The addresses and names of all nodes of a fabric. softhca/host/addresses.py describes the kinds of address.

The book is also a file, which the shim maps (shim/addresses.h). The file is a table with an entry for each
address of each node, and that includes the node's own 127.0.0.1 and ::1. The entry with index i stands for a
real loopback address, the start of the fabric's range plus i + 1. The node addresses come first, so each of
those is its own real address.
"""

import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path
from typing import NamedTuple

from softhca.host.addresses import (
    FIRST_PORTS,
    FURTHER_PORTS,
    LOCALHOST,
    NODE_NETWORK,
    PARTITION_NETWORKS,
    PORT_NETWORK,
    IpAddress,
)
from softhca.wire.headers import PKEY_PARTITION

HEADER = struct.Struct("=QIIII")  # the network namespace, the range's start and size, the nodes, the entries
ENTRY = struct.Struct("=II16s72s")  # the address, the node's number, the interface's name, the node's name
LOOPBACK_INTERFACE, NODE_INTERFACE = "lo", "eth0"
# The entry for ::1 has this in place of an interface's name, and an address that is never looked up.
IPV6_LOOPBACK, NO_ADDRESS = "lo6", 0
ADDRESSES_OF_A_NODE = 4  # its node address, its 127.0.0.1, its ::1, and the address of `localhost_of`
ROOM_FOR_A_PORT = 4  # A fabric's range is large enough for every port to be in so many partitions.
PARTITION_COUNT = PARTITION_NETWORKS.num_addresses // PORT_NETWORK.num_addresses - 1

ClaimRange = Callable[[int], range]
"""Finds a range of loopback addresses of at least the given size, which no other fabric has."""


def first_range(size: int) -> range:
    """The range of a fabric that is alone on its machine."""
    return range(int(NODE_NETWORK[0]), int(NODE_NETWORK[0]) + max(size, NODE_NETWORK.num_addresses))


class NodeListing(NamedTuple):
    name: str
    cabled_ports: int
    real_address: IPv4Address | None = None
    """With `--listen`, an address of the machine is both the node's address and that of its first port."""


class AddressOwner(NamedTuple):
    node: int
    """The node's number, from 1."""
    rail: int | None
    """The port's place among the node's cabled ports, from 0. It is None for a node address."""


class AddressBook:
    def __init__(self, path: Path, nodes: Sequence[NodeListing], port_stem: str, claim: ClaimRange) -> None:
        """`port_stem` begins the name of each port's interface, as "ib" does in "ib0"."""
        self.path = path
        self.nodes = nodes
        self.port_stem = port_stem
        self.range = claim(1 + sum(ADDRESSES_OF_A_NODE + ROOM_FOR_A_PORT * one.cabled_ports for one in nodes))
        numbered = list(enumerate(nodes, start=1))
        self.real_addresses = {one.real_address: number for number, one in numbered if one.real_address}
        further = (AddressOwner(n, rail) for n, one in numbered for rail in range(1, one.cabled_ports))
        self.further_ports = sorted(further, key=lambda owner: (owner.rail, owner.node))
        self.further_numbers = {owner: number for number, owner in enumerate(self.further_ports, start=1)}
        self.partition_slots: dict[int, int] = {}
        """By a partition's number, the place of its network in PARTITION_NETWORKS."""
        self.partition_addresses: set[IPv4Address] = set()
        self.namespace = 0
        with suppress(FileNotFoundError):  # A kernel may be built without network namespaces.
            self.namespace = os.stat("/proc/self/ns/net").st_ino
        entries = b"".join(self.first_entries())
        self.count = len(entries) // ENTRY.size
        path.write_bytes(self.header(self.count) + entries)

    def header(self, count: int) -> bytes:
        return HEADER.pack(self.namespace, self.range.start, len(self.range), len(self.nodes), count)

    def entry(self, address: int, node: int, interface: str) -> bytes:
        return ENTRY.pack(address, node, interface.encode(), self.nodes[node - 1].name.encode())

    def first_entries(self) -> Iterator[bytes]:
        numbers = range(1, len(self.nodes) + 1)
        yield from (self.entry(int(self.node_address(node)), node, NODE_INTERFACE) for node in numbers)
        for node, listing in zip(numbers, self.nodes, strict=True):
            yield self.entry(int(LOCALHOST), node, LOOPBACK_INTERFACE)
            yield self.entry(NO_ADDRESS, node, IPV6_LOOPBACK)
            for rail in range(listing.cabled_ports):
                yield self.entry(int(self.port_address(node, rail)), node, self.port_name(rail))

    def host_names(self) -> Iterator[tuple[IPv4Address, str]]:
        """The addresses that never change, with the names that the shim gives them."""
        for node, listing in enumerate(self.nodes, start=1):
            yield self.node_address(node), listing.name
            for rail in range(listing.cabled_ports):
                yield self.port_address(node, rail), f"{listing.name}-{self.port_name(rail)}"

    def port_name(self, rail: int) -> str:
        return f"{self.port_stem}{rail}"

    def node_address(self, node: int) -> IPv4Address:
        return self.nodes[node - 1].real_address or IPv4Address(self.range[node])

    def localhost_of(self, node: int) -> IPv4Address:
        """The address by which other nodes can reach a node's 127.0.0.1, if we tell them about it."""
        return LOCALHOST if self.nodes[node - 1].real_address else IPv4Address(self.range[-node])

    def port_address(self, node: int, rail: int) -> IPv4Address:
        if rail:
            return FURTHER_PORTS[self.further_numbers[AddressOwner(node, rail)]]
        return self.nodes[node - 1].real_address or FIRST_PORTS[node]

    def partition_address(self, node: int, rail: int, pkey: int, interface: str) -> IPv4Interface | None:
        """The address of a port in a partition, or None if there are too many partitions to have one each.

        It has the same host part as the port's own address. The first call enters it in the table.
        """
        if (slot := self.partition_slot(pkey & PKEY_PARTITION)) is None:
            return None
        host_part = int(self.port_address(node, rail)) - int(PORT_NETWORK[0])
        address = PARTITION_NETWORKS[slot * PORT_NETWORK.num_addresses + host_part]
        if address not in self.partition_addresses and self.count + len(self.nodes) + 1 < len(self.range):
            # On a full disk the address still works for rdma_cm, and the next call tries again.
            with suppress(OSError):
                self.append(self.entry(int(address), node, interface))
                self.partition_addresses.add(address)
        return IPv4Interface((address, PORT_NETWORK.prefixlen))

    def partition_slot(self, partition: int) -> int | None:
        """Where it is free, the slot is the partition's own number, so addresses do not vary between runs."""
        if partition not in self.partition_slots and len(self.partition_slots) < PARTITION_COUNT:
            taken = set(self.partition_slots.values())
            slots = ((partition + step) % PARTITION_COUNT for step in range(PARTITION_COUNT))
            self.partition_slots[partition] = next(slot for slot in slots if slot not in taken)
        return self.partition_slots.get(partition)

    def append(self, entry: bytes) -> None:
        """The count is written last, because programs read the table at any time."""
        with open(self.path, "r+b") as file:
            file.seek(HEADER.size + self.count * ENTRY.size)
            file.write(entry)
            file.seek(0)
            file.write(self.header(self.count + 1))
        self.count += 1

    def node_number(self, address: IpAddress) -> int | None:
        """For a node address, the number of its node, even if the fabric has no such node."""
        if not isinstance(address, IPv4Address):
            return None
        if address in self.real_addresses:
            return self.real_addresses[address]
        if address in NODE_NETWORK:
            return int(address) - int(NODE_NETWORK[0])
        number = int(address) - self.range.start
        return number if 0 <= number < FIRST_PORTS.num_addresses else None

    def owner(self, address: IpAddress) -> AddressOwner | None:
        if (node := self.node_number(address)) is not None:
            return AddressOwner(node, None) if 0 < node <= len(self.nodes) else None
        if address in PARTITION_NETWORKS:
            address = PORT_NETWORK[int(address) % PORT_NETWORK.num_addresses]
        number = int(address) % FIRST_PORTS.num_addresses
        if address in FIRST_PORTS and 0 < number <= len(self.nodes):
            return AddressOwner(number, 0)
        if address in FURTHER_PORTS and 0 < number <= len(self.further_ports):
            return self.further_ports[number - 1]
        return None
