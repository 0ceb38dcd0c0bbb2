"""The table of the firmware's commands, what each handler is given, and how it fails."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, IntEnum
from errno import EREMOTEIO
from typing import NamedTuple, TypeVar

from softhca.adapters.connectx.context import DynamicUar
from softhca.adapters.connectx.device import ConnectXDevice
from softhca.support.command_table import CommandTable, Handler
from softhca.verbs.errors import VerbError
from softhca.verbs.methods import MethodCall
from softhca.verbs.objects import Resource
from softhca.wire.layout import Layout

R = TypeVar("R", bound=Resource)


class DevxStatus(IntEnum):
    BAD_OP = 0x02
    BAD_PARAM = 0x03
    BAD_RESOURCE = 0x05
    EXCEEDS_LIMIT = 0x08
    BAD_QP_STATE = 0x10
    BAD_INPUT_LENGTH = 0x50


class DevxError(VerbError):
    """The firmware refuses a command. Linux has one errno for that, and the status is in the output."""

    def __init__(self, status: DevxStatus, reason: str) -> None:
        super().__init__(EREMOTEIO, reason)
        self.status = status


class DevxFunction(Enum):
    """The function of libmlx5 through which a command must come."""

    GENERAL = "mlx5dv_devx_general_cmd"
    CREATE = "mlx5dv_devx_obj_create"
    MODIFY = "mlx5dv_devx_obj_modify"
    QUERY = "mlx5dv_devx_obj_query"


class DevxDetails(NamedTuple):
    function: DevxFunction
    request: type[Layout]
    needs_devx: bool
    """If not, any program may give the command. The provider itself asks for capabilities in this way."""


@dataclass
class DevxCall:
    method: MethodCall
    device: ConnectXDevice
    rest: bytes
    """The part of the input that follows the command's layout."""

    def find(self, kind: type[R], field: str, number: int) -> R:
        """A command can name only the objects of its own context."""
        for resource in self.method.objects_of(kind):
            if getattr(resource, "number", None) == number:
                return resource
        raise DevxError(
            DevxStatus.BAD_RESOURCE, f"{field} is {number:#x}, and this context has no such {kind.KIND}"
        )

    def check_uar(self, page_id: int) -> None:
        if not any(uar.page == page_id for uar in self.method.objects_of(DynamicUar)):
            raise DevxError(
                DevxStatus.BAD_RESOURCE, f"uar_page is {page_id:#x}, and this context has no such UAR"
            )


COMMANDS = CommandTable[DevxDetails]()


def command(
    function: DevxFunction, request: type[Layout], *opcodes: int, needs_devx: bool = True
) -> Callable[[Handler], Handler]:
    """A decorator for `handler(call, request)`. A command on an object gets that as a third argument.

    The handler returns the new object if it creates one, and otherwise its output, if it has any. A VerbError
    of the verbs' own checks becomes the status BAD_PARAM, or EXCEEDS_LIMIT for ENOMEM.
    """
    return COMMANDS.handles(DevxDetails(function, request, needs_devx), *opcodes)


def refuse_features(context: Layout, *fields: str) -> None:
    """Each of these fields asks for something that this adapter lacks, unless it is 0."""
    for field in fields:
        if value := getattr(context, field):
            raise DevxError(DevxStatus.BAD_PARAM, f"{field} is {value}, and this adapter supports only 0")
