"""Which machines a cluster has: their names, their kinds of adapter, and the plan of their cables."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import BinaryIO

from softhca.adapters.kinds import KINDS
from softhca.api.options import MAX_DEVICES, Options
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.port import Port
from softhca.fabric.topology.generated import fat_tree, fat_tree_size, one_switch
from softhca.fabric.topology.plan import NodePlan, TopologyError, TopologyPlan
from softhca.host.node import Host

# A node description such as "ann mlx5_0". Both words become the names of folders, and libibumad has room for
# only 19 characters of a device's name.
HOST_AND_DEVICE = re.compile(r"\s*(\w[\w.-]{0,63})(?:\s+(\w[\w.-]{0,18}))?\s*", re.ASCII)
MAX_HOST_PORTS = 256  # Each port takes up to a megabyte once its host has booted.


@dataclass(eq=False)
class Machine:
    """A node. It costs little until it is booted, which makes its devices and its sysfs."""

    name: str
    number: int
    """Its place in the cluster, from 1. The address book knows it by this."""
    kind: str
    plans: dict[str, NodePlan] = field(default_factory=dict)
    adapters: dict[str, ChannelAdapter] = field(default_factory=dict)
    """The keys of `plans` and `adapters` are device names."""
    host: Host | None = None
    is_guest: bool = False
    """Whether its cards are lent to a virtual machine. Its host has no devices then."""

    @property
    def is_aggregation_node(self) -> bool:
        """Whether the node is the part of a switch that computes reductions. No program runs there."""
        return all(plan.is_aggregation_node for plan in self.plans.values())

    @cached_property
    def cabled_ports(self) -> dict[tuple[str, int], Port]:
        """The ports that the topology gives a cable, by the device's name and the port's number.

        The cluster asks for them before any fault, so a pulled cable changes no interface and no address.
        """
        return {
            (name, number): port
            for name, adapter in self.adapters.items()
            for number, port in adapter.ports.items()
            if port.link is not None
        }

    @property
    def first_port(self) -> Port | None:
        """The first port that has a cable."""
        return next(iter(self.cabled_ports.values()), None)


def new_machine(options: Options, index: int, name: str) -> Machine:
    kinds = options.adapters
    return Machine(name, index + 1, kinds[index % len(kinds)])


def generate_machines(options: Options, adapter_count: int) -> list[Machine]:
    machines = [
        new_machine(options, index, f"node{index + 1}")
        for index in range(-(-adapter_count // options.devices))
    ]
    for index in range(adapter_count):
        machine = machines[index // options.devices]
        kind = KINDS[machine.kind]
        device = kind.name_pattern % (index % options.devices)
        machine.plans[device] = NodePlan(machine.name, False, f"{machine.name} {device}", kind.ports)
    return machines


def group_by_host(options: Options, adapters: list[NodePlan]) -> list[Machine]:
    """Groups the adapters of a topology file into machines.

    Adapters whose descriptions are `HOST DEVICE` with the same HOST form one machine. If both words recur,
    that adapter is on another machine, which happens to have the same name.
    """
    machines: list[Machine] = []
    named: dict[str, Machine] = {}
    for adapter in adapters:
        words = HOST_AND_DEVICE.fullmatch(adapter.description)
        host, device = words.groups() if words else (None, None)
        machine = named.get(host) if host and device else None
        if machine is None or device in machine.plans:
            machine = new_machine(options, len(machines), "")
            machines.append(machine)
            if host and host not in named:
                machine.name, named[host] = host, machine
        if len(machine.plans) == MAX_DEVICES:
            raise TopologyError(adapter.line, f"{host!r} has more than {MAX_DEVICES} adapters")
        machine.plans[device or KINDS[machine.kind].name_pattern % 0] = adapter
        if sum(one.port_count for one in machine.plans.values()) > MAX_HOST_PORTS:
            raise TopologyError(adapter.line, f"{host!r} has more than {MAX_HOST_PORTS} ports")
    for number, machine in enumerate(machines, start=1):
        if not machine.name:
            names = (f"node{number}-{copy}" if copy else f"node{number}" for copy in count())
            machine.name = next(name for name in names if name not in named)
    return machines


def plan_cluster(options: Options, file: BinaryIO | None) -> tuple[list[Machine], TopologyPlan]:
    if file is not None:
        # This is imported late, so that a generated fabric starts sooner.
        from softhca.fabric.topology.reader import MAX_FILE_SIZE, read_topology

        plan = read_topology(file.read(MAX_FILE_SIZE + 1))
        return group_by_host(options, plan.adapters), plan
    radix = options.fat_tree
    machines = generate_machines(options, fat_tree_size(radix) if radix else options.nodes * options.devices)
    adapters = [adapter for machine in machines for adapter in machine.plans.values()]
    return machines, fat_tree(radix, adapters) if radix else one_switch(adapters)
