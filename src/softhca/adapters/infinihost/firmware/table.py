"""The table of commands, and what each handler is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, TypeVar

from softhca.adapters.bus import BusError
from softhca.adapters.infinihost.formats.commands import CommandStatus, HcrOpcode
from softhca.adapters.infinihost.formats.registers import Hcr
from softhca.adapters.pci import PciCommand
from softhca.native import Buffer
from softhca.wire.layout import Layout

if TYPE_CHECKING:
    from softhca.adapters.infinihost.card import Card

L = TypeVar("L", bound=Layout)


class Stage(IntEnum):
    BOOT = 0
    FIRMWARE_RUNS = 1
    INITIALISED = 2


ANY_STAGE = tuple(Stage)
WITH_FIRMWARE = (Stage.FIRMWARE_RUNS, Stage.INITIALISED)


class CommandError(Exception):
    def __init__(self, status: CommandStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def require(condition: object, reason: str, status: CommandStatus = CommandStatus.BAD_PARAM) -> None:
    if not condition:
        raise CommandError(status, reason)


class HcrRequest:
    def __init__(self, card: Card, hcr: Hcr) -> None:
        self.card = card
        self.opcode = hcr.opcode
        self.op_modifier = hcr.op_modifier
        self.modifier = hcr.in_modifier
        self.in_param = hcr.in_param
        self.out_param = hcr.out_param
        """A mailbox's address. A command with an immediate result replaces it."""

    def mailbox(self, address: int, size: int) -> Buffer:
        if not self.card.config.command & PciCommand.BUS_MASTER:
            raise BusError("the card is not a bus master")
        return self.card.bus.view(address, size)

    def read(self, layout: type[L], offset: int = 0) -> L:
        """A private copy, since the driver can change its mailbox at any time."""
        value = layout.parse(self.mailbox(self.in_param, offset + layout.SIZE).read(offset, layout.SIZE))
        self.card.trace("  in", value)
        return value

    def reply(self, value: Buffer) -> None:
        self.mailbox(self.out_param, value.size).write(0, value)
        if isinstance(value, Layout):
            self.card.trace("  out", value)


Handler = Callable[["Card", HcrRequest], None]


@dataclass(frozen=True)
class Command:
    handler: Handler
    stages: tuple[Stage, ...]
    memfree: bool | None


COMMANDS: dict[int, Command] = {}


def command(
    *opcodes: HcrOpcode, stages: tuple[Stage, ...] = (Stage.INITIALISED,), memfree: bool | None = None
) -> Callable[[Handler], Handler]:
    """`memfree` says in which mode the command exists, if not in both."""

    def register(handler: Handler) -> Handler:
        COMMANDS.update(dict.fromkeys(opcodes, Command(handler, stages, memfree)))
        return handler

    return register
