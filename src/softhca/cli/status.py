"""`softhca status`, for people and for programs."""

import json
from collections import Counter
from collections.abc import Iterator

from softhca.api.client import Fabric
from softhca.cli.health import Health
from softhca.cli.links import Json, is_down, natural_order, width_and_speed
from softhca.cli.table import Row, count, section

MAX_BOOTED_PORTS = 1024  # Each port's sysfs files take up to a megabyte.
MAX_AWAITED_PORTS = 100  # So many boot in less than a second.
MAX_LISTED_PORTS = 32  # A fabric with more cabled adapter ports is summed up.
MAX_ROWS = 10
BITS_PER_MEGABIT = 1e6
MORE = "`softhca status PLACE` shows one node or switch, and `softhca status --all` everything."


def print_json(fabric: Fabric, at: str | None, shows_all: bool) -> None:
    """Boots each node, so that its sysfs folder exists, unless that would take too much memory."""
    status = fabric.status(at)
    ports = sum(len(device["ports"]) for node in status["nodes"] for device in node["devices"])
    if at is not None:
        _ = [fabric.node(node["name"]) for node in status["nodes"]]
    elif ports <= (MAX_BOOTED_PORTS if shows_all else MAX_AWAITED_PORTS):
        _ = fabric.nodes
        status = fabric.status()
    elif ports <= MAX_BOOTED_PORTS:
        fabric.boot_in_background()
    print(json.dumps(status, indent=2), flush=True)


def render(status: Json, is_of_one_place: bool, shows_all: bool) -> str:
    health, ports = Health(status), port_rows(status)
    is_summary = len(ports) > MAX_LISTED_PORTS and not (shows_all or is_of_one_place)
    parts = [health.verdict(), *health.tables(None if shows_all or is_of_one_place else MAX_ROWS)]
    if not is_of_one_place:
        parts.append(totals(status))
    if is_summary:
        switches = "" if status["switches"][MAX_ROWS:] else switch_table(status)
        parts += [rate_table(status), switches, process_table(status), MORE]
    else:
        parts += [
            section(("NODE", "ADDRESS", "DEVICE", "PORT", "STATE", "LID", "GUID", "IN USE"), ports),
            switch_table(status),
            link_table(status) if is_of_one_place else "",
            object_table(status),
        ]
    return "\n\n".join(filter(None, parts))


def port_rows(status: Json) -> list[Row]:
    cabled = {(end["guid"], end["port"]) for link in status["links"] for end in link["ends"]}
    rows: list[Row] = []
    for node in status["nodes"]:
        for device in node["devices"]:
            objects = ", ".join(f"{number} {kind}" for kind, number in device["objects"].items())
            for port in device["ports"]:
                if (device["guid"], port["port"]) in cabled:
                    place = (node["name"], node["address"], device["name"], port["port"])
                    rows.append((*place, port["state"], port["lid"], port["guid"], objects))
    return rows


def switch_table(status: Json) -> str:
    switches = sorted(status["switches"], key=lambda one: natural_order(one["place"]))
    rows = [(one["place"], one["ports"], one["lid"], one["guid"], one["name"]) for one in switches]
    headings = ("SWITCH", "PORTS", "LID", "GUID", "DESCRIPTION")
    # The description is left out where it would only repeat the names.
    width = len(headings) - all(one["place"] == one["name"] for one in switches)
    return section(headings[:width], [row[:width] for row in rows])


def rate_of(link: Json) -> str:
    if is_down(link):
        return ""
    limit = "" if link["capacity"] is None else f", held to {link['capacity'] / BITS_PER_MEGABIT:g} Mb/s"
    return width_and_speed(link) + limit


def state_of(link: Json) -> str:
    """The ends differ only while a subnet manager activates them."""
    return "/".join(dict.fromkeys(end["state"] for end in link["ends"]))


def rate_table(status: Json) -> str:
    kinds = Counter((state_of(link), rate_of(link)) for link in status["links"])
    return section(
        ("LINKS", "STATE", "RATE"), [(number, *kind) for kind, number in kinds.most_common()], MAX_ROWS
    )


def link_table(status: Json) -> str:
    """The links of one node or switch, each with that end first."""
    own = {one["guid"] for node in status["nodes"] for one in node["devices"]}
    own |= {switch["guid"] for switch in status["switches"]}
    rows = []
    for link in status["links"]:
        ends = sorted(link["ends"], key=lambda end: end["guid"] not in own)
        rows.append((*(end["place"] for end in ends), state_of(link), rate_of(link)))
    return section(("PORT", "CABLED TO", "STATE", "RATE"), rows)


def processes_of(status: Json) -> Iterator[tuple[Row, Json]]:
    for node in status["nodes"]:
        for process in node["processes"]:
            yield (node["name"], process["pid"], process["device"]), process


def process_table(status: Json) -> str:
    kinds = ("qps", "cqs", "srqs", "mrs")
    rows = [(*owner, *(len(process[kind]) for kind in kinds)) for owner, process in processes_of(status)]
    return section(("NODE", "PID", "DEVICE", *map(str.upper, kinds)), rows, MAX_ROWS)


def object_table(status: Json) -> str:
    rows = [(*owner, *row) for owner, process in processes_of(status) for row in objects_of(process)]
    return section(("NODE", "PID", "DEVICE", "OBJECT", "DETAILS"), rows)


def objects_of(process: Json) -> Iterator[tuple[str, str]]:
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


def describe_cq(cq: Json) -> str:
    unpolled = "an unknown number" if cq["unpolled"] is None else cq["unpolled"]
    arming = "armed" + " for solicited completions" * cq["solicited_only"] if cq["armed"] else "not armed"
    return f"{cq['entries']} entries, {unpolled} unpolled, {arming}"


def totals(status: Json) -> str:
    counts = (
        count(len(status["nodes"]), "node"),
        count(len(status["switches"]), "switch", "switches"),
        count(sum(len(node["devices"]) for node in status["nodes"]), "adapter"),
        count(len(status["links"]), "link"),
    )
    return ", ".join(counts)
