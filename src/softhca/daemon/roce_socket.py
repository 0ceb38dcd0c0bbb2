"""The UDP socket behind `--listen`. It moves many packets with each system call (see wire/segments.py)."""

from __future__ import annotations

import errno
import select
import socket
import struct
from collections.abc import Callable
from ipaddress import IPv4Address
from typing import Final, final

from softhca.fabric.counters import Loss, count_loss
from softhca.fabric.ethernet import GATEWAY
from softhca.fabric.pacing import Pacer
from softhca.fabric.port import Port
from softhca.host.addresses import is_outside
from softhca.loop import Loop
from softhca.native import Buffer
from softhca.scheduler import Task
from softhca.wire.burst import MAX_BURST_BYTES, Burst
from softhca.wire.headers import GRH_IP_VERSION, Grh
from softhca.wire.roce import HOP_LIMIT, gid_of
from softhca.wire.segments import MAX_UDP_PAYLOAD, SegmentWriter, read_segments

IP_MTU_DISCOVER: Final = 10
IP_PMTUDISC_DO: Final = 2
UDP_SEGMENT: Final = 103
UDP_GRO: Final = 104
SEGMENT_SIZE = struct.Struct("H")
RECEIVED_SEGMENT_SIZE = struct.Struct("i")
CONTROL_SPACE: Final[int] = socket.CMSG_SPACE(RECEIVED_SEGMENT_SIZE.size)
BUFFER_SIZE: Final = 4 << 20  # The kernel lowers this to net.core.rmem_max and wmem_max.
MAX_WAITING_BURSTS: Final = 8192
RECEIVES_PER_TURN: Final = 64
MAX_KNOWN_SENDERS: Final = 4096


def set_options(udp: socket.socket) -> None:
    udp.setblocking(False)
    # The invariant CRC (ICRC) covers the IP header's identification field, so we must know its value. Linux
    # begins it at zero only on an unconnected socket that never fragments.
    udp.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO)
    udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_SIZE)
    udp.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_SIZE)


@final
class RoceSocket(Task):
    """As a task, it sends what the current turn has queued."""

    def __init__(
        self,
        loop: Loop,
        port: Port,
        udp: socket.socket,
        gid: bytes,
        pacer: Pacer,
        explain: Callable[[str], None],
    ) -> None:
        Task.__init__(self)
        self.loop = loop
        self.port = port
        self.gid = gid
        self.pacer = pacer
        self.explain = explain
        self.socket = udp
        set_options(udp)
        self.writer = SegmentWriter()
        self.received = Buffer(MAX_UDP_PAYLOAD)
        self.senders: dict[str, Grh | None] = {}
        try:
            self.socket.setsockopt(socket.SOL_UDP, UDP_GRO, 1)
        except OSError:  # Such a kernel may also ignore a segment size, and send one large datagram.
            self.writer.max_segments = 1
        loop.watch(self.socket.fileno(), self.on_ready, select.EPOLLIN)

    def on_ready(self) -> None:
        if self.pacer.is_stopped:
            self.loop.scheduler.soon(self)
        self.receive()

    # Sending

    def send(self, burst: Burst) -> None:
        if self.writer.bursts.count == MAX_WAITING_BURSTS:
            self.port.discard(burst, Loss.SWITCH_LIFETIME, "the real network takes no more packets")
            return
        self.writer.bursts.push(burst)
        if not self.pacer.is_stopped:
            self.loop.scheduler.soon(self)

    def run(self) -> None:
        """While the socket's buffer is full, the senders wait, as they would after a pause frame."""
        is_full: bool = False
        while self.writer.bursts.count and not is_full:
            is_full = not self.send_segments()
        if is_full != self.pacer.is_stopped:
            events: int = select.EPOLLIN | (select.EPOLLOUT if is_full else 0)
            self.loop.watch(self.socket.fileno(), self.on_ready, events)
            self.pacer.set_stopped(is_full)
        self.loop.expect_requests()

    def send_segments(self) -> bool:
        """Returns False if the socket's buffer is full."""
        writer = self.writer
        address = writer.fill().socket_address
        control = [(socket.SOL_UDP, UDP_SEGMENT, SEGMENT_SIZE.pack(writer.segment_size))]
        try:
            data = writer.view[: writer.size]
            self.socket.sendmsg([data], control if writer.count > 1 else [], 0, address)
        except BlockingIOError:
            return False
        except OSError as error:
            self.on_refusal(error, address[0])
        else:
            writer.remove()
        return True

    def on_refusal(self, error: OSError, peer: str) -> None:
        writer = self.writer
        if error.errno == errno.EIO and writer.count > 1:  # The way to this peer has no segmentation offload.
            writer.max_segments = 1
            return
        # Older kernels say EINVAL when it is a segment that exceeds the MTU.
        is_too_long: bool = error.errno == errno.EMSGSIZE or (
            error.errno == errno.EINVAL and writer.count > 1
        )
        cause = "they exceed the network's MTU" if is_too_long else error.strerror
        reason = f"packets of {writer.segment_size} bytes cannot be sent to {peer}: {cause}"
        self.port.discard(
            writer.take_rest_of_first(), Loss.NEIGHBOR_MTU if is_too_long else Loss.INACTIVE, reason
        )

    # Receiving

    def receive(self) -> None:
        """All that one call passes on is executed in one turn, and so gets one acknowledgement."""
        total = 0
        for _ in range(RECEIVES_PER_TURN):
            try:
                size, control, _flags, sender = self.socket.recvmsg_into([self.received], CONTROL_SPACE)
            except OSError:
                break
            self.admit(size, RECEIVED_SEGMENT_SIZE.unpack(control[0][2])[0] if control else size, sender[0])
            total += size
            if total >= MAX_BURST_BYTES:
                break
        self.loop.expect_requests()

    def admit(self, size: int, segment_size: int, sender: str) -> None:
        burst: Burst
        port = self.port
        bursts: list[Burst] = []
        grh = self.route_from(sender)
        if grh is None:
            faults = ["that address belongs inside a fabric"]
        else:
            faults = read_segments(self.received, size, segment_size, bursts)
        for fault in faults:
            count_loss(port.counters, Loss.MALFORMED, 1)
            self.explain(f"dropped a packet from {sender}: {fault}")
        for burst in bursts:
            burst.slid, burst.dlid, burst.grh = GATEWAY, port.lid, grh
            port.egress.show_at_source(burst)
            port.arrive(burst)

    def route_from(self, sender: str) -> Grh | None:
        """The global route header that stands for the IP header of this sender's packets."""
        if sender not in self.senders:
            if len(self.senders) == MAX_KNOWN_SENDERS:
                self.senders.clear()
            address = IPv4Address(sender)
            grh = Grh(ip_version=GRH_IP_VERSION, hop_limit=HOP_LIMIT, sgid=gid_of(address), dgid=self.gid)
            self.senders[sender] = grh if is_outside(address) else None
        return self.senders[sender]
