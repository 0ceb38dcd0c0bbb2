"""The Python API: start a fabric or join one, and run programs on its nodes."""

from __future__ import annotations

import json
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from errno import EMFILE
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, BinaryIO, Self

from softhca.api import persistent
from softhca.api.environment import FABRIC_VARIABLE, node_variables, without_node
from softhca.api.folder import CONTROL_SOCKET, INTERNAL_ERROR_FLAG, socket_path
from softhca.api.options import Options
from softhca.api.progress import Progress
from softhca.api.scripts import Command, launch
from softhca.support.errors import FabricError, InternalError
from softhca.support.shortages import cause_of
from softhca.support.text import ending

if TYPE_CHECKING:
    from softhca.wire.burst import Burst

ANSWER_TIMEOUT = 60
STOP_TIMEOUT = 30
STOP_INTERVAL = 0.01
PROGRESS_INTERVAL_MS = 200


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

    def listeners(self) -> list[dict[str, int]]:
        """The `port` and `pid` of each rdma_cm id that listens on this node."""
        state = self.fabric._ask("boot", node=self.name)["rdma_cm"]
        return [] if state is None else list(state["listeners"])

    def run(self, command: Command, **options: Any) -> subprocess.CompletedProcess[Any]:
        """subprocess.run, on this node."""
        env = self.environment(options.pop("env", None))
        return launch(subprocess.run, command, env=env, **options)

    def popen(self, command: Command, **options: Any) -> subprocess.Popen[Any]:
        """subprocess.Popen, on this node."""
        return launch(subprocess.Popen, command, env=self.environment(options.pop("env", None)), **options)


def open_topology(path: str) -> BinaryIO:
    try:
        return open(path, "rb")
    except OSError as error:
        raise FabricError(f"cannot read the topology {path!r}: {error.strerror}") from None


def await_start(announcements: IO[bytes], shows_progress: bool) -> dict[str, Any]:
    """Returns the daemon's first line that is not about progress. It is empty if the daemon has died."""
    poller = select.poll()
    poller.register(announcements, select.POLLIN)
    answer = {"progress": "reading the topology"}
    with Progress(shows_progress) as progress:
        while "progress" in answer:
            progress.show(answer["progress"])
            if poller.poll(PROGRESS_INTERVAL_MS):
                answer = parse_announcement(announcements.readline())
    return answer


def parse_announcement(line: bytes) -> dict[str, Any]:
    return json.loads(line) if line.endswith(b"\n") else {}


def death_of(daemon: subprocess.Popen[bytes]) -> InternalError:
    return InternalError(f"the fabric's daemon died with {ending(daemon.wait())}")


class Fabric:
    """A fabric that lasts for a `with` block. The keywords are the options of `softhca run`."""

    def __init__(self, **options: Any) -> None:
        self.options = Options(**options)
        self._folder: Path | None = None
        self._daemon: subprocess.Popen[bytes] | None = None
        self._errors_told = 0
        """How many of the daemon's internal errors have been raised, or came before we joined."""

    @classmethod
    def current(cls) -> Self | None:
        """The fabric that this process was started in, or else the one that is up, if any.

        Leaving its `with` block does not stop it.
        """
        if not os.environ.get(FABRIC_VARIABLE):
            return cls.lasting()
        fabric = cls()
        fabric._folder = Path(os.environ[FABRIC_VARIABLE])
        return fabric

    @classmethod
    def lasting(cls) -> Self | None:
        fabric = cls()
        fabric._folder = persistent.recorded_folder()
        try:
            fabric._ask("ping")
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
        """The daemon's, if this object started it."""
        return None if self._daemon is None else self._daemon.pid

    def __enter__(self) -> Self:
        if self._folder is None:
            self._start()
        elif self._daemon is None:
            self._errors_told = max((number for number, _ in self._internal_errors()), default=0)
        return self

    def __exit__(self, *exception: object) -> None:
        """Raises InternalError if the daemon has had one, even in place of another exception."""
        if (daemon := self._daemon) is None:
            self.check()
        elif last_line := self._stop(daemon):
            self._raise_new(last_line["internal_errors"])
            if last_line["error"]:
                raise FabricError(last_line["error"])
        else:
            raise death_of(daemon)

    def _stop(self, daemon: subprocess.Popen[bytes]) -> dict[str, Any]:
        """Returns the daemon's last line, which is empty if it has died."""
        folder, self._folder, self._daemon = self._folder, None, None
        with daemon:
            daemon.terminate()
            try:
                output, _ = daemon.communicate(timeout=STOP_TIMEOUT)
            except subprocess.TimeoutExpired:
                daemon.kill()
                output, _ = daemon.communicate()
        if folder is not None:  # a daemon that was killed has left it behind
            shutil.rmtree(folder, ignore_errors=True)
        return parse_announcement(output.splitlines(keepends=True)[-1]) if output else {}

    def check(self) -> None:
        """Raises InternalError if the daemon has died, or has had an internal error since the last check."""
        self._raise_new(self._internal_errors())

    def has_internal_error(self) -> bool:
        """Whether `check` would show a traceback. A healthy daemon is not woken for this."""
        if not (self.folder / INTERNAL_ERROR_FLAG).exists():
            return False
        with suppress(InternalError):
            return any(number > self._errors_told for number, _ in self._internal_errors())
        return False

    def _internal_errors(self) -> list[tuple[int, str]]:
        try:
            return list(self._ask("internal_errors"))
        except FabricError as error:
            if self._folder is None or not self._folder.exists():  # Only an orderly end removes the folder.
                return []
            raise InternalError(f"the fabric's daemon has died or hangs: {error}") from None

    def _raise_new(self, errors: list[tuple[int, str]]) -> None:
        new = [text for number, text in errors if number > self._errors_told]
        if new:
            self._errors_told = max(number for number, _ in errors)
            error = InternalError("the fabric's daemon has had an internal error: please report it")
            for text in new:
                error.add_note(text)
            raise error

    def reap_daemon(self) -> None:
        """For an owner that waits for any of its children, and would otherwise take the daemon's status."""
        if self._daemon is not None:
            self._daemon.wait()

    def _start(self, log: BinaryIO | None = None) -> None:
        try:
            daemon = self._daemon = self._spawn_daemon(log)
        except OSError as error:
            raise FabricError(f"cannot start the fabric's daemon: {cause_of(error)}") from None
        assert daemon.stdout is not None
        self._errors_told = 0
        try:
            answer = await_start(daemon.stdout, shows_progress=not self.options.quiet)
        except BaseException:
            self._stop(daemon)
            raise
        if "folder" in answer:
            self._folder = Path(answer["folder"])
            return
        if not answer:
            daemon.wait()  # so that the status is its own, and not that of our signal
        self._stop(daemon)
        if not answer:
            raise death_of(daemon)
        self._raise_new(answer["internal_errors"])
        raise FabricError(answer["error"] or "the fabric was stopped while it started")

    def _spawn_daemon(self, log: BinaryIO | None) -> subprocess.Popen[bytes]:
        """With a log for its standard error, the daemon leaves our session too."""
        with ExitStack() as stack:
            # We open it, since a name such as /dev/stdin would mean something else to the daemon.
            path = self.options.topology_file
            descriptors = [] if path is None else [stack.enter_context(open_topology(path)).fileno()]
            arguments = [json.dumps(asdict(self.options)), *map(str, descriptors)]
            # Its own process group keeps the terminal's Ctrl-C from it, so it outlives the programs.
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "softhca.daemon", *arguments],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                pass_fds=descriptors,
                env=without_node(os.environ),
                process_group=0 if log is None else None,
                start_new_session=log is not None,
            )

    def up(self) -> None:
        """Starts the fabric as the one that lasts until `down`."""
        with persistent.locked_state() as state:
            if self.lasting() is not None:
                raise FabricError("a fabric is up already: `softhca down` stops it")
            with suppress(FileNotFoundError):  # It may tell why the last fabric died.
                (state / persistent.LOG).replace(state / persistent.PREVIOUS_LOG)
            with open(state / persistent.LOG, "wb") as log:
                self._start(log)
            (state / persistent.LINK).unlink(missing_ok=True)
            (state / persistent.LINK).symlink_to(self.folder)
            self._ask("detach")
            self._daemon = None

    @classmethod
    def down(cls) -> None:
        """Stops the fabric that `up` started, waits until it is gone, and raises its internal errors."""
        with persistent.locked_state() as state:
            if (fabric := cls.lasting()) is None:
                death = persistent.describe_death()
                (state / persistent.LINK).unlink(missing_ok=True)
                raise FabricError("no fabric is up") if death is None else InternalError(death)
            errors = fabric._internal_errors()
            fabric._ask("stop")
            deadline = time.monotonic() + STOP_TIMEOUT
            while fabric.folder.exists():
                if time.monotonic() > deadline:
                    raise FabricError(f"the fabric at {fabric.folder} did not stop within {STOP_TIMEOUT} s")
                time.sleep(STOP_INTERVAL)
            (state / persistent.LINK).unlink()
            fabric._raise_new(errors)

    def _ask(self, request: str, **arguments: Any) -> Any:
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

    def status(self) -> dict[str, Any]:
        """What `softhca status --json` prints. A node's `sysfs` folder exists once `node` has returned it."""
        status: dict[str, Any] = self._ask("status")
        return status

    def node(self, name: str | None = None) -> Node:
        """Finds a node by its name or by a GUID. With no name, it is the default node."""
        found = self._ask("boot", node=name)
        return Node(self, found["name"], found["address"], Path(found["sysfs"]))

    def default_pair(self) -> tuple[Node, Node]:
        """Where `softhca pair` runs its server and its client."""
        names = self._ask("default_nodes")
        if not names[1:]:
            raise FabricError("a pair needs two hosts, and this fabric has no node 'node2' that is one")
        return self.node(names[0]), self.node(names[1])

    def lend_cards(self, node: str | None, adapter: str | None = None) -> dict[str, Any]:
        """Makes a node's adapters InfiniHosts, and serves each on one of the vfio-user `sockets`."""
        loan: dict[str, Any] = self._ask("lend_cards", node=node, adapter=adapter, borrower=os.getpid())
        return loan

    def fault(self, spec: str, at: str | None = None) -> None:
        """As `softhca fault SPEC --at NODE[:PORT]`."""
        self._ask("fault", spec=spec, at=at)

    def counters(self, node: str, port: int = 1) -> dict[str, int]:
        """Of a port of the node's first adapter."""
        ports = self._ask("boot", node=node)["devices"][0]["ports"]
        if not 1 <= port <= len(ports):
            raise FabricError(f"{node} has no port {port}")
        counters: dict[str, int] = ports[port - 1]["counters"]
        return counters

    @contextmanager
    def packets(self, at: str | None = None) -> Iterator[list[Burst]]:
        """After the `with` block, the list has the packets that were sent during it."""
        from softhca.wire.pcap import read_packets

        packets: list[Burst] = []
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".pcap") as file:
            self._ask("start_capture", path=file.name, at=at, has_payload=True)
            try:
                yield packets
            finally:
                self._ask("stop_capture", path=file.name)
            packets += read_packets(file.read())

    def explanations(self, start: int = 0) -> list[str]:
        """The newest lines that say why something failed, leaving out the fabric's first `start`."""
        return list(self._ask("explanations", start=start)[1])

    def explanations_so_far(self) -> int:
        return int(self._ask("explanations", start=0)[0])

    @property
    def nodes(self) -> list[Node]:
        nodes: list[Node] = []
        with Progress(not self.options.quiet) as progress:
            for node in (found := self.status()["nodes"]):
                progress.show(f"booting node {len(nodes) + 1} of {len(found)}")
                nodes.append(self.node(node["name"]))
        return nodes
