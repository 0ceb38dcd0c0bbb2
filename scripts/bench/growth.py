"""How the costs of management grow with the size of the fabric."""

import re
import time
from pathlib import Path

from management import RADIX, bring_up, discover
from method import GIGA, MEGA

from softhca import Fabric

LARGE_RADIX = 40  # 16,000 nodes
LIDS_PER_BLOCK = 64


def peak_megabytes(pid: int | None) -> float:
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / MEGA


def costs(radix: int) -> dict[str, float]:
    nodes, switches = radix**3 // 4, 5 * radix**2 // 4
    start = time.perf_counter()
    with Fabric(topology=f"fat-tree:{radix}", quiet=True):
        builtin = time.perf_counter() - start
    with Fabric(topology=f"fat-tree:{radix}", sm="none", quiet=True) as fabric:
        environment = fabric.node("node1").environment()
        return {
            "nodes": nodes,
            "table blocks": switches * ((nodes + switches) // LIDS_PER_BLOCK + 1),
            "built-in start, s": builtin,
            "OpenSM, s": bring_up(environment),
            "ibnetdiscover, s": discover(environment, radix)[0],
            "daemon's CPU, s": int(Path(f"/proc/{fabric.pid}/schedstat").read_text().split()[0]) / GIGA,
            "daemon's peak, MB": peak_megabytes(fabric.pid),
        }


def main() -> None:
    small, large = costs(RADIX), costs(LARGE_RADIX)
    print(f"Growth from fat-tree:{RADIX} to fat-tree:{LARGE_RADIX}")
    for name, value in small.items():
        print(f"  {name:18}{value:10.2f}{large[name]:12.2f}  {large[name] / value:.1f}x")


if __name__ == "__main__":
    main()
