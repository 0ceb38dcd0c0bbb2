"""Atomic operations: the responder changes 8 aligned bytes in one step (IBA 9.4.5).

FETCH_ADD adds a number. COMPARE_SWAP stores a number if the memory holds an expected one. Both return the
value from before. ATOMIC_WRITE only stores its payload. They are atomic with respect to each other because
the fabric does one thing at a time. As on most adapters, they are not atomic with respect to a processor.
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


def apply_atomic(request: Burst, region: Region, scatter: Scatter) -> U64:
    """Queues the write of the new value, and returns the old one. No other write may be queued."""
    offset: U64 = request.address - region.start
    if request.head.operation is Operation.ATOMIC_WRITE:
        region.map(scatter.prepare(request), offset, ATOMIC_SIZE)
        scatter.commit(request)
        return 0
    transfer: Transfer = scatter.transfer
    region.map(transfer, offset, ATOMIC_SIZE)
    operand: Buffer = transfer.read()
    if transfer.error:
        raise ResponseFailed(request, request.psn, transfer.error)
    original: U64 = int.from_bytes(operand.read(0, ATOMIC_SIZE), byteorder)
    value: U64 = original
    if request.head.operation is Operation.FETCH_ADD:
        value = (original + request.swap_add) & ALL_64_BITS
    elif original == request.compare:
        value = request.swap_add
    # Writing an unchanged value back would undo what a processor has stored there since it was read.
    if value != original:
        operand.write(0, int.to_bytes(value, ATOMIC_SIZE, byteorder))
        transfer.source(operand, 0)
        region.map(transfer, offset, ATOMIC_SIZE)
        scatter.commit(request)
    return original
