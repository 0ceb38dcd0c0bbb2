"""The Python API: start a fabric or join one, and run programs on its nodes."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from softhca.environment import FABRIC_VARIABLE, node_variables, without_node
from softhca.folder import CONTROL_SOCKET, socket_path
from softhca.options import FabricError, Options

ANSWER_TIMEOUT = 60
STOP_TIMEOUT = 30
Command = Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Node:
    fabric: Fabric
    name: str
    address: str
    """In the loopback range. Peers use it for their TCP side channel."""
    sysfs: Path
    """The folder that programs on this node see as /sys."""

    def variables(self, base: Mapping[str, str] | None = None) -> dict[str, str]:
        """The variables that, added to `base` or to our own environment, put a new process on this node."""
        return node_variables(self.fabric.folder, self.name, os.environ if base is None else base)

    def environment(self, base: Mapping[str, str] | None = None) -> dict[str, str]:
        return {**(os.environ if base is None else base), **self.variables(base)}

    def run(self, command: Command, **options: Any) -> subprocess.CompletedProcess[Any]:
        """subprocess.run, on this node."""
        env = self.environment(options.pop("env", None))
        return subprocess.run(command, env=env, check=options.pop("check", False), **options)

    def popen(self, command: Command, **options: Any) -> subprocess.Popen[Any]:
        """subprocess.Popen, on this node."""
        return subprocess.Popen(command, env=self.environment(options.pop("env", None)), **options)


class Fabric:
    """A fabric that lasts for a `with` block. The keywords are the options of `softhca run`."""

    def __init__(self, **options: Any) -> None:
        self.options = Options(**options)
        self._folder: Path | None = None
        self._daemon: subprocess.Popen[bytes] | None = None

    @classmethod
    def current(cls) -> Self | None:
        """The fabric that this process was started in, if any. Leaving its `with` block does not stop it."""
        if not os.environ.get(FABRIC_VARIABLE):
            return None
        fabric = cls()
        fabric._folder = Path(os.environ[FABRIC_VARIABLE])
        return fabric

    @property
    def folder(self) -> Path:
        if self._folder is None:
            raise FabricError("the fabric is not running: use it in a `with` block")
        return self._folder

    @property
    def pid(self) -> int | None:
        """The daemon's, if this object started it."""
        return None if self._daemon is None else self._daemon.pid

    def __enter__(self) -> Self:
        if self._folder is None:
            self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        daemon, self._daemon = self._daemon, None
        if daemon is None:
            return
        self._folder = None
        with daemon:
            daemon.terminate()
            try:
                daemon.wait(STOP_TIMEOUT)
            except subprocess.TimeoutExpired:
                daemon.kill()

    def _start(self) -> None:
        # Its own process group keeps it out of reach of the terminal's Ctrl-C, so it outlives the programs.
        self._daemon = subprocess.Popen(
            [sys.executable, "-P", "-m", "softhca.daemon", json.dumps(asdict(self.options))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=without_node(os.environ),
            process_group=0,
        )
        assert self._daemon.stdout is not None
        try:
            answer = json.loads(self._daemon.stdout.readline() or '{"error": "the daemon ended at once"}')
            if "error" in answer:
                raise FabricError(answer["error"])
        except BaseException:
            self.__exit__()
            raise
        self._folder = Path(answer["folder"])

    def _ask(self, request: str, **arguments: Any) -> Any:
        try:
            with socket.socket(socket.AF_UNIX) as control, socket_path(self.folder / CONTROL_SOCKET) as path:
                control.settimeout(ANSWER_TIMEOUT)
                control.connect(path)
                control.sendall(json.dumps([request, arguments]).encode() + b"\n")
                with control.makefile("rb") as stream:
                    answer = json.loads(stream.read() or '{"error": "the fabric hung up"}')
        except OSError as error:
            raise FabricError(
                f"cannot reach the fabric at {self.folder}: {error.strerror or error}"
            ) from None
        if "error" in answer:
            raise FabricError(answer["error"])
        return answer["result"]

    def status(self) -> dict[str, Any]:
        """What `softhca status --json` prints. A node's `sysfs` folder exists once `node` has returned it."""
        status: dict[str, Any] = self._ask("status")
        return status

    def node(self, name: str) -> Node:
        """Finds a node by its name or by a GUID."""
        found = self._ask("boot", node=name)
        return Node(self, found["name"], found["address"], Path(found["sysfs"]))

    @property
    def nodes(self) -> list[Node]:
        return [self.node(node["name"]) for node in self.status()["nodes"]]
