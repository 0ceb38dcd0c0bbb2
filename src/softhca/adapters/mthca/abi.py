"""The structures that rdma-core's mthca provider and its driver add to uverbs commands (mthca-abi.h).

The provider allocates the memory of each queue itself and registers it, so a command names a queue's buffer
by its local key (`lkey`). In mem-free mode a command also gives the index of each doorbell record, and the
address of the page that holds the record.
"""

from softhca.wire.layout import Layout, u32, u64

ABI_VERSION = 1


class MthcaContextResponse(Layout, size=8):
    qp_table_size = u32(0)
    uarc_size = u32(4)


class MthcaNumberResponse(Layout, size=8):
    """The number of a new protection domain, completion queue or shared receive queue."""

    number = u32(0)


class MthcaCreateCq(Layout, size=32):
    lkey = u32(0)
    pd = u32(4)
    arm_page = u64(8)
    consumer_page = u64(16)
    arm_record = u32(24)
    consumer_record = u32(28)


class MthcaResizeCq(Layout, size=8):
    lkey = u32(0)


class MthcaCreateSrq(Layout, size=16):
    lkey = u32(0)
    record = u32(4)
    record_page = u64(8)


class MthcaCreateQp(Layout, size=32):
    lkey = u32(0)
    send_page = u64(8)
    receive_page = u64(16)
    send_record = u32(24)
    receive_record = u32(28)
