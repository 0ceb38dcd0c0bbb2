"""How much of their links' rate 64 flows keep, at several slowdowns. No two of them share a link."""

import sys
from pathlib import Path

from softhca import Fabric

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from compare_routing import measure, route

FLOWS = 64
SECONDS = 20
SLOWDOWNS = (1000, 3000, 10_000)
EDR = 100e9


def main() -> None:
    for slowdown in SLOWDOWNS:
        with Fabric(topology="fat-tree:8", sm="none", slowdown=slowdown) as fabric:
            route(fabric, "ftree")
            nodes = fabric.nodes
            rates = measure(fabric, zip(nodes[:FLOWS], nodes[FLOWS:], strict=True), SECONDS)
        low, high = (rate * slowdown / EDR for rate in (min(rates), max(rates)))
        print(f"{FLOWS} flows at --slowdown {slowdown}: from {low:.0%} to {high:.0%} of a link's rate")


if __name__ == "__main__":
    main()
