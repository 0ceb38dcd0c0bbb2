"""The form of memory keys.

A Tavor's key is the index of an entry in the memory protection table, with a tag in the bits above it. An
Arbel's key is the same word rotated left by one byte, which puts the top of the tag into the lowest byte.
"""

from typing import Final

KEY_BITS: Final = 32
KEY_MASK: Final = (1 << KEY_BITS) - 1
KEY_ROTATION: Final = 8


def rotate_left(word: int, bits: int) -> int:
    return (word << bits | word >> (KEY_BITS - bits)) & KEY_MASK
