"""Looks at what softhca needs from this machine, and says how to get what is missing."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from softhca.client import Fabric
from softhca.environment import SHIM, tools_path
from softhca.options import FabricError

OLDEST_MINOR = 39  # older rxe providers resolve Ethernet addresses themselves
PROBE_TIMEOUT = 30
OPTIONAL_PROGRAMS = {
    "ibv_devinfo": "ibverbs-utils",
    "ib_write_bw": "perftest",
    "ibnetdiscover": "infiniband-diags",
    "opensm": "opensm",
    "dot": "graphviz",
}

# Runs on a node. It prints the library that it loaded, then does what every RDMA program does first.
PROBE = """
import ctypes as c, sys
verbs = c.CDLL("libibverbs.so.1", use_errno=True)
print(next(line.split()[-1] for line in open("/proc/self/maps") if "/libibverbs.so" in line), flush=True)
def call(name, *arguments):
    getattr(verbs, name).restype = c.c_void_p
    return c.c_void_p(getattr(verbs, name)(*arguments) or sys.exit(name))
device = c.c_void_p.from_address(call("ibv_get_device_list", None).value)
device.value or sys.exit("ibv_get_device_list")
memory = c.create_string_buffer(1)
call("ibv_reg_mr", call("ibv_alloc_pd", call("ibv_open_device", device)), memory, c.c_size_t(1), 1)
"""


@dataclass(frozen=True)
class Finding:
    subject: str
    is_ok: bool
    detail: str
    is_required: bool = True


def install(package: str) -> str:
    return f"sudo apt-get install {package}"


def examine_libraries() -> Iterator[Finding]:
    from softhca.host.process import why_unreachable

    with Fabric(nodes=1, quiet=True) as fabric:
        probe = fabric.node("node1").run(
            [sys.executable, "-I", "-c", PROBE], capture_output=True, text=True, timeout=PROBE_TIMEOUT
        )
    library, failed_call = probe.stdout.strip(), probe.stderr.strip().rpartition("\n")[2]
    if not library:
        yield Finding("libibverbs", False, install("libibverbs1 ibverbs-providers"))
        return
    version = re.search(r"\.so\.1\.\d+\.(\d+)", Path(library).name)
    if version and int(version[1]) < OLDEST_MINOR:
        yield Finding("libibverbs", False, f"{library} is older than rdma-core {OLDEST_MINOR}: upgrade it")
        return
    yield Finding("libibverbs", True, library)
    if failed_call == "ibv_get_device_list":
        yield Finding("providers", False, install("ibverbs-providers"))
        return
    yield Finding("providers", True, "a device opens" if failed_call in ("", "ibv_reg_mr") else failed_call)
    yield Finding("memory access", not failed_call, why_unreachable() if failed_call else "memory registers")


def examine_guests() -> Finding:
    from softhca.vm.programs import Kernel, find_qemu

    try:
        find_qemu(None)
        return Finding("guests", True, str(Kernel(None).image), is_required=False)
    except FabricError as error:
        return Finding("guests", False, str(error), is_required=False)


def examine() -> Iterator[Finding]:
    if not SHIM.exists():
        yield Finding("shim", False, "this copy of softhca is not built: run `pip install .` in its checkout")
        return
    yield Finding("shim", True, str(SHIM))
    try:
        yield from examine_libraries()
    except (FabricError, subprocess.TimeoutExpired) as error:
        yield Finding("fabric", False, str(error))
    for program, package in OPTIONAL_PROGRAMS.items():
        path = shutil.which(program, path=tools_path(os.environ))
        yield Finding(package, path is not None, path or install(package), is_required=False)
    yield examine_guests()


def report() -> bool:
    findings = list(examine())
    for finding in findings:
        verdict = "ok" if finding.is_ok else "MISSING" if finding.is_required else "optional"
        print(f"{verdict:9}{finding.subject:18}{finding.detail}")
    return all(finding.is_ok or not finding.is_required for finding in findings)
