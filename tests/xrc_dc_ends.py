"""Senders and receivers of XRC and DC, on the ConnectX adapters of a rig."""

import sys
from dataclasses import replace

from rig import BASE, CAPACITY, EVERYTHING, REMOTE, noise

from softhca.native import Buffer, LocalSpace
from softhca.scheduler import MILLISECOND
from softhca.transport.attributes import AddressVector, QpAttributes
from softhca.transport.codes import QpState
from softhca.transport.codes import WorkOpcode as Op
from softhca.verbs.device import Memory
from softhca.verbs.qp import QpCapacity, QpInit
from softhca.verbs.requests import ReceiveRequest, Segment, SendRequest
from softhca.wire.opcodes import Service

KEY = 0xFEDC_BA98_7654_3210
MTU, SLOT, SLOTS = 256, 2048, 16
SOURCE, LANDING, COUNTER = 0, SLOT * SLOTS, 2 * SLOT * SLOTS
RETRIES = {"timeout": 10, "retry_cnt": 7, "rnr_retry": 7, "max_qp_rd_atomic": 4}
INIT = {"state": QpState.INIT, "pkey_index": 0, "port": 1}


def modify(qp, **attributes):
    qp.modify(QpAttributes(**attributes))


class Process:
    """A PD, a CQ and memory of its own."""

    def __init__(self, rig, node, seed=0):
        self.rig, self.device, self.lid = rig, rig.devices[node], rig.subnet.adapters[node].ports[1].lid
        self.memory = Buffer(COUNTER + 8)
        self.memory.write(SOURCE, noise(LANDING, seed))
        self.pd, self.cq = self.device.alloc_pd(), self.device.create_cq(256)
        memory = Memory(LocalSpace(self.memory, BASE), BASE, self.memory.size)
        self.mr = self.device.register_memory(self.pd, memory, EVERYTHING)

    def segments(self, length, offset):
        return [Segment(BASE + offset, length, self.mr.lkey)] if length else []

    def receive(self, length=SLOT, slot=0):
        self.srq.post_receive(ReceiveRequest(self.segments(length, LANDING + slot * SLOT), slot))

    def completions(self, wait=MILLISECOND):
        self.rig.run(wait)
        return self.cq.poll(1000)

    def counter(self):
        return int.from_bytes(self.memory.read(COUNTER, 8), sys.byteorder)


class XrcReceiver(Process):
    def __init__(self, rig, node, seed=0, file="shared"):
        super().__init__(rig, node, seed)
        self.domain = self.device.xrc.open_domain(file)
        self.srq = self.device.xrc.create_srq(self.domain, self.pd, self.cq, 32, 1)
        self.address = {"remote_srqn": self.srq.number}


class DcReceiver(Process):
    def __init__(self, rig, node, seed=0):
        super().__init__(rig, node, seed)
        self.srq = self.device.create_srq(self.pd, 32, 1)
        init = QpInit(Service.DC, self.cq, self.cq, QpCapacity(0, 0), self.srq, is_target=True, dc_key=KEY)
        self.qp = self.device.create_qp(self.pd, init)
        modify(self.qp, **INIT, access_flags=REMOTE)
        modify(self.qp, state=QpState.RTR, av=AddressVector(0), path_mtu=MTU, min_rnr_timer=12)
        self.connections = self.qp.engine.dct.connections
        self.address = {"remote_qpn": self.qp.number, "dc_key": KEY}


class Sender(Process):
    def __init__(self, rig, service, node=0):
        super().__init__(rig, node, seed=99)
        self.service = service
        self.create_qp()

    def create_qp(self):
        self.qp = self.device.create_qp(self.pd, QpInit(self.service, self.cq, self.cq, CAPACITY))

    def start_dc(self, psn=0, **retries):
        modify(self.qp, **INIT)
        modify(self.qp, state=QpState.RTR, path_mtu=MTU)
        modify(self.qp, state=QpState.RTS, sq_psn=psn, **RETRIES | retries)
        return self

    def start_xrc(self, receiver, psn=0):
        """`target` is the other end, in the receiver's domain."""
        self.target, self.events = receiver.device.xrc.create_target(receiver.domain), []
        self.target.on_event = self.events.append
        common = {"state": QpState.RTR, "path_mtu": MTU, "rq_psn": psn}
        for qp in (self.qp, self.target):
            modify(qp, **INIT, access_flags=REMOTE)
        modify(self.qp, **common, av=AddressVector(receiver.lid), dest_qpn=self.target.number)
        modify(self.qp, state=QpState.RTS, sq_psn=psn, **RETRIES)
        responder = {"max_dest_rd_atomic": 4, "min_rnr_timer": 12}
        modify(self.target, **common, **responder, av=AddressVector(self.lid), dest_qpn=self.qp.number)
        modify(self.target, state=QpState.RTS, sq_psn=0, timeout=10)
        return self

    def post(self, receiver, opcode=Op.SEND, length=8, offset=SOURCE, to=LANDING, **fields):
        ah = self.device.create_ah(self.pd, AddressVector(receiver.lid))
        request = SendRequest(opcode, self.segments(length, offset), remote_address=BASE + to, ah=ah)
        self.qp.post_send(replace(request, **{"rkey": receiver.mr.rkey} | receiver.address | fields))

    def do(self, *arguments, **fields):
        self.post(*arguments, **fields)
        (completion,) = self.completions(60 * MILLISECOND)
        return completion.status


def prepare(rig, service, psn=0):
    """A sender and three receivers. On DC, two of those share a node."""
    if service is Service.DC:
        receivers = [DcReceiver(rig, node, seed) for seed, node in enumerate((1, 1, 2))]
        return Sender(rig, service).start_dc(psn), receivers
    receivers = [XrcReceiver(rig, 1, seed) for seed in range(3)]
    return Sender(rig, service).start_xrc(receivers[0], psn), receivers
