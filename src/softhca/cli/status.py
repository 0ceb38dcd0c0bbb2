"""`softhca status`, for people."""

from collections.abc import Sequence
from typing import Any


def printable(text: str) -> str:
    """A name from a file must not steer the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join(f"{cell!s:{width}}" for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


def render(status: dict[str, Any]) -> str:
    rows: list[Sequence[object]] = [("NODE", "ADDRESS", "DEVICE", "PORT", "STATE", "LID", "GUID", "IN USE")]
    for node in status["nodes"]:
        for device in node["devices"]:
            objects = ", ".join(f"{number} {kind}" for kind, number in device["objects"].items())
            for port in device["ports"]:
                place = (node["name"], node["address"], device["name"], port["port"])
                rows.append((*place, port["state"], port["lid"], port["guid"], objects))
    switches: list[Sequence[object]] = [("SWITCH", "PORTS", "LID", "GUID")]
    switches += [
        (printable(one["name"]), one["ports"], one["lid"], one["guid"]) for one in status["switches"]
    ]
    return "\n\n".join([totals(status), *(table(part) for part in (rows, switches) if part[1:])])


def totals(status: dict[str, Any]) -> str:
    counts = (
        count(len(status["nodes"]), "node", "nodes"),
        count(len(status["switches"]), "switch", "switches"),
        count(sum(len(node["devices"]) for node in status["nodes"]), "adapter", "adapters"),
        count(len(status["links"]), "link", "links"),
    )
    return ", ".join(counts)
