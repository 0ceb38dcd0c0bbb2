"""Between an id and the communication manager: parameters become messages, and messages become events."""

from __future__ import annotations

from errno import EINVAL, ETIMEDOUT
from typing import TYPE_CHECKING, Self

from softhca.host.ib_cm.connection import Connection
from softhca.host.ib_cm.exchange import NOBODY, Exchange, Owner
from softhca.host.ib_cm.lookup import Inquiry, Lookup
from softhca.host.ib_cm.paths import offer_path
from softhca.host.rdma_cm.abi import ConnectionParameters, DatagramParameters, EventKind
from softhca.host.rdma_cm.endpoints import AF_IB, write_ip_header
from softhca.host.uverbs.addresses import write_ah_attributes
from softhca.verbs.errors import check_range, invalid
from softhca.wire.cm import Reason, Rej, Rep, Req, SidrRep, SidrReq, SidrStatus, Transport
from softhca.wire.headers import QPN_MASK
from softhca.wire.layout import Octets
from softhca.wire.opcodes import Service

if TYPE_CHECKING:
    from softhca.host.rdma_cm.identifier import Identifier

MAX_RETRY = 7
NO_LISTENER = "nothing listens on that port"


def fitted(kind: type[Req | Rep | Rej | SidrReq | SidrRep], data: bytes, header: bytes = b"") -> bytes:
    field = kind.FIELDS["private_data"]
    assert isinstance(field, Octets)
    check_range("private_data_len", len(data), 0, field.size - len(header))
    return header + data


def private_data_of(parameters: ConnectionParameters) -> bytes:
    return parameters.private_data[: parameters.private_data_size]


def account_of(identifier: Identifier, parameters: ConnectionParameters) -> dict[str, int]:
    """What a REQ and a REP both say about the sender's QP."""
    return {
        "qpn": parameters.qpn & QPN_MASK,
        "starting_psn": identifier.starting_psn,
        "responder_resources": parameters.responder_resources,
        "initiator_depth": parameters.initiator_depth,
        "flow_control": bool(parameters.flow_control),
        "rnr_retry_count": min(parameters.rnr_retry_count, MAX_RETRY),
        "srq": bool(parameters.srq),
    }


def describe_peer(message: Req | Rep, private_data: bytes) -> ConnectionParameters:
    """What the peer may start, we must have the resources to answer, so the two change places."""
    return ConnectionParameters(
        responder_resources=message.initiator_depth,
        initiator_depth=message.responder_resources,
        private_data=private_data,
        private_data_size=len(private_data),
        **{name: getattr(message, name) for name in ("qpn", "srq", "flow_control", "rnr_retry_count")},
    )


def describe_request(request: Req | SidrReq, private_data: bytes) -> bytes:
    if isinstance(request, SidrReq):
        return bytes(DatagramParameters(private_data=private_data, private_data_size=len(private_data)))
    parameters = describe_peer(request, private_data)
    parameters.retry_count = request.retry_count
    return bytes(parameters)


class Dialogue(Owner):
    def __init__(self, identifier: Identifier, exchange: Exchange) -> None:
        self.identifier = identifier
        self.exchange = exchange
        exchange.owner = self

    @classmethod
    def begin(cls, identifier: Identifier, parameters: ConnectionParameters) -> Self:
        interface, path = identifier.require_interface(), identifier.path
        assert path is not None
        assert identifier.source is not None
        assert identifier.destination is not None
        header, data = write_ip_header(identifier.source, identifier.destination), private_data_of(parameters)
        peer = interface.manager_at(path)
        if identifier.service is Service.UD:
            question = SidrReq(pkey=path.pkey, service_id=identifier.service_id)
            question.private_data = fitted(SidrReq, data, header)
            if identifier.source.family == AF_IB:
                identifier.own_qkey = parameters.qkey
            lookup = Lookup(interface.manager, peer, NOBODY)
            lookup.ask(question)
            return cls(identifier, lookup)
        request = Req(
            service_id=identifier.service_id,
            transport=Transport[identifier.service.name],
            retry_count=min(parameters.retry_count, MAX_RETRY),
            private_data=fitted(Req, data, header),
            **account_of(identifier, parameters),
        )
        offer_path(request, path, interface.device.attributes.local_ca_ack_delay)
        connection = Connection(interface.manager, peer, NOBODY, request)
        connection.connect()
        return cls(identifier, connection)

    @property
    def connection(self) -> Connection:
        if not isinstance(self.exchange, Connection):
            raise invalid("a datagram id has no connection")
        return self.exchange

    def accept(self, parameters: ConnectionParameters) -> None:
        identifier, data = self.identifier, private_data_of(parameters)
        if isinstance(self.exchange, Inquiry):
            if identifier.source is not None and identifier.source.family == AF_IB:
                identifier.own_qkey = parameters.qkey
            answer = SidrRep(qpn=parameters.qpn & QPN_MASK, qkey=identifier.qkey)
            answer.private_data = fitted(SidrRep, data)
            self.exchange.answer(answer)
        elif parameters.is_valid:
            reply = Rep(private_data=fitted(Rep, data), **account_of(identifier, parameters))
            reply.target_ack_delay = identifier.require_interface().device.attributes.local_ca_ack_delay
            self.connection.accept(reply)
        else:
            self.connection.confirm()

    def reject(self, reason: int, data: bytes) -> None:
        if isinstance(self.exchange, Inquiry):
            self.exchange.answer(SidrRep(outcome=SidrStatus.REJECTED, private_data=fitted(SidrRep, data)))
        else:
            self.connection.reject(reason, fitted(Rej, data))

    def replied(self, reply: Rep) -> None:
        self.identifier.post(EventKind.CONNECT_RESPONSE, 0, bytes(describe_peer(reply, reply.private_data)))

    def established(self) -> None:
        self.identifier.post(EventKind.ESTABLISHED)

    def rejected(self, rejection: Rej) -> None:
        if rejection.reason == Reason.INVALID_SERVICE_ID:
            self.identifier.explain(EventKind.REJECTED, NO_LISTENER)
        data = rejection.private_data
        parameters = ConnectionParameters(private_data=data, private_data_size=len(data))
        self.identifier.post(EventKind.REJECTED, rejection.reason, bytes(parameters))

    def unreachable(self) -> None:
        self.identifier.fail(EventKind.UNREACHABLE, -ETIMEDOUT, "its communication manager does not answer")

    def disconnected(self, is_answered: bool) -> None:
        self.identifier.post(EventKind.DISCONNECTED, 0 if is_answered else -ETIMEDOUT)

    def left_timewait(self) -> None:
        self.identifier.post(EventKind.TIMEWAIT_EXIT)

    def looked_up(self, reply: SidrRep) -> None:
        identifier, data = self.identifier, reply.private_data
        parameters = DatagramParameters(private_data=data, private_data_size=len(data))
        if reply.outcome != SidrStatus.SUCCESS:
            if reply.outcome == SidrStatus.UNSUPPORTED:
                identifier.explain(EventKind.UNREACHABLE, NO_LISTENER)
            identifier.post(EventKind.UNREACHABLE, reply.outcome, bytes(parameters))
        elif identifier.own_qkey not in (0, reply.qkey):
            identifier.fail(EventKind.ADDR_ERROR, -EINVAL, f"its Q_Key is {reply.qkey:#x}")
        else:
            assert identifier.path is not None
            parameters.qpn = reply.qpn
            parameters.qkey = identifier.own_qkey = reply.qkey
            parameters.av = write_ah_attributes(
                identifier.require_interface().address_vector(identifier.path)
            )
            identifier.post(EventKind.ESTABLISHED, 0, bytes(parameters))
