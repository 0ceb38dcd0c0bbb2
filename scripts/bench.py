"""Measures softhca beside its peers. Runs alternate, and each figure is a median. See docs/performance.md."""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from softhca import Fabric
from softhca.adapters.kinds import KINDS

ROUNDS = 5
SOFTHCA = str(Path(sys.executable).with_name("softhca"))
MIB = 1 << 20
IDLE_SECONDS = 3
AVERAGE_LATENCY, AVERAGE_BANDWIDTH = 5, 3  # columns of perftest's reports
Measure = Callable[[], float]


def output(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True, timeout=300
    ).stdout


def perftest(adapter: str, program: str, size: int, iterations: int, column: int) -> float:
    report = output(SOFTHCA, "pair", "--adapter", adapter, "--", program, "-F", "-s", size, "-n", iterations)
    return float(re.findall(rf"^ {size} .*", report, re.MULTILINE)[0].split()[column])


def latency(adapter: str) -> Measure:
    return lambda: perftest(adapter, "ib_send_lat", 64, 50_000, AVERAGE_LATENCY)


def bandwidth(adapter: str) -> Measure:
    return lambda: perftest(adapter, "ib_write_bw", MIB, 4000, AVERAGE_BANDWIDTH) * MIB / 1e9


@contextmanager
def qperf_server() -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen(["qperf", "--listen_port", str(port)]) as server:
        try:
            yield port
        finally:
            server.terminate()


def qperf(port: int, test: str, size: int, scale: float) -> Measure:
    command = ("qperf", "127.0.0.1", "--listen_port", port, "-t", 1, "-uu", "-m", size, test)
    return lambda: float(re.findall(r"= +([\d.]+)", output(*command))[0]) / scale


def compare(title: str, unit: str, contenders: dict[str, Measure]) -> None:
    """A contender named "A / B" is also shown as a ratio to B."""
    rounds = [[measure() for measure in contenders.values()] for _ in range(ROUNDS)]
    figures = dict(zip(contenders, zip(*rounds, strict=True), strict=True))
    print(title)
    for name, values in figures.items():
        label, _, peer = name.partition(" / ")
        reference = next((other for key, other in figures.items() if key.partition(" / ")[0] == peer), None)
        ratio = f"{median(values) / median(reference):.2f}x {peer}" if reference else ""
        print(f"  {label:18}{median(values):8.2f} {unit:5} ({min(values):.2f} to {max(values):.2f})  {ratio}")


def for_each_adapter(measure: Callable[[str], Measure]) -> dict[str, Measure]:
    return {f"{adapter} / {'TCP' if adapter == 'soft' else 'soft'}": measure(adapter) for adapter in KINDS}


def start_and_stop(*command: str) -> float:
    start = time.perf_counter()
    output(SOFTHCA, *command, "--", "true")
    return time.perf_counter() - start


def idle() -> None:
    def cpu_seconds(pid: int | None) -> float:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9

    with Fabric() as fabric:
        for node in fabric.nodes:
            node.run(["ibv_devinfo"], check=True, capture_output=True)
        time.sleep(IDLE_SECONDS)
        before = cpu_seconds(fabric.pid)
        time.sleep(IDLE_SECONDS)
        used = cpu_seconds(fabric.pid) - before
        pages = int(Path(f"/proc/{fabric.pid}/statm").read_text().split()[1])
    megabytes = pages * os.sysconf("SC_PAGESIZE") / 1e6
    print(f"An idle fabric: {used:.6f} s of CPU in {IDLE_SECONDS} s, {megabytes:.0f} MB resident")


def main() -> None:
    with qperf_server() as port:
        compare(
            "64-byte ib_send_lat",
            "us",
            {"TCP": qperf(port, "tcp_lat", 64, 1e3)} | for_each_adapter(latency),
        )
        compare(
            "1 MiB ib_write_bw",
            "GB/s",
            {"TCP": qperf(port, "tcp_bw", MIB, 1e9)} | for_each_adapter(bandwidth),
        )
    compare("softhca run -- true", "s", {"soft": partial(start_and_stop, "run")})
    output(SOFTHCA, "vm", "--fetch")
    compare("softhca vm -- true", "s", {"emulated": partial(start_and_stop, "vm", "--emulate")})
    idle()


if __name__ == "__main__":
    main()
