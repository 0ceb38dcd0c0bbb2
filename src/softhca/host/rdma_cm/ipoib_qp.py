"""The unreliable datagram queue pair (QP) of an IP over InfiniBand (IPoIB) interface.

It is attached to the broadcast group, so it receives that group's datagrams as well as those sent to it.
"""

from collections.abc import Callable

from softhca.host.datagram_qp import SENDS, DatagramQp
from softhca.scheduler import Scheduler
from softhca.verbs import MAX_MTU, AddressVector, Completion, Status, WorkOpcode
from softhca.verbs.device import Device
from softhca.verbs.objects import AddressHandle, Resource
from softhca.verbs.requests import SendRequest
from softhca.wire.headers import Grh
from softhca.wire.sa import McMemberRecord

RECEIVES = 32
# A datagram that does not fit its receive buffer would put the QP in the error state, so every size must fit.
SLOT_SIZE = Grh.SIZE + MAX_MTU


class IpoibQp(DatagramQp):
    def __init__(
        self,
        device: Device,
        port: int,
        pkey_index: int,
        group: McMemberRecord,
        scheduler: Scheduler,
        deliver: Callable[[bytes, Completion], None],
    ) -> None:
        super().__init__(device, None, scheduler, RECEIVES, SLOT_SIZE)
        self.group = group
        self.deliver = deliver
        self.sending: dict[int, AddressHandle] = {}  # The address of each outstanding send, by its slot.
        self.start(port, group.qkey, pkey_index)
        self.qp.attach_multicast(group.mgid, group.mlid)

    def address_handles(self) -> list[Resource]:
        return list(self.sending.values())

    def close(self) -> None:
        self.qp.detach_multicast(self.group.mgid, self.group.mlid)
        super().close()

    def send(self, datagram: bytes, av: AddressVector, qpn: int) -> None:
        """If the send queue is full, the datagram is dropped."""
        slot = next((slot for slot in range(SENDS) if slot not in self.sending), None)
        if slot is not None:
            self.memory.write(slot * SLOT_SIZE, datagram)
            ah = self.sending[slot] = self.device.create_ah(self.pd, av)
            segments = [self.segment(slot, len(datagram))]
            self.qp.post_send(
                SendRequest(WorkOpcode.SEND, segments, slot, ah=ah, remote_qpn=qpn, qkey=self.group.qkey)
            )

    def run(self) -> None:
        self.cq.request_notification()
        for completion in self.cq.poll(self.slots):
            slot = completion.wr_id
            if slot < SENDS:
                self.sending.pop(slot).destroy()
            elif completion.status is Status.SUCCESS:
                datagram = self.memory.read(slot * SLOT_SIZE + Grh.SIZE, completion.byte_len - Grh.SIZE)
                self.qp.post_receive(self.receives[slot - SENDS])
                self.deliver(datagram, completion)
