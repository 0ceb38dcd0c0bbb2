"""Allocation of handles, queue pair numbers and the like."""

from errno import ENOMEM

from softhca.verbs.errors import VerbError


def power_of_two(least: int) -> int:
    """Rounds up, as Mellanox's adapters do with the length of a queue. 0 stays 0."""
    return 1 << (least - 1).bit_length() if least else 0


def log2(value: int) -> int:
    """Rounds down. 0 gives 0, since a card's context has no other way to describe an empty queue."""
    return max(value.bit_length() - 1, 0)


class NumberPool:
    """Hands out the numbers from `first` to `limit` - 1, starting `skip` numbers in.

    It cycles through the whole range before it uses a number again, so that a stale number rarely names a new
    object.
    """

    def __init__(self, first: int, limit: int, skip: int = 0) -> None:
        self.first = first
        self.size = limit - first
        self.taken: set[int] = set()
        self.turns = skip
        """How many numbers the search has passed in all. It keeps counting when the search wraps around."""

    def is_empty(self) -> bool:
        return len(self.taken) == self.size

    def take(self) -> int:
        if self.is_empty():
            raise VerbError(ENOMEM, f"the device has given out all {self.size} of these")
        while (number := self.first + self.turns % self.size) in self.taken:
            self.turns += 1
        self.turns += 1
        self.taken.add(number)
        return number

    def give_back(self, number: int) -> None:
        self.taken.remove(number)
