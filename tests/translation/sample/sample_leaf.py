"""A hot module for test_compiled.py. It uses the classes, functions and constants of another."""

from collections.abc import Callable
from typing import final

from softhca.sample_base import ALL_ONES, Colour, Item, Record, Right, Stage, checked
from softhca.sample_base import FACTOR as TIMES

from softhca.native import U64


@final
class Doubler(Stage):
    def __init__(self) -> None:
        super().__init__()
        self.calls = 10
        self.callbacks: list[Callable[..., int]] = [self.receive, self.forward, self.offset]

    def forward(self, item: Item) -> int:
        return 2 * super().forward(item)


@final
class Shifter(Stage):
    def offset(self, amount: int = 7) -> int:
        return -amount


def callback_of(item: Item) -> Callable[..., int]:
    return item.scaled


def size_of(data: bytes | bytearray | None) -> int:
    return -1 if data is None else len(data)


def value_of(item: Item | None) -> int:
    return item.value


def divide(left: int, right: int) -> tuple[int, int, float]:
    return checked(left) // right, left % right, left / right


def masked(address: U64) -> U64:
    return address & ALL_ONES // TIMES


def describe(rights: Right, colour: Colour) -> tuple[object, ...]:
    return Right.READ in rights, Right.WRITE.name, bool(rights & Right.WRITE), colour is Colour.RED


def round_trip(length: int) -> tuple[bytes, int]:
    record = Record()
    record.length = length
    return bytes(record), record.length + Record.SIZE
