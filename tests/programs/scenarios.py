"""Programs that misuse or stress the verbs. `scenarios.py NAME ARGUMENT...` runs one."""

import ctypes
import errno
import mmap
import os
import random
import select
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pyverbs.enums as e
from endpoint import EVERYTHING, Endpoint, address_of, collect, loopback, open_device, publish, wait_for
from pyverbs.cq import CQ, CompChannel
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.srq import SRQ, SrqAttr, SrqInitAttr
from pyverbs.wr import SGE, RecvWR

PAGE = mmap.PAGESIZE
FIXED_ADDRESS = 0x1234_0000_0000
MAP_FIXED_NOREPLACE = 0x100000
PR_SET_DUMPABLE = 4
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = (
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
)
libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def map_pages(count, protection=mmap.PROT_READ | mmap.PROT_WRITE, at=None):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (MAP_FIXED_NOREPLACE if at else 0)
    return libc.mmap(at, count * PAGE, protection, flags, -1, 0)


def errno_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except PyverbsRDMAError as error:
        return error.error_code
    return 0


def register_bad_memory():
    pd = PD(open_device())
    holed, read_only = map_pages(3), map_pages(1, mmap.PROT_READ)
    libc.munmap(holed + PAGE, PAGE)
    assert errno_of(MR, pd, 3 * PAGE, 0, address=holed) == errno.EFAULT
    assert errno_of(MR, pd, PAGE, 0, address=map_pages(1, 0)) == errno.EFAULT
    assert errno_of(MR, pd, PAGE, e.IBV_ACCESS_LOCAL_WRITE, address=read_only) == errno.EFAULT
    assert errno_of(MR, pd, PAGE, e.IBV_ACCESS_REMOTE_READ, address=read_only) == 0


def bad_requests():
    for status, options in (
        (e.IBV_WC_REM_ACCESS_ERR, lambda a: {"rkey": 0x7777}),
        (e.IBV_WC_REM_ACCESS_ERR, lambda a: {"to": PAGE - 7}),
        (e.IBV_WC_REM_ACCESS_ERR, lambda a: {"to": -8}),
        (e.IBV_WC_LOC_PROT_ERR, lambda a: {"sges": [SGE(a.address, 8, a.mr.lkey + 1)]}),
        (e.IBV_WC_LOC_PROT_ERR, lambda a: {"sges": [SGE(8, 8, a.mr.lkey)]}),
        (e.IBV_WC_LOC_PROT_ERR, lambda a: {"sges": [SGE(a.address, PAGE + 1, a.mr.lkey)]}),
    ):
        around = mmap.mmap(-1, 3 * PAGE, flags=mmap.MAP_PRIVATE)
        a, b = Endpoint(), Endpoint(address=address_of(around) + PAGE)
        a.connect(b.card())
        b.connect(a.card())
        a.memory[:] = b"\xff" * PAGE
        assert a.do(e.IBV_WR_RDMA_WRITE, 8, **options(a)) == status
        assert not any(around[:])


def unmap_registered_memory():
    a, b = Endpoint(), Endpoint(address=map_pages(1))
    a.connect(b.card())
    b.connect(a.card())
    libc.munmap(b.address, PAGE)
    assert a.do(e.IBV_WR_RDMA_WRITE, 8) == e.IBV_WC_REM_OP_ERR
    assert b.context.get_async_event().event_type == e.IBV_EVENT_QP_FATAL
    os._exit(0)  # the event is not acknowledged, so destroying the QP would wait


def forget_an_attribute(times="1"):
    end = Endpoint()
    for _ in range(int(times)):
        assert (
            errno_of(end.qp.modify, QPAttr(), e.IBV_QP_STATE | e.IBV_QP_PORT | e.IBV_QP_PKEY_INDEX)
            == errno.EINVAL
        )


def become_undumpable():
    pd = PD(open_device())
    libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    assert errno_of(MR, pd, PAGE, EVERYTHING) == errno.EPERM


def receive_in_the_error_state():
    a, _ = loopback()
    a.qp.modify(QPAttr(qp_state=e.IBV_QPS_ERR), e.IBV_QP_STATE)
    a.receive(8, wr_id=5)
    done = a.completion()
    assert (done.wr_id, done.status) == (5, e.IBV_WC_WR_FLUSH_ERR)


def destroy_with_unread_events():
    """ibv_destroy_cq must not wait for events that were never read, nor leave them to be read later."""
    context = open_device()
    channel = CompChannel(context)
    a, b = loopback(context=context, channel=channel)
    for end in (a, b):
        end.cq.req_notify()
        assert end.do(e.IBV_WR_RDMA_WRITE, 8) == e.IBV_WC_SUCCESS
    assert a.do(e.IBV_WR_RDMA_WRITE, 8, rkey=1) == e.IBV_WC_REM_ACCESS_ERR
    a.qp.close()
    a.cq.close()
    channel.get_cq_event(b.cq)
    b.cq.ack_events(1)
    b.qp.close()
    b.cq.close()


def resize_with_entries():
    a, _peer = loopback(depth=4)
    for _ in range(13):
        a.do(e.IBV_WR_RDMA_WRITE, 8)
    for wr_id in range(4):
        a.post(e.IBV_WR_RDMA_WRITE, 8, wr_id=wr_id)
    a.cq.resize(100)
    assert [a.completion().wr_id for _ in range(4)] == [0, 1, 2, 3]
    assert a.do(e.IBV_WR_RDMA_WRITE, 8) == e.IBV_WC_SUCCESS


def shared_receive_queue(resize=""):
    a, b = Endpoint(), Endpoint()
    srq = SRQ(b.pd, SrqInitAttr(SrqAttr(max_wr=4)))
    b.qp = QP(b.pd, QPInitAttr(e.IBV_QPT_RC, scq=b.cq, rcq=b.cq, srq=srq, cap=QPCap()))
    a.connect(b.card())
    b.connect(a.card())
    for wr_id in range(4):
        srq.post_recv(RecvWR(wr_id, 1, b.sge(8)))
        if resize and wr_id == 1:
            srq.modify(SrqAttr(max_wr=100), e.IBV_SRQ_MAX_WR)
    srq.modify(SrqAttr(srq_limit=2), e.IBV_SRQ_LIMIT)
    for wr_id in range(4):
        assert a.do(e.IBV_WR_SEND, 8) == e.IBV_WC_SUCCESS
        assert b.completion().wr_id == wr_id
    event = b.context.get_async_event()
    assert event.event_type == e.IBV_EVENT_SRQ_LIMIT_REACHED
    event.ack()


def inline_data():
    a, b = loopback()
    text = ctypes.create_string_buffer(b"not registered")
    sges = [SGE(ctypes.addressof(text), 14, 0)]
    assert (
        a.do(e.IBV_WR_RDMA_WRITE, 0, sges=sges, flags=e.IBV_SEND_SIGNALED | e.IBV_SEND_INLINE)
        == e.IBV_WC_SUCCESS
    )
    assert b.memory[:15] == b"not registered\0"


def long_list():
    a, b = loopback(depth=600, size=8 * 600)
    a.memory[:] = random.Random(1).randbytes(8 * 600)
    receives = [RecvWR(n, 1, b.sge(8, 8 * n)) for n in range(600)]
    sends = [a.request(e.IBV_WR_SEND, 8, 8 * n, wr_id=n) for n in range(600)]
    for requests in (receives, sends):
        for request, following in zip(requests, requests[1:], strict=False):  # noqa: RUF007
            request.next_wr = following
    b.qp.post_recv(receives[0])
    a.qp.post_send(sends[0])
    for end in (a, b):
        assert [(done.wr_id, done.status) for done in (end.completion() for _ in range(600))] == [
            (n, e.IBV_WC_SUCCESS) for n in range(600)
        ]
    assert a.memory[:] == b.memory[:]


def two_threads():
    context, failures = open_device(), []

    def work(seed):
        a, b = loopback(context=context)
        for step in range(300):
            a.memory[:] = random.Random(seed + step).randbytes(PAGE)
            if a.do(e.IBV_WR_RDMA_WRITE, PAGE) != e.IBV_WC_SUCCESS or a.memory[:] != b.memory[:]:
                failures.append(step)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in (1000, 2000)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


def scribble(seed):
    """Fills the memory that it shares with the device with noise, and rings."""
    chance = random.Random(int(seed))
    a, b = loopback()
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "softhca-device" in line:
            low, high = (int(limit, 16) for limit in line.split()[0].split("-"))
            ctypes.memmove(low + 8, chance.randbytes(high - low - 8), high - low - 8)
    for end in (a, b):
        errno_of(end.qp.modify, QPAttr(qp_state=e.IBV_QPS_RTS), e.IBV_QP_STATE)
        errno_of(end.qp.modify, QPAttr(qp_state=e.IBV_QPS_ERR), e.IBV_QP_STATE)
    for _ in range(2000):
        command = chance.choice([chance.randrange(40), 0x80000000 | chance.randrange(30)])
        body = bytes(
            chance.choice([0, 0, 0, 1, chance.randrange(256)]) for _ in range(chance.randrange(0, 140, 4))
        )
        if command not in (17, 18, 24, 32, 33, 0x80000012, 0x80000018):  # these name addresses to write to
            header = command.to_bytes(4, sys.byteorder) + bytes([len(body) // 4 + 2, 0, 64, 0])
            libc.write(a.context.cmd_fd, header + a.address.to_bytes(8, sys.byteorder) + body, len(body) + 16)
    os._exit(0)


def hold(folder, ending):
    """Offers memory at a fixed address, then stops being the program that registered it."""
    end = Endpoint(address=map_pages(1, at=FIXED_ADDRESS))
    CQ(end.context, 1, None, CompChannel(end.context))
    end.meet(f"{folder}/victim", f"{folder}/writer")
    wait_for(lambda: ctypes.string_at(FIXED_ADDRESS, 1) != b"\0", "the first write")
    ctypes.memset(FIXED_ADDRESS, 0, PAGE)
    if ending == "daemonise":
        if os.fork():
            os._exit(0)
        os.setsid()
        watch(folder)
    # A child made by the bare system call keeps every descriptor, so nothing tells the fabric of the exec.
    if ending == "hidden exec" and libc._Fork() == 0:
        collect(f"{folder}/written")
        os._exit(0)
    os.execv(sys.executable, [sys.executable, __file__, "successor", folder])


def successor(folder):
    assert map_pages(1, at=FIXED_ADDRESS) == FIXED_ADDRESS
    watch(folder)


def watch(folder):
    publish(f"{folder}/changed", True)
    collect(f"{folder}/written")
    publish(f"{folder}/verdict", "written to" if any(ctypes.string_at(FIXED_ADDRESS, PAGE)) else "untouched")
    os._exit(0)


def write_late(folder):
    end = Endpoint()
    end.meet(f"{folder}/writer", f"{folder}/victim", timeout=8)
    end.memory[:] = b"\xff" * PAGE
    assert end.do(e.IBV_WR_RDMA_WRITE, 1) == e.IBV_WC_SUCCESS
    collect(f"{folder}/changed")
    time.sleep(0.1)  # a daemonising parent may still be on its way out
    status = end.do(e.IBV_WR_RDMA_WRITE, PAGE)
    publish(f"{folder}/written", True)
    assert status == e.IBV_WC_RETRY_EXC_ERR, status


def fork_and_go_on():
    a, b = loopback()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        select.select([reader], [], [], 30)
        os._exit(any(b.memory[:]) or errno_of(PD, a.context) != errno.EACCES)
    a.memory[:] = b"\xff" * PAGE
    assert a.do(e.IBV_WR_RDMA_WRITE, PAGE) == e.IBV_WC_SUCCESS
    assert b.memory[:] == a.memory[:]
    os.write(writer, b".")
    assert os.waitpid(child, 0)[1] == 0


def be_killed(folder):
    end = Endpoint(8 << 20)
    end.meet(f"{folder}/victim", f"{folder}/writer")
    collect(f"{folder}/flowing")
    os.kill(os.getpid(), signal.SIGKILL)


def stream(folder, opcode):
    end = Endpoint(8 << 20)
    end.meet(f"{folder}/writer", f"{folder}/victim", timeout=10)
    for _ in range(4):
        end.post(getattr(e, opcode), 8 << 20)
    for count in range(20_000):
        if (status := end.completion().status) != e.IBV_WC_SUCCESS:
            break
        end.post(getattr(e, opcode), 8 << 20)
        if count == 2:
            publish(f"{folder}/flowing", True)
    assert status == e.IBV_WC_RETRY_EXC_ERR, status


def exceed_memlock():
    pd = PD(open_device())
    regions = [MR(pd, PAGE, EVERYTHING, address=map_pages(1)) for _ in range(16)]
    assert errno_of(MR, pd, 1, EVERYTHING, address=map_pages(1)) == errno.ENOMEM
    regions.pop().close()
    assert errno_of(MR, pd, PAGE, EVERYTHING, address=map_pages(1)) == 0


def suffer(softhca, kind):
    a, _peer = loopback()
    spec = "fatal=device" if kind == "device" else f"fatal={kind}:{a.qp.qp_num:#x}"
    subprocess.run([softhca, "fault", spec, "--at", "node1"], check=True)
    expected = {"qp": e.IBV_EVENT_QP_FATAL, "cq": e.IBV_EVENT_CQ_ERR, "device": e.IBV_EVENT_DEVICE_FATAL}[
        kind
    ]
    assert a.context.get_async_event().event_type == expected
    assert kind == "device" or a.qp.query(e.IBV_QP_STATE)[0].qp_state == e.IBV_QPS_ERR
    os._exit(0)


def stay(folder):
    end = Endpoint()
    end.meet(f"{folder}/victim", f"{folder}/writer")
    collect(f"{folder}/written")


def lose_the_cable(folder, softhca):
    end = Endpoint()
    end.meet(f"{folder}/writer", f"{folder}/victim", timeout=13)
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
    time.sleep(60)


globals()[sys.argv[1]](*sys.argv[2:])
