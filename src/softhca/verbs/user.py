"""What a driver sees of a user-space program.

A driver has a second half inside the program: its provider, a library of rdma-core. The two exchange private
data with each command, and share the memory of the queues, so that the provider can post work and poll
completions without a system call.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final, TypeVar

from softhca.native import Buffer
from softhca.verbs.doorbell import Doorbell, RecordWatcher
from softhca.verbs.errors import invalid
from softhca.verbs.objects import UserContext
from softhca.verbs.queue_memory import QueueMemory
from softhca.wire.layout import Layout

L = TypeVar("L", bound=Layout)
QUEUE_HANDLES: Final = 65536
"""The handles of queue pairs lie below this, and as many of SRQs follow, since they index shared tables."""
RECORD_SIZE: Final = 8
COMPLETION_VECTORS: Final = 1
PROVIDER_IDS = {"mlx5": 1, "mthca": 5, "rxe": 14}


@dataclass(frozen=True)
class UserInterface:
    """How user space finds and drives a device."""

    provider: str
    """The name of the library in rdma-core that is the driver's user-space half."""
    abi_version: int
    command_mask: int
    """A bit for each command of commands.py that the device supports."""
    has_extended_queues: bool = False
    """Whether the provider can make an `ibv_cq_ex` and an `ibv_qp_ex`, which the shim must then hook too."""
    watches_records: bool = False
    """Whether the driver uses `watch_records`, `queue_memory` and `record_memory` of `UserProcess`."""
    fixed_pages: int = 1
    """How many pages at the start of the device file the provider maps at offsets that it computes itself."""
    sysfs: dict[str, str] = field(default_factory=dict)
    """The files that the driver adds to the device's folder in sysfs."""
    modalias: str | None = None
    """libibverbs finds the provider by the PCI ids in the file `modalias`. For a provider that knows no PCI
    ids, this text takes their place."""

    @property
    def driver_id(self) -> int:
        """The value of Linux's `enum rdma_driver_id`, by which libibverbs chooses a provider."""
        return PROVIDER_IDS[self.provider]


@dataclass(frozen=True)
class SharedMemory:
    """Memory that the program maps at `offset` of its device descriptor."""

    buffer: Buffer
    offset: int


class UserProcess(ABC):
    """The services that the host offers a driver for the process that has given a command."""

    @abstractmethod
    def check_memory(self, address: int, length: int, writable: bool) -> None:
        """Raises VerbError if Linux would refuse to pin these pages."""

    @abstractmethod
    def share(self, size: int) -> SharedMemory:
        """New zeroed memory that the program can map. The driver discards the buffer when it is done."""

    @abstractmethod
    def share_slot_table(self, size: int) -> Buffer:
        """Memory in which the shim counts the used slots of work queues, for a provider that does not."""

    @abstractmethod
    def adopt(self, address: int, length: int) -> Buffer:
        """Replaces whole pages of the program by shared memory with the same contents.

        That is safe only for pages that the provider has allocated for a queue.
        """

    @abstractmethod
    def queue_memory(self, address: int, length: int) -> QueueMemory:
        """A queue in the program's memory. Raises VerbError if Linux would not pin it."""

    @abstractmethod
    def record_memory(self, address: int) -> QueueMemory:
        """Like `queue_memory`, for the 8 bytes of a doorbell record."""

    @abstractmethod
    def fixed_page(self, index: int, count: int = 1) -> Buffer:
        """`count` pages of the device file, below `UserInterface.fixed_pages`."""

    @abstractmethod
    def watch_records(self) -> RecordWatcher:
        """The one watcher of this open file."""

    @abstractmethod
    def serve_uar(self, doorbells: dict[int, Doorbell], rings_on_poll: bool) -> Callable[[], object]:
        """Makes the first page of the device file a user access region (UAR), which holds doorbells.

        `doorbells` are by their offset in the page. With `rings_on_poll`, the provider also rings when it
        polls or posts a receive. Some stores wait in a ring before the daemon sees them. The function that is
        returned delivers those at once.
        """


@dataclass
class UserCall:
    """The part of a command that is private to a driver and its provider, like Linux's `ib_udata`."""

    process: UserProcess
    context: UserContext | None = None
    request: bytes = b""
    response: bytes = b""
    copies: list[tuple[int, bytes]] = field(default_factory=list)
    """Further bytes to store in the program's memory, each after its address."""

    def parse(self, layout: type[L]) -> L:
        try:
            return layout.parse(self.request)
        except ValueError as error:
            raise invalid(f"the provider's data is too short: {error}") from None
