"""The messages of the communication manager (CM), which sets connections up and ends them (IBA 12.6).

Each message is one management datagram (MAD). `softhca.host.ib_cm` explains the protocol. The names of the
fields take the sender's point of view: "local" is the sender of the message, and "remote" is its receiver.
A layout declares only the fields that softhca uses, and the others are sent as zeros.
"""

from enum import IntEnum
from typing import ClassVar, Final

from softhca.wire.layout import Layout, Nested, Octets, bits
from softhca.wire.mad import MAD_SIZE, Mad

CM_CLASS_VERSION: Final = 2
EXTENDED_XRC: Final = 1


class TransportType(IntEnum):
    """The service of the two queue pairs (QPs): reliable connected, unreliable connected, or extended.

    XRC is the only extended service. The client's QP is the initiator, and the server's is the target.
    """

    RC = 0
    UC = 1
    XRC = 3


class Subject(IntEnum):
    """The message that an MRA acknowledges, or that a REJ rejects."""

    REQ = 0
    REP = 1
    OTHER = 2


class RejectReason(IntEnum):
    TIMEOUT = 4
    INVALID_COMMUNICATION_ID = 6
    INVALID_SERVICE_ID = 8  # Nothing listens for the service.
    INVALID_TRANSPORT = 9
    STALE_CONNECTION = 10
    INVALID_GID = 12
    INVALID_MTU = 26
    CONSUMER_DEFINED = 28  # The program itself has refused.
    VENDOR_OPTION = 35


class SidrStatus(IntEnum):
    SUCCESS = 0
    UNSUPPORTED = 1  # Nothing listens for the service.
    REJECTED = 2


class CmMessage(Mad, size=MAD_SIZE):
    ATTRIBUTE: ClassVar[int]
    local_id = bits(24, 0, 32)  # The sender's communication id.


class ConnectionMessage(CmMessage, size=MAD_SIZE):
    """A message that follows a REQ. `remote_id` is the receiver's communication id, or 0 if not known."""

    remote_id = bits(28, 0, 32)


class RequestPath(Layout, size=44):
    """The path that the connection will take, with the link and global addresses of both ends."""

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


class Req(CmMessage, size=MAD_SIZE):
    """Request (REQ): asks a service for a connection, and describes the sender's QP and the path."""

    ATTRIBUTE = 0x10
    service_id = bits(32, 0, 64)
    guid = bits(40, 0, 64)  # Identifies the sender's adapter.
    qpn = bits(56, 8, 24)
    responder_resources = bits(56, 0, 8)  # How many READs and atomics the sender can serve at once.
    initiator_depth = bits(60, 0, 8)  # How many of them it wants to have outstanding itself.
    remote_response_timeout = bits(64, 3, 5)  # How long the receiver's CM may take to answer.
    transport = bits(64, 1, 2)
    flow_control = bits(64, 0, 1)
    starting_psn = bits(68, 8, 24)  # The first packet sequence number that the sender's QP expects.
    local_response_timeout = bits(68, 3, 5)  # How long the sender's CM may take to answer.
    retry_count = bits(68, 0, 3)  # How often the QPs retransmit a packet.
    pkey = bits(72, 16, 16)
    mtu = bits(72, 12, 4)
    rnr_retry_count = bits(72, 8, 3)  # How often the receiver's QP retries after "receiver not ready".
    max_retries = bits(72, 4, 4)  # How often the CMs retransmit a message.
    srq = bits(72, 3, 1)  # Whether the sender's QP uses a shared receive queue.
    extended_transport = bits(72, 0, 3)  # With the transport XRC, this is EXTENDED_XRC.
    path = Nested(76, RequestPath)
    private_data = Octets(164, 92)  # The CM passes it from program to program without reading it.


class Mra(ConnectionMessage, size=MAD_SIZE):
    """Message receipt acknowledgement (MRA): the REQ or REP has arrived, and its answer will take longer."""

    ATTRIBUTE = 0x11
    subject = bits(32, 30, 2)
    service_timeout = bits(32, 19, 5)


class Rej(ConnectionMessage, size=MAD_SIZE):
    """Reject (REJ): refuses a REQ or a REP, or withdraws the sender's own."""

    ATTRIBUTE = 0x12
    subject = bits(32, 30, 2)
    info_length = bits(32, 17, 7)
    reason = bits(32, 0, 16)
    guid = bits(36, 0, 64)  # With the reason TIMEOUT, the additional information is the sender's GUID.
    private_data = Octets(108, 148)


class Rep(ConnectionMessage, size=MAD_SIZE):
    """Reply (REP): accepts a REQ, and describes the sender's QP. Its fields mean the same as a REQ's."""

    ATTRIBUTE = 0x13
    qpn = bits(36, 8, 24)
    xrc_qpn = bits(40, 8, 24)  # An XRC target's number stands here instead, in the field "local EECN".
    starting_psn = bits(44, 8, 24)
    responder_resources = bits(48, 24, 8)
    initiator_depth = bits(48, 16, 8)
    target_ack_delay = bits(48, 11, 5)
    flow_control = bits(48, 8, 1)
    rnr_retry_count = bits(48, 5, 3)
    srq = bits(48, 4, 1)
    guid = bits(52, 0, 64)
    private_data = Octets(60, 196)


def sender_qpn(message: Req | Rep) -> int:
    return message.qpn if isinstance(message, Req) else message.qpn or message.xrc_qpn


class Rtu(ConnectionMessage, size=MAD_SIZE):
    """Ready to use (RTU): confirms a REP."""

    ATTRIBUTE = 0x14


class Dreq(ConnectionMessage, size=MAD_SIZE):
    """Disconnect request (DREQ)."""

    ATTRIBUTE = 0x15
    remote_qpn = bits(32, 8, 24)


class Drep(ConnectionMessage, size=MAD_SIZE):
    """Disconnect reply (DREP)."""

    ATTRIBUTE = 0x16


class SidrReq(CmMessage, size=MAD_SIZE):
    """Service ID resolution request (SIDR_REQ): asks for the QP number and Q_Key of a datagram service."""

    ATTRIBUTE = 0x17
    pkey = bits(28, 16, 16)
    service_id = bits(32, 0, 64)
    private_data = Octets(40, 216)


class SidrRep(CmMessage, size=MAD_SIZE):
    """Service ID resolution reply (SIDR_REP). Its `local_id` repeats that of the request."""

    ATTRIBUTE = 0x18
    outcome = bits(28, 24, 8)  # A SidrStatus. The name `status` belongs to the MAD header.
    qpn = bits(32, 8, 24)
    service_id = bits(36, 0, 64)
    qkey = bits(44, 0, 32)
    private_data = Octets(120, 136)


class IpCmHeader(Layout, size=36):
    """The IP addresses that rdma_cm puts at the start of a request's private data (IBA annex A11).

    An IPv4 address takes the last four bytes of its field. The destination port is part of the service ID.
    """

    version = bits(0, 24, 8)
    ip_version = bits(0, 20, 4)
    source_port = bits(0, 0, 16)
    source = Octets(4, 16)
    destination = Octets(20, 16)


MESSAGES: Final[dict[int, type[CmMessage]]] = {
    kind.ATTRIBUTE: kind for kind in (Req, Mra, Rej, Rep, Rtu, Dreq, Drep, SidrReq, SidrRep)
}
