"""Asks the real machine about its network, for a node that `--listen` has put there."""

import fcntl
import os
import socket
import struct
from array import array
from functools import cache
from ipaddress import IPv4Address

SIOCGIFCONF, SIOCGIFFLAGS, SIOCGIFADDR, SIOCGIFMTU = 0x8912, 0x8913, 0x8915, 0x8921
IFF_UP = 0x1
# Each of these is a struct ifreq: a name, and then the flags, the address of a sockaddr_in, or the MTU.
FLAGS_REQUEST, ADDRESS_REQUEST, MTU_REQUEST = map(struct.Struct, ("16sH22x", "16s4x4s16x", "16si20x"))
LIST_REQUEST = struct.Struct("iP")  # struct ifconf: the size and the address of an array of struct ifreq


def ask(request: int, argument: bytes) -> bytes:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
        return fcntl.ioctl(asker, request, argument)


def interface_names() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def is_up(name: str) -> bool:
    _, flags = FLAGS_REQUEST.unpack(ask(SIOCGIFFLAGS, FLAGS_REQUEST.pack(os.fsencode(name), 0)))
    return bool(flags & IFF_UP)


def machine_mtu(name: str) -> int:
    _, mtu = MTU_REQUEST.unpack(ask(SIOCGIFMTU, MTU_REQUEST.pack(os.fsencode(name), 0)))
    return int(mtu)


def first_address(name: str) -> IPv4Address | None:
    try:
        answer = ask(SIOCGIFADDR, ADDRESS_REQUEST.pack(os.fsencode(name), b""))
    except OSError:
        return None
    return IPv4Address(ADDRESS_REQUEST.unpack(answer)[1])


def interface_address(name: str) -> IPv4Address:
    """Returns an interface's first address. The text of a LookupError continues a sentence about the name."""
    if name not in (names := interface_names()):
        raise LookupError(f"expected an IPv4 address or an interface of this machine: {', '.join(names)}")
    if not is_up(name):
        raise LookupError("and that interface is down")
    if (address := first_address(name)) is None:
        raise LookupError("and that interface has no IPv4 address")
    return address


def all_addresses() -> dict[IPv4Address, str]:
    """Each IPv4 address with its interface. The kernel gives a label, which is the name or `NAME:ALIAS`."""
    size, _ = LIST_REQUEST.unpack(ask(SIOCGIFCONF, LIST_REQUEST.pack(0, 0)))
    entries = array("B", bytes(size))
    ask(SIOCGIFCONF, LIST_REQUEST.pack(size, entries.buffer_info()[0]))
    return {
        IPv4Address(address): os.fsdecode(label.rstrip(b"\0")).partition(":")[0]
        for label, address in ADDRESS_REQUEST.iter_unpack(entries)
    }


@cache
def machine_interface(address: IPv4Address) -> str:
    """The name of the machine's interface that has this address.

    Linux reaches every address of its own through `lo`, so that serves for one like 127.0.0.2.
    """
    return all_addresses().get(address, "lo")


@cache
def machine_index(name: str) -> int:
    """The answer is kept, because the interface may go away while the fabric runs."""
    return socket.if_nametoindex(name)
