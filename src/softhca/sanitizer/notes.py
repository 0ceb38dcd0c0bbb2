"""The notes in which the shim says what a program does. shim/notes.h describes each kind."""

from enum import IntEnum

from softhca.host.protocol import ShimRequest, wrong_version
from softhca.wire.layout import Layout, Octets, u32, u64


class NoteKind(IntEnum):
    COMMAND = 0
    METHOD = 1
    SENDS = 2
    RECEIVES = 3
    POLLS = 4
    FOUND_NOTHING = 5
    SLEEPS = 6
    CLOSES = 7
    FREES = 8
    UNMAPS = 9
    REPLACES = 10


class Note(Layout, size=232):
    address = u64(0)
    length = u64(8)
    handle = u32(16)
    loads = u32(20)
    has_capacity = u32(24)
    max_send_wr = u32(28)
    max_inline_data = u32(32)
    command = Octets(36, 32)
    frames = Octets(72, 160)


class NotedBuffer(Layout, size=16):
    """These follow a note about receives."""

    address = u64(0)
    length = u32(8)
    key = u32(12)


def parse_note(request: ShimRequest) -> tuple[Note, list[NotedBuffer]]:
    data = request.data
    if len(data) < Note.SIZE or (len(data) - Note.SIZE) % NotedBuffer.SIZE:
        raise wrong_version()
    return Note.parse(data), [
        NotedBuffer.parse(data, at) for at in range(Note.SIZE, len(data), NotedBuffer.SIZE)
    ]
