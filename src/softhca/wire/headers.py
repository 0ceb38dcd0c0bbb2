"""The packet headers (IBA volume 1, chapter 5), and the addresses and codes that they carry."""

from enum import IntEnum
from typing import Final

from softhca.wire.layout import Layout, Octets, bits

ICRC_SIZE: Final = 4
WORD_SIZE: Final = 4

PSN_MASK: Final = 0xFFFFFF
PSN_HALF_RANGE: Final = 0x800000
QPN_MASK: Final = 0xFFFFFF
MULTICAST_QPN: Final = 0xFFFFFF

FIRST_MULTICAST_LID: Final = 0xC000
PERMISSIVE_LID: Final = 0xFFFF
MULTICAST_GID_PREFIX: Final = 0xFF
DEFAULT_GID_PREFIX: Final[bytes] = bytes.fromhex("fe80000000000000")
GID_SIZE: Final = 16
GUID_SIZE: Final = 8

DEFAULT_PKEY: Final = 0xFFFF
PKEY_FULL_MEMBER: Final = 0x8000
PKEY_PARTITION: Final = 0x7FFF

MTU_BY_CODE: Final[dict[int, int]] = {1: 256, 2: 512, 3: 1024, 4: 2048, 5: 4096}
MTU_CODES: Final[dict[int, int]] = {size: code for code, size in MTU_BY_CODE.items()}

SMI_QPN: Final = 0  # subnet management
GSI_QPN: Final = 1  # all other management
GSI_QKEY: Final = 0x80010000
MANAGEMENT_VL: Final = 15

GRH_IP_VERSION: Final = 6
GRH_NEXT_IS_BTH: Final = 0x1B
NO_CREDIT_COUNT: Final = 0x1F


class NextHeader(IntEnum):
    """What follows the LRH."""

    BTH = 2
    GRH = 3


class AckKind(IntEnum):
    ACK = 0
    RNR_NAK = 1
    NAK = 3


class NakCode(IntEnum):
    PSN_SEQUENCE_ERROR = 0
    INVALID_REQUEST = 1
    REMOTE_ACCESS_ERROR = 2
    REMOTE_OPERATIONAL_ERROR = 3


class Lrh(Layout, size=8):
    """Local route header: all that a switch looks at."""

    vl = bits(0, 28, 4)
    version = bits(0, 24, 4)
    sl = bits(0, 20, 4)
    next_header = bits(0, 16, 2)
    dlid = bits(0, 0, 16)
    words = bits(4, 16, 11)
    slid = bits(4, 0, 16)


class Grh(Layout, size=40):
    """Global route header, for other subnets and for multicast."""

    ip_version = bits(0, 28, 4)
    traffic_class = bits(0, 20, 8)
    flow_label = bits(0, 0, 20)
    payload_length = bits(4, 16, 16)
    next_header = bits(4, 8, 8)
    hop_limit = bits(4, 0, 8)
    sgid = Octets(8, GID_SIZE)
    dgid = Octets(24, GID_SIZE)


class Bth(Layout, size=12):
    """Base transport header."""

    opcode = bits(0, 24, 8)
    solicited = bits(0, 23, 1)
    migrated = bits(0, 22, 1)
    pad_count = bits(0, 20, 2)
    version = bits(0, 16, 4)
    pkey = bits(0, 0, 16)
    extended = bits(4, 24, 1)  # reserved in InfiniBand; OPFN uses it
    dest_qp = bits(4, 0, 24)
    ack_request = bits(8, 31, 1)
    psn = bits(8, 0, 24)


class Deth(Layout, size=8):
    """Datagram extended transport header."""

    qkey = bits(0, 0, 32)
    source_qp = bits(4, 0, 24)


class Reth(Layout, size=16):
    """RDMA extended transport header."""

    address = bits(0, 0, 64)
    rkey = bits(8, 0, 32)
    dma_length = bits(12, 0, 32)


class AtomicEth(Layout, size=28):
    address = bits(0, 0, 64)
    rkey = bits(8, 0, 32)
    swap_add = bits(12, 0, 64)
    compare = bits(20, 0, 64)


class Aeth(Layout, size=4):
    """ACK extended transport header. `ack_code` is a credit count, an RNR timer or a NakCode."""

    ack_kind = bits(0, 29, 2)
    ack_code = bits(0, 24, 5)
    msn = bits(0, 0, 24)


class AtomicAckEth(Layout, size=8):
    original = bits(0, 0, 64)


class ImmDt(Layout, size=4):
    immediate = bits(0, 0, 32)


class Ieth(Layout, size=4):
    """Invalidate extended transport header."""

    invalidate_rkey = bits(0, 0, 32)
