"""The state of a cluster, in the form that `softhca status --json` prints."""

from collections import Counter
from collections.abc import Callable, Collection
from operator import attrgetter
from typing import Any

from softhca.daemon.cluster import Cluster, guid_text
from softhca.daemon.health import best_rate, errors_of, is_dead, link_trouble
from softhca.daemon.injector import Injector
from softhca.daemon.link_faults import GivenFault, LinkFaults
from softhca.daemon.machines import Machine
from softhca.daemon.places import find_place, place_names
from softhca.daemon.processes import describe_processes
from softhca.fabric.counters import Counters
from softhca.fabric.link import Link
from softhca.fabric.node import FabricNode
from softhca.fabric.port import Port
from softhca.fabric.switch import Switch
from softhca.host import hw_counters
from softhca.scheduler import SECOND
from softhca.wire.headers import WORD_SIZE

Json = dict[str, Any]
COUNTER_NAMES = [name for name in dir(Counters()) if not name.startswith("_")]
read_counters = attrgetter(*COUNTER_NAMES)


def describe_counters(port: Port) -> Json:
    return dict(zip(COUNTER_NAMES, read_counters(port.counters), strict=True))


def describe_port(port: Port, with_counters: bool) -> Json:
    return {
        "port": port.number,
        "guid": guid_text(port.guid),
        "state": port.state.name,
        "link": "ib" if port.ethernet is None else "roce",
        "lid": port.lid if port.ethernet is None else 0,
        "counters": describe_counters(port) if with_counters else {},
        "hw_counters": hw_counters.by_name(port.hw_counters) if with_counters else {},
    }


def describe_interfaces(cluster: Cluster, machine: Machine) -> list[Json]:
    """The interfaces of the cabled ports. Those of further partitions are known once the node has booted."""
    book = cluster.addresses
    if machine.host is None or machine.is_guest:
        rails = enumerate(machine.cabled_ports)
        found = [(book.port_name(n), book.port_address(machine.number, n), *place) for n, place in rails]
    else:
        present = machine.host.interfaces.of_adapters
        found = [(one.name, one.address.ip, one.device.name, one.port) for one in present if one.device]
    return [
        {"name": name, "address": str(address), "device": device, "port": port}
        for name, address, device, port in found
    ]


def describe_node(cluster: Cluster, machine: Machine, with_counters: bool = True) -> Json:
    """Each command on a node asks for this, so it leaves out the processes, which take long to describe."""
    host = machine.host
    objects = (
        {} if host is None else {one.name: host.objects_of_programs(one) for one in host.devices.values()}
    )
    return {
        "name": machine.name,
        "address": str(cluster.address_of(machine)),
        "interfaces": describe_interfaces(cluster, machine),
        "sysfs": str(cluster.root(machine) / "sys"),
        "rdma_cm": None if host is None or host.cm is None else host.cm.describe(),
        "devices": [
            {
                "name": name,
                "adapter": machine.kind,
                "guid": guid_text(adapter.guid),
                "description": adapter.description,
                "ports": [describe_port(port, with_counters) for port in adapter.ports.values()],
                "objects": dict(objects.get(name, {})),
            }
            for name, adapter in machine.adapters.items()
        ],
    }


def describe_top_counters(port: Port) -> Json:
    counters = port.counters
    return {
        "xmit_packets": counters.xmit_packets,
        "retries": counters.retries,
        "xmit_discards": counters.xmit_discards,
        "rcv_errors": counters.rcv_errors,
    }


def describe_link(
    link: Link, faults: LinkFaults, names: dict[FabricNode, str], counters_of: Callable[[Port], Json]
) -> Json:
    ends = [
        {
            "node": port.node.description,
            "guid": guid_text(port.node.guid),
            "port": port.number,
            "place": f"{names[port.node]}:{port.number}",
            "state": port.state.name,
            "sent": port.egress.words_sent * WORD_SIZE,
            "waited": port.egress.time_waited() / SECOND,
            "counters": counters_of(port),
            "errors": errors_of(port),
        }
        for port in (link.near, link.far)
    ]
    width, speed = best_rate(link, faults)
    return {
        "ends": ends,
        "state": link.near.state.name,
        "width": f"{link.width.lanes}X",
        "speed": link.speed.name,
        "capacity": link.capacity,
        "best_width": f"{width.lanes}X",
        "best_speed": speed.name,
        "trouble": link_trouble(link, faults),
    }


def describe_faults(injector: Injector, links: Collection[Link]) -> list[Json]:
    """The faults in force on any of these links, and then those that are to come, the earliest first."""
    in_force = Counter(given for link in links for given in injector.link_faults.in_force(link))
    found: list[tuple[GivenFault, int, float | None]] = [
        (given, number, None) for given, number in in_force.items()
    ]
    for pending in injector.timetable.pending:
        if number := sum(link in links for link in injector.links_at(pending.place)):
            due_in = max(pending.time - injector.timetable.uptime, 0) / SECOND
            found += [(given, number, due_in) for given in pending.faults]
    return [
        {"fault": given.text, "at": given.at, "links": number, "due_in": due_in}
        for given, number, due_in in found
    ]


def describe(cluster: Cluster, injector: Injector, at: str | None = None, with_counters: bool = True) -> Json:
    """With a place, it has only that node or switch, and the links and faults of that place."""
    faults, names = injector.link_faults, place_names(cluster)
    machines, switches, links = cluster.in_order, cluster.subnet.switches, cluster.subnet.links
    if at is not None:
        place = find_place(cluster, at)
        machines = [] if place.machine is None else [place.machine]
        switches = [node for node in place.nodes if isinstance(node, Switch)]
        links = injector.links_at(place)
    counters_of = describe_counters if with_counters else lambda port: {}
    return {
        "uptime": injector.timetable.uptime / SECOND,
        "faults": describe_faults(injector, dict.fromkeys(links)),
        "nodes": [
            describe_node(cluster, machine, with_counters) | {"processes": describe_processes(machine)}
            for machine in machines
        ],
        "switches": [
            {
                "name": switch.description,
                "guid": guid_text(switch.guid),
                "lid": 0 if cluster.is_roce else switch.ports[0].lid,
                "ports": len(switch.ports) - 1,
                "place": names[switch],
                "dead": is_dead(switch, faults),
            }
            for switch in switches
        ],
        "links": [describe_link(link, faults, names, counters_of) for link in links],
    }


def describe_traffic(cluster: Cluster, injector: Injector) -> Json:
    """What `softhca top` samples. The whole status would stop the links of a large fabric for too long."""
    faults, names, links = injector.link_faults, place_names(cluster), cluster.subnet.links
    clock = cluster.flow_control.clock
    return {
        "link_time": clock.now() / SECOND,
        "lost_time": clock.lost / SECOND,
        "switches": [
            {"guid": guid_text(one.guid), "dead": is_dead(one, faults)} for one in cluster.subnet.switches
        ],
        "links": [describe_link(link, faults, names, describe_top_counters) for link in links],
    }
