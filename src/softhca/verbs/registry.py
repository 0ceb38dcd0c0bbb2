"""Counts a device's objects, enforces its limits on them, and destroys those that programs leave behind."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from errno import ENOMEM
from typing import TypeVar

from softhca.verbs.errors import VerbError
from softhca.verbs.objects import Resource

R = TypeVar("R", bound=Resource)


class ObjectRegistry:
    """The limits that a device states are for programs, so the objects of kernel users do not count.

    A kernel user is code inside the daemon that uses verbs, such as the layer for management datagrams.
    """

    def __init__(self, enforces_limits: bool) -> None:
        self.enforces_limits = enforces_limits
        self.counts: Counter[str] = Counter()
        """How many objects there are of each kind, those of kernel users included."""
        self.created: Counter[str] = Counter()
        """How many there have been in all."""
        self.kernel_objects: defaultdict[str, set[Resource]] = defaultdict(set)
        self.abandoned: deque[Resource] = deque()
        """The objects of closed contexts, in an order in which they can be destroyed."""

    def belongs_to_kernel(self, resource: Resource | None) -> bool:
        return resource is not None and resource in self.kernel_objects[resource.KIND]

    def is_at_limit(self, kind: str, limit: int | None) -> bool:
        return limit is not None and self.counts[kind] - len(self.kernel_objects[kind]) >= limit

    def create(
        self,
        kind: str,
        limit: int | None,
        make: Callable[[], R],
        *uses: Resource | None,
        for_kernel: bool = False,
    ) -> R:
        """Calls `make` if there is room. An object that uses one of a kernel user is that user's too."""
        for_kernel = for_kernel or any(map(self.belongs_to_kernel, uses))
        while self.abandoned and self.is_at_limit(kind, limit):
            self.destroy_abandoned(1)
        if self.enforces_limits and not for_kernel and self.is_at_limit(kind, limit):
            raise VerbError(ENOMEM, f"the device's limit of {limit} {kind}s is reached")
        resource = make()
        resource.serial = self.created[kind]
        self.created[kind] += 1
        self.counts[kind] += 1
        if for_kernel:
            self.kernel_objects[kind].add(resource)
        self.set_uses(resource, *uses)
        return resource

    def set_uses(self, resource: Resource, *uses: Resource | None) -> None:
        """Replaces the list of the objects that cannot be destroyed before this one."""
        for used in resource.uses:
            used.users.discard(resource)
        resource.uses = tuple(filter(None, uses))
        for used in resource.uses:
            used.users.add(resource)

    def remove(self, resource: Resource) -> None:
        resource.is_destroyed = True
        self.counts[resource.KIND] -= 1
        self.kernel_objects[resource.KIND].discard(resource)
        for used in resource.uses:
            used.users.discard(resource)

    def abandon(self, resources: Sequence[Resource]) -> None:
        """They go to the front, so that a small program's objects do not wait behind those of a large one."""
        self.abandoned.extendleft(reversed(resources))

    def destroy_abandoned(self, count: int) -> None:
        for _ in range(min(count, len(self.abandoned))):
            self.abandoned.popleft().destroy()
