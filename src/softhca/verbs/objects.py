"""The base class of all objects that a device creates, and the objects that are not queues."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from errno import EBUSY
from typing import TYPE_CHECKING, ClassVar

from softhca.transport.codes import Event
from softhca.verbs.errors import VerbError

if TYPE_CHECKING:  # A device and its objects own each other.
    from softhca.verbs.device import Device, Memory


class Resource(ABC):
    """An object of a device.

    It cannot be destroyed while another object uses it, as a queue pair uses its protection domain.
    """

    KIND: ClassVar[str]
    """The name under which objects of this class are counted, and appear in messages."""
    serial: int
    """How many objects of its kind the device had created before it."""
    is_destroyed = False
    unpin: Callable[[], None] | None = None
    """Releases the pages of a program that the object holds, if it holds any."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.uses: tuple[Resource, ...] = ()
        self.users: set[Resource] = set()
        self.on_event: Callable[[Event], None] | None = None
        """Gets the asynchronous events of this object, such as an error that no completion can report."""

    def __str__(self) -> str:
        return self.KIND

    def set_handle(self, handle: int) -> None:  # noqa: B027
        """Tells the driver the number by which a program names this object."""

    def raise_event(self, event: Event) -> None:
        if self.on_event is not None:
            self.on_event(event)

    def destroy(self) -> None:
        if self.users:
            raise VerbError(EBUSY, f"this {self.KIND} is still used by {next(iter(self.users))}")
        self._destroy()
        self.device.objects.remove(self)
        self.release_pages()

    def release_pages(self) -> None:
        """Unpins the program's pages. A driver calls this early if it has replaced them by shared ones."""
        unpin, self.unpin = self.unpin, None
        if unpin is not None:
            unpin()

    @abstractmethod
    def _destroy(self) -> None: ...


class UserContext(Resource):
    """A driver's state for one program that has the device open."""

    KIND = "context"

    def _destroy(self) -> None:
        """A driver that keeps no state for a program has nothing to release."""


class ProtectionDomain(Resource):
    """A queue pair can use only the memory regions and address handles of its own protection domain."""

    KIND = "PD"
    number: int


@dataclass(frozen=True)
class Registration:
    """Work requests address the first byte of `memory` as `iova`, the I/O virtual address."""

    pd: ProtectionDomain
    memory: Memory
    access: int
    iova: int


class MemoryRegion(Resource):
    """Registered memory. Local work requests name it by `lkey`, and those of a peer by `rkey`."""

    KIND = "MR"
    lkey: int
    rkey: int
    length = 0
    registration: Registration | None = None
    """What a region of ordinary memory has been registered with."""

    def __str__(self) -> str:
        return f"MR {self.lkey:#x}"


class FastMemoryRegion(MemoryRegion):
    """A region whose pages can be replaced without a firmware command. Each mapping has new keys."""

    @abstractmethod
    def map(self, pages: Sequence[int], iova: int) -> None:
        """Makes the region consist of `pages`, which are bus addresses, and begin at the address `iova`."""

    @abstractmethod
    def unmap(self) -> None: ...


class DeviceMemory(Resource):
    """A block of the adapter's own memory (DM), which a program can map and register."""

    KIND = "DM"
    memory: Memory


class MemoryWindow(Resource):
    """A remote key that a work request binds to a part of a region, with access rights of its own."""

    KIND = "MW"

    @property
    @abstractmethod
    def rkey(self) -> int: ...


class AddressHandle(Resource):
    """A checked address vector. Each send on an unreliable datagram (UD) queue pair names one."""

    KIND = "AH"
