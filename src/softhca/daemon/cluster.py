"""Builds a cluster: the subnet, its manager, and the nodes with their adapters."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from ipaddress import IPv4Address
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from softhca import trace
from softhca.adapters.kinds import KINDS, Log
from softhca.agents.firmware import install_firmware
from softhca.api.awkward_kinds import RANDOM_KINDS, AwkwardKind
from softhca.api.folder import ADDRESS_BOOK, node_folder
from softhca.api.options import Options
from softhca.daemon.machines import Machine, plan_cluster
from softhca.daemon.seed import Seed
from softhca.daemon.ucx_settings import UCX_SETTINGS_FILE, ucx_settings
from softhca.fabric.channel_adapter import ChannelAdapter
from softhca.fabric.ethernet import Ethernet
from softhca.fabric.port import EIGHT_DATA_VLS, NO_GID, Port
from softhca.fabric.subnet import Subnet
from softhca.fabric.topology.builder import build
from softhca.fabric.topology.plan import NodePlan, TopologyError
from softhca.host.addresses import FIRST_PORTS, IpAddress, RdmaPeer
from softhca.host.network.address_book import AddressBook, ClaimRange, NodeListing, first_range
from softhca.host.network.interfaces import NodeInterfaces
from softhca.host.node import Host
from softhca.management.builtin import BuiltinManager
from softhca.management.manager import SubnetManager
from softhca.scheduler import Scheduler
from softhca.support.errors import FabricError
from softhca.support.text import suggest_names
from softhca.transport.hca import Hca
from softhca.wire.roce import gid_of

if TYPE_CHECKING:  # Only a fabric whose links have a capacity imports it.
    from softhca.fabric.capacity.flow_control import FlowControl

NUMBERED = re.compile(r"node([1-9][0-9]{0,5})")
INTERFACE_NAME = re.compile(r"(eth|ib|roce)[0-9]+(\.[0-9a-f]{4})?", re.IGNORECASE)
USUAL_DEFAULTS = ("node1", "node2")


class Cluster:
    def __init__(
        self,
        options: Options,
        folder: Path,
        scheduler: Scheduler,
        topology: BinaryIO | None = None,
        report_progress: Callable[[str], None] = lambda progress: None,
        claim_range: ClaimRange = first_range,
    ) -> None:
        self.folder = folder
        self.scheduler = scheduler
        self.hosts: list[Host] = []
        try:
            machines, plan = plan_cluster(options, topology)
            report_progress(f"cabling {len(plan.adapters)} adapters and {len(plan.switches)} switches")
            places = {one: (machine, name) for machine in machines for name, one in machine.plans.items()}
            self.subnet = build(plan, partial(equip, places))
        except TopologyError as error:
            raise FabricError(f"{options.topology!r}: {error}" if options.topology else str(error)) from None
        self.machines = {machine.name: machine for machine in machines}
        self.in_order = machines
        self.origin: Port | None = None
        """The port from which a saved topology was discovered."""
        origins = []
        if plan.origin is not None:
            machine, device = places[plan.origin[0]]
            self.origin = machine.adapters[device].ports[plan.origin[1]]
            origins.append(machine)
        self.default_machines = self.choose_defaults(origins)
        self.addresses = self.assign_addresses(options, claim_range)
        install_firmware(self.subnet.nodes, scheduler)
        self.options = options
        self.opfn_machines = self.find_opfn_machines()
        self.is_roce = options.is_roce
        has_manager = options.sm == "builtin" and not self.is_roce
        self.manager = BuiltinManager(self.subnet, scheduler) if has_manager else None
        self.seed = Seed(options.seed)
        if options.awkward_kinds() & RANDOM_KINDS:
            self.seed.announce("awkward")
        if self.manager is not None and AwkwardKind.LARGE_NUMBERS in options.awkward_kinds():
            from softhca.awkward.numbers import propose_lids  # Only a fabric with --awkward imports it.

            self.manager.propose_lids = partial(propose_lids, self.seed.value)
        if self.is_roce:
            make_ethernet(self.subnet, machines, self.addresses)
        if self.manager is not None:
            report_progress(f"routing {len(plan.switches)} switches")
            self.manager.sweep()
        if options.slowdown is not None:
            self.flow_control.update()

    @cached_property
    def flow_control(self) -> "FlowControl":
        from softhca.fabric.capacity.flow_control import FlowControl

        return FlowControl(self.subnet, self.scheduler, self.options.slowdown)

    def choose_defaults(self, origins: list[Machine]) -> list[Machine]:
        """Chooses the hosts for a command that names none: first the default node, and then its peer."""
        usual = [self.find(name) for name in USUAL_DEFAULTS[: len(self.machines)]]
        candidates = dict.fromkeys([*origins, *usual, *self.machines.values()])
        return list(islice((one for one in candidates if not one.is_aggregation_node), len(USUAL_DEFAULTS)))

    def assign_addresses(self, options: Options, claim_range: ClaimRange) -> AddressBook:
        real = {} if options.listen is None else {self.find(None): IPv4Address(options.listen)}
        nodes = [NodeListing(one.name, len(one.cabled_ports), real.get(one)) for one in self.in_order]
        return AddressBook(self.folder / ADDRESS_BOOK, nodes, options.link, claim_range)

    def address_of(self, machine: Machine) -> IPv4Address:
        return self.addresses.node_address(machine.number)

    def find_owner(self, address: IpAddress) -> Machine | None:
        owner = self.addresses.owner(address)
        return None if owner is None else self.in_order[owner.node - 1]

    def find(self, name: str | None) -> Machine:
        """Finds a node by its name, as `nodeN` by its place, or by the GUID of an adapter or port.

        None stands for the default node.
        """
        if name is None:
            if not self.default_machines:
                raise FabricError("this fabric has no host: it has only switches and their aggregation nodes")
            return self.default_machines[0]
        if (machine := self.look_up(name)) is not None:
            return machine
        first, *others = self.machines or ["only switches"]
        nearest = None if NUMBERED.fullmatch(name) else suggest_names(name, self.machines)
        advice = nearest or f"this fabric has {' to '.join([first, *others[-1:]])}"
        raise FabricError(f"there is no node {name!r}: {advice}")

    def look_up(self, name: str) -> Machine | None:
        if name in self.machines:
            return self.machines[name]
        if (numbered := NUMBERED.fullmatch(name)) and int(numbered[1]) <= len(self.machines):
            return self.in_order[int(numbered[1]) - 1]
        if (guid := guid_in(name)) is not None:
            for machine in self.machines.values():
                if any(guid == adapter.guid for adapter in machine.adapters.values()):
                    return machine
            for machine in self.machines.values():
                if any(guid == port.guid for one in machine.adapters.values() for port in one.ports.values()):
                    return machine
        return None

    def find_by_host_name(self, host: str) -> Machine | None:
        """Finds a node by one of its addresses, or by a name that resolves to one (see shim/addresses.c)."""
        with suppress(ValueError):
            return self.find_owner(IPv4Address(host))
        by_name = {machine.name.lower(): machine for machine in reversed(self.in_order)} | self.machines
        by_name = {f"node{machine.number}": machine for machine in self.in_order} | by_name
        by_name.pop("localhost", None)
        name, _, interface = host.rpartition("-")
        names = (host, name) if INTERFACE_NAME.fullmatch(interface) else (host,)
        return next((by_name[key] for one in names for key in (one, one.lower()) if key in by_name), None)

    def find_opfn_machines(self) -> set[Machine]:
        """Returns the nodes on which `--opfn` turns on Omni-Path feature negotiation."""
        if not isinstance(self.options.opfn, str):
            return {one for one in self.machines.values() if self.options.opfn and one.kind == "soft"}
        named = {self.find(name.strip()) for name in self.options.opfn.split(",")}
        if other := next((one for one in named if one.kind != "soft"), None):
            raise FabricError(f"--opfn needs soft adapters, and the adapter of {other.name} is {other.kind}")
        return named

    def root(self, machine: Machine) -> Path:
        return node_folder(self.folder, machine.name)

    def boot(self, machine: Machine) -> Host:
        """Gives a machine its host, with drivers and sysfs files, the first time that something needs it."""
        if machine.host is None:
            explain = partial(trace.explain, machine.name)
            interfaces = NodeInterfaces(self.addresses, machine.number, list(machine.cabled_ports))
            machine.host = Host(
                machine.name, interfaces, self.root(machine), self.scheduler, explain, self.start_cm_at
            )
            machine.host.locks.limit = self.options.memlock_bytes
            machine.host.hides_cm_races = AwkwardKind.CM_RACES not in self.options.awkward_kinds()
            settings = ucx_settings(machine, self.options, len(self.machines))
            machine.host.files.tree.write(UCX_SETTINGS_FILE, settings)
            self.hosts.append(machine.host)
            for adapter in machine.adapters.values():
                adapter.port_listeners.append(lambda port: self.boot(machine).on_port_change())
            if not machine.is_guest:
                self.load_drivers(machine, machine.host)
        return machine.host

    def start_cm_at(self, address: IpAddress) -> RdmaPeer:
        """Boots the node that has this address, starts its connection manager (CM), and says where it is.

        Even a node on which no program has run must answer ARP requests, and reject connections.
        """
        if (machine := self.find_owner(address)) is not None and not machine.is_guest:
            network = self.boot(machine).start_cm().network
            return RdmaPeer(network.port_address(address), knows_node_addresses=True)
        node = self.addresses.node_number(address)
        return RdmaPeer(address if node is None else FIRST_PORTS[node], knows_node_addresses=False)

    def load_drivers(self, machine: Machine, host: Host, names: Sequence[str] = ()) -> None:
        """Without `names`, this and `unload_drivers` apply to all of the machine's devices."""
        for name in names or machine.adapters:
            adapter = machine.adapters[name]
            device = KINDS[machine.kind].boot(adapter, self.scheduler, explain_for_device(machine, name))
            if machine in self.opfn_machines:
                self.enable_opfn(adapter)
            if kinds := self.options.awkward_kinds(machine.kind):
                from softhca.awkward.adapter import make_awkward

                make_awkward(device, adapter, kinds, self.seed.value)
            host.register(device, name)

    def unload_drivers(self, machine: Machine, names: Sequence[str] = ()) -> None:
        if machine.host is not None:
            for device in list(machine.host.devices.values()):
                if not names or device.name in names:
                    machine.host.unregister(device)

    def enable_opfn(self, adapter: ChannelAdapter) -> None:
        from softhca.transport import opfn

        handlers = opfn.HANDLERS | {
            word & opfn.CODE_MASK: opfn.fixed(word) for word in self.options.opfn_words
        }
        assert isinstance(adapter.inbox, Hca)
        adapter.inbox.make_extension = partial(opfn.Opfn, handlers)


def guid_text(guid: int) -> str:
    return f"{guid:#018x}"


def guid_in(text: str) -> int | None:
    """Reads a GUID in hexadecimal, with or without the colons that sysfs puts in."""
    try:
        return int(text.replace(":", ""), 16)
    except ValueError:
        return None


def equip(places: dict[NodePlan, tuple[Machine, str]], plan: NodePlan, adapter: ChannelAdapter) -> None:
    machine, device = places[plan]
    machine.adapters[device] = adapter
    adapter.place = f"{machine.name}: {device}"
    KINDS[machine.kind].equip(adapter)


def make_ethernet(subnet: Subnet, machines: list[Machine], addresses: AddressBook) -> None:
    """Makes the subnet behave as an Ethernet network, for RoCE.

    Each port keeps a hidden local identifier (LID) in place of its MAC address. One sweep of the subnet
    manager stands in for what Ethernet switches would learn, and a table from each global identifier (GID) to
    its LID stands in for ARP.
    """
    ethernet = Ethernet()
    SubnetManager(subnet).sweep()
    for link in subnet.links:  # The lanes stand for the eight priorities of Ethernet's flow control.
        link.near.operational_vls = link.far.operational_vls = EIGHT_DATA_VLS
    for machine in machines:
        rails = {port: rail for rail, port in enumerate(machine.cabled_ports.values())}
        for port in (port for adapter in machine.adapters.values() for port in adapter.ports.values()):
            ipv4 = [gid_of(addresses.port_address(machine.number, rails[port]))] if port in rails else []
            port.set_ip_addresses([port.gids[0], *ipv4])  # The first GID serves as a link-local IPv6 address.
            port.ethernet, port.lmc = ethernet, 0
            ethernet.neighbours |= {gid: port.lid for gid in port.gids if port.lid and gid != NO_GID}


def explain_for_device(machine: Machine, device: str) -> Log:
    return lambda text: trace.explain(machine.name, f"{device}: {text}")
