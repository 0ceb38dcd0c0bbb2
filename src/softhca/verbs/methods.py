"""Methods: the commands of Linux's ioctl ABI, to which a driver can add its own (rdma_user_ioctl_cmds.h).

A command of the older `write` ABI is one fixed structure. A method has a list of attributes instead, each
with an id: numbers, byte strings, room for outputs, and handles of objects. It belongs to a type of object,
and is named by that type's id and its own. A driver's ids of all three kinds begin at DRIVER_IDS.

A table declares a method's attributes by the names of its handler's parameters. The host checks and converts
them before the handler runs, and an optional attribute that is absent is None:

    @METHODS.declare(UMEM, REGISTER, "mlx5dv_devx_umem_reg", NewHandle(0x1000), length=NumberIn(0x1002), ...)
    def register(call: MethodCall, length: int, ...) -> Umem: ...
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from softhca.support.command_table import Handler
from softhca.verbs.objects import Resource
from softhca.verbs.user import UserCall
from softhca.wire.layout import Layout

if TYPE_CHECKING:  # A device has its table of methods.
    from softhca.verbs.device import Device, Memory

R = TypeVar("R", bound=Resource)
DRIVER_IDS = 0x1000
LONGEST_ATTRIBUTE = 0xFFFF


class ObjectType(IntEnum):
    """The types that all drivers share, as far as they have methods here. DM is device memory."""

    DEVICE = 0
    MR = 7
    DM = 14
    ASYNC_EVENT = 16


class MethodAttribute:
    def __init__(self, number: int, is_optional: bool = False) -> None:
        self.number = number
        self.is_optional = is_optional


class SizedAttribute(MethodAttribute):
    def __init__(
        self, number: int, shortest: int, longest: int | None = None, is_optional: bool = False
    ) -> None:
        """Without `longest`, the attribute has exactly `shortest` bytes."""
        super().__init__(number, is_optional)
        self.shortest = shortest
        self.longest = shortest if longest is None else longest


class BytesIn(SizedAttribute):
    """The handler gets `bytes`."""


class NumberIn(SizedAttribute):
    """The handler gets an `int`. Providers send every constant of an enumeration in 8 bytes."""

    def __init__(self, number: int, size: int = 8, is_optional: bool = False) -> None:
        super().__init__(number, size, size, is_optional)


class FlagsIn(SizedAttribute):
    """The handler gets an `int` that has no bit outside `allowed`. Flags come in 4 or 8 bytes."""

    def __init__(self, number: int, allowed: int, is_optional: bool = False) -> None:
        super().__init__(number, 4, 8, is_optional)
        self.allowed = allowed


class BytesOut(SizedAttribute):
    """The handler gets an `Output`."""


class HandleIn(MethodAttribute):
    """The handler gets the program's object. `kind` is its class, and `Resource` allows any."""

    def __init__(self, number: int, kind: type, is_optional: bool = False) -> None:
        super().__init__(number, is_optional)
        self.kind = kind


class ChannelIn(MethodAttribute):
    """A descriptor. The handler gets the `EventChannel` that an earlier method has returned."""


class NewHandle(MethodAttribute):
    """The handler returns an object that `Device.objects.create` has made, and the program gets its handle.

    When the program closes the device, the objects of a driver's own kinds are destroyed after all others,
    and the newest first.
    """


class NewChannel(MethodAttribute):
    """The handler returns an `EventChannel`, and the program gets a descriptor from which it reads.

    A handler of the host's own may return a function that opens an event file instead.
    """


class DestroyedHandle(HandleIn):
    """The host destroys the object, and the method has no handler."""


class Output:
    """Room for `room` bytes in the program. What is stored arrives there even if the method then fails."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.data: bytes | None = None

    def store(self, data: bytes | Layout) -> None:
        """Longer data is cut."""
        self.data = bytes(data)[: self.room]

    def store_number(self, value: int) -> None:
        self.store(value.to_bytes(self.room, "little"))


class EventChannel:
    """A driver's end of a file of events. A driver may derive from it, to keep its subscriptions there."""

    post: Callable[[bytes], bool]
    """Queues a record, which the program takes with one `read`. Returns False if it was dropped."""

    def on_close(self) -> None:
        """The program has closed the channel or the device."""


class MethodCall(ABC):
    """One method while it is being served."""

    device: Device
    user: UserCall
    subject: object = None
    """The object that the method is about, for the explanation if it fails."""

    @abstractmethod
    def pin(self, address: int, length: int, writable: bool) -> Memory:
        """Pins the program's pages as for a memory region, until the handler's new object is destroyed.

        Call it before changing anything: the host may abort the handler here, and run it once more.
        """

    @abstractmethod
    def objects_of(self, kind: type[R]) -> Iterator[R]:
        """The objects of this class that the program has in the same context, the newest first."""


class VerbsMethod(NamedTuple):
    name: str
    """The library's function that uses the method, for explanations."""
    handler: Callable[..., Any] | None
    attributes: dict[int, tuple[str, MethodAttribute]]
    """Each attribute by its id, after the name of the handler's parameter."""
    result: NewHandle | NewChannel | DestroyedHandle | None


class MethodTable(dict[tuple[int, int], VerbsMethod]):
    """Methods by the id of their object type and their own."""

    def declare(
        self,
        object_type: int,
        method: int,
        name: str,
        result: NewHandle | NewChannel | None = None,
        /,
        **parameters: MethodAttribute,
    ) -> Callable[[Handler], Handler]:
        """A decorator for `handler(call, **parameters)`, which fails by raising VerbError."""
        attributes = {attribute.number: (parameter, attribute) for parameter, attribute in parameters.items()}
        if result is not None:
            attributes[result.number] = "handle", result

        def register(handler: Handler) -> Handler:
            self[object_type, method] = VerbsMethod(name, handler, attributes, result)
            return handler

        return register

    def declare_destructor(self, object_type: int, method: int, name: str, handle: DestroyedHandle) -> None:
        self[object_type, method] = VerbsMethod(name, None, {handle.number: ("handle", handle)}, handle)
