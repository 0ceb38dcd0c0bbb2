"""What a ConnectX and its users write into queues. All fields are big-endian. mlx5dv.h has the same layouts.

A work queue element (WQE) is a row of segments, whose sizes are multiples of 16 bytes. A send queue is a ring
of 64-byte blocks, and each of its WQEs takes a whole number of them.
"""

from enum import IntEnum
from typing import Final

from softhca.transport.codes import Status, WorkOpcode
from softhca.wire.headers import GID_SIZE
from softhca.wire.layout import Layout, Octets, bits

UNIT: Final = 16
BLOCK_SIZE: Final = 64
MAX_SEND_WQE_SIZE: Final = 1024
MAX_RECEIVE_WQE_SIZE: Final = 512
MAX_QUEUE_LENGTH: Final = 1 << 15
COUNTER_MASK: Final = 0xFFFF  # The counters of a work queue have 16 bits.
CQ_INDEX_MASK: Final = 0xFFFFFF
MAX_MESSAGE_SIZE: Final = 1 << 30
END_OF_LIST: Final = 0x100  # This key ends a scatter list before the end of its WQE.
LENGTH_OF_ZERO: Final = 1 << 31  # A data segment cannot be empty: its length of 0 stands for 2 GiB.
ALWAYS_COMPLETE: Final = 2
MASKED_SIZES: Final[dict[int, int]] = {0x08: 4, 0x09: 8}  # A masked atomic's size, by its WQE's `modifier`


class Mlx5Opcode(IntEnum):
    NOP = 0x00
    SEND_WITH_INV = 0x01
    RDMA_WRITE = 0x08
    RDMA_WRITE_WITH_IMM = 0x09
    SEND = 0x0A
    SEND_WITH_IMM = 0x0B
    RDMA_READ = 0x10
    ATOMIC_CMP_AND_SWP = 0x11
    ATOMIC_FETCH_AND_ADD = 0x12
    MASKED_ATOMIC_CMP_AND_SWP = 0x14
    MASKED_ATOMIC_FETCH_AND_ADD = 0x15
    UMR = 0x25  # "User-mode memory registration" changes a key. See umr.py.


WORK_OPCODES: Final[dict[Mlx5Opcode, WorkOpcode]] = {
    opcode: WorkOpcode[opcode.name] for opcode in Mlx5Opcode if opcode.name in WorkOpcode.__members__
}


class FenceMode(IntEnum):
    """SMALL waits only for earlier changes of keys. The later modes also wait for READs and atomics."""

    NONE = 0
    SMALL = 1
    FULL = 2
    STRONG_ORDER = 3
    SMALL_AND_FULL = 4


class ControlSegment(Layout, size=16):
    """Begins every WQE of a send queue."""

    modifier = bits(0, 24, 8)
    index = bits(0, 8, 16)
    opcode = bits(0, 0, 8)
    qpn = bits(4, 8, 24)
    units = bits(4, 0, 8)
    fence = bits(8, 5, 3)
    completion = bits(8, 2, 2)  # Below ALWAYS_COMPLETE, only an error gets a CQE.
    solicited = bits(8, 1, 1)
    immediate = bits(12, 0, 32)  # For a UMR or a SEND with invalidate, this is a key.


class CompactAv(Layout, size=16):
    """The start of an address vector. It suffices where no global route header is needed."""

    qkey = bits(0, 0, 32)
    dc_key = bits(0, 0, 64)
    pkey_index = bits(4, 0, 16)  # This is our own use of a reserved field, for the management QP1.
    is_extended = bits(8, 31, 1)
    remote_qpn = bits(8, 0, 24)
    static_rate = bits(12, 28, 4)
    sl = bits(12, 24, 4)
    source_path_bits = bits(12, 16, 7)
    dlid = bits(12, 0, 16)


class ExtendedAv(CompactAv, size=48):
    mac = Octets(20, 6)
    traffic_class = bits(24, 8, 8)
    hop_limit = bits(24, 0, 8)
    has_grh = bits(28, 30, 1)  # On RoCE it is 0, although the fields below always count there.
    sgid_index = bits(28, 20, 8)
    flow_label = bits(28, 0, 20)
    dgid = Octets(32, GID_SIZE)


class XrcSegment(Layout, size=16):
    srqn = bits(0, 0, 24)


class RemoteAddressSegment(Layout, size=16):
    address = bits(0, 0, 64)
    rkey = bits(8, 0, 32)


class AtomicOperands(Layout, size=16):
    swap_add = bits(0, 0, 64)
    compare = bits(8, 0, 64)


class MaskedOperands(AtomicOperands, size=32):
    """Those of a masked atomic of 8 bytes. A fetch-and-add has only the first two."""

    swap_mask = bits(16, 0, 64)
    compare_mask = bits(24, 0, 64)


class ShortOperands(Layout, size=16):
    """Those of a masked atomic of 4 bytes."""

    swap_add = bits(0, 0, 32)
    compare = bits(4, 0, 32)
    swap_mask = bits(8, 0, 32)
    compare_mask = bits(12, 0, 32)


class PointerSegment(Layout, size=16):
    """One entry of a gather or scatter list."""

    length = bits(0, 0, 31)
    lkey = bits(4, 0, 32)
    address = bits(8, 0, 64)


class InlineHeader(Layout, size=4):
    """Stands in the place of a PointerSegment. The data follows, and is padded to a multiple of 16 bytes."""

    is_inline = bits(0, 31, 1)
    length = bits(0, 0, 31)


class LinkSegment(Layout, size=16):
    """Begins every WQE of a shared receive queue (SRQ)."""

    next_index = bits(0, 0, 16)


class UmrControl(Layout, size=48):
    """The `sets` fields say which fields of the KeyContext count."""

    is_inline = bits(0, 31, 1)
    list_units = bits(4, 16, 16)  # the size of the list of parts, which follows the KeyContext
    sets_length = bits(12, 0, 1)
    sets_start = bits(12, 6, 1)
    sets_qpn = bits(12, 14, 1)
    sets_rights = bits(12, 18, 4)
    sets_free = bits(12, 29, 1)


class KeyContext(Layout, size=64):
    is_free = bits(0, 30, 1)
    remote_atomic = bits(0, 14, 1)
    remote_write = bits(0, 13, 1)
    remote_read = bits(0, 12, 1)
    local_write = bits(0, 11, 1)
    qpn = bits(4, 8, 24)
    tag = bits(4, 0, 8)
    start = bits(16, 0, 64)
    length = bits(24, 0, 64)


class Klm(Layout, size=16):
    """Key, length and memory address: a range of another key, from which an indirect key is made."""

    length = bits(0, 0, 32)
    key = bits(4, 0, 32)
    address = bits(8, 0, 64)


REPEAT_OPCODE: Final = 0x400


class RepeatHeader(Layout, size=16):
    """Begins a list whose entries take turns, `repeats` times. It has an opcode where a Klm has a key."""

    opcode = bits(4, 0, 32)
    repeats = bits(8, 0, 32)
    entries = bits(12, 0, 16)


class RepeatEntry(Layout, size=16):
    """In each turn its address is `stride` bytes further on."""

    stride = bits(0, 16, 16)
    length = bits(0, 0, 16)
    key = bits(4, 0, 32)
    address = bits(8, 0, 64)


class QueueRecord(Layout, size=8):
    """The doorbell record of a QP, which counts what has been posted. An SRQ has only the first field."""

    receives = bits(0, 0, 16)
    send_blocks = bits(4, 0, 16)


class CqDoorbellRegister(Layout, size=8):
    """What a program stores to a UAR after it has armed a CQ. Several CQs share the register."""

    value = bits(0, 0, 64)


class CqRecord(Layout, size=8):
    consumer = bits(0, 0, 24)
    arming = bits(4, 0, 32)
    # The rest are the parts of `arming`. The sequence number counts the events that the program has read.
    sequence = bits(4, 28, 2)
    solicited_only = bits(4, 24, 1)
    consumer_when_armed = bits(4, 0, 24)


class CqeKind(IntEnum):
    SEND = 0
    RECEIVED_WRITE_WITH_IMM = 1
    RECEIVED_SEND = 2
    RECEIVED_SEND_WITH_IMM = 3
    RECEIVED_SEND_WITH_INV = 4
    RESIZE = 5
    SEND_ERROR = 13
    RECEIVE_ERROR = 14
    INVALID = 15


class Cqe64(Layout, size=64):
    """A completion queue entry (CQE). One of 128 bytes has this as its second half."""

    path_bits = bits(16, 16, 7)
    slid = bits(20, 0, 16)
    has_grh = bits(24, 28, 2)
    sl = bits(24, 24, 4)
    source_qp = bits(24, 0, 24)
    user_index = bits(32, 0, 24)
    immediate = bits(36, 0, 32)  # Or the invalidated key, or else the index of the P_Key
    byte_count = bits(44, 0, 32)
    timestamp = bits(48, 0, 64)
    vendor_syndrome = bits(52, 8, 8)  # An error has these two in place of the timestamp.
    syndrome = bits(52, 0, 8)
    wqe_opcode = bits(56, 24, 8)
    qpn = bits(56, 0, 24)
    last_word = bits(60, 0, 32)
    # The rest are the parts of `last_word`.
    wqe_counter = bits(60, 16, 16)
    kind = bits(60, 4, 4)
    solicited = bits(60, 1, 1)
    owner = bits(60, 0, 1)


# The syndrome of each status, and the vendor's syndrome, which programs see as `vendor_err`. A real card has
# several of those for each status, by the cause. These are the ones that are most often reported.
SYNDROMES: Final[dict[Status, tuple[int, int]]] = {
    Status.LOC_LEN_ERR: (0x01, 0xD7),
    Status.LOC_QP_OP_ERR: (0x02, 0x68),
    Status.LOC_PROT_ERR: (0x04, 0x51),
    Status.WR_FLUSH_ERR: (0x05, 0xF9),
    Status.MW_BIND_ERR: (0x06, 0x78),
    Status.BAD_RESP_ERR: (0x10, 0),
    Status.LOC_ACCESS_ERR: (0x11, 0),
    Status.REM_INV_REQ_ERR: (0x12, 0x8A),
    Status.REM_ACCESS_ERR: (0x13, 0x88),
    Status.REM_OP_ERR: (0x14, 0x89),
    Status.RETRY_EXC_ERR: (0x15, 0x81),
    Status.RNR_RETRY_EXC_ERR: (0x16, 0x87),
    Status.REM_ABORT_ERR: (0x22, 0x99),
}
RECEIVE_SYNDROMES: Final[dict[Status, tuple[int, int]]] = SYNDROMES | {Status.LOC_PROT_ERR: (0x04, 0x32)}

# A program's wr_id stays in its provider. So the `wr_id` that transport/ carries holds what the CQE needs:
# the WQE's counter in the low 16 bits, and above those a send's opcode.
OPCODE_SHIFT: Final = 16
