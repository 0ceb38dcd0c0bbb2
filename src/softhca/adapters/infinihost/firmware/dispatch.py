"""Executes what a driver has written into the command register."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from softhca.adapters.bus import BusError
from softhca.adapters.infinihost.firmware.table import COMMANDS, CommandError, HcrRequest, require
from softhca.adapters.infinihost.formats.commands import CommandStatus, HcrOpcode
from softhca.adapters.infinihost.formats.entries import CommandEqe, EventType
from softhca.adapters.infinihost.formats.registers import Hcr

if TYPE_CHECKING:
    from softhca.adapters.infinihost.card import Card

# Every driver gets these in the normal course of things.
UNREMARKABLE = (CommandStatus.LAM_NOT_PRESENT, CommandStatus.BAD_PKT)

for handlers in ("system", "memory", "queues", "qp", "ports"):
    import_module(f"softhca.adapters.infinihost.firmware.{handlers}")


def run(card: Card, request: HcrRequest) -> None:
    command = COMMANDS.get(request.opcode)
    if command is None or command.memfree not in (None, card.profile.is_memfree):
        raise CommandError(CommandStatus.BAD_OP, "the card has no such command in this mode")
    expected = " or ".join(stage.name for stage in command.stages)
    reason = f"it needs the stage {expected}, and the card is at {card.stage.name}"
    require(card.stage in command.stages, reason, CommandStatus.BAD_SYS_STATE)
    try:
        command.handler(card, request)
    except BusError as error:
        raise CommandError(CommandStatus.INTERNAL_ERR, str(error)) from None


def execute(card: Card, hcr: Hcr) -> None:
    name = HcrOpcode(hcr.opcode).name if hcr.opcode in COMMANDS else f"{hcr.opcode:#x}"
    card.trace(f"command {name}", hcr)
    request, status = HcrRequest(card, hcr), CommandStatus.OK
    try:
        run(card, request)
    except CommandError as error:
        status = error.status
        if status not in UNREMARKABLE:
            card.explain(f"command {name} failed with {status.name}: {error}")
    card.trace(f"  status {status.name}")
    hcr.status, hcr.out_param, hcr.go = status, request.out_param, 0
    if hcr.by_event:
        card.events.post(
            CommandEqe(kind=EventType.COMMAND, token=hcr.token, status=status, out_param=hcr.out_param)
        )
