"""Connects an rdma_cm id through the communication manager (CM).

The functions turn a program's calls into CM messages, and `RdmaCmHandler` turns the peer's messages into
events. An id for unreliable datagrams (UD) has no connection. For it, "connect" and "accept" are the request
and the reply of a service ID resolution (SIDR), which tells the client where to send.

    the program calls    the CM sends        the peer gets the event
    rdma_connect         REQ or SIDR_REQ     CONNECT_REQUEST (see listen.py)
    rdma_accept          REP                 CONNECT_RESPONSE
                         or SIDR_REP         ESTABLISHED
    rdma_establish       RTU                 ESTABLISHED
    rdma_reject          REJ                 REJECTED
                         or SIDR_REP         UNREACHABLE
    rdma_disconnect      DREQ or DREP        DISCONNECTED

If librdmacm has created the id's queue pair (QP), it handles CONNECT_RESPONSE itself: it makes the QP ready
to send, has the RTU sent, and gives the program ESTABLISHED instead.
"""

from errno import EINVAL, ETIMEDOUT

from softhca.host.ib_cm.base import CmState
from softhca.host.ib_cm.handler import CmHandler
from softhca.host.ib_cm.paths import write_path
from softhca.host.ib_cm.sidr import SidrRequest
from softhca.host.rdma_cm.abi import ConnectionParameters, DatagramParameters, RdmaCmEventType
from softhca.host.rdma_cm.cm_id import RdmaCmId, RdmaCmState
from softhca.host.rdma_cm.endpoints import AF_IB, write_ip_header
from softhca.host.uverbs.addresses import write_ah_attributes
from softhca.verbs.errors import RoutineRefusal, check_range
from softhca.wire.cm import (
    EXTENDED_XRC,
    Rej,
    RejectReason,
    Rep,
    Req,
    SidrRep,
    SidrReq,
    SidrStatus,
    TransportType,
    sender_qpn,
)
from softhca.wire.headers import QPN_MASK
from softhca.wire.layout import Octets
from softhca.wire.opcodes import Service

MAX_RETRY_COUNT = (1 << Req.retry_count.width) - 1
NO_LISTENER = "nothing listens on that port"


def checked_private_data(
    message: type[Req | Rep | Rej | SidrReq | SidrRep], data: bytes, header: bytes = b""
) -> bytes:
    """Our header followed by the program's data, which must fit into the message's field together."""
    field = message.FIELDS["private_data"]
    assert isinstance(field, Octets)
    check_range("private_data_len", len(data), 0, field.size - len(header))
    return header + data


def private_data_of(parameters: ConnectionParameters) -> bytes:
    return parameters.private_data[: parameters.private_data_size]


def qp_fields(cm_id: RdmaCmId, parameters: ConnectionParameters) -> dict[str, int]:
    """The fields with which both a REQ and a REP describe the sender's QP."""
    return {
        "qpn": parameters.qpn & QPN_MASK,
        "starting_psn": cm_id.starting_psn,
        "responder_resources": parameters.responder_resources,
        "initiator_depth": parameters.initiator_depth,
        "flow_control": bool(parameters.flow_control),
        "rnr_retry_count": min(parameters.rnr_retry_count, MAX_RETRY_COUNT),
        "srq": bool(parameters.srq),
    }


def peer_parameters(message: Req | Rep, private_data: bytes) -> ConnectionParameters:
    """Describes the peer's QP in an event, from the point of view of the program that gets it.

    That program must serve as many READs as the peer may start, and the other way round. So the two limits
    change places.
    """
    return ConnectionParameters(
        responder_resources=message.initiator_depth,
        initiator_depth=message.responder_resources,
        private_data=private_data,
        private_data_size=len(private_data),
        qpn=sender_qpn(message),
        **{name: getattr(message, name) for name in ("srq", "flow_control", "rnr_retry_count")},
    )


def choose_qkey(cm_id: RdmaCmId, parameters: ConnectionParameters) -> None:
    """Only a program that uses the address family AF_IB can choose its queue key (Q_Key)."""
    if cm_id.source is not None and cm_id.source.family == AF_IB:
        cm_id.chosen_qkey = parameters.qkey


def connect(cm_id: RdmaCmId, parameters: ConnectionParameters) -> None:
    cm_id.require(RdmaCmState.ROUTE_RESOLVED)
    interface, path = cm_id.require_interface(), cm_id.path
    assert path is not None
    header, data = write_ip_header(*cm_id.addresses_for_peer()), private_data_of(parameters)
    peer = interface.peer_cm_address(path)
    if cm_id.service is Service.UD:
        sidr_req = SidrReq(pkey=path.pkey, service_id=cm_id.service_id)
        sidr_req.private_data = checked_private_data(SidrReq, data, header)
        choose_qkey(cm_id, parameters)
        cm_id.ib_id = interface.manager.resolve_service(sidr_req, peer, RdmaCmHandler(cm_id))
    else:
        req = Req(
            service_id=cm_id.service_id,
            transport=TransportType[cm_id.service.name],
            extended_transport=EXTENDED_XRC if cm_id.service is Service.XRC else 0,
            retry_count=min(parameters.retry_count, MAX_RETRY_COUNT),
            private_data=checked_private_data(Req, data, header),
            **qp_fields(cm_id, parameters),
        )
        write_path(req, path, interface.device.attributes.local_ca_ack_delay)
        cm_id.ib_id = interface.manager.connect(req, peer, RdmaCmHandler(cm_id))
    cm_id.state = RdmaCmState.CONNECT


def accept(cm_id: RdmaCmId, parameters: ConnectionParameters) -> None:
    """A server accepts a request. A client accepts the reply with the same command, without parameters."""
    cm_id.require(RdmaCmState.CONNECT)
    data = private_data_of(parameters)
    if isinstance(cm_id.ib_id, SidrRequest):
        choose_qkey(cm_id, parameters)
        sidr_rep = SidrRep(qpn=parameters.qpn & QPN_MASK, qkey=cm_id.qkey)
        sidr_rep.private_data = checked_private_data(SidrRep, data)
        cm_id.ib_id.send_sidr_rep(sidr_rep)
    elif parameters.is_valid:
        rep = Rep(private_data=checked_private_data(Rep, data), **qp_fields(cm_id, parameters))
        if cm_id.service is Service.XRC:
            rep.qpn, rep.xrc_qpn, rep.srq, rep.initiator_depth = 0, rep.qpn, True, 0
        rep.target_ack_delay = cm_id.require_interface().device.attributes.local_ca_ack_delay
        cm_id.require_connection().send_rep(rep)
    else:
        cm_id.require_connection().send_rtu()


def reject(cm_id: RdmaCmId, reason: int, data: bytes) -> None:
    if isinstance(cm_id.ib_id, SidrRequest):
        private_data = checked_private_data(SidrRep, data)
        cm_id.ib_id.send_sidr_rep(SidrRep(outcome=SidrStatus.REJECTED, private_data=private_data))
    elif cm_id.require_connection().state is CmState.IDLE:
        # Two programs that connect to each other at once do this, when each gives up one of the connections.
        raise RoutineRefusal(EINVAL, "the peer has withdrawn its request")
    else:
        cm_id.require_connection().send_rej(reason, checked_private_data(Rej, data))


class RdmaCmHandler(CmHandler):
    """Turns the events of a CM id into those of its rdma_cm id."""

    def __init__(self, cm_id: RdmaCmId) -> None:
        self.cm_id = cm_id

    def on_rep(self, rep: Rep) -> None:
        self.cm_id.post(RdmaCmEventType.CONNECT_RESPONSE, 0, bytes(peer_parameters(rep, rep.private_data)))

    def on_established(self) -> None:
        self.cm_id.post(RdmaCmEventType.ESTABLISHED)

    def on_rej(self, rej: Rej) -> None:
        if rej.reason == RejectReason.INVALID_SERVICE_ID:
            self.cm_id.explain_event(RdmaCmEventType.REJECTED, NO_LISTENER)
        data = rej.private_data
        parameters = ConnectionParameters(private_data=data, private_data_size=len(data))
        self.cm_id.post(RdmaCmEventType.REJECTED, rej.reason, bytes(parameters))

    def on_unreachable(self) -> None:
        reason = "its communication manager does not answer"
        self.cm_id.post_failure(RdmaCmEventType.UNREACHABLE, ETIMEDOUT, reason)

    def on_disconnected(self, has_timed_out: bool) -> None:
        self.cm_id.post(RdmaCmEventType.DISCONNECTED, -ETIMEDOUT if has_timed_out else 0)

    def on_timewait_exit(self) -> None:
        self.cm_id.post(RdmaCmEventType.TIMEWAIT_EXIT)

    def on_sidr_rep(self, rep: SidrRep) -> None:
        cm_id, data = self.cm_id, rep.private_data
        parameters = DatagramParameters(private_data=data, private_data_size=len(data))
        if rep.outcome != SidrStatus.SUCCESS:
            if rep.outcome == SidrStatus.UNSUPPORTED:
                cm_id.explain_event(RdmaCmEventType.UNREACHABLE, NO_LISTENER)
            cm_id.post(RdmaCmEventType.UNREACHABLE, rep.outcome, bytes(parameters))
        elif cm_id.chosen_qkey not in (0, rep.qkey):
            cm_id.post_failure(RdmaCmEventType.ADDR_ERROR, EINVAL, f"its Q_Key is {rep.qkey:#x}")
        else:
            assert cm_id.path is not None
            parameters.qpn = rep.qpn
            parameters.qkey = cm_id.chosen_qkey = rep.qkey
            parameters.av = write_ah_attributes(cm_id.require_interface().address_vector(cm_id.path))
            cm_id.post(RdmaCmEventType.ESTABLISHED, 0, bytes(parameters))
