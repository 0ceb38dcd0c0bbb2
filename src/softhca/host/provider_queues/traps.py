"""Lets a program's store to a user access region (UAR) wake the daemon, as it would wake a real adapter.

The shim hands over a userfaultfd with each open device. Through it the daemon write-protects the program's
mappings of the UARs before it sleeps. The thread that next stores to one is stopped, and the daemon is told.
It does the work that was posted, and lifts the protection, so that stores cost nothing while it is awake.

Only the daemon has that descriptor. So if the daemon dies, Linux lifts the protection and the thread goes on.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from mmap import PAGESIZE

from softhca.host.memory.mappings import Mappings
from softhca.host.memory.userfaults import Feature, UserfaultKind, Userfaults
from softhca.loop import Loop
from softhca.native import Buffer, monotonic_ns
from softhca.scheduler import MILLISECOND, Task, TaskQueue

MAX_MAPPED_UARS = 4096
EMPTY_PAGE = bytes(PAGESIZE)
# Reading a program's mappings can take long. The next search waits this many times as long as the last took.
SEARCH_PAUSE_FACTOR = 20
# A store of zero leaves no trace. So after this time we assume that a stopped thread has made its store.
STORE_TIME = 100 * MILLISECOND


class UarPages:
    """The pages of a device file that are UARs."""

    def __init__(self, memfd: int, fixed_pages: Buffer) -> None:
        self.fixed_pages = fixed_pages
        status = os.fstat(memfd)
        self.identity = (os.major(status.st_dev), os.minor(status.st_dev)), status.st_ino
        self.offsets: set[int] = set()
        self.later_offsets: set[int] = set()
        """Those that a program may map at any time."""

    def view(self, offset: int) -> Buffer:
        return self.fixed_pages.part(offset, PAGESIZE)

    def find(self, mappings: Mappings) -> Iterator[tuple[int, int]]:
        """Yields the address and the offset of each UAR that a process has mapped."""
        for mapping in mappings.walk(0):
            if (mapping.device, mapping.inode) == self.identity:
                for address in range(mapping.start, mapping.end, PAGESIZE):
                    if (offset := mapping.offset + address - mapping.start) not in self.offsets:
                        break
                    yield address, offset


@dataclass
class AwaitedStore:
    """The store that a thread repeats when it goes on. It shows in the page, which we have cleared."""

    page: Buffer
    deadline: int

    def is_made(self, now: int) -> bool:
        return now > self.deadline or self.page.read(0, PAGESIZE) != EMPTY_PAGE


class UarTraps(Task):
    """The traps in one process. As a task, it lets the stopped threads go on."""

    def __init__(
        self,
        loop: Loop,
        task_queue: TaskQueue,
        pages: UarPages,
        mappings: Mappings,
        descriptor: int | None,
        on_fault: Callable[[], None],
    ) -> None:
        """`descriptor` is the userfaultfd. Without one, `protect_all` always fails."""
        super().__init__()
        self.loop = loop
        self.task_queue = task_queue
        self.pages = pages
        self.mappings = mappings
        self.on_fault = on_fault
        self.offsets: dict[int, int] = {}
        """The registered UARs, by address."""
        self.unprotected: set[int] = set()
        self.faulted: set[int] = set()
        self.awaited: dict[int, AwaitedStore] = {}
        self.must_search = True
        self.next_search = 0
        self.userfaults = None if descriptor is None else Userfaults(descriptor)
        if self.userfaults is not None and self.userfaults.enable(Feature.WP_SHMEM | Feature.EVENT_UNMAP):
            loop.watch(self.userfaults.descriptor, self.on_events)
        else:
            self.close()

    def close(self) -> None:
        if self.userfaults is not None:
            self.loop.unwatch(self.userfaults.descriptor)
            os.close(self.userfaults.descriptor)
        self.userfaults = None
        self.loop.scheduler.forget((self,))

    def expect_queue(self) -> None:
        """The program may have mapped another UAR for a new queue."""
        self.must_search |= not self.pages.later_offsets.issubset(self.offsets.values())

    def protect_all(self) -> bool:
        """Returns False if that is not possible, or not yet."""
        if self.userfaults is None or self.awaits_store() or (self.must_search and not self.search()):
            return False
        self.unprotected = {
            one for one in self.unprotected if not self.userfaults.protect(one, PAGESIZE, True)
        }
        return bool(self.offsets) and not self.unprotected

    def awaits_store(self) -> bool:
        """A page must stay unprotected until a stopped thread has made its store, or it never might."""
        now = self.loop.scheduler.now
        self.awaited = {address: store for address, store in self.awaited.items() if not store.is_made(now)}
        return bool(self.faulted or self.awaited)

    def search(self) -> bool:
        assert self.userfaults is not None
        began = monotonic_ns()
        if began < self.next_search:
            return False
        self.must_search = False
        for address, offset in islice(self.pages.find(self.mappings), MAX_MAPPED_UARS):
            if address not in self.offsets and self.userfaults.watch(address, PAGESIZE):
                self.offsets[address] = offset
                self.unprotected.add(address)
            self.must_search |= address not in self.offsets
        self.next_search = began + (monotonic_ns() - began) * SEARCH_PAUSE_FACTOR
        return not self.must_search

    def on_events(self) -> None:
        assert self.userfaults is not None
        try:
            for event in self.userfaults.events():
                if event.kind == UserfaultKind.FAULT:
                    self.note_fault(event.address - event.address % PAGESIZE)
                elif event.kind == UserfaultKind.UNMAP:
                    self.forget(event.start, event.end)
            self.on_fault()
        finally:
            # The threads go on only after the work that they have posted. Until then the daemon can have
            # their processor, which a program that spins on its own completions would never give up.
            self.loop.scheduler.enqueue(self, self.task_queue)

    def note_fault(self, address: int) -> None:
        self.faulted.add(address)
        if address in self.offsets:
            page = self.pages.view(self.offsets[address])
            page.clear(0, PAGESIZE)
            self.awaited[address] = AwaitedStore(page, self.loop.scheduler.now + STORE_TIME)

    def forget(self, start: int, end: int) -> None:
        """The program has unmapped these addresses, perhaps in order to move a UAR."""
        self.offsets = {
            address: offset for address, offset in self.offsets.items() if not start <= address < end
        }
        self.unprotected &= self.offsets.keys()
        self.must_search = True

    def run(self) -> None:
        assert self.userfaults is not None
        while self.faulted:
            address = self.faulted.pop()
            if address in self.offsets and self.userfaults.protect(address, PAGESIZE, False):
                self.unprotected.add(address)
            else:  # Linux refuses that while the report of any munmap is on its way, but never this.
                self.userfaults.unwatch(address, PAGESIZE)
                self.userfaults.wake(address, PAGESIZE)
                self.forget(address, address + PAGESIZE)
