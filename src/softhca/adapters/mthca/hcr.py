"""Gives commands to the card through its command register, the HCR.

The driver writes the opcode and the parameters into the register, with the `go` bit set. The card clears that
bit when it has finished, and leaves a status. A parameter or a result that is too large for the register lies
in a mailbox: a page of host memory whose bus address is in the register.
"""

import errno
from typing import TypeVar

from softhca.adapters.infinihost.formats.commands import MAILBOX_SIZE, CommandStatus, HcrOpcode
from softhca.adapters.infinihost.formats.registers import CONTROL_BAR, HCR, POLLING_TOKEN, Hcr
from softhca.adapters.pci import PciFunction
from softhca.native import Buffer
from softhca.verbs.errors import VerbError
from softhca.wire.layout import Layout

L = TypeVar("L", bound=Layout)
ERRNOS = {
    CommandStatus.INTERNAL_ERR: errno.EIO,
    CommandStatus.BAD_OP: errno.EPERM,
    CommandStatus.BAD_SYS_STATE: errno.ENXIO,
    CommandStatus.RESOURCE_BUSY: errno.EBUSY,
    CommandStatus.EXCEED_LIM: errno.ENOMEM,
}


class CommandFailed(VerbError):
    def __init__(self, opcode: HcrOpcode, status: CommandStatus) -> None:
        super().__init__(
            ERRNOS.get(status, errno.EINVAL), f"the card answered {opcode.name} with {status.name}"
        )
        self.status = status


class HcrCommands:
    """It reads the status right after the write, since this card has always finished by then."""

    def __init__(self, pci: PciFunction) -> None:
        self.pci = pci
        self.mailboxes = pci.bus.allocate(2 * MAILBOX_SIZE)
        self.inbox = pci.bus.view(self.mailboxes.start, MAILBOX_SIZE)
        self.outbox = pci.bus.view(self.mailboxes.start + MAILBOX_SIZE, MAILBOX_SIZE)

    def run(
        self, opcode: HcrOpcode, modifier: int = 0, given: Buffer | bytes | int = 0, op_modifier: int = 0
    ) -> int:
        """`given` is an immediate parameter, or goes into a mailbox. Returns the immediate result."""
        if not isinstance(given, int):
            self.inbox.write(0, given)
            given = self.mailboxes.start
        hcr = Hcr(opcode=opcode, op_modifier=op_modifier, in_modifier=modifier, in_param=given)
        hcr.out_param, hcr.token, hcr.go = self.mailboxes.start + MAILBOX_SIZE, POLLING_TOKEN, 1
        self.pci.write(CONTROL_BAR, HCR, bytes(hcr))
        hcr = Hcr.parse(self.pci.read(CONTROL_BAR, HCR, Hcr.SIZE))
        if hcr.go:
            raise VerbError(errno.EIO, f"the card does not answer {opcode.name}")
        if hcr.status:
            raise CommandFailed(opcode, CommandStatus(hcr.status))
        return hcr.out_param

    def query(
        self,
        reply: type[L],
        opcode: HcrOpcode,
        modifier: int = 0,
        given: Buffer | int = 0,
        op_modifier: int = 0,
    ) -> L:
        """Runs a command, and returns what the card has written into the output mailbox."""
        self.run(opcode, modifier, given, op_modifier)
        return reply.parse(self.outbox.read(0, reply.SIZE))
