"""An unreliable datagram (UD) queue pair that the host uses through verbs, as a kernel module would."""

from __future__ import annotations

from typing import Final

from softhca.native import Buffer
from softhca.scheduler import Scheduler, Task
from softhca.verbs import Access, QpAttributes, QpState
from softhca.verbs.device import Device, Memory
from softhca.verbs.objects import Resource
from softhca.verbs.qp import QpCapacity, QpInit, SpecialQp
from softhca.verbs.requests import ReceiveRequest, Segment
from softhca.wire.opcodes import Service

SENDS: Final = 32
BASE: Final = 0x10000  # The address at which work requests see the memory. Any page boundary would do.


class DatagramQp(Task):
    """A queue pair with its own protection domain, memory region and completion queue.

    A subclass defines `run`, which is scheduled after a completion event. The memory is divided into slots of
    one size, first those for sends and then those for receives. A work request's `wr_id` is the number of its
    slot.
    """

    def __init__(
        self, device: Device, special: SpecialQp | None, scheduler: Scheduler, receives: int, slot_size: int
    ) -> None:
        Task.__init__(self)
        self.device = device
        self.scheduler = scheduler
        self.slots: int = SENDS + receives
        self.slot_size = slot_size
        self.memory = Buffer(self.slots * slot_size)
        self.pd = device.alloc_pd()
        self.mr = device.register_memory(self.pd, Memory.local(self.memory, BASE), Access.LOCAL_WRITE)
        self.cq = device.create_cq(self.slots)
        self.qp = device.create_qp(
            self.pd, QpInit(Service.UD, self.cq, self.cq, QpCapacity(SENDS, receives), special=special)
        )
        self.receives: list[ReceiveRequest] = [
            ReceiveRequest([self.segment(slot, slot_size)], slot) for slot in range(SENDS, self.slots)
        ]
        self.cq.on_completion = self.wake

    def segment(self, slot: int, length: int) -> Segment:
        return Segment(BASE + slot * self.slot_size, length, self.mr.lkey)

    def start(self, port: int, qkey: int, pkey_index: int = 0) -> None:
        """Posts all receives, and takes the queue pair to the state in which it can send."""
        self.qp.modify(QpAttributes(state=QpState.INIT, port=port, pkey_index=pkey_index, qkey=qkey))
        self.qp.post_receive(*self.receives)
        self.qp.modify(QpAttributes(state=QpState.RTR))
        self.qp.modify(QpAttributes(state=QpState.RTS, sq_psn=0))
        self.cq.request_notification()

    def wake(self) -> None:
        self.scheduler.soon(self)

    def address_handles(self) -> list[Resource]:
        raise NotImplementedError

    def resources(self) -> list[Resource]:
        """All its verbs objects, in an order in which they can be destroyed."""
        return [self.qp, *self.address_handles(), self.cq, self.mr, self.pd]

    def close(self) -> None:
        self.scheduler.forget((self,))
        self.cq.on_completion = None
        for resource in self.resources():
            resource.destroy()
