"""The initiator of the dynamically connected (DC) transport, or DCI.

Each request of a DCI names its own target (DCT), with an address, a number and the target's access key. The
DCI has one connection at a time, which works like a reliable connection (RC). Before it turns to another
target, it waits until all its requests are acknowledged. The packets that make and end connections are our
own, since a ConnectX's are not public:

    DCI                                        DCT
     | -- CONNECT: the key, our number -------> |   checks the key, and creates a responder
     | <------------- ACCEPT: its own number -- |
     | -- requests, with the DCT's number ----> |
     | <------- responses, with our number ---- |
     | -- DISCONNECT -------------------------> |   frees the responder

Neither end ever gives two connections the same number. So a packet of an earlier connection is never taken
for one of a later connection, however long it has been on its way. That is also why requests wait for the
ACCEPT: if they could open a connection themselves, a late duplicate would be executed a second time.

A DCT forgets a connection from which it hears nothing, because the DISCONNECT may be lost. So a DCI that has
nothing to send ends its connection, and one that still waits for responses sends KEEP_ALIVE.
"""

from __future__ import annotations

from typing import Final, final

from softhca.native import U64, Buffer
from softhca.scheduler import MILLISECOND, Timer
from softhca.transport.codes import Status
from softhca.transport.completer import Completer
from softhca.transport.context import NO_PATH, TransportContext
from softhca.transport.outstanding import Outstanding
from softhca.transport.path import Path
from softhca.transport.work import SendWqe
from softhca.wire.burst import Burst
from softhca.wire.headers import PSN_MASK, QPN_MASK, DcAccept, DcConnect
from softhca.wire.opcodes import SEQUENCES, Opcode, Operation, Service

CONNECT: Final[Opcode] = SEQUENCES[Service.DC, Operation.CONNECT, None].only
KEEP_ALIVE: Final[Opcode] = SEQUENCES[Service.DC, Operation.KEEP_ALIVE, None].only
DISCONNECT: Final[Opcode] = SEQUENCES[Service.DC, Operation.DISCONNECT, None].only
NO_CONNECTION: Final[U64] = 0
IDLE_TIME: Final = 100 * MILLISECOND


@final
class DcInitiator:
    """While it has a connection, the QP's `path` and `dest_qpn` are those of the target."""

    def __init__(self, qp: TransportContext, completer: Completer) -> None:
        self.qp = qp
        self.completer = completer
        self.outstanding: Outstanding = completer.outstanding
        self.key: U64 = 0
        self.own_number: U64 = NO_CONNECTION
        self.peer_number: U64 = NO_CONNECTION
        self.idle_timer = Timer(qp.scheduler, self.on_idle)

    def is_accepted(self) -> bool:
        return self.peer_number != NO_CONNECTION

    def admit(self, wqe: SendWqe) -> bool:
        """Whether a request may begin now. If it is for another target, it waits for the earlier ones."""
        path: Path | None = wqe.path
        if wqe.status is not Status.SUCCESS or wqe.kind.operation is None:
            return True
        if path is None:
            wqe.fail(Status.LOC_QP_OP_ERR, "it names no DC target")
            return True
        if self.own_number != NO_CONNECTION and self.is_for_current_target(wqe, path):
            return True
        if not self.outstanding.is_all_acknowledged():
            self.outstanding.hold(wqe)
            return False
        self.disconnect()
        self.qp.path = path
        self.qp.dest_qpn = wqe.remote_qpn & QPN_MASK
        self.key = wqe.dc_key
        self.own_number = self.qp.resources.number_connection()
        return True

    def is_for_current_target(self, wqe: SendWqe, path: Path) -> bool:
        qp = self.qp
        if wqe.remote_qpn & QPN_MASK != qp.dest_qpn or wqe.dc_key != self.key:
            return False
        return path is qp.path or path.av == qp.path.av

    def connect(self, wqe: SendWqe) -> None:
        """CONNECT takes the place of the first packet, so the ACK timer and the retries serve it too."""
        qp = self.qp
        if self.outstanding.awaits_ack():
            return
        request = DcConnect()
        request.connection = self.own_number
        request.key = self.key
        request.retry_count = qp.retry_count
        request.timeout = qp.timeout
        self.send(CONNECT, request)
        self.outstanding.mark_prepared(wqe, self.outstanding.send_psn + 1)

    def receive(self, burst: Burst) -> None:
        if burst.connection != self.own_number or not self.qp.path.leads_to_sender(burst):
            self.qp.adapter.drop(burst, "that DCI has ended the connection")
        elif burst.head.operation is not Operation.ACCEPT:
            if self.is_accepted():
                self.completer.receive(burst)
        elif not self.is_accepted() and burst.length == DcAccept.SIZE:
            self.peer_number = burst.payload.get64(burst.offset, DcAccept.connection)
            self.idle_timer.start(IDLE_TIME)
            self.completer.on_connected()

    def address(self, burst: Burst) -> None:
        self.qp.address_to_peer(burst)
        burst.source_qp = self.qp.number
        burst.connection = self.peer_number
        if self.is_accepted():
            self.idle_timer.start(IDLE_TIME)

    def send(self, opcode: Opcode, payload: Buffer | None) -> None:
        burst = Burst(opcode, opcode)
        burst.psn = self.outstanding.unacked_psn & PSN_MASK
        burst.backlog = self.outstanding.backlog
        if payload is not None:
            burst.payload = payload
            burst.length = payload.size
            burst.loss_report = self.outstanding.loss_report
        self.address(burst)
        self.qp.transmit(burst)

    def on_idle(self) -> None:
        if self.outstanding.is_all_acknowledged():
            self.disconnect()
        else:
            self.send(KEEP_ALIVE, None)

    def disconnect(self) -> None:
        if self.is_accepted():
            self.send(DISCONNECT, None)
        self.own_number = self.peer_number = NO_CONNECTION
        self.qp.path = NO_PATH
        self.qp.dest_qpn = 0
        self.idle_timer.cancel()
