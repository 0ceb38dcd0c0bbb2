"""Posting and polling for kernel users: code inside the daemon that uses verbs, as a kernel module would.

For a program, the rxe provider writes each request into a ring and reads each completion from one, and the
shim counts the free slots. These functions do the same steps in the same formats. So the adapter has one kind
of queue, and a test that calls `post_send` from Python takes the path that a program takes.
"""

from __future__ import annotations

from collections.abc import Sequence
from errno import ENOMEM
from typing import Final

from softhca.adapters.soft.abi import (
    CompletionEntry,
    QpSlots,
    Receipt,
    ReceiveEntry,
    ReceiveSlots,
    RingHeader,
    SendEntry,
    SgeEntry,
)
from softhca.adapters.soft.rings import ReceiveRing, Ring, SendRing
from softhca.adapters.soft.slots import CountedQueues
from softhca.native import U64, Buffer
from softhca.transport.codes import CompletionFlags, CompletionOpcode, SendFlags, Status, WorkOpcode
from softhca.transport.work import WORK_KINDS, Binding, Completion, WorkKind
from softhca.verbs.errors import VerbError, check_range, invalid
from softhca.verbs.requests import ReceiveRequest, Segment, SendRequest
from softhca.wire.opcodes import Operation

STATUSES: Final[dict[int, Status]] = {status.value: status for status in Status}
OPCODES: Final[dict[int, CompletionOpcode]] = {opcode.value: opcode for opcode in CompletionOpcode}


def post_send(queue: SendRing, request: SendRequest, ah_number: int) -> None:
    """`ah_number` names the address handle of a datagram."""
    memory = queue.ring.memory
    producer = memory.get(0, RingHeader.producer)
    following = (producer + 1) & queue.ring.mask
    if following == memory.get(0, RingHeader.consumer):
        raise VerbError(ENOMEM, f"the send queue is full, with {queue.depth} requests")
    at = queue.ring.slot(producer)
    memory.clear(at, SendEntry.SIZE)
    memory.put(at, SendEntry.wr_id, request.wr_id)
    memory.put(at, SendEntry.opcode, request.opcode)
    write_operands(queue, at, request, ah_number)
    write_payload(queue, at, request)
    memory.put(0, RingHeader.producer, following)


def write_operands(queue: SendRing, at: int, request: SendRequest, ah_number: int) -> None:
    memory = queue.ring.memory
    kind: WorkKind = WORK_KINDS[request.opcode]
    if kind.opcode is WorkOpcode.LOCAL_INV or kind.opcode is WorkOpcode.SEND_WITH_INV:
        memory.put(at, SendEntry.invalidate_rkey, request.invalidate_rkey)
    else:
        memory.put(at, SendEntry.immediate, request.immediate)
    if kind.operation is Operation.SEND:
        memory.put(at, SendEntry.ah_num, ah_number)
        memory.put(at, SendEntry.remote_qpn, request.remote_qpn)
        memory.put(at, SendEntry.remote_qkey, request.qkey)
        memory.put(at, SendEntry.pkey_index, request.pkey_index)
    elif request.binding is not None:
        write_binding(memory, at, request.binding)
    else:
        memory.put(at, SendEntry.remote_address, request.remote_address)
        memory.put(at, SendEntry.atomic_rkey if kind.is_atomic else SendEntry.rdma_rkey, request.rkey)
    if kind.opcode is WorkOpcode.ATOMIC_FETCH_AND_ADD:
        memory.put(at, SendEntry.compare_add, request.swap_add)
    elif kind.opcode is WorkOpcode.ATOMIC_CMP_AND_SWP:
        memory.put(at, SendEntry.compare_add, request.compare)
        memory.put(at, SendEntry.swap, request.swap_add)


def write_binding(memory: Buffer, at: int, binding: Binding) -> None:
    memory.put(at, SendEntry.window_rkey, binding.rkey)
    memory.put(at, SendEntry.window_new_rkey, binding.new_rkey)
    memory.put(at, SendEntry.window_lkey, binding.lkey)
    memory.put(at, SendEntry.window_address, binding.address)
    memory.put(at, SendEntry.window_length, binding.length)
    memory.put(at, SendEntry.window_access, binding.access)


def write_payload(queue: SendRing, at: int, request: SendRequest) -> None:
    memory = queue.ring.memory
    flags: int = request.flags
    inline = request.inline
    if inline is None:
        segments = request.segments
        length = write_sges(memory, at + SendEntry.SIZE, segments, queue.max_sge)
        memory.put(at, SendEntry.num_sge, len(segments))
    else:
        length = len(inline)
        check_range("the inline length", length, 0, queue.max_inline)
        memory.write(at + SendEntry.SIZE, inline)
        flags |= SendFlags.INLINE
    memory.put(at, SendEntry.length, length)
    memory.put(at, SendEntry.flags, flags)


def write_sges(memory: Buffer, at: int, segments: Sequence[Segment], max_sge: int) -> int:
    """Writes a scatter or gather list, and returns the number of bytes that it covers."""
    address: U64
    length: int
    lkey: int
    if len(segments) > max_sge:
        raise invalid(f"num_sge is {len(segments)}, expected 0 to {max_sge}")
    total: int = 0
    for address, length, lkey in segments:
        memory.put(at, SgeEntry.address, address)
        memory.put(at, SgeEntry.length, length)
        memory.put(at, SgeEntry.lkey, lkey)
        at += SgeEntry.SIZE
        total += length
    return total


def post_receive(queue: ReceiveRing, slots: Buffer, request: ReceiveRequest) -> None:
    """`slots` holds the queue's `ReceiveSlots`."""
    taken = slots.get(0, ReceiveSlots.taken)
    if taken >= slots.get(0, ReceiveSlots.allowed):
        raise VerbError(ENOMEM, f"the receive queue is full, with {queue.depth} requests")
    memory = queue.ring.memory
    producer = memory.get(0, RingHeader.producer)
    at = queue.ring.slot(producer)
    segments = request.segments
    write_sges(memory, at + ReceiveEntry.SIZE, segments, queue.max_sge)
    memory.put(at, ReceiveEntry.num_sge, len(segments))
    memory.put(at, ReceiveEntry.wr_id, request.wr_id)
    memory.put(0, RingHeader.producer, (producer + 1) & queue.ring.mask)
    slots.put(0, ReceiveSlots.taken, taken + 1)


def poll(ring: Ring, qps: dict[int, CountedQueues], count: int) -> list[Completion]:
    """Takes up to `count` completions. It drops those of a QP that has been reset or destroyed since."""
    completions: list[Completion] = []
    memory = ring.memory
    consumer = memory.get(0, RingHeader.consumer)
    producer = memory.get(0, RingHeader.producer)
    while consumer != producer and len(completions) < count:
        at = ring.slot(consumer)
        queues: CountedQueues | None = qps.get(memory.get(at, Receipt.qp_handle))
        if queues is not None and queues.slots.get(0, QpSlots.generation) == memory.get(
            at, Receipt.generation
        ):
            free_slots(queues, memory, at)
            completions.append(read_completion(memory, at))
        consumer = (consumer + 1) & ring.mask
    memory.put(0, RingHeader.consumer, consumer)
    return completions


def free_slots(queues: CountedQueues, memory: Buffer, at: int) -> None:
    if memory.get(at, Receipt.is_send):
        queues.send_ring.set_limit(memory.get(at, Receipt.sends_finished))
    else:
        queues.slots.put(0, QpSlots.receives_polled, queues.slots.get(0, QpSlots.receives_polled) + 1)
        queues.receive_slots.put(0, ReceiveSlots.taken, queues.receive_slots.get(0, ReceiveSlots.taken) - 1)


def read_completion(memory: Buffer, at: int) -> Completion:
    completion = Completion()
    completion.wr_id = memory.get64(at, CompletionEntry.wr_id)
    completion.status = STATUSES[memory.get(at, CompletionEntry.status)]
    completion.qpn = memory.get(at, CompletionEntry.qpn)
    completion.port = memory.get(at, CompletionEntry.port)
    if completion.status is not Status.SUCCESS:
        completion.hide_undefined()
        return completion
    completion.opcode = OPCODES[memory.get(at, CompletionEntry.opcode)]
    completion.byte_len = memory.get(at, CompletionEntry.byte_len)
    completion.flags = memory.get(at, Receipt.flags)
    if completion.flags & CompletionFlags.WITH_INV:
        completion.invalidated_rkey = memory.get(at, CompletionEntry.invalidated_rkey)
    else:
        completion.immediate = memory.get(at, CompletionEntry.immediate)
    completion.source_qp = memory.get(at, CompletionEntry.source_qp)
    completion.pkey_index = memory.get(at, CompletionEntry.pkey_index)
    completion.slid = memory.get(at, CompletionEntry.slid)
    completion.sl = memory.get(at, CompletionEntry.sl)
    completion.dlid_path_bits = memory.get(at, CompletionEntry.dlid_path_bits)
    return completion
