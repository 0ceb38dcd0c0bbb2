"""How the benchmarks measure. Contenders take turns, and each figure is a median. See docs/performance.md."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from math import inf
from pathlib import Path
from statistics import median
from typing import NamedTuple

from softhca import Fabric
from softhca.cli.processes import is_listening

ROUNDS = int(os.environ.get("ROUNDS") or 5)
BASELINE = os.environ.get("BASELINE")
"""The virtual environment of another version of softhca, if that is to be measured too."""
SERVE_A_FABRIC = """
import json, sys, softhca
with softhca.Fabric(quiet=True) as fabric:
    one, other = fabric.nodes
    print(json.dumps([one.environment(), other.environment(), one.address]), flush=True)
    sys.stdin.read()
"""
TIMEOUT = 300
ATTEMPTS = 10
EVENT_ITERATIONS = 8000
LOOK_INTERVAL = 0.01
SETTLING_TIME = 1.7
SOFTHCA = str(Path(sys.executable).with_name("softhca"))
MIB = 1 << 20
GIGA, MEGA, KILO = 1e9, 1e6, 1e3
AVERAGE_BANDWIDTH, MESSAGE_RATE, AVERAGE_LATENCY = 3, 4, 5  # columns of perftest's reports
Measure = Callable[[], float]


class Ends(NamedTuple):
    """The environments of a server and its client, and what the client adds to the command."""

    server: Mapping[str, str]
    client: Mapping[str, str]
    address: str
    options: Sequence[str] = ()


def ends_of(fabric: Fabric, server: str = "node1", client: str = "node2") -> Ends:
    first = fabric.node(server)
    return Ends(first.environment(), fabric.node(client).environment(), first.address)


def baseline_ends(stack: ExitStack) -> dict[str, Ends]:
    """The ends of a default fabric of the baseline, under that name. It is empty if there is none."""
    if not BASELINE:
        return {}
    command = [f"{BASELINE}/bin/python", "-P", "-c", SERVE_A_FABRIC]
    owner = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    return {"baseline": Ends(*json.loads(owner.stdout.readline()))}


def output(*command: object, env: Mapping[str, str] | None = None) -> str:
    words = list(map(str, command))
    return subprocess.run(words, env=env, check=True, capture_output=True, text=True, timeout=TIMEOUT).stdout


def serve_and_call(ends: Ends, command: Sequence[str]) -> str:
    """Runs a command as the server, and then with the server's address as the client. Returns its output."""
    silent = subprocess.DEVNULL
    with subprocess.Popen(command, env=ends.server, stdout=silent, stderr=silent) as server:
        try:
            for _ in range(round(TIMEOUT / LOOK_INTERVAL)):
                if server.poll() is not None or is_listening(server.pid, []):
                    break
                time.sleep(LOOK_INTERVAL)
            report = output(*command, ends.address, env=ends.client)
            server.wait(TIMEOUT)
        finally:
            server.kill()
    return report


def perftest(ends: Ends, program: str, size: int, iterations: int, column: int) -> float:
    """perftest first measures its clock. If that fails, as it can in a guest, it reports 0 or infinity."""
    command = [program, "-F", "-s", str(size), "-n", str(iterations), *ends.options]
    for _ in range(ATTEMPTS):
        report = serve_and_call(ends, command + ["--noPeak"] * program.endswith("_bw"))
        figure = float(re.findall(rf"^ {size} .*", report, re.MULTILINE)[0].split()[column])
        if 0 < figure < inf:
            return figure
    raise SystemExit(f"{program} could not measure its clock in {ATTEMPTS} runs")


def latency(ends: Ends, iterations: int = 20_000, size: int = 64) -> Measure:
    """Half a round trip, in microseconds."""
    return lambda: perftest(ends, "ib_send_lat", size, iterations, AVERAGE_LATENCY)


def event_latency(ends: Ends) -> Measure:
    """The same for programs that sleep until each completion."""
    return latency(ends._replace(options=["-e"]), EVENT_ITERATIONS)


def message_rate(ends: Ends, iterations: int = 400_000) -> Measure:
    """Millions of 64-byte WRITEs a second."""
    return lambda: perftest(ends, "ib_write_bw", 64, iterations, MESSAGE_RATE)


def bandwidth(ends: Ends, program: str = "ib_write_bw", size: int = MIB, iterations: int = 1500) -> Measure:
    """In GB/s."""
    return lambda: perftest(ends, program, size, iterations, AVERAGE_BANDWIDTH) * MIB / GIGA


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
    """One of qperf's tests. Its result, in nanoseconds or in bytes a second, is divided by `scale`."""
    command = ("qperf", "127.0.0.1", "--listen_port", port, "-t", 1, "-uu", "-m", size, test)
    return lambda: float(re.findall(r"= +([\d.]+)", output(*command))[0]) / scale


def then_settle(measure: Measure) -> float:
    """A daemon collects its garbage a second after its programs have left. The next run waits for that."""
    figure = measure()
    time.sleep(SETTLING_TIME)
    return figure


def take_turns(contenders: Mapping[str, Measure], rounds: int = ROUNDS) -> dict[str, Sequence[float]]:
    results = [[measure() for measure in contenders.values()] for _ in range(rounds)]
    return dict(zip(contenders, zip(*results, strict=True), strict=True))


def compare(
    title: str, unit: str, peers: Mapping[str, Measure], ours: Mapping[str, Measure], rounds: int = ROUNDS
) -> None:
    """Measures all contenders in turns, and prints each figure of softhca as a ratio to that of each peer."""
    figures = take_turns({**peers, **ours}, rounds)
    print(title)
    for name, values in figures.items():
        ratios = (f"{median(values) / median(figures[peer]):.2f}x {peer}" for peer in peers if name in ours)
        spread = f"({min(values):.3g} to {max(values):.3g})"
        print(f"  {name:22}{median(values):8.3g} {unit:5} {spread:20}{', '.join(ratios)}", flush=True)
