"""The notes in which the shim says what a program does. shim/notes.h describes each kind."""

from enum import IntEnum

from softhca.host.protocol import wrong_version
from softhca.wire.layout import Layout, Octets, u32, u64

COMMAND_START = 32


class NoteKind(IntEnum):
    COMMAND = 0
    METHOD = 1
    SENDS = 2
    RECEIVES = 3
    POLLS = 4
    FOUND_NOTHING = 5
    SLEEPS = 6
    CLOSES = 7
    IN_MAILBOX = 8
    FREES = 9
    UNMAPS = 10
    REPLACES = 11


class Note(Layout, size=232):
    address = u64(0)
    length = u64(8)
    handle = u32(16)
    loads = u32(20)
    has_capacity = u32(24)
    max_send_wr = u32(28)
    max_inline_data = u32(32)
    command = Octets(36, COMMAND_START)
    pid = u32(68)
    frames = Octets(72, 160)


class NotedBuffer(Layout, size=16):
    """These follow a note about receives."""

    address = u64(0)
    length = u32(8)
    key = u32(12)


def parse_note(data: bytes) -> tuple[Note, list[NotedBuffer]]:
    if len(data) < Note.SIZE or (len(data) - Note.SIZE) % NotedBuffer.SIZE:
        raise wrong_version()
    return Note.parse(data), [
        NotedBuffer.parse(data, at) for at in range(Note.SIZE, len(data), NotedBuffer.SIZE)
    ]
