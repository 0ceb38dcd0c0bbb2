"""Takes a command apart, runs its handler, and tells the shim where the response goes."""

from errno import EINVAL, ENOSPC, EOPNOTSUPP
from importlib import import_module

from softhca.host.protocol import Reply, StepKind
from softhca.host.uverbs.abi import ExtendedHeader, Header, ResponseAddress
from softhca.host.uverbs.caller import Caller
from softhca.host.uverbs.table import COMMANDS, Call, Command
from softhca.support.shortages import cause_of
from softhca.verbs.commands import EXTENDED, Opcode
from softhca.verbs.errors import RoutineRefusal, VerbError, invalid
from softhca.verbs.user import UserCall

CLASSIC_WORD = 4
EXTENDED_WORD = 8

for handlers in ("device", "memory", "queues", "qp"):
    import_module(f"softhca.host.uverbs.{handlers}")


class Frame:
    """A command's parts. Both request and response are the core's structure, then the provider's."""

    def __init__(self, header: Header, command: Command, data: bytes) -> None:
        body = data[Header.SIZE :]
        response_size = 0 if command.response is None else command.response.SIZE
        self.address = 0
        if header.command & EXTENDED:
            extended = ExtendedHeader.parse(body)
            body, self.address = body[ExtendedHeader.SIZE :], extended.response
            core_size = header.in_words * EXTENDED_WORD
            self.core_room = header.out_words * EXTENDED_WORD
            self.provider_room = extended.provider_out_words * EXTENDED_WORD
        else:
            if command.response is not None:
                body, self.address = body[ResponseAddress.SIZE :], ResponseAddress.parse(body).response
            core_size = command.request.SIZE
            self.core_room = min(header.out_words * CLASSIC_WORD, response_size)
            self.provider_room = header.out_words * CLASSIC_WORD - self.core_room
        if self.core_room < response_size:
            raise VerbError(ENOSPC, "the response does not fit")
        self.request = command.request.parse(body[:core_size])
        self.provider_request = body[core_size:]


def run(call: Call, header: Header, command: Command, data: bytes) -> None:
    try:
        frame = Frame(header, command, data)
    except ValueError as error:
        raise VerbError(ENOSPC, f"the command is too short: {error}") from None
    if (call.file.context is None) != (header.command == Opcode.GET_CONTEXT):
        raise invalid("a device takes GET_CONTEXT once, before any other command")
    call.user.request = frame.provider_request
    response = None if command.response is None else command.response()
    try:
        command.handler(call, frame.request, response)
    except OSError as error:
        raise VerbError(error.errno or EINVAL, f"in the fabric's daemon, {cause_of(error)}") from None
    if response is not None:
        call.reply.add(StepKind.COPY, frame.address, bytes(response))
        call.reply.add(
            StepKind.COPY, frame.address + frame.core_room, call.user.response[: frame.provider_room]
        )
    for address, extra in call.user.copies:
        call.reply.add(StepKind.COPY, address, extra)
    if call.channel is not None:
        call.caller.newest_channel = call.channel
        call.reply.give(call.channel.reader, frame.address)


def execute(caller: Caller, data: bytes, reply: Reply) -> None:
    file = caller.file
    if len(data) < Header.SIZE:
        raise invalid("the command has no header")
    header = Header.parse(data)
    command = COMMANDS.get(header.command)
    call = Call(file, caller, UserCall(caller, file.context), reply)
    try:
        if command is None or not file.device.user_interface.command_mask >> (header.command & ~EXTENDED) & 1:
            raise VerbError(EOPNOTSUPP, "this device does not support it")
        run(call, header, command, data)
    except RoutineRefusal:
        raise
    except VerbError as error:
        verb = f"verbs command {header.command:#x}" if command is None else command.verb
        subject = "" if call.subject is None else f"{call.subject}: "
        file.host.explain(f"{file.device.name}: {subject}{verb} failed: {error}")
        raise
