"""How a firmware command fails."""

from softhca.adapters.infinihost.formats.commands import CommandStatus


class CommandError(Exception):
    """The driver gets `status` in the command register. The text is the reason, which the user is told."""

    def __init__(self, status: CommandStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def require(condition: object, reason: str, status: CommandStatus = CommandStatus.BAD_PARAM) -> None:
    if not condition:
        raise CommandError(status, reason)
