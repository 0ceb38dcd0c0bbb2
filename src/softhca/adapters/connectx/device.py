"""The ConnectX as a device of the verbs interface."""

from collections.abc import Callable

from softhca.adapters.connectx import identity
from softhca.adapters.connectx.abi import (
    ABI_VERSION,
    FIXED_PAGES,
    Mlx5AhResponse,
    Mlx5CreateQp,
    Mlx5DeviceFlags,
    Mlx5DeviceResponse,
    Mlx5NumberResponse,
)
from softhca.adapters.connectx.address_vectors import PathCache
from softhca.adapters.connectx.context import ConnectXContext
from softhca.adapters.connectx.cq import ConnectXCq
from softhca.adapters.connectx.dc import ConnectXDct, with_dc_role
from softhca.adapters.connectx.device_memory import DeviceMemoryMap
from softhca.adapters.connectx.formats import MAX_MESSAGE_SIZE
from softhca.adapters.connectx.kernel_qp import ConnectXAh, KernelQp
from softhca.adapters.connectx.methods import METHODS
from softhca.adapters.connectx.qp import ConnectXQp
from softhca.adapters.connectx.srq import ConnectXSrq
from softhca.adapters.connectx.xrc import ConnectXXrc
from softhca.adapters.direct.device import DirectDevice
from softhca.adapters.direct.memory import NUMBER_LIMIT, DirectPd
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.scheduler import Scheduler
from softhca.transport.attributes import AddressVector
from softhca.transport.path import Path
from softhca.verbs.attributes import CqFlags
from softhca.verbs.commands import UverbsOpcode, mask_without
from softhca.verbs.methods import VerbsMethod
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import ProtectionDomain
from softhca.verbs.qp import QpInit
from softhca.verbs.user import UserCall, UserInterface
from softhca.wire.opcodes import Service
from softhca.wire.roce import mac_of


class ConnectXDevice(DirectDevice):
    max_message = MAX_MESSAGE_SIZE
    min_srq_wr = 0
    services = tuple(Service)
    user_interface = UserInterface(
        provider="mlx5",
        abi_version=ABI_VERSION,
        command_mask=mask_without(UverbsOpcode.POST_SEND, UverbsOpcode.REQ_NOTIFY_CQ),
        has_extended_queues=True,
        watches_records=True,
        fixed_pages=FIXED_PAGES,
        sysfs=identity.SYSFS_FILES,
    )

    def __init__(self, adapter: ChannelAdapter, scheduler: Scheduler, explain: Callable[[str], None]) -> None:
        super().__init__(adapter, scheduler, explain, identity.describe(adapter))
        self.pci_identity = identity.describe_pci(self.pci_class)
        self.cq_numbers = NumberPool(1, NUMBER_LIMIT, self.first_skip)
        self.srq_numbers = NumberPool(1, NUMBER_LIMIT, self.first_skip)
        self.xrc = ConnectXXrc(self, self.srq_numbers)
        self.umem_numbers = NumberPool(1, NUMBER_LIMIT, self.first_skip)
        self.memory_map = DeviceMemoryMap()
        self.paths = {number: PathCache(port, self.checked_path) for number, port in adapter.ports.items()}

    def checked_path(self, av: AddressVector) -> Path:
        self.check_address(av)
        return self.path_to(av)

    def find_method(self, object_type: int, method: int) -> VerbsMethod | None:
        # This is imported late, so that a fabric starts sooner.
        from softhca.adapters.connectx.devx.methods import DEVX_METHODS

        return METHODS.get((object_type, method)) or DEVX_METHODS.get((object_type, method))

    def describe_to_provider(self, user: UserCall) -> None:
        user.response = bytes(
            Mlx5DeviceResponse(response_length=Mlx5DeviceResponse.SIZE, flags=Mlx5DeviceFlags.CQE_128B_PAD)
        )

    def _open_context(self, user: UserCall) -> ConnectXContext:
        return ConnectXContext(self, user)

    def _alloc_pd(self, user: UserCall | None) -> DirectPd:
        pd = DirectPd(self, self.pd_numbers)
        if user is not None:
            user.response = bytes(Mlx5NumberResponse(number=pd.number))
        return pd

    def _create_ah(self, pd: ProtectionDomain, av: AddressVector, user: UserCall | None) -> ConnectXAh:
        if user is not None and av.route is not None:
            user.response = bytes(
                Mlx5AhResponse(response_length=Mlx5AhResponse.SIZE, mac=mac_of(av.route.dgid))
            )
        return ConnectXAh(self, av)

    def _create_cq(self, entries: int, flags: CqFlags, user: UserCall | None) -> ConnectXCq:
        return ConnectXCq(self, self.cq_numbers, entries, flags, user)

    def _create_srq(
        self, pd: ProtectionDomain, max_wr: int, max_sge: int, user: UserCall | None
    ) -> ConnectXSrq:
        return ConnectXSrq(self, self.srq_numbers, pd.number, max_wr, max_sge, user)

    def _create_qp(self, pd: ProtectionDomain, init: QpInit, user: UserCall | None) -> ConnectXQp:
        if user is None:
            return KernelQp(self, self.paths, pd.number, init)
        request = user.parse(Mlx5CreateQp)
        init = with_dc_role(init, request)
        return (ConnectXDct if init.is_target else ConnectXQp)(
            self, self.paths, pd.number, init, request, user
        )
