"""Everything that a program owns through one open verbs device."""

from collections.abc import Callable
from dataclasses import dataclass
from errno import ENOENT, ENOMEM
from mmap import PAGESIZE
from typing import Any, Generic, TypeVar

from softhca.host.doorbell_area import AREA_SIZE
from softhca.host.doorbells import DoorbellRing
from softhca.host.events import EventFile, ObjectEvents
from softhca.host.memlock import MemoryLocks
from softhca.host.memory.pins import Pin
from softhca.host.network.interfaces import NodeInterfaces
from softhca.host.shared_file import SharedFile
from softhca.host.uverbs.abi import AsyncEvent, CompletionEvent
from softhca.host.uverbs.probing import InlineSearch
from softhca.loop import Loop
from softhca.scheduler import Scheduler, Task, TaskQueue
from softhca.verbs import Event
from softhca.verbs.device import Device
from softhca.verbs.errors import VerbError, invalid
from softhca.verbs.numbers import NumberPool
from softhca.verbs.objects import (
    AddressHandle,
    DeviceMemory,
    MemoryRegion,
    MemoryWindow,
    ProtectionDomain,
    Resource,
    UserContext,
)
from softhca.verbs.qp import VerbsQp
from softhca.verbs.queues import VerbsCq, VerbsSrq
from softhca.verbs.user import QUEUE_HANDLES
from softhca.verbs.xrc import OpenedDomain

R = TypeVar("R", bound=Resource)
HANDLES = 1 << 24
DESTROYED_IN_A_TURN = 32


@dataclass
class UserObject(Generic[R]):
    """A verbs object that belongs to a program, like Linux's `ib_uobject`.

    Commands name it by `handle`. Events name it by `user_handle`, the address of the program's own structure
    for it.
    """

    resource: R
    handle: int
    user_handle: int
    async_events: ObjectEvents | None = None
    completion_events: ObjectEvents | None = None


class HandleTable(Generic[R]):
    """The objects of one kind. `everything` has those of all kinds, since a handle is unique in its file."""

    def __init__(self, kind: str, everything: dict[int, UserObject[Any]], handles: NumberPool) -> None:
        self.kind = kind
        self.everything = everything
        self.handles = handles
        self.entries: dict[int, UserObject[R]] = {}

    def add(self, resource: R, user_handle: int = 0) -> UserObject[R]:
        if self.handles.is_empty():
            resource.destroy()
            raise VerbError(ENOMEM, f"this context has no handle left for another {resource.KIND}")
        entry = UserObject(resource, self.handles.take(), user_handle)
        self.entries[entry.handle] = self.everything[entry.handle] = entry
        resource.set_handle(entry.handle)
        return entry

    def entry(self, handle: int) -> UserObject[R]:
        if handle in self.entries:
            return self.entries[handle]
        raise wrong_handle(self.everything, handle, self.kind)

    def __getitem__(self, handle: int) -> R:
        return self.entry(handle).resource

    def destroy(self, handle: int) -> UserObject[R]:
        self[handle].destroy()
        self.handles.give_back(handle)
        del self.everything[handle]
        return self.entries.pop(handle)


def wrong_handle(everything: dict[int, UserObject[Any]], handle: int, kind: str) -> VerbError:
    if handle in everything:
        return invalid(f"handle {handle} is that of {everything[handle].resource}, expected one of a {kind}")
    return VerbError(ENOENT, f"this context has no {kind} with handle {handle}")


class FileResources:
    def __init__(
        self,
        loop: Loop,
        device: Device,
        locks: MemoryLocks,
        interfaces: NodeInterfaces,
        explain: Callable[[str], None],
    ) -> None:
        self.interfaces = interfaces
        self.loop = loop
        self.device = device
        self.locks = locks
        self.explain = explain
        self.inline_search = InlineSearch(loop.scheduler, explain)
        self.shared = SharedFile()
        try:
            self.fixed_pages = self.shared.share(device.user_interface.fixed_pages * PAGESIZE).buffer
            area = self.shared.share(AREA_SIZE)
        except VerbError as error:
            self.shared.close()
            explain(f"cannot be opened: {error}")
            raise
        self.doorbells = DoorbellRing(area.buffer, loop)
        self.provider_queues = None
        if device.user_interface.watches_records:
            from softhca.host.provider_queues.file import ProviderQueues  # Only one adapter needs it.

            self.provider_queues = ProviderQueues(self.shared, self.fixed_pages, self.doorbells, locks)
        self.doorbell_offset = area.offset
        self.pins: dict[Resource, Pin] = {}
        self.context: UserContext | None = None
        """The driver's state for this file. GET_CONTEXT creates it."""
        self.async_file: EventFile | None = None
        self.event_files: set[EventFile] = set()
        self.everything: dict[int, UserObject[Any]] = {}
        handles = NumberPool(3 * QUEUE_HANDLES, HANDLES)
        self.pds = HandleTable[ProtectionDomain]("PD", self.everything, handles)
        self.dms = HandleTable[DeviceMemory]("DM", self.everything, handles)
        self.mrs = HandleTable[MemoryRegion]("MR", self.everything, handles)
        self.mws = HandleTable[MemoryWindow]("MW", self.everything, handles)
        self.ahs = HandleTable[AddressHandle]("AH", self.everything, handles)
        # Unless the provider allocates the queues, the shim keeps tables with a row for each handle.
        qp_handles, srq_handles, cq_handles = (
            NumberPool(first, first + QUEUE_HANDLES) if self.provider_queues is None else handles
            for first in range(0, handles.first, QUEUE_HANDLES)
        )
        self.cqs = HandleTable[VerbsCq]("CQ", self.everything, cq_handles)
        self.qps = HandleTable[VerbsQp]("QP", self.everything, qp_handles)
        self.srqs = HandleTable[VerbsSrq]("SRQ", self.everything, srq_handles)
        self.xrcds = HandleTable[OpenedDomain](OpenedDomain.KIND, self.everything, handles)
        self.driver_objects = HandleTable[Resource]("driver's object", self.everything, handles)
        self.tables: list[HandleTable[Any]] = [
            self.ahs,
            self.mws,
            self.qps,
            self.srqs,
            self.xrcds,
            self.cqs,
            self.mrs,
            self.dms,
            self.pds,
            self.driver_objects,
        ]
        """An object uses only those of later tables, and older ones of its own."""
        device.listeners.append(self.device_event)

    def open_event_file(self, record_size: int) -> EventFile:
        file = EventFile(self.loop, record_size)
        self.event_files.add(file)
        file.on_close = lambda: self.event_files.discard(file)
        return file

    def table_for(self, resource: Resource | type[Resource]) -> HandleTable[Any]:
        return next((table for table in self.tables if table.kind == resource.KIND), self.driver_objects)

    def forget_pages(self, destroyed: Resource) -> None:
        if self.pins.pop(destroyed, None) is not None:
            del self.locks.regions[destroyed]

    def device_event(self, event: Event, port: int) -> None:
        if self.async_file is not None:
            self.async_file.post(bytes(AsyncEvent(element=port, event=event)))

    def report_events(self, entry: UserObject[Any]) -> None:
        """Sends an object's asynchronous events to the program."""
        if self.async_file is None:  # After the method GET_CONTEXT, the program has yet to ask for that file.
            return
        element = bytes(CompletionEvent(element=entry.user_handle))
        events = entry.async_events = ObjectEvents(self.async_file, element)
        entry.resource.on_event = lambda event: events.post(bytes(AsyncEvent(event=event))[len(element) :])

    def detach_from_groups(self) -> None:
        """Few QPs are in a multicast group, and asking each of thousands would pause the fabric."""
        attached = self.device.multicast.attached_qps()
        for entry in self.qps.entries.values() if attached else ():
            if entry.resource in attached:
                for gid, lid in list(entry.resource.groups):
                    entry.resource.detach_multicast(gid, lid)

    def close(self) -> None:
        """Ends all access to the program's memory at once, and starts to destroy the objects.

        Each object is destroyed before those that it uses.
        """
        for holder, pin in self.pins.items():
            pin.revoke()
            del self.locks.regions[holder]
        self.shared.close()
        self.device.listeners.remove(self.device_event)
        self.doorbells.targets.clear()
        if self.provider_queues is not None:
            self.provider_queues.close()
        for file in list(self.event_files):
            file.close()
        self.detach_from_groups()
        resources = [entry.resource for table in self.tables for entry in reversed(table.entries.values())]
        resources += [] if self.context is None else [self.context]
        self.device.objects.abandon(resources)
        # Each object is freed as it is destroyed, unless a table still has it (see daemon/garbage.py).
        self.pins.clear()
        self.everything.clear()
        for table in self.tables:
            table.entries.clear()
        Teardown(self.device, self.loop.scheduler, self.doorbells.task_queue).run()


class Teardown(Task):
    """Destroys a device's abandoned objects, a few in each turn.

    Ten thousand queue pairs take a second to destroy, and other programs must be served meanwhile.
    """

    def __init__(self, device: Device, scheduler: Scheduler, task_queue: TaskQueue) -> None:
        super().__init__()
        self.device = device
        self.scheduler = scheduler
        self.task_queue = task_queue

    def run(self) -> None:
        self.device.objects.destroy_abandoned(DESTROYED_IN_A_TURN)
        if self.device.objects.abandoned:
            self.scheduler.enqueue(self, self.task_queue)
