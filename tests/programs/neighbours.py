"""Ill-behaved programs. `neighbours.py NAME` prints a line, and then misbehaves until it is killed."""

import ctypes
import os
import random
import signal
import sys
import time

import pyverbs.enums as e
from endpoint import Endpoint, loopback, open_device, shared_queues
from pyverbs.cq import CQ, CompChannel
from pyverbs.pd import PD
from pyverbs.qp import QP, QPCap, QPInitAttr

LIFETIME = 600  # in seconds: a program that its test fails to kill ends by itself
SCRIBBLE_INTERVAL = 0.1
MIB = 1 << 20


def begin():
    signal.alarm(LIFETIME)
    print("ready", flush=True)


def looped_qps(end, count, depth):
    """More QPs for an endpoint, each connected to itself."""
    qps = []
    for _ in range(count):
        end.qp = QP(end.pd, QPInitAttr(e.IBV_QPT_RC, scq=end.cq, rcq=end.cq, cap=QPCap(depth), sq_sig_all=0))
        end.connect(end.connection_info())
        qps.append(end.qp)
    return qps


def hold_idle_qps(count):
    qps = looped_qps(Endpoint(), int(count), 1)
    begin()
    signal.pause()
    return qps


def flood_with_work():
    """Posts WRITEs on 500 QPs that would take hours to finish."""
    end = Endpoint(128 * MIB)
    for qp in (qps := looped_qps(end, 500, 100)):
        for _ in range(100):
            qp.post_send(end.request(e.IBV_WR_RDMA_WRITE, 64 * MIB, to=64 * MIB, flags=0))
    begin()
    signal.pause()
    return qps


def flood_with_commands():
    context = open_device()
    begin()
    while True:
        PD(context).close()


def stop_reading():
    """Its events fill their pipe, and its peer's SENDs never find a receive."""
    context = open_device()
    a, _peer = loopback(context=context, channel=CompChannel(context))
    for _ in range(10_000):
        a.cq.req_notify()
        a.do(e.IBV_WR_RDMA_WRITE, 8)
    a.post(e.IBV_WR_SEND, 8)
    begin()
    signal.pause()


def be_suspended():
    """Stops itself while it has work in flight, whose completions overrun its CQ."""
    end = Endpoint()
    end.cq = CQ(end.context, 1)
    (qp,) = looped_qps(end, 1, 100)
    begin()
    for _ in range(100):
        qp.post_send(end.request(e.IBV_WR_RDMA_WRITE, 8))
    os.kill(os.getpid(), signal.SIGSTOP)


def scribble():
    """Writes random bytes over the queues that it shares with its device, about ten times a second."""
    chance = random.Random(1)
    begin()
    while True:
        if os.fork() == 0:
            a, _peer = loopback()
            for start, size in shared_queues():
                ctypes.memmove(start, chance.randbytes(size), size)
            a.context.query_port(1)
            os._exit(0)
        os.wait()
        chance.random()  # so that the next child draws other bytes
        time.sleep(SCRIBBLE_INTERVAL)


globals()[sys.argv[1]](*sys.argv[2:])
