"""Atomic operations: the responder changes 8 aligned bytes in one step (IBA 9.4.5).

FETCH_ADD adds a number. COMPARE_SWAP stores a number if the memory holds an expected one. Both return the
value from before. ATOMIC_WRITE only stores its payload. They are atomic with respect to each other because
the fabric does one thing at a time. As on most adapters, they are not atomic with respect to a processor.

A ConnectX also has masked atomics, of 4 or 8 bytes, from which libraries build AND, OR, XOR and a plain swap.
MASKED_COMPARE_SWAP compares only the bits of `compare_mask`, and stores only those of `swap_mask`.
MASKED_FETCH_ADD adds several fields at once: each bit of `compare` tops a field, whose carry is lost.
"""

from __future__ import annotations

from sys import byteorder
from typing import Final

from softhca.native import U64, Buffer, Transfer
from softhca.transport.keys import Region
from softhca.transport.responses import ResponseFailed
from softhca.transport.scatter import Scatter
from softhca.transport.work import ATOMIC_SIZE
from softhca.wire.burst import Burst
from softhca.wire.opcodes import Operation

ALL_64_BITS: Final[U64] = (1 << 64) - 1
BITS_PER_BYTE: Final = 8


def new_value(request: Burst, original: U64) -> U64:
    operation = request.head.operation
    if operation is Operation.FETCH_ADD:
        return original + request.swap_add
    if operation is Operation.COMPARE_SWAP:
        return request.swap_add if original == request.compare else original
    if operation is Operation.MASKED_FETCH_ADD:
        tops: U64 = request.compare
        return ((original & ~tops) + (request.swap_add & ~tops)) ^ ((original ^ request.swap_add) & tops)
    if (original ^ request.compare) & request.compare_mask & all_bits(request.dma_length):
        return original
    return original & ~request.swap_mask | request.swap_add & request.swap_mask


def all_bits(size: int) -> U64:
    return ALL_64_BITS >> BITS_PER_BYTE * (ATOMIC_SIZE - size)


def apply_atomic(request: Burst, region: Region, size: int, scatter: Scatter) -> U64:
    """Queues the write of the new value, and returns the old one. No other write may be queued."""
    offset: U64 = request.address - region.start
    if request.head.operation is Operation.ATOMIC_WRITE:
        region.map(scatter.prepare(request), offset, size)
        scatter.commit(request)
        return 0
    transfer: Transfer = scatter.transfer
    region.map(transfer, offset, size)
    operand: Buffer = transfer.read()
    if transfer.error:
        raise ResponseFailed(request, request.psn, transfer.error)
    original: U64 = int.from_bytes(operand.read(0, size), byteorder)
    value: U64 = new_value(request, original) & all_bits(size)
    # Writing an unchanged value back would undo what a processor has stored there since it was read.
    if value != original:
        operand.write(0, int.to_bytes(value, size, byteorder))
        transfer.source(operand, 0)
        region.map(transfer, offset, size)
        scatter.commit(request)
    return original
