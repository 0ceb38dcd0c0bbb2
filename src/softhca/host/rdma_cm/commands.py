"""The commands of the rdma_cm device. Each is a function that returns its response, if it has one.

Explanations name a failed command as "rdma_" and the name of its function, so the functions are named after
the calls of librdmacm. Linux has its counterparts in ucma.c.
"""

import struct
from dataclasses import dataclass
from errno import EAGAIN, EFAULT, EINPROGRESS, EINVAL, EISCONN, ENOENT, ENOSYS

from softhca.host.ib_cm.base import CmState
from softhca.host.process import Process
from softhca.host.rdma_cm import abi, handshake
from softhca.host.rdma_cm.abi import IdOption, UcmOpcode
from softhca.host.rdma_cm.channel import RdmaEventChannel, UcmObject
from softhca.host.rdma_cm.cm_id import RdmaCmId, RdmaCmState
from softhca.host.rdma_cm.describe import describe_event
from softhca.host.rdma_cm.endpoints import Endpoint, SocketAddress
from softhca.host.rdma_cm.qp_attributes import attributes_for
from softhca.host.rdma_cm.stack import RdmaCmStack
from softhca.host.unacknowledged import (
    CMA_ID,
    CMA_MULTICAST,
    MIGRATING_CMA_ID,
    AcknowledgementWait,
    LibraryStructure,
)
from softhca.host.uverbs.qp import SERVICES
from softhca.scheduler import MILLISECOND, SECOND
from softhca.support.command_table import CommandTable
from softhca.trace import TRACE_CM
from softhca.verbs import Event
from softhca.verbs.errors import RoutineRefusal, VerbError, check_range, invalid
from softhca.wire.cm import RejectReason
from softhca.wire.layout import Layout
from softhca.wire.opcodes import Service

COMMANDS: CommandTable[type[Layout]] = CommandTable()
"""Each row has the layout of the command."""
SHORTEST_TIMEOUT, LONGEST_TIMEOUT = 100 * MILLISECOND, 120 * SECOND
MAX_OPTION_SIZE = 4096
BYTE, INT = struct.Struct("B"), struct.Struct("i")
STATUS_MASK = (1 << abi.EventResponse.status.width) - 1
SPACE_SERVICES = {
    abi.PortSpace.TCP.value: Service.RC,
    abi.PortSpace.UDP.value: Service.UD,
    abi.PortSpace.IPOIB.value: Service.UD,
}
"""In these port spaces the space decides the kind of queue pair (QP). In the space IB, the program does."""


@dataclass
class UcmCall:
    """Where a command comes from."""

    stack: RdmaCmStack
    channel: RdmaEventChannel[RdmaCmId]
    process: Process
    can_pause: bool

    def find_id(self, handle: int) -> RdmaCmId:
        cm_id = self.stack.ids.get(handle)
        if cm_id is None:
            raise VerbError(ENOENT, f"this node has no id {handle}")
        if cm_id.channel is not self.channel:
            raise invalid(f"id {handle} belongs to another event channel")
        return cm_id

    def report_events_read(self, subject: UcmObject, structure: LibraryStructure) -> Layout:
        """After this response, librdmacm waits until that many events are acknowledged."""
        AcknowledgementWait(
            self.process, self.stack.explain, structure, subject.user_handle, (subject.events_read,)
        ).watch()
        return abi.NumberResponse(value=subject.events_read)

    def read_option(self, address: int, length: int) -> bytes:
        """Reads the value of an option from the program's memory."""
        check_range("optlen", length, 1, MAX_OPTION_SIZE)
        if not (data := self.process.memory.read(address, length)):
            raise VerbError(EFAULT, f"the value at {address:#x} cannot be read")
        return data


def clamp_timeout(milliseconds: int) -> int:
    """Returns nanoseconds."""
    return min(max(milliseconds * MILLISECOND, SHORTEST_TIMEOUT), LONGEST_TIMEOUT)


@COMMANDS.handles(abi.CreateId, UcmOpcode.CREATE_ID)
def create_id(call: UcmCall, request: abi.CreateId) -> Layout:
    is_ib_space = request.port_space == abi.PortSpace.IB
    service = SERVICES.get(request.qp_type) if is_ib_space else SPACE_SERVICES.get(request.port_space)
    if service is None or service is Service.DC:
        raise invalid(f"there is no port space {request.port_space:#x} for QP type {request.qp_type}")
    cm_id = call.stack.create_id(call.channel, request.port_space, service)
    cm_id.user_handle = request.user_handle
    return abi.NumberResponse(value=cm_id.handle)


@COMMANDS.handles(abi.CommandWithResponse, UcmOpcode.DESTROY_ID)
def destroy_id(call: UcmCall, request: abi.CommandWithResponse) -> Layout:
    """Destroying an id withdraws its events, so a thread that `poll` has woken for one would block for ever.

    In Linux that thread needs only microseconds to read the event. Here it is given the time that it needs.
    """
    cm_id = call.find_id(request.handle)
    if call.stack.hides_races and call.can_pause and call.channel.has_new_event_only_for(cm_id):
        raise RoutineRefusal(EINPROGRESS, "another thread may be about to read the id's event")
    call.stack.destroy_id(cm_id)
    return call.report_events_read(cm_id, CMA_ID)


@COMMANDS.handles(abi.CommandWithResponse, UcmOpcode.MIGRATE_ID)
def migrate_id(call: UcmCall, request: abi.CommandWithResponse) -> Layout:
    """The command is written to the new channel."""
    cm_id = call.stack.ids.get(request.handle)
    if cm_id is None or cm_id.channel.family != call.channel.family:
        raise VerbError(ENOENT, f"this process has no id {request.handle}")
    call.stack.migrate_id(cm_id, call.channel)
    return call.report_events_read(cm_id, MIGRATING_CMA_ID)


@COMMANDS.handles(abi.GetEvent, UcmOpcode.GET_EVENT)
def get_cm_event(call: UcmCall, request: abi.GetEvent) -> Layout:
    """It never blocks. If the program's descriptor does, the shim waits for an event and asks again."""
    if (event := call.channel.take()) is None:
        raise RoutineRefusal(EAGAIN, "no event is queued")
    if TRACE_CM.is_on:
        interface = (event.new_id or event.owner).interface
        TRACE_CM.log(call.stack.node_name if interface is None else interface.place, describe_event(event))
    event.owner.events_read += 1
    if event.membership is not None:
        event.membership.events_read += 1
    if event.new_id is not None:
        event.owner.backlog += 1
    return abi.EventResponse(
        user_handle=(event.membership or event.owner).user_handle,
        handle=(event.membership or event.new_id or event.owner).handle,
        kind=event.type,
        status=event.status & STATUS_MASK,
        parameters=event.parameters,
    )


@COMMANDS.handles(abi.Bind, UcmOpcode.BIND)
@COMMANDS.handles(abi.BindIp, UcmOpcode.BIND_IP)
def bind_addr(call: UcmCall, request: abi.Bind | abi.BindIp) -> None:
    call.find_id(request.handle).bind(Endpoint.parse(request.address))


@COMMANDS.handles(abi.CommandWithValue, UcmOpcode.LISTEN)
def listen(call: UcmCall, request: abi.CommandWithValue) -> None:
    call.find_id(request.handle).listen(request.value)


@COMMANDS.handles(abi.ResolveAddress, UcmOpcode.RESOLVE_ADDR)
@COMMANDS.handles(abi.ResolveIp, UcmOpcode.RESOLVE_IP)
def resolve_addr(call: UcmCall, request: abi.ResolveAddress | abi.ResolveIp) -> None:
    source = Endpoint.parse(request.source) if SocketAddress.parse(request.source).family else None
    destination = Endpoint.parse(request.destination)
    call.find_id(request.handle).resolve_address(source, destination, clamp_timeout(request.timeout_ms))


@COMMANDS.handles(abi.CommandWithValue, UcmOpcode.RESOLVE_ROUTE)
def resolve_route(call: UcmCall, request: abi.CommandWithValue) -> None:
    cm_id = call.find_id(request.handle)
    if not request.value:
        raise invalid("timeout_ms is 0")
    cm_id.resolve_route(clamp_timeout(request.value))


@COMMANDS.handles(abi.CommandWithResponse, UcmOpcode.QUERY_ROUTE)
def query_route(call: UcmCall, request: abi.CommandWithResponse) -> Layout:
    """The older form of QUERY. It gives the addresses, the GIDs and the path in one response."""
    cm_id = call.find_id(request.handle)
    source, destination = (end[: abi.IP_ADDRESS_ROOM] for end in socket_addresses(cm_id))
    response = abi.RouteResponse(source=source, destination=destination)
    if (interface := cm_id.interface) is None:
        return response
    response.guid, response.port = interface.device.attributes.node_guid, interface.number
    response.device_index = interface.device.index
    if cm_id.path is None:
        response.path = abi.UserPathRecord(sgid=cm_id.sgid, dgid=cm_id.dgid, pkey=interface.pkey)
    else:
        values = {name: getattr(cm_id.path, name) for name in abi.UserPathRecord.FIELDS}
        response.path, response.path_count = abi.UserPathRecord(**values), 1
    return response


def socket_addresses(cm_id: RdmaCmId) -> list[bytes]:
    """The source and the destination. One that is not known yet is empty."""
    return [b"" if end is None else bytes(end) for end in (cm_id.source, cm_id.destination)]


@COMMANDS.handles(abi.CommandWithResponse, UcmOpcode.QUERY)
def query(call: UcmCall, request: abi.CommandWithResponse) -> Layout:
    cm_id = call.find_id(request.handle)
    if request.value > max(abi.QueryOption):
        raise VerbError(ENOSYS, f"there is no query {request.value}")
    if request.value == abi.QueryOption.PATH:
        if cm_id.path is None:
            return abi.PathResponse()
        return abi.PathResponse(count=1, path=abi.PathData(flags=abi.PRIMARY_PATH, record=cm_id.path))
    if request.value == abi.QueryOption.GID:
        source, destination = (bytes(Endpoint.from_gid(gid)) for gid in (cm_id.sgid, cm_id.dgid))
    else:
        source, destination = socket_addresses(cm_id)
    response = abi.AddressResponse(source=source, destination=destination)
    response.source_size, response.destination_size = len(source), len(destination)
    if (interface := cm_id.interface) is not None:
        response.guid, response.port = interface.device.attributes.node_guid, interface.number
        response.pkey, response.device_index = interface.pkey, interface.device.index
    return response


@COMMANDS.handles(abi.CommandWithResponse, UcmOpcode.INIT_QP_ATTR)
def init_qp_attr(call: UcmCall, request: abi.CommandWithResponse) -> Layout:
    return attributes_for(call.find_id(request.handle), request.value)


@COMMANDS.handles(abi.Connect, UcmOpcode.CONNECT)
def connect(call: UcmCall, request: abi.Connect) -> None:
    handshake.connect(call.find_id(request.handle), request.parameters)


@COMMANDS.handles(abi.Accept, UcmOpcode.ACCEPT)
def accept(call: UcmCall, request: abi.Accept) -> None:
    cm_id = call.find_id(request.handle)
    handshake.accept(cm_id, request.parameters)
    if request.parameters.is_valid:
        cm_id.user_handle = request.user_handle


@COMMANDS.handles(abi.Reject, UcmOpcode.REJECT)
def reject(call: UcmCall, request: abi.Reject) -> None:
    reason = request.reason or RejectReason.CONSUMER_DEFINED
    if reason not in (RejectReason.CONSUMER_DEFINED, RejectReason.VENDOR_OPTION):
        raise invalid(f"a program cannot give reason {reason}")
    data = request.private_data[: request.private_data_size]
    handshake.reject(call.find_id(request.handle), reason, data)


@COMMANDS.handles(abi.IdCommand, UcmOpcode.DISCONNECT)
def disconnect(call: UcmCall, request: abi.IdCommand) -> None:
    """Programs call it for every id that they clean up, connected or not, so a refusal is not explained."""
    cm_id = call.find_id(request.handle)
    if cm_id.ib_id is None:
        raise RoutineRefusal(EINVAL, "the id was never connected")
    if cm_id.service is not Service.UD:
        cm_id.require_connection().disconnect()


@COMMANDS.handles(abi.CommandWithValue, UcmOpcode.NOTIFY)
def notify(call: UcmCall, request: abi.CommandWithValue) -> None:
    """The program reports that its QP has received a packet before the client's "ready to use" (RTU)."""
    ib_id = call.find_id(request.handle).require_connection()
    check_range("the event", request.value, Event.COMM_EST.value, Event.COMM_EST.value)
    if ib_id.state is CmState.ESTABLISHED:
        raise RoutineRefusal(EISCONN, "the RTU has arrived already")
    ib_id.establish()


def option_value(data: bytes, kind: struct.Struct) -> int:
    check_range("optlen", len(data), kind.size, kind.size)
    return int(kind.unpack(data)[0])


@COMMANDS.handles(abi.SetOption, UcmOpcode.SET_OPTION)
def set_option(call: UcmCall, request: abi.SetOption) -> None:
    cm_id, data = call.find_id(request.handle), call.read_option(request.address, request.length)
    match request.level, request.name:
        case IdOption.TOS:
            cm_id.tos = option_value(data, BYTE)
        case IdOption.ACK_TIMEOUT:
            if cm_id.service is not Service.RC:
                raise invalid(f"only an RC id has an ACK timeout, and this one is {cm_id.service.name}")
            cm_id.ack_timeout = option_value(data, BYTE)
        case IdOption.REUSE_ADDRESS:
            cm_id.set_reuse_address(bool(option_value(data, INT)))
        case IdOption.AF_ONLY:
            cm_id.require(RdmaCmState.IDLE, RdmaCmState.ADDR_BOUND)
            cm_id.is_af_only = bool(option_value(data, INT))
        case IdOption.PATH:
            if len(data) % abi.PathData.SIZE:
                raise invalid(f"optlen is {len(data)}, expected a multiple of {abi.PathData.SIZE}")
            paths = (abi.PathData.parse(data, start) for start in range(0, len(data), abi.PathData.SIZE))
            if (primary := next((one for one in paths if one.flags == abi.PRIMARY_PATH), None)) is None:
                raise invalid("none of the paths is a primary one for both directions")
            cm_id.set_path(primary.record)
        case _:
            raise VerbError(ENOSYS, f"there is no option {request.name} at level {request.level}")


@COMMANDS.handles(abi.Join, UcmOpcode.JOIN_MULTICAST)
@COMMANDS.handles(abi.JoinIp, UcmOpcode.JOIN_IP_MULTICAST)
def join_multicast(call: UcmCall, request: abi.Join | abi.JoinIp) -> Layout:
    flags = request.flags if isinstance(request, abi.Join) else abi.JoinFlag.FULL_MEMBER
    check_range("join_flags", flags, min(abi.JoinFlag).value, max(abi.JoinFlag).value)
    cm_id, group = call.find_id(request.handle), Endpoint.parse(request.address)
    is_send_only = flags == abi.JoinFlag.SEND_ONLY_FULL_MEMBER
    membership = call.stack.memberships.join(cm_id, request.user_handle, group, is_send_only)
    return abi.NumberResponse(value=membership.handle)


@COMMANDS.handles(abi.CommandWithResponse, UcmOpcode.LEAVE_MULTICAST)
def leave_multicast(call: UcmCall, request: abi.CommandWithResponse) -> Layout:
    if (membership := call.stack.memberships.find(call.channel, request.handle)) is None:
        raise VerbError(ENOENT, f"this event channel has no membership {request.handle}")
    call.stack.memberships.destroy(membership)
    return call.report_events_read(membership, CMA_MULTICAST)
