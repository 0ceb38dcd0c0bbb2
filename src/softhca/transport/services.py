"""What differs between the transport services, as one row for each (IBA 9.7 and 9.8).

A reliable connection (RC) joins two QPs and delivers each message once and in order. An unreliable
connection (UC) also joins two QPs, but a message that loses a packet is dropped, and its sender is not told.
A QP for unreliable datagrams (UD) exchanges messages of one packet with any other such QP.

The rest of the transport reads these rows, and never asks for a service by name. Which operations a service
has is a column of the opcode table, in wire/opcodes.py.
"""

from __future__ import annotations

from typing import Final, final

from softhca.transport.codes import QpState
from softhca.transport.errors import DATAGRAM_TOO_LONG, LOCAL_LENGTH_ERROR, ErrorClass
from softhca.wire.headers import Grh
from softhca.wire.opcodes import Service


@final
class ServiceRules:
    def __init__(
        self,
        is_connected: bool,
        is_reliable: bool,
        grh_room: int,
        short_receive: ErrorClass,
        state_after_send_error: QpState,
    ) -> None:
        # The QP has one peer, its packets are checked for their order, and a message may have many packets.
        self.is_connected = is_connected
        # The responder acknowledges requests, and the requester sends again what is not acknowledged.
        self.is_reliable = is_reliable
        # So many bytes at the start of each receive are kept for a global route header (GRH).
        self.grh_room = grh_room
        # This error occurs when a message is longer than the receive that it has taken.
        self.short_receive = short_receive
        # A failed send stops only the send queue (SQE), unless the peer's state depends on it.
        self.state_after_send_error = state_after_send_error


SERVICE_RULES: Final[dict[Service, ServiceRules]] = {
    Service.RC: ServiceRules(
        is_connected=True,
        is_reliable=True,
        grh_room=0,
        short_receive=LOCAL_LENGTH_ERROR,
        state_after_send_error=QpState.ERR,
    ),
    Service.UC: ServiceRules(
        is_connected=True,
        is_reliable=False,
        grh_room=0,
        short_receive=LOCAL_LENGTH_ERROR,
        state_after_send_error=QpState.SQE,
    ),
    Service.UD: ServiceRules(
        is_connected=False,
        is_reliable=False,
        grh_room=Grh.SIZE,
        short_receive=DATAGRAM_TOO_LONG,
        state_after_send_error=QpState.SQE,
    ),
}
