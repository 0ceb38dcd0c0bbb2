"""What it costs to make and destroy memory regions, queue pairs (QPs) and connections."""

import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from method import KILO, SETTLING_TIME, TIMEOUT, Ends, baseline_ends, compare, ends_of, output

from softhca import Fabric

CROWD = 30_000
CONNECTIONS = 200
SERVER_START = 0.3  # cmtime's server does not say when it listens.


def microseconds(program: Path, *arguments: object, ends: Ends) -> float:
    return float(output(program, *arguments, env=ends.server))


def connection(ends: Ends) -> float:
    """The client's microseconds for all steps of one connection. cmtime's server never ends by itself."""
    command = ["cmtime", "-c", str(CONNECTIONS)]
    with subprocess.Popen(command, env=ends.server, stdout=subprocess.DEVNULL) as server:
        try:
            time.sleep(SERVER_START)
            report = output(*command, "-s", ends.address, env=ends.client)
        finally:
            server.kill()
    return sum(map(float, re.findall(r"^[a-z ]+:.* ([\d.]+)$", report, re.MULTILINE)))


def longest_pause(program: Path, ends: Ends) -> float:
    """The milliseconds of a bystander's slowest WRITE, until a while after the crowd's program has ended."""
    command = [program, "longest_write"]
    with subprocess.Popen(
        command, env=ends.client, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as bystander:
        bystander.stdout.readline()
        output(program, "crowd", CROWD, env=ends.server)
        time.sleep(2 * SETTLING_TIME)
        return float(bystander.communicate(timeout=TIMEOUT)[0]) / KILO


def main() -> None:
    with ExitStack() as stack:
        program = Path(stack.enter_context(tempfile.TemporaryDirectory()), "objects")
        output("gcc", "-O2", Path(__file__).with_suffix(".c"), "-libverbs", "-o", program)
        baseline = baseline_ends(stack)
        ours = {
            kind: ends_of(stack.enter_context(Fabric(adapter=kind, quiet=True)))
            for kind in ("soft", "connectx")
        }
        measures: dict[str, Callable[..., float]] = {
            "Registering and deregistering a page": partial(microseconds, program, "registration"),
            "A QP's life": partial(microseconds, program, "qp_life"),
            "An rdma_cm connection": connection,
        }
        for title, measure in measures.items():
            peers, own = (
                {name: partial(measure, ends=one) for name, one in side.items()} for side in (baseline, ours)
            )
            compare(title, "us", peers, own)
        alone, crowded = (
            partial(microseconds, program, "registration", count, ends=ours["soft"]) for count in (0, CROWD)
        )
        compare("Registering beside idle QPs", "us", {"alone": alone}, {f"{CROWD:,} QPs": crowded}, rounds=1)
        pauses = {name: partial(longest_pause, program, one) for name, one in ours.items()}
        compare(f"The longest pause, with {CROWD:,} QPs made and destroyed", "ms", {}, pauses, rounds=1)


if __name__ == "__main__":
    main()
