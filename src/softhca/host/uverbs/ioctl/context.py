"""The methods that open a device, in the place of the command GET_CONTEXT.

libibverbs removes IBV_ACCESS_RELAXED_ORDERING from every registration, unless the method GET_CONTEXT has told
it that the kernel knows such optional flags. So only a device that acts on the flag has these methods.
"""

from collections.abc import Callable
from functools import partial

from softhca.host.events import EventFile
from softhca.host.uverbs.abi import AsyncEvent
from softhca.host.uverbs.ioctl.abi import ALLOC_ASYNC_FILE, OPTIONAL_MR_ACCESS, DeviceMethod
from softhca.host.uverbs.ioctl.table import IoctlCall
from softhca.host.uverbs.resources import FileResources
from softhca.verbs.errors import invalid
from softhca.verbs.methods import (
    DRIVER_IDS,
    LONGEST_ATTRIBUTE,
    BytesIn,
    BytesOut,
    MethodTable,
    NewChannel,
    ObjectType,
    Output,
)
from softhca.verbs.user import COMPLETION_VECTORS

OPENING_METHODS = MethodTable()


@OPENING_METHODS.declare(
    ObjectType.DEVICE,
    DeviceMethod.GET_CONTEXT,
    "ibv_open_device",
    vectors=BytesOut(0, 4),
    support=BytesOut(1, 8),
    request=BytesIn(DRIVER_IDS, 0, LONGEST_ATTRIBUTE, is_optional=True),
    response=BytesOut(DRIVER_IDS + 1, 0, LONGEST_ATTRIBUTE, is_optional=True),
)
def get_context(
    call: IoctlCall, vectors: Output, support: Output, request: bytes | None, response: Output | None
) -> None:
    """`request` and `response` are the provider's."""
    call.user.request = request or b""
    call.resources.context = call.device.open_context(call.user)
    vectors.store_number(COMPLETION_VECTORS)
    support.store_number(OPTIONAL_MR_ACCESS)
    if response is not None:
        response.store(call.user.response)


@OPENING_METHODS.declare(ObjectType.ASYNC_EVENT, ALLOC_ASYNC_FILE, "ibv_open_device", NewChannel(0))
def alloc_async_file(call: IoctlCall) -> Callable[[], EventFile]:
    if call.resources.async_file is not None:
        raise invalid("the context has its file for asynchronous events already")
    return partial(open_async_file, call.resources)


def open_async_file(resources: FileResources) -> EventFile:
    resources.async_file = resources.open_event_file(AsyncEvent.SIZE)
    return resources.async_file
