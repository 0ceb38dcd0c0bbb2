"""Runs the installed `softhca` command and stock programs."""

import os
import re
import select
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE
from tempfile import TemporaryFile

from softhca import Fabric

ROOT = Path(__file__).parent.parent
PROGRAMS = ROOT / "tests/programs"
SHARED = ROOT.parent / "shared"
SOFTHCA = str(Path(sys.executable).with_name("softhca"))
SYSTEM_PYTHON = "/usr/bin/python3"  # the one that has the distribution's pyverbs
PATIENCE = 100  # the seconds for which a test waits for a program
NO_TIMEOUT = 0xFFFFFFFF  # -1, as the 32-bit argument of a system call
WORD = 4  # the bytes in one unit of a port's data counters
ADAPTERS = ["soft", "connectx", "infinihost", "infinihost-tavor"]


def run(*command, status=0, timeout=PATIENCE, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=timeout, check=False, **options
    )
    assert "internal error" not in result.stderr, result.stderr
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


def softhca(*arguments, **options):
    return run(SOFTHCA, *arguments, **options)


@contextmanager
def watched_fabric(**options):
    """A fabric whose daemon writes to a file, which `fabric.log()` reads. An internal error fails the test.

    Fixtures need this, because pytest's capfd loses a daemon's output between a test's set-up and its body.
    """
    with TemporaryFile() as log, ExitStack() as stack:
        own = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            fabric = stack.enter_context(Fabric(**options))
        finally:
            os.dup2(own, 2)
            os.close(own)
        fabric.log = lambda: os.pread(log.fileno(), 1 << 20, 0).decode(errors="replace")
        yield fabric
        stack.close()
        print(fabric.log(), file=sys.stderr)
        assert "internal error" not in fabric.log()


def compile_program(name, folder, *flags):
    """Compiles one of the C programs in programs/, and returns the path of the result."""
    run(
        "gcc", "-O1", PROGRAMS / f"{name}.c", "-libverbs", "-lrdmacm", "-pthread", *flags, "-o", folder / name
    )
    return folder / name


def preloading(library, *command):
    """A command that runs with a library in front of the shim in LD_PRELOAD."""
    return ["sh", "-c", 'LD_PRELOAD="$0:$LD_PRELOAD" exec "$@"', str(library), *map(str, command)]


def scenario(*arguments):
    """The command that runs a function of programs/misuse.py or programs/endings.py, with its arguments."""
    return [SYSTEM_PYTHON, "-B", str(PROGRAMS / "scenarios.py"), *map(str, arguments)]


def devx_program(*arguments):
    """The command that runs a function of programs/devx.py, with its arguments."""
    script = PROGRAMS / "devx.py"
    return ["env", f"PYTHONPATH={PROGRAMS.parent}", sys.executable, "-B", str(script), *map(str, arguments)]


def verifier(side, folder, *options):
    """The command for side "a" or "b" of programs/verify.py, which exchanges data and checks every byte."""
    return [SYSTEM_PYTHON, "-B", str(PROGRAMS / "verify.py"), side, str(folder), *map(str, options)]


@contextmanager
def nuisance(node, *arguments):
    """Runs an ill-behaved program of programs/neighbours.py for the length of a block."""
    with node.popen([SYSTEM_PYTHON, "-B", PROGRAMS / "neighbours.py", *arguments], stdout=PIPE) as program:
        try:
            assert program.stdout.readline() == b"ready\n"
            yield program
        finally:
            program.kill()


def mpirun(node, ranks, program, **variables):
    """Runs an MPI program with rank 0 on node1, rank 1 on node2, and so on."""
    hosts = ",".join(f"node{rank + 1}" for rank in range(ranks))
    return run("mpirun", "-H", hosts, program, env=node.environment() | variables)


def together(*jobs):
    """Runs each (node, command) at once, and returns the finished processes."""
    processes = [node.popen(command, stdout=PIPE, stderr=PIPE, text=True) for node, command in jobs]
    try:
        outputs = [process.communicate(timeout=PATIENCE) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [
        subprocess.CompletedProcess(process.args, process.returncode, *output)
        for process, output in zip(processes, outputs, strict=True)
    ]


def verified_bytes(result):
    assert result.returncode == 0, result.stderr
    return int(re.search(r"verified (\d+) bytes", result.stdout)[1])


def verify(one, other, folder, *options):
    """Exchanges verified data between two nodes, and returns how many bytes each side has compared."""
    folder.mkdir(exist_ok=True)
    results = together((one, verifier("a", folder, *options)), (other, verifier("b", folder, *options)))
    (count,) = set(map(verified_bytes, results))
    assert count > 0
    return count


def wait_for(probe, patience=30):
    """Calls `probe` until its result is true, and returns that. Fails after `patience` seconds."""
    deadline = time.monotonic() + patience
    while not (result := probe()):
        assert time.monotonic() < deadline, f"the condition was still false after {patience} s"
        time.sleep(0.01)
    return result


def read_until(descriptor, pattern):
    """Reads until what has come matches a pattern of bytes, and returns it as text."""
    seen = b""
    while not re.search(pattern, seen):
        assert select.select([descriptor], [], [], PATIENCE)[0], seen.decode(errors="replace")
        data = os.read(descriptor, 4096)
        assert data, seen
        seen += data
    return seen.decode(errors="replace")


def is_idle(fabric, milliseconds=NO_TIMEOUT):
    """Whether the daemon waits in epoll_wait for at least so long. By default it must have no timer left."""
    # The file holds "running", or a system call's number and arguments. The timeout is the fourth argument.
    words = Path(f"/proc/{fabric.pid}/syscall").read_text().split()
    return len(words) > 4 and int(words[4], 16) & NO_TIMEOUT >= milliseconds


def descriptors(fabric):
    """How many file descriptors the daemon has open."""
    return len(os.listdir(f"/proc/{fabric.pid}/fd"))


def resident_kilobytes(fabric):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{fabric.pid}/status").read_text())[1])


def serve_and_call(server, client, is_ready=None):
    """Runs one (node, command) until it listens, then the other. Both must succeed. Returns their output.

    `is_ready` says whether the server listens. By default it must do so through rdma_cm.
    """
    node, command = server
    with node.popen(command, stdout=PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            wait_for(lambda: process.poll() is not None or (is_ready or node.listeners)())
            called = run(*client[1], env=client[0].environment())
            served = process.communicate(timeout=PATIENCE)[0]
        finally:
            process.kill()
    assert process.returncode == 0, served
    return served, called.stdout


def received_by_rail(node):
    (state,) = (one for one in node.fabric.status()["nodes"] if one["name"] == node.name)
    return [port["counters"]["rcv_data"] * WORD for device in state["devices"] for port in device["ports"]]


def counter(node, name):
    node.fabric.status()  # brings sysfs up to date
    return sum(
        int(path.read_text()) for path in node.sysfs.glob(f"class/infiniband/*/ports/*/counters/{name}")
    )
