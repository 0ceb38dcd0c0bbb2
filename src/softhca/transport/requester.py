"""The requester: turns send work requests into packets (IBA 9.7.3)."""

from __future__ import annotations

from errno import ESRCH
from typing import Final

from softhca.native import Buffer, Fifo, Transfer
from softhca.scheduler import Task
from softhca.transport.codes import Access, QpState, SendFlags, Status
from softhca.transport.context import QpContext
from softhca.transport.keys import AccessError
from softhca.transport.pacer import WINDOW
from softhca.transport.scatter import describe_fault
from softhca.transport.windows import bind, find_invalidatable
from softhca.transport.work import ATOMIC_SIZE, MAX_MESSAGE, Path, SendWqe, WorkError
from softhca.wire.burst import MAX_BURST_BYTES, Burst, Witness, packets_for
from softhca.wire.headers import PSN_HALF_RANGE, PSN_MASK, QPN_MASK
from softhca.wire.opcodes import Operation, Sequence, Service

MAX_BATCH: Final = 64  # work requests in one turn
MAX_UNACKED: Final = 8192  # packets; bounds what is sent in vain to a peer that is gone
USE_OWN_QKEY: Final = 1 << 31


class Requester(Task):
    """PSNs here do not wrap. Always: unacked_psn <= send_psn <= sent_psn <= next_psn."""

    def __init__(self, qp: QpContext) -> None:
        Task.__init__(self)
        self.qp = qp
        self.completer = Task()
        self.witness = Witness()
        self.begun: Fifo[SendWqe] = Fifo()  # have PSNs and no completion yet; oldest first
        self.cursor = 0  # the one in `begun` that send_psn lies in
        self.waiting: SendWqe | None = None  # fetched, but held back by a fence or a limit
        self.unacked_psn = 0
        self.send_psn = 0  # goes back for a retry
        self.sent_psn = 0  # does not
        self.next_psn = 0
        self.replies_due = 0  # READs and atomics in `begun`
        self.is_blocked = False  # until something is acknowledged
        self.is_paused = False  # by an RNR NAK
        self.is_probing = False  # after one: a single burst finds out whether the peer is ready
        self.batch: Fifo[Burst] = Fifo()
        self.owners: Fifo[SendWqe] = Fifo()
        self.transfer = Transfer()

    def start_at(self, psn: int) -> None:
        self.unacked_psn = self.send_psn = self.sent_psn = self.next_psn = psn

    def run(self) -> None:
        qp = self.qp
        if qp.state is QpState.RESET:
            return
        if (qp.state is QpState.RTS or qp.state is QpState.SQD) and not self.is_paused:
            if self.stage():
                qp.scheduler.later(self)
            self.gather()
            self.owners.keep(0)
            while self.batch.count:
                qp.transmit(self.batch.take())
            self.sent_psn = max(self.sent_psn, self.send_psn)
            if qp.service is not Service.RC:
                self.unacked_psn = self.sent_psn
        qp.scheduler.soon(self.completer)

    def stage(self) -> bool:
        """Builds one turn's bursts, without their payload yet. Returns whether more is ready."""
        for _ in range(MAX_BATCH):
            if self.cursor == self.begun.count and not self.begin_next():
                return False
            wqe: SendWqe = self.begun.peek(self.cursor)
            if wqe.status is not Status.SUCCESS:
                return False
            if self.send_psn < wqe.end_psn and not self.stage_burst(wqe):
                return False
            if self.send_psn >= wqe.end_psn:
                self.cursor += 1
            if self.transfer.size >= MAX_BURST_BYTES:
                break
        return True

    def begin_next(self) -> bool:
        qp = self.qp
        if qp.state is not QpState.RTS:
            return False
        wqe = self.waiting if self.waiting is not None else qp.queues.send.fetch()
        if wqe is None:
            return False
        packets = self.count_packets(wqe)
        if self.must_wait(wqe, packets):
            self.waiting = wqe
            self.is_blocked = True
            return False
        self.waiting = None
        if wqe.status is Status.SUCCESS:
            try:
                self.check_or_execute(wqe)
            except WorkError as error:
                wqe.fail(error.status, str(error))
        wqe.first_psn = self.next_psn
        if wqe.status is Status.SUCCESS:
            self.next_psn += packets
        wqe.end_psn = self.next_psn
        self.replies_due += wqe.kind.needs_reply
        self.begun.push(wqe)
        return True

    def count_packets(self, wqe: SendWqe) -> int:
        return 0 if wqe.kind.operation is None else packets_for(wqe.length, self.qp.mtu)

    def must_wait(self, wqe: SendWqe, packets: int) -> bool:
        if self.replies_due and wqe.flags & SendFlags.FENCE:
            return True
        # Adapters take a limit of 0 as 1.
        if wqe.kind.needs_reply and self.replies_due >= max(self.qp.max_rd_atomic, 1):
            return True
        in_flight = self.next_psn - self.unacked_psn
        return in_flight > 0 and in_flight + packets > PSN_HALF_RANGE

    def check_or_execute(self, wqe: SendWqe) -> None:
        qp = self.qp
        kind = wqe.kind
        if kind.operation is None and qp.service is not Service.UD:
            self.execute_locally(wqe)
            return
        wqe.sequence = kind.sequences.get(qp.service)
        if wqe.sequence is None:
            raise WorkError(Status.LOC_QP_OP_ERR, f"{qp.service.name} has no such operation")
        if wqe.length > (qp.mtu if qp.service is Service.UD else MAX_MESSAGE):
            limit = f"the MTU of {qp.mtu}" if qp.service is Service.UD else "2 GiB"
            raise WorkError(Status.LOC_LEN_ERR, f"{wqe.length} bytes exceed {limit}")
        if kind.needs_reply and kind.operation is not Operation.RDMA_READ and wqe.length != ATOMIC_SIZE:
            raise WorkError(Status.LOC_LEN_ERR, f"an atomic takes {ATOMIC_SIZE} bytes, not {wqe.length}")
        if kind.fetches and wqe.inline is not None:
            raise WorkError(Status.LOC_QP_OP_ERR, "it fetches data, so it cannot be inline")

    def execute_locally(self, wqe: SendWqe) -> None:
        qp = self.qp
        try:
            if wqe.binding is not None:
                bind(qp.keys, wqe.binding, qp.pd, qp.number)
            else:
                find_invalidatable(qp.keys, wqe.invalidate_rkey, qp.pd, qp.number).unbind()
        except AccessError as error:
            # This status is the specification's "memory management operation error", for both kinds of work.
            raise WorkError(Status.MW_BIND_ERR, str(error)) from None

    def stage_burst(self, wqe: SendWqe) -> bool:
        qp = self.qp
        unacked = self.send_psn - self.unacked_psn
        path: Path = qp.path if wqe.path is None else wqe.path
        window: int = 1 if self.is_probing else WINDOW if path.is_paced else MAX_UNACKED
        if qp.service is Service.RC and unacked >= window:
            self.is_blocked = True
            return False
        done = (self.send_psn - wqe.first_psn) * qp.mtu
        length: int = 0 if wqe.kind.fetches else min(wqe.length - done, MAX_BURST_BYTES)
        if path.is_paced:
            granted: int = qp.resources.pacer.grant(self, packets_for(length, qp.mtu))
            if not granted:
                return False
            length = min(length, granted * qp.mtu)
        burst = self.describe(wqe, done, length)
        if wqe.inline is not None:
            burst.payload = wqe.inline
            burst.offset = done
        elif burst.length:
            burst.offset = self.transfer.size
            try:
                qp.keys.map_list(self.transfer, wqe, qp.pd, Access.LOCAL_READ, done, burst.length)
            except AccessError as error:
                wqe.fail(Status.LOC_PROT_ERR, str(error))
                return False
        # A READ is one packet, but takes a PSN for each packet of its response.
        self.send_psn = wqe.end_psn if wqe.kind.fetches else self.send_psn + burst.count
        self.batch.push(burst)
        self.owners.push(wqe)
        return True

    def describe(self, wqe: SendWqe, done: int, length: int) -> Burst:
        """The headers of the burst that continues a message after `done` bytes."""
        qp = self.qp
        sequence: Sequence | None = wqe.sequence
        assert sequence is not None
        count = packets_for(length, qp.mtu)
        ends: bool = wqe.kind.fetches or done + length == wqe.length
        burst = Burst(
            sequence.opcode(done == 0, ends and count == 1), sequence.opcode(done == 0 and count == 1, ends)
        )
        burst.count = count
        burst.length = length
        burst.witness = self.witness
        burst.psn = self.send_psn & PSN_MASK
        burst.ack_request = qp.service is Service.RC
        burst.solicited = ends and wqe.kind.may_solicit and wqe.flags & SendFlags.SOLICITED != 0
        burst.address = wqe.remote_address + done
        burst.rkey = wqe.rkey
        burst.dma_length = wqe.length - done
        burst.swap_add = wqe.swap_add
        burst.compare = wqe.compare
        burst.immediate = wqe.immediate
        burst.invalidate_rkey = wqe.invalidate_rkey
        if wqe.path is not None:
            wqe.path.address(burst, qp.port)
            burst.dest_qp = wqe.remote_qpn & QPN_MASK
            burst.source_qp = qp.wire_number
            burst.pkey = wqe.pkey
            burst.qkey = qp.qkey if wqe.qkey & USE_OWN_QKEY else wqe.qkey
        return burst

    def gather(self) -> None:
        """Reads the payload of the whole batch at once. From a fault on, nothing is sent."""
        if not self.transfer.size:
            return
        payload: Buffer = self.transfer.read()
        for index in range(self.batch.count):
            burst: Burst = self.batch.peek(index)
            wqe: SendWqe = self.owners.peek(index)
            if wqe.inline is not None or not burst.length:
                continue
            if burst.offset + burst.length > self.transfer.moved:
                self.batch.keep(index)
                self.fail_at_source(wqe, burst)
                return
            burst.payload = payload

    def fail_at_source(self, wqe: SendWqe, burst: Burst) -> None:
        if self.transfer.error == ESRCH:  # the program is gone, and its QP is about to follow
            wqe.fail(Status.WR_FLUSH_ERR, "")
        wqe.fail(Status.LOC_PROT_ERR, describe_fault(self.transfer.error))
        self.cursor = list(self.begun).index(wqe)
        self.send_psn = wqe.first_psn + ((burst.psn - wqe.first_psn) & PSN_MASK)

    def rewind(self) -> None:
        """Goes back to the oldest packet that is not acknowledged."""
        self.cursor = 0
        self.send_psn = self.unacked_psn
        self.qp.scheduler.later(self)
