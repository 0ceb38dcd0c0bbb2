"""The UD QP of an IPoIB interface, attached to the broadcast group."""

from collections.abc import Callable

from softhca.fabric.port import MAX_MTU
from softhca.native import Buffer
from softhca.scheduler import Scheduler, Task
from softhca.transport.attributes import AddressVector, QpAttributes
from softhca.transport.codes import Access, QpState, Status, WorkOpcode
from softhca.transport.work import Completion
from softhca.verbs.device import Device, Memory
from softhca.verbs.objects import AddressHandle, Resource
from softhca.verbs.qp import QpCapacity, QpInit
from softhca.verbs.requests import ReceiveRequest, Segment, SendRequest
from softhca.wire.headers import Grh
from softhca.wire.opcodes import Service
from softhca.wire.sa import McMemberRecord

SENDS = 32
RECEIVES = 32
SLOT_SIZE = Grh.SIZE + MAX_MTU  # so that no datagram is too long, which would break the QP
BASE = 0x10000


class DatagramQp(Task):
    def __init__(
        self,
        device: Device,
        port: int,
        group: McMemberRecord,
        scheduler: Scheduler,
        deliver: Callable[[bytes, Completion], None],
    ) -> None:
        super().__init__()
        self.device = device
        self.group = group
        self.scheduler = scheduler
        self.deliver = deliver
        self.sending: dict[int, AddressHandle] = {}  # by slot
        self.memory = Buffer((SENDS + RECEIVES) * SLOT_SIZE)
        self.pd = device.alloc_pd()
        self.mr = device.register_memory(self.pd, Memory.local(self.memory, BASE), Access.LOCAL_WRITE)
        self.cq = device.create_cq(SENDS + RECEIVES)
        self.cq.on_completion = lambda: scheduler.soon(self)
        self.cq.request_notification()
        self.qp = device.create_qp(self.pd, QpInit(Service.UD, self.cq, self.cq, QpCapacity(SENDS, RECEIVES)))
        self.qp.modify(QpAttributes(state=QpState.INIT, port=port, pkey_index=0, qkey=group.qkey))
        self.qp.post_receive(*map(self.receive_into, range(SENDS, SENDS + RECEIVES)))
        self.qp.modify(QpAttributes(state=QpState.RTR))
        self.qp.modify(QpAttributes(state=QpState.RTS, sq_psn=0))
        self.qp.attach_multicast(group.mgid, group.mlid)

    def resources(self) -> list[Resource]:
        """In the order in which they can be destroyed."""
        return [self.qp, *self.sending.values(), self.cq, self.mr, self.pd]

    def close(self) -> None:
        self.scheduler.forget((self,))
        self.cq.on_completion = None
        self.qp.detach_multicast(self.group.mgid, self.group.mlid)
        for resource in self.resources():
            resource.destroy()

    def segments(self, slot: int, length: int) -> list[Segment]:
        return [Segment(BASE + slot * SLOT_SIZE, length, self.mr.lkey)]

    def receive_into(self, slot: int) -> ReceiveRequest:
        return ReceiveRequest(self.segments(slot, SLOT_SIZE), slot)

    def send(self, datagram: bytes, av: AddressVector, qpn: int) -> None:
        """With the queue full, the datagram is lost."""
        slot = next((slot for slot in range(SENDS) if slot not in self.sending), None)
        if slot is not None:
            self.memory.write(slot * SLOT_SIZE, datagram)
            ah = self.sending[slot] = self.device.create_ah(self.pd, av)
            segments = self.segments(slot, len(datagram))
            self.qp.post_send(
                SendRequest(WorkOpcode.SEND, segments, slot, ah=ah, remote_qpn=qpn, qkey=self.group.qkey)
            )

    def run(self) -> None:
        self.cq.request_notification()
        for completion in self.cq.poll(SENDS + RECEIVES):
            slot = completion.wr_id
            if slot < SENDS:
                self.sending.pop(slot).destroy()
            elif completion.status is Status.SUCCESS:
                datagram = self.memory.read(slot * SLOT_SIZE + Grh.SIZE, completion.byte_len - Grh.SIZE)
                self.qp.post_receive(self.receive_into(slot))
                self.deliver(datagram, completion)
