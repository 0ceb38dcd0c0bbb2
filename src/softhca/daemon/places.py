"""Finds the place that a user names for a fault, a capture or the status, and names places in turn.

A place is NODE[:DEVICE][:PORT], SWITCH[:PORT], or LID[:PORT] with a port's local identifier (LID).
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from softhca.daemon.cluster import Cluster, guid_in, guid_text
from softhca.daemon.machines import Machine
from softhca.fabric.node import FabricNode
from softhca.fabric.port import Port
from softhca.fabric.switch import Switch
from softhca.support.errors import FabricError
from softhca.support.text import suggest_names

FORMS = "NODE[:DEVICE][:PORT], SWITCH[:PORT] or LID[:PORT]"
LID = re.compile(r"0|[1-9]\d{0,4}|0x[\da-f]{1,4}", re.ASCII | re.IGNORECASE)
# A managed Mellanox switch has its host name in its description, as in "MF0;leaf1:MQM8700/U1".
MANAGED_SWITCH = re.compile(r"MF\d+;([^:]+):.*")

SwitchNames = dict[str, list[Switch]]


class PlaceWords(NamedTuple):
    name: str
    device: str | None = None
    port: str | None = None


class Place(NamedTuple):
    text: str | None
    """What the user has called it. None stands for the whole fabric."""
    ports: Sequence[Port]
    machine: Machine | None = None

    @property
    def nodes(self) -> set[FabricNode]:
        """The adapters and switches at this place."""
        return {port.node for port in self.ports}


def readings(text: str) -> Iterator[PlaceWords]:
    """A GUID or a switch's name may have colons of its own, so there are several ways to split a place."""
    head, colon, last = text.rpartition(":")
    has_port = bool(colon) and last.isdecimal()
    if has_port:
        yield PlaceWords(head, port=last)
    yield PlaceWords(text)
    name, colon, device = (head if has_port else text).rpartition(":")
    if colon:
        yield PlaceWords(name, device, last if has_port else None)


def begins_with_lid(text: str) -> bool:
    return LID.fullmatch(text.partition(":")[0].strip()) is not None


def switch_names(cluster: Cluster) -> SwitchNames:
    """The switches by their descriptions, and by their host names unless a node has the same."""
    names: SwitchNames = {}
    for switch in cluster.subnet.switches:
        names.setdefault(switch.description, []).append(switch)
        if (managed := MANAGED_SWITCH.fullmatch(switch.description)) and managed[1] not in cluster.machines:
            names.setdefault(managed[1], []).append(switch)
    return names


def place_names(cluster: Cluster) -> dict[FabricNode, str]:
    """For each adapter and switch, the shortest name that `find_place` takes for it alone."""
    names: dict[FabricNode, str] = {one: guid_text(one.guid) for one in cluster.subnet.switches}
    for name, (switch, *others) in switch_names(cluster).items():
        if name and name.isprintable() and not others:
            names[switch] = name
    for machine in cluster.in_order:
        names |= {adapter: f"{machine.name}:{device}" for device, adapter in machine.adapters.items()}
    return names


def find_place(cluster: Cluster, text: str | None) -> Place:
    """Takes the first reading whose name exists."""
    if text is None:
        return Place(None, [port for node in cluster.subnet.nodes for port in node.ports.values()])
    switches = switch_names(cluster)
    for words in readings(text):
        if (named := find_name(cluster, switches, words)) is not None:
            return narrow(named._replace(text=text), words)
    raise FabricError(f"there is no place {text!r}: {advise(cluster, switches, text.partition(':')[0])}")


def find_name(cluster: Cluster, switches: SwitchNames, words: PlaceWords) -> Place | None:
    """Names come before LIDs, and LIDs before GUIDs."""
    name = words.name
    if name not in switches and name not in cluster.machines and (place := find_lid(cluster, words)):
        return place
    guid = guid_in(name)
    found = switches.get(name) or [one for one in cluster.subnet.switches if one.guid == guid]
    if len(found) > 1:
        guids = ", ".join(guid_text(one.guid) for one in found[:2])
        raise FabricError(f"{len(found)} switches are called {name!r}: use a LID, or a GUID such as {guids}")
    if found:
        return Place(name, found[0].by_number)
    if (machine := cluster.look_up(name)) is None:
        return None
    return Place(name, [port for one in machine.adapters.values() for port in one.ports.values()], machine)


def find_lid(cluster: Cluster, words: PlaceWords) -> Place | None:
    """As in perfquery, a port's number after the LID names a port of the same switch or adapter."""
    if cluster.is_roce or not LID.fullmatch(words.name):
        return None
    lid = int(words.name, 0)
    owners = [port for node in cluster.subnet.nodes for port in node.ports.values() if port.has_lid(lid)]
    if len(owners) > 1:
        raise FabricError(f"both {owners[0]} and {owners[1]} have LID {lid}: use a name or a GUID")
    if not owners:
        return None
    node = owners[0].node
    machine = next((one for one in cluster.in_order if node in one.adapters.values()), None)
    is_one_port = machine is not None and words.port is None
    return Place(words.name, owners if is_one_port else list(node.ports.values()), machine)


def narrow(place: Place, words: PlaceWords) -> Place:
    """Leaves the ports that have the device and the number which follow the name."""
    ports, machine = place.ports, place.machine
    if words.device is not None:
        if machine is None:
            raise FabricError(f"{words.name!r} is a switch, so only a port's number can follow it")
        if words.device not in machine.adapters:
            devices = ", ".join(machine.adapters)
            raise FabricError(f"{machine.name} has no device {words.device!r}: it has {devices}")
        ports = [port for port in ports if port.node is machine.adapters[words.device]]
    if not (ports := [port for port in ports if words.port in (None, str(port.number))]):
        raise FabricError(f"there is no place {place.text!r}: {words.name!r} has no such port")
    return place._replace(ports=ports)


def advise(cluster: Cluster, switches: SwitchNames, name: str) -> str:
    """Says what to do about an unknown place that begins with this name."""
    if name not in switches and name not in cluster.machines:
        if LID.fullmatch(name):
            return "RoCE has no LIDs" if cluster.is_roce else f"no port has LID {int(name, 0)}"
        usable = [text for node, text in place_names(cluster).items() if isinstance(node, Switch)]
        shared = [text for text, found in switches.items() if len(found) > 1]
        if suggestion := suggest_names(name, [*cluster.machines, *usable, *shared]):
            return suggestion
    return f"the forms are {FORMS}, and `softhca status --all` lists the names"
