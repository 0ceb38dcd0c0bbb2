"""Creates objects of each kind, prints what it knows of them, and holds them until its input ends."""

import json
import sys

import pyverbs.enums as e
from endpoint import loopback, open_device
from pyverbs.qp import QP, QPCap, QPInitAttr
from pyverbs.srq import SRQ, SrqAttr, SrqInitAttr

WRITES = 3

one, other = loopback(context=open_device())
assert [one.do(e.IBV_WR_RDMA_WRITE, 8) for _ in range(WRITES)] == [e.IBV_WC_SUCCESS] * WRITES
srq = SRQ(one.pd, SrqInitAttr(SrqAttr(max_wr=4)))
sharing = [
    QP(one.pd, QPInitAttr(kind, scq=one.cq, rcq=one.cq, srq=srq, cap=QPCap()))
    for kind in (e.IBV_QPT_RC, e.IBV_QPT_RC, e.IBV_QPT_UD)
]
print(
    json.dumps({"writer": one.qp.qp_num, "writes": WRITES, "sharing": [qp.qp_num for qp in sharing]}),
    flush=True,
)
sys.stdin.read()
