"""Latency, message rate and bandwidth, beside TCP over loopback and beside two bare copies."""

import ctypes
import mmap
import os
import signal
import time
from contextlib import ExitStack

from method import (
    GIGA,
    KILO,
    MEGA,
    MIB,
    bandwidth,
    baseline_ends,
    compare,
    ends_of,
    event_latency,
    latency,
    message_rate,
    qperf,
    qperf_server,
)

from softhca import Fabric
from softhca.api.options import ADAPTERS

COPIES = 1500
SMALL = 64


class Iovec(ctypes.Structure):
    _fields_ = (("base", ctypes.c_void_p), ("length", ctypes.c_size_t))


def two_copies() -> float:
    """GB/s of copying from another process and back. A daemon between two programs must do at least this."""
    libc, memory = ctypes.CDLL(None), mmap.mmap(-1, 3 * MIB, flags=mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    ours, source, target = (ctypes.byref(Iovec(start + part * MIB, MIB)) for part in range(3))
    child = os.fork()
    memory.write(os.urandom(len(memory)))
    if not child:
        os.kill(os.getpid(), signal.SIGSTOP)
    try:
        os.waitpid(child, os.WUNTRACED)
        began, one, no_flags = time.perf_counter(), ctypes.c_ulong(1), ctypes.c_ulong(0)
        for _ in range(COPIES):
            for call, theirs in ((libc.process_vm_readv, source), (libc.process_vm_writev, target)):
                if call(child, ours, one, theirs, one, no_flags) != MIB:
                    raise SystemExit("a copy failed")
        return COPIES * MIB / (time.perf_counter() - began) / GIGA
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def main() -> None:
    with qperf_server() as port, ExitStack() as stack:
        ends = {kind: ends_of(stack.enter_context(Fabric(adapter=kind))) for kind in ADAPTERS}
        baseline = baseline_ends(stack)
        for title, unit, tcp, measure in (
            ("64-byte ib_send_lat", "us", qperf(port, "tcp_lat", SMALL, KILO), latency),
            ("64-byte ib_send_lat -e", "us", qperf(port, "tcp_lat", SMALL, KILO), event_latency),
            ("64-byte ib_write_bw", "M/s", qperf(port, "tcp_bw", SMALL, SMALL * MEGA), message_rate),
        ):
            peers = {"TCP": tcp} | {name: measure(one) for name, one in baseline.items()}
            compare(title, unit, peers, {kind: measure(one) for kind, one in ends.items()})
        peers = {"TCP": qperf(port, "tcp_bw", MIB, GIGA), "two copies": two_copies}
        peers |= {name: bandwidth(one) for name, one in baseline.items()}
        ours = {
            f"{kind} {verb}": bandwidth(one, f"ib_{verb}_bw")
            for kind, one in ends.items()
            for verb in ("write", "read")
        }
        compare("1 MiB ib_write_bw and ib_read_bw", "GB/s", peers, ours)


if __name__ == "__main__":
    main()
