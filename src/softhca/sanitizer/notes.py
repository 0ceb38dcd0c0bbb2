"""The notes in which the shim says what a program does. shim/notes.h describes each kind."""

from enum import IntEnum

from softhca.wire.layout import Layout, Octets, u32, u64


class NoteKind(IntEnum):
    COMMAND = 0
    METHOD = 1
    SENDS = 2
    RECEIVE = 3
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
    key = u32(20)
    has_capacity = u32(24)
    max_send_wr = u32(28)
    max_inline_data = u32(32)
    command = Octets(36, 32)
    frames = Octets(72, 160)
