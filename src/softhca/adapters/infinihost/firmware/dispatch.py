"""Executes the command that a driver has written into the command register. The modules with the commands are
imported only so that they enter their functions into `COMMANDS`.
"""

from softhca.adapters.bus import BusError
from softhca.adapters.infinihost.core import CardCore
from softhca.adapters.infinihost.errors import CommandError, require
from softhca.adapters.infinihost.firmware import memory, ports, qp, queues, system  # noqa: F401
from softhca.adapters.infinihost.firmware.command import COMMANDS, HcrRequest
from softhca.adapters.infinihost.formats.commands import CommandStatus, HcrOpcode
from softhca.adapters.infinihost.formats.entries import CommandEqe, EventType
from softhca.adapters.infinihost.formats.registers import Hcr

# A correct driver gets these statuses too, so they are not explained to the user.
ROUTINE_FAILURES = (CommandStatus.LAM_NOT_PRESENT, CommandStatus.BAD_PKT)


def run(card: CardCore, request: HcrRequest) -> None:
    row = COMMANDS.get(request.opcode)
    if row is None or row.details.memfree not in (None, card.profile.is_memfree):
        raise CommandError(CommandStatus.BAD_OP, "the card has no such command in this mode")
    expected = " or ".join(stage.name for stage in row.details.stages)
    reason = f"it needs the stage {expected}, and the card is at {card.stage.name}"
    require(card.stage in row.details.stages, reason, CommandStatus.BAD_SYS_STATE)
    try:
        row.handler(card, request)
    except BusError as error:
        raise CommandError(CommandStatus.INTERNAL_ERR, str(error)) from None


def execute(card: CardCore, hcr: Hcr) -> None:
    name = HcrOpcode(hcr.opcode).name if hcr.opcode in COMMANDS else f"{hcr.opcode:#x}"
    card.trace(f"command {name}", hcr)
    request, status = HcrRequest(card, hcr), CommandStatus.OK
    try:
        run(card, request)
    except CommandError as error:
        status = error.status
        if status not in ROUTINE_FAILURES:
            card.explain(f"command {name} failed with {status.name}: {error}")
    card.trace(f"  status {status.name}")
    hcr.status, hcr.out_param, hcr.go = status, request.out_param, 0
    if hcr.by_event:
        card.events.post(
            CommandEqe(kind=EventType.COMMAND, token=hcr.token, status=status, out_param=hcr.out_param)
        )
