"""What a driver sees of a user-space program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Final, TypeVar

from softhca.native import Buffer
from softhca.verbs.doorbell import Doorbell
from softhca.verbs.errors import invalid
from softhca.wire.layout import Layout

if TYPE_CHECKING:
    from softhca.verbs.objects import UserContext

L = TypeVar("L", bound=Layout)
QUEUE_HANDLES: Final = 65536
"""The handles of QPs and SRQs are below this, since they index tables in shared memory."""


@dataclass(frozen=True)
class SharedMemory:
    """Memory that the program maps at `offset` of its device descriptor."""

    buffer: Buffer
    offset: int


class UserProcess(ABC):
    @abstractmethod
    def check_memory(self, address: int, length: int, writable: bool) -> None:
        """Raises VerbError where pinning these pages would fail."""

    @abstractmethod
    def share(self, size: int) -> SharedMemory:
        """New memory, zeroed. The driver discards its buffer when it is done."""

    @abstractmethod
    def share_slot_table(self, size: int) -> Buffer:
        """Memory in which the shim is to count the slots of work queues, for a provider that does not."""

    @abstractmethod
    def adopt(self, address: int, length: int) -> Buffer:
        """Turns whole pages of the program's own into shared memory. Only for what a provider allocated."""

    @abstractmethod
    def serve_uar(self, doorbells: dict[int, Doorbell], rings_on_poll: bool) -> Callable[[], object]:
        """Makes stores to the first page of the device ring these doorbells, by offset.

        Some stores wait in a ring. The function that is returned delivers them at once.
        """


@dataclass
class UserCall:
    """The part of a command that is private to a driver and its provider library."""

    process: UserProcess
    context: UserContext | None = None
    request: bytes = b""
    response: bytes = b""
    copies: list[tuple[int, bytes]] = field(default_factory=list)
    """More for the program's memory, by address."""

    def parse(self, layout: type[L]) -> L:
        try:
            return layout.parse(self.request)
        except ValueError as error:
            raise invalid(f"the provider's data is too short: {error}") from None
