"""What the driver keeps for a program that has the device open. Above all, each program gets a user access
region (UAR), so that it can ring doorbells without the driver.
"""

from softhca.adapters.bus import PAGE_SIZE
from softhca.adapters.infinihost.formats.registers import CQ_DOORBELL, RECEIVE_DOORBELL, SEND_DOORBELL
from softhca.adapters.mthca.abi import MthcaContextResponse
from softhca.adapters.mthca.hardware import Hardware
from softhca.adapters.mthca.memory import MthcaMr
from softhca.adapters.mthca.tables import UARC_SIZE
from softhca.adapters.mthca.uar import RECORDS, RECORDS_PER_PAGE, Uar
from softhca.native import Buffer
from softhca.verbs.device import Device
from softhca.verbs.errors import check_range, invalid
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import UserContext
from softhca.verbs.user import UserCall


class MthcaContext(UserContext):
    def __init__(
        self,
        device: Device,
        hardware: Hardware,
        uar_numbers: NumberPool,
        mrs: dict[int, MthcaMr],
        user: UserCall,
    ) -> None:
        super().__init__(device)
        self.hardware = hardware
        self.uar_numbers = uar_numbers
        self.mrs = mrs
        self.has_pd = False
        self.uar = Uar(hardware, uar_numbers.take())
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
        """Maps the provider's page that holds this doorbell record into the card's context memory, once."""
        if self.hardware.is_memfree:
            check_range("the doorbell record", index, 0, RECORDS - 1)
            if index // RECORDS_PER_PAGE not in self.uar.pages:
                self.uar.add_page(index // RECORDS_PER_PAGE, user.process.adopt(page_address, PAGE_SIZE))
        return index

    def use_queue(self, user: UserCall, lkey: int) -> Buffer:
        """Finds the buffer that the provider has registered for a queue, and shares it with the card."""
        region = self.mrs.get(lkey)
        if region is None or region.context is not self:
            raise invalid(f"L_Key {lkey:#x} of the provider's queue is not a region of this context")
        return region.share_with_card(user)

    def _destroy(self) -> None:
        self.uar.free()
        self.hardware.pci.expect_posted_writes(self.uar.index, None)
        self.uar_numbers.give_back(self.uar.index)


def context_of(user: UserCall) -> MthcaContext:
    assert isinstance(user.context, MthcaContext)
    return user.context
