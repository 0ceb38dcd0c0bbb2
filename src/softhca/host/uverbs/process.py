"""The services that a driver gets for the process that has given a command. verbs/user.py describes them."""

from collections.abc import Callable
from errno import ERESTART
from mmap import PAGESIZE
from typing import TYPE_CHECKING

from softhca.host.device_file import Caller
from softhca.host.memory.pins import page_span
from softhca.host.protocol import MapStep, Populated, RangeStep, StepKind
from softhca.host.uverbs.resources import FileResources
from softhca.native import Buffer
from softhca.verbs.doorbell import Doorbell, RecordWatcher
from softhca.verbs.errors import RoutineRefusal, invalid
from softhca.verbs.queue_memory import QueueMemory
from softhca.verbs.user import RECORD_SIZE, SharedMemory, UserProcess

if TYPE_CHECKING:
    from softhca.host.provider_queues.file import ProviderQueues

# Populating a region allocates its pages. A region that is larger than this may be mostly unused, and need
# not fit into this machine's memory, so it is checked against the list of mappings instead.
LARGEST_POPULATED = 64 << 20


class CallingProcess(UserProcess):
    def __init__(self, resources: FileResources, caller: Caller) -> None:
        self.resources = resources
        self.caller = caller

    def check_memory(self, address: int, length: int, writable: bool) -> None:
        memory = self.caller.process.memory
        memory.check_reachable()
        if self.caller.populated == Populated.YES:
            return
        if (
            self.caller.populated == Populated.NOT_TRIED
            and not memory.mappings.can_query
            and length <= LARGEST_POPULATED
        ):
            # This kernel can only list all of a program's mappings, which takes long. So the shim populates
            # the pages with madvise, which fails where pinning would, and repeats the command.
            start, size = page_span(address, length)
            self.caller.unconditional.add(
                StepKind.POPULATE, start, bytes(RangeStep(length=size, is_writable=writable))
            )
            raise RoutineRefusal(ERESTART, "the shim takes the step, and asks again")
        memory.check_pinnable(address, max(length, 1), writable)

    def share(self, size: int) -> SharedMemory:
        return self.resources.shared.share(size)

    def share_slot_table(self, size: int) -> Buffer:
        table = self.share(size)
        self.caller.unconditional.add(StepKind.SLOTS, table.offset)
        return table.buffer

    def adopt(self, address: int, length: int) -> Buffer:
        if address % PAGESIZE:
            raise invalid(f"the provider's queue at {address:#x} does not begin a page")
        shared = self.resources.shared.share_copy(self.caller.process.memory.space, address, length)
        self.caller.unconditional.add(
            StepKind.MAP, address, bytes(MapStep(offset=shared.offset, length=shared.buffer.size))
        )
        return shared.buffer

    def queue_memory(self, address: int, length: int) -> QueueMemory:
        return self.provider_queues().memories.queue(self.caller, address, length)

    def record_memory(self, address: int) -> QueueMemory:
        return self.provider_queues().memories.reach(self.caller, address, RECORD_SIZE, holds_records=True)

    def fixed_page(self, index: int, count: int = 1) -> Buffer:
        return self.resources.fixed_pages.part(index * PAGESIZE, count * PAGESIZE)

    def watch_records(self) -> RecordWatcher:
        return self.provider_queues()

    def provider_queues(self) -> "ProviderQueues":
        assert self.resources.provider_queues is not None, "the driver has not set `watches_records`"
        return self.resources.provider_queues

    def serve_uar(self, doorbells: dict[int, Doorbell], rings_on_poll: bool) -> Callable[[], object]:
        self.resources.doorbells.targets.update(doorbells)
        self.caller.unconditional.add(StepKind.WATCH_UAR_ON_POLL if rings_on_poll else StepKind.WATCH_UAR, 0)
        return self.resources.doorbells.fetch
