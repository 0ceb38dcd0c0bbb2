"""The Python API: start a fabric or join one, and run programs on its nodes.

A fabric is one daemon process with a folder. A `Fabric` object either owns that daemon (see launcher.py) or
has only joined it. With `--listen`, several share it (see sharing.py). In each case, it
sends its requests to the control socket in the folder.
"""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from errno import EMFILE
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self

from softhca.api import persistent
from softhca.api.environment import FABRIC_VARIABLE, LOCAL_URI, NODE_VARIABLE, launcher_uris, node_variables
from softhca.api.findings import Finding
from softhca.api.folder import CONTROL_SOCKET, INTERNAL_ERROR_FLAG, socket_path
from softhca.api.launcher import (
    STOP_TIMEOUT,
    Report,
    await_start,
    died_error,
    leave_daemon,
    spawn_daemon,
    stop_daemon,
    take_leave,
)
from softhca.api.options import Options
from softhca.api.progress import Progress
from softhca.api.scripts import Command, launch
from softhca.support.errors import FabricError, InternalError
from softhca.support.shortages import cause_of

if TYPE_CHECKING:  # Only `packets` needs the wire formats, and importing them would slow every command.
    from softhca.wire.burst import Burst

ANSWER_TIMEOUT = 60
STOP_INTERVAL = 0.01
RETURNED_EXPLANATIONS = 200


def place_text(at: str | int | None) -> str | None:
    """A LID may be given as a number."""
    return None if at is None else str(at)


@dataclass(frozen=True)
class Node:
    fabric: Fabric
    name: str
    address: str
    """The IP address of the node's name. It serves rdma_cm, and TCP and UDP even from outside the fabric."""
    sysfs: Path
    """The folder that programs on this node see as /sys."""

    def variables(self, base: Mapping[str, str] | None = None) -> dict[str, str]:
        """Returns the variables that put a new process on this node, if added to `base` or our own."""
        base = os.environ if base is None else base
        variables = node_variables(self.fabric.folder, self.name, base)
        if base.get(FABRIC_VARIABLE) == str(self.fabric.folder) and (uris := launcher_uris(base)):
            address = self.fabric._request("localhost_of", node=base[NODE_VARIABLE])
            variables |= {name: uri.replace(LOCAL_URI, f"://{address}:") for name, uri in uris.items()}
        return variables

    def environment(self, base: Mapping[str, str] | None = None) -> dict[str, str]:
        return {**(os.environ if base is None else base), **self.variables(base)}

    def listeners(self) -> list[dict[str, int]]:
        """The `port` and `pid` of each rdma_cm id that listens on this node."""
        state = self.fabric._request("boot", node=self.name)["rdma_cm"]
        return [] if state is None else list(state["listeners"])

    def run(self, command: Command, **options: Any) -> subprocess.CompletedProcess[Any]:
        """subprocess.run, on this node."""
        env = self.environment(options.pop("env", None))
        return launch(subprocess.run, command, env=env, **options)

    def popen(self, command: Command, **options: Any) -> subprocess.Popen[Any]:
        """subprocess.Popen, on this node."""
        return launch(subprocess.Popen, command, env=self.environment(options.pop("env", None)), **options)


class Fabric:
    """A fabric that lasts for a `with` block. The keywords are the options of `softhca run`."""

    def __init__(self, **options: Any) -> None:
        self.options = Options(**options)
        self._folder: Path | None = None
        self._daemon: subprocess.Popen[bytes] | None = None
        self._membership: socket.socket | None = None
        """Our connection to a shared fabric that another command has started."""
        self._errors_reported = 0
        """How many of the daemon's internal errors we have raised, or it had before we joined."""

    @classmethod
    def current(cls) -> Self | None:
        """The fabric that this process was started in, or else the one that is up, if any.

        Leaving its `with` block does not stop it.
        """
        if not os.environ.get(FABRIC_VARIABLE):
            return cls._find_persistent()
        fabric = cls()
        fabric._folder = Path(os.environ[FABRIC_VARIABLE])
        return fabric

    @classmethod
    def _find_persistent(cls) -> Self | None:
        """Returns the fabric that `up` started, if it still answers."""
        fabric = cls()
        fabric._folder = persistent.recorded_folder()
        try:
            fabric._request("ping")
        except FabricError:
            return None
        return fabric

    @property
    def folder(self) -> Path:
        if self._folder is None:
            raise FabricError("the fabric is not running: use it in a `with` block")
        return self._folder

    @property
    def pid(self) -> int | None:
        """The daemon's process id, if this object started it."""
        return None if self._daemon is None else self._daemon.pid

    def __enter__(self) -> Self:
        if self._folder is None:
            self._start()
        if self._daemon is None:
            self._errors_reported = max((number for number, _ in self._internal_errors()), default=0)
        return self

    def __exit__(self, *exception: object) -> None:
        """Raises InternalError if the daemon has had one, even in place of another exception."""
        if (daemon := self._daemon) is not None:
            if not (last_report := self._stop(daemon)):
                raise died_error(daemon)
        elif self._membership is not None:
            last_report = self._end_membership(self._membership)
        else:
            self.check()
            return
        self._raise_new(last_report["internal_errors"])
        if last_report["error"]:
            raise FabricError(last_report["error"])

    def _leave(self, await_last_report: Callable[[], Report]) -> Report:
        folder, self._folder, self._daemon, self._membership = self._folder, None, None, None
        last_report = await_last_report()
        if folder is not None and "goes_on" not in last_report:  # A killed daemon has left its folder behind.
            shutil.rmtree(folder, ignore_errors=True)
        return last_report

    def _stop(self, daemon: subprocess.Popen[bytes]) -> Report:
        return self._leave(partial(stop_daemon if self.options.listen is None else leave_daemon, daemon))

    def _end_membership(self, connection: socket.socket) -> Report:
        with connection, suppress(TimeoutError):
            if last_report := self._leave(partial(take_leave, connection.fileno(), connection.fileno())):
                return last_report
        raise InternalError("the fabric's daemon has died or hangs")

    def check(self) -> None:
        """Raises InternalError if the daemon has died, or has had an internal error since the last check."""
        self._raise_new(self._internal_errors())

    def has_internal_error(self) -> bool:
        """Returns whether `check` would show a traceback. It does not wake a healthy daemon."""
        if not (self.folder / INTERNAL_ERROR_FLAG).exists():
            return False
        with suppress(InternalError):
            return any(number > self._errors_reported for number, _ in self._internal_errors())
        return False

    def _internal_errors(self) -> list[tuple[int, str]]:
        try:
            return list(self._request("internal_errors"))
        except FabricError as error:
            if self._folder is None or not self._folder.exists():  # Only an orderly end removes the folder.
                return []
            raise InternalError(f"the fabric's daemon has died or hangs: {error}") from None

    def _raise_new(self, errors: list[tuple[int, str]]) -> None:
        new = [text for number, text in errors if number > self._errors_reported]
        if new:
            self._errors_reported = max(number for number, _ in errors)
            error = InternalError("the fabric's daemon has had an internal error: please report it")
            for text in new:
                error.add_note(text)
            raise error

    def reap_daemon(self) -> None:
        """Collects the status of a daemon that has exited.

        An owner that waits for any of its children must call this, because its own wait would discard that
        status.
        """
        if self._daemon is not None:
            self._daemon.wait()

    def _start(self, log: BinaryIO | None = None) -> None:
        if self.options.listen is None:
            self._start_daemon(log, {})
            return
        from softhca.api.sharing import JoinedFabric, claim_or_join

        found = claim_or_join(self.options.listen, self.options, may_join=log is None)
        if isinstance(found, JoinedFabric):
            self._membership, self._folder = found
        else:
            self._start_daemon(log, found._asdict())

    def _start_daemon(self, log: BinaryIO | None, sockets: Mapping[str, socket.socket]) -> None:
        try:
            daemon = self._daemon = spawn_daemon(self.options, log, sockets)
        except OSError as error:
            raise FabricError(f"cannot start the fabric's daemon: {cause_of(error)}") from None
        assert daemon.stdout is not None
        self._errors_reported = 0
        try:
            report = await_start(daemon.stdout, shows_progress=not self.options.quiet)
        except BaseException:
            self._stop(daemon)
            raise
        if "folder" in report:
            self._folder = Path(report["folder"])
            return
        if not report:
            daemon.wait()  # We wait first, so that we get its own status and not that of our signal.
        self._stop(daemon)
        if not report:
            raise died_error(daemon)
        self._raise_new(report["internal_errors"])
        raise FabricError(report["error"] or "the fabric was stopped while it started")

    def up(self) -> None:
        """Starts this fabric as the user's persistent one, which runs until `down`."""
        with persistent.locked_state() as state:
            if self._find_persistent() is not None:
                raise FabricError("a fabric is up already: `softhca down` stops it")
            with suppress(FileNotFoundError):  # We keep the old log, which may show why the last fabric died.
                (state / persistent.LOG).replace(state / persistent.PREVIOUS_LOG)
            with open(state / persistent.LOG, "wb") as log:
                self._start(log)
            (state / persistent.LINK).unlink(missing_ok=True)
            (state / persistent.LINK).symlink_to(self.folder)
            self._request("detach")
            self._daemon = None

    @classmethod
    def down(cls) -> None:
        """Stops the fabric that `up` started, waits until it is gone, and raises its internal errors."""
        with persistent.locked_state() as state:
            if (fabric := cls._find_persistent()) is None:
                cause = persistent.describe_unexpected_end()
                (state / persistent.LINK).unlink(missing_ok=True)
                raise FabricError("no fabric is up") if cause is None else InternalError(cause)
            errors = fabric._internal_errors()
            fabric._request("stop")
            deadline = time.monotonic() + STOP_TIMEOUT
            while fabric.folder.exists():
                if time.monotonic() > deadline:
                    raise FabricError(f"the fabric at {fabric.folder} did not stop within {STOP_TIMEOUT} s")
                time.sleep(STOP_INTERVAL)
            (state / persistent.LINK).unlink()
            fabric._raise_new(errors)

    def _request(self, request: str, **arguments: Any) -> Any:
        try:
            with socket.socket(socket.AF_UNIX) as control, socket_path(self.folder / CONTROL_SOCKET) as path:
                control.settimeout(ANSWER_TIMEOUT)
                control.connect(path)
                control.sendall(json.dumps([request, arguments]).encode() + b"\n")
                with control.makefile("rb") as stream:
                    answer = json.loads(stream.read() or '{"error": "the fabric hung up"}')
        except OSError as error:
            cause = cause_of(error) if error.errno == EMFILE else error.strerror or error
            raise FabricError(f"cannot reach the fabric at {self.folder}: {cause}") from None
        if "error" in answer:
            raise FabricError(answer["error"])
        return answer["result"]

    def status(self, at: str | int | None = None, counters: bool = True) -> dict[str, Any]:
        """What `softhca status --json` prints. A node's `sysfs` exists once `node` has returned it.

        The ports' counters are most of it, so leaving them empty saves time and memory on a large fabric.
        """
        status: dict[str, Any] = self._request("status", at=place_text(at), counters=counters)
        return status

    def _traffic(self) -> dict[str, Any]:
        """The part of the status that `softhca top` samples."""
        traffic: dict[str, Any] = self._request("traffic")
        return traffic

    def node(self, name: str | None = None) -> Node:
        """Finds a node by its name or by a GUID. With no name, it is the default node."""
        found = self._request("boot", node=name)
        return Node(self, found["name"], found["address"], Path(found["sysfs"]))

    def boot_in_background(self) -> None:
        """Makes every node's `sysfs` folder, and returns while the fabric still fills them."""
        self._request("boot_in_background")

    def _login(self, host: str, variables: Mapping[str, str]) -> dict[str, str] | None:
        """Returns the environment for `ssh HOST` with these variables, or None if the host is no node."""
        if (login := self._request("login", host=host)) is None:
            return None
        return self.node(login["node"]).environment({**login["environment"], **variables})

    def default_pair(self) -> tuple[Node, Node]:
        """Returns the nodes on which `softhca pair` runs its server and its client."""
        names = self._request("default_nodes")
        if not names[1:]:
            raise FabricError("a pair needs two hosts, and this fabric has no node 'node2' that is one")
        return self.node(names[0]), self.node(names[1])

    def lend_cards(self, node: str | None, adapter: str | None = None) -> dict[str, Any]:
        """Makes a node's adapters InfiniHosts, and serves each on one of the vfio-user `sockets`."""
        loan: dict[str, Any] = self._request("lend_cards", node=node, adapter=adapter, borrower=os.getpid())
        return loan

    def fault(self, spec: str, at: str | int | None = None) -> None:
        """Injects a fault, as `softhca fault SPEC --at PLACE` does."""
        self._request("fault", spec=spec, at=place_text(at))

    def counters(self, node: str, port: int = 1, device: str | None = None) -> dict[str, int]:
        """Returns a port's `counters` and `hw_counters`. By default the device is the node's first."""
        devices = {one["name"]: one["ports"] for one in self._request("boot", node=node)["devices"]}
        if device is not None and device not in devices:
            raise FabricError(f"{node} has no device {device!r}: it has {', '.join(devices)}")
        ports = devices[device or next(iter(devices))]
        if not 1 <= port <= len(ports):
            raise FabricError(f"{node} has no port {port}")
        return {**ports[port - 1]["counters"], **ports[port - 1]["hw_counters"]}

    @contextmanager
    def packets(self, at: str | int | None = None) -> Iterator[list[Burst]]:
        """After the `with` block, the list has the packets that were sent during it."""
        from softhca.wire.pcap import read_packets

        packets: list[Burst] = []
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".pcap") as file:
            self._request("start_capture", path=file.name, at=place_text(at), has_payload=True)
            try:
                yield packets
            finally:
                self._request("stop_capture", path=file.name)
            packets += read_packets(file.read())

    def explanations(self, start: int = 0) -> list[str]:
        """Returns the newest lines that say why something failed, without the fabric's first `start`."""
        return [line for _, line in self.timed_explanations(start)[1][-RETURNED_EXPLANATIONS:]]

    def timed_explanations(self, start: int = 0) -> tuple[int, list[tuple[float, str]]]:
        """Returns how many explanations there have been, and all that are kept from number `start` on.

        Each comes with its time, as `time.time` gives it.
        """
        total, kept = self._request("explanations", start=start)
        return total, list(map(tuple, kept))

    def explanations_so_far(self) -> int:
        """Returns how many explanations there have been, for use as the `start` of `explanations`."""
        return self.timed_explanations(sys.maxsize)[0]

    def findings(self, start: int = 0) -> list[Finding]:
        """Returns the mistakes that `sanitize` has found, of those that occurred after the first `start`."""
        if (found := self._request("findings", start=start)) is None:
            raise FabricError("this fabric looks for no mistakes: start it with sanitize=True")
        return list(map(Finding.from_json, found[1]))

    def findings_so_far(self) -> int | None:
        """Returns a `start` for `findings`, or None if the fabric does not sanitize."""
        found = self._request("findings", start=sys.maxsize)
        return None if found is None else int(found[0])

    @property
    def nodes(self) -> list[Node]:
        nodes: list[Node] = []
        with Progress(not self.options.quiet) as progress:
            for node in (found := self.status(counters=False)["nodes"]):
                progress.show(f"booting node {len(nodes) + 1} of {len(found)}")
                nodes.append(self.node(node["name"]))
        return nodes
