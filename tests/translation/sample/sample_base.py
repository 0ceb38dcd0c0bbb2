"""A hot module for test_compiled.py, with the classes that sample_leaf.py derives from."""

from enum import Enum, IntFlag
from typing import Final, final

from softhca.native import U64, short_lived
from softhca.wire.layout import Layout, bits

FACTOR: Final = 1 << 2
ALL_ONES: Final[U64] = (1 << 64) - 1


class Right(IntFlag):
    READ = 1
    WRITE = 2


class Colour(Enum):
    RED = 1
    BLUE = 2


class Record(Layout, size=8):
    length = bits(0, 4, 12)


@final
@short_lived
class Item:
    def __init__(self, value: int) -> None:
        self.value = value

    def scaled(self, factor: int = FACTOR) -> int:
        return self.value * factor


class Stage:
    def __init__(self) -> None:
        self.calls = 0

    def receive(self, item: Item) -> int:
        self.calls += 1
        return self.forward(item) + self.offset()

    def forward(self, item: Item) -> int:
        return item.value

    def offset(self, amount: int = 100) -> int:
        return amount


def checked(value: int) -> int:
    if value < 0:
        raise ValueError(value)
    return value
