"""`softhca status`, for people and for programs."""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from softhca.api.client import Fabric
from softhca.support.text import printable

MAX_BOOTED_PORTS = 1024  # Each port's sysfs files take up to a megabyte.


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join(f"{cell!s:{width}}" for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


def print_json(fabric: Fabric) -> None:
    """Boots each node, so that its sysfs folder exists, unless that would take too much memory."""
    status = fabric.status()
    if (
        sum(len(device["ports"]) for node in status["nodes"] for device in node["devices"])
        <= MAX_BOOTED_PORTS
    ):
        _ = fabric.nodes
        status = fabric.status()
    json.dump(status, sys.stdout, indent=2)
    print(flush=True)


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
    processes: list[Sequence[object]] = [("NODE", "PID", "DEVICE", "OBJECT", "DETAILS")]
    for node in status["nodes"]:
        for process in node["processes"]:
            processes += [
                (node["name"], process["pid"], process["device"], *row) for row in objects_of(process)
            ]
    return "\n\n".join([totals(status), *(table(part) for part in (rows, switches, processes) if part[1:])])


def objects_of(process: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for qp in process["qps"]:
        details = [f"{qp['service']} {qp['state']}", f"{qp['sends']} sends", f"{qp['receives']} receives"]
        if qp["srq"] is not None:
            details[-1] += f" in SRQ {qp['srq']:#x}"
        if qp["dropped"]:
            details.append(f"{qp['dropped']} dropped for want of a receive")
        if peer := qp["peer"]:
            details.insert(1, f"to QP {peer['qp']:#x}" + f" at LID {peer['lid']}" * bool(peer["lid"]))
        if qp["opfn"] is not None:
            details.append(f"OPFN {' '.join(qp['opfn']) or 'none'}")
        yield f"QP {qp['number']:#x}", ", ".join(details)
    yield from ((f"CQ {cq['handle']:#x}", describe_cq(cq)) for cq in process["cqs"])
    yield from ((f"SRQ {srq['handle']:#x}", f"{srq['receives']} receives") for srq in process["srqs"])
    yield from ((f"MR {mr['lkey']:#x}", f"{mr['length']} bytes") for mr in process["mrs"])


def describe_cq(cq: dict[str, Any]) -> str:
    unpolled = "an unknown number" if cq["unpolled"] is None else cq["unpolled"]
    arming = "armed" + " for solicited completions" * cq["solicited_only"] if cq["armed"] else "not armed"
    return f"{cq['entries']} entries, {unpolled} unpolled, {arming}"


def totals(status: dict[str, Any]) -> str:
    counts = (
        count(len(status["nodes"]), "node", "nodes"),
        count(len(status["switches"]), "switch", "switches"),
        count(sum(len(node["devices"]) for node in status["nodes"]), "adapter", "adapters"),
        count(len(status["links"]), "link", "links"),
    )
    return ", ".join(counts)
