"""Builds a cluster: the subnet, its manager, and the nodes with their adapters."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from ipaddress import IPv4Address
from itertools import cycle
from pathlib import Path

from softhca.adapters.kinds import KINDS
from softhca.fabric.nodes import ChannelAdapter
from softhca.fabric.subnet import Subnet
from softhca.host.node import Host
from softhca.management.manager import SubnetManager
from softhca.options import FabricError, Options
from softhca.scheduler import Scheduler

FIRST_ADDRESS = IPv4Address("127.77.0.1")
NodeLog = Callable[[str, str], None]  # takes a node's name and a line


@dataclass
class Machine:
    """A node. It costs little until it is booted, which makes its devices and its sysfs."""

    name: str
    address: IPv4Address
    kind: str
    adapters: dict[str, ChannelAdapter] = field(default_factory=dict)
    """By device name."""
    host: Host | None = None


class Cluster:
    def __init__(
        self, options: Options, folder: Path, scheduler: Scheduler, explain: NodeLog, trace: NodeLog | None
    ) -> None:
        self.folder = folder
        self.scheduler = scheduler
        self.explain = explain
        self.trace = trace
        self.subnet = Subnet()
        self.machines: dict[str, Machine] = {}
        self.hosts: list[Host] = []
        for index, kind in zip(range(options.nodes), cycle(options.adapters), strict=False):
            machine = self.machines[f"node{index + 1}"] = Machine(
                f"node{index + 1}", FIRST_ADDRESS + index, kind
            )
            for name in (KINDS[kind].name_pattern % number for number in range(options.devices)):
                machine.adapters[name] = self.subnet.add_adapter(f"{machine.name} {name}", KINDS[kind].ports)
                KINDS[kind].equip(machine.adapters[name])
        try:
            self.subnet.connect_to_one_switch()
        except ValueError as error:
            raise FabricError(str(error)) from None
        self.manager = SubnetManager(self.subnet)
        self.manager.sweep()

    def find(self, name: str) -> Machine:
        """Finds a node by its name, or by the GUID of one of its adapters or ports."""
        if name in self.machines:
            return self.machines[name]
        with suppress(ValueError):
            guid = int(name.replace(":", ""), 16)
            for machine in self.machines.values():
                for adapter in machine.adapters.values():
                    if guid == adapter.guid or any(guid == port.guid for port in adapter.ports.values()):
                        return machine
        first, *others = self.machines
        raise FabricError(f"there is no node {name!r}: this fabric has {' to '.join([first, *others[-1:]])}")

    def root(self, machine: Machine) -> Path:
        return self.folder / "nodes" / machine.name

    def boot(self, machine: Machine) -> Host:
        if machine.host is None:
            machine.host = Host(
                machine.name, machine.address, self.root(machine), partial(self.explain, machine.name)
            )
            self.hosts.append(machine.host)
            for name, adapter in machine.adapters.items():
                explain = partial(say_for_device, self.explain, machine.name, name)
                trace = (
                    None if self.trace is None else partial(say_for_device, self.trace, machine.name, name)
                )
                device = KINDS[machine.kind].boot(adapter, self.scheduler, explain, trace)
                machine.host.register(
                    device, {number: port.counters for number, port in adapter.ports.items()}
                )
        return machine.host


def say_for_device(log: NodeLog, node: str, device: str, text: str) -> None:
    log(node, f"{device}: {text}")
