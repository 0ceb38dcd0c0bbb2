"""Takes a command apart, runs its handler, and tells the shim where the response goes.

A command is a header, the request of the core (the part of Linux that all drivers share), and then the
request of the provider (the user-space half of the driver). The response has the same two parts. It is
stored at an address that the command gives.
"""

from errno import EINVAL, ENOSPC, EOPNOTSUPP
from typing import Any

from softhca.host.device_file import Caller
from softhca.host.protocol import StepKind
from softhca.host.uverbs import device, memory, qp, queues, xrc  # noqa: F401 (they fill COMMANDS)
from softhca.host.uverbs.abi import ExtendedHeader, ResponseAddress, UverbsHeader
from softhca.host.uverbs.process import CallingProcess
from softhca.host.uverbs.resources import FileResources
from softhca.host.uverbs.table import COMMANDS, UverbsCall, UverbsLayouts
from softhca.support.command_table import CommandRow
from softhca.support.shortages import cause_of
from softhca.verbs.commands import EXTENDED, UverbsOpcode
from softhca.verbs.errors import InlineLimitError, RoutineRefusal, VerbError, invalid
from softhca.verbs.user import UserCall

# A header counts lengths in words, whose size depends on the command's form.
CLASSIC_WORD = 4
EXTENDED_WORD = 8


class ParsedCommand:
    """The two requests of a command, and the place and room for its two responses."""

    def __init__(self, header: UverbsHeader, layouts: UverbsLayouts, data: bytes) -> None:
        body = data[UverbsHeader.SIZE :]
        self.address = 0
        if header.command & EXTENDED:
            extended = ExtendedHeader.parse(body)
            body, self.address = body[ExtendedHeader.SIZE :], extended.response
            core_size = header.in_words * EXTENDED_WORD
            self.core_room = header.out_words * EXTENDED_WORD
            self.provider_room = extended.provider_out_words * EXTENDED_WORD
        else:
            if layouts.response is not None:
                body, self.address = body[ResponseAddress.SIZE :], ResponseAddress.parse(body).response
            core_size = layouts.request.SIZE
            self.core_room = min(header.out_words * CLASSIC_WORD, layouts.shortest_response)
            self.provider_room = header.out_words * CLASSIC_WORD - self.core_room
        if self.core_room < layouts.shortest_response:
            raise VerbError(ENOSPC, "the response does not fit")
        self.request = layouts.request.parse(body[:core_size])
        self.provider_request = body[core_size:]


def execute(resources: FileResources, caller: Caller, data: bytes) -> None:
    if len(data) < UverbsHeader.SIZE:
        raise invalid("the command has no header")
    header = UverbsHeader.parse(data)
    row = COMMANDS.get(header.command)
    user = UserCall(CallingProcess(resources, caller), resources.context)
    call = UverbsCall(resources.device, resources, caller, user)
    try:
        if row is None or not call.device.user_interface.command_mask >> (header.command & ~EXTENDED) & 1:
            raise VerbError(EOPNOTSUPP, "this device does not support it")
        run_handler(call, header, row, data)
    except RoutineRefusal:
        raise
    except VerbError as error:
        verb = f"verbs command {header.command:#x}" if row is None else f"ibv_{row.handler.__name__}"
        subject = "" if call.subject is None else f"{call.subject}: "
        if isinstance(error, InlineLimitError):
            resources.inline_search.on_refusal(f"{verb} failed: {error}")
        else:
            resources.inline_search.release()
            resources.explain(f"{subject}{verb} failed: {error}")
        raise
    resources.inline_search.on_command(header.command)


def run_handler(call: UverbsCall, header: UverbsHeader, row: CommandRow[UverbsLayouts], data: bytes) -> None:
    try:
        parsed = ParsedCommand(header, row.details, data)
    except ValueError as error:
        raise VerbError(ENOSPC, f"the command is too short: {error}") from None
    if (call.resources.context is None) != (header.command == UverbsOpcode.GET_CONTEXT):
        raise invalid("a device takes GET_CONTEXT once, before any other command")
    call.user.request = parsed.provider_request
    response: Any = None if row.details.response is None else row.details.response()
    try:
        row.handler(call, parsed.request, response)
    except OSError as error:
        raise VerbError(error.errno or EINVAL, f"in the fabric's daemon, {cause_of(error)}") from None
    reply = call.caller.reply
    if response is not None:
        provider_response = call.user.response[: parsed.provider_room]
        if header.command & EXTENDED:
            response.response_length = min(response.SIZE, parsed.core_room)
        reply.add(StepKind.COPY, parsed.address, bytes(response)[: parsed.core_room])
        reply.add(StepKind.COPY, parsed.address + parsed.core_room, provider_response)
    for address, extra in call.user.copies:
        reply.add(StepKind.COPY, address, extra)
    if call.event_file is not None:
        call.caller.install(call.event_file, call.event_file.reader, parsed.address)
