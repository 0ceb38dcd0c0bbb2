"""Protection domains, and what belongs to one: regions, windows and address handles."""

from __future__ import annotations

from errno import EBUSY
from typing import TYPE_CHECKING

from softhca.adapters.soft.abi import RxeCreateAhResponse
from softhca.transport.attributes import AddressVector
from softhca.transport.keys import LinearRegion
from softhca.transport.windows import Window, WindowType
from softhca.verbs.device import Memory
from softhca.verbs.errors import VerbError
from softhca.verbs.objects import AddressHandle, MemoryRegion, MemoryWindow, ProtectionDomain
from softhca.verbs.user import UserCall

if TYPE_CHECKING:
    from softhca.adapters.soft.device import SoftDevice


class SoftPd(ProtectionDomain):
    device: SoftDevice

    def __init__(self, device: SoftDevice) -> None:
        super().__init__(device)
        self.number = device.pd_numbers.take()
        device.paths[self.number] = {}

    def _destroy(self) -> None:
        del self.device.paths[self.number]
        self.device.pd_numbers.give_back(self.number)


class SoftMr(MemoryRegion):
    device: SoftDevice

    def __init__(
        self, device: SoftDevice, pd: ProtectionDomain, memory: Memory, access: int, iova: int
    ) -> None:
        super().__init__(device)
        self.lkey = self.rkey = device.new_key()
        self.region = LinearRegion(
            self.lkey, pd.number, access, iova, memory.length, memory.space, memory.address
        )
        device.keys.add(self.region)

    def _destroy(self) -> None:
        if self.region.windows:
            raise VerbError(EBUSY, f"{self} still has a memory window bound to it")
        self.device.revoke(self.region)


class SoftMw(MemoryWindow):
    device: SoftDevice

    def __init__(self, device: SoftDevice, pd: ProtectionDomain, kind: WindowType) -> None:
        super().__init__(device)
        self.window = Window(device.new_key(), pd.number, kind)
        device.keys.add(self.window)

    @property
    def rkey(self) -> int:
        return self.window.key

    def _destroy(self) -> None:
        self.window.unbind()
        self.device.revoke(self.window)


class SoftAh(AddressHandle):
    device: SoftDevice

    def __init__(
        self, device: SoftDevice, pd: ProtectionDomain, av: AddressVector, user: UserCall | None
    ) -> None:
        super().__init__(device)
        self.number = device.ah_numbers.take()
        self.path = device.path_to(av)
        self.domain = device.paths[pd.number]
        self.domain[self.number] = self.path
        if user is not None:
            user.response = bytes(RxeCreateAhResponse(ah_num=self.number))

    def query(self) -> AddressVector:
        return self.path.av

    def _destroy(self) -> None:
        del self.domain[self.number]
        self.device.ah_numbers.give_back(self.number)
