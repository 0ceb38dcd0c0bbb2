"""What a program can set on a queue pair (QP)."""

from dataclasses import dataclass
from enum import IntFlag

from softhca.transport.codes import MigrationState, QpState
from softhca.wire.route import GlobalRoute


@dataclass(frozen=True, slots=True)
class AddressVector:
    """How to reach a peer's port."""

    dlid: int
    """The destination's local identifier (LID)."""
    port: int = 1
    sl: int = 0
    """The service level, which selects a virtual lane on each link."""
    source_path_bits: int = 0
    """A port may have several LIDs, each with its own route. These low bits choose the source LID."""
    static_rate: int = 0
    route: GlobalRoute | None = None


@dataclass(frozen=True, slots=True)
class AlternatePath:
    """The path to which a connection migrates when its primary path fails."""

    av: AddressVector
    port: int
    pkey_index: int
    timeout: int


class AttributeMask(IntFlag):
    """The flags of libibverbs' ibv_qp_attr_mask. Each but CAP stands for a field of QpAttributes."""

    STATE = 1 << 0
    CUR_STATE = 1 << 1
    EN_SQD_ASYNC_NOTIFY = 1 << 2
    ACCESS_FLAGS = 1 << 3
    PKEY_INDEX = 1 << 4
    PORT = 1 << 5
    QKEY = 1 << 6
    AV = 1 << 7
    PATH_MTU = 1 << 8
    TIMEOUT = 1 << 9
    RETRY_CNT = 1 << 10
    RNR_RETRY = 1 << 11
    RQ_PSN = 1 << 12
    MAX_QP_RD_ATOMIC = 1 << 13
    ALT_PATH = 1 << 14
    MIN_RNR_TIMER = 1 << 15
    SQ_PSN = 1 << 16
    MAX_DEST_RD_ATOMIC = 1 << 17
    PATH_MIG_STATE = 1 << 18
    CAP = 1 << 19
    DEST_QPN = 1 << 20


@dataclass(kw_only=True, slots=True)
class QpAttributes:
    """None means "not given"."""

    state: QpState | None = None
    cur_state: QpState | None = None
    en_sqd_async_notify: bool | None = None
    """Asks for an event when the send queue has drained."""
    access_flags: int | None = None
    """Which of READ, WRITE and atomics the peer may request."""
    pkey_index: int | None = None
    """Selects the QP's partition, from the port's table of partition keys."""
    port: int | None = None
    qkey: int | None = None
    """A datagram is accepted only if it carries this queue key."""
    av: AddressVector | None = None
    path_mtu: int | None = None
    """The largest payload of a packet, in bytes."""
    timeout: int | None = None
    """The code of the time to wait for an acknowledgement. See retries.py, also for the next two."""
    retry_cnt: int | None = None
    rnr_retry: int | None = None
    rq_psn: int | None = None
    """The packet sequence number (PSN) that is expected first. It must equal the peer's sq_psn."""
    max_qp_rd_atomic: int | None = None
    """How many READs and atomics this QP may have outstanding."""
    alt_path: AlternatePath | None = None
    min_rnr_timer: int | None = None
    """The code of the time that the peer is asked to wait when no receive is posted."""
    sq_psn: int | None = None
    """The PSN of the first packet that is sent."""
    max_dest_rd_atomic: int | None = None
    """How many READs and atomics the peer may have outstanding here."""
    path_mig_state: MigrationState | None = None
    dest_qpn: int | None = None

    def given(self) -> set[str]:
        return {name for name in self.__slots__ if getattr(self, name) is not None}
