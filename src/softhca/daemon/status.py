"""The state of a cluster, in the form that `softhca status --json` prints."""

from typing import Any

from softhca.daemon.cluster import Cluster
from softhca.daemon.health import best_rate, errors_of, is_dead, link_trouble
from softhca.daemon.injector import Injector
from softhca.daemon.machines import Machine
from softhca.daemon.processes import describe_processes
from softhca.fabric.counters import Counters
from softhca.fabric.link import Link
from softhca.fabric.port import Port
from softhca.host import hw_counters
from softhca.scheduler import SECOND

Json = dict[str, Any]
COUNTER_NAMES = [name for name in dir(Counters()) if not name.startswith("_")]


def guid_text(guid: int) -> str:
    return f"{guid:#018x}"


def describe_counters(port: Port) -> Json:
    return {name: getattr(port.counters, name) for name in COUNTER_NAMES}


def describe_port(port: Port) -> Json:
    return {
        "port": port.number,
        "guid": guid_text(port.guid),
        "state": port.state.name,
        "link": "ib" if port.ethernet is None else "roce",
        "lid": port.lid if port.ethernet is None else 0,
        "counters": describe_counters(port),
        "hw_counters": hw_counters.by_name(port.hw_counters),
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


def describe_node(cluster: Cluster, machine: Machine) -> Json:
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
        "processes": describe_processes(machine),
        "devices": [
            {
                "name": name,
                "adapter": machine.kind,
                "guid": guid_text(adapter.guid),
                "description": adapter.description,
                "ports": [describe_port(port) for port in adapter.ports.values()],
                "objects": dict(objects.get(name, {})),
            }
            for name, adapter in machine.adapters.items()
        ],
    }


def describe_link(link: Link, injector: Injector) -> Json:
    ends: list[Json] = [
        {
            "node": port.node.description,
            "guid": guid_text(port.node.guid),
            "port": port.number,
            "state": port.state.name,
            "counters": describe_counters(port),
            "errors": errors_of(port),
            "waited": port.egress.waited / SECOND,
        }
        for port in (link.near, link.far)
    ]
    width, speed = best_rate(link, *injector.original_rates.get(link, (link.top_width, link.top_speed)))
    trouble = link_trouble(link, (width, speed))
    if errors := dict.fromkeys(name for end in ends for name in end["errors"]):
        trouble.append(f"errors: {', '.join(errors)}")
    return {
        "ends": ends,
        "state": link.near.state.name,
        "width": f"{link.width.lanes}X",
        "speed": link.speed.name,
        "capacity": link.capacity,
        "best_width": f"{width.lanes}X",
        "best_speed": speed.name,
        "trouble": trouble,
    }


def describe(cluster: Cluster, injector: Injector) -> Json:
    return {
        "nodes": [describe_node(cluster, machine) for machine in cluster.machines.values()],
        "switches": [
            {
                "name": switch.description,
                "guid": guid_text(switch.guid),
                "lid": 0 if cluster.is_roce else switch.ports[0].lid,
                "ports": len(switch.ports) - 1,
                "dead": is_dead(switch, injector.pulled),
            }
            for switch in cluster.subnet.switches
        ],
        "links": [describe_link(link, injector) for link in cluster.subnet.links],
    }
