"""The table of device operations, as abstract classes, with the checks that are the same for every adapter.

A driver subclasses Device and each kind of object. It implements the methods that begin with an underscore,
and may take their arguments as checked.

This package is all that host/ knows of a device. So it also offers the types of the lower rooms that
appear in the arguments and results of verbs.
"""

from softhca.fabric.counters import Counters
from softhca.fabric.port import MAX_MTU, NO_GID
from softhca.fabric.port_states import PhysicalState, PortState
from softhca.fabric.rates import Speed, describe_rate
from softhca.transport.attributes import ATTRIBUTE_NAMES, AddressVector, AlternatePath, QpAttributes
from softhca.transport.codes import (
    Access,
    CompletionFlags,
    Event,
    MigrationState,
    QpState,
    Status,
    WorkOpcode,
)
from softhca.transport.windows import WindowType
from softhca.transport.work import Completion

__all__ = [
    "ATTRIBUTE_NAMES",
    "MAX_MTU",
    "NO_GID",
    "Access",
    "AddressVector",
    "AlternatePath",
    "Completion",
    "CompletionFlags",
    "Counters",
    "Event",
    "MigrationState",
    "PhysicalState",
    "PortState",
    "QpAttributes",
    "QpState",
    "Speed",
    "Status",
    "WindowType",
    "WorkOpcode",
    "describe_rate",
]
