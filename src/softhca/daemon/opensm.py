"""Runs stock OpenSM as the fabric's subnet manager, for `--sm opensm`.

A subnet manager reaches only the ports that cables connect to its own. A topology may fall into several such
groups, called islands here, and then each one needs its own OpenSM.
"""

import os
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

from softhca.api.environment import find_tool, node_variables
from softhca.daemon.cluster import Cluster, guid_text
from softhca.fabric.port import Port
from softhca.fabric.port_states import PortState
from softhca.native import signal_when_orphaned
from softhca.scheduler import MILLISECOND, SECOND
from softhca.support.errors import FabricError
from softhca.support.text import last_line

MAX_ISLANDS = 16
TIMEOUT_PER_PORT = 20 * MILLISECOND
BASE_TIMEOUT = 30 * SECOND
# Each of these names a file that OpenSM would otherwise take from the machine's own configuration.
OWN_FILES = {
    "partition_config_file": "partitions.conf",
    "qos_policy_file": "qos-policy.conf",
    "prefix_routes_file": "prefix-routes.conf",
    "log_file": "opensm.log",
}


class OpenSm:
    """One OpenSM process, which manages the island of its port."""

    def __init__(self, program: str, cluster: Cluster, port: Port) -> None:
        machine = cluster.find(hex(port.node.guid))
        cluster.boot(machine)
        self.folder = cluster.folder / "opensm" / guid_text(port.guid)
        self.folder.mkdir(parents=True)
        settings = {**OWN_FILES, "dump_files_dir": "./", "force_log_flush": "TRUE", "guid": hex(port.guid)}
        (self.folder / "opensm.conf").write_text(
            "".join(f"{key} {value}\n" for key, value in settings.items())
        )
        variables = node_variables(cluster.folder, machine.name, os.environ)
        with open(self.folder / "output", "wb") as output:
            self.process = subprocess.Popen(
                [program, "--config", "opensm.conf"],
                cwd=self.folder,
                env={**os.environ, **variables, "OSM_CACHE_DIR": ".", "OSM_TMP_DIR": "."},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                preexec_fn=lambda: signal_when_orphaned(signal.SIGKILL),  # noqa: PLW1509
            )

    def is_up(self) -> bool:
        if self.process.poll() is not None:
            raise FabricError(
                f"OpenSM ended with status {self.process.returncode}: {last_line_in(self.folder / 'output')}"
            )
        log = self.folder / OWN_FILES["log_file"]
        return log.exists() and b"SUBNET UP" in log.read_bytes()

    def stop(self) -> None:
        """Kills the process. It has nothing to save, since its fabric and its folder are about to go."""
        self.process.kill()
        self.process.wait()


def last_line_in(path: Path) -> str:
    return last_line(path.read_text(errors="replace") if path.exists() else "")


class OpenSmGroup:
    """An OpenSM for each island. It runs on the port where the topology was saved, or on the first host."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.running: list[OpenSm] = []
        self.ports: list[Port] = []

    def candidates(self) -> list[Port]:
        """Returns the ports that an OpenSM may run on, the best first."""
        cluster = self.cluster
        hosts = [one for one in cluster.machines.values() if not one.is_aggregation_node]
        machines = (*cluster.default_machines[:1], *hosts)
        ports = [
            port for one in machines for adapter in one.adapters.values() for port in adapter.ports.values()
        ]
        return sorted(ports, key=lambda port: port is not cluster.origin)

    def start(self) -> None:
        if (program := find_tool("opensm")) is None:
            raise FabricError("--sm opensm needs OpenSM: sudo apt-get install opensm")
        subnet = self.cluster.subnet
        islands = {port: number for number, island in enumerate(subnet.islands()) for port in island}
        sm_ports: dict[int, Port] = {}
        for port in self.candidates():
            if port in islands:
                sm_ports.setdefault(islands[port], port)
        if len(sm_ports) > MAX_ISLANDS:
            raise FabricError(
                f"the topology falls into {len(sm_ports)} islands, and --sm opensm takes {MAX_ISLANDS}"
            )
        self.ports = [port for port, island in islands.items() if island in sm_ports and port.number]
        for port in sm_ports.values():
            self.running.append(OpenSm(program, self.cluster, port))

    def wait(
        self, run_until: Callable[[Callable[[], bool]], None], report_progress: Callable[[str], None]
    ) -> None:
        scheduler = self.cluster.scheduler
        timeout = BASE_TIMEOUT + TIMEOUT_PER_PORT * len(self.ports)
        deadline = scheduler.now + timeout

        def is_up() -> bool:
            active = sum(port.state is PortState.ACTIVE for port in self.ports)
            report_progress(f"waiting for OpenSM: {active} of {len(self.ports)} ports are active")
            waiting = [manager for manager in self.running if not manager.is_up()]
            if waiting and scheduler.now > deadline:
                log = last_line_in(waiting[0].folder / OWN_FILES["log_file"])
                raise FabricError(f"OpenSM did not bring the subnet up in {timeout // SECOND} s: {log}")
            return not waiting

        run_until(is_up)

    def stop(self) -> None:
        for manager in self.running:
            manager.stop()
