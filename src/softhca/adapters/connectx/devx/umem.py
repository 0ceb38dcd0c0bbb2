"""UMEM: pinned memory of a program, in which DevX commands place queues and doorbell records.

Queues of several objects may lie in one page, beside other data of the program. So the pages are never shared
with the daemon, and the adapter reaches them by direct memory access (DMA).
"""

from softhca.adapters.connectx.context import TranslatedCall
from softhca.adapters.connectx.device import ConnectXDevice
from softhca.adapters.connectx.devx.table import DevxCall
from softhca.verbs.device import Memory
from softhca.verbs.errors import invalid
from softhca.verbs.objects import Resource
from softhca.verbs.queue_memory import CopiedQueueMemory, QueueMemory
from softhca.wire.layout import Layout


class Umem(Resource):
    KIND = "UMEM"
    device: ConnectXDevice

    def __init__(self, device: ConnectXDevice, memory: Memory, is_writable: bool) -> None:
        super().__init__(device)
        self.memory = memory
        self.is_writable = is_writable
        self.number = device.umem_numbers.take()

    def __str__(self) -> str:
        return f"UMEM {self.number:#x}"

    def part(self, offset: int, length: int) -> QueueMemory:
        whole = self.memory
        if offset + length > whole.length:
            raise invalid(
                f"{length} bytes at offset {offset} pass the end of {self}, which has {whole.length}"
            )
        return CopiedQueueMemory(whole.space, whole.address + offset, length)

    def _destroy(self) -> None:
        self.device.umem_numbers.give_back(self.number)


class QueuePlace:
    """The UMEMs of a new object's buffer and doorbell record."""

    def __init__(self, call: DevxCall, umem_id: int, dbr_umem_id: int) -> None:
        self.user = call.method.user
        self.buffer = call.find(Umem, "the buffer's umem_id", umem_id)
        self.record = call.find(Umem, "dbr_umem_id", dbr_umem_id)

    def translate(self, request: Layout) -> TranslatedCall:
        """`request` is what the provider would send for the verb, with offsets in the place of addresses."""
        return TranslatedCall(
            self.user.process,
            self.user.context,
            bytes(request),
            find_queue=self.buffer.part,
            find_record=self.record.part,
        )
