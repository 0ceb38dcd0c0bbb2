"""The sizes and positions of work queues.

A queue pair's buffer holds its receive ring and then its send ring. All work queue elements (WQEs) of a ring
have the same stride, a power of two that fits the largest one. The provider library computes the same
geometry and does not pass it to the driver, so the two computations must agree exactly.
"""

from dataclasses import dataclass

from softhca.adapters.infinihost.formats.entries import (
    WQE_SHIFT,
    AtomicSegment,
    Control,
    DatagramSegment,
    DataSegment,
    InlineSegment,
    RemoteSegment,
)
from softhca.adapters.infinihost.formats.limits import DeviceLimits
from softhca.verbs.errors import check_inline_limit, check_range
from softhca.verbs.numbers import power_of_two
from softhca.verbs.qp import QpCapacity, QpInit
from softhca.wire.opcodes import Service


@dataclass(frozen=True)
class WqeRing:
    start: int
    count: int
    stride: int
    max_sge: int

    def address(self, position: int) -> int:
        return self.start + position % self.count * self.stride

    @property
    def end(self) -> int:
        return self.start + self.count * self.stride


def stride_for(size: int) -> int:
    return max(power_of_two(size), 1 << WQE_SHIFT)


def round_count(count: int, is_memfree: bool) -> int:
    return power_of_two(count) if is_memfree else count


def largest_wqe(limits: DeviceLimits) -> int:
    return min(limits.max_desc_sz_sq, limits.max_desc_sz_rq or limits.max_desc_sz_sq)


def max_sges(limits: DeviceLimits) -> int:
    """How many scatter/gather elements fit any WQE. A datagram's WQE has the least room for them."""
    return min(
        limits.max_sg_sq, (largest_wqe(limits) - Control.SIZE - DatagramSegment.SIZE) // DataSegment.SIZE
    )


def size_qp(init: QpInit, limits: DeviceLimits, is_memfree: bool) -> tuple[WqeRing, WqeRing, QpCapacity]:
    """Returns the receive ring, the send ring after it, and what they can hold."""
    asked, largest = init.capacity, largest_wqe(limits)
    if init.special is not None:
        overhead = Control.SIZE + 2 * DataSegment.SIZE  # the packet's headers and its ICRC
    else:
        overhead = Control.SIZE + (DatagramSegment.SIZE if init.service is Service.UD else RemoteSegment.SIZE)
    check_inline_limit(asked.max_inline_data, largest - overhead - InlineSegment.SIZE)
    check_range("max_recv_wr", asked.max_recv_wr, 0, 1 << limits.log_max_qp_sz)  # even with an SRQ
    check_range("max_recv_sge", asked.max_recv_sge, 0, max_sges(limits))

    stride = stride_for(Control.SIZE + asked.max_recv_sge * DataSegment.SIZE)
    max_sge = min((min(stride, largest) - Control.SIZE) // DataSegment.SIZE, max_sges(limits))
    receive = WqeRing(0, round_count(asked.max_recv_wr, is_memfree), stride, max_sge)

    data = max(asked.max_send_sge * DataSegment.SIZE, asked.max_inline_data + InlineSegment.SIZE)
    if init.service is Service.RC:
        data = max(data, AtomicSegment.SIZE + DataSegment.SIZE)
    stride = stride_for(overhead + data)
    room = min(stride, largest) - overhead
    max_sge = min(room // DataSegment.SIZE, max_sges(limits))
    send = WqeRing(
        receive.end + -receive.end % stride, round_count(asked.max_send_wr, is_memfree), stride, max_sge
    )
    return (
        receive,
        send,
        QpCapacity(send.count, receive.count, send.max_sge, receive.max_sge, room - InlineSegment.SIZE),
    )
