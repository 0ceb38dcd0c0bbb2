"""Runs one traffic pattern under two routing engines of OpenSM, and draws where the traffic has gone.

Usage: python examples/compare_routing.py [TOPOLOGY [ENGINE...]]

Each node of the first half writes to one node of the second half. Each engine leaves a picture, ENGINE.svg.
"""

import sys
from contextlib import ExitStack
from subprocess import DEVNULL, PIPE
from tempfile import TemporaryDirectory

from softhca import Fabric

SLOWDOWN = 2000
GIGABIT = 1e9
FIRST_TCP_PORT = 18515


def route(fabric, engine):
    """OpenSM writes the forwarding tables once, and ends."""
    with TemporaryDirectory() as folder:
        node = fabric.nodes[0]
        environment = node.environment() | {"OSM_CACHE_DIR": folder, "OSM_TMP_DIR": folder}
        options = ["--once", "--routing_engine", f"{engine},no_fallback", "--log_file", f"{folder}/log"]
        node.run(["opensm", *options], env=environment, check=True, stdout=DEVNULL)


def active_ports(fabric):
    """For each node, the options that make perftest use a port that has a cable."""
    return {
        node["name"]: ["--ib-dev", device["name"], "--ib-port", str(port["port"])]
        for node in fabric.status()["nodes"]
        for device in reversed(node["devices"])
        for port in reversed(device["ports"])
        if port["state"] == "ACTIVE"
    }


def measure(fabric, flows, seconds=4):
    """Runs all flows at once, and returns the bits a second of each.

    A flow is a source, a target, and any further options for perftest. The flows do not start at quite the
    same moment, so only the middle half of their time counts.
    """
    ports = active_ports(fabric)
    timing = [f"--duration={seconds}", f"--margin={seconds // 4}"]
    with ExitStack() as stack:

        def start(node, *options):
            # With stdbuf, perftest prints each line at once.
            command = ["stdbuf", "-oL", "ib_write_bw", "-F", "--report_gbits", *timing, *ports[node.name]]
            process = stack.enter_context(node.popen([*command, *options], stdout=PIPE, text=True))
            stack.callback(process.kill)
            return process

        numbered = enumerate(flows, start=FIRST_TCP_PORT)
        flows = [(source, target, [f"--port={port}", *more]) for port, (source, target, *more) in numbered]
        for server in [start(target, *options) for _, target, options in flows]:
            next(line for line in server.stdout if "Waiting for client" in line)
        clients = [start(source, *options, target.name) for source, target, options in flows]
        # The last line but one has the size, the count, the peak rate and the average rate.
        return [float(client.stdout.readlines()[-2].split()[3]) * GIGABIT for client in clients]


def compare(topology="fat-tree:4", *engines):
    for engine in engines or ("minhop", "ftree"):
        with Fabric(topology=topology, sm="none", slowdown=SLOWDOWN) as fabric:
            route(fabric, engine)
            nodes, half = fabric.nodes, len(fabric.nodes) // 2
            rates = measure(fabric, zip(nodes[:half], nodes[-half:], strict=True))
            print(f"{engine}:", *(round(rate * SLOWDOWN / GIGABIT) for rate in rates), "Gb/s")
            nodes[0].run([sys.executable, "-m", "softhca", "draw", "--load", f"{engine}.svg"], check=True)


if __name__ == "__main__":
    compare(*sys.argv[1:])
