"""A UAR: one user's page of doorbells and, in mem-free mode, its doorbell records."""

from __future__ import annotations

from typing import TYPE_CHECKING

from softhca.adapters.bus import PAGE_SHIFT, PAGE_SIZE
from softhca.adapters.infinihost.formats.registers import (
    CQ_DOORBELL,
    RECEIVE_DOORBELL,
    SEND_DOORBELL,
    UAR_BAR,
    DoorbellRecord,
    RecordKind,
)
from softhca.adapters.mthca.abi import (
    MthcaContextResponse,
)
from softhca.adapters.mthca.hardware import Hardware
from softhca.adapters.mthca.tables import UARC_SIZE, Icm
from softhca.native import Buffer
from softhca.verbs.errors import check_range, invalid
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import UserContext
from softhca.verbs.user import UserCall
from softhca.wire.layout import Layout

if TYPE_CHECKING:
    from softhca.adapters.mthca.device import MthcaDevice
    from softhca.adapters.mthca.memory import MthcaMr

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
        self.hardware.pci.write(UAR_BAR, self.index * PAGE_SIZE + register, bytes(doorbell))

    def add_page(self, number: int, page: Buffer) -> None:
        assert isinstance(self.hardware.memory, Icm)
        self.hardware.memory.lend(self.first_page + number, page)
        self.pages[number] = page

    def take_record(self, kind: RecordKind, queue: int) -> tuple[int, DoorbellRecord]:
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
            self.hardware.memory.take_back(self.first_page + number)


class MthcaContext(UserContext):
    device: MthcaDevice

    def __init__(self, device: MthcaDevice, user: UserCall) -> None:
        super().__init__(device)
        hardware = device.hardware
        self.has_pd = False
        self.uar = Uar(hardware, device.uar_numbers.take())
        page = self.uar.index * PAGE_SIZE
        doorbells = {
            at: hardware.pci.map_doorbell(page + at) for at in (SEND_DOORBELL, RECEIVE_DOORBELL, CQ_DOORBELL)
        }
        hardware.pci.expect_posted_writes(
            self.uar.index, user.process.serve_uar(doorbells, not hardware.is_memfree)
        )
        uarc_size = UARC_SIZE if hardware.is_memfree else 0
        user.response = bytes(
            MthcaContextResponse(qp_table_size=hardware.tables.qps.count, uarc_size=uarc_size)
        )

    def use_record(self, user: UserCall, index: int, page_address: int) -> int:
        """Gives the card the provider's page with this doorbell record, unless it has it already."""
        if self.device.hardware.is_memfree:
            check_range("the doorbell record", index, 0, RECORDS - 1)
            if index // RECORDS_PER_PAGE not in self.uar.pages:
                self.uar.add_page(index // RECORDS_PER_PAGE, user.process.adopt(page_address, PAGE_SIZE))
        return index

    def use_queue(self, user: UserCall, lkey: int) -> Buffer:
        region: MthcaMr | None = self.device.mrs.get(lkey)
        if region is None or region.context is not self:
            raise invalid(f"L_Key {lkey:#x} of the provider's queue is not a region of this context")
        return region.share_with_card(user)

    def _destroy(self) -> None:
        self.uar.free()
        self.device.hardware.pci.expect_posted_writes(self.uar.index, None)
        self.device.uar_numbers.give_back(self.uar.index)


def context_of(user: UserCall) -> MthcaContext:
    assert isinstance(user.context, MthcaContext)
    return user.context
