"""What it costs to start a fabric, and to leave one idle."""

import os
import time
from functools import partial
from pathlib import Path

from method import BASELINE, GIGA, MEGA, ROUNDS, SOFTHCA, compare, output

from softhca import Fabric

IDLE_SECONDS = 3


def start_and_stop(softhca: str, *command: str) -> float:
    start = time.perf_counter()
    output(softhca, *command, "--", "true")
    return time.perf_counter() - start


def idle() -> None:
    def cpu_seconds(pid: int | None) -> float:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / GIGA

    with Fabric() as fabric:
        for node in fabric.nodes:
            node.run(["ibv_devinfo"], check=True, capture_output=True)
        time.sleep(IDLE_SECONDS)
        before = cpu_seconds(fabric.pid)
        time.sleep(IDLE_SECONDS)
        used = cpu_seconds(fabric.pid) - before
        pages = int(Path(f"/proc/{fabric.pid}/statm").read_text().split()[1])
    megabytes = pages * os.sysconf("SC_PAGESIZE") / MEGA
    print(f"An idle fabric: {used:.6f} s of CPU in {IDLE_SECONDS} s, {megabytes:.0f} MB resident")


def main() -> None:
    peers = {"baseline": partial(start_and_stop, f"{BASELINE}/bin/softhca", "run")} if BASELINE else {}
    compare(
        "softhca run -- true", "s", peers, {"softhca": partial(start_and_stop, SOFTHCA, "run")}, 3 * ROUNDS
    )
    idle()


if __name__ == "__main__":
    main()
