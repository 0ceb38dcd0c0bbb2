"""Asks the real machine about its network, for a node that `--listen` has put there."""

import fcntl
import socket
import struct
from contextlib import suppress
from functools import cache
from ipaddress import IPv4Address

SIOCGIFADDR = 0x8915
SIOCGIFMTU = 0x8921
MTU_REQUEST = struct.Struct("16si20x")
INTERFACE_REQUEST = struct.Struct("16s4x4s16x")  # struct ifreq, with a name and the address of a sockaddr_in


@cache
def machine_interface(address: IPv4Address) -> str:
    """The name of the machine's interface that has this address.

    Linux reaches every address of its own through `lo`, so that serves for one that no interface has first.
    """
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(asker, SIOCGIFADDR, INTERFACE_REQUEST.pack(name.encode(), b""))
                if INTERFACE_REQUEST.unpack(answer)[1] == address.packed:
                    return name
    return "lo"


def machine_mtu(interface: str) -> int:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
        answer = fcntl.ioctl(asker, SIOCGIFMTU, MTU_REQUEST.pack(interface.encode(), 0))
    return int(MTU_REQUEST.unpack(answer)[1])
