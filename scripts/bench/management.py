"""Measures OpenSM's bring-up and ibnetdiscover beside ibsim."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from method import compare

from softhca import Fabric

RADIX = 18  # 1,458 nodes
TIMEOUT = 1800
IBSIM_LIBRARIES = ("/usr/lib", "*/umad2sim/libumad2sim.so")
Environment = Mapping[str, str]


def timed(command: list[str], environment: Environment, folder: str) -> tuple[float, str]:
    start = time.perf_counter()
    result = subprocess.run(
        command, env=environment, cwd=folder, check=True, capture_output=True, text=True, timeout=TIMEOUT
    )
    return time.perf_counter() - start, result.stdout


def bring_up(environment: Environment) -> float:
    with tempfile.TemporaryDirectory() as folder:
        own = {**environment, "OSM_CACHE_DIR": folder, "OSM_TMP_DIR": folder}
        seconds, _ = timed(["opensm", "--once", "-f", f"{folder}/log"], own, folder)
        if "SUBNET UP" not in Path(folder, "log").read_text():
            raise SystemExit("OpenSM did not bring the subnet up")
    return seconds


def discover(environment: Environment, radix: int) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as folder:
        seconds, found = timed(["ibnetdiscover"], environment, folder)
    if len(re.findall(r"^Ca\b", found, re.MULTILINE)) != radix**3 // 4:
        raise SystemExit("ibnetdiscover did not find every node")
    return seconds, found


@contextmanager
def on_softhca(topology: str | Path) -> Iterator[Environment]:
    with Fabric(topology=topology, sm="none", quiet=True) as fabric:
        yield fabric.node("node1").environment()


@contextmanager
def on_ibsim(topology: Path) -> Iterator[Environment]:
    library = next(Path(IBSIM_LIBRARIES[0]).glob(IBSIM_LIBRARIES[1]))
    environment = {**os.environ, "IBSIM_SOCKNAME": f"softhca-bench-{os.getpid()}"}
    command = ["stdbuf", "-oL", "ibsim", "-s", "-n", "-N", "4096", "-S", "1024", "-P", "32768", str(topology)]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as ibsim:
        try:
            if not any(b"simulator ready" in line for line in ibsim.stdout):
                raise SystemExit("ibsim did not start")
            first_adapter = re.search(r'^Ca\s+\d+ "(.*?)"', topology.read_text(), re.MULTILINE)[1]
            yield {**environment, "LD_PRELOAD": str(library), "SIM_HOST": first_adapter}
        finally:
            ibsim.kill()


def fresh(simulator: Callable, topology: Path, measure: Callable[[Environment], float]) -> float:
    with simulator(topology) as environment:
        return measure(environment)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        topology = Path(folder, "fat-tree")
        with on_softhca(f"fat-tree:{RADIX}") as environment:
            topology.write_text(discover(environment, RADIX)[1])
        measures = {"OpenSM bring-up": bring_up, "ibnetdiscover": lambda where: discover(where, RADIX)[0]}
        for title, measure in measures.items():
            peer, ours = (
                partial(fresh, simulator, topology, measure) for simulator in (on_ibsim, on_softhca)
            )
            compare(f"{title}, fat-tree:{RADIX}", "s", {"ibsim": peer}, {"softhca": ours})


if __name__ == "__main__":
    main()
