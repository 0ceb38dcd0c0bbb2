"""`--listen`: connects one RoCE port to the real network.

RoCE v2 carries InfiniBand's transport packets in UDP (see softhca/wire/roce.py), so an ordinary UDP socket
can exchange them with a real adapter, with Linux's Soft-RoCE, or with another fabric. The gateway sends the
packets for outside addresses to that socket, and passes the others on to the port's switch.
"""

import errno
import socket
from collections import deque
from collections.abc import Callable
from functools import partial
from ipaddress import IPv4Address

from softhca.daemon.cluster import Cluster
from softhca.fabric.counters import Loss, count_loss
from softhca.fabric.ethernet import GATEWAY
from softhca.fabric.link import Link
from softhca.fabric.port import Port
from softhca.host.addresses import is_outside
from softhca.loop import Loop
from softhca.scheduler import Timer
from softhca.support.errors import FabricError
from softhca.trace import explain
from softhca.wire.burst import Burst
from softhca.wire.headers import GRH_IP_VERSION, ICRC_SIZE, Grh
from softhca.wire.packet import decode_transport, encode_transport
from softhca.wire.roce import HOP_LIMIT, UDP_PORT, address_of, gid_of, icrc, ipv4_header, is_ipv4

ETHERNET_MTU = 1024  # This is the largest InfiniBand MTU that fits an Ethernet frame of 1,500 bytes.
IP_MTU_DISCOVER, IP_PMTUDISC_DO = 10, 2
BUFFER_SIZE = 4 << 20  # The kernel lowers this to net.core.rmem_max.
MAX_DATAGRAM = 8192
MAX_WAITING = 8192
PACKETS_PER_TURN = 32


def open_gateway(loop: Loop, cluster: Cluster) -> None:
    machine = cluster.find(None)
    if (port := machine.first_port) is None:
        raise FabricError(f"--listen needs a cable at {machine.name}")
    gateway = Gateway(loop, port, cluster.address_of(machine), partial(explain, machine.name))
    cluster.subnet.links[:] = [
        gateway if link.near is gateway.near else link for link in cluster.subnet.links
    ]
    cluster.boot(machine).start_cm()


class Gateway(Link):
    """Takes the place of the port's cable."""

    def __init__(self, loop: Loop, port: Port, address: IPv4Address, explain: Callable[[str], None]) -> None:
        assert port.link is not None
        assert port.ethernet is not None
        super().__init__(port.link.near, port.link.far, port.link.width, port.link.speed)
        self.capacity = port.link.capacity
        self.port = port
        self.gid = gid_of(address)
        self.explain = explain
        self.arrivals: deque[tuple[bytes, str]] = deque()
        self.timer = Timer(loop.scheduler, self.receive)
        self.socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        # The invariant CRC (ICRC) covers the IP header's identification field, so we must know its value.
        # Linux leaves it at zero only on an unconnected socket that never fragments.
        self.socket.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO)
        for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):
            self.socket.setsockopt(socket.SOL_SOCKET, buffer, BUFFER_SIZE)
        try:
            self.socket.bind((str(address), UDP_PORT))
        except OSError as error:
            raise FabricError(f"cannot listen on {address}, UDP port {UDP_PORT}: {error.strerror}") from None
        loop.watch(self.socket.fileno(), self.receive)
        self.near.link = self.far.link = self
        port.mtu = ETHERNET_MTU
        port.ethernet.leads_outside = self.leads_outside
        port.egress.pace(GATEWAY, loop.scheduler)

    def leads_outside(self, sgid: bytes, dgid: bytes) -> bool:
        return sgid == self.gid and is_ipv4(dgid) and is_outside(address_of(dgid))

    def carry(self, burst: Burst, destination: Port) -> None:
        if burst.dlid != GATEWAY or burst.grh is None:
            destination.arrive(burst)
            return
        peer = str(address_of(burst.grh.dgid))
        for packet in burst.packets():
            data = encode_transport(packet)
            data += icrc(ipv4_header(burst.grh, len(data) + ICRC_SIZE), UDP_PORT, data)
            try:
                self.socket.sendto(data, (peer, UDP_PORT))
            except OSError as error:
                reason = f"{len(data)} bytes cannot be sent to {peer}: {error.strerror}"
                loss = Loss.NEIGHBOR_MTU if error.errno == errno.EMSGSIZE else Loss.INACTIVE
                self.port.discard(packet, loss, reason)

    def receive(self) -> None:
        """Empties the socket first, so that it does not overflow while we process a few packets a turn."""
        for _ in range(MAX_WAITING - len(self.arrivals)):
            try:
                data, (sender, _) = self.socket.recvfrom(MAX_DATAGRAM)
            except OSError:
                break
            self.arrivals.append((data, sender))
        for _ in range(min(len(self.arrivals), PACKETS_PER_TURN)):
            self.admit(*self.arrivals.popleft())
        if self.arrivals:
            self.timer.start(1)

    def admit(self, data: bytes, sender: str) -> None:
        """Passes a datagram to the port. We cannot check its ICRC, since a socket hides the IP header."""
        address = IPv4Address(sender)
        try:
            if not is_outside(address):
                raise ValueError("that address belongs inside a fabric")
            packet = decode_transport(data[:-ICRC_SIZE])
        except ValueError as error:
            count_loss(self.port.counters, Loss.MALFORMED, 1)
            self.explain(f"dropped a packet from {sender}: {error}")
            return
        packet.slid, packet.dlid = GATEWAY, self.port.lid
        packet.grh = Grh(ip_version=GRH_IP_VERSION, hop_limit=HOP_LIMIT, sgid=gid_of(address), dgid=self.gid)
        self.port.egress.show_at_source(packet)
        self.port.arrive(packet)
