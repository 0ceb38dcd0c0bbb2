"""Scenarios that misuse or stress the verbs."""

import ctypes
import errno
import mmap
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyverbs.enums as e
from endpoint import (
    EVERYTHING,
    Endpoint,
    address_of,
    errno_of,
    loopback,
    open_device,
    shared_queues,
)
from pages import PAGE, libc, map_pages
from pyverbs.cq import CQ, CompChannel
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.srq import SRQ, SrqAttr, SrqInitAttr
from pyverbs.wr import SGE, RecvWR

PR_SET_DUMPABLE = 4
BLOCKS_PER_RC_REQUEST = 4  # A ConnectX's max_qp_wr counts blocks.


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
        a.connect(b.connection_info())
        b.connect(a.connection_info())
        a.memory[:] = b"\xff" * PAGE
        assert a.do(e.IBV_WR_RDMA_WRITE, 8, **options(a)) == status
        assert not any(around[:])


def forget_an_attribute(times="1"):
    end = Endpoint()
    for _ in range(int(times)):
        assert (
            errno_of(end.qp.modify, QPAttr(), e.IBV_QP_STATE | e.IBV_QP_PORT | e.IBV_QP_PKEY_INDEX)
            == errno.EINVAL
        )


def become_undumpable():
    libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    pd = PD(open_device())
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
    a.connect(b.connection_info())
    b.connect(a.connection_info())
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
    context = open_device()

    def work(seed):
        a, b = loopback(context=context)
        for step in range(300):
            a.memory[:] = random.Random(seed + step).randbytes(PAGE)
            assert a.do(e.IBV_WR_RDMA_WRITE, PAGE) == e.IBV_WC_SUCCESS
            assert a.memory[:] == b.memory[:]

    with ThreadPoolExecutor(2) as threads:
        for future in [threads.submit(work, seed) for seed in (1000, 2000)]:
            future.result()  # raises what the thread has raised


def scribble(seed):
    """Fills the queues that it shares with the device with random bytes, and then writes random commands."""
    chance = random.Random(int(seed))
    a, b = loopback()
    for start, size in shared_queues():
        ctypes.memmove(start, chance.randbytes(size), size)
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


def exceed_limits():
    end = Endpoint()
    context, limits = end.context, end.context.query_device()

    def create_qp(**capacity):
        return QP(end.pd, QPInitAttr(e.IBV_QPT_RC, scq=end.cq, rcq=end.cq, cap=QPCap(**capacity)))

    def create_srq(*sizes):
        return SRQ(end.pd, SrqInitAttr(SrqAttr(*sizes)))

    is_connectx = context.name.startswith("mlx5")
    for name, most in (
        ("max_send_wr", limits.max_qp_wr // (BLOCKS_PER_RC_REQUEST if is_connectx else 1)),
        ("max_recv_wr", limits.max_qp_wr),
        ("max_send_sge", limits.max_sge),
        ("max_recv_sge", limits.max_sge),
    ):
        assert errno_of(create_qp, **{name: most}) == 0
        assert errno_of(create_qp, **{name: most + 1}) == errno.EINVAL
    assert errno_of(CQ, context, limits.max_cqe) == 0
    assert errno_of(CQ, context, limits.max_cqe + 1) == errno.EINVAL
    assert errno_of(create_srq, limits.max_srq_wr + 1, 1) == errno.EINVAL
    assert errno_of(create_srq, 1, limits.max_srq_sge + 1) == errno.EINVAL
    if is_connectx:  # Its eight million SRQs would not fit into this machine's memory.
        os._exit(0)
    kept = [create_srq(1, 1) for _ in range(limits.max_srq)]
    assert errno_of(create_srq, 1, 1) == errno.ENOMEM
    kept.pop().close()
    assert errno_of(create_srq, 1, 1) == 0
    os._exit(0)


def exceed_memlock():
    pd = PD(open_device())
    regions = [MR(pd, PAGE, EVERYTHING, address=map_pages(1)) for _ in range(16)]
    assert errno_of(MR, pd, 1, EVERYTHING, address=map_pages(1)) == errno.ENOMEM
    regions.pop().close()
    assert errno_of(MR, pd, PAGE, EVERYTHING, address=map_pages(1)) == 0


def ask_for_inline_data(*sizes):
    """Tries each size in turn, and destroys each QP that it gets."""
    context = open_device()
    pd, cq = PD(context), CQ(context, 1)
    for size in map(int, sizes):
        with suppress(PyverbsRDMAError):
            QP(pd, QPInitAttr(scq=cq, rcq=cq, cap=QPCap(max_inline_data=size))).close()
