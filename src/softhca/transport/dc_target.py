"""The target of the dynamically connected (DC) transport, or DCT. dc_initiator.py explains the protocol.

A program sees a DCT as one QP, which fills the receives of one shared receive queue (SRQ). Behind it, each
connected initiator (DCI) has a responder of its own, with its own packet sequence numbers. An error ends only
that one connection, and the DCT carries on.

A DCI has one connection at a time, and numbers them in ascending order. So a CONNECT with a higher number
ends that DCI's earlier connection, and one with a lower number is a late duplicate.
"""

from __future__ import annotations

from typing import Final, final

from softhca.fabric.ethernet import GATEWAY
from softhca.fabric.port import Port
from softhca.native import U64
from softhca.scheduler import SECOND, Timer
from softhca.trace import TRACE_STATE
from softhca.transport.attributes import AddressVector
from softhca.transport.codes import QpState, QpType, Status
from softhca.transport.context import TransportContext
from softhca.transport.path import Path
from softhca.transport.responder import Responder
from softhca.transport.responses import MAX_RESPONSES
from softhca.wire.backlog import Backlog
from softhca.wire.burst import Burst
from softhca.wire.headers import TIME_UNIT, DcAccept, DcConnect
from softhca.wire.opcodes import SEQUENCES, Opcode, Operation, Service
from softhca.wire.roce import HOP_LIMIT
from softhca.wire.route import GlobalRoute

ACCEPT: Final[Opcode] = SEQUENCES[Service.DC, Operation.ACCEPT, None].only
MAX_CONNECTIONS: Final = 4096
MIN_LIFETIME: Final = 2 * SECOND  # In this time a DCI that is at work sends many KEEP_ALIVEs.
LONGEST_TIMEOUT: Final = 31


def lifetime_of(request: DcConnect) -> int:
    """How long a DCI may be silent. It can use up its retries for one packet, and again for the next."""
    timeout: int = request.timeout or LONGEST_TIMEOUT  # A timeout of 0 never expires.
    return MIN_LIFETIME + 2 * (request.retry_count + 1) * (TIME_UNIT << timeout)


def path_back(dct: TransportContext, request: Burst) -> Path:
    """The way to a packet's sender. The DCT's own address vector gives only what the packet cannot."""
    port: Port = dct.port
    route = None
    if request.grh is not None:
        own = dct.path.av.route or GlobalRoute(request.grh.dgid)
        index = port.find_gid(request.grh)
        route = GlobalRoute(
            request.grh.sgid, index, own.flow_label, own.hop_limit or HOP_LIMIT, own.traffic_class
        )
    path = Path(AddressVector(request.slid, port.number, request.sl, port.path_bits(request.dlid), 0, route))
    path.leaves_fabric = port.ethernet is not None and request.slid == GATEWAY
    return path


def sender_of(request: Burst) -> tuple[int, bytes, int]:
    return (request.slid, b"" if request.grh is None else request.grh.sgid, request.source_qp)


@final
class DcConnection(TransportContext):
    """To its responder it is the target of a reliable connection, with the DCT's number and queues."""

    def __init__(self, target: DcTarget, connect: Burst, request: DcConnect) -> None:
        dct: TransportContext = target.qp
        TransportContext.__init__(self, dct.resources, dct.number, QpType.DCT, dct.pd, dct.queues)
        self.target = target
        self.sender: tuple[int, bytes, int] = sender_of(connect)
        self.own_number: U64 = dct.resources.number_connection()
        self.peer_number: U64 = request.connection
        self.lifetime: int = lifetime_of(request)
        self.timer = Timer(dct.scheduler, self.expire)
        self.state = QpState.RTR
        self.port = dct.port
        self.pkey_index = dct.pkey_index
        self.access = dct.access
        self.mtu = dct.mtu
        self.min_rnr_timer = dct.min_rnr_timer
        self.max_dest_rd_atomic = MAX_RESPONSES
        self.path = path_back(dct, connect)
        self.dest_qpn = connect.source_qp
        self.responder = Responder(self)
        self.responder.expected_psn = connect.psn

    def accept(self, connect: Burst) -> None:
        answer = DcAccept()
        answer.connection = self.own_number
        burst = Burst(ACCEPT, ACCEPT)
        burst.psn = connect.psn
        burst.payload = answer
        burst.length = DcAccept.SIZE
        burst.backlog = self.responder.responses.peer_backlog = connect.backlog
        self.address_to_peer(burst)
        self.transmit(burst)
        self.timer.start(self.lifetime)

    def receive(self, burst: Burst) -> None:
        self.timer.start(self.lifetime)
        if burst.head.operation is Operation.DISCONNECT:
            self.end("it has disconnected")
        elif burst.head.operation is not Operation.KEEP_ALIVE:
            self.scheduler.soon(self.responder)
            self.responder.receive(burst)

    def address_to_peer(self, burst: Burst) -> None:
        TransportContext.address_to_peer(self, burst)
        burst.source_qp = self.number
        burst.connection = self.peer_number

    def expire(self) -> None:
        backlog: Backlog | None = self.responder.responses.peer_backlog
        if backlog is not None and (backlog.requests or backlog.responses):  # The links are only slow.
            self.timer.start(self.lifetime)
        else:
            self.end("it has fallen silent")

    def end(self, reason: str) -> None:
        """Whole messages are still delivered. The receive of an unfinished one fails, as on a ConnectX."""
        self.responder.write()
        if self.state is QpState.RTR and self.responder.receiver.wqe is not None:
            cause = f"the DCI, {self.describe_peer()}, has not finished its message: {reason}"
            self.responder.receiver.fail_oldest(Status.REM_ABORT_ERR, cause)
        self.set_state(QpState.ERR)

    def fail(self, reason: str) -> None:
        self.target.qp.fail(reason)

    def set_state(self, state: QpState) -> None:
        """Frees the connection. In ERR the receives that it has taken are flushed, and in RESET forgotten."""
        if self.state is not QpState.RTR:
            return
        if TRACE_STATE.is_on:
            self.trace(TRACE_STATE, f"ends its connection from {self.describe_peer()}")
        self.state = state
        self.timer.cancel()
        self.responder.stop()
        self.scheduler.forget((self.responder,))
        self.port.egress.forget((self.responder,))
        del self.target.connections[self.own_number]
        del self.target.by_sender[self.sender]
        if state is QpState.ERR:
            self.responder.receiver.flush()


@final
class DcTarget:
    def __init__(self, qp: TransportContext, key: U64) -> None:
        self.qp = qp
        self.key = key
        self.connections: dict[int, DcConnection] = {}  # By the numbers that we have given them.
        self.by_sender: dict[tuple[int, bytes, int], DcConnection] = {}

    def receive(self, burst: Burst) -> None:
        if burst.head.operation is Operation.CONNECT:
            self.receive_connect(burst)
            return
        connection: DcConnection | None = self.connections.get(burst.connection)
        if connection is None or connection.dest_qpn != burst.source_qp:
            self.qp.adapter.drop(burst, "that DCT has ended the connection")
        elif not connection.path.leads_to_sender(burst):
            self.qp.adapter.drop(burst, "that connection of the DCT is with another port")
        else:
            connection.receive(burst)

    def receive_connect(self, burst: Burst) -> None:
        """A CONNECT that is refused gets no answer, like a datagram with the wrong queue key."""
        qp = self.qp
        if burst.length != DcConnect.SIZE:
            qp.adapter.drop(burst, f"a CONNECT has {DcConnect.SIZE} bytes, not {burst.length}")
            return
        request = DcConnect.at(burst.payload, burst.offset)
        key: U64 = request.key
        number: U64 = request.connection
        known: DcConnection | None = self.by_sender.get(sender_of(burst))
        if key != self.key:
            qp.adapter.drop(burst, f"that DCT has the access key {self.key:#x}, not {key:#x}")
        elif known is None and len(self.connections) >= MAX_CONNECTIONS:
            qp.adapter.drop(burst, f"that DCT has {MAX_CONNECTIONS} connections already")
        elif known is not None and number < known.peer_number:
            qp.adapter.drop(burst, "that DCI has made a later connection")
        elif known is not None and number == known.peer_number:
            known.accept(burst)
        else:
            if known is not None:
                known.end("it has connected anew")
            self.open(burst, request)

    def open(self, connect: Burst, request: DcConnect) -> None:
        connection = DcConnection(self, connect, request)
        self.connections[connection.own_number] = connection
        self.by_sender[connection.sender] = connection
        self.qp.port.hw_counters.rx_dct_connect += 1
        if TRACE_STATE.is_on:
            self.qp.trace(TRACE_STATE, f"accepts a connection from {connection.describe_peer()}")
        connection.accept(connect)

    def close_all(self) -> None:
        """The DCT has gone to the ERR or the RESET state, and its connections follow."""
        connection: DcConnection
        for connection in list(self.connections.values()):
            connection.set_state(self.qp.state)
