"""An open verbs device: the objects that a program owns through it, by handle."""

from collections.abc import Callable
from dataclasses import dataclass
from errno import ENOENT
from mmap import PAGESIZE
from typing import Any, Generic, TypeVar

from softhca.host.doorbells import AREA_SIZE, DoorbellRing
from softhca.host.events import EventFile, EventSource
from softhca.host.memlock import MemoryLocks
from softhca.host.memory.pins import Pin
from softhca.host.uverbs.abi import AsyncEvent, CompletionEvent
from softhca.host.uverbs.shared_file import SharedFile
from softhca.loop import Loop
from softhca.scheduler import Lane, Scheduler, Task
from softhca.verbs import Event
from softhca.verbs.device import Device
from softhca.verbs.errors import VerbError
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import (
    AddressHandle,
    MemoryRegion,
    MemoryWindow,
    ProtectionDomain,
    Resource,
    UserContext,
    VerbsCq,
    VerbsSrq,
)
from softhca.verbs.qp import VerbsQp
from softhca.verbs.user import QUEUE_HANDLES

R = TypeVar("R", bound=Resource)
HANDLES = 1 << 24
REAPED_IN_A_TURN = 32


@dataclass
class Entry(Generic[R]):
    """`user_handle` is the address of the program's own structure, by which events name the object."""

    resource: R
    handle: int
    user_handle: int
    async_events: EventSource | None = None
    completion_events: EventSource | None = None


class Table(Generic[R]):
    def __init__(self, kind: str, size: int = HANDLES) -> None:
        self.kind = kind
        self.handles = NumberPool(0, size)
        self.entries: dict[int, Entry[R]] = {}

    def add(self, resource: R, user_handle: int = 0) -> Entry[R]:
        entry = Entry(resource, self.handles.take(), user_handle)
        self.entries[entry.handle] = entry
        resource.set_handle(entry.handle)
        return entry

    def entry(self, handle: int) -> Entry[R]:
        if handle not in self.entries:
            raise VerbError(ENOENT, f"this context has no {self.kind} with handle {handle}")
        return self.entries[handle]

    def __getitem__(self, handle: int) -> R:
        return self.entry(handle).resource

    def destroy(self, handle: int) -> Entry[R]:
        self[handle].destroy()
        self.handles.give_back(handle)
        return self.entries.pop(handle)


class FileResources:
    def __init__(
        self, loop: Loop, device: Device, locks: MemoryLocks, explain: Callable[[str], None]
    ) -> None:
        self.loop = loop
        self.device = device
        self.locks = locks
        self.explain = explain
        self.shared = SharedFile()
        try:
            self.shared.share(PAGESIZE)  # a provider maps its UAR at offset 0
            area = self.shared.share(AREA_SIZE)
        except VerbError as error:
            self.shared.close()
            explain(f"cannot be opened: {error}")
            raise
        self.doorbells = DoorbellRing(area.buffer, loop)
        self.doorbell_offset = area.offset
        self.pins: dict[MemoryRegion, Pin] = {}
        self.context: UserContext | None = None
        self.async_file: EventFile | None = None
        self.event_files: set[EventFile] = set()
        self.pds = Table[ProtectionDomain]("PD")
        self.mrs = Table[MemoryRegion]("MR")
        self.mws = Table[MemoryWindow]("MW")
        self.ahs = Table[AddressHandle]("AH")
        self.cqs = Table[VerbsCq]("CQ")
        self.srqs = Table[VerbsSrq]("SRQ", QUEUE_HANDLES)
        self.qps = Table[VerbsQp]("QP", QUEUE_HANDLES)
        device.listeners.append(self.device_event)

    def open_event_file(self, record_size: int) -> EventFile:
        channel = EventFile(self.loop, record_size)
        self.event_files.add(channel)
        channel.on_close = lambda: self.event_files.discard(channel)
        return channel

    def device_event(self, event: Event, port: int) -> None:
        if self.async_file is not None:
            self.async_file.post(bytes(AsyncEvent(element=port, event=event)))

    def report_events(self, entry: Entry[Any]) -> None:
        assert self.async_file is not None
        element = bytes(CompletionEvent(element=entry.user_handle))
        source = entry.async_events = EventSource(self.async_file, element)
        entry.resource.on_event = lambda event: source.post(bytes(AsyncEvent(event=event))[len(element) :])

    def close(self) -> None:
        """DMA ends at once. The objects go in parts, users before what they use."""
        for pin in self.pins.values():
            pin.revoke()
        self.shared.close()
        self.device.listeners.remove(self.device_event)
        self.doorbells.targets.clear()
        for channel in list(self.event_files):
            channel.close()
        for entry in self.qps.entries.values():
            for gid, lid in list(entry.resource.groups):
                entry.resource.detach_multicast(gid, lid)
        for region in self.mrs.entries.values():
            del self.locks.regions[region.resource]
        tables: list[Table[Any]] = [self.ahs, self.mws, self.qps, self.srqs, self.cqs, self.mrs, self.pds]
        resources = [entry.resource for table in tables for entry in table.entries.values()]
        resources += [] if self.context is None else [self.context]
        self.device.abandoned.extendleft(reversed(resources))  # not behind those of a larger program
        Reaper(self.device, self.loop.scheduler, self.doorbells.lane).run()


class Reaper(Task):
    """Ten thousand QPs take a second to destroy, and other programs must go on meanwhile."""

    def __init__(self, device: Device, scheduler: Scheduler, lane: Lane) -> None:
        super().__init__()
        self.device = device
        self.scheduler = scheduler
        self.lane = lane

    def run(self) -> None:
        self.device.reap(REAPED_IN_A_TURN)
        if self.device.abandoned:
            self.scheduler.queue(self, self.lane)
