"""The first part of `softhca status`: a line on the fabric's health, and a table for each kind of trouble."""

from softhca.cli.links import Json, is_down
from softhca.cli.table import Row, count, section

NAMED_NODES = 3


def is_active(link: Json) -> bool:
    return all(end["state"] == "ACTIVE" for end in link["ends"])


def is_slow(link: Json) -> bool:
    return not is_down(link) and (link["width"], link["speed"]) != (link["best_width"], link["best_speed"])


def fault_row(fault: Json) -> Row:
    when = "in force" if fault["due_in"] is None else f"in {fault['due_in']:.1f} s"
    return fault["fault"], fault["at"] or "everywhere", fault["links"], when


def error_row(end: Json) -> Row:
    return end["place"], ", ".join(f"{name} {value}" for name, value in end["errors"].items())


class Health:
    def __init__(self, status: Json) -> None:
        self.status = status
        self.dead = [switch for switch in status["switches"] if switch["dead"]]
        # The row of a dead switch stands for all of its links.
        self.lost_peers: dict[str, list[Json]] = {switch["guid"]: [] for switch in self.dead}
        others = []
        for link in status["links"]:
            ends = link["ends"]
            for end, peer in (ends, ends[::-1]):
                if end["guid"] in self.lost_peers:
                    self.lost_peers[end["guid"]].append(peer)
            if not any(end["guid"] in self.lost_peers for end in ends):
                others.append(link)
        self.down = list(filter(is_down, others))
        self.slow = list(filter(is_slow, others))
        self.waiting = [link for link in others if not is_down(link) and not is_active(link)]
        ends = [end for link in status["links"] for end in link["ends"] if end["errors"]]
        self.erring = sorted(ends, key=lambda end: -max(end["errors"].values()))

    def verdict(self) -> str:
        faults, links = self.status["faults"], len(self.status["links"])
        to_come = sum(fault["due_in"] is not None for fault in faults)
        findings = (
            (len(faults) - to_come, "fault in force", "faults in force"),
            (len(self.dead), "dead switch", "dead switches"),
            (len(self.down), "link down", "links down"),
            (len(self.slow), "slow link", "slow links"),
            (len(self.waiting), "link not yet active", "links not yet active"),
            (len(self.erring), "port with errors", "ports with errors"),
        )
        later = f"; {count(to_come, 'fault')} to come" if to_come else ""
        if trouble := [count(*finding) for finding in findings if finding[0]]:
            return f"Not healthy: {', '.join(trouble)}{later}"
        if not links:
            return "No cables"
        return f"Healthy: {count(links, 'link')} active at full rate, no errors{later or ', no faults'}"

    def dead_rows(self) -> list[Row]:
        owners = {one["guid"]: node["name"] for node in self.status["nodes"] for one in node["devices"]}
        rows: list[Row] = []
        for switch in self.dead:
            peers = self.lost_peers[switch["guid"]]
            nodes = list(dict.fromkeys(owners[peer["guid"]] for peer in peers if peer["guid"] in owners))
            more = f" and {len(nodes) - NAMED_NODES} more" if nodes[NAMED_NODES:] else ""
            rows.append((switch["place"], len(peers), ", ".join(nodes[:NAMED_NODES]) + more))
        return rows

    def tables(self, limit: int | None) -> list[str]:
        links = [*self.down, *self.slow, *(link for link in self.waiting if not is_slow(link))]
        link_rows = [(*(end["place"] for end in link["ends"]), link["trouble"][0]) for link in links]
        return [
            section(("FAULT", "AT", "LINKS", "WHEN"), list(map(fault_row, self.status["faults"])), limit),
            section(("DEAD SWITCH", "LINKS DOWN", "NODES ON IT"), self.dead_rows(), limit),
            section(("LINK FROM", "TO", "TROUBLE"), link_rows, limit),
            section(("PORT", "ERRORS"), list(map(error_row, self.erring)), limit),
        ]
