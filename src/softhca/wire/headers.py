"""The headers of a packet (IBA chapter 5), and the addresses and codes that they carry.

Each packet begins with a local route header (LRH), by which switches forward it. A global route header (GRH)
may follow. Then comes the base transport header (BTH), which names the queue pair (QP), the operation and
the packet sequence number (PSN). The opcode in the BTH says which extended headers follow, as opcodes.py
lists. After the payload come two checksums: the invariant CRC (ICRC), which stays the same from end to end,
and the variant CRC (VCRC), which each link computes anew.
"""

from enum import IntEnum
from typing import Final

from softhca.wire.layout import Layout, Octets, bits

ICRC_SIZE: Final = 4
WORD_SIZE: Final = 4
TIME_UNIT: Final = 4096  # A timeout or lifetime with the code n lasts so many nanoseconds, times 2 ** n.
LONGEST_LIFETIME: Final = 19  # A switch takes a larger code to mean "for ever".
NO_LIFETIME: Final = 31

PSN_MASK: Final = 0xFFFFFF
PSN_HALF_RANGE: Final = 0x800000
QPN_MASK: Final = 0xFFFFFF
MULTICAST_QPN: Final = 0xFFFFFF

FIRST_MULTICAST_LID: Final = 0xC000
PERMISSIVE_LID: Final = 0xFFFF  # Any port accepts it, even one that has no LID yet.
MULTICAST_GID_PREFIX: Final = 0xFF
DEFAULT_GID_PREFIX: Final[bytes] = bytes.fromhex("fe80000000000000")
GID_SIZE: Final = 16
GUID_SIZE: Final = 8
MAC_SIZE: Final = 6

# A partition key (P_Key) names a partition in its low bits. Its top bit marks a full member.
DEFAULT_PKEY: Final = 0xFFFF
PKEY_FULL_MEMBER: Final = 0x8000
PKEY_PARTITION: Final = 0x7FFF

MTU_BY_CODE: Final[dict[int, int]] = {1: 256, 2: 512, 3: 1024, 4: 2048, 5: 4096}
MTU_CODES: Final[dict[int, int]] = {size: code for code, size in MTU_BY_CODE.items()}

SMI_QPN: Final = 0  # The subnet management interface.
GSI_QPN: Final = 1  # The general services interface, which is for all other management.
GSI_QKEY: Final = 0x80010000
MANAGEMENT_VL: Final = 15  # This virtual lane carries the packets of QP0, and no others.

GRH_IP_VERSION: Final = 6
GRH_NEXT_IS_BTH: Final = 0x1B
NO_CREDIT_COUNT: Final = 0x1F  # An ACK with this code does not say how many receives are posted.


class NextHeader(IntEnum):
    """What follows the LRH."""

    BTH = 2
    GRH = 3


class AckKind(IntEnum):
    """A NAK is a negative acknowledgement, and RNR means "receiver not ready"."""

    ACK = 0
    RNR_NAK = 1
    NAK = 3


class NakCode(IntEnum):
    PSN_SEQUENCE_ERROR = 0
    INVALID_REQUEST = 1
    REMOTE_ACCESS_ERROR = 2
    REMOTE_OPERATIONAL_ERROR = 3


class Lrh(Layout, size=8):
    """Local route header: the virtual lane, the service level, and the destination and source LIDs."""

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
    extended = bits(4, 24, 1)  # InfiniBand reserves this bit, and OPFN uses it.
    dest_qp = bits(4, 0, 24)
    ack_request = bits(8, 31, 1)
    psn = bits(8, 0, 24)


class Deth(Layout, size=8):
    """Datagram extended transport header."""

    qkey = bits(0, 0, 32)
    source_qp = bits(4, 0, 24)


class XrcEth(Layout, size=4):
    """XRC extended transport header: the shared receive queue (SRQ) that a request is for."""

    srqn = bits(0, 0, 24)


class DcEth(Layout, size=12):
    """softhca's own header for DC. `connection` is the receiver's number for the connection."""

    source_qp = bits(0, 0, 24)
    connection = bits(4, 0, 64)


class DcConnect(Layout, size=20):
    """The payload of DC_CONNECT: the initiator's number for the connection, and what the target must know."""

    connection = bits(0, 0, 64)
    key = bits(8, 0, 64)
    retry_count = bits(16, 8, 3)
    timeout = bits(16, 0, 5)


class DcAccept(Layout, size=8):
    """The payload of DC_ACCEPT: the target's number for the connection."""

    connection = bits(0, 0, 64)


class Reth(Layout, size=16):
    """RDMA extended transport header: the remote memory that a whole READ or WRITE is for."""

    address = bits(0, 0, 64)
    rkey = bits(8, 0, 32)
    dma_length = bits(12, 0, 32)


class AtomicEth(Layout, size=28):
    """Atomic extended transport header. `swap_add` is the value to store or to add."""

    address = bits(0, 0, 64)
    rkey = bits(8, 0, 32)
    swap_add = bits(12, 0, 64)
    compare = bits(20, 0, 64)


class MaskedAtomicEth(AtomicEth, size=48):
    """softhca's own header for masked atomics, which work on `dma_length` bytes. See transport/atomics.py."""

    dma_length = bits(28, 0, 32)
    swap_mask = bits(32, 0, 64)
    compare_mask = bits(40, 0, 64)


class Aeth(Layout, size=4):
    """ACK extended transport header. `ack_code` is a credit count, an RNR timer or a NakCode."""

    ack_kind = bits(0, 29, 2)
    ack_code = bits(0, 24, 5)
    msn = bits(0, 0, 24)


class AtomicAckEth(Layout, size=8):
    """The value that the memory had before an atomic."""

    original = bits(0, 0, 64)


class ImmDt(Layout, size=4):
    """Immediate data, which the receiver gets in its completion and not in its memory."""

    immediate = bits(0, 0, 32)


class Ieth(Layout, size=4):
    """Invalidate extended transport header."""

    invalidate_rkey = bits(0, 0, 32)
