"""What a program can set on a queue pair."""

from dataclasses import dataclass, fields

from softhca.transport.codes import MigrationState, QpState
from softhca.wire.route import GlobalRoute


@dataclass(frozen=True, slots=True)
class AddressVector:
    dlid: int
    port: int = 1
    sl: int = 0
    source_path_bits: int = 0
    static_rate: int = 0
    route: GlobalRoute | None = None


@dataclass(frozen=True, slots=True)
class AlternatePath:
    av: AddressVector
    port: int
    pkey_index: int
    timeout: int


@dataclass(kw_only=True, slots=True)
class QpAttributes:
    """None means "not given". Each name, in capitals after IBV_QP_, is its flag in libibverbs' mask."""

    state: QpState | None = None
    cur_state: QpState | None = None
    en_sqd_async_notify: bool | None = None
    access_flags: int | None = None
    pkey_index: int | None = None
    port: int | None = None
    qkey: int | None = None
    av: AddressVector | None = None
    path_mtu: int | None = None
    """In bytes."""
    timeout: int | None = None
    retry_cnt: int | None = None
    rnr_retry: int | None = None
    rq_psn: int | None = None
    max_qp_rd_atomic: int | None = None
    alt_path: AlternatePath | None = None
    min_rnr_timer: int | None = None
    sq_psn: int | None = None
    max_dest_rd_atomic: int | None = None
    path_mig_state: MigrationState | None = None
    dest_qpn: int | None = None

    def given(self) -> set[str]:
        return {name for name in ATTRIBUTE_NAMES if getattr(self, name) is not None}


ATTRIBUTE_NAMES = tuple(field.name for field in fields(QpAttributes))
