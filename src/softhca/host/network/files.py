"""The files in which programs find a node's name, its boot id and its network interfaces."""

import os
import sys
from collections.abc import Callable
from functools import partial
from ipaddress import IPv4Network, IPv6Address
from pathlib import Path

from softhca.host.addresses import EVERYWHERE
from softhca.host.network.address_book import LOOPBACK_INTERFACE, AddressBook
from softhca.host.network.interfaces import LOOPBACK, HardwareType, Interface, InterfaceFlag, NodeInterfaces
from softhca.host.tree import Files, Tree
from softhca.verbs import signalling_rate
from softhca.verbs.device import Device

MACHINE_HOSTS = Path("/etc/hosts")
UUID_SIZE = 16
MEGABITS_PER_GIGABIT = 1000
NODE_INTERFACE_SPEED = 1000  # In Mb/s. Libraries that choose by speed then prefer every port of an adapter.
LINK_STATE_FLAGS = InterfaceFlag.RUNNING | InterfaceFlag.LOWER_UP  # The file `flags` leaves these out.
# Libraries that look for RDMA addresses skip loopback interfaces. The kernel takes this alias as "lo".
LOOPBACK_ALIAS = "lo:rdma"
DEV_HEADING = (
    "Inter-|   Receive                                                |  Transmit",
    " face |bytes    packets errs drop fifo frame compressed multicast"
    "|bytes    packets errs drop fifo colls carrier compressed",
)
STATISTICS_COLUMNS = 16
IPV6_LOCALHOST = IPv6Address("::1")
HOST_ADDRESS_FIELDS = (
    "80 10 80"  # In hexadecimal: a prefix of 128 bits, the scope "host", the flag "permanent".
)
ROUTE_HEADING = "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT"
ROUTE_IS_UP = 1


def new_boot_id() -> str:
    digits = os.urandom(UUID_SIZE).hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def write_identity(tree: Tree, name: str) -> None:
    """Libraries tell by the name and by the boot id whether two processes can share memory."""
    tree.update("etc", {"hostname": name})
    tree.update("proc/sys/kernel", {"hostname": name, "random/boot_id": new_boot_id()})


def link_hosts_file(book: AddressBook, path: str) -> None:
    """Resolvers other than libc's, such as gRPC's, read /etc/hosts themselves. All nodes share one file."""
    shared = book.path.with_name(MACHINE_HOSTS.name)
    if not shared.exists():
        text = "".join(f"{address} {name}\n" for address, name in book.host_names() if name != "localhost")
        draft = shared.with_suffix(".draft")
        draft.write_bytes(text.encode() + (MACHINE_HOSTS.read_bytes() if MACHINE_HOSTS.exists() else b""))
        draft.rename(shared)
    os.link(shared, path)


def interface_files(interface: Interface) -> Files:
    yield "ifindex", interface.index
    yield "iflink", (interface.parent or interface).index
    yield "type", interface.hardware_type.value
    yield "address", interface.hardware_address.hex(":")
    yield "addr_len", len(interface.hardware_address)
    yield "broadcast", interface.broadcast_address.hex(":")
    yield "mtu", interface.mtu
    yield "flags", hex(interface.flags & ~LINK_STATE_FLAGS)
    yield "carrier", int(interface.has_carrier)
    yield "dev_port", max(interface.port - 1, 0)
    if interface.hardware_type is HardwareType.LOOPBACK:
        yield "operstate", "unknown"
        return
    yield "operstate", "up" if interface.has_carrier else "down"
    if interface.device is None:
        yield "speed", NODE_INTERFACE_SPEED
    else:
        port = interface.device.query_port(interface.port)
        yield "speed", round(signalling_rate(port.active_width, port.active_speed) * MEGABITS_PER_GIGABIT)
    if interface.pkey is not None:
        yield "pkey", f"{interface.pkey:#06x}"
        yield "mode", "datagram"
    if interface.parent is not None:
        yield "parent", interface.parent.name


def proc_files(interfaces: NodeInterfaces) -> Files:
    """The tables in /proc/net that list interfaces. No IP packet crosses these, so all counts are 0."""
    present = interfaces.all()
    counts = " 0" * STATISTICS_COLUMNS
    yield "dev", "\n".join([*DEV_HEADING, *(f"{one.name:>6}:{counts}" for one in present)])
    yield (
        "if_inet6",
        f"{IPV6_LOCALHOST.packed.hex()} {LOOPBACK.index:02x} {HOST_ADDRESS_FIELDS} {LOOPBACK.name}",
    )
    routes = [(interfaces.default, EVERYWHERE), *((one, one.address.network) for one in present[1:])]
    yield "route", "\n".join([ROUTE_HEADING, *(route_line(*route) for route in routes)])


def route_line(interface: Interface, network: IPv4Network) -> str:
    """Linux prints an address as the number that its bytes make in the processor's own order."""
    address, mask = (int.from_bytes(one.packed, sys.byteorder) for one in (network[0], network.netmask))
    return f"{interface.name}\t{address:08X}\t00000000\t{ROUTE_IS_UP:04X}\t0\t0\t0\t{mask:08X}\t0\t0\t0"


def shim_line(interface: Interface, name: str) -> str:
    """One line of the file `interfaces`, which shim/interfaces.c reads."""
    numbers = (interface.index, interface.flags.value, interface.mtu, interface.hardware_type.value)
    address = (int(interface.address.ip), int(interface.address.netmask))
    hardware = (interface.hardware_address.hex(), interface.broadcast_address.hex())
    return " ".join(map(str, (name, *numbers, *address, *hardware))) + "\n"


class NetworkFiles:
    def __init__(
        self, name: str, interfaces: NodeInterfaces, tree: Tree, folder_of: Callable[[Device], str]
    ) -> None:
        """`folder_of` gives the folder of a device's adapter under /sys/devices."""
        self.interfaces = interfaces
        self.tree = tree
        self.folder_of = folder_of
        self.folders: dict[str, str] = {}
        """The folder of each interface that we show, by its name."""
        if not interfaces.is_machine:
            write_identity(tree, name)
        tree.change("etc/hosts", partial(link_hosts_file, interfaces.book))
        interfaces.listeners.append(self.publish)
        self.publish()

    def publish(self) -> None:
        shown = self.interfaces.of_adapters if self.interfaces.is_machine else self.interfaces.all()
        for name in self.folders.keys() - {interface.name for interface in shown}:
            self.tree.remove(f"sys/class/net/{name}")
            self.tree.remove(self.folders.pop(name))
        for interface in shown:
            self.publish_interface(interface)
        if not self.interfaces.is_machine:
            self.tree.update("proc/net", proc_files(self.interfaces))
        self.tree.write("interfaces", "".join(filter(None, map(self.line_for_shim, shown))))

    def publish_interface(self, interface: Interface) -> None:
        owner = "sys/devices/virtual" if interface.device is None else self.folder_of(interface.device)
        folder = f"{owner}/net/{interface.name}"
        self.tree.update(folder, interface_files(interface))
        if interface.name not in self.folders:
            self.folders[interface.name] = folder
            self.tree.link(f"sys/class/net/{interface.name}", folder)
            if interface.device is not None:
                self.tree.link(f"{folder}/device", owner)

    def line_for_shim(self, interface: Interface) -> str | None:
        """The machine lists its own interfaces, so with `--listen` only what it lacks is added."""
        if not self.interfaces.is_machine or interface.address.ip != self.interfaces.address:
            return shim_line(interface, interface.name)
        return shim_line(interface, LOOPBACK_ALIAS) if interface.name == LOOPBACK_INTERFACE else None
