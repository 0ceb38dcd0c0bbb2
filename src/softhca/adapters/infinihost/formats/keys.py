"""A Tavor key is the index form: the MPT index, with a tag above it. Arbel rotates that by a byte."""

from typing import Final

KEY_BITS: Final = 32
KEY_MASK: Final = (1 << KEY_BITS) - 1
KEY_ROTATION: Final = 8


def rotate_left(word: int, bits: int) -> int:
    return (word << bits | word >> (KEY_BITS - bits)) & KEY_MASK
