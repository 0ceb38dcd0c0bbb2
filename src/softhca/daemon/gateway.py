"""`--listen`: connects one RoCE port to the real network.

RoCE v2 carries InfiniBand's transport packets in UDP (see softhca/wire/roce.py), so an ordinary UDP socket
can exchange them with a real adapter, with Linux's Soft-RoCE, or with another fabric. The gateway sends the
packets for outside addresses to that socket, and passes the others on to the port's switch.
"""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Address

from softhca.daemon.cluster import Cluster
from softhca.daemon.roce_socket import RoceSocket
from softhca.fabric.ethernet import GATEWAY
from softhca.fabric.link import Link
from softhca.fabric.port import Port
from softhca.host.addresses import is_outside
from softhca.host.network.machine import machine_interface, machine_mtu
from softhca.loop import Loop
from softhca.support.errors import FabricError
from softhca.trace import explain
from softhca.wire.burst import Burst
from softhca.wire.roce import address_of, gid_of, is_ipv4, mtu_within

RTMGRP_LINK = 1  # The netlink group that hears of each change to a network interface.


def open_gateway(loop: Loop, cluster: Cluster, udp: socket.socket) -> None:
    """The command that started the fabric has bound the socket (see softhca/api/sharing.py)."""
    machine = cluster.find(None)
    if (port := machine.first_port) is None:
        raise FabricError(f"--listen needs a cable at {machine.name}")
    gateway = Gateway(loop, port, udp, partial(explain, machine.name))
    cluster.subnet.links[:] = [
        gateway if link.near is gateway.near else link for link in cluster.subnet.links
    ]
    cluster.boot(machine).start_cm()


class Gateway(Link):
    """Takes the place of the port's cable."""

    def __init__(self, loop: Loop, port: Port, udp: socket.socket, explain: Callable[[str], None]) -> None:
        assert port.link is not None
        assert port.ethernet is not None
        super().__init__(port.link.near, port.link.far, port.link.width, port.link.speed)
        self.capacity = port.link.capacity
        self.port = port
        address = IPv4Address(udp.getsockname()[0])
        self.gid = gid_of(address)
        self.interface = machine_interface(address)
        self.socket = RoceSocket(
            loop, port, udp, self.gid, port.egress.pace(GATEWAY, loop.scheduler), explain
        )
        self.changes = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        self.changes.bind((0, RTMGRP_LINK))
        loop.watch(self.changes.fileno(), self.on_interface_change)
        self.near.link = self.far.link = self
        port.ethernet.leads_outside = self.leads_outside
        self.follow_mtu()

    def on_interface_change(self) -> None:
        """The message itself is not needed. Neither is an interface that has gone, or a lost message."""
        with suppress(OSError):
            self.changes.recv(1)
        with suppress(OSError):
            self.follow_mtu()

    def follow_mtu(self) -> None:
        """As on a real RoCE port, connections that exist keep their MTU."""
        self.port.mtu = mtu_within(machine_mtu(self.interface))

    def leads_outside(self, sgid: bytes, dgid: bytes) -> bool:
        return sgid == self.gid and is_ipv4(dgid) and is_outside(address_of(dgid))

    def carry(self, burst: Burst, destination: Port) -> None:
        if burst.dlid != GATEWAY or burst.grh is None:
            destination.arrive(burst)
        else:
            self.socket.send(burst)
