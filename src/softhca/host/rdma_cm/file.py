"""An open rdma_cm device. Each command is a function, found through a table, that returns its response."""

import struct
from collections.abc import Callable
from errno import EAGAIN, EFAULT, EINVAL, EISCONN, ENOENT, ENOSPC, ENOSYS
from typing import Any, TypeVar

from softhca.host.device_file import Caller, DeviceFile
from softhca.host.ib_cm.connection import State
from softhca.host.process import Process
from softhca.host.protocol import ShimReply, StepKind
from softhca.host.rdma_cm import abi
from softhca.host.rdma_cm.abi import Opcode, Option
from softhca.host.rdma_cm.channel import EventChannel
from softhca.host.rdma_cm.endpoints import Endpoint, SocketAddress
from softhca.host.rdma_cm.identifier import Identifier, Phase
from softhca.host.rdma_cm.multicast import Membership
from softhca.host.rdma_cm.stack import Stack
from softhca.host.rdma_cm.transitions import attributes_for
from softhca.host.uverbs.qp import SERVICES
from softhca.mad.dispatch import MadError
from softhca.native import Buffer, Transfer
from softhca.scheduler import MILLISECOND, SECOND
from softhca.verbs import Event
from softhca.verbs.errors import RoutineRefusal, VerbError, check_range, invalid
from softhca.wire.cm import Reason
from softhca.wire.layout import Layout
from softhca.wire.opcodes import Service

Handler = TypeVar("Handler", bound=Callable[..., Layout | None])
COMMANDS: dict[int, tuple[type[Layout], Callable[["CmFile", Any], Layout | None]]] = {}
SHORTEST_WAIT, LONGEST_WAIT = 100 * MILLISECOND, 120 * SECOND
MAX_OPTION_SIZE = 4096
BYTE, INT = struct.Struct("B"), struct.Struct("i")
STATUS_MASK = (1 << abi.EventResponse.status.width) - 1
SPACE_SERVICES = {
    abi.PortSpace.TCP.value: Service.RC,
    abi.PortSpace.UDP.value: Service.UD,
    abi.PortSpace.IPOIB.value: Service.UD,
}


class CmFile(DeviceFile):
    def __init__(self, opener: Caller, stack: Stack) -> None:
        process = opener.process
        self.stack = stack
        self.channel = EventChannel(process.pid, process.family)
        self.space = process.memory.space
        opener.reply.add(StepKind.CHANNEL, 0)
        opener.reply.descriptors.append(self.channel.theirs.fileno())

    def close(self) -> None:
        while self.channel.identifiers:
            next(iter(self.channel.identifiers)).destroy()
        self.channel.close()

    def find(self, handle: int) -> Identifier:
        identifier = self.stack.identifiers.get(handle)
        if identifier is None:
            raise VerbError(ENOENT, f"this node has no id {handle}")
        if identifier.channel is not self.channel:
            raise invalid(f"id {handle} belongs to another event channel")
        return identifier

    def read(self, address: int, length: int) -> bytes:
        check_range("optlen", length, 1, MAX_OPTION_SIZE)
        transfer = Transfer()
        transfer.add(self.space, address, length)
        data = transfer.read()
        if transfer.error:
            raise VerbError(EFAULT, f"the value at {address:#x} cannot be read")
        return data.read(0, length)

    def write(self, caller: Caller, data: Buffer) -> None:
        self.execute(caller.process, data.read(0, data.size), caller.reply)

    def execute(self, process: Process, data: bytes, reply: ShimReply) -> None:
        self.channel.pid, self.space = process.pid, process.memory.space
        if len(data) < abi.Header.SIZE:
            raise invalid("the command has no header")
        header = abi.Header.parse(data)
        if header.command not in COMMANDS:
            self.stack.explain(f"rdma_cm command {header.command} is not supported")
            raise VerbError(EINVAL if header.command > max(Opcode) else ENOSYS, "no such command")
        layout, handler = COMMANDS[header.command]
        try:
            if len(data) < abi.Header.SIZE + layout.SIZE:
                raise invalid("the command is too short")
            if "response" in layout.FIELDS and header.out_size < abi.Number.SIZE:
                raise VerbError(ENOSPC, "the response does not fit")
            request: Any = layout.parse(data, abi.Header.SIZE)
            try:
                response = handler(self, request)
            except MadError as error:
                raise invalid(str(error)) from None
        except RoutineRefusal:
            raise
        except VerbError as error:
            self.stack.explain(f"rdma_{handler.__name__} failed: {error}")
            raise
        if response is not None:
            reply.add(StepKind.COPY, request.response, bytes(response)[: header.out_size])


def command(opcode: Opcode, request: type[Layout]) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        COMMANDS[opcode] = request, handler
        return handler

    return register


def patience(milliseconds: int) -> int:
    return min(max(milliseconds * MILLISECOND, SHORTEST_WAIT), LONGEST_WAIT)


@command(Opcode.CREATE_ID, abi.CreateId)
def create_id(file: CmFile, request: abi.CreateId) -> Layout:
    is_native = request.port_space == abi.PortSpace.IB
    service = SERVICES.get(request.qp_type) if is_native else SPACE_SERVICES.get(request.port_space)
    if service is None:
        raise invalid(f"there is no port space {request.port_space:#x} for QP type {request.qp_type}")
    identifier = Identifier(file.stack, file.channel, request.port_space, service)
    identifier.user_handle = request.user_handle
    return abi.Number(value=identifier.handle)


@command(Opcode.DESTROY_ID, abi.Question)
def destroy_id(file: CmFile, request: abi.Question) -> Layout:
    identifier = file.find(request.handle)
    identifier.destroy()
    return abi.Number(value=identifier.events_read)


@command(Opcode.MIGRATE_ID, abi.Question)
def migrate_id(file: CmFile, request: abi.Question) -> Layout:
    identifier = file.stack.identifiers.get(request.handle)
    if identifier is None or identifier.channel.family != file.channel.family:
        raise VerbError(ENOENT, f"this process has no id {request.handle}")
    identifier.migrate(file.channel)
    return abi.Number(value=identifier.events_read)


@command(Opcode.GET_EVENT, abi.GetEvent)
def get_cm_event(file: CmFile, request: abi.GetEvent) -> Layout:
    if (event := file.channel.take()) is None:
        raise RoutineRefusal(EAGAIN, "the shim waits, and asks again")
    event.owner.events_read += 1
    if event.membership is not None:
        event.membership.events_read += 1
    if event.child is not None:
        event.owner.backlog += 1
    return abi.EventResponse(
        user_handle=(event.membership or event.owner).user_handle,
        handle=(event.membership or event.child or event.owner).handle,
        kind=event.kind,
        status=event.status & STATUS_MASK,
        parameters=event.parameters,
    )


@command(Opcode.BIND, abi.Bind)
@command(Opcode.BIND_IP, abi.BindIp)
def bind_addr(file: CmFile, request: abi.Bind | abi.BindIp) -> None:
    file.find(request.handle).bind(Endpoint.parse(request.address))


@command(Opcode.LISTEN, abi.CommandWithValue)
def listen(file: CmFile, request: abi.CommandWithValue) -> None:
    file.find(request.handle).listen(request.value)


@command(Opcode.RESOLVE_ADDR, abi.ResolveAddress)
@command(Opcode.RESOLVE_IP, abi.ResolveIp)
def resolve_addr(file: CmFile, request: abi.ResolveAddress | abi.ResolveIp) -> None:
    source = Endpoint.parse(request.source) if SocketAddress.parse(request.source).family else None
    destination = Endpoint.parse(request.destination)
    file.find(request.handle).resolve_address(source, destination, patience(request.timeout_ms))


@command(Opcode.RESOLVE_ROUTE, abi.CommandWithValue)
def resolve_route(file: CmFile, request: abi.CommandWithValue) -> None:
    identifier = file.find(request.handle)
    if not request.value:
        raise invalid("timeout_ms is 0")
    identifier.resolve_route(patience(request.value))


@command(Opcode.QUERY_ROUTE, abi.Question)
def query_route(file: CmFile, request: abi.Question) -> Layout:
    """Gives at once what the three kinds of QUERY give."""
    identifier = file.find(request.handle)
    source, destination = (end[: abi.IP_ADDRESS_ROOM] for end in socket_addresses(identifier))
    response = abi.RouteResponse(source=source, destination=destination)
    if (interface := identifier.interface) is None:
        return response
    response.guid, response.port = interface.device.attributes.node_guid, interface.number
    if identifier.path is None:
        response.path = abi.UserPathRecord(sgid=identifier.sgid, dgid=identifier.dgid, pkey=interface.pkey)
    else:
        values = {name: getattr(identifier.path, name) for name in abi.UserPathRecord.FIELDS}
        response.path, response.path_count = abi.UserPathRecord(**values), 1
    return response


def socket_addresses(identifier: Identifier) -> list[bytes]:
    """The source and the destination. One that is not known yet is empty."""
    return [b"" if end is None else bytes(end) for end in (identifier.local_address, identifier.destination)]


@command(Opcode.QUERY, abi.Question)
def query(file: CmFile, request: abi.Question) -> Layout:
    identifier = file.find(request.handle)
    if request.value > max(abi.Query):
        raise VerbError(ENOSYS, f"there is no query {request.value}")
    if request.value == abi.Query.PATH:
        if identifier.path is None:
            return abi.PathResponse()
        return abi.PathResponse(count=1, path=abi.PathData(flags=abi.PRIMARY_PATH, record=identifier.path))
    if request.value == abi.Query.GID:
        source, destination = (bytes(Endpoint.of_service(gid)) for gid in (identifier.sgid, identifier.dgid))
    else:
        source, destination = socket_addresses(identifier)
    response = abi.AddressResponse(source=source, destination=destination)
    response.source_size, response.destination_size = len(source), len(destination)
    if (interface := identifier.interface) is not None:
        response.guid, response.port = interface.device.attributes.node_guid, interface.number
        response.pkey = interface.pkey
    return response


@command(Opcode.INIT_QP_ATTR, abi.Question)
def init_qp_attr(file: CmFile, request: abi.Question) -> Layout:
    return attributes_for(file.find(request.handle), request.value)


@command(Opcode.CONNECT, abi.Connect)
def connect(file: CmFile, request: abi.Connect) -> None:
    file.find(request.handle).connect(request.parameters)


@command(Opcode.ACCEPT, abi.Accept)
def accept(file: CmFile, request: abi.Accept) -> None:
    identifier = file.find(request.handle)
    identifier.require_dialogue().accept(request.parameters)
    if request.parameters.is_valid:
        identifier.user_handle = request.user_handle


@command(Opcode.REJECT, abi.Reject)
def reject(file: CmFile, request: abi.Reject) -> None:
    if (reason := request.reason or Reason.CONSUMER) not in (Reason.CONSUMER, Reason.VENDOR_OPTION):
        raise invalid(f"a program cannot give reason {reason}")
    data = request.private_data[: request.private_data_size]
    file.find(request.handle).require_dialogue().reject(reason, data)


@command(Opcode.DISCONNECT, abi.Command)
def disconnect(file: CmFile, request: abi.Command) -> None:
    """Programs call it on whatever they clean up, so a refusal is not worth a line."""
    dialogue = file.find(request.handle).dialogue
    if dialogue is None:
        raise RoutineRefusal(EINVAL, "the id was never connected")
    if dialogue.identifier.service is not Service.UD:
        dialogue.connection.disconnect()


@command(Opcode.NOTIFY, abi.CommandWithValue)
def notify(file: CmFile, request: abi.CommandWithValue) -> None:
    connection = file.find(request.handle).require_dialogue().connection
    check_range("the event", request.value, Event.COMM_EST.value, Event.COMM_EST.value)
    if connection.state is State.ESTABLISHED:
        raise RoutineRefusal(EISCONN, "the RTU was first")
    connection.require("be established", State.REP_SENT)
    connection.notice_traffic()


def option_value(data: bytes, kind: struct.Struct) -> int:
    check_range("optlen", len(data), kind.size, kind.size)
    return int(kind.unpack(data)[0])


@command(Opcode.SET_OPTION, abi.SetOption)
def set_option(file: CmFile, request: abi.SetOption) -> None:
    identifier, data = file.find(request.handle), file.read(request.address, request.length)
    match request.level, request.name:
        case Option.TOS:
            identifier.tos = option_value(data, BYTE)
        case Option.ACK_TIMEOUT:
            if identifier.service is not Service.RC:
                raise invalid(f"only an RC id has an ACK timeout, and this one is {identifier.service.name}")
            identifier.ack_timeout = option_value(data, BYTE)
        case Option.REUSE_ADDRESS:
            identifier.set_reuse_address(bool(option_value(data, INT)))
        case Option.ONE_FAMILY:
            identifier.require(Phase.IDLE, Phase.BOUND)
            identifier.keeps_to_family = bool(option_value(data, INT))
        case Option.PATH:
            if len(data) % abi.PathData.SIZE:
                raise invalid(f"optlen is {len(data)}, expected a multiple of {abi.PathData.SIZE}")
            paths = (abi.PathData.parse(data, start) for start in range(0, len(data), abi.PathData.SIZE))
            if (primary := next((one for one in paths if one.flags == abi.PRIMARY_PATH), None)) is None:
                raise invalid("none of the paths is a primary one for both directions")
            identifier.set_path(primary.record)
        case _:
            raise VerbError(ENOSYS, f"there is no option {request.name} at level {request.level}")


@command(Opcode.JOIN_MULTICAST, abi.Join)
@command(Opcode.JOIN_IP_MULTICAST, abi.JoinIp)
def join_multicast(file: CmFile, request: abi.Join | abi.JoinIp) -> Layout:
    flags = request.flags if isinstance(request, abi.Join) else abi.JoinFlag.FULL_MEMBER
    check_range("join_flags", flags, min(abi.JoinFlag).value, max(abi.JoinFlag).value)
    identifier, group = file.find(request.handle), Endpoint.parse(request.address)
    identifier.require(Phase.BOUND, Phase.ADDRESS_RESOLVED)
    if identifier.service is not Service.UD:
        raise invalid("only an id of a datagram port space can join a group")
    is_send_only = flags == abi.JoinFlag.SEND_ONLY_FULL_MEMBER
    return abi.Number(value=Membership(identifier, request.user_handle, group, is_send_only).handle)


@command(Opcode.LEAVE_MULTICAST, abi.Question)
def leave_multicast(file: CmFile, request: abi.Question) -> Layout:
    for identifier in file.channel.identifiers:
        if (membership := identifier.memberships.get(request.handle)) is not None:
            membership.destroy()
            return abi.Number(value=membership.events_read)
    raise VerbError(ENOENT, f"this event channel has no membership {request.handle}")
