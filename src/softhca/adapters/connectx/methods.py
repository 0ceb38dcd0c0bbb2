"""The ioctl methods that Linux's mlx5 driver adds, but for those of DevX (mlx5_user_ioctl_cmds.h)."""

from __future__ import annotations

from enum import IntEnum
from mmap import PAGESIZE
from typing import TYPE_CHECKING, cast

from softhca.adapters.connectx.context import DynamicUar, context_of
from softhca.adapters.connectx.device_memory import ConnectXDm
from softhca.verbs.errors import unsupported
from softhca.verbs.methods import (
    DRIVER_IDS,
    LONGEST_ATTRIBUTE,
    BytesOut,
    DestroyedHandle,
    MethodCall,
    MethodTable,
    NewHandle,
    NumberIn,
    ObjectType,
    Output,
)

if TYPE_CHECKING:  # The device has this table of methods.
    from softhca.adapters.connectx.device import ConnectXDevice

METHODS = MethodTable()
UAR_OBJECT = DRIVER_IDS + 8
ALLOCATE_UAR, DESTROY_UAR = DRIVER_IDS, DRIVER_IDS + 1
QUERY_PORT = DRIVER_IDS
ALLOCATE_DM = 0
PORT_RESPONSE_SIZE = 40
PLAIN_DEVICE_MEMORY = 0  # The other types hold the tables that steer Ethernet packets.


class UarType(IntEnum):
    """How a processor would cache stores to the page. That makes no difference here."""

    BLUEFLAME = 0
    UNCACHED = 1


@METHODS.declare(
    ObjectType.DEVICE,
    QUERY_PORT,
    "mlx5dv_query_port",
    port=NumberIn(DRIVER_IDS, 4),
    out=BytesOut(DRIVER_IDS + 1, PORT_RESPONSE_SIZE, LONGEST_ATTRIBUTE),
)
def query_port(call: MethodCall, port: int, out: Output) -> None:
    """Every field describes a port of the card's own Ethernet switch. Without one, no field is valid."""
    call.device.check_port(port)
    out.store(bytes(out.room))


@METHODS.declare(
    UAR_OBJECT,
    ALLOCATE_UAR,
    "allocating a UAR",
    NewHandle(DRIVER_IDS),
    kind=NumberIn(DRIVER_IDS + 1),
    offset=BytesOut(DRIVER_IDS + 2, 8),
    length=BytesOut(DRIVER_IDS + 3, 4),
    page_id=BytesOut(DRIVER_IDS + 4, 4),
)
def allocate_uar(call: MethodCall, kind: int, offset: Output, length: Output, page_id: Output) -> DynamicUar:
    if kind > max(UarType):
        raise unsupported(f"UARs of type {kind}")
    uar = call.device.objects.create(DynamicUar.KIND, None, lambda: DynamicUar(context_of(call.user)))
    offset.store_number(uar.page * PAGESIZE)
    length.store_number(PAGESIZE)
    page_id.store_number(uar.page)
    return uar


METHODS.declare_destructor(UAR_OBJECT, DESTROY_UAR, "freeing a UAR", DestroyedHandle(DRIVER_IDS, DynamicUar))


@METHODS.declare(
    ObjectType.DM,
    ALLOCATE_DM,
    "ibv_alloc_dm",
    NewHandle(0),
    length=NumberIn(1),
    log_alignment=NumberIn(2, 4),
    address=BytesOut(DRIVER_IDS, 8),
    page=BytesOut(DRIVER_IDS + 1, 2, is_optional=True),
    kind=NumberIn(DRIVER_IDS + 2, is_optional=True),
)
def allocate_dm(
    call: MethodCall, length: int, log_alignment: int, address: Output, page: Output | None, kind: int | None
) -> ConnectXDm:
    if kind not in (None, PLAIN_DEVICE_MEMORY):
        raise unsupported("device memory for steering")
    device = cast("ConnectXDevice", call.device)
    block = device.objects.create(
        ConnectXDm.KIND,
        None,
        lambda: ConnectXDm(device, device.memory_map, call.user.process, length, log_alignment),
    )
    address.store_number(block.address)
    if page is not None:
        page.store_number(block.address // PAGESIZE)
    return block
