"""The table of commands, and what each handler is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from softhca.adapters.bus import BusError
from softhca.adapters.infinihost.core import CardCore, Stage
from softhca.adapters.infinihost.formats.commands import HcrOpcode
from softhca.adapters.infinihost.formats.registers import Hcr
from softhca.native import Buffer
from softhca.support.command_table import CommandTable
from softhca.verbs.pci import PciCommand
from softhca.wire.layout import Layout

L = TypeVar("L", bound=Layout)


ANY_STAGE = tuple(Stage)
WITH_FIRMWARE = (Stage.FIRMWARE_RUNS, Stage.INITIALISED)


class HcrRequest:
    """The arguments of one command, and access to its mailboxes."""

    def __init__(self, card: CardCore, hcr: Hcr) -> None:
        self.card = card
        self.opcode = hcr.opcode
        self.op_modifier = hcr.op_modifier
        self.modifier = hcr.in_modifier
        self.in_param = hcr.in_param
        self.out_param = hcr.out_param
        """The output mailbox's address. A command with an immediate result stores that here instead."""

    def mailbox(self, address: int, size: int) -> Buffer:
        if not self.card.config.command & PciCommand.BUS_MASTER:
            raise BusError("the card is not a bus master")
        return self.card.bus.view(address, size)

    def read(self, layout: type[L], offset: int = 0) -> L:
        """Returns a copy of the input mailbox, since the driver can change the original at any time."""
        value = layout.parse(self.mailbox(self.in_param, offset + layout.SIZE).read(offset, layout.SIZE))
        self.card.trace("  in", value)
        return value

    def reply(self, value: Buffer) -> None:
        self.mailbox(self.out_param, value.size).write(0, value)
        if isinstance(value, Layout):
            self.card.trace("  out", value)


@dataclass(frozen=True)
class Availability:
    """When a command may be given. `memfree` names the only mode that has it, or is None if both do."""

    stages: tuple[Stage, ...]
    memfree: bool | None


FirmwareHandler = Callable[[CardCore, HcrRequest], None]
COMMANDS: CommandTable[Availability] = CommandTable()


def command(
    *opcodes: HcrOpcode, stages: tuple[Stage, ...] = (Stage.INITIALISED,), memfree: bool | None = None
) -> Callable[[FirmwareHandler], FirmwareHandler]:
    return COMMANDS.handles(Availability(stages, memfree), *opcodes)
