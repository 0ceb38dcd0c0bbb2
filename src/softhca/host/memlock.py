"""The limit on locked memory (RLIMIT_MEMLOCK), for `--memlock`.

Linux counts the pages of each memory region against that limit. We lock no page, but count them in the same
way.
"""

from errno import ENOMEM

from softhca.verbs.errors import VerbError
from softhca.verbs.objects import Resource
from softhca.verbs.queue_memory import QueueMemory


class MemoryLocks:
    def __init__(self) -> None:
        self.limit: int | None = None
        self.regions: dict[Resource | QueueMemory, tuple[int, int]] = {}
        """For each object that holds pages, the pid of the process that registered them, and their size."""

    def check(self, pid: int, size: int) -> None:
        if self.limit is not None:
            locked = sum(bytes_ for owner, bytes_ in self.regions.values() if owner == pid)
            if locked + size > self.limit:
                raise VerbError(
                    ENOMEM, f"{size} bytes on top of {locked} exceed the memlock limit of {self.limit}"
                )
