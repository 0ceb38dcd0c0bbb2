"""An index of address ranges that may overlap each other."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from heapq import merge
from typing import Generic, Protocol, TypeVar


class Range(Protocol):
    address: int
    length: int


R = TypeVar("R", bound=Range)


def size_class(length: int) -> int:
    """The smallest power of two that is at least `length`."""
    return 1 << (length - 1).bit_length()


class RangeIndex(Generic[R]):
    """Finds the ranges that overlap a given one.

    Ranges are grouped into classes by the power of two that bounds their length, and each class is sorted by
    address. So a search in a class needs to look back from its start by no more than that bound. A range must
    not change while it is in the index.
    """

    def __init__(self) -> None:
        self.classes: dict[int, list[tuple[int, int, R]]] = {}

    def add(self, item: R) -> None:
        insort(self.classes.setdefault(size_class(item.length), []), (item.address, id(item), item))

    def remove(self, item: R) -> None:
        entries = self.classes[size_class(item.length)]
        del entries[bisect_left(entries, (item.address, id(item)))]
        if not entries:
            del self.classes[size_class(item.length)]

    def overlapping(self, start: int, end: int) -> Iterator[R]:
        """Yields them by address. The index must not change until the caller has stopped reading."""
        for _, _, item in merge(*(self.candidates(longest, start, end) for longest in self.classes)):
            if item.address + item.length > start:
                yield item

    def candidates(self, longest: int, start: int, end: int) -> Iterator[tuple[int, int, R]]:
        entries = self.classes[longest]
        first, last = bisect_left(entries, (start - longest + 1,)), bisect_left(entries, (end,))
        return (entries[index] for index in range(first, last))
