"""The limit on locked memory (RLIMIT_MEMLOCK), for `--memlock`.

Linux counts the pages of each memory region against that limit. We lock no page, but count them in the same
way.
"""

from errno import ENOMEM

from softhca.verbs.errors import VerbError
from softhca.verbs.objects import MemoryRegion


class MemoryLocks:
    def __init__(self) -> None:
        self.limit: int | None = None
        self.regions: dict[MemoryRegion, tuple[int, int]] = {}
        """For each region, the pid of the process that registered it, and the size of its pages."""

    def check(self, pid: int, size: int) -> None:
        if self.limit is not None:
            locked = sum(bytes_ for owner, bytes_ in self.regions.values() if owner == pid)
            if locked + size > self.limit:
                raise VerbError(
                    ENOMEM, f"{size} bytes on top of {locked} exceed the memlock limit of {self.limit}"
                )
