"""A test that uses the `ibverbs` package. Run it with `softhca run -- pytest examples/test_ibverbs.py`."""

import ctypes
import os
import time

import ibverbs as ib

ACCESS = ib.AccessFlags.LOCAL_WRITE | ib.AccessFlags.REMOTE_WRITE
SIZE = 100_000


def test_an_rdma_write_arrives():
    context = ib.get_device_list()[0].open()
    pd, cq = context.alloc_pd(), context.create_cq(4)
    source, target = ctypes.create_string_buffer(os.urandom(SIZE), SIZE), ctypes.create_string_buffer(SIZE)
    source_mr, target_mr = (pd.reg_mr(ctypes.addressof(memory), SIZE, ACCESS) for memory in (source, target))

    sender, receiver = (
        pd.create_qp(ib.QPInitAttr(send_cq=cq, recv_cq=cq, qp_type=ib.QPType.RC)) for _ in range(2)
    )
    for qp, peer in ((sender, receiver), (receiver, sender)):
        address = ib.local_qp_info(peer, context.query_port(1), context.query_gid(1, 0), port=1)
        ib.connect_rc(qp, address, port=1, sgid_index=0, access=ACCESS)

    sender.post_send(
        ib.SendWR(
            wr_id=1,
            sg_list=[ib.SGE(source_mr, SIZE)],
            opcode=ib.WROpcode.RDMA_WRITE,
            send_flags=ib.SendFlags.SIGNALED,
            remote_addr=ctypes.addressof(target),
            rkey=target_mr.rkey,
        )
    )
    deadline = time.monotonic() + 10
    while not (completions := cq.poll(1)):
        assert time.monotonic() < deadline
    completions[0].raise_for_status()
    assert target.raw == source.raw
