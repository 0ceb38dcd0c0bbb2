"""An open /dev/infiniband/rdma_cm. Each one is an event channel, and each `write` to it is one command."""

from errno import EINVAL, ENOSPC, ENOSYS
from typing import Any

from softhca.host.device_file import Caller, DeviceFile
from softhca.host.protocol import StepKind
from softhca.host.rdma_cm.abi import NumberResponse, UcmHeader, UcmOpcode
from softhca.host.rdma_cm.channel import RdmaEventChannel
from softhca.host.rdma_cm.cm_id import RdmaCmId
from softhca.host.rdma_cm.commands import COMMANDS, UcmCall
from softhca.host.rdma_cm.stack import RdmaCmStack
from softhca.mad.dispatch import MadError
from softhca.native import Buffer
from softhca.support.command_table import CommandRow
from softhca.verbs.errors import RoutineRefusal, VerbError, invalid
from softhca.wire.layout import Layout


class RdmaCmFile(DeviceFile):
    def __init__(self, opener: Caller, stack: RdmaCmStack) -> None:
        self.stack = stack
        self.channel: RdmaEventChannel[RdmaCmId] = RdmaEventChannel(
            stack.scheduler, opener.process.pid, opener.process.family
        )
        opener.reply.add(StepKind.CHANNEL, UcmOpcode.GET_EVENT)
        opener.reply.descriptors.append(self.channel.programs_end.fileno())

    def close(self) -> None:
        for cm_id in list(self.channel.ids):
            if cm_id in self.channel.ids:  # A listener takes the ids of its unread requests with it.
                self.stack.destroy_id(cm_id)
        self.channel.close()

    def write(self, caller: Caller, data: Buffer) -> None:
        self.channel.pid = caller.process.pid
        command = data.read(0, data.size)
        if len(command) < UcmHeader.SIZE:
            raise invalid("the command has no header")
        header = UcmHeader.parse(command)
        if (row := COMMANDS.get(header.command)) is None:
            self.stack.explain(f"rdma_cm command {header.command} is not supported")
            raise VerbError(EINVAL if header.command > max(UcmOpcode) else ENOSYS, "no such command")
        try:
            self.execute(caller, row, command[UcmHeader.SIZE :], header.out_size)
        except RoutineRefusal:
            raise
        except VerbError as error:
            self.stack.explain(f"rdma_{row.handler.__name__} failed: {error}")
            raise

    def execute(self, caller: Caller, row: CommandRow[type[Layout]], body: bytes, out_size: int) -> None:
        layout = row.details
        if len(body) < layout.SIZE:
            raise invalid("the command is too short")
        if "response" in layout.FIELDS and out_size < NumberResponse.SIZE:
            raise VerbError(ENOSPC, "the response does not fit")
        request: Any = layout.parse(body)
        try:
            response = row.handler(
                UcmCall(self.stack, self.channel, caller.process, caller.can_pause), request
            )
        except MadError as error:  # The communication manager refuses this in the connection's state.
            raise invalid(str(error)) from None
        if response is not None:
            caller.reply.add(StepKind.COPY, request.response, bytes(response)[:out_size])
