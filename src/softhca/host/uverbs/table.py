"""The table of commands, and what each handler is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from softhca.host.events import EventChannel, EventSource
from softhca.host.protocol import Reply
from softhca.host.uverbs.caller import Caller
from softhca.host.uverbs.file import VerbsFile
from softhca.verbs.commands import Opcode
from softhca.verbs.user import UserCall
from softhca.wire.layout import Layout

Handler = TypeVar("Handler", bound=Callable[..., None])


@dataclass
class Call:
    file: VerbsFile
    caller: Caller
    user: UserCall
    reply: Reply
    subject: object = None
    """The object that the command is about, for the explanation if it fails."""
    channel: EventChannel | None = None
    """A new channel, whose descriptor goes into the first field of the response."""


@dataclass(frozen=True)
class Command:
    verb: str
    request: type[Layout]
    response: type[Layout] | None
    handler: Callable[[Call, Any, Any], None]


COMMANDS: dict[int, Command] = {}


def command(
    opcode: Opcode, request: type[Layout], response: type[Layout] | None = None
) -> Callable[[Handler], Handler]:
    """Registers `handler(call, request, response)`. It fills in the response, or raises VerbError."""

    def register(handler: Handler) -> Handler:
        COMMANDS[opcode] = Command(f"ibv_{handler.__name__}", request, response, handler)
        return handler

    return register


def events_read(source: EventSource | None) -> int:
    return 0 if source is None else source.finish()
