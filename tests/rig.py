"""A whole fabric in the test's own process, on a virtual clock, used through the verbs of its devices.

Every adapter takes the path that it takes for a program. `post_send` writes a request into the adapter's
queue in the provider's format, and `poll` reads completions from its CQ. Nothing happens until a test runs
the clock, with `Rig.run` or with a method of `End` that waits.
"""

import gc
import random
from dataclasses import replace

from softhca.adapters.kinds import KINDS
from softhca.fabric.link import Link
from softhca.fabric.subnet import Subnet
from softhca.management.manager import SubnetManager
from softhca.native import Buffer, LocalSpace
from softhca.scheduler import MILLISECOND, SECOND, Scheduler
from softhca.transport.attributes import AddressVector, QpAttributes
from softhca.transport.codes import Access, QpState, WorkOpcode
from softhca.verbs.device import Memory
from softhca.verbs.qp import QpCapacity, QpInit
from softhca.verbs.requests import ReceiveRequest, Segment, SendRequest
from softhca.wire.opcodes import Service

ADAPTERS = list(KINDS)
REMOTE = Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
EVERYTHING = Access.LOCAL_WRITE | REMOTE
BASE = 0x7000_0000_0000
QKEY = 0x1234
CAPACITY = QpCapacity(max_send_wr=128, max_recv_wr=128, max_send_sge=4, max_recv_sge=4, max_inline_data=64)


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


class Wire(Link):
    """A link that records its traffic in `packets`, and can drop packets by the name of their opcode.

    If a test sets `tamper`, that function gets each burst and its destination in place of all this.
    """

    def __init__(self, link):
        super().__init__(link.near, link.far, link.width, link.speed)
        self.packets = []
        self.to_drop = []
        self.tamper = None

    def drop_next(self, opcode, times=1):
        self.to_drop += [opcode] * times

    def names(self):
        return [packet.head.name for packet in self.packets]

    def carry(self, burst, destination):
        if self.tamper is not None:
            self.tamper(burst, destination)
            return
        packets = burst.packets()
        self.packets += packets
        if not any(packet.head.name in self.to_drop for packet in packets):
            destination.arrive(burst)
            return
        for packet in packets:
            if packet.head.name in self.to_drop:
                self.to_drop.remove(packet.head.name)
            else:
                destination.arrive(packet)


class Rig:
    """Nodes behind one switch, unless `cable` joins them in another way. `wire` is the first cable."""

    def __init__(self, adapter, nodes=2, ports=1, cable=Subnet.connect_to_one_switch):
        self.kind = adapter
        self.scheduler = Scheduler()
        self.subnet = Subnet()
        self.explanations = []
        adapters = [
            self.subnet.add_adapter(f"node{number + 1}", max(ports, KINDS[adapter].ports))
            for number in range(nodes)
        ]
        for one in adapters:
            KINDS[adapter].equip(one)
        cable(self.subnet)
        self.wire = self.subnet.links[0] = Wire(self.subnet.links[0])
        self.wire.plug()
        self.manager = SubnetManager(self.subnet)
        self.manager.sweep()
        self.devices = [
            KINDS[adapter].boot(one, self.scheduler, self.explanations.append) for one in adapters
        ]

    def run(self, duration=MILLISECOND):
        self.scheduler.run_for(duration)

    def explained(self, *words):
        """Whether one explanation has all these words."""
        return any(all(word in line for word in words) for line in self.explanations)

    def end(self, node, service=Service.RC, **options):
        return End(self, node, service, **options)

    def connect(self, service=Service.RC, size=1 << 16, **attributes):
        """Returns two connected ends, on the first two nodes."""
        ends = self.end(0, service, size=size), self.end(1, service, size=size)
        join(*ends, **attributes)
        return ends


def join(one, other, **attributes):
    one.connect(other, **attributes)
    other.connect(one, **attributes)


class End:
    """One end of a connection: a QP, its CQs and registered memory. Offsets are into that memory."""

    def __init__(self, rig, node, service, size=1 << 16, cq_size=512, srq=None, pd=None):
        self.rig, self.service, self.device = rig, service, rig.devices[node]
        self.port = rig.subnet.adapters[node].ports[1]
        self.memory = Buffer(size)
        self.space = LocalSpace(self.memory, BASE)
        self.pd = pd or self.device.alloc_pd()
        self.mr = self.register(EVERYTHING)
        self.send_cq, self.recv_cq = self.device.create_cq(cq_size), self.device.create_cq(cq_size)
        self.qp = self.device.create_qp(self.pd, QpInit(service, self.send_cq, self.recv_cq, CAPACITY, srq))
        self.events = []
        self.qp.on_event = self.send_cq.on_event = self.recv_cq.on_event = self.events.append
        self.peer = None

    def register(self, access, offset=0, length=None, pd=None):
        memory = Memory(self.space, BASE + offset, self.memory.size if length is None else length)
        return self.device.register_memory(pd or self.pd, memory, access)

    def modify(self, **attributes):
        self.qp.modify(QpAttributes(**attributes))

    @property
    def state(self):
        return self.qp.query().state

    def connect(self, peer, until=QpState.RTS, psn=0x123456, **overrides):
        """Takes the QP through its states up to `until`. `overrides` replace the default attributes."""
        self.peer = peer
        rc, ud = self.service is Service.RC, self.service is Service.UD
        steps = {
            QpState.INIT: {"pkey_index": 0, "port": 1} | ({"qkey": QKEY} if ud else {"access_flags": REMOTE}),
            QpState.RTR: {} if ud else {"av": AddressVector(peer.port.lid), "path_mtu": 1024},
            QpState.RTS: {"sq_psn": psn},
        }
        if not ud:
            steps[QpState.RTR] |= {"dest_qpn": peer.qp.number, "rq_psn": psn}
        if rc:
            steps[QpState.RTR] |= {"max_dest_rd_atomic": 4, "min_rnr_timer": 12}
            steps[QpState.RTS] |= {"timeout": 10, "retry_cnt": 7, "rnr_retry": 7, "max_qp_rd_atomic": 4}
        for state, attributes in steps.items():
            if state <= until:
                self.modify(
                    state=state, **{name: overrides.get(name, value) for name, value in attributes.items()}
                )

    def segment(self, length, offset=0, lkey=None):
        return Segment(BASE + offset, length, self.mr.lkey if lkey is None else lkey)

    def receive(self, length, offset=0, wr_id=0, lkey=None):
        self.qp.post_receive(ReceiveRequest([self.segment(length, offset, lkey)], wr_id))

    def request(self, opcode, length=0, offset=0, to=0, lkey=None, **fields):
        """`to` is the offset in the peer's memory."""
        request = SendRequest(opcode, [self.segment(length, offset, lkey)] if length else [])
        if self.service is Service.UD:
            ah = self.device.create_ah(self.pd, AddressVector(self.peer.port.lid))
            request = replace(request, ah=ah, remote_qpn=self.peer.qp.number, qkey=QKEY)
        return replace(request, **{"remote_address": BASE + to, "rkey": self.peer.mr.rkey} | fields)

    def post(self, opcode, *arguments, **fields):
        self.qp.post_send(self.request(opcode, *arguments, **fields))

    def do(self, opcode, *arguments, **fields):
        """Posts one request, and returns its completion."""
        self.post(opcode, *arguments, **fields)
        (completion,) = self.sent(SECOND)
        return completion

    def send(self, length, **fields):
        return self.do(WorkOpcode.SEND, length, **fields)

    def sent(self, wait=MILLISECOND):
        """Runs the clock, and returns the completions of sends."""
        self.rig.run(wait)
        return self.send_cq.poll(1000)

    def received(self):
        """Runs the clock, and returns the completions of receives."""
        self.rig.run()
        return self.recv_cq.poll(1000)

    def fill(self, size, offset=0, seed=0):
        data = noise(size, seed)
        self.memory.write(offset, data)
        return data

    def read(self, length=None, offset=0):
        return self.memory.read(offset, self.memory.size if length is None else length)

    def is_untouched(self):
        return not any(self.read())


def count_objects(*names):
    return sum(type(one).__name__ in names for one in gc.get_objects())


def statuses(completions):
    return [completion.status for completion in completions]
