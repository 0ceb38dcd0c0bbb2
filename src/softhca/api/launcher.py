"""Starts and stops a fabric's daemon, and reads its reports. softhca/daemon/__main__.py describes those."""

import json
import os
import select
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict
from typing import IO, Any, BinaryIO

from softhca.api.environment import without_node
from softhca.api.options import Options
from softhca.api.progress import Progress
from softhca.support.errors import FabricError, InternalError
from softhca.support.text import describe_exit

STOP_TIMEOUT = 30
PROGRESS_INTERVAL_MS = 200

Report = dict[str, Any]


def open_topology(path: str) -> BinaryIO:
    try:
        return open(path, "rb")
    except OSError as error:
        raise FabricError(f"cannot read the topology {path!r}: {error.strerror}") from None


def spawn_daemon(options: Options, log: BinaryIO | None) -> subprocess.Popen[bytes]:
    """With a `log`, the daemon has that as its standard error, and leaves our terminal's session."""
    with ExitStack() as stack:
        # We open the file here, because a name such as /dev/stdin would mean something else to the daemon.
        path = options.topology_file
        descriptors = [] if path is None else [stack.enter_context(open_topology(path)).fileno()]
        arguments = [json.dumps(asdict(options)), *map(str, descriptors)]
        # In a process group of its own, the daemon does not get the terminal's Ctrl-C, so it outlives the
        # programs that do.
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


def parse_report(line: bytes) -> Report:
    return json.loads(line) if line.endswith(b"\n") else {}


def await_start(reports: IO[bytes], shows_progress: bool) -> Report:
    """Returns the daemon's first report that is not about progress. It is empty if the daemon has died."""
    poller = select.poll()
    poller.register(reports, select.POLLIN)
    report = {"progress": "reading the topology"}
    with Progress(shows_progress) as progress:
        while "progress" in report:
            progress.show(report["progress"])
            if poller.poll(PROGRESS_INTERVAL_MS):
                report = parse_report(reports.readline())
    return report


def stop_daemon(daemon: subprocess.Popen[bytes]) -> Report:
    """Returns the daemon's last report. It is empty if the daemon has died."""
    with daemon:
        daemon.terminate()
        try:
            output, _ = daemon.communicate(timeout=STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            daemon.kill()
            output, _ = daemon.communicate()
    return parse_report(output.splitlines(keepends=True)[-1]) if output else {}


def died_error(daemon: subprocess.Popen[bytes]) -> InternalError:
    return InternalError(f"the fabric's daemon died with {describe_exit(daemon.wait())}")
