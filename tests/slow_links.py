"""A rig whose links have a capacity, with a record of all that crosses them, and flows to fill them."""

from collections import defaultdict
from dataclasses import dataclass

from harness import WORD
from rig import QKEY, Rig, statuses

from softhca.fabric.capacity.flow_control import FlowControl
from softhca.fabric.link import Link
from softhca.fabric.rates import Width
from softhca.scheduler import MILLISECOND, SECOND
from softhca.transport.attributes import AddressVector
from softhca.transport.codes import Status, WorkOpcode
from softhca.wire.burst import Burst
from softhca.wire.headers import GID_SIZE
from softhca.wire.opcodes import Service

SLOWDOWN = 1000
EDR = 100e9 / SLOWDOWN  # the bits a second of a 4X EDR link in such a rig
MTU = 2048
GRH_SIZE = 8 + 2 * GID_SIZE
MESSAGE = 1 << 16


@dataclass
class Crossing:
    time: int
    burst: Burst

    @property
    def size(self):
        return self.burst.words() * WORD


class RecordedLink(Link):
    def __init__(self, link, rig):
        super().__init__(link.near, link.far, link.width, link.speed)
        self.rig = rig

    def carry(self, burst, destination):
        source, crossing = self.across(destination), Crossing(self.rig.scheduler.now, burst)
        self.rig.crossings[source].append(crossing)
        held = self.rig.held
        held[source.node] -= crossing.size
        held[destination.node] += crossing.size
        self.rig.most_held[destination.node] = max(
            self.rig.most_held[destination.node], held[destination.node]
        )
        destination.arrive(burst)


class SlowRig(Rig):
    """`switch_of` has the switch of each node, and `cables` the pairs of switches that are joined.

    The links are those of the nodes, and then those of `cables`. `crossings` are listed by the sending port.
    `most_held` is the most bytes that had gone into a switch and not yet come out.
    """

    def __init__(self, adapter, switch_of=(0, 0), cables=(), slowdown=SLOWDOWN):
        def cable(subnet):
            count = max(*switch_of, *map(max, cables)) + 1
            switches = [subnet.add_switch(f"switch{number + 1}", 36) for number in range(count)]
            free = [iter(switch.by_number[1:]) for switch in switches]
            for one, switch in zip(subnet.adapters, switch_of, strict=True):
                subnet.connect(one.ports[1], next(free[switch]), Width.X4, one.ports[1].top_speed)
            for one, other in cables:
                subnet.connect(next(free[one]), next(free[other]))

        self.crossings, self.held, self.most_held = defaultdict(list), defaultdict(int), defaultdict(int)
        super().__init__(adapter, len(switch_of), cable=cable)
        self.links = self.subnet.links
        self.links[:] = [RecordedLink(link, self) for link in self.links]
        for link in self.links:
            link.near.link = link.far.link = link
        self.flow_control = FlowControl(self.subnet, self.scheduler, slowdown)
        self.flow_control.update()

    def narrow(self, link, width):
        link.top_width = width
        link.retrain()
        self.manager.sweep()

    def total(self, counter):
        return sum(getattr(port.counters, counter) for link in self.links for port in (link.near, link.far))

    def rates(self, *flows, duration=SECOND):
        """Keeps the flows busy, and returns the bits a second of each. The first half second is left out."""
        for span in (SECOND // 2, duration):
            before = [flow.bytes_done for flow in flows]
            for _ in range(span // (10 * MILLISECOND)):
                for flow in flows:
                    flow.fill_queue()
                self.run(10 * MILLISECOND)
        return [
            (flow.bytes_done - old) * 8 * SECOND / duration for flow, old in zip(flows, before, strict=True)
        ]


class Flow:
    """Messages of one size between two nodes. `source` and `target` say which way the data goes."""

    def __init__(
        self, rig, source, target, opcode=WorkOpcode.RDMA_WRITE, service=Service.RC, size=MESSAGE, timeout=10,
        sl=0, static_rate=0,
    ):  # fmt: skip
        self.opcode, self.service = opcode, service
        self.size = min(size, MTU) if service is Service.UD else size
        self.source, self.target = (rig.end(node, service, size=size + GRH_SIZE) for node in (source, target))
        self.fields = {}
        for end, peer in ((self.source, self.target), (self.target, self.source)):
            av = AddressVector(peer.port.lid, sl=sl, static_rate=static_rate)
            end.connect(peer, av=av, path_mtu=MTU, timeout=timeout)
            if service is Service.UD and end is self.source:
                self.fields = {"ah": end.device.create_ah(end.pd, av), "qkey": QKEY}
        self.requester = self.target if opcode is WorkOpcode.RDMA_READ else self.source
        self.data = self.source.fill(self.size, seed=source)
        self.posted = self.completed = self.received = 0

    def post(self, count=1):
        for _ in range(count):
            if self.opcode is WorkOpcode.SEND:
                self.target.receive(self.size + GRH_SIZE)
            self.requester.post(self.opcode, self.size, **self.fields)
        self.posted += count

    def poll(self):
        sent, received = self.requester.send_cq.poll(1000), self.target.recv_cq.poll(1000)
        assert set(statuses(sent + received)) <= {Status.SUCCESS}
        self.completed += len(sent)
        self.received += len(received)
        return self.received if self.opcode is WorkOpcode.SEND else self.completed

    def fill_queue(self):
        self.post(100 - (self.posted - min(self.poll(), self.completed)))

    @property
    def bytes_done(self):
        return self.poll() * self.size

    def has_arrived(self):
        offset = GRH_SIZE if self.service is Service.UD else 0
        return self.poll() == self.posted and self.target.read(self.size, offset) == self.data
