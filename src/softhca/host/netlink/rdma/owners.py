"""Lists a device's objects with their owners, as Linux's resource tracking (restrack) does.

An owner is a program, or a part of the node's kernel.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from softhca.host.node import Host
from softhca.host.uverbs.file import VerbsFile
from softhca.host.uverbs.resources import FileResources, HandleTable
from softhca.verbs.device import Device
from softhca.verbs.objects import MemoryRegion, ProtectionDomain, Resource, UserContext
from softhca.verbs.qp import VerbsQp
from softhca.verbs.queues import VerbsCq, VerbsSrq
from softhca.verbs.xrc import OpenedTarget

if TYPE_CHECKING:  # rdma_cm is imported on first use.
    from softhca.host.rdma_cm.cm_id import RdmaCmId

T = TypeVar("T")
# The modules that own these objects in Linux
MANAGEMENT_MODULE = "ib_core"
IPOIB_MODULE = "ib_ipoib"
TABLES: dict[str, Callable[[FileResources], HandleTable[Any]]] = {
    ProtectionDomain.KIND: lambda file: file.pds,
    MemoryRegion.KIND: lambda file: file.mrs,
    VerbsCq.KIND: lambda file: file.cqs,
    VerbsSrq.KIND: lambda file: file.srqs,
    VerbsQp.KIND: lambda file: file.qps,
}


class OwnedObject(NamedTuple, Generic[T]):
    subject: T
    number: int
    """The number by which a request names it."""
    owner: int | str
    """The pid of a program, or the name of a kernel module."""
    context: UserContext | None = None

    @property
    def belongs_to_kernel(self) -> bool:
        return isinstance(self.owner, str)


def number_of(resource: Resource) -> int:
    return resource.number if isinstance(resource, VerbsQp) else resource.serial


def objects_of_kernel(host: Host, device: Device, kind: str) -> Iterator[OwnedObject[Resource]]:
    if kind == MemoryRegion.KIND:  # Linux does not list the region through which a module reaches memory.
        return
    for_management = {one for port in host.mad_ports[device] for qp in port.qps for one in qp.resources()}
    for resource in device.objects.kernel_objects[kind]:
        module = MANAGEMENT_MODULE if resource in for_management else IPOIB_MODULE
        yield OwnedObject(resource, number_of(resource), module)


def objects_of_programs(host: Host, device: Device, kind: str) -> Iterator[OwnedObject[Resource]]:
    for opened in host.open_devices:
        if opened.device is not device or not isinstance(opened.file, VerbsFile):
            continue
        file = opened.file.resources
        if kind != UserContext.KIND:
            for resource in (entry.resource for entry in TABLES[kind](file).entries.values()):
                # An XRC target is listed once, with the process that has had it open for longest.
                if not isinstance(resource, OpenedTarget) or resource is resource.target.openers[0]:
                    yield OwnedObject(resource, number_of(resource), opened.pid, file.context)
        elif file.context is not None:
            yield OwnedObject(file.context, file.context.serial, opened.pid)


def list_objects(kind: str, host: Host, device: Device) -> list[OwnedObject[Resource]]:
    found = [*objects_of_kernel(host, device, kind), *objects_of_programs(host, device, kind)]
    return sorted(found, key=lambda one: (one.number, one.subject.serial))


def list_cm_ids(host: Host, device: Device) -> list["OwnedObject[RdmaCmId]"]:
    """An id that has no device of its own is listed for every device if it listens, and else for none."""
    if host.cm is None:
        return []
    from softhca.host.rdma_cm.cm_id import RdmaCmState

    return [
        OwnedObject(cm_id, handle, cm_id.channel.pid)
        for handle, cm_id in host.cm.ids.items()
        if (
            cm_id.state is RdmaCmState.LISTEN if cm_id.interface is None else cm_id.interface.device is device
        )
    ]
