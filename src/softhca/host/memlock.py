"""RLIMIT_MEMLOCK, for `--memlock`. Nothing is pinned, but it is counted as Linux would count it."""

from errno import ENOMEM
from mmap import PAGESIZE

from softhca.verbs.errors import VerbError
from softhca.verbs.objects import MemoryRegion


def pinned_size(address: int, length: int) -> int:
    size = address % PAGESIZE + length
    return size + -size % PAGESIZE


class MemoryLocks:
    def __init__(self) -> None:
        self.limit: int | None = None
        self.regions: dict[MemoryRegion, tuple[int, int]] = {}
        """Each one's pid and size."""

    def check(self, pid: int, size: int) -> None:
        if self.limit is not None:
            locked = sum(bytes_ for owner, bytes_ in self.regions.values() if owner == pid)
            if locked + size > self.limit:
                raise VerbError(
                    ENOMEM, f"{size} bytes on top of {locked} exceed the memlock limit of {self.limit}"
                )
