"""The memory through which a program rings its doorbells. shim/doorbell.h is the other half."""

from typing import Final

from softhca.verbs.user import QUEUE_HANDLES
from softhca.wire.layout import Layout, u8, u32, u64

RING_ENTRIES: Final = 1024
GATES: Final = QUEUE_HANDLES


class DoorbellHeader(Layout, size=192):
    """The ring's entries follow, then the gates."""

    produced = u32(0)
    consumed = u32(64)
    wants_kick = u32(128)


class DoorbellEntry(Layout, size=16):
    target = u64(0)
    value = u64(8)


class Gate(Layout, size=1):
    """Which posts to a QP are to ring: SEND_POSTED, RECEIVE_POSTED or both."""

    rings = u8(0)
