"""Brings up an InfiniHost as a kernel would, and sends a message from a queue pair (QP) to itself.

Usage: python drive_a_card.py [infinihost | infinihost-tavor]
"""

import sys

from softhca.adapters.infinihost.card import Card
from softhca.adapters.kinds import PROFILES
from softhca.adapters.mthca.device import MthcaDevice
from softhca.fabric.subnet import Subnet
from softhca.management.manager import SubnetManager
from softhca.scheduler import SECOND, Scheduler
from softhca.transport.attributes import AddressVector, QpAttributes
from softhca.transport.codes import Access, QpState, WorkOpcode
from softhca.verbs.qp import QpCapacity, QpInit
from softhca.verbs.requests import ReceiveRequest, Segment, SendRequest
from softhca.wire.opcodes import Service

PAGE = 4096
MESSAGE = b"hello, card"

# Make the card, and cable it to a switch. Its clock advances only when we run the scheduler.
profile = PROFILES[sys.argv[1] if sys.argv[1:] else "infinihost"]
scheduler, subnet = Scheduler(), Subnet()
adapter = subnet.add_adapter("node1", 2)
profile.equip(adapter)
subnet.connect_to_one_switch()
card = Card(profile, adapter, scheduler, explain=print)

# The driver probes the card through its registers. A subnet manager then gives each port its address, a local
# identifier (LID).
device = MthcaDevice(card, scheduler)
SubnetManager(subnet).sweep()

# Register memory in a protection domain (PD). A DMA memory region (MR) is addressed by bus addresses. A fast
# memory region (FMR) gives its pages an address of our choice.
pd = device.alloc_pd()
source, target = card.bus.allocate(PAGE), card.bus.allocate(PAGE)
dma_mr, fmr = device.get_dma_mr(pd, Access.LOCAL_READ), device.alloc_fmr(pd, Access.LOCAL_WRITE, max_pages=1)
fmr.map([target.start], iova=0x10000)

# Make a completion queue (CQ) and an unreliable connected (UC) QP, and connect the QP to itself. It passes
# through the states INIT, ready to receive (RTR) and ready to send (RTS).
cq = device.create_cq(2)
qp = device.create_qp(pd, QpInit(Service.UC, cq, cq, QpCapacity(1, 1, 1, 1)))
path = AddressVector(dlid=device.query_port(1).lid)
qp.modify(QpAttributes(state=QpState.INIT, port=1, pkey_index=0, access_flags=0))
qp.modify(QpAttributes(state=QpState.RTR, av=path, path_mtu=1024, dest_qpn=qp.number, rq_psn=0))
qp.modify(QpAttributes(state=QpState.RTS, sq_psn=0))

# Post a buffer for the message, send the message, and let the card work.
card.bus.view(source.start, PAGE).write(0, MESSAGE)
qp.post_receive(ReceiveRequest([Segment(0x10000, PAGE, fmr.lkey)], wr_id=1))
qp.post_send(SendRequest(WorkOpcode.SEND, [Segment(source.start, len(MESSAGE), dma_mr.lkey)], wr_id=2))
scheduler.run_for(SECOND)

length = next(completion.byte_len for completion in cq.poll(2) if completion.wr_id == 1)
print("received:", card.bus.view(target.start, PAGE).read(0, length).decode())
device.close()
