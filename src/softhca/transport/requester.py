"""The requester: the part of a queue pair (QP) that turns send work requests into packets (IBA 9.7.3).

A request's message is cut into packets of at most the path's maximum transfer unit (MTU). Each packet gets
the next packet sequence number (PSN), and an opcode that says what to do and whether the packet is the first,
a middle, the last or the only one of its message. A READ or an atomic is a single packet.

The requester does not wait for answers. It keeps each request in `Outstanding`, from where the completer
removes it. After a loss, the same code makes the packets a second time, from the program's memory.
"""

from __future__ import annotations

from typing import Final, final

from softhca.native import Buffer, Fifo, Transfer
from softhca.scheduler import Task
from softhca.trace import TRACE_WORK
from softhca.transport.codes import Access, QpState, QpType, SendFlags, Status, WorkOpcode
from softhca.transport.completer import Completer
from softhca.transport.context import TransportContext
from softhca.transport.dc_initiator import DcInitiator
from softhca.transport.errors import describe_fault, status_after_fault
from softhca.transport.keys import AccessError
from softhca.transport.outstanding import Outstanding
from softhca.transport.path import Path
from softhca.transport.retries import Retries
from softhca.transport.windows import bind, find_invalidatable
from softhca.transport.work import (
    ATOMIC_SIZE,
    MAX_MESSAGE,
    SHORT_ATOMIC_SIZE,
    SendWqe,
    WorkError,
    is_atomic_size,
)
from softhca.wire.burst import MAX_BURST_BYTES, Burst, describe_psns, new_burst, packets_for
from softhca.wire.headers import PSN_MASK, QPN_MASK
from softhca.wire.opcodes import OpcodeSequence, Operation

MAX_BATCH: Final = 64  # One turn sends at most so many work requests.
MAX_UNACKED: Final = 8192  # At most so many packets are sent in vain to a peer that is gone.
USE_OWN_QKEY: Final = 1 << 31  # A datagram whose Q_Key has this bit is sent with the QP's own Q_Key.


@final
class Requester(Task):
    def __init__(self, qp: TransportContext, outstanding: Outstanding) -> None:
        Task.__init__(self)
        self.qp = qp
        self.outstanding = outstanding
        self.completer = Completer(qp, outstanding, self)
        self.retries: Retries = self.completer.retries
        self.dci: DcInitiator | None = DcInitiator(qp, self.completer) if qp.type is QpType.DCI else None
        self.batch: Fifo[Burst] = Fifo()  # These leave in this turn.
        self.batch_requests: Fifo[SendWqe] = Fifo()  # For each of those, the request that it belongs to.
        self.transfer = Transfer()

    def run(self) -> None:
        qp = self.qp
        if qp.state is QpState.RESET:
            return
        if (qp.state is QpState.RTS or qp.state is QpState.SQD) and not self.retries.is_paused:
            if self.prepare_batch():
                qp.scheduler.later(self)
            self.read_payloads()
            self.batch_requests.keep(0)
            while self.batch.count:
                qp.transmit(self.batch.take())
            self.outstanding.mark_sent(qp.rules.is_reliable)
        qp.scheduler.soon(self.completer)

    def prepare_batch(self) -> bool:
        """Makes the headers of one turn's bursts. Returns whether more may be ready to send after them."""
        for _ in range(MAX_BATCH):
            wqe = self.outstanding.next_to_send()
            if wqe is None:
                wqe = self.begin_next()
            if wqe is None or wqe.status is not Status.SUCCESS:
                return False
            if self.outstanding.send_psn >= wqe.end_psn:  # It has no packets, or all are acknowledged.
                self.outstanding.mark_prepared(wqe, self.outstanding.send_psn)
            elif not self.prepare_burst(wqe):
                return False
            if self.transfer.size >= MAX_BURST_BYTES:
                break
        return True

    def begin_next(self) -> SendWqe | None:
        """Takes the next request, checks it and gives it its PSNs. In the SQD state no new request begins."""
        qp = self.qp
        if qp.state is not QpState.RTS:
            return None
        wqe = self.fetch()
        if wqe is None:
            return None
        packets: int = 0 if wqe.kind.operation is None else packets_for(wqe.length, qp.mtu)
        if not self.outstanding.admit(wqe, packets, max(qp.max_rd_atomic, 1)):  # Adapters take 0 as 1.
            return None
        if self.dci is not None and not self.dci.admit(wqe):
            return None
        if wqe.status is Status.SUCCESS and wqe.kind.opcode is not WorkOpcode.NOP:
            try:
                if wqe.kind.operation is None and qp.rules.is_connected:
                    self.execute_locally(wqe)
                else:
                    self.check_request(wqe)
            except WorkError as error:
                wqe.fail(error.status, str(error))
        self.outstanding.begin(wqe, packets)
        if TRACE_WORK.is_on and not wqe.is_internal:
            self.trace_request(wqe)
        return wqe

    def fetch(self) -> SendWqe | None:
        wqe = self.outstanding.take_waiting()
        if wqe is None and self.qp.extension is not None:
            wqe = self.qp.extension.next_request()
        return wqe if wqe is not None else self.qp.queues.send.fetch()

    def trace_request(self, wqe: SendWqe) -> None:
        text = f"takes {self.qp.queues.send_cq.name_request(wqe.kind.opcode.name, wqe.wr_id)}"
        text += f" from its send queue: {wqe.length} bytes"
        if wqe.end_psn > wqe.first_psn:
            text += f", {describe_psns(wqe.first_psn, wqe.end_psn - wqe.first_psn)}"
        self.qp.trace(TRACE_WORK, text)

    def check_request(self, wqe: SendWqe) -> None:
        qp = self.qp
        kind = wqe.kind
        wqe.opcodes = kind.opcodes.get(qp.service)
        if wqe.opcodes is None:
            raise WorkError(Status.LOC_QP_OP_ERR, f"{qp.service.name} has no such operation")
        if wqe.length > qp.mtu and not qp.rules.is_connected:
            raise WorkError(Status.LOC_LEN_ERR, f"{wqe.length} bytes exceed the MTU of {qp.mtu}")
        if wqe.length > MAX_MESSAGE:
            raise WorkError(Status.LOC_LEN_ERR, f"{wqe.length} bytes exceed 2 GiB")
        has_operand: bool = kind.needs_response and kind.operation is not Operation.RDMA_READ
        if has_operand and not is_atomic_size(wqe.length, kind.is_masked):
            sizes = f"{SHORT_ATOMIC_SIZE} or {ATOMIC_SIZE}" if kind.is_masked else f"{ATOMIC_SIZE}"
            raise WorkError(Status.LOC_LEN_ERR, f"an atomic takes {sizes} bytes, not {wqe.length}")
        if kind.fetches and wqe.has_inline():
            raise WorkError(Status.LOC_QP_OP_ERR, "it fetches data, so it cannot be inline")
        wqe.join_inline()

    def execute_locally(self, wqe: SendWqe) -> None:
        """Binding and invalidating a memory window send no packet."""
        qp = self.qp
        try:
            if wqe.binding is not None:
                bind(qp.keys, wqe.binding, qp.pd, qp.number)
            else:
                find_invalidatable(qp.keys, wqe.invalidate_rkey, qp.pd, qp.number, False).unbind()
        except AccessError as error:
            # This status is the specification's "memory management operation error", for both kinds of work.
            raise WorkError(Status.MW_BIND_ERR, str(error)) from None

    def prepare_burst(self, wqe: SendWqe) -> bool:
        """Adds the next packets of a request to the batch. Returns False if none can be sent now."""
        qp = self.qp
        outstanding = self.outstanding
        if self.dci is not None and not self.dci.is_accepted():
            self.dci.connect(wqe)
            return False
        path: Path = qp.path if wqe.path is None else wqe.path
        if qp.rules.is_reliable and not outstanding.check_window(
            1 if self.retries.is_probing else MAX_UNACKED
        ):
            return False
        end_psn = wqe.end_psn
        if qp.rules.is_reliable and qp.port.egress.is_paced(path.dlid):
            end_psn = self.end_within_window(wqe)
            if end_psn == outstanding.send_psn:
                return False
        done = (outstanding.send_psn - wqe.first_psn) * qp.mtu
        wanted = min(wqe.length, (end_psn - wqe.first_psn) * qp.mtu) - done
        length: int = 0 if wqe.kind.fetches else min(wanted, MAX_BURST_BYTES)
        packets = qp.grant(self, path, length, None)
        if not packets:
            return False
        burst = self.make_burst(wqe, done, packets, min(length, packets * qp.mtu))
        burst.dma_length = wanted if wqe.kind.fetches else wqe.length - done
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
        outstanding.mark_prepared(wqe, end_psn if wqe.kind.fetches else outstanding.send_psn + packets)
        self.batch.push(burst)
        self.batch_requests.push(wqe)
        return True

    def end_within_window(self, wqe: SendWqe) -> int:
        """The PSN up to which the next burst of a request may go."""
        window = self.retries.congestion_window()
        if not window.has_room():
            return self.outstanding.send_psn
        if wqe.kind.needs_response and not wqe.is_internal:
            return window.end_of_piece(wqe.end_psn, max(self.qp.max_rd_atomic, 1))
        return min(self.outstanding.send_psn + window.burst_packets(), wqe.end_psn)

    def make_burst(self, wqe: SendWqe, done: int, packets: int, length: int) -> Burst:
        """The headers of the packets that continue a message after `done` bytes."""
        qp = self.qp
        opcodes: OpcodeSequence | None = wqe.opcodes
        assert opcodes is not None
        ends: bool = wqe.kind.fetches or done + length == wqe.length
        burst = new_burst(opcodes, packets, length, done == 0, ends)
        burst.loss_report = self.outstanding.loss_report
        burst.backlog = self.outstanding.backlog
        burst.psn = self.outstanding.send_psn & PSN_MASK
        burst.ack_request = qp.rules.is_reliable
        burst.solicited = ends and wqe.kind.may_solicit and wqe.flags & SendFlags.SOLICITED != 0
        burst.address = wqe.remote_address + done
        burst.rkey = wqe.rkey
        burst.swap_add = wqe.swap_add
        burst.compare = wqe.compare
        burst.swap_mask = wqe.swap_mask
        burst.compare_mask = wqe.compare_mask
        burst.srqn = wqe.remote_srqn
        burst.immediate = wqe.immediate
        burst.invalidate_rkey = wqe.invalidate_rkey
        if wqe.path is None:
            qp.address_to_peer(burst)
        elif self.dci is not None:
            self.dci.address(burst)
        else:  # A datagram names its own destination.
            wqe.path.address(burst, qp.port)
            burst.dest_qp = wqe.remote_qpn & QPN_MASK
            burst.source_qp = qp.wire_number
            burst.pkey = wqe.pkey
            burst.qkey = qp.qkey if wqe.qkey & USE_OWN_QKEY else wqe.qkey
        return burst

    def read_payloads(self) -> None:
        """Reads the payload of the whole batch at once. Nothing is sent from the first fault on."""
        if not self.transfer.size:
            return
        payload: Buffer = self.transfer.read()
        for index in range(self.batch.count):
            burst: Burst = self.batch.peek(index)
            wqe: SendWqe = self.batch_requests.peek(index)
            if wqe.inline is not None or not burst.length:
                continue
            if burst.offset + burst.length > self.transfer.moved:
                self.batch.keep(index)
                wqe.fail(status_after_fault(self.transfer.error), describe_fault(self.transfer.error))
                self.outstanding.take_back(wqe, burst.psn)
                return
            burst.payload = payload
            if self.qp.observer is not None:
                self.qp.observer.on_payload(wqe, burst)
