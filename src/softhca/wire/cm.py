"""The messages of communication management (IBA 12.6), and the header that IP addressing adds (annex A11).

"Local" and "remote" are the sender's words.
"""

from enum import IntEnum
from typing import ClassVar, Final

from softhca.wire.layout import Layout, Nested, Octets, bits
from softhca.wire.mad import MAD_SIZE, Mad

CM_CLASS: Final = 0x07
CM_CLASS_VERSION: Final = 2
SEND_METHOD: Final = 0x03
TIME_UNIT: Final = 4096  # nanoseconds; a timeout is this times a power of two


class Transport(IntEnum):
    RC = 0
    UC = 1


class Subject(IntEnum):
    """Which message an MRA or a REJ is about."""

    REQ = 0
    REP = 1
    OTHER = 2


class Reason(IntEnum):
    TIMEOUT = 4
    INVALID_COMMUNICATION_ID = 6
    INVALID_SERVICE_ID = 8
    INVALID_TRANSPORT = 9
    STALE_CONNECTION = 10
    INVALID_GID = 12
    INVALID_MTU = 26
    CONSUMER = 28
    VENDOR_OPTION = 35


class SidrStatus(IntEnum):
    SUCCESS = 0
    UNSUPPORTED = 1
    REJECTED = 2


class Message(Mad, size=MAD_SIZE):
    ATTRIBUTE: ClassVar[int]
    local_id = bits(24, 0, 32)


class Addressed(Message, size=MAD_SIZE):
    """A message whose sender may know the receiver's communication id."""

    remote_id = bits(28, 0, 32)


class RequestPath(Layout, size=44):
    local_lid = bits(0, 16, 16)
    remote_lid = bits(0, 0, 16)
    local_gid = Octets(4, 16)
    remote_gid = Octets(20, 16)
    flow_label = bits(36, 12, 20)
    rate = bits(36, 0, 6)
    traffic_class = bits(40, 24, 8)
    hop_limit = bits(40, 16, 8)
    sl = bits(40, 12, 4)
    is_subnet_local = bits(40, 11, 1)
    ack_timeout = bits(40, 3, 5)


class Req(Message, size=MAD_SIZE):
    ATTRIBUTE = 0x10
    service_id = bits(32, 0, 64)
    guid = bits(40, 0, 64)
    qpn = bits(56, 8, 24)
    responder_resources = bits(56, 0, 8)
    initiator_depth = bits(60, 0, 8)
    remote_response_timeout = bits(64, 3, 5)
    transport = bits(64, 1, 2)
    flow_control = bits(64, 0, 1)
    starting_psn = bits(68, 8, 24)
    local_response_timeout = bits(68, 3, 5)
    retry_count = bits(68, 0, 3)
    pkey = bits(72, 16, 16)
    mtu = bits(72, 12, 4)
    rnr_retry_count = bits(72, 8, 3)
    max_retries = bits(72, 4, 4)
    srq = bits(72, 3, 1)
    path = Nested(76, RequestPath)
    private_data = Octets(164, 92)


class Mra(Addressed, size=MAD_SIZE):
    """Message receipt acknowledgement: the answer will take longer."""

    ATTRIBUTE = 0x11
    subject = bits(32, 30, 2)
    service_timeout = bits(32, 19, 5)


class Rej(Addressed, size=MAD_SIZE):
    ATTRIBUTE = 0x12
    subject = bits(32, 30, 2)
    info_length = bits(32, 17, 7)
    reason = bits(32, 0, 16)
    guid = bits(36, 0, 64)  # the additional information of TIMEOUT
    private_data = Octets(108, 148)


class Rep(Addressed, size=MAD_SIZE):
    ATTRIBUTE = 0x13
    qpn = bits(36, 8, 24)
    starting_psn = bits(44, 8, 24)
    responder_resources = bits(48, 24, 8)
    initiator_depth = bits(48, 16, 8)
    target_ack_delay = bits(48, 11, 5)
    flow_control = bits(48, 8, 1)
    rnr_retry_count = bits(48, 5, 3)
    srq = bits(48, 4, 1)
    guid = bits(52, 0, 64)
    private_data = Octets(60, 196)


class Rtu(Addressed, size=MAD_SIZE):
    """Ready to use."""

    ATTRIBUTE = 0x14


class Dreq(Addressed, size=MAD_SIZE):
    ATTRIBUTE = 0x15
    remote_qpn = bits(32, 8, 24)


class Drep(Addressed, size=MAD_SIZE):
    ATTRIBUTE = 0x16


class SidrReq(Message, size=MAD_SIZE):
    """Service ID resolution: asks for the QP and Q_Key of a datagram service."""

    ATTRIBUTE = 0x17
    pkey = bits(28, 16, 16)
    service_id = bits(32, 0, 64)
    private_data = Octets(40, 216)


class SidrRep(Message, size=MAD_SIZE):
    """Its `local_id` is that of the request."""

    ATTRIBUTE = 0x18
    outcome = bits(28, 24, 8)
    qpn = bits(32, 8, 24)
    service_id = bits(36, 0, 64)
    qkey = bits(44, 0, 32)
    private_data = Octets(120, 136)


class IpHeader(Layout, size=36):
    """Begins a request's private data. An IPv4 address takes the last four bytes of its field."""

    version = bits(0, 24, 8)
    ip_version = bits(0, 20, 4)
    source_port = bits(0, 0, 16)
    source = Octets(4, 16)
    destination = Octets(20, 16)


MESSAGES: Final[dict[int, type[Message]]] = {
    kind.ATTRIBUTE: kind for kind in (Req, Mra, Rej, Rep, Rtu, Dreq, Drep, SidrReq, SidrRep)
}
