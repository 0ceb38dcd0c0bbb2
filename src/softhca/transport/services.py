"""What differs between the transport services, as one row for each type of QP (IBA 9.7 and 9.8).

A reliable connection (RC) joins two QPs and delivers each message once and in order. An unreliable
connection (UC) also joins two QPs, but a message that loses a packet is dropped, and its sender is not told.
A QP for unreliable datagrams (UD) exchanges messages of one packet with any other such QP.

With RC, each process needs a QP for every process that it talks to. Two more reliable services need fewer.
Each carries requests one way, from an initiator QP to a target QP:

- An extended reliable connection (XRC) leads to a whole node. Each request names a shared receive queue (SRQ)
  there, which may belong to any process that is in the target's XRC domain.
- A dynamically connected (DC) initiator, or DCI, can send each request to another DC target, or DCT. The
  adapter makes and ends the connections by itself.

The rest of the transport reads these rows. Which operations a service has is a column of the opcode table, in
wire/opcodes.py.
"""

from __future__ import annotations

from typing import Final, final

from softhca.transport.codes import QpState, QpType
from softhca.transport.errors import DATAGRAM_TOO_LONG, LOCAL_LENGTH_ERROR, ErrorClass
from softhca.wire.headers import Grh
from softhca.wire.opcodes import SEQUENCES, Opcode, OpcodeSequence, Operation, Service


@final
class ResponseOpcodes:
    def __init__(self, service: Service) -> None:
        self.acknowledge: Opcode = SEQUENCES[service, Operation.ACKNOWLEDGE, None].only
        self.read: OpcodeSequence = SEQUENCES[service, Operation.READ_RESPONSE, None]
        self.atomic: OpcodeSequence = SEQUENCES[service, Operation.ATOMIC_ACKNOWLEDGE, None]


@final
class ServiceRules:
    """The defaults are those of RC."""

    def __init__(
        self,
        service: Service,
        sends: bool = True,
        receives: bool = True,
        is_connected: bool = True,
        has_fixed_peer: bool = True,
        is_reliable: bool = True,
        grh_room: int = 0,
        short_receive: ErrorClass = LOCAL_LENGTH_ERROR,
        state_after_send_error: QpState = QpState.ERR,
    ) -> None:
        self.service = service
        # The QP makes requests, and it executes those of others.
        self.sends = sends
        self.receives = receives
        # Packets are checked for their order, and a message may have many packets.
        self.is_connected = is_connected
        # The program names the QP's one peer when it takes the QP to the RTR state.
        self.has_fixed_peer = has_fixed_peer
        # The responder acknowledges requests, and the requester sends again what is not acknowledged.
        self.is_reliable = is_reliable
        # An unreliable service never sends these.
        self.responses = ResponseOpcodes(service if is_reliable else Service.RC)
        # So many bytes at the start of each receive are kept for a global route header (GRH).
        self.grh_room = grh_room
        # This error occurs when a message is longer than the receive that it has taken.
        self.short_receive = short_receive
        # A failed send stops only the send queue (SQE), unless the peer's state depends on it.
        self.state_after_send_error = state_after_send_error


SERVICE_RULES: Final[dict[QpType, ServiceRules]] = {
    QpType.RC: ServiceRules(Service.RC),
    QpType.UC: ServiceRules(Service.UC, is_reliable=False, state_after_send_error=QpState.SQE),
    QpType.UD: ServiceRules(
        Service.UD,
        is_connected=False,
        has_fixed_peer=False,
        is_reliable=False,
        grh_room=Grh.SIZE,
        short_receive=DATAGRAM_TOO_LONG,
        state_after_send_error=QpState.SQE,
    ),
    QpType.XRC_INI: ServiceRules(Service.XRC, receives=False),
    QpType.XRC_TGT: ServiceRules(Service.XRC, sends=False),
    QpType.DCI: ServiceRules(Service.DC, receives=False, has_fixed_peer=False),
    QpType.DCT: ServiceRules(Service.DC, sends=False, has_fixed_peer=False),
}
SENDING_TYPES: Final[dict[Service, QpType]] = {
    rules.service: qp_type for qp_type, rules in SERVICE_RULES.items() if rules.sends
}
RECEIVING_TYPES: Final[dict[Service, QpType]] = {
    rules.service: qp_type for qp_type, rules in SERVICE_RULES.items() if rules.receives
}
