"""The verbs: the operations through which software uses an RDMA device (IBA chapters 10 and 11).

A program sends no packet itself. It asks the device for a few kinds of object, posts work requests to queues,
and the device carries them out, moving data straight between the memory of two programs. The objects are:

- A protection domain (PD) groups the objects that may be used together.
- A memory region (MR) is memory that the device may reach. Its local key (lkey) goes into work requests, and
  its remote key (rkey) lets a peer read or write it.
- A memory window (MW) is a further rkey for a part of an MR, which a work request can grant and revoke.
- A queue pair (QP) is a send queue and a receive queue of work requests. It is what a socket is to TCP/IP.
- A completion queue (CQ) gets an entry when a work request has finished.
- A shared receive queue (SRQ) is one receive queue for many QPs, which saves buffers.
- An address handle (AH) describes the way to a destination, for a datagram QP, which has no fixed peer.

`Device` in device.py is the table of the operations that create these, like `ib_device_ops` in Linux. The
operations on an object are methods of its class, in objects.py, queues.py and qp.py. A public method makes
the checks that are the same for every adapter. A driver subclasses the device and each kind of object, and
implements the abstract methods. Those that begin with an underscore may take their arguments as checked.

This package is all that host/ knows of a device. So it also offers the types of the lower packages that
appear in the arguments and results of verbs.
"""

from softhca.fabric.counters import HwCounters
from softhca.fabric.port import MAX_MTU, NO_GID
from softhca.fabric.port_states import PhysicalState, PortState
from softhca.fabric.rates import Speed, describe_rate, signalling_rate
from softhca.transport.attributes import AddressVector, AlternatePath, AttributeMask, QpAttributes
from softhca.transport.codes import (
    Access,
    CompletionFlags,
    Event,
    MigrationState,
    QpState,
    QpType,
    Status,
    WorkOpcode,
)
from softhca.transport.services import RECEIVING_TYPES, SENDING_TYPES, SERVICE_RULES
from softhca.transport.windows import WindowType
from softhca.transport.work import Completion

__all__ = [
    "MAX_MTU",
    "NO_GID",
    "RECEIVING_TYPES",
    "SENDING_TYPES",
    "SERVICE_RULES",
    "Access",
    "AddressVector",
    "AlternatePath",
    "AttributeMask",
    "Completion",
    "CompletionFlags",
    "Event",
    "HwCounters",
    "MigrationState",
    "PhysicalState",
    "PortState",
    "QpAttributes",
    "QpState",
    "QpType",
    "Speed",
    "Status",
    "WindowType",
    "WorkOpcode",
    "describe_rate",
    "signalling_rate",
]
