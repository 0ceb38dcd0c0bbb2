"""The links of a fabric's status, as `top` and `draw` show them: one direction at a time, with names."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from softhca.fabric.rates import Speed, Width, data_rate
from softhca.support.text import printable
from softhca.wire.headers import WORD_SIZE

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
        """The bytes so far, with their headers."""
        return int(self.sender["counters"]["xmit_data"] * WORD_SIZE)

    @property
    def busy_time(self) -> float:
        """The seconds that those bytes take at the link's capacity, or without one, on hardware."""
        true_rate = data_rate(Width[f"X{self.link['width'].removesuffix('X')}"], Speed[self.link["speed"]])
        return float(self.sent * BITS_PER_BYTE / (self.link["capacity"] or true_rate))


def directions(status: Json) -> list[Direction]:
    return [Direction(link, *link["ends"][::step]) for link in status["links"] for step in (1, -1)]


def is_down(link: Json) -> bool:
    return bool(link["state"] == "DOWN")


def width_and_speed(link: Json) -> str:
    return f"{link['width']} {link['speed']}"


def trouble_of(link: Json) -> str:
    return "down" if is_down(link) else ""


def names_by_guid(status: Json) -> dict[str, str]:
    """Names each adapter and switch. Unmanaged switches all have one description, so those get their GUID."""
    uses = Counter(switch["name"] for switch in status["switches"])
    names = {one["guid"]: one["name" if uses[one["name"]] == 1 else "guid"] for one in status["switches"]}
    for node in status["nodes"]:
        names |= {device["guid"]: f"{node['name']} {device['name']}" for device in node["devices"]}
    return {guid: printable(name) for guid, name in names.items()}


def natural_order(name: str) -> list[tuple[str, int]]:
    """A key that sorts leaf2 before leaf10."""
    return [(letters, int(digits or 0)) for letters, digits in re.findall(r"([^0-9]*)([0-9]{0,18})", name)]
