"""RLIMIT_MEMLOCK, for `--memlock`. No page is locked, but regions are counted as Linux would count them."""

from errno import ENOMEM

from softhca.verbs.errors import VerbError
from softhca.verbs.objects import MemoryRegion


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
