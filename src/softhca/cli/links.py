"""The links of a fabric's status, as `status`, `top` and `draw` read them."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from softhca.support.text import printable

Json = dict[str, Any]
BITS_PER_BYTE = 8


@dataclass(frozen=True, eq=False)
class Direction:
    """One direction of a link. `sender` and `receiver` are the link's two ends in the status."""

    link: Json
    sender: Json
    receiver: Json

    @property
    def sent(self) -> int:
        """The bytes since the start, with their headers."""
        return int(self.sender["sent"])


def directions(status: Json) -> list[Direction]:
    return [Direction(link, *link["ends"][::step]) for link in status["links"] for step in (1, -1)]


def is_down(link: Json) -> bool:
    return bool(link["state"] == "DOWN")


def width_and_speed(link: Json) -> str:
    return f"{link['width']} {link['speed']}"


def defects_of(link: Json) -> list[str]:
    """The link's trouble without its error counters, which may be from long ago."""
    return [one for one in link["trouble"] if not one.startswith("errors:")]


def shared_defects(status: Json) -> list[str]:
    """What is wrong with all links, as without a subnet manager. Said once, it does not hide the rest."""
    links = [link for link in status["links"] if not is_down(link)]
    if len(links) < 2:
        return []
    return [one for one in defects_of(links[0]) if all(one in link["trouble"] for link in links)]


def dead_switches(status: Json) -> list[str]:
    return [switch["guid"] for switch in status["switches"] if switch["dead"]]


def touches(link: Json, guids: Collection[str]) -> bool:
    return any(end["guid"] in guids for end in link["ends"])


class PortNames:
    """Names an end of a link by its place, but leaves out a node's only adapter and its only port."""

    def __init__(self, status: Json) -> None:
        self.names = {switch["guid"]: switch["place"] for switch in status["switches"]}
        self.with_one_port = set()
        for node in status["nodes"]:
            for device in node["devices"]:
                self.names[device["guid"]] = node["name"] + f":{device['name']}" * (len(node["devices"]) > 1)
                if len(device["ports"]) == 1:
                    self.with_one_port.add(device["guid"])

    def of_node(self, guid: str) -> str:
        return printable(self.names[guid])

    def of(self, end: Json) -> str:
        return self.of_node(end["guid"]) + f":{end['port']}" * (end["guid"] not in self.with_one_port)


def natural_order(name: str) -> list[tuple[str, int]]:
    """A key that sorts leaf2 before leaf10."""
    return [(letters, int(digits or 0)) for letters, digits in re.findall(r"([^0-9]*)([0-9]{0,18})", name)]
