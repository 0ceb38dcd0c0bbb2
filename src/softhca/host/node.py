"""A node: a host with its registered devices."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from errno import ENODEV
from functools import partial
from ipaddress import IPv4Address
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from softhca.host.addresses import IpAddress
from softhca.host.device_file import Caller, DeviceFile
from softhca.host.ib_mad.port import MadPort
from softhca.host.memlock import MemoryLocks
from softhca.host.open_device import DeviceNode, OpenDevice
from softhca.host.process import Process
from softhca.host.protocol import ShimReply
from softhca.host.sysfs import adapter_files, adapter_folder, counter_files, device_files, read_counters
from softhca.host.tree import Tree
from softhca.host.umad import abi as umad_abi
from softhca.host.umad.issm import IssmFile
from softhca.host.umad.umad import UmadFile
from softhca.host.uverbs.file import VerbsFile
from softhca.scheduler import Scheduler, Task
from softhca.support.errors import FabricError
from softhca.support.shortages import describe_failure
from softhca.verbs import Counters, Event
from softhca.verbs.device import Device
from softhca.verbs.errors import VerbError

if TYPE_CHECKING:
    from softhca.host.rdma_cm.stack import Stack

UVERBS_ABI_VERSION = 6
CM_ABI_VERSION = 4
CM_DEVICE = "rdma_cm"
CM_MAJOR, CM_MINOR = 10, 58  # a "misc" device
INFINIBAND_MAJOR = 231
FIRST_MINORS = {"umad": 0, "issm": 64, "uverbs": 192}
DEVICE_CLASS = "infiniband"
VERBS_CLASS = "infiniband_verbs"
MAD_CLASS = "infiniband_mad"


@dataclass
class RegisteredDevice:
    counters: Mapping[int, Counters]
    folder: str
    """Its adapter's, in sysfs."""
    published: object = None
    mad_ports: dict[int, MadPort] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """Its names in /dev/infiniband, with their classes in sysfs."""


class Refresh(Task):
    def __init__(self, publish: Callable[[], None]) -> None:
        super().__init__()
        self.publish = publish

    def run(self) -> None:
        self.publish()


class Host:
    def __init__(
        self,
        name: str,
        address: IPv4Address,
        root: Path,
        scheduler: Scheduler,
        explain: Callable[[str], None],
        wake: Callable[[IpAddress], None],
    ) -> None:
        """`wake` starts rdma_cm on the node that has an address."""
        self.name = name
        self.address = address
        self.root = root
        self.scheduler = scheduler
        self.explain = explain
        self.tree = Tree(root)
        self.has_reported_backlog = False
        self.locks = MemoryLocks()
        self.devices: dict[str, Device] = {}
        """By the name of their verbs file in /dev/infiniband."""
        self.device_nodes = {CM_DEVICE: DeviceNode(None, self.open_cm)}
        self.registrations: dict[Device, RegisteredDevice] = {}
        self.open_devices: list[OpenDevice] = []
        self.refresh = Refresh(self.publish_all)
        self.wake = wake
        self.cm: Stack | None = None
        files = {"abi_version": CM_ABI_VERSION, "dev": f"{CM_MAJOR}:{CM_MINOR}"}
        self.tree.update(f"sys/class/misc/{CM_DEVICE}", files)
        self.tree.add_device_node(CM_DEVICE, os.makedev(CM_MAJOR, CM_MINOR))
        if address.is_loopback:
            self.tree.write("address", str(address))  # for shim/interfaces.c

    def open(self, name: str, process: Process, reply: ShimReply) -> OpenDevice:
        """Opens an entry of /dev/infiniband for a process."""
        if name not in self.device_nodes:
            raise VerbError(ENODEV, "no such device")
        opened = OpenDevice(self.device_nodes[name], process, reply, self.explain)
        self.open_devices.append(opened)
        opened.on_release.append(partial(self.open_devices.remove, opened))
        return opened

    def open_cm(self, opener: Caller) -> DeviceFile:
        from softhca.host.rdma_cm.file import CmFile

        return CmFile(opener, self.start_cm())

    def explain_device(self, device: Device, text: str) -> None:
        self.explain(f"{device.name}: {text}")

    def start_cm(self) -> "Stack":
        """Not before it is needed: until then a node sends no packet of its own."""
        if self.cm is None:
            from softhca.host.rdma_cm.stack import Stack

            self.cm = Stack(self.address, self.scheduler, self.explain, self.wake)
            for device, registration in self.registrations.items():
                self.cm.add_device(device, registration.mad_ports.values())
        self.cm.choose_primary()  # which tries again to join the broadcast group, if that has failed
        return self.cm

    def register(self, device: Device, counters: Mapping[int, Counters], name: str | None = None) -> None:
        """`counters` are those of its ports, by number."""
        names = {known.name for known in self.devices.values()}
        device.name = name or next(free for n in count() if (free := device.name_pattern % n) not in names)
        taken = {known.folder for known in self.registrations.values()}
        folder = next(free for n in count() if (free := adapter_folder(n)) not in taken)
        self.registrations[device] = RegisteredDevice(counters, folder)
        self.tree.update(folder, adapter_files(device))
        explain = partial(self.explain_device, device)
        open_verbs = partial(VerbsFile, device=device, locks=self.locks, explain=explain)
        file_name = self.add_file(
            device, "uverbs", VERBS_CLASS, open_verbs, abi_version=device.user_interface.abi_version
        )
        self.devices[file_name] = device
        self.tree.update(f"sys/class/{VERBS_CLASS}", {"abi_version": UVERBS_ABI_VERSION})
        providers = {known.user_interface.provider for known in self.devices.values()}
        self.tree.write("providers", "\n".join(sorted(providers)))
        self.tree.update(f"sys/class/{MAD_CLASS}", {"abi_version": umad_abi.ABI_VERSION})
        for number in counters:
            self.add_mad_port(device, number)
        self.publish(device)
        self.link_interface(device, DEVICE_CLASS, device.name)
        # First, so that a program which hears of a change finds it in sysfs.
        device.listeners.insert(0, lambda event, port: self.publish(device))
        if self.cm is not None:
            self.cm.add_device(device, self.registrations[device].mad_ports.values())

    def interface_folder(self, device: Device, sysfs_class: str, name: str) -> str:
        return f"{self.registrations[device].folder}/{sysfs_class}/{name}"

    def link_interface(self, device: Device, sysfs_class: str, name: str) -> None:
        folder = self.interface_folder(device, sysfs_class, name)
        self.tree.link(f"{folder}/device", self.registrations[device].folder)
        self.tree.link(f"sys/class/{sysfs_class}/{name}", folder)

    def add_file(
        self,
        device: Device,
        stem: str,
        sysfs_class: str,
        open_file: Callable[[Caller], DeviceFile],
        **attributes: object,
    ) -> str:
        index = next(n for n in count() if f"{stem}{n}" not in self.device_nodes)
        name, minor = f"{stem}{index}", FIRST_MINORS[stem] + index
        self.tree.update(
            self.interface_folder(device, sysfs_class, name),
            {"ibdev": device.name, "dev": f"{INFINIBAND_MAJOR}:{minor}", **attributes},
        )
        self.link_interface(device, sysfs_class, name)
        self.tree.add_device_node(name, os.makedev(INFINIBAND_MAJOR, minor))
        self.device_nodes[name] = DeviceNode(device, open_file)
        self.registrations[device].files[name] = sysfs_class
        return name

    def add_mad_port(self, device: Device, number: int) -> None:
        port = MadPort(device, number, self.scheduler, f"{self.name}: {device.name}")
        self.registrations[device].mad_ports[number] = port
        open_umad = partial(UmadFile, port=port, explain=partial(self.explain_device, device))
        self.add_file(device, "umad", MAD_CLASS, open_umad, port=number)
        if device.protocol(number).has_smi:
            open_issm = partial(IssmFile, port=port, on_change=self.publish_all)
            self.add_file(device, "issm", MAD_CLASS, open_issm, port=number)

    def unregister(self, device: Device) -> None:
        """Programs that have the device open get a fatal event, and lose all that they made on it."""
        device.raise_event(Event.DEVICE_FATAL)
        for opened in [one for one in self.open_devices if one.device is device]:
            opened.close()
        device.reap(len(device.abandoned))
        if self.cm is not None:
            self.cm.remove_device(device)
        registration = self.registrations.pop(device)
        device.listeners.clear()
        for port in registration.mad_ports.values():
            port.close()
        self.tree.remove(f"sys/class/{DEVICE_CLASS}/{device.name}")
        for name, sysfs_class in registration.files.items():
            self.devices.pop(name, None)
            del self.device_nodes[name]
            self.tree.remove(f"sys/class/{sysfs_class}/{name}")
            self.tree.remove(f"dev/infiniband/{name}")
        self.tree.remove(registration.folder)
        device.close()

    def objects_of_programs(self, device: Device) -> Counter[str]:
        ports = self.registrations[device].mad_ports.values()
        own = [resource for port in ports for qp in port.qps for resource in qp.resources()]
        own += [] if self.cm is None else self.cm.resources(device)
        return device.objects - Counter(resource.KIND for resource in own)

    def publish_soon(self) -> None:
        """Linux asks the card at each read. We must hear of every change, with an event or without."""
        self.scheduler.soon(self.refresh)

    def publish_all(self) -> None:
        for device in self.registrations:
            self.publish(device)

    def publish(self, device: Device) -> None:
        self.tree.update(self.interface_folder(device, DEVICE_CLASS, device.name), device_files(device))
        self.publish_counters(device)

    def publish_counters(self, device: Device) -> None:
        registration = self.registrations[device]
        values = [read_counters(counters) for counters in registration.counters.values()]
        if values != registration.published:
            registration.published = values
            folder = self.interface_folder(device, DEVICE_CLASS, device.name)
            self.tree.update(folder, counter_files(registration.counters))

    def require_files(self) -> None:
        """No program may start on a node whose files are incomplete, because it would find no device."""
        try:
            self.tree.catch_up()
        except OSError as error:
            self.has_reported_backlog = True
            raise FabricError(
                f"the files of {self.name} cannot be written: {describe_failure(error)}"
            ) from None
        self.has_reported_backlog = False

    def retry_files(self) -> None:
        """Programs that already run would read stale files, so the first failure is explained."""
        is_news = not self.has_reported_backlog
        try:
            self.require_files()
        except FabricError as error:
            if is_news:
                self.explain(str(error))
