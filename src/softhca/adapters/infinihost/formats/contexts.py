"""Contexts: the records that the card keeps for each memory region, queue and multicast group.

A driver fills one in and passes it in a mailbox. The queues are event queues (EQs), completion queues (CQs),
shared receive queues (SRQs) and queue pairs (QPs). A context names its queue's buffer by a local key (`lkey`)
and a protection domain (`pd`), and the page of doorbells that may ring for it by `uar`.
"""

from enum import IntEnum, IntFlag
from typing import Final

from softhca.adapters.infinihost.formats.commands import HcrOpcode
from softhca.transport.codes import MigrationState, QpState
from softhca.wire.layout import Layout, Nested, Octets, bits
from softhca.wire.opcodes import Service

SOFTWARE_OWNS: Final = 0xF
STRIDE_SHIFT: Final = 4  # strides and WQE sizes count units of 16 bytes


class Mpt(Layout, size=0x40):
    """Memory protection table entry. `key` is in the index form, which Arbel rotates to make a key."""

    owner = bits(0x00, 28, 4)
    atomic = bits(0x00, 14, 1)
    remote_write = bits(0x00, 13, 1)
    remote_read = bits(0x00, 12, 1)
    local_write = bits(0x00, 11, 1)
    local_read = bits(0x00, 10, 1)
    is_physical = bits(0x00, 9, 1)
    is_region = bits(0x00, 8, 1)
    log_pages = bits(0x04, 0, 5)  # the page size is 4 KiB times 2 to this power
    key = bits(0x08, 0, 32)
    pd = bits(0x0C, 0, 24)
    start = bits(0x10, 0, 64)
    length = bits(0x18, 0, 64)
    mtt_address = bits(0x2C, 0, 64)


class Mtt(Layout, size=8):
    """Memory translation table entry."""

    bus_page = bits(0, 12, 52)
    is_present = bits(4, 0, 1)


class EqState(IntEnum):
    ARMED = 1
    FIRED = 2
    ALWAYS_ARMED = 3


class QueueStatus(IntEnum):
    OK = 0
    OVERFLOW = 9
    WRITE_FAILED = 10


class EqContext(Layout, size=0x40):
    status = bits(0x00, 28, 4)
    is_translated = bits(0x00, 18, 1)
    ignores_overrun = bits(0x00, 17, 1)
    is_arbel = bits(0x00, 11, 1)
    state = bits(0x00, 8, 2)
    start = bits(0x04, 0, 64)
    log_size = bits(0x0C, 24, 5)
    uar = bits(0x0C, 0, 24)
    tavor_pd = bits(0x10, 0, 24)
    interrupt = bits(0x14, 0, 8)
    arbel_pd = bits(0x18, 0, 24)
    lkey = bits(0x1C, 0, 32)
    consumer = bits(0x28, 0, 32)
    producer = bits(0x2C, 0, 32)


class CqContext(Layout, size=0x40):
    """RESIZE_CQ also takes this layout, to describe the new buffer."""

    status = bits(0x00, 28, 4)
    is_translated = bits(0x00, 18, 1)
    ignores_overrun = bits(0x00, 17, 1)
    start = bits(0x04, 0, 64)
    log_size = bits(0x0C, 24, 5)
    uar = bits(0x0C, 0, 24)
    error_eqn = bits(0x10, 0, 8)  # Tavor only
    completion_eqn = bits(0x14, 0, 8)
    pd = bits(0x18, 0, 24)
    lkey = bits(0x1C, 0, 32)
    consumer = bits(0x28, 0, 32)
    producer = bits(0x2C, 0, 32)
    cqn = bits(0x30, 0, 24)
    consumer_record = bits(0x34, 0, 32)  # Arbel only, like the next
    arm_record = bits(0x38, 0, 32)


class ArbelSrqContext(Layout, size=0x30):
    log_size = bits(0x00, 24, 4)
    srqn = bits(0x00, 0, 24)
    lkey = bits(0x04, 0, 32)
    record = bits(0x08, 0, 32)
    log_stride = bits(0x0C, 29, 3)
    uar = bits(0x0C, 0, 24)
    base_high = bits(0x10, 0, 32)
    first_wqe = bits(0x14, 6, 26)
    pd = bits(0x18, 0, 24)
    limit = bits(0x1C, 16, 16)
    posted = bits(0x1C, 0, 16)


class TavorSrqContext(Layout, size=0x20):
    base_high = bits(0x00, 0, 32)
    wqe_size = bits(0x04, 0, 6)
    pd = bits(0x08, 0, 24)
    lkey = bits(0x0C, 0, 32)
    uar = bits(0x10, 0, 24)
    limit = bits(0x14, 16, 16)
    posted = bits(0x14, 0, 16)


class QpPath(Layout, size=0x20):
    """The primary or the alternate path of a connection."""

    port = bits(0x00, 24, 2)
    pkey_index = bits(0x00, 0, 7)
    rnr_retry = bits(0x04, 29, 3)
    has_grh = bits(0x04, 23, 1)
    source_path_bits = bits(0x04, 16, 7)
    dlid = bits(0x04, 0, 16)
    timeout = bits(0x08, 27, 5)
    gid_index = bits(0x08, 16, 7)
    static_rate = bits(0x08, 8, 3)
    hop_limit = bits(0x08, 0, 8)
    sl = bits(0x0C, 28, 4)
    traffic_class = bits(0x0C, 20, 8)
    flow_label = bits(0x0C, 0, 20)
    dgid = Octets(0x10, 16)


class QpContext(Layout, size=0x100):
    state = bits(0x00, 28, 4)
    service = bits(0x00, 16, 3)
    migration = bits(0x00, 11, 2)
    mtu = bits(0x08, 29, 3)
    log_max_message = bits(0x08, 24, 5)
    log_rq_size = bits(0x08, 19, 4)  # Arbel only, like the other sizes, strides, bases and records
    log_rq_stride = bits(0x08, 16, 3)
    log_sq_size = bits(0x08, 11, 4)
    log_sq_stride = bits(0x08, 8, 3)
    uar = bits(0x0C, 0, 24)
    qpn = bits(0x10, 0, 24)
    dest_qpn = bits(0x14, 0, 24)
    primary = Nested(0x20, QpPath)
    alternate = Nested(0x40, QpPath)
    pd = bits(0x64, 0, 24)
    base_high = bits(0x68, 0, 32)
    wqe_lkey = bits(0x6C, 0, 32)
    log_max_rd_atomic = bits(0x70, 21, 3)
    retry_count = bits(0x70, 16, 3)
    signals_all = bits(0x70, 3, 1)
    sq_psn = bits(0x78, 0, 24)
    send_cqn = bits(0x7C, 0, 24)
    sq_base = bits(0x80, 0, 32)
    sq_record = bits(0x84, 0, 32)
    log_max_dest_rd_atomic = bits(0x90, 21, 3)
    allows_read = bits(0x90, 15, 1)
    allows_write = bits(0x90, 14, 1)
    allows_atomic = bits(0x90, 13, 1)
    min_rnr_timer = bits(0x94, 24, 5)
    rq_psn = bits(0x94, 0, 24)
    receive_cqn = bits(0x9C, 0, 24)
    rq_base = bits(0xA0, 0, 32)
    rq_record = bits(0xA4, 0, 32)
    qkey = bits(0xA8, 0, 32)
    has_srq = bits(0xAC, 24, 1)
    srqn = bits(0xAC, 0, 24)


class QpParameters(Layout, size=0x200):
    """The mailbox of the QP commands. `optional` says which fields count besides the required ones."""

    optional = bits(0, 0, 32)
    context = Nested(8, QpContext)


class OptionalField(IntFlag):
    """The bits of `QpParameters.optional`."""

    ALTERNATE_PATH = 1 << 0
    ALLOWS_READ = 1 << 1
    ALLOWS_ATOMIC = 1 << 2
    ALLOWS_WRITE = 1 << 3
    PKEY_INDEX = 1 << 4
    QKEY = 1 << 5
    MIN_RNR_TIMER = 1 << 6
    PRIMARY_PATH = 1 << 7
    MAX_RD_ATOMIC = 1 << 8
    MAX_DEST_RD_ATOMIC = 1 << 9
    MIGRATION = 1 << 10
    PORT = 1 << 11
    RETRY_COUNT = 1 << 12
    TIMEOUT = 1 << 14
    RNR_RETRY = 1 << 15
    ACCESS = ALLOWS_READ | ALLOWS_ATOMIC | ALLOWS_WRITE


DRAINING: Final = 7  # the state code of a QP in SQD whose sends have not all finished
MLX_SERVICE: Final = 7  # the driver builds each packet's headers; for QP0 and QP1
SERVICE_CODES = {Service.RC: 0, Service.UC: 1, Service.UD: 3}
MIGRATION_CODES = {MigrationState.ARMED: 0, MigrationState.REARM: 1, MigrationState.MIGRATED: 3}
# The card numbers two of the states the other way round than the verbs do.
STATE_CODES = {state: state.value for state in QpState} | {QpState.SQE: 4, QpState.SQD: 5}
TRANSITIONS = {
    HcrOpcode.RST2INIT_QP: (QpState.RESET, QpState.INIT),
    HcrOpcode.INIT2INIT_QP: (QpState.INIT, QpState.INIT),
    HcrOpcode.INIT2RTR_QP: (QpState.INIT, QpState.RTR),
    HcrOpcode.RTR2RTS_QP: (QpState.RTR, QpState.RTS),
    HcrOpcode.RTS2RTS_QP: (QpState.RTS, QpState.RTS),
    HcrOpcode.SQERR2RTS_QP: (QpState.SQE, QpState.RTS),
    HcrOpcode.RTS2SQD_QP: (QpState.RTS, QpState.SQD),
    HcrOpcode.SQD2SQD_QP: (QpState.SQD, QpState.SQD),
    HcrOpcode.SQD2RTS_QP: (QpState.SQD, QpState.RTS),
}


class MgmHeader(Layout, size=0x20):
    """A multicast group. Its members follow. Groups with the same hash form a chain."""

    next_index = bits(0x00, 6, 26)
    gid = Octets(0x10, 16)


class MgmMember(Layout, size=4):
    is_valid = bits(0, 31, 1)
    qpn = bits(0, 0, 24)
