"""What the daemon and the shim say to each other. shim/protocol.h is the other half, and describes each kind.

The shim sends a request, and waits for the reply. A reply is an errno and a list of steps. A step is
something that a kernel would do inside the calling process, and that the daemon cannot do from outside, such
as storing a result, mapping memory or adding a descriptor. So the shim needs to know almost nothing about the
commands that it forwards.
"""

from collections.abc import Callable
from enum import IntEnum
from errno import EPROTO
from typing import Final, NamedTuple, TypeVar

from softhca.scheduler import TaskQueue
from softhca.verbs.errors import VerbError
from softhca.wire.layout import Layout, Octets, u32, u64

L = TypeVar("L", bound=Layout)
PROTOCOL_VERSION: Final = 5
MAX_MESSAGE: Final = 4096
MAX_DESCRIPTORS: Final = 2
STEP_ALIGNMENT: Final = 8


class RequestKind(IntEnum):
    OPEN = 0
    WRITE = 1
    INSTALLED = 2
    DRAIN = 3
    IOCTL = 4
    INTRODUCE = 5
    FIND_PINNED = 6
    BEGIN_MOVE = 7
    END_MOVE = 8
    BEGIN_LOSS = 9
    END_LOSS = 10
    CHECK_PINNED = 11
    STOP_WATCHING = 12
    AWAIT_CLOSED = 13
    AWAIT_SENT = 14
    ALLOCATED = 15
    FREED = 16
    SOCKET = 17
    SHARED_WRITE = 18
    NOTE = 19
    AWAITED_NOTE = 20


UNANSWERED: Final = frozenset((RequestKind.INSTALLED, RequestKind.NOTE))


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
    TOKEN = 11
    PIN_TABLE = 12
    ALLOW_TRACER = 13
    POPULATE = 14
    UNMAP = 15
    HOOK_CLOCK = 16
    WATCH_PROVIDER = 17
    SHARE_BLOCK = 18
    HOOK_EXTENDED_QP = 19
    SANITIZE = 20


class Change(IntEnum):
    """What a memory call is about to do to a range."""

    UNMAP = 0
    DISCARD = 1
    PUNCH = 2
    DETACH = 3
    PROTECT = 4
    REMAP = 5


class Populated(IntEnum):
    """The outcome of a POPULATE step. The shim reports it when it repeats its request."""

    NOT_TRIED = 0
    YES = 1
    NO = 2


class RequestHeader(Layout, size=8):
    kind = u32(0)
    value = u32(4)


class Greeting(Layout, size=544):
    """The body of the first request on a socket.

    `guard` is the address of the process's guard page, which tells its address space from any other with the
    same pid. `family` is the same for a process and the children that it forks. `token` names an inherited
    open file, and is 0 for a new one. `path` is "node/file".
    """

    guard = u64(0)
    family = u64(8)
    token = u64(16)
    pid = u64(24)
    path = Octets(32, 512)


class SocketRequest(Layout, size=88):
    """Asks for a socket, with the arguments of the `socket` call. `pid` is the client's in its own view."""

    family = u32(0)
    kind = u32(4)
    protocol = u32(8)
    pid = u32(12)
    node = Octets(16, 72)


class PageRange(Layout, size=16):
    start = u64(0)
    end = u64(8)


class MemoryRequest(Layout, size=32):
    """A range of pages. The request's kind says what `target` is. `call_address` begins the whole call."""

    start = u64(0)
    end = u64(8)
    target = u64(16)
    call_address = u64(24)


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


class RangeStep(Layout, size=16):
    length = u64(0)
    is_writable = u64(8)


class ShimRequest(NamedTuple):
    kind: int
    value: int
    data: bytes

    def parse(self, layout: type[L]) -> L:
        if len(self.data) != layout.SIZE:
            raise wrong_version()
        return layout.parse(self.data)


def wrong_version() -> VerbError:
    return VerbError(EPROTO, "the shim is of another version")


class ShimReply:
    """Steps for the shim to take, and descriptors that travel with them."""

    def __init__(self) -> None:
        self.steps = bytearray()
        self.descriptors: list[int] = []
        self.close_after_sending: list[int] = []
        self.awaited_queue: Callable[[], TaskQueue | None] | None = None
        """As long as this returns a task queue, the reply is held back, and waits behind its tasks."""

    def add(self, kind: StepKind, address: int, data: bytes = b"") -> None:
        header = StepHeader(kind=kind, length=len(data), address=address)
        self.steps += b"".join((header, data, bytes(-len(data) % STEP_ALIGNMENT)))

    def hand_over(self, descriptor: int) -> None:
        """Sends a descriptor that the daemon does not need itself."""
        self.descriptors.append(descriptor)
        self.close_after_sending.append(descriptor)

    def install(self, descriptor: int, address: int) -> None:
        """Hands a descriptor over, and has its number in the program stored at `address`."""
        self.add(StepKind.INSTALL, address)
        self.hand_over(descriptor)
