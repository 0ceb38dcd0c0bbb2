"""What the sanitizer keeps for one open verbs device, and its checks of the commands and of freed memory."""

from collections.abc import Iterator, Reversible
from contextlib import contextmanager
from errno import ENODATA
from itertools import islice
from weakref import WeakKeyDictionary, WeakValueDictionary

from softhca.api.findings import DEREGISTERED_IN_USE, FREED_IN_USE
from softhca.host.memory.ranges import RangeIndex
from softhca.host.uverbs.abi import Handle, ResponseAddress, UverbsHeader
from softhca.host.uverbs.ioctl.abi import IoctlHeader
from softhca.host.uverbs.resources import FileResources
from softhca.sanitizer.holding import Holds
from softhca.sanitizer.log import FindingLog, ProgramId
from softhca.sanitizer.memory import RegionKeys, Release, Span, WatchedRegion
from softhca.sanitizer.notes import Note, NotedBuffer
from softhca.sanitizer.outstanding import check_receives, check_sends
from softhca.sanitizer.peers import End
from softhca.sanitizer.qps import UNKNOWN, WatchedQp
from softhca.sanitizer.stacks import Stack
from softhca.transport.hca import Hca
from softhca.transport.qp import QueuePair
from softhca.verbs.commands import UverbsOpcode
from softhca.verbs.errors import RoutineRefusal
from softhca.verbs.objects import MemoryRegion
from softhca.verbs.qp import VerbsQp
from softhca.verbs.queues import VerbsCq

# On hardware, the work that was posted before one of these commands would be done by the time it is served.
ENDING_COMMANDS = frozenset(
    opcode for opcode in UverbsOpcode if opcode.name.startswith(("DE", "MODIFY", "REREG", "RESIZE", "CLOSE"))
)
HANDLE_OFFSETS = {
    UverbsOpcode.DEREG_MR.value: UverbsHeader.SIZE,
    UverbsOpcode.REREG_MR.value: UverbsHeader.SIZE + ResponseAddress.SIZE,
}
NO_HANDLE = -1
DRIVER_OBJECTS = 1 << 12  # The ids of a driver's own objects, such as those of DevX, have this bit.


class WatchedDevice:
    def __init__(
        self,
        resources: FileResources,
        hca: Hca,
        log: FindingLog,
        keys: RegionKeys,
        ends: dict[int, list[End]],
        program: ProgramId,
    ) -> None:
        self.resources = resources
        self.hca = hca
        self.log = log
        self.keys = keys
        self.ends = ends
        self.program = program
        """The process that has given a command last."""
        self.command: Stack = ()
        """Where it has given the command that is being served."""
        self.has_mailbox = False
        self.holds = Holds(resources.doorbells, program.pid)
        self.qps: dict[int, WatchedQp] = {}
        """By their numbers."""
        self.regions: dict[int, WatchedRegion] = {}
        """By their handles."""
        self.by_address = RangeIndex[WatchedRegion]()
        self.cq_handles: WeakKeyDictionary[VerbsCq, int] = WeakKeyDictionary()
        self.verbs_qps: WeakValueDictionary[int, VerbsQp] = WeakValueDictionary()

    # Commands

    def before_command(self, command: bytes, stack: Stack) -> None:
        opcode = UverbsHeader.parse(command).command
        if opcode == UverbsOpcode.DEREG_MR and (region := self.regions.get(region_handle(command))):
            whole = region.span(region.iova, region.length)
            self.check_unused(Release(region, whole, DEREGISTERED_IN_USE, "deregistered", stack))
        if opcode in ENDING_COMMANDS:
            self.holds.release_all()

    def before_method(self, header: bytes) -> None:
        if IoctlHeader.parse(header).object_type & DRIVER_OBJECTS:
            self.holds.release_all()

    @contextmanager
    def serving(self, command: bytes, program: ProgramId, stack: Stack) -> Iterator[None]:
        """Watches the objects that a command or a method makes. `command` is empty for a method."""
        resources = self.resources
        if command and UverbsHeader.parse(command).command in ENDING_COMMANDS:
            self.holds.release_writes()  # The sends that were released for this command may have led to them.
        self.program, self.holds.pid = program, program.pid
        self.command, self.hca.on_new_qp = stack, self.watch_qp
        try:
            yield
        finally:
            self.command, self.hca.on_new_qp = (), None
        for handle in (region_handle(command) if command else NO_HANDLE, *newest(resources.mrs.entries)):
            self.follow_region(handle, stack)
        for handle in newest(resources.cqs.entries):
            self.cq_handles[resources.cqs[handle]] = handle
        for handle in newest(resources.qps.entries):
            self.verbs_qps[resources.qps[handle].number] = resources.qps[handle]
            self.find_receive_cq(resources.qps[handle].number)

    def watch_qp(self, qp: QueuePair) -> None:
        end = End(qp, self.program, self.log, self.keys, self.ends)
        self.qps[qp.number] = WatchedQp(end, self.holds, self.qps, lambda: self.command)
        self.find_receive_cq(qp.number)

    def find_receive_cq(self, number: int) -> None:
        """Most adapters make the transport's QP before that of the verbs. An InfiniHost makes it later."""
        watched, qp = self.qps.get(number), self.verbs_qps.get(number)
        if watched is not None and qp is not None and not qp.is_destroyed and qp.init.recv_cq is not None:
            watched.receive_cq_handle = self.cq_handles.get(qp.init.recv_cq, UNKNOWN)

    def follow_region(self, handle: int, stack: Stack) -> None:
        """Brings our record of the region with this handle up to date, after a command from this place."""
        entry, known = self.resources.mrs.entries.get(handle), self.regions.get(handle)
        pin = None if entry is None else self.resources.pins.get(entry.resource)
        if known is not None and known.pin is not pin:
            known.deregistered = stack
            self.forget_region(handle)
        if entry is not None and pin is not None and handle not in self.regions:
            mr: MemoryRegion = entry.resource
            if (made := mr.registration) is not None:
                address, program = made.memory.address, self.program
                region = WatchedRegion(mr.lkey, address, mr.length, made.iova, pin, program, stack)
                self.regions[handle] = region
                self.by_address.add(region)
                self.keys.add(region)

    def forget_region(self, handle: int) -> None:
        region = self.regions.pop(handle)
        self.by_address.remove(region)
        self.keys.remove(region)

    def close(self) -> None:
        """A provider's own regions, which hold its queues, have no pinned pages."""
        left = [one for one in self.regions.values() if one.pin is not None and not one.pin.is_revoked]
        self.log.sum_up_leftovers(self.program, [(one.registered, one.length) for one in left])
        for region in self.regions.values():
            self.keys.remove(region)
        self.regions.clear()

    # Posting

    def on_sends(self, note: Note, stack: Stack) -> None:
        entry = self.resources.qps.entries.get(note.handle)
        if entry is None or (qp := self.qps.get(entry.resource.number)) is None:
            return
        if note.has_capacity:
            qp.max_send_wr, qp.max_inline_data = note.max_send_wr, note.max_inline_data
        if qp.max_send_wr == UNKNOWN:
            raise RoutineRefusal(
                ENODATA, "the shim asks the provider for the QP's capacity, and tells us again"
            )
        qp.on_announced(stack, note.length)

    def on_receives(self, buffers: list[NotedBuffer], program: ProgramId, stack: Stack) -> None:
        for buffer in buffers:
            key, iova, length = buffer.key, buffer.address, buffer.length
            self.keys.add_receive(key, iova, length, stack)
            if (region := self.keys.find_stale(key, iova, length)) is not None:
                self.keys.report_stale(region, program, "a receive", iova, length, stack)

    # Memory that is given up

    def on_freeing(self, pid: int, span: Span, stack: Stack, loses_pages: bool) -> None:
        """`free` comes here first, and then again if it unmaps the memory."""
        for region in [one for one in self.by_address.overlapping(*span) if one.owner.pid == pid]:
            self.check_unused(
                Release(region, span, FREED_IN_USE, "unmapped" if loses_pages else "freed", stack)
            )
            if loses_pages:
                region.add_loss(span, stack)

    def check_unused(self, release: Release) -> None:
        for qp in self.qps.values():
            if qp.checks.unfinished:
                check_sends(qp.checks, release)
        if self.keys.release_receives(release):
            ends = {qp.qp.queues.receive: qp.end for qp in self.qps.values() if qp.end.may_receive()}
            for end in ends.values():
                check_receives(end)


def region_handle(command: bytes) -> int:
    """The handle of the region that a command ends or changes. For any other command it is NO_HANDLE."""
    offset = HANDLE_OFFSETS.get(UverbsHeader.parse(command).command)
    return NO_HANDLE if offset is None else Handle.parse(command, offset).handle


def newest(entries: Reversible[int]) -> list[int]:
    """The handle that was added last, if there is any."""
    return list(islice(reversed(entries), 1))
