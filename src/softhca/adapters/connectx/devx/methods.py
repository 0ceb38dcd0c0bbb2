"""The ioctl methods of DevX: what Linux's driver does before the firmware sees a command."""

import struct
from errno import ENOMEM
from functools import partial
from typing import Any

from softhca.adapters.connectx.context import context_of
from softhca.adapters.connectx.device import ConnectXDevice
from softhca.adapters.connectx.devx import cq, dct, mkey, qp, queries, rmp, states  # noqa: F401 (they fill COMMANDS)
from softhca.adapters.connectx.devx.events import EVENT_QUEUE_NUMBER, DevxChannel, DevxObject
from softhca.adapters.connectx.devx.formats import CreateOutput, DevxInput, DevxOpcode, DevxOutput
from softhca.adapters.connectx.devx.table import COMMANDS, DevxCall, DevxError, DevxFunction, DevxStatus
from softhca.adapters.connectx.devx.umem import Umem
from softhca.adapters.connectx.qp import ConnectXQp
from softhca.transport.codes import Access
from softhca.verbs.device import check_access
from softhca.verbs.errors import VerbError, check_range, invalid, unsupported
from softhca.verbs.methods import (
    LONGEST_ATTRIBUTE,
    BytesIn,
    BytesOut,
    ChannelIn,
    DestroyedHandle,
    FlagsIn,
    HandleIn,
    MethodCall,
    MethodTable,
    NewChannel,
    NewHandle,
    NumberIn,
    Output,
)
from softhca.verbs.objects import Resource
from softhca.verbs.user import COMPLETION_VECTORS
from softhca.wire.layout import Layout

DEVX_METHODS = MethodTable()
# The ids of the driver's types of objects. Those of methods and attributes follow mlx5_user_ioctl_cmds.h too.
DEVX, DEVX_OBJECT, DEVX_UMEM, DEVX_CHANNEL = 0x1000, 0x1001, 0x1002, 0x1005
OMIT_DATA = 1
UMEM_ACCESS = int(Access.RELAXED_ORDERING | Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_READ)
EVENT_NUMBER = struct.Struct("=H")
MAX_EVENTS = 16  # in one subscription
COOKIE_SIZE = 8


def device_of(call: MethodCall) -> ConnectXDevice:
    assert isinstance(call.device, ConnectXDevice)
    return call.device


def check_devx(call: MethodCall) -> None:
    if not context_of(call.user).has_devx:
        raise invalid("the device was opened without DevX")


# Commands


def mailboxes(first_id: int) -> dict[str, Any]:
    """The attributes for a command's input and its output."""
    return {
        "data": BytesIn(first_id, DevxInput.SIZE, LONGEST_ATTRIBUTE),
        "output": BytesOut(first_id + 1, CreateOutput.SIZE, LONGEST_ATTRIBUTE),
    }


def answer(output: Output, result: Layout | None) -> None:
    output.store((b"" if result is None else bytes(result)).ljust(output.room, b"\0"))


def check_function(
    call: MethodCall, function: DevxFunction, header: DevxInput, subject: Resource | None = None
) -> None:
    """Linux makes these checks itself, so they give no status."""
    row = COMMANDS.get(header.opcode)
    if row is None or row.details.needs_devx:
        check_devx(call)
    if row is None:
        return
    name = DevxOpcode(header.opcode).name
    if row.details.function is not function:
        raise invalid(f"{name} must be given to {row.details.function.value}")
    if subject is not None and not (
        isinstance(subject, ConnectXQp) and not subject.init.is_target and subject.number == header.number
    ):
        raise invalid(f"{name} names QP {header.number:#x}, and the handle is that of another object")


def run_command(call: MethodCall, opcode: int, data: bytes, *subject: Resource) -> Any:
    if (row := COMMANDS.get(opcode)) is None:
        raise DevxError(DevxStatus.BAD_OP, "this adapter does not have that command")
    layout = row.details.request
    if len(data) < layout.SIZE:
        raise DevxError(
            DevxStatus.BAD_INPUT_LENGTH, f"the input has {len(data)} bytes, expected {layout.SIZE}"
        )
    try:
        return row.handler(DevxCall(call, device_of(call), data[layout.SIZE :]), layout.parse(data), *subject)
    except DevxError:
        raise
    except VerbError as error:
        status = DevxStatus.EXCEEDS_LIMIT if error.errno == ENOMEM else DevxStatus.BAD_PARAM
        raise DevxError(status, str(error)) from None


def execute(call: MethodCall, function: DevxFunction, data: bytes, output: Output, *subject: Resource) -> Any:
    """Returns what the handler returns. A card's syndromes are not public, so ours is the opcode."""
    header = DevxInput.parse(data)
    call.subject = subject[0] if subject else None
    check_function(call, function, header, *subject)
    try:
        return run_command(call, header.opcode, data, *subject)
    except DevxError as error:
        answer(output, DevxOutput(status=error.status, syndrome=header.opcode))
        name = DevxOpcode(header.opcode).name if header.opcode in COMMANDS else f"command {header.opcode:#x}"
        raise DevxError(error.status, f"{name} gets the status {error.status.name}: {error}") from None


@DEVX_METHODS.declare(DEVX, 0x1000, DevxFunction.GENERAL.value, **mailboxes(0x1000))
def general_command(call: MethodCall, data: bytes, output: Output) -> None:
    answer(output, execute(call, DevxFunction.GENERAL, data, output))


@DEVX_METHODS.declare(DEVX_OBJECT, 0x1000, DevxFunction.CREATE.value, NewHandle(0x1000), **mailboxes(0x1001))
def create_object(call: MethodCall, data: bytes, output: Output) -> DevxObject:
    created: DevxObject = execute(call, DevxFunction.CREATE, data, output)
    answer(output, CreateOutput(number=created.number))
    return created


DEVX_METHODS.declare_destructor(
    DEVX_OBJECT, 0x1001, "mlx5dv_devx_obj_destroy", DestroyedHandle(0x1000, DevxObject)
)


@DEVX_METHODS.declare(
    DEVX_OBJECT, 0x1002, DevxFunction.MODIFY.value, subject=HandleIn(0x1000, Resource), **mailboxes(0x1001)
)
def modify_object(call: MethodCall, subject: Resource, data: bytes, output: Output) -> None:
    answer(output, execute(call, DevxFunction.MODIFY, data, output, subject))


@DEVX_METHODS.declare(
    DEVX_OBJECT, 0x1003, DevxFunction.QUERY.value, subject=HandleIn(0x1000, Resource), **mailboxes(0x1001)
)
def query_object(call: MethodCall, subject: Resource, data: bytes, output: Output) -> None:
    answer(output, execute(call, DevxFunction.QUERY, data, output, subject))


# Memory


@DEVX_METHODS.declare(
    DEVX_UMEM,
    0x1000,
    "mlx5dv_devx_umem_reg",
    NewHandle(0x1000),
    address=NumberIn(0x1001),
    length=NumberIn(0x1002),
    access=FlagsIn(0x1003, UMEM_ACCESS),
    number=BytesOut(0x1004, 4),
    page_sizes=NumberIn(0x1005, is_optional=True),
)
def register_umem(
    call: MethodCall, address: int, length: int, access: int, number: Output, page_sizes: int | None
) -> Umem:
    """A queue may begin at any offset here, so the sizes of the pages do not matter."""
    check_devx(call)
    check_access(access)
    device, is_writable = device_of(call), bool(access & Access.LOCAL_WRITE)
    make = partial(Umem, device, call.pin(address, length, is_writable), is_writable)
    umem = device.objects.create(Umem.KIND, device.attributes.max_mr, make)
    number.store_number(umem.number)
    return umem


DEVX_METHODS.declare_destructor(DEVX_UMEM, 0x1001, "mlx5dv_devx_umem_dereg", DestroyedHandle(0x1000, Umem))


# Events


@DEVX_METHODS.declare(
    DEVX, 0x1002, "mlx5dv_devx_query_eqn", vector=NumberIn(0x1000, 4), number=BytesOut(0x1001, 4)
)
def query_event_queue(call: MethodCall, vector: int, number: Output) -> None:
    check_range("the vector", vector, 0, COMPLETION_VECTORS - 1)
    number.store_number(EVENT_QUEUE_NUMBER)


@DEVX_METHODS.declare(
    DEVX_CHANNEL,
    0x1000,
    "mlx5dv_devx_create_event_channel",
    NewChannel(0x1000),
    flags=FlagsIn(0x1001, OMIT_DATA),
)
def create_channel(call: MethodCall, flags: int) -> DevxChannel:
    return DevxChannel(bool(flags & OMIT_DATA))


@DEVX_METHODS.declare(
    DEVX,
    0x1003,
    "mlx5dv_devx_subscribe_devx_event",
    channel=ChannelIn(0x1000),
    subject=HandleIn(0x1001, DevxObject, is_optional=True),
    events=BytesIn(0x1002, EVENT_NUMBER.size, MAX_EVENTS * EVENT_NUMBER.size),
    eventfd=NumberIn(0x1003, 4, is_optional=True),
    cookie=BytesIn(0x1004, COOKIE_SIZE, is_optional=True),
)
def subscribe(
    call: MethodCall,
    channel: DevxChannel,
    subject: DevxObject | None,
    events: bytes,
    eventfd: int | None,
    cookie: bytes | None,
) -> None:
    if subject is None or eventfd is not None:
        raise unsupported("DevX events that belong to no object, or that go to an eventfd")
    call.subject = subject
    if len(events) % EVENT_NUMBER.size:
        raise invalid(f"the list of events has {len(events)} bytes, and each event takes {EVENT_NUMBER.size}")
    subject.subscribe(
        [event for (event,) in EVENT_NUMBER.iter_unpack(events)], channel, cookie or bytes(COOKIE_SIZE)
    )
