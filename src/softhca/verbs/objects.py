"""The objects that a device creates, apart from the queue pair."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from errno import EBUSY
from typing import TYPE_CHECKING, ClassVar

from softhca.transport.attributes import AddressVector
from softhca.transport.codes import Event
from softhca.transport.work import Completion
from softhca.verbs.attributes import DeviceFlags
from softhca.verbs.errors import VerbError, check_range, invalid, unsupported
from softhca.verbs.requests import ReceiveRequest
from softhca.verbs.user import UserCall

if TYPE_CHECKING:
    from softhca.verbs.device import Device


class Resource(ABC):
    """An object cannot be destroyed while another one uses it."""

    KIND: ClassVar[str]

    def __init__(self, device: Device) -> None:
        self.device = device
        self.uses: tuple[Resource, ...] = ()
        self.users: set[Resource] = set()
        self.on_event: Callable[[Event], None] | None = None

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
        self.device.forget(self)

    @abstractmethod
    def _destroy(self) -> None: ...


class UserContext(Resource):
    """A driver's state for one program that has the device open."""

    KIND = "context"

    def _destroy(self) -> None:
        """Some drivers keep none."""


class ProtectionDomain(Resource):
    KIND = "PD"
    number: int


class MemoryRegion(Resource):
    KIND = "MR"
    lkey: int
    rkey: int
    length = 0
    unpin: Callable[[], None] | None = None
    """Set for a region of a program's memory."""

    def __str__(self) -> str:
        return f"MR {self.lkey:#x}"

    def destroy(self) -> None:
        super().destroy()
        self.release_pages()

    def release_pages(self) -> None:
        unpin, self.unpin = self.unpin, None
        if unpin is not None:
            unpin()


class FastMemoryRegion(MemoryRegion):
    """A region whose pages are replaced without a command. Each mapping has new keys."""

    @abstractmethod
    def map(self, pages: Sequence[int], iova: int) -> None:
        """`pages` are bus addresses."""

    @abstractmethod
    def unmap(self) -> None: ...


class MemoryWindow(Resource):
    KIND = "MW"

    @property
    @abstractmethod
    def rkey(self) -> int: ...


class AddressHandle(Resource):
    KIND = "AH"

    @abstractmethod
    def query(self) -> AddressVector: ...


class VerbsCq(Resource):
    KIND = "CQ"
    entries: int
    on_completion: Callable[[], None] | None = None

    def notify(self) -> None:
        if self.on_completion is not None:
            self.on_completion()

    def resize(self, entries: int, user: UserCall | None = None) -> None:
        check_range("cqe", entries, 1, self.device.attributes.max_cqe)
        self._resize(entries, user)

    @abstractmethod
    def poll(self, count: int) -> list[Completion]: ...

    @abstractmethod
    def request_notification(self, solicited_only: bool = False) -> None: ...

    @abstractmethod
    def _resize(self, entries: int, user: UserCall | None) -> None: ...


class VerbsSrq(Resource):
    KIND = "SRQ"
    number: int
    max_wr: int
    max_sge: int

    def modify(
        self, max_wr: int | None = None, limit: int | None = None, user: UserCall | None = None
    ) -> None:
        """A limit arms the SRQ: SRQ_LIMIT_REACHED comes once, when fewer receives than that are left."""
        if max_wr is not None and DeviceFlags.SRQ_RESIZE not in self.device.attributes.device_cap_flags:
            raise invalid("this device cannot resize an SRQ")
        check_range("max_wr", max_wr, 1, self.device.attributes.max_srq_wr)
        check_range("srq_limit", limit, 0, self.max_wr if max_wr is None else max_wr)
        if max_wr is not None:
            self._resize(max_wr, user)
        if limit is not None:
            self._arm(limit)

    @abstractmethod
    def query_limit(self) -> int: ...

    @abstractmethod
    def post_receive(self, *requests: ReceiveRequest) -> None: ...

    @abstractmethod
    def _arm(self, limit: int) -> None: ...

    def _resize(self, max_wr: int, user: UserCall | None) -> None:
        raise unsupported("resizing an SRQ")
