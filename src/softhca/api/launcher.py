"""Starts and stops a fabric's daemon, and reads its reports. softhca/daemon/__main__.py describes those."""

import fcntl
import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import IO, Any, BinaryIO

from softhca.api.environment import without_node
from softhca.api.options import Options
from softhca.api.progress import Progress
from softhca.support.errors import FabricError, InternalError
from softhca.support.text import describe_exit

STOP_TIMEOUT = 30
PROGRESS_INTERVAL_MS = 200
MILLISECONDS_PER_SECOND = 1000
READ_SIZE = 65536
FIRST_OTHER_DESCRIPTOR = 3

Report = dict[str, Any]


def open_topology(path: str) -> BinaryIO:
    try:
        return open(path, "rb")
    except OSError as error:
        raise FabricError(f"cannot read the topology {path!r}: {error.strerror}") from None


def spawn_daemon(
    options: Options, log: BinaryIO | None, sockets: Mapping[str, socket.socket]
) -> subprocess.Popen[bytes]:
    """With a `log`, the daemon has that as its standard error, and leaves our terminal's session.

    The daemon takes over the sockets, and our copies are closed.
    """
    with ExitStack() as stack:
        descriptors = {name: stack.enter_context(one).fileno() for name, one in sockets.items()}
        # We open the file here, because a name such as /dev/stdin would mean something else to the daemon.
        if (path := options.topology_file) is not None:
            descriptors["topology"] = stack.enter_context(open_topology(path)).fileno()
        # If our standard input was closed, one of these has its number, which the daemon's own pipe needs.
        for name, descriptor in descriptors.items():
            descriptors[name] = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, FIRST_OTHER_DESCRIPTOR)
            stack.callback(os.close, descriptors[name])
        arguments = [json.dumps(asdict(options)), json.dumps(descriptors)]
        # In a process group of its own, the daemon does not get the terminal's Ctrl-C, so it outlives the
        # programs that do.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "softhca.daemon", *arguments],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            pass_fds=list(descriptors.values()),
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
    return last_report(output)


def last_report(output: bytes) -> Report:
    return parse_report(output.splitlines(keepends=True)[-1]) if output else {}


def read_to_end(descriptor: int, timeout: float) -> bytes:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    data, deadline = b"", time.monotonic() + timeout
    while poller.poll(max(deadline - time.monotonic(), 0) * MILLISECONDS_PER_SECOND):
        try:
            part = os.read(descriptor, READ_SIZE)
        except ConnectionError:
            return data
        if not part:
            return data
        data += part
    raise TimeoutError


def take_leave(requests: int, reports: int) -> Report:
    """Leaves a shared fabric, and returns the daemon's last report to us. It is empty if the daemon has died.

    The report has `goes_on` if other commands still use the fabric. Otherwise we wait until it has ended.
    """
    with suppress(ConnectionError):
        os.write(requests, b"\n")  # Closing would not be enough, since a forked child may have a copy.
    return last_report(read_to_end(reports, STOP_TIMEOUT))


def leave_daemon(daemon: subprocess.Popen[bytes]) -> Report:
    """Takes the place of `stop_daemon` for a daemon that we have started and that others may share."""
    assert daemon.stdin is not None
    assert daemon.stdout is not None
    try:
        report = take_leave(daemon.stdin.fileno(), daemon.stdout.fileno())
    except TimeoutError:
        report = {}
        daemon.kill()
    finally:
        daemon.stdin.close()
        daemon.stdout.close()
    if "goes_on" in report:
        with suppress(RuntimeError):  # A ulimit allows no thread, so a zombie stays until we exit.
            threading.Thread(target=daemon.wait, daemon=True).start()
    else:
        daemon.wait()
    return report


def died_error(daemon: subprocess.Popen[bytes]) -> InternalError:
    return InternalError(f"the fabric's daemon died with {describe_exit(daemon.wait())}")
