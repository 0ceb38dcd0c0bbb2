"""The structures that rdma-core's rxe provider shares with its driver (rdma_user_rxe.h).

They are C structures in the host's byte order. The responses tell the provider where to map the ring of a new
queue, and the entries are what it writes into and reads from the rings.
"""

from softhca.wire.layout import Layout, Nested, bits, u8, u16, u32, u64

ABI_VERSION = 2


class MapInfo(Layout, size=16):
    """Where the provider is to map a ring: an offset in the device file, and a length."""

    offset = u64(0)
    length = u32(8)


class RxeCreateAhResponse(Layout, size=8):
    ah_num = u32(0)


class RxeCreateQpResponse(Layout, size=32):
    receive_ring = Nested(0, MapInfo)
    send_ring = Nested(16, MapInfo)


class RxeCreateSrqResponse(Layout, size=24):
    ring = Nested(0, MapInfo)
    srq_num = u32(16)


class ModifySrqCommand(Layout, size=8):
    map_info_address = u64(0)


class RingHeader(Layout, size=384):
    """The start of a ring. The entries follow it. One slot stays empty, so that full and empty differ."""

    log2_entry_size = u32(0)
    index_mask = u32(4)
    producer = u32(128)
    consumer = u32(256)
    send_limit = u64(256)
    """In a send ring: the consumer index and the padding after it, which change together. See `SendLimit`."""


class SgeEntry(Layout, size=16):
    """A scatter/gather element (SGE): one buffer of a work request."""

    address = u64(0)
    length = u32(8)
    lkey = u32(12)


class ReceiveEntry(Layout, size=40):
    """A receive request. Its scatter list follows it."""

    wr_id = u64(0)
    num_sge = u32(28)


class SendEntry(Layout, size=208):
    """A send request. Its gather list or its inline data follows it. Bytes 24 to 143 are a union, and the
    opcode says which of its fields are valid.
    """

    wr_id = u64(0)
    opcode = u32(12)
    flags = u32(16)
    immediate = bits(20, 0, 32)
    invalidate_rkey = u32(20)
    remote_address = u64(24)
    rdma_rkey = u32(32)
    compare_add = u64(32)
    swap = u64(40)
    atomic_rkey = u32(48)
    remote_qpn = u32(24)
    remote_qkey = u32(28)
    pkey_index = u16(32)
    ah_num = u32(36)
    window_address = u64(24)
    window_length = u64(32)
    window_lkey = u32(40)
    window_rkey = u32(44)
    window_new_rkey = u32(48)
    window_access = u32(52)
    length = u32(184)
    num_sge = u32(196)


class CompletionEntry(Layout, size=48):
    """A work completion. The `Receipt` takes the place of vendor_err and the upper bits of the flags."""

    wr_id = u64(0)
    status = u32(8)
    opcode = u32(12)
    receipt_qp = u32(16)
    byte_len = u32(20)
    immediate = bits(24, 0, 32)
    invalidated_rkey = u32(24)
    qpn = u32(28)
    source_qp = u32(32)
    flags = u32(36)
    pkey_index = u16(40)
    slid = u16(42)
    sl = u8(44)
    dlid_path_bits = u8(45)
    port = u8(46)


# The adapter shares the remaining structures with the shim, not with the provider. slots.py explains them.


class Receipt(Layout, size=CompletionEntry.SIZE):
    """The parts of a completion's `receipt_qp` and `flags`. The program gets only the `flags` named here."""

    qp_handle = u16(16)
    generation = u16(18)
    flags = u8(36)
    is_send = u8(37)
    sends_finished = u16(38)


class SendLimit(Layout, size=8):
    """How far the provider may fill a send ring. The shim replaces all eight bytes in one atomic step."""

    consumer = u32(0)
    sends_finished = u16(4)
    generation = u16(6)
    whole = u64(0)


class QpSlots(Layout, size=24):
    """What the shim needs in order to free the slots of one queue pair (QP)."""

    send_ring = u64(0)
    send_depth = u32(8)
    generation = u32(12)
    receive_queue = u32(16)
    receives_polled = u32(20)


class ReceiveSlots(Layout, size=8):
    """The count of one receive queue. A receive may be posted while `taken` is below `allowed`."""

    taken = u32(0)
    allowed = u32(4)


class CompletionRingPlace(Layout, size=8):
    """Where the shim finds the ring of a completion queue (CQ), whose consumer index goes with an arming."""

    offset = u64(0)
