"""Methods that query ports and their tables of global identifiers (GIDs)."""

from errno import ENODATA

from softhca.host.uverbs.device import describe_port
from softhca.host.uverbs.ioctl.abi import DeviceMethod, GidEntry, PortResponseEx
from softhca.host.uverbs.ioctl.table import METHODS, IoctlCall
from softhca.verbs import NO_GID
from softhca.verbs.errors import RoutineRefusal, VerbError, invalid
from softhca.verbs.methods import LONGEST_ATTRIBUTE, BytesOut, FlagsIn, NumberIn, ObjectType, Output


@METHODS.declare(
    ObjectType.DEVICE,
    DeviceMethod.QUERY_PORT,
    "ibv_query_port",
    port=NumberIn(0),
    out=BytesOut(1, PortResponseEx.active_speed_ex.offset, LONGEST_ATTRIBUTE),
)
def query_port(call: IoctlCall, port: int, out: Output) -> None:
    describe_port(call.device, port, response := PortResponseEx())
    out.store(bytes(response).ljust(out.room, b"\0"))


def gid_entry(call: IoctlCall, port: int, index: int) -> GidEntry:
    entry = GidEntry(gid=call.device.query_gid(port, index), index=index, port=port)
    if call.device.protocol(port).is_roce:
        interface = call.resources.interfaces.of_port(call.device, port)
        entry.kind, entry.interface = (
            call.device.gid_type(port, index),
            0 if interface is None else interface.index,
        )
    return entry


@METHODS.declare(
    ObjectType.DEVICE,
    DeviceMethod.QUERY_GID_ENTRY,
    "ibv_query_gid",
    port=NumberIn(0),
    index=NumberIn(1),
    flags=FlagsIn(2, 0),
    out=BytesOut(3, GidEntry.SIZE, LONGEST_ATTRIBUTE),
)
def query_gid_entry(call: IoctlCall, port: int, index: int, flags: int, out: Output) -> None:
    """Programs search the table by trying each index until one fails, so no failure is explained."""
    try:
        entry = gid_entry(call, port, index)
    except VerbError as error:
        raise RoutineRefusal(error.errno, str(error)) from None
    if entry.gid == NO_GID:
        raise RoutineRefusal(ENODATA, "the entry is empty")
    out.store(bytes(entry).ljust(out.room, b"\0"))


@METHODS.declare(
    ObjectType.DEVICE,
    DeviceMethod.QUERY_GID_TABLE,
    "ibv_query_gid_table",
    entry_size=NumberIn(0),
    flags=FlagsIn(1, 0, is_optional=True),
    table=BytesOut(2, 0, LONGEST_ATTRIBUTE),
    count=BytesOut(3, 8),
)
def query_gid_table(
    call: IoctlCall, entry_size: int, flags: int | None, table: Output, count: Output
) -> None:
    if not entry_size or not table.room or table.room % entry_size:
        raise invalid(f"{table.room} bytes are no table of entries with {entry_size} bytes")
    ports = range(1, call.device.attributes.phys_port_cnt + 1)
    lengths = {port: call.device.query_port(port).gid_tbl_len for port in ports}
    entries = [gid_entry(call, port, index) for port in ports for index in range(lengths[port])]
    used = [bytes(entry)[:entry_size].ljust(entry_size, b"\0") for entry in entries if entry.gid != NO_GID]
    if len(used) * entry_size > table.room:
        raise invalid(f"max_entries is {table.room // entry_size}, and the device has {len(used)} GIDs")
    table.store(b"".join(used))
    count.store_number(len(used))
