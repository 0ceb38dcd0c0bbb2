"""Scenarios in which a program, its peer or its device comes to an end."""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyverbs.enums as e
from endpoint import (
    Endpoint,
    collect,
    errno_of,
    loopback,
    publish,
    wait_for,
)
from pages import PAGE, libc, map_pages
from pyverbs.cq import CQ, CompChannel
from pyverbs.pd import PD

FIXED_ADDRESS = 0x1234_0000_0000
LIFETIME = 600  # in seconds: a program that its test fails to kill ends by itself
SCENARIOS = [sys.executable, "-B", sys.argv[0]]


def register_and_end(folder, ending):
    """Registers memory at a fixed address. After the first WRITE, it calls exec or becomes a daemon."""
    end = Endpoint(address=map_pages(1, at=FIXED_ADDRESS))
    CQ(end.context, 1, None, CompChannel(end.context))
    end.connect_through_files(f"{folder}/victim", f"{folder}/writer")
    wait_for(lambda: ctypes.string_at(FIXED_ADDRESS, 1) != b"\0", "the first write")
    ctypes.memset(FIXED_ADDRESS, 0, PAGE)
    if ending == "daemonise":
        parent = os.getpid()
        if os.fork():
            os._exit(0)
        os.setsid()
        wait_for(lambda: os.getppid() != parent, "the parent never ended")
        watch(folder)
    # A child made by the bare system call keeps every descriptor, so nothing tells the fabric of the exec.
    if ending == "hidden exec" and libc._Fork() == 0:
        collect(f"{folder}/written")
        os._exit(0)
    os.execv(sys.executable, [*SCENARIOS, "successor", folder])


def successor(folder):
    assert map_pages(1, at=FIXED_ADDRESS) == FIXED_ADDRESS
    watch(folder)


def watch(folder):
    """Reports whether the second WRITE has reached the memory that is at the fixed address by then."""
    publish(f"{folder}/changed", True)
    collect(f"{folder}/written")
    publish(f"{folder}/verdict", "written to" if any(ctypes.string_at(FIXED_ADDRESS, PAGE)) else "untouched")
    os._exit(0)


def write_late(folder, expected):
    end = Endpoint()
    end.connect_through_files(f"{folder}/writer", f"{folder}/victim", timeout=8)
    end.memory[:] = b"\xff" * PAGE
    assert end.do(e.IBV_WR_RDMA_WRITE, 1) == e.IBV_WC_SUCCESS
    collect(f"{folder}/changed")
    status = end.do(e.IBV_WR_RDMA_WRITE, PAGE)
    publish(f"{folder}/written", True)
    assert status == getattr(e, expected), status


def process_state(pid):
    """S for a process that sleeps, T for one that is stopped."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def reuse_a_pid(folder):
    """Kills the target of a WRITE, and starts another process with the same pid and the same address mapped.

    The daemon is stopped meanwhile, so it finds the WRITE waiting before it has learnt of the target's end.
    """
    daemon = int(Path(f"/proc/{os.getppid()}/task/{os.getppid()}/children").read_text().split()[0])
    victim, end = subprocess.Popen([*SCENARIOS, "be_a_target", folder, str(FIXED_ADDRESS)]), Endpoint()
    end.connect_through_files(f"{folder}/writer", f"{folder}/victim", timeout=8)
    end.memory[:] = b"\xff" * PAGE
    assert end.do(e.IBV_WR_RDMA_WRITE, 1) == e.IBV_WC_SUCCESS
    wait_for(lambda: process_state(daemon) == "S", "the daemon never slept")
    os.kill(daemon, signal.SIGSTOP)
    wait_for(lambda: process_state(daemon) == "T", "the daemon never stopped")
    end.post(e.IBV_WR_RDMA_WRITE, PAGE)
    victim.kill()
    victim.wait()
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(victim.pid - 1))
    replacement = subprocess.Popen([*SCENARIOS, "successor", folder])
    assert replacement.pid == victim.pid
    collect(f"{folder}/changed")
    os.kill(daemon, signal.SIGCONT)
    assert end.completion().status == e.IBV_WC_RETRY_EXC_ERR
    publish(f"{folder}/written", True)
    replacement.wait()


def fork_and_go_on():
    a, b = loopback()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        select.select([reader], [], [], 30)
        os._exit(any(b.memory[:]) or errno_of(PD, a.context))
    a.memory[:] = b"\xff" * PAGE
    assert a.do(e.IBV_WR_RDMA_WRITE, PAGE) == e.IBV_WC_SUCCESS
    assert b.memory[:] == a.memory[:]
    os.write(writer, b".")
    assert os.waitpid(child, 0)[1] == 0


def be_killed(folder):
    end = Endpoint(8 << 20)
    end.connect_through_files(f"{folder}/victim", f"{folder}/writer")
    collect(f"{folder}/flowing")
    os.kill(os.getpid(), signal.SIGKILL)


def stream(folder, opcode):
    end = Endpoint(8 << 20)
    end.connect_through_files(f"{folder}/writer", f"{folder}/victim", timeout=10)
    for _ in range(4):
        end.post(getattr(e, opcode), 8 << 20)
    for count in range(20_000):
        if (status := end.completion().status) != e.IBV_WC_SUCCESS:
            break
        end.post(getattr(e, opcode), 8 << 20)
        if count == 2:
            publish(f"{folder}/flowing", True)
    assert status == e.IBV_WC_RETRY_EXC_ERR, status


def await_a_fatal_event(softhca, kind):
    a, _peer = loopback()
    spec = "fatal=device" if kind == "device" else f"fatal={kind}:{a.qp.qp_num:#x}"
    subprocess.run([softhca, "fault", spec, "--at", "node1"], check=True)
    expected = {"qp": e.IBV_EVENT_QP_FATAL, "cq": e.IBV_EVENT_CQ_ERR, "device": e.IBV_EVENT_DEVICE_FATAL}[
        kind
    ]
    assert a.context.get_async_event().event_type == expected
    assert kind == "device" or a.qp.query(e.IBV_QP_STATE)[0].qp_state == e.IBV_QPS_ERR
    os._exit(0)


def be_a_target(folder, address=None):
    end = Endpoint(address=address and map_pages(1, at=int(address)))
    end.connect_through_files(f"{folder}/victim", f"{folder}/writer")
    collect(f"{folder}/written")


def lose_the_cable(folder, softhca):
    end = Endpoint()
    end.connect_through_files(f"{folder}/writer", f"{folder}/victim", timeout=13)
    assert end.do(e.IBV_WR_RDMA_WRITE, 8) == e.IBV_WC_SUCCESS
    subprocess.run([softhca, "fault", "down", "--at", "node2"], check=True)
    start = time.monotonic()
    assert end.do(e.IBV_WR_RDMA_WRITE, 8) == e.IBV_WC_RETRY_EXC_ERR
    assert time.monotonic() - start >= (1 + 7) * 4.096e-6 * 2**13
    publish(f"{folder}/written", True)


def idle(folder):
    a, _ = ends = loopback()
    a.do(e.IBV_WR_RDMA_WRITE, 8)
    publish(f"{folder}/idle", len(ends))
    signal.alarm(LIFETIME)
    signal.pause()
