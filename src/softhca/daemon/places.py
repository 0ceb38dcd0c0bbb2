"""Finds the place that a user names for a fault or a capture: NODE[:DEVICE][:PORT], or SWITCH[:PORT]."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from softhca.daemon.cluster import Cluster
from softhca.daemon.machines import Machine
from softhca.fabric.node import FabricNode
from softhca.fabric.port import Port
from softhca.support.errors import FabricError

FORM = "NODE[:DEVICE][:PORT]"


class PlaceWords(NamedTuple):
    name: str
    device: str | None = None
    port: str | None = None


class Place(NamedTuple):
    nodes: Sequence[FabricNode]
    """The adapters and switches at this place."""
    port: str | None = None
    machine: Machine | None = None
    devices: Sequence[str] = ()
    """The names that `machine` has for those adapters."""

    @property
    def ports(self) -> list[Port]:
        ports = (port for node in self.nodes for port in node.ports.values())
        return [port for port in ports if self.port in (None, str(port.number))]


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


def find_place(cluster: Cluster, text: str | None) -> Place:
    """Takes the first reading whose name exists. None stands for the whole fabric."""
    if text is None:
        return Place(cluster.subnet.nodes)
    for words in readings(text):
        if (place := find_switch(cluster, words) or find_adapters(cluster, words)) is not None:
            return place
    if text.count(":") <= FORM.count(":"):
        cluster.find(text.partition(":")[0])  # If there is no such node, its error lists those that exist.
    raise FabricError(f"there is no place {text!r}: the form is {FORM}")


def find_switch(cluster: Cluster, words: PlaceWords) -> Place | None:
    switches = [
        one for one in cluster.subnet.switches if words.name in (one.description, f"{one.guid:#018x}")
    ]
    if len(switches) > 1:
        raise FabricError(f"{len(switches)} switches are called {words.name!r}: use a GUID")
    if switches and words.device is not None:
        raise FabricError(f"{words.name!r} is a switch, so only a port's number can follow it")
    return Place(switches, words.port) if switches else None


def find_adapters(cluster: Cluster, words: PlaceWords) -> Place | None:
    machine = None
    with suppress(FabricError):
        machine = cluster.find(words.name)
    if machine is None:
        return None
    devices = [name for name in machine.adapters if words.device in (None, name)]
    if not devices:
        raise FabricError(
            f"{machine.name} has no device {words.device!r}: it has {', '.join(machine.adapters)}"
        )
    return Place([machine.adapters[name] for name in devices], words.port, machine, devices)
