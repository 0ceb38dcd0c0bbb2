"""A user access region (UAR), as the driver uses it.

A UAR is one user's page of doorbell registers. In mem-free mode it also has a context: pages of host memory
that hold the doorbell records of that user's queues. The driver has one UAR for all kernel users, and gives
one to each program.
"""

from softhca.adapters.bus import PAGE_SHIFT, PAGE_SIZE
from softhca.adapters.infinihost.formats.registers import DoorbellRecord, RecordKind
from softhca.adapters.mthca.hardware import Hardware
from softhca.adapters.mthca.tables import UARC_SIZE, Icm
from softhca.native import Buffer
from softhca.verbs.numbers import NumberPool
from softhca.wire.layout import Layout

RECORDS = UARC_SIZE // DoorbellRecord.SIZE
RECORDS_PER_PAGE = PAGE_SIZE // DoorbellRecord.SIZE


class Uar:
    def __init__(self, hardware: Hardware, index: int) -> None:
        self.hardware = hardware
        self.index = index
        self.first_page = hardware.tables.uar_contexts.address(index) >> PAGE_SHIFT
        self.pages: dict[int, Buffer] = {}
        self.records = NumberPool(0, RECORDS)

    def ring(self, register: int, doorbell: Layout) -> None:
        self.hardware.pci.map_doorbell(self.index * PAGE_SIZE + register).ring(int.from_bytes(doorbell))

    def add_page(self, number: int, page: Buffer) -> None:
        assert isinstance(self.hardware.memory, Icm)
        self.hardware.memory.map_page(self.first_page + number, page)
        self.pages[number] = page

    def take_record(self, kind: RecordKind, queue: int) -> tuple[int, DoorbellRecord]:
        """Allocates a doorbell record for a queue of the driver. Returns its index and the record itself."""
        index = self.records.take()
        number, place = divmod(index, RECORDS_PER_PAGE)
        if number not in self.pages:
            self.add_page(number, Buffer(PAGE_SIZE))
        record = DoorbellRecord.at(self.pages[number], place * DoorbellRecord.SIZE)
        record.counter, record.number, record.resource = 0, queue, kind
        return index, record

    def free(self) -> None:
        for number in self.pages:
            assert isinstance(self.hardware.memory, Icm)
            self.hardware.memory.unmap_page(self.first_page + number)
