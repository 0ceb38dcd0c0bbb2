"""The table of commands, and what each handler is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from softhca.host.device_file import Caller
from softhca.host.events import EventFile
from softhca.host.unacknowledged import AcknowledgementWait, LibraryStructure
from softhca.host.uverbs.resources import FileResources
from softhca.support.command_table import CommandTable, Handler
from softhca.verbs.commands import UverbsOpcode
from softhca.verbs.device import Device
from softhca.verbs.user import UserCall
from softhca.wire.layout import Layout


@dataclass
class UverbsCall:
    """One command while it is being served."""

    device: Device
    resources: FileResources
    caller: Caller
    user: UserCall
    """The part of the command that is for the driver alone."""
    subject: object = None
    """The object that the command is about, for the explanation if it fails."""
    event_file: EventFile | None = None
    """A new event file, whose descriptor goes into the first field of the response."""

    def watch_destroy(
        self, name: str, structure: LibraryStructure, address: int, events_read: tuple[int, ...]
    ) -> None:
        """After this command, libibverbs waits until the events that were read are acknowledged."""
        AcknowledgementWait(
            self.caller.process,
            lambda text: self.resources.explain(f"{name}: {text}"),
            structure,
            address,
            events_read,
        ).watch()


class UverbsLayouts(NamedTuple):
    request: type[Layout]
    response: type[Layout] | None
    shortest_response: int


def shortest(response: type[Layout] | None) -> int:
    """An older library has no room for what follows `response_length` in an extended response."""
    if response is None:
        return 0
    length = response.FIELDS.get("response_length")
    return response.SIZE if length is None else length.offset + length.size


COMMANDS = CommandTable[UverbsLayouts]()


def command(
    opcode: UverbsOpcode, request: type[Layout], response: type[Layout] | None = None
) -> Callable[[Handler], Handler]:
    """Registers `handler(call, request, response)`, which fills in the response, or raises VerbError.

    A handler is named like its function in libibverbs, without "ibv_", because explanations show that name.
    """
    return COMMANDS.handles(UverbsLayouts(request, response, shortest(response)), opcode)
