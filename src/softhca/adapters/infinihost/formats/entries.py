"""The entries of the card's queues: work queue elements (WQEs), completions (CQEs) and events (EQEs).

A WQE is a sequence of segments. It begins with `Control`. A send then has a `DatagramSegment`, or a
`RemoteSegment` and perhaps an `AtomicSegment`, if its opcode needs them. The rest is the payload: each
`DataSegment` points to a buffer, and an `InlineSegment` is followed by the bytes themselves.

A CQE or an EQE ends with an ownership bit. The driver sets it to give the slot to the card, and the card
clears it when it has written the entry.
"""

from enum import IntEnum
from typing import Final

from softhca.transport.codes import CompletionOpcode, Event, Status, WorkOpcode
from softhca.wire.layout import Layout, Nested, Octets, bits

WQE_SHIFT: Final = 6  # WQEs begin at multiples of 64 bytes, and links leave those bits out
INDEX_MASK: Final = 0xFFFFFFFF  # of the indexes of CQs and EQs
COUNTER_MASK: Final = 0xFFFF  # of the counts of WQEs
END_OF_LIST: Final = 0x100  # in place of an L_Key, it ends a scatter list
SEND_ERROR: Final = 0xFF  # opcodes of error CQEs
RECEIVE_ERROR: Final = 0xFE


class WqeOpcode(IntEnum):
    RDMA_WRITE = 0x08
    RDMA_WRITE_WITH_IMM = 0x09
    SEND = 0x0A
    SEND_WITH_IMM = 0x0B
    RDMA_READ = 0x10
    ATOMIC_CMP_AND_SWP = 0x11
    ATOMIC_FETCH_AND_ADD = 0x12


WQE_OPCODES: Final[dict[WorkOpcode, int]] = {WorkOpcode[code.name]: code.value for code in WqeOpcode}


class Control(Layout, size=16):
    """The first segment of a WQE. Its `next_` fields describe the WQE after it."""

    next_wqe = bits(0, 6, 26)
    next_opcode = bits(0, 0, 5)
    next_has_doorbell = bits(4, 7, 1)
    next_fence = bits(4, 6, 1)
    next_size = bits(4, 0, 6)
    signaled = bits(8, 3, 1)
    solicited = bits(8, 1, 1)
    immediate = bits(12, 0, 32)


class MlxControl(Layout, size=16):
    """The last two words of `Control` in a send on QP0 or QP1, whose headers the driver builds."""

    is_vl15 = bits(8, 17, 1)
    keeps_slid = bits(8, 16, 1)
    sl = bits(8, 8, 4)
    dlid = bits(12, 16, 16)


class AddressVectorEntry(Layout, size=32):
    port = bits(0, 24, 2)
    pd = bits(0, 0, 24)
    has_grh = bits(4, 23, 1)
    source_path_bits = bits(4, 16, 7)
    dlid = bits(4, 0, 16)
    gid_index = bits(8, 16, 7)
    static_rate = bits(8, 8, 3)
    hop_limit = bits(8, 0, 8)
    sl = bits(12, 28, 4)
    traffic_class = bits(12, 20, 8)
    flow_label = bits(12, 0, 20)
    dgid = Octets(16, 16)


class DatagramSegment(Layout, size=48):
    """Arbel has the address vector here. Tavor has a key and a pointer to it."""

    av = Nested(0, AddressVectorEntry)
    av_lkey = bits(4, 0, 32)
    av_address = bits(8, 0, 64)
    remote_qpn = bits(32, 0, 24)
    qkey = bits(36, 0, 32)


class RemoteSegment(Layout, size=16):
    address = bits(0, 0, 64)
    rkey = bits(8, 0, 32)


class AtomicSegment(Layout, size=16):
    swap_add = bits(0, 0, 64)
    compare = bits(8, 0, 64)


class InlineSegment(Layout, size=4):
    """The data follows."""

    is_inline = bits(0, 31, 1)
    length = bits(0, 0, 31)


class DataSegment(Layout, size=16):
    length = bits(0, 0, 31)
    lkey = bits(4, 0, 32)
    address = bits(8, 0, 64)


class Cqe(Layout, size=32):
    """`opcode` is the WQE's for a send, and the last packet's for a receive."""

    qpn = bits(0x00, 0, 24)
    source_qp = bits(0x08, 0, 24)
    sl = bits(0x0C, 28, 4)
    has_grh = bits(0x0C, 23, 1)
    dlid_path_bits = bits(0x0C, 16, 7)
    slid = bits(0x0C, 0, 16)
    immediate = bits(0x10, 0, 32)
    pkey_index = bits(0x10, 16, 16)
    byte_count = bits(0x14, 0, 32)
    wqe_address = bits(0x18, 0, 32)
    opcode = bits(0x1C, 24, 8)
    is_send = bits(0x1C, 23, 1)
    hardware_owns = bits(0x1C, 7, 1)


class ErrorCqe(Layout, size=32):
    qpn = bits(0x00, 0, 24)
    syndrome = bits(0x10, 24, 8)
    vendor_error = bits(0x10, 16, 8)
    doorbell_count = bits(0x10, 0, 16)
    wqe_address = bits(0x18, 0, 32)
    opcode = bits(0x1C, 24, 8)


SYNDROMES: Final[dict[Status, int]] = {
    Status.LOC_LEN_ERR: 0x01,
    Status.LOC_QP_OP_ERR: 0x02,
    Status.LOC_PROT_ERR: 0x04,
    Status.WR_FLUSH_ERR: 0x05,
    Status.BAD_RESP_ERR: 0x10,
    Status.LOC_ACCESS_ERR: 0x11,
    Status.REM_INV_REQ_ERR: 0x12,
    Status.REM_ACCESS_ERR: 0x13,
    Status.REM_OP_ERR: 0x14,
    Status.RETRY_EXC_ERR: 0x15,
    Status.RNR_RETRY_EXC_ERR: 0x16,
}

# A CQE's opcode, without and with immediate data. That of a receive is a packet's opcode.
CQE_OPCODES: Final[dict[CompletionOpcode, tuple[int, int]]] = {
    CompletionOpcode.SEND: (WqeOpcode.SEND, WqeOpcode.SEND_WITH_IMM),
    CompletionOpcode.RDMA_WRITE: (WqeOpcode.RDMA_WRITE, WqeOpcode.RDMA_WRITE_WITH_IMM),
    CompletionOpcode.RDMA_READ: (WqeOpcode.RDMA_READ,) * 2,
    CompletionOpcode.COMP_SWAP: (WqeOpcode.ATOMIC_CMP_AND_SWP,) * 2,
    CompletionOpcode.FETCH_ADD: (WqeOpcode.ATOMIC_FETCH_AND_ADD,) * 2,
    CompletionOpcode.RECV: (0x04, 0x05),  # SEND_ONLY
    CompletionOpcode.RECV_RDMA_WITH_IMM: (0x0B, 0x0B),  # RDMA_WRITE_ONLY_WITH_IMMEDIATE
}


class EventType(IntEnum):
    COMPLETION = 0x00
    PATH_MIGRATED = 0x01
    COMMUNICATION_ESTABLISHED = 0x02
    SQ_DRAINED = 0x03
    CQ_ERROR = 0x04
    WQ_CATASTROPHE = 0x05
    PATH_MIGRATION_FAILED = 0x07
    LOCAL_CATASTROPHE = 0x08
    PORT_CHANGE = 0x09
    COMMAND = 0x0A
    WQ_INVALID_REQUEST = 0x10
    WQ_ACCESS_ERROR = 0x11
    SRQ_LAST_WQE = 0x13
    SRQ_LIMIT = 0x14


EVENT_TYPES: Final[dict[Event, EventType]] = {
    Event.PATH_MIG: EventType.PATH_MIGRATED,
    Event.COMM_EST: EventType.COMMUNICATION_ESTABLISHED,
    Event.SQ_DRAINED: EventType.SQ_DRAINED,
    Event.CQ_ERR: EventType.CQ_ERROR,
    Event.QP_FATAL: EventType.WQ_CATASTROPHE,
    Event.PATH_MIG_ERR: EventType.PATH_MIGRATION_FAILED,
    Event.QP_REQ_ERR: EventType.WQ_INVALID_REQUEST,
    Event.QP_ACCESS_ERR: EventType.WQ_ACCESS_ERROR,
    Event.QP_LAST_WQE_REACHED: EventType.SRQ_LAST_WQE,
    Event.SRQ_LIMIT_REACHED: EventType.SRQ_LIMIT,
}
PORT_DOWN: Final = 1  # subtypes of a PORT_CHANGE event
PORT_ACTIVE: Final = 4
CQ_OVERRUN: Final = 1  # syndromes of a CQ_ERROR event
CQ_ACCESS_VIOLATION: Final = 2


class Eqe(Layout, size=32):
    kind = bits(0x00, 16, 8)
    hardware_owns = bits(0x1C, 7, 1)


class QueueEqe(Eqe, size=32):
    """An event of a queue pair, a completion queue or a shared receive queue."""

    number = bits(0x04, 0, 24)
    syndrome = bits(0x0C, 0, 8)


class PortEqe(Eqe, size=32):
    subtype = bits(0x00, 0, 8)
    port = bits(0x0C, 28, 2)


class CommandEqe(Eqe, size=32):
    token = bits(0x04, 0, 16)
    status = bits(0x0C, 0, 8)
    out_param = bits(0x10, 0, 64)
