"""A program's userfaultfd, through which Linux reports the memory calls that bypass libc.

A userfaultfd is meant for handling page faults. We register pinned pages with it in write-protect mode, but
never protect one, so there are no faults. The kernel still reports each munmap, mremap and madvise on those
pages, and holds the calling thread until we have read the report.

provider_queues/traps.py uses a second userfaultfd, with which it does protect pages.
"""

import fcntl
import os
from collections.abc import Iterator
from enum import IntEnum, IntFlag
from errno import EAGAIN

from softhca.wire.layout import Layout, u8, u64

API_VERSION = 0xAA
WRITE_PROTECT_MODE = 2
PROTECT = 1
EVENTS_AT_ONCE = 64


class UserfaultIoctl(IntEnum):
    API = 0xC018AA3F
    REGISTER = 0xC020AA00
    UNREGISTER = 0x8010AA01
    WAKE = 0x8010AA02
    WRITE_PROTECT = 0xC018AA06


class Feature(IntFlag):
    EVENT_REMAP = 1 << 2
    EVENT_REMOVE = 1 << 3
    EVENT_UNMAP = 1 << 6
    WP_SHMEM = 1 << 12
    """From Linux 5.19. It lets us protect shared memory."""
    WP_ASYNC = 1 << 15
    """From Linux 6.7. It lets us watch the mappings of ordinary files too."""


RAW_CALLS = Feature.EVENT_REMAP | Feature.EVENT_REMOVE | Feature.EVENT_UNMAP


class UserfaultKind(IntEnum):
    FAULT = 0x12
    REMAP = 0x14
    REMOVE = 0x15
    UNMAP = 0x16


class Handshake(Layout, size=24):
    version = u64(0)
    features = u64(8)


class RangeArgument(Layout, size=32):
    start = u64(0)
    length = u64(8)
    mode = u64(16)


class UserfaultEvent(Layout, size=32):
    kind = u8(0)
    start = u64(8)
    end = u64(16)
    target = u64(16)
    """A REMAP has this and `length` in place of `end`."""
    length = u64(24)
    address = u64(16)
    """A FAULT has only this."""


class Userfaults:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        os.set_blocking(descriptor, False)

    def control(self, request: UserfaultIoctl, argument: Layout) -> int:
        """Makes an ioctl, and returns its errno or 0."""
        try:
            fcntl.ioctl(self.descriptor, request, argument)
        except OSError as error:
            return error.errno or 0
        return 0

    def enable(self, features: Feature) -> bool:
        """Returns False if the kernel lacks one of them."""
        return not self.control(UserfaultIoctl.API, Handshake(version=API_VERSION, features=features))

    def watch(self, start: int, length: int) -> bool:
        """Returns False for memory that Linux cannot watch, or that the program's own userfaultfd watches."""
        # This empty request only probes: it fails with EAGAIN while a report is on its way. That report could
        # be about earlier memory at this address, and would then be mistaken for one about the new region.
        if self.control(UserfaultIoctl.WRITE_PROTECT, RangeArgument()) == EAGAIN:
            return False
        argument = RangeArgument(start=start, length=length, mode=WRITE_PROTECT_MODE)
        return not self.control(UserfaultIoctl.REGISTER, argument)

    def unwatch(self, start: int, length: int) -> None:
        self.control(UserfaultIoctl.UNREGISTER, RangeArgument(start=start, length=length))

    def protect(self, start: int, length: int, is_protected: bool) -> bool:
        """Returns whether that has worked. Lifting the protection also lets the stopped threads go on."""
        argument = RangeArgument(start=start, length=length, mode=PROTECT * is_protected)
        return not self.control(UserfaultIoctl.WRITE_PROTECT, argument)

    def wake(self, start: int, length: int) -> None:
        self.control(UserfaultIoctl.WAKE, RangeArgument(start=start, length=length))

    def events(self) -> Iterator[UserfaultEvent]:
        try:
            data = os.read(self.descriptor, EVENTS_AT_ONCE * UserfaultEvent.SIZE)
        except BlockingIOError:
            return
        for offset in range(0, len(data), UserfaultEvent.SIZE):
            yield UserfaultEvent.parse(data, offset)
