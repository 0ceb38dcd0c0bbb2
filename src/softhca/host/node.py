"""A node: a host with its registered devices."""

import os
from collections.abc import Callable, Mapping
from ipaddress import IPv4Address
from itertools import count
from pathlib import Path
from typing import Protocol

from softhca.fabric.port import Counters
from softhca.host.sysfs import Tree, counter_files, device_files
from softhca.transport.codes import Event
from softhca.verbs.device import Device

UVERBS_ABI_VERSION = 6
INFINIBAND_MAJOR = 231
FIRST_UVERBS_MINOR = 192
VERBS_CLASS = "sys/class/infiniband_verbs"


class Closable(Protocol):
    def close(self) -> None: ...


class Host:
    def __init__(self, name: str, address: IPv4Address, root: Path, explain: Callable[[str], None]) -> None:
        self.name = name
        self.address = address
        self.root = root
        self.explain = explain
        self.tree = Tree(root)
        self.devices: dict[str, Device] = {}
        """By the name of their file in /dev/infiniband."""
        self.counters: dict[Device, Mapping[int, Counters]] = {}
        self.connections: dict[Closable, Device] = {}

    def register(self, device: Device, counters: Mapping[int, Counters]) -> None:
        """`counters` are those of its ports, by number."""
        self.counters[device] = counters
        names = {known.name for known in self.devices.values()}
        device.name = next(name for n in count() if (name := device.name_pattern % n) not in names)
        index = next(n for n in count() if f"uverbs{n}" not in self.devices)
        file_name, minor = f"uverbs{index}", FIRST_UVERBS_MINOR + index
        self.devices[file_name] = device
        self.publish(device)
        self.tree.update(VERBS_CLASS, {"abi_version": UVERBS_ABI_VERSION})
        self.tree.update(
            f"{VERBS_CLASS}/{file_name}",
            {
                "ibdev": device.name,
                "abi_version": device.user_interface.abi_version,
                "dev": f"{INFINIBAND_MAJOR}:{minor}",
            },
        )
        self.tree.link(f"{VERBS_CLASS}/{file_name}/device", f"../../infiniband/{device.name}/device")
        self.tree.add_device_node(file_name, os.makedev(INFINIBAND_MAJOR, minor))
        providers = {known.user_interface.provider for known in self.devices.values()}
        self.tree.write("providers", "\n".join(sorted(providers)))
        # First, so that a program which hears of a change finds it in sysfs.
        device.listeners.insert(0, lambda event, port: self.publish(device))

    def unregister(self, device: Device) -> None:
        """Programs that have the device open get a fatal event, and lose all that they made on it."""
        device.raise_event(Event.DEVICE_FATAL)
        for connection in [connection for connection, used in self.connections.items() if used is device]:
            connection.close()
        (file_name,) = (name for name, known in self.devices.items() if known is device)
        del self.devices[file_name], self.counters[device]
        for path in (
            f"sys/class/infiniband/{device.name}",
            f"{VERBS_CLASS}/{file_name}",
            f"dev/infiniband/{file_name}",
        ):
            self.tree.remove(path)
        device.listeners.clear()
        device.close()

    def publish(self, device: Device) -> None:
        self.tree.update(f"sys/class/infiniband/{device.name}", device_files(device))
        self.publish_counters(device)

    def publish_counters(self, device: Device) -> None:
        self.tree.update(f"sys/class/infiniband/{device.name}", counter_files(self.counters[device]))
