"""Keeps a node's /sys and /dev in step with its devices.

Linux asks the driver each time a program reads a file in sysfs. Our files are real ones, which the daemon
does not see being read. So they must be written again after every change. sysfs.py has their contents.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple

from softhca.host.hw_counters import read_hw_counters
from softhca.host.network.interfaces import NodeInterfaces
from softhca.host.pci_bus import PciSlot, add_root_bus
from softhca.host.sysfs import counter_files, device_files, read_counters
from softhca.host.tree import Tree
from softhca.host.umad import abi as umad_abi
from softhca.host.uverbs import abi as uverbs_abi
from softhca.scheduler import Scheduler, Task
from softhca.support.errors import FabricError
from softhca.support.shortages import describe_failure
from softhca.verbs.device import Device

CM_FILE = "rdma_cm"
CM_ABI_VERSION = 4
CM_MAJOR, CM_MINOR = 10, 58  # Linux makes it a "misc" device.
INFINIBAND_MAJOR = 231
DEVICE_CLASS = "infiniband"
VERBS_CLASS = "infiniband_verbs"
MAD_CLASS = "infiniband_mad"


class FileSeries(NamedTuple):
    """Device files of one kind, which are numbered from 0: umad0, umad1 and so on."""

    stem: str
    sysfs_class: str
    first_minor: int


UMAD_FILES = FileSeries("umad", MAD_CLASS, 0)
ISSM_FILES = FileSeries("issm", MAD_CLASS, 64)
UVERBS_FILES = FileSeries("uverbs", VERBS_CLASS, 192)


@dataclass
class AdapterEntries:
    slot: PciSlot
    device_files: dict[str, FileSeries] = field(default_factory=dict)
    """The adapter's files in /dev/infiniband, by name."""
    published_counters: object = None

    @property
    def folder(self) -> str:
        """The adapter's folder under /sys/devices."""
        return self.slot.folder


class NodeFiles(Task):
    """As a task, it publishes the present state of all devices."""

    def __init__(
        self,
        node: str,
        interfaces: NodeInterfaces,
        root: Path,
        scheduler: Scheduler,
        explain: Callable[[str], None],
    ) -> None:
        super().__init__()
        self.node = node
        self.interfaces = interfaces
        self.scheduler = scheduler
        self.explain = explain
        self.tree = Tree(root)
        self.adapters: dict[Device, AdapterEntries] = {}
        self.has_reported_backlog = False
        files = {"abi_version": CM_ABI_VERSION, "dev": f"{CM_MAJOR}:{CM_MINOR}"}
        self.tree.update(f"sys/class/misc/{CM_FILE}", files)
        self.tree.add_device_node(CM_FILE, os.makedev(CM_MAJOR, CM_MINOR))
        add_root_bus(self.tree)

    def add_adapter(self, device: Device) -> None:
        taken = {known.slot.number for known in self.adapters.values()}
        slot = PciSlot(self.tree, next(n for n in count() if n not in taken), device.pci_identity)
        self.adapters[device] = AdapterEntries(slot)
        slot.add(device.user_interface.modalias)
        self.tree.update(f"sys/class/{VERBS_CLASS}", {"abi_version": uverbs_abi.ABI_VERSION})
        self.tree.update(f"sys/class/{MAD_CLASS}", {"abi_version": umad_abi.ABI_VERSION})
        providers = {known.user_interface.provider for known in self.adapters}
        self.tree.write("providers", "\n".join(sorted(providers)))  # shim/providers.c reads it.

    def add_device_file(self, device: Device, series: FileSeries, **attributes: object) -> str:
        """Adds the first free file of a series, with these attributes in sysfs. Returns its name."""
        taken = {name for known in self.adapters.values() for name in known.device_files}
        index = next(n for n in count() if f"{series.stem}{n}" not in taken)
        name, minor = f"{series.stem}{index}", series.first_minor + index
        self.tree.update(
            self.interface_folder(device, series.sysfs_class, name),
            {"ibdev": device.name, "dev": f"{INFINIBAND_MAJOR}:{minor}", **attributes},
        )
        self.link_interface(device, series.sysfs_class, name)
        self.tree.add_device_node(name, os.makedev(INFINIBAND_MAJOR, minor))
        self.adapters[device].device_files[name] = series
        return name

    def list_device(self, device: Device) -> None:
        """Shows the device in /sys/class/infiniband. This comes last, when all its files exist."""
        self.publish(device)
        self.link_interface(device, DEVICE_CLASS, device.name)

    def remove_adapter(self, device: Device) -> None:
        entries = self.adapters.pop(device)
        self.tree.remove(f"sys/class/{DEVICE_CLASS}/{device.name}")
        for name, series in entries.device_files.items():
            self.tree.remove(f"sys/class/{series.sysfs_class}/{name}")
            self.tree.remove(f"dev/infiniband/{name}")
        entries.slot.remove()

    def interface_folder(self, device: Device, sysfs_class: str, name: str) -> str:
        return f"{self.adapters[device].folder}/{sysfs_class}/{name}"

    def link_interface(self, device: Device, sysfs_class: str, name: str) -> None:
        folder = self.interface_folder(device, sysfs_class, name)
        self.tree.link(f"{folder}/device", self.adapters[device].folder)
        self.tree.link(f"sys/class/{sysfs_class}/{name}", folder)

    def publish_soon(self) -> None:
        self.scheduler.soon(self)

    def run(self) -> None:
        self.publish_all()

    def publish_all(self) -> None:
        for device in self.adapters:
            self.publish(device)

    def publish(self, device: Device) -> None:
        self.tree.update(
            self.interface_folder(device, DEVICE_CLASS, device.name), device_files(device, self.interfaces)
        )
        self.publish_counters(device)

    def publish_counters(self, device: Device) -> None:
        entries = self.adapters[device]
        values = [read_counters(counters) for counters in device.port_counters.values()]
        values += map(read_hw_counters, device.hw_counters.values())
        if values != entries.published_counters:
            entries.published_counters = values
            self.tree.update(self.interface_folder(device, DEVICE_CLASS, device.name), counter_files(device))

    def require_complete(self) -> None:
        """No program may start on a node whose files are incomplete, because it would find no device."""
        try:
            self.tree.catch_up()
        except OSError as error:
            self.has_reported_backlog = True
            raise FabricError(
                f"the files of {self.node} cannot be written: {describe_failure(error)}"
            ) from None
        self.has_reported_backlog = False

    def retry_writes(self) -> None:
        """Running programs would read stale files, so the first of a run of failures is explained."""
        is_first_failure = not self.has_reported_backlog
        try:
            self.require_complete()
        except FabricError as error:
            if is_first_failure:
                self.explain(str(error))
