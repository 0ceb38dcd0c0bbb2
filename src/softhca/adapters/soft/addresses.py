"""The soft adapter's address handles (AHs). A datagram names its destination by the number of one."""

from softhca.adapters.direct.memory import DirectPd
from softhca.adapters.soft.abi import RxeCreateAhResponse
from softhca.transport.path import Path
from softhca.verbs.device import Device
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import AddressHandle
from softhca.verbs.user import UserCall


class SoftPd(DirectPd):
    def __init__(self, device: Device, numbers: NumberPool) -> None:
        super().__init__(device, numbers)
        self.paths: dict[int, Path] = {}  # of this domain's address handles, by their number


class SoftAh(AddressHandle):
    def __init__(self, pd: SoftPd, numbers: NumberPool, path: Path, user: UserCall | None) -> None:
        super().__init__(pd.device)
        self.pd = pd
        self.numbers = numbers
        self.number = numbers.take()
        pd.paths[self.number] = path
        if user is not None:
            user.response = bytes(RxeCreateAhResponse(ah_num=self.number))

    def _destroy(self) -> None:
        del self.pd.paths[self.number]
        self.numbers.give_back(self.number)
