"""The memory through which a program rings its doorbells. shim/doorbell.h is the other half."""

from typing import Final

from softhca.verbs.user import QUEUE_HANDLES
from softhca.wire.layout import Layout, Octets, u8, u32, u64

RING_ENTRIES: Final = 1024
GATES: Final = QUEUE_HANDLES


class DoorbellHeader(Layout, size=192):
    """The start of the area. The ring's entries follow, then the gates, and then a mailbox.

    The shim counts in `produced`, and the daemon in `consumed`. While `wants_kick` is set, the daemon is not
    polling the ring, and the shim must wake it. `wants_scan` says the same of the doorbell records, with a
    bit for each kind of post that must wake it. The two counters have a cache line each.

    The next two fields tell the shim that the sanitizer holds work back (see sanitizer/holding.py), and the
    last that links have a capacity (see shim/polling.c).
    """

    produced = u32(0)
    consumed = u32(64)
    wants_kick = u32(128)
    wants_scan = u32(132)
    holds_sends = u32(136)
    holds_receives = u32(140)
    is_time_critical = u32(144)


class DoorbellEntry(Layout, size=16):
    """`target` is the handle of a queue pair (QP) or completion queue, or a register's offset in its page."""

    target = u64(0)
    value = u64(8)


class Gate(Layout, size=1):
    """Which posts to one QP the shim may announce through the ring: SEND_POSTED, RECEIVE_POSTED or both.

    A send that its gate does not allow goes to the daemon as a command, which can fail.
    """

    rings = u8(0)


class MailboxArea(Layout, size=1408):
    """Only the sanitizer uses it (see sanitizer/mailbox.py). The daemon writes the first cache line."""

    pid = u32(0)
    is_polled = u32(4)
    answered = u32(8)
    error = u32(12)
    posted = u32(64)
    kind = u32(68)
    length = u32(72)
    note = Octets(80, 1328)


GATES_OFFSET: Final = DoorbellHeader.SIZE + RING_ENTRIES * DoorbellEntry.SIZE
MAILBOX_OFFSET: Final = GATES_OFFSET + GATES * Gate.SIZE
AREA_SIZE: Final = MAILBOX_OFFSET + MailboxArea.SIZE
