"""Runs the installed `softhca` command and stock programs."""

import os
import re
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
PATIENCE = 100
ADAPTERS = ["soft", "infinihost", "infinihost-tavor"]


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
    """For fixtures: capfd does not follow a daemon from a test's set-up into the test."""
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
    """One of the C programs beside the scenarios."""
    run(
        "gcc", "-O1", PROGRAMS / f"{name}.c", "-libverbs", "-lrdmacm", "-pthread", *flags, "-o", folder / name
    )
    return folder / name


def scenario(*arguments):
    return [SYSTEM_PYTHON, "-B", str(PROGRAMS / "scenarios.py"), *map(str, arguments)]


def verifier(side, folder, *options):
    return [SYSTEM_PYTHON, "-B", str(PROGRAMS / "verify.py"), side, str(folder), *map(str, options)]


@contextmanager
def nuisance(node, *arguments):
    """Runs one of neighbours.py for the length of a block."""
    with node.popen([SYSTEM_PYTHON, "-B", PROGRAMS / "neighbours.py", *arguments], stdout=PIPE) as program:
        try:
            assert program.stdout.readline() == b"ready\n"
            yield program
        finally:
            program.kill()


def mpirun(node, ranks, program, **variables):
    """With a rank on each of the first nodes."""
    place = ["sh", "-c", 'exec "$0" exec node$((OMPI_COMM_WORLD_RANK + 1)) -- "$@"', SOFTHCA]
    return run("mpirun", "--oversubscribe", "-n", ranks, *place, program, env=node.environment() | variables)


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
    deadline = time.monotonic() + patience
    while not (result := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def serve_and_call(server, client, is_ready=None):
    """Runs one (node, command) until it listens through rdma_cm, then the other. Both must succeed."""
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


def counter(node, name):
    node.fabric.status()  # brings sysfs up to date
    return sum(
        int(path.read_text()) for path in node.sysfs.glob(f"class/infiniband/*/ports/*/counters/{name}")
    )
