"""SEND and RDMA WRITE at the responder of a connection, and all of UC (IBA 9.7.4 and 9.8.2)."""

from __future__ import annotations

from softhca.native import U64, Transfer
from softhca.transport.codes import Access, QpState, describe_access
from softhca.transport.context import QpContext
from softhca.transport.keys import AccessError, Region
from softhca.transport.responder import Responder
from softhca.transport.work import MAX_MESSAGE, WorkError
from softhca.wire.burst import Burst, psn_distance
from softhca.wire.headers import PSN_MASK
from softhca.wire.opcodes import Operation


class InvalidRequest(Exception):
    """A request breaks the protocol, or asks for what this QP does not offer."""


class NotReady(Exception):
    """No receive is posted."""


class ConnectedResponder(Responder):
    def __init__(self, qp: QpContext) -> None:
        Responder.__init__(self, qp)
        self.operation: Operation | None = None  # of the message in progress
        self.address: U64 = 0  # the RETH of that message
        self.rkey = 0
        self.dma_length = 0
        self.msn = 0

    def attempt(self, burst: Burst) -> None:
        """A refused burst has changed nothing. Halving it finds the packet that hardware would refuse."""
        try:
            self.check_opcode(burst)
            self.check_length(burst)
            self.execute(burst)
        except (InvalidRequest, NotReady, AccessError, WorkError) as error:
            if burst.count == 1:
                self.refuse(burst, error)
                return
            self.receive(burst.slice(0, burst.count // 2))
            if self.qp.state is not QpState.ERR:
                self.receive(burst.slice(burst.count // 2, burst.count))

    def refuse(self, burst: Burst, error: Exception) -> None:
        raise NotImplementedError

    def check_opcode(self, burst: Burst) -> None:
        if self.operation is not (None if burst.head.starts else burst.head.operation):
            place = "between messages" if self.operation is None else f"inside a {self.operation.name}"
            raise InvalidRequest(f"{burst.head.name} came {place}")

    def check_length(self, burst: Burst) -> None:
        mtu = self.qp.mtu
        last = burst.length - (burst.count - 1) * mtu
        fits = last == mtu or (burst.tail.ends and last < mtu and (last > 0 or burst.tail.starts))
        if not fits or (burst.count > 1 and burst.mtu != mtu):
            raise InvalidRequest(
                f"{burst.head.name} has {burst.length} bytes, and the path MTU here is {mtu}"
            )

    def check_allowed(self, access: int) -> None:
        if not self.qp.access & access:
            raise InvalidRequest(f"its qp_access_flags lack {describe_access(access)}")

    def check_key(self, rkey: int, access: int, address: U64, length: int) -> Region:
        return self.qp.keys.check(rkey, self.qp.pd, self.qp.number, access, address, length)

    def execute(self, burst: Burst) -> None:
        if burst.head.starts:
            self.received = 0
        is_send: bool = burst.head.operation is Operation.SEND
        if is_send:
            self.place_send(burst)
        else:
            self.place_write(burst)
        placement = self.scatter.commit(burst)
        self.received += burst.length
        self.operation = burst.head.operation
        if burst.tail.ends and (is_send or burst.tail.has_immediate):
            placement.completion = self.end_receive(burst, self.received)
        self.move_on(burst.count, burst.tail.ends)

    def move_on(self, psns: int, ends_message: bool) -> None:
        self.expected_psn = (self.expected_psn + psns) & PSN_MASK
        if ends_message:
            self.operation = None
            self.msn = (self.msn + 1) & PSN_MASK

    def place_send(self, burst: Burst) -> None:
        if not self.take_receive():
            raise NotReady
        self.fill_receive(self.scatter.prepare(burst), self.received, burst.length)

    def place_write(self, burst: Burst) -> None:
        self.check_allowed(Access.REMOTE_WRITE)
        if burst.head.starts:
            self.address = burst.address
            self.rkey = burst.rkey
            self.dma_length = burst.dma_length
        total = self.received + burst.length
        if (
            self.dma_length > MAX_MESSAGE
            or total > self.dma_length
            or burst.tail.ends != (total == self.dma_length)
        ):
            raise InvalidRequest(f"an RDMA WRITE announced {self.dma_length} bytes and brought {total}")
        # Nothing to write needs no key (C9-88). Otherwise each burst checks it, since it may be revoked.
        region: Region | None = None
        if self.dma_length:
            region = self.check_key(self.rkey, Access.REMOTE_WRITE, self.address, self.dma_length)
        if burst.tail.has_immediate and not self.take_receive():
            raise NotReady
        if region is not None:
            transfer: Transfer = self.scatter.prepare(burst)
            region.map(transfer, self.address - region.start + self.received, burst.length)


class UnreliableResponder(ConnectedResponder):
    """UC never answers. It drops a damaged message, keeps the receive, and waits for the next one."""

    def receive(self, burst: Burst) -> None:
        if burst.head.starts:
            self.expected_psn = burst.psn
            self.operation = None
        if psn_distance(burst.psn, self.expected_psn) != 0:
            self.operation = None
        elif burst.head.starts or self.operation is not None:
            self.attempt(burst)

    def refuse(self, burst: Burst, error: Exception) -> None:
        self.operation = None
        if isinstance(error, WorkError):
            self.fail_receive(error.status, str(error))
        elif not isinstance(error, NotReady):
            self.qp.explain(f"dropped {burst.head.name}: {error}")
