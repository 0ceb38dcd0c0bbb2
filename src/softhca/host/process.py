"""A process that uses the fabric: one address space, from its first open until its exit or exec.

Besides one connection for each open device file, the shim has one for the process as a whole. On it, the shim
reports calls that change pinned memory (see memory/), and waits for the fabric when the process closes a
device or exits.
"""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress

from softhca.host.connection import Session, ShimConnection
from softhca.host.memory.access import NO_FILE, ProcessMemory
from softhca.host.memory.blocks import ProviderBlocks
from softhca.host.memory.table import PinTable
from softhca.host.memory.tracker import PinTracker
from softhca.host.memory.userfaults import RAW_CALLS, Feature, Userfaults
from softhca.host.protocol import (
    Change,
    Greeting,
    MemoryRequest,
    PageRange,
    RangeStep,
    RequestKind,
    ShimReply,
    ShimRequest,
    StepKind,
    wrong_version,
)
from softhca.native import open_pidfd
from softhca.scheduler import SECOND, TaskQueue, Timer
from softhca.wire.layout import U64_LIMIT

MEMORY_FILE = r"/proc/\d+(/task/\d+)?/mem"
USERFAULTFD = r"anon_inode:\[userfaultfd\]"
LONGEST_EXIT = 2 * SECOND  # An exit waits this long for the work that the process has posted.
EXEC_TIME = SECOND  # A process that has not exited this long after its connection ended has called exec.
UNMAPS_IN_A_REPLY = 64


def take_descriptor(descriptors: list[int], name: str) -> int | None:
    """Removes from the list, and returns, the descriptor whose name in /proc matches a pattern.

    The name must be checked, because reading a file of another kind could block the daemon.
    """
    for descriptor in descriptors:
        if re.fullmatch(name, os.readlink(f"/proc/self/fd/{descriptor}")):
            descriptors.remove(descriptor)
            return descriptor
    return None


def parse_memory_request(request: ShimRequest) -> tuple[MemoryRequest, Change]:
    pages = request.parse(MemoryRequest)
    if request.value > max(Change) or not 0 < pages.end - pages.start < U64_LIMIT - pages.target:
        raise wrong_version()
    return pages, Change(request.value)


class Process(Session):
    def __init__(
        self,
        connection: ShimConnection,
        pid: int,
        greeting: Greeting,
        descriptors: list[int],
        reply: ShimReply,
    ) -> None:
        self.connection = connection
        self.loop = connection.loop
        self.pid = pid
        self.family = greeting.family
        """The same for a process and the children that it forks."""
        self.device_connections: set[ShimConnection] = set()
        self.on_close: Callable[[], object] | None = None
        table = PinTable()
        reply.add(StepKind.PIN_TABLE, 0)
        reply.hand_over(table.memfd)
        self.resources = ExitStack()
        if (memory_file := take_descriptor(descriptors, MEMORY_FILE)) is not None:
            self.resources.callback(os.close, memory_file)
        self.memory = ProcessMemory(pid, greeting.guard, NO_FILE if memory_file is None else memory_file)
        self.resources.callback(self.memory.close)
        self.tracker = PinTracker(self.memory, table)
        self.blocks = ProviderBlocks()
        if (userfaultfd := take_descriptor(descriptors, USERFAULTFD)) is not None:
            self.watch_raw_calls(Userfaults(userfaultfd))
        self.exec_timer = Timer(self.loop.scheduler, self.on_exit)
        self.wait_timers: dict[int, Timer] = {}
        """Those of unacknowledged.py, by the address of the library's structure."""
        self.pidfd: int | None = None
        with suppress(OSError):  # Without a pidfd, `exec_timer` stands in for the news of the exit.
            self.pidfd = open_pidfd(pid)
            self.loop.watch(self.pidfd, self.on_exit)
        # Under Linux's Yama module, a process can allow one named tracer, or any, to reach its memory. Naming
        # the daemon would replace the program's own choice, so we ask for that only if we have no access yet.
        if not self.memory.allows_direct_access():
            reply.add(StepKind.ALLOW_TRACER, os.getpid())

    def watch_raw_calls(self, userfaults: Userfaults) -> None:
        """Follows the memory calls that bypass libc, which the shim cannot see."""
        self.tracker.userfaults = userfaults
        if userfaults.enable(RAW_CALLS | Feature.WP_ASYNC) or userfaults.enable(RAW_CALLS):
            self.loop.watch(userfaults.descriptor, self.tracker.on_raw_calls)
        else:
            self.stop_watching_raw_calls()

    def stop_watching_raw_calls(self) -> None:
        userfaults, self.tracker.userfaults = self.tracker.userfaults, None
        if userfaults is not None:
            self.loop.unwatch(userfaults.descriptor)
            os.close(userfaults.descriptor)

    def serve(self, request: ShimRequest, reply: ShimReply) -> None:
        match request.kind:
            case RequestKind.FIND_PINNED:
                pages, change = parse_memory_request(request)
                start, end = self.tracker.find(pages.start, pages.end, change, pages.call_address)
                reply.add(StepKind.COPY, pages.target, bytes(PageRange(start=start, end=end)))
            case RequestKind.BEGIN_MOVE:
                pages, change = parse_memory_request(request)
                self.tracker.begin_move(pages.start, pages.end, pages.target, change)
            case RequestKind.END_MOVE:
                self.tracker.end_move(bool(request.value))
            case RequestKind.BEGIN_LOSS:
                pages, _ = parse_memory_request(request)
                self.tracker.begin_loss(pages.start, pages.end)
            case RequestKind.END_LOSS:
                self.tracker.end_loss(bool(request.value))
            case RequestKind.CHECK_PINNED:
                self.tracker.lose_unmapped()
            case RequestKind.STOP_WATCHING:
                self.stop_watching_raw_calls()
            case RequestKind.ALLOCATED:
                pages, _ = parse_memory_request(request)
                self.blocks.add(pages.start, pages.end - pages.start)
            case RequestKind.FREED:
                pages, _ = parse_memory_request(request)
                self.blocks.remove(pages.start)
            case RequestKind.AWAIT_CLOSED:
                reply.awaited_queue = self.queue_of_closed_device
            case RequestKind.AWAIT_SENT:
                deadline = self.loop.scheduler.now + LONGEST_EXIT
                reply.awaited_queue = lambda: (
                    self.busy_queue() if self.loop.scheduler.now < deadline else None
                )
            case _:
                raise wrong_version()

    def queue_of_closed_device(self) -> TaskQueue | None:
        """The task queue of a device that the process has closed, and that the daemon has not closed yet.

        A device is closed in its own task queue, behind the work that was posted to it before.
        """
        for connection in list(self.device_connections):
            if connection.is_open and connection.has_hung_up():
                connection.wake()
                if connection.is_open and connection.session is not None:
                    return connection.session.task_queue()
        return None

    def busy_queue(self) -> TaskQueue | None:
        """The task queue of a device that has work ready. Work that waits for a timer does not count."""
        task_queues = (one.session.task_queue() for one in self.device_connections if one.session is not None)
        for task_queue in filter(None, task_queues):
            if not all(isinstance(task, ShimConnection) for task in task_queue.tasks):
                return task_queue
        return None

    def take_steps(self) -> bytes:
        """Tells the shim to unmap the kept pages that no region uses any more."""
        if not (unused := self.tracker.unused):
            return b""
        reply = ShimReply()
        for kept in unused[-UNMAPS_IN_A_REPLY:]:
            reply.add(StepKind.UNMAP, kept.address, bytes(RangeStep(length=kept.length)))
        del unused[-UNMAPS_IN_A_REPLY:]
        return bytes(reply.steps)

    def close(self) -> None:
        """The address space is gone, or soon will be. Its devices stay open while a child has them."""
        self.stop_watching_raw_calls()
        self.resources.close()
        while self.wait_timers:
            self.wait_timers.popitem()[1].cancel()
        if self.on_close is not None:
            self.on_close()
        if self.tracker.pins:
            self.exec_timer.start(EXEC_TIME)
        else:
            self.stop_watching_exit()

    def on_exit(self) -> None:
        """The process has exited, or has called exec.

        By this time it has closed all its descriptors. So a device that is still open belongs to a child.
        """
        self.connection.close()
        self.stop_watching_exit()
        self.tracker.orphan_pins()

    def stop_watching_exit(self) -> None:
        self.exec_timer.cancel()
        if self.pidfd is not None:
            self.loop.unwatch(self.pidfd)
            os.close(self.pidfd)
        self.pidfd = None
