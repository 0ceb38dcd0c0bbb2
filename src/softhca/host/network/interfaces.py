"""The network interfaces of one node.

As on a host in a real cluster, `eth0` has the address that the node's name resolves to, and each cabled port
of an adapter is an interface too. On InfiniBand that is an interface of IP over InfiniBand (IPoIB), such as
`ib0`. It is in the partition that comes first in the port's table of partition keys (P_Keys). Each other
partition has a child interface, such as `ib0.8001`, which a real host's administrator would have to create.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, IntFlag
from ipaddress import IPv4Interface

from softhca.host.addresses import LOCALHOST, LOOPBACK_NETWORK, NODE_NETWORK, PORT_NETWORK, IpAddress
from softhca.host.network.address_book import LOOPBACK_INTERFACE, NODE_INTERFACE, AddressBook
from softhca.host.network.machine import machine_index, machine_interface
from softhca.verbs import Event, PortState
from softhca.verbs.device import Device
from softhca.wire.headers import DEFAULT_PKEY, MAC_SIZE, MULTICAST_QPN, PKEY_FULL_MEMBER, PKEY_PARTITION
from softhca.wire.ipoib import BROADCAST, mgid_of
from softhca.wire.roce import gid_of, mac_of

QPN_SIZE = 4  # An IPoIB hardware address is a queue pair number of this size, and then the port's GID.
ETHERNET_BROADCAST = b"\xff" * MAC_SIZE
LOOPBACK_MTU, ETHERNET_MTU, IPOIB_MTU, ROCE_MTU = 65536, 1500, 2044, 9000
LOOPBACK_INDEX, NODE_INDEX, FIRST_PORT_INDEX = 1, 2, 3


class HardwareType(IntEnum):
    """Linux's ARPHRD numbers."""

    ETHERNET = 1
    INFINIBAND = 32
    LOOPBACK = 772


class InterfaceFlag(IntFlag):
    """Linux's IFF flags."""

    UP = 0x1
    BROADCAST = 0x2
    LOOPBACK = 0x8
    RUNNING = 0x40
    MULTICAST = 0x1000
    LOWER_UP = 0x10000


@dataclass(frozen=True)
class Interface:
    name: str
    index: int
    address: IPv4Interface
    hardware_type: HardwareType
    hardware_address: bytes
    broadcast_address: bytes
    """The hardware address that reaches every host on the link."""
    mtu: int
    has_carrier: bool = True
    device: Device | None = None
    port: int = 0
    pkey: int | None = None
    """On InfiniBand, the key of the interface's partition, as a full member has it."""
    parent: "Interface | None" = None

    @property
    def flags(self) -> InterfaceFlag:
        is_loopback = self.hardware_type is HardwareType.LOOPBACK
        flags = InterfaceFlag.LOOPBACK if is_loopback else InterfaceFlag.BROADCAST | InterfaceFlag.MULTICAST
        if self.has_carrier:
            flags |= InterfaceFlag.RUNNING | InterfaceFlag.LOWER_UP
        return flags | InterfaceFlag.UP


LOOPBACK = Interface(
    LOOPBACK_INTERFACE,
    LOOPBACK_INDEX,
    IPv4Interface((LOCALHOST, LOOPBACK_NETWORK.prefixlen)),
    HardwareType.LOOPBACK,
    bytes(MAC_SIZE),
    bytes(MAC_SIZE),
    LOOPBACK_MTU,
)


def ipoib_broadcast(pkey: int) -> bytes:
    return MULTICAST_QPN.to_bytes(QPN_SIZE) + mgid_of(BROADCAST, pkey)


class NodeInterfaces:
    def __init__(self, book: AddressBook, node: int, cabled_ports: Sequence[tuple[str, int]]) -> None:
        """`node` is the node's number. `cabled_ports` has a device's name and a port's number for each."""
        self.book = book
        self.node = node
        self.address = book.node_address(node)
        self.is_machine = self.address in book.real_addresses
        """With `--listen`, the node keeps the name, the ports and the interfaces of the real machine."""
        self.rails = {place: rail for rail, place in enumerate(cabled_ports)}
        self.devices: list[Device] = []
        self.partitions: dict[tuple[Device, int], list[int]] = {}
        """The P_Keys of a port's child interfaces. Reading a port's whole table is slow on a card."""
        self.child_indexes: dict[str, int] = {}
        self.listeners: list[Callable[[], None]] = []
        """Each is called when the interfaces have changed."""
        address = IPv4Interface((self.address, NODE_NETWORK.prefixlen))
        mac = mac_of(gid_of(self.address))
        self.default = Interface(
            NODE_INTERFACE, NODE_INDEX, address, HardwareType.ETHERNET, mac, ETHERNET_BROADCAST, ETHERNET_MTU
        )
        self.of_adapters: list[Interface] = []

    def all(self) -> list[Interface]:
        return [LOOPBACK, self.default, *self.of_adapters]

    def of_port(self, device: Device, number: int) -> Interface | None:
        """A port without a cable has no interface."""
        return next((one for one in self.of_adapters if (one.device, one.port) == (device, number)), None)

    def route_to(self, address: IpAddress) -> Interface:
        """The interface by which the node reaches an address.

        All ports are in one IP network. Among them we prefer the port in the same place as the destination's,
        as a cluster's routing rules do, so that the traffic of each rail stays on that rail.
        """
        if address in LOOPBACK_NETWORK and self.book.node_number(address) is None:
            return LOOPBACK
        owner = self.book.owner(address)

        def preference(interface: Interface) -> tuple[bool, bool, bool]:
            is_same_rail = owner is not None and owner.rail == self.rail_of(interface)
            return interface.address.ip == address, interface.has_carrier, is_same_rail

        candidates = (one for one in self.of_adapters if address in one.address.network)
        return max(candidates, key=preference, default=self.default)

    def rail_of(self, interface: Interface) -> int | None:
        return None if interface.device is None else self.rails[interface.device.name, interface.port]

    def add_device(self, device: Device) -> None:
        self.devices.append(device)
        self.refresh()

    def remove_device(self, device: Device) -> None:
        self.devices.remove(device)
        self.partitions = {place: pkeys for place, pkeys in self.partitions.items() if place[0] is not device}
        self.refresh()

    def on_device_event(self, device: Device, event: Event, port: int) -> None:
        if event is Event.PKEY_CHANGE:
            self.partitions.pop((device, port), None)
        self.refresh()

    def refresh(self) -> None:
        """To be called after any change of a port."""
        devices = {device.name: device for device in self.devices}
        present = [
            interface
            for (name, number), rail in self.rails.items()
            if name in devices
            for interface in self.describe_port(devices[name], number, rail)
        ]
        if present != self.of_adapters:
            self.of_adapters = present
            for listener in self.listeners:
                listener()

    def describe_port(self, device: Device, number: int, rail: int) -> Iterator[Interface]:
        address = self.book.port_address(self.node, rail)
        interface = Interface(
            self.book.port_name(rail),
            FIRST_PORT_INDEX + rail,
            IPv4Interface((address, PORT_NETWORK.prefixlen)),
            HardwareType.ETHERNET,
            mac_of(gid_of(address)),
            ETHERNET_BROADCAST,
            ROCE_MTU,
            device.query_port(number).state is PortState.ACTIVE,
            device,
            number,
        )
        if address == self.address:
            name = machine_interface(address)
            yield replace(interface, name=name, index=machine_index(name), address=IPv4Interface(address))
        elif device.protocol(number).is_roce:
            yield interface
        else:
            pkey = device.query_pkey(number, 0) | PKEY_FULL_MEMBER
            parent = replace(
                interface,
                hardware_type=HardwareType.INFINIBAND,
                hardware_address=bytes(QPN_SIZE) + device.query_gid(number, 0),
                broadcast_address=ipoib_broadcast(pkey),
                mtu=IPOIB_MTU,
                pkey=pkey,
            )
            yield parent
            yield from self.children_of(parent, device, rail)

    def children_of(self, parent: Interface, device: Device, rail: int) -> Iterator[Interface]:
        if (place := (device, parent.port)) not in self.partitions:
            table = (device.query_pkey(parent.port, index) for index in range(device.attributes.max_pkeys))
            pkeys = {pkey | PKEY_FULL_MEMBER for pkey in table if pkey & PKEY_PARTITION}
            self.partitions[place] = sorted(pkeys - {DEFAULT_PKEY})
        for pkey in self.partitions[place]:
            name = f"{parent.name}.{pkey:04x}"
            if (address := self.book.partition_address(self.node, rail, pkey, name)) is not None:
                next_index = FIRST_PORT_INDEX + len(self.rails) + len(self.child_indexes)
                yield replace(
                    parent,
                    name=name,
                    index=self.child_indexes.setdefault(name, next_index),
                    address=address,
                    broadcast_address=ipoib_broadcast(pkey),
                    pkey=pkey,
                    parent=parent,
                )
