"""The card's send queue.

A send is a work queue element (WQE) in host memory, made of segments: a control segment, then the destination
or the remote address if the opcode needs one, then pointers to the data or the data itself (inline). A WQE
does not hold its own opcode and size. The doorbell gives those of the first WQE of a chain, and each control
segment gives those of the next WQE, so the card knows how much to fetch before it reads.
"""

from __future__ import annotations

from typing import Final, final

from softhca.adapters.bus import PAGE_MASK, BusError
from softhca.adapters.infinihost.cq import IMPLIED
from softhca.adapters.infinihost.datagrams import AddressReader, flatten, read_mlx_packet
from softhca.adapters.infinihost.formats.contexts import STRIDE_SHIFT
from softhca.adapters.infinihost.formats.entries import (
    WQE_OPCODES,
    WQE_SHIFT,
    AtomicSegment,
    Control,
    DatagramSegment,
    DataSegment,
    InlineSegment,
    RemoteSegment,
)
from softhca.adapters.infinihost.translation import QueuePages
from softhca.native import U64, Buffer, Fifo, allocate, order, short_lived
from softhca.transport.codes import SendFlags, Status
from softhca.transport.context import TransportContext
from softhca.transport.queues import SendQueue
from softhca.transport.work import WORK_KINDS, SendWqe, WorkError, WorkKind
from softhca.wire.opcodes import Operation, Service

KINDS: Final[dict[int, WorkKind]] = {code: WORK_KINDS[opcode] for opcode, code in WQE_OPCODES.items()}
CHAINED: Final[U64] = IMPLIED << 1  # in a wr_id: this WQE was reached by a link, not by a doorbell
SEGMENT_MASK: Final = DataSegment.SIZE - 1


@final
@short_lived
class WqeChain:
    """The next WQE to fetch, and how many may still come, that one included."""

    def __init__(self) -> None:
        self.address = 0
        self.opcode = 0
        self.size = 0
        self.fence = 0
        self.count = 0
        self.is_begun = False


@final
class SendChains(SendQueue):
    """The chains that doorbells have announced, oldest first. An Arbel's doorbell gives the length of its
    chain. A Tavor's chain ends before the next WQE that has a doorbell of its own.
    """

    def __init__(
        self, memory: QueuePages, base: U64, addresses: AddressReader, depth: int, max_size: int
    ) -> None:
        self.memory = memory
        self.base = base
        self.addresses = addresses
        self.is_counted: bool = addresses.format.is_memfree
        self.depth = depth
        self.max_size = max_size
        self.qp: TransportContext | None = None
        self.is_mlx = False
        self.chains: Fifo[WqeChain] = Fifo()
        self.outstanding = 0
        self.is_failing = False

    def add(self, chain: WqeChain) -> bool:
        if self.chains.count >= self.depth:
            return False
        self.chains.push(chain)
        return True

    def reset(self) -> None:
        self.chains.keep(0)
        self.outstanding = 0

    def retire(self, wqe: SendWqe) -> None:
        """A Tavor writes only the first error completion of a chain. Its driver flushes the rest."""
        self.outstanding -= 1
        has_failed: bool = wqe.status is not Status.SUCCESS
        if has_failed and self.is_failing and wqe.wr_id & CHAINED and not self.is_counted:
            wqe.wr_id |= IMPLIED
        self.is_failing = has_failed

    def fetch(self) -> SendWqe | None:
        if not self.chains.count:
            return None
        chain: WqeChain = self.chains.peek(0)
        wqe = SendWqe()
        wqe.wr_id = chain.address | (CHAINED if chain.is_begun else 0)
        wqe.flags = SendFlags.FENCE if chain.fence else 0
        opcode = chain.opcode
        size = chain.size << STRIDE_SHIFT
        at = chain.address & PAGE_MASK
        self.outstanding += 1
        try:
            page = self.memory.page(self.base + chain.address, max(size, Control.SIZE))
        except BusError as error:
            self.chains.take()
            wqe.fail(Status.LOC_PROT_ERR, f"the WQE cannot be read: {error}")
            return wqe
        self.follow(chain, page, at)
        try:
            self.parse(wqe, page, at, at + size, opcode)
        except WorkError as error:
            wqe.fail(error.status, str(error))
        return wqe

    def follow(self, chain: WqeChain, page: Buffer, at: int) -> None:
        """Moves the chain to the next WQE. The link must be read now, because the driver may reuse this slot
        as soon as its WQE has completed.
        """
        chain.count -= 1
        chain.is_begun = True
        chain.size = page.get(at, Control.next_size)
        is_last: bool = not chain.size or page.get(at, Control.next_has_doorbell) != 0
        if chain.count <= 0 or (is_last and not self.is_counted):
            self.chains.take()
            return
        order()
        chain.fence = page.get(at, Control.next_fence)
        chain.address = page.get(at, Control.next_wqe) << WQE_SHIFT
        chain.opcode = page.get(at, Control.next_opcode)

    def parse(self, wqe: SendWqe, page: Buffer, at: int, end: int, opcode: int) -> None:
        qp = self.qp
        kind: WorkKind | None = KINDS.get(opcode)
        assert qp is not None
        if kind is None:
            raise WorkError(Status.LOC_QP_OP_ERR, f"WQE opcode {opcode:#x} is not supported")
        if self.outstanding > self.depth:
            raise WorkError(Status.LOC_QP_OP_ERR, f"more than {self.depth} WQEs are outstanding")
        wqe.kind = kind
        is_datagram: bool = qp.service is Service.UD and not self.is_mlx
        is_remote: bool = qp.service is not Service.UD and kind.operation is not Operation.SEND
        needed: int = Control.SIZE + is_datagram * DatagramSegment.SIZE + is_remote * RemoteSegment.SIZE
        needed += (is_remote and kind.is_atomic) * AtomicSegment.SIZE
        if not needed <= end - at <= self.max_size:
            raise WorkError(
                Status.LOC_QP_OP_ERR, f"the WQE has {end - at} bytes, expected {needed} to {self.max_size}"
            )
        wqe.flags |= page.get(at, Control.signaled) * SendFlags.SIGNALED
        wqe.flags |= page.get(at, Control.solicited) * SendFlags.SOLICITED
        wqe.immediate = page.get(at, Control.immediate)
        segment = at + Control.SIZE
        if is_datagram:
            wqe.path = self.addresses.read(qp, page, segment)
            wqe.remote_qpn = page.get(segment, DatagramSegment.remote_qpn)
            wqe.qkey = page.get(segment, DatagramSegment.qkey)
        elif is_remote:
            wqe.remote_address = page.get64(segment, RemoteSegment.address)
            wqe.rkey = page.get(segment, RemoteSegment.rkey)
            if kind.is_atomic:
                wqe.swap_add = page.get64(segment + RemoteSegment.SIZE, AtomicSegment.swap_add)
                wqe.compare = page.get64(segment + RemoteSegment.SIZE, AtomicSegment.compare)
        read_data(qp, wqe, page, at + needed, end)
        if self.is_mlx:
            read_mlx_packet(qp, wqe)


def read_data(qp: TransportContext, wqe: SendWqe, page: Buffer, at: int, end: int) -> None:
    while at < end:
        length = page.get(at, DataSegment.length)
        if not page.get(at, InlineSegment.is_inline):
            wqe.add_sge(page.get64(at, DataSegment.address), length, page.get(at, DataSegment.lkey))
            at += DataSegment.SIZE
            continue
        at += InlineSegment.SIZE
        if at + length > end:
            raise WorkError(Status.LOC_QP_OP_ERR, f"{length} inline bytes do not fit the WQE")
        if wqe.length:
            flatten(qp, wqe, page.read(at, length))
        else:
            wqe.length = length
            wqe.inline = allocate(length)
            wqe.inline.copy(0, page, at, length)
        at = (at + length + SEGMENT_MASK) & ~SEGMENT_MASK
    if wqe.inline is not None and wqe.sges:
        flatten(qp, wqe, b"")
