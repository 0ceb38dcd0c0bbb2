"""The fabric's side of a guest's Ethernet interface: it turns frames into bursts, and bursts into frames.

The guest's own Soft-RoCE is the transport layer, so none of softhca's runs for this port.
"""

from collections import deque
from collections.abc import Callable

from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.counters import Loss, count_loss
from softhca.fabric.port import Port
from softhca.host.network.interfaces import ROCE_MTU
from softhca.scheduler import Task
from softhca.wire.burst import Burst
from softhca.wire.ethernet import EthernetHeader, read_ethernet_frame
from softhca.wire.frames import ethernet_frame
from softhca.wire.headers import MAC_SIZE
from softhca.wire.roce import RoceV1Grh

VLAN_TAG_SIZE = 4
LONGEST_FRAME = EthernetHeader.SIZE + VLAN_TAG_SIZE + ROCE_MTU
MAX_QUEUED_PACKETS = 8192
FRAME_LEVEL = 0  # All of a guest's frames have this service level.


class Nic:
    def __init__(self, adapter: ChannelAdapter, port: Port, explain: Callable[[str], None]) -> None:
        self.adapter = adapter
        self.port = port
        self.explain = explain
        self.arrivals: deque[Burst] = deque()
        self.queued_packets = 0

    def may_send(self, sender: Task, length: int) -> bool:
        """A link with a capacity holds the guest back as it does a QP. `sender` then runs when it may."""
        if (transmitter := self.port.egress.transmitter) is None:
            return True
        lane, length = transmitter.lane(self.port.lane_of(FRAME_LEVEL, 0)), max(length, EthernetHeader.SIZE)
        return transmitter.senders.grant(sender, lane, length, mtu=length, static_rate=0, backlog=None) > 0

    def send(self, frame: bytes) -> None:
        try:
            if not EthernetHeader.SIZE <= len(frame) <= LONGEST_FRAME:
                raise ValueError(f"a frame has {EthernetHeader.SIZE} to {LONGEST_FRAME}")
            burst = read_ethernet_frame(frame)
        except ValueError as error:
            if (peer := self.port.peer()) is not None:
                count_loss(peer.counters, Loss.MALFORMED, 1)
            self.explain(f"dropped a frame of {len(frame)} bytes from the guest: {error}")
            return
        assert self.port.ethernet is not None
        burst.slid, burst.dlid = self.port.lid, self.port.ethernet.resolve_mac(frame[:MAC_SIZE])
        self.adapter.send(burst, self.port)

    def receive(self, burst: Burst) -> None:
        """The burst waits here until the guest takes it. A full queue drops it, as a real interface does."""
        if burst.slid == self.port.lid:  # Unlike InfiniBand, Ethernet does not return a multicast's own copy.
            return
        if isinstance(burst.grh, RoceV1Grh):
            self.adapter.drop(burst, "it was sent from a GID for RoCE v1, and a guest has only RoCE v2")
        elif self.queued_packets + burst.count > MAX_QUEUED_PACKETS:
            self.port.hw_counters.out_of_buffer += burst.count
            self.adapter.drop(burst, f"the guest has not taken the {self.queued_packets} packets before it")
        else:
            self.arrivals.append(burst)
            self.queued_packets += burst.count

    def take_frames(self, limit: int) -> list[bytes]:
        frames: list[bytes] = []
        while self.arrivals and (room := limit - len(frames)):
            burst = self.arrivals.popleft()
            if burst.count > room:
                self.arrivals.appendleft(burst.slice(room, burst.count))
                burst = burst.slice(0, room)
            self.queued_packets -= burst.count
            frames += map(ethernet_frame, burst.packets() if burst.count > 1 else [burst])
        return frames

    def clear(self) -> None:
        self.arrivals.clear()
        self.queued_packets = 0
