"""Pins a program's pages for an object, and counts them against the program's limit on locked memory."""

from functools import partial

from softhca.host.device_file import Caller
from softhca.host.memory.pins import Pin, page_span
from softhca.host.uverbs.resources import FileResources
from softhca.verbs.device import Memory
from softhca.verbs.objects import Resource


def explain_object(resources: FileResources, name: str, text: str) -> None:
    resources.explain(f"{name}: {text}")


class Pinning:
    """The constructor only checks the limit, so nothing must be undone if the object cannot be made."""

    def __init__(
        self, resources: FileResources, caller: Caller, address: int, length: int, is_on_demand: bool = False
    ) -> None:
        self.resources = resources
        self.process = caller.process
        self.pin = Pin(self.process.memory, is_on_demand, caller.is_file_in_use)
        self.memory = Memory(self.pin, address, length, is_on_demand)
        self.start, self.size = (0, 0) if is_on_demand else page_span(address, length)
        resources.locks.check(self.process.pid, self.size)

    def give_to(self, holder: Resource) -> None:
        """Pins the pages until `holder` is destroyed. They take the place of those that it had."""
        self.process.tracker.pin(self.pin, self.start, self.size)
        holder.release_pages()
        holder.unpin = partial(self.process.tracker.unpin, self.pin)
        self.resources.locks.regions[holder] = self.process.pid, self.size
        self.resources.pins[holder] = self.pin
        self.pin.explain = partial(explain_object, self.resources, str(holder))
