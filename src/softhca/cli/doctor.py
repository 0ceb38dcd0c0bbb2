"""Looks at what softhca needs from this machine, and says how to get what is missing."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from softhca.api.client import Fabric
from softhca.api.environment import SHIM, find_tool
from softhca.native import open_pidfd
from softhca.support.errors import FabricError
from softhca.support.shortages import cause_of
from softhca.support.text import describe_exit, last_line

OLDEST_MINOR = 39  # Before this version of rdma-core, the rxe provider resolves Ethernet addresses itself.
PROBE_TIMEOUT = 30
OPTIONAL_PROGRAMS = {
    "ibv_devinfo": "ibverbs-utils",
    "ib_write_bw": "perftest",
    "ibnetdiscover": "infiniband-diags",
    "opensm": "opensm",
    "dot": "graphviz",
}

# A sandbox may lack these calls. DMA then goes through /proc/PID/mem.
FAST_DMA_PROBE = """
import ctypes as c, os, sys
libc, byte = c.CDLL(None, use_errno=True), c.c_char()
vector, count = (c.c_size_t * 2)(c.addressof(byte), 1), c.c_ulong(1)
for name in ("process_vm_readv", "process_vm_writev"):
    if getattr(libc, name)(os.getpid(), vector, count, vector, count, c.c_ulong(0)) != 1:
        sys.exit(f"{name} failed: {os.strerror(c.get_errno())}")
"""

# Runs on a node, and does what every RDMA program does first. It prints its library and each good call.
PROBE = """
import ctypes as c, os, sys
verbs = c.CDLL("libibverbs.so.1", use_errno=True)
print(next(line.split()[-1] for line in open("/proc/self/maps") if "/libibverbs.so" in line), flush=True)
def call(name, *arguments, is_list=False):
    getattr(verbs, name).restype = c.c_void_p
    result = getattr(verbs, name)(*arguments) or sys.exit(f"{name} failed: {os.strerror(c.get_errno())}")
    if is_list:
        result = c.c_void_p.from_address(result).value or sys.exit(f"{name} found no device")
    print(name, flush=True)
    return c.c_void_p(result)
domain = call("ibv_alloc_pd", call("ibv_open_device", call("ibv_get_device_list", None, is_list=True)))
call("ibv_reg_mr", domain, c.create_string_buffer(1), c.c_size_t(1), 1)
"""
STEPS = [
    ("providers", "ibv_get_device_list", "a device is listed"),
    ("device", "ibv_alloc_pd", "it opens"),
    ("memory access", "ibv_reg_mr", "memory registers"),
]


@dataclass(frozen=True)
class Diagnosis:
    subject: str
    is_ok: bool
    detail: str
    is_required: bool = True


def install(package: str) -> str:
    return f"sudo apt-get install {package}"


def examine_fast_dma() -> Diagnosis:
    command = [sys.executable, "-I", "-c", FAST_DMA_PROBE]
    probe = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_TIMEOUT, check=False)
    if probe.returncode:
        detail = f"{why_probe_failed(probe, [])}; the slower /proc/PID/mem must serve"
        return Diagnosis("fast DMA", False, detail, is_required=False)
    return Diagnosis("fast DMA", True, "process_vm_readv and process_vm_writev", is_required=False)


def why_probe_failed(probe: subprocess.CompletedProcess[str], explanations: list[str]) -> str:
    """Returns the best cause that we have: the fabric's explanation, the shim's, or the call's errno."""
    complaints = re.findall(r"^softhca: (.*)", probe.stderr, re.MULTILINE)
    errors = [last_line(probe.stderr)] if probe.returncode > 0 else []
    return [
        *explanations,
        *complaints,
        *errors,
        f"a test program ended with {describe_exit(probe.returncode)}",
    ][0]


def examine_libraries() -> Iterator[Diagnosis]:
    with Fabric(nodes=1, quiet=True) as fabric:
        probe = fabric.node("node1").run(
            [sys.executable, "-I", "-c", PROBE], capture_output=True, text=True, timeout=PROBE_TIMEOUT
        )
        cause = why_probe_failed(probe, fabric.explanations())
    library, *calls_that_worked = probe.stdout.splitlines() or [""]
    if not library:
        is_absent = "libibverbs.so.1: cannot open shared object file: No such file" in cause
        yield Diagnosis("libibverbs", False, install("libibverbs1 ibverbs-providers") if is_absent else cause)
        return
    version = re.search(r"\.so\.1\.\d+\.(\d+)", Path(library).name)
    if version and int(version[1]) < OLDEST_MINOR:
        yield Diagnosis("libibverbs", False, f"{library} is older than rdma-core {OLDEST_MINOR}: upgrade it")
        return
    yield Diagnosis("libibverbs", True, library)
    for subject, call, success in STEPS:
        if call not in calls_that_worked:
            lacks_provider = call == "ibv_get_device_list" and "ibverbs-providers" in cause
            yield Diagnosis(subject, False, install("ibverbs-providers") if lacks_provider else cause)
            return
        yield Diagnosis(subject, True, success)


def examine_guests() -> Diagnosis:
    from softhca.vm.programs import Kernel, find_qemu

    try:
        os.close(open_pidfd(os.getpid()))
    except OSError as error:
        return Diagnosis("guests", False, f"they need pidfd_open ({cause_of(error)})", is_required=False)
    try:
        find_qemu(None)
        return Diagnosis("guests", True, str(Kernel(None).image), is_required=False)
    except FabricError as error:
        return Diagnosis("guests", False, str(error), is_required=False)


def examine() -> Iterator[Diagnosis]:
    if not SHIM.exists():
        yield Diagnosis(
            "shim", False, "this copy of softhca is not built: run `pip install .` in its checkout"
        )
        return
    yield Diagnosis("shim", True, str(SHIM))
    try:
        yield from examine_libraries()
        yield examine_fast_dma()
    except (FabricError, subprocess.TimeoutExpired) as error:
        yield Diagnosis("fabric", False, str(error))
    except OSError as error:
        yield Diagnosis("fabric", False, f"cannot start a test program: {cause_of(error)}")
    for program, package in OPTIONAL_PROGRAMS.items():
        path = find_tool(program)
        yield Diagnosis(package, path is not None, path or install(package), is_required=False)
    yield examine_guests()


def report() -> bool:
    diagnoses = list(examine())
    for diagnosis in diagnoses:
        verdict = "ok" if diagnosis.is_ok else "MISSING" if diagnosis.is_required else "optional"
        print(f"{verdict:9}{diagnosis.subject:18}{diagnosis.detail}")
    return all(diagnosis.is_ok or not diagnosis.is_required for diagnosis in diagnoses)
