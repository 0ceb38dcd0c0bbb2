"""Protection domains (PDs). The card has no table of them: a PD is only a number that it compares."""

from errno import EBUSY

from softhca.adapters.mthca.abi import MthcaNumberResponse
from softhca.adapters.mthca.context import context_of
from softhca.adapters.mthca.memory import MptEntry, RegionAllocator, physical_entry
from softhca.transport.codes import Access
from softhca.verbs.device import Device
from softhca.verbs.errors import RoutineRefusal
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import ProtectionDomain
from softhca.verbs.user import UserCall


class MthcaPd(ProtectionDomain):
    def __init__(
        self, device: Device, numbers: NumberPool, regions: RegionAllocator, user: UserCall | None
    ) -> None:
        super().__init__(device)
        self.numbers = numbers
        self.regions = regions
        self.number = numbers.take()
        self.physical: MptEntry | None = None
        # The provider allocates the first PD of each context for itself, and keeps its CQs' buffers in it.
        self.belongs_to_provider = user is not None and not context_of(user).has_pd
        if user is not None:
            context_of(user).has_pd = True
            user.response = bytes(MthcaNumberResponse(number=self.number))

    def destroy(self) -> None:
        if self.belongs_to_provider and self.users:
            raise RoutineRefusal(EBUSY, "the program closes the device with a CQ left")
        super().destroy()

    def physical_key(self) -> int:
        """The key with which Tavor reads this domain's address vectors. It covers the whole bus, so a
        program's domain must never get one.
        """
        if self.physical is None:
            self.physical = physical_entry(self.regions, self.number, Access.LOCAL_READ)
        return self.physical.key

    def _destroy(self) -> None:
        if self.physical is not None:
            self.physical.free()
        self.numbers.give_back(self.number)
