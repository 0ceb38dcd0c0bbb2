"""What the daemon and the shim say to each other. shim/protocol.h is the other half."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Final

from softhca.wire.layout import Layout, Octets, u32, u64

PROTOCOL_VERSION: Final = 1
MAX_MESSAGE: Final = 4096
STEP_ALIGNMENT: Final = 8


class RequestKind(IntEnum):
    OPEN = 0
    WRITE = 1
    INSTALLED = 2
    DRAIN = 3
    IOCTL = 4


class StepKind(IntEnum):
    COPY = 0
    INSTALL = 1
    DOORBELLS = 2
    HOOK_CONTEXT = 3
    HOOK_EXTENDED_CQ = 4
    MAP = 5
    WATCH_UAR = 6
    WATCH_UAR_ON_POLL = 7
    STREAM = 8
    CHANNEL = 9
    SLOTS = 10


class RequestHeader(Layout, size=8):
    kind = u32(0)
    value = u32(4)


class Greeting(Layout, size=520):
    guard = u64(0)
    path = Octets(8, 512)


class IoctlRequest(Layout, size=256):
    request = u64(0)
    address = u64(8)
    argument = Octets(16, 240)


class RecordHeader(Layout, size=4):
    length = u32(0)


class ReplyHeader(Layout, size=8):
    error = u32(0)


class StepHeader(Layout, size=16):
    kind = u32(0)
    length = u32(4)
    address = u64(8)


class MapStep(Layout, size=16):
    offset = u64(0)
    length = u64(8)


@dataclass
class Reply:
    """Steps for the shim to take. `gifts` are descriptors to close once the program has its copy."""

    steps: bytearray = field(default_factory=bytearray)
    descriptors: list[int] = field(default_factory=list)
    gifts: list[int] = field(default_factory=list)

    def add(self, kind: StepKind, address: int, data: bytes = b"") -> None:
        self.steps += bytes(StepHeader(kind=kind, length=len(data), address=address))
        self.steps += data + bytes(-len(data) % STEP_ALIGNMENT)

    def give(self, descriptor: int, address: int) -> None:
        """Hands a descriptor over. Its number in the program is stored at `address`."""
        self.add(StepKind.INSTALL, address)
        self.descriptors.append(descriptor)
        self.gifts.append(descriptor)
