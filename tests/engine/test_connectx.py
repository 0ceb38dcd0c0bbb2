"""The ConnectX's queues, with WQEs that are written by hand, as UCX and other users of mlx5dv write them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rig import BASE, QKEY, Rig, join, noise, statuses

from softhca.adapters.connectx.formats import (
    ALWAYS_COMPLETE,
    BLOCK_SIZE,
    UNIT,
    CompactAv,
    ControlSegment,
    Cqe64,
    CqeKind,
    CqRecord,
    ExtendedAv,
    InlineHeader,
    Mlx5Opcode,
    PointerSegment,
    QueueRecord,
    RemoteAddressSegment,
)
from softhca.scheduler import MICROSECOND, MILLISECOND
from softhca.transport.codes import QpState, Status, WorkOpcode
from softhca.verbs.attributes import CqFlags
from softhca.verbs.qp import QpInit
from softhca.wire.headers import Grh
from softhca.wire.opcodes import Service


@pytest.fixture
def adapter():
    return "connectx"


def inline(data):
    segment = bytes(InlineHeader(is_inline=1, length=len(data))) + data
    return segment + bytes(-len(segment) % UNIT)


def pointer(end, length, offset=0):
    return PointerSegment(length=length, lkey=end.mr.lkey, address=BASE + offset)


def remote(end, offset=0):
    return RemoteAddressSegment(address=BASE + offset, rkey=end.mr.rkey)


def post(end, opcode, *segments, units=None, counted=None):
    """Writes a WQE and rings. Returns the counter of its first block."""
    queue, body = end.qp.queues.send_queue, b"".join(map(bytes, segments))
    units = 1 + len(body) // UNIT if units is None else units
    wqe = bytes(ControlSegment(opcode=opcode, units=units, completion=ALWAYS_COMPLETE)) + body
    first = counter = queue.record.buffer.get(0, QueueRecord.send_blocks)
    for start in range(0, len(wqe), BLOCK_SIZE):
        at = queue.offset + counter % queue.blocks * BLOCK_SIZE
        queue.memory.buffer.write(at, wqe[start : start + BLOCK_SIZE])
        counter += 1
    queue.record.buffer.put(0, QueueRecord.send_blocks, counter if counted is None else counted)
    end.qp.engine.ring_send_doorbell()
    end.rig.run()
    return first


def newest(cq):
    """Returns the newest CQE, and reports everything as polled."""
    ring = cq.queue
    ring.record.buffer.put(0, CqRecord.consumer, ring.producer)
    return Cqe64.at(ring.memory.buffer, (ring.producer - 1) % ring.size * Cqe64.SIZE)


def skip_to(end, counter):
    queue = end.qp.queues.send_queue
    queue.counter = counter
    queue.record.buffer.put(0, QueueRecord.send_blocks, counter)


@given(st.integers(0xFFF0, 0xFFFF), st.lists(st.tuples(st.booleans(), st.integers(1, 100)), max_size=8))
def test_any_mix_of_inline_data_and_pointers_arrives_also_around_the_end_of_the_ring(counter, parts):
    a, b = Rig("connectx").connect()
    source = a.fill(1000)
    skip_to(a, counter)
    segments, expected = [], b""
    for index, (is_inline, length) in enumerate(parts):
        data = noise(length, index + 1) if is_inline else source[index : index + length]
        segments.append(inline(data) if is_inline else pointer(a, length, index))
        expected += data
    for _ in range(2):
        b.memory.clear(0, 1000)
        first = post(a, Mlx5Opcode.RDMA_WRITE, remote(b), *segments)
        cqe = newest(a.send_cq)
        assert (cqe.kind, cqe.wqe_counter, cqe.wqe_opcode) == (CqeKind.SEND, first, Mlx5Opcode.RDMA_WRITE)
        assert b.read(len(expected) + 1) == expected + b"\0"


def test_the_ownership_bit_changes_with_each_pass_through_the_cq(rig):
    a, b = rig.end(0, cq_size=3), rig.end(1)
    join(a, b)
    owners = []
    for _ in range(10):
        post(a, Mlx5Opcode.NOP)
        owners.append(newest(a.send_cq).owner)
    assert owners == [0] * 4 + [1] * 4 + [0] * 2
    assert rig.wire.packets == []


def test_a_compact_address_vector_leaves_more_room_for_data(rig):
    a, b = rig.connect(Service.UD)
    b.receive(100)
    post(a, Mlx5Opcode.SEND, CompactAv(qkey=QKEY, remote_qpn=b.qp.number, dlid=b.port.lid), inline(b"hello"))
    assert statuses(b.received()) == [Status.SUCCESS]
    assert b.read(5, Grh.SIZE) == b"hello"


@pytest.mark.parametrize(
    ("opcode", "body", "options", "syndromes", "reason"),
    [
        (0x0E, b"", {}, (0x02, 0x68), "opcode 0xe is not supported"),
        (Mlx5Opcode.SEND, b"", {"units": 0}, (0x02, 0x68), "a size of 0 bytes"),
        (
            Mlx5Opcode.SEND,
            b"",
            {"units": 5},
            (0x02, 0x68),
            "a size of 80 bytes, expected 16 to the 64 posted",
        ),
        (Mlx5Opcode.SEND, b"", {"counted": 40000}, (0x02, 0x68), "counts 40000 new blocks"),
        (Mlx5Opcode.RDMA_READ, b"", {}, (0x02, 0x68), "its remote address ends at byte 32"),
        (Mlx5Opcode.ATOMIC_FETCH_AND_ADD, bytes(16), {}, (0x02, 0x68), "ends at byte 48"),
        (Mlx5Opcode.SEND, inline(bytes(20)), {"units": 2}, (0x02, 0x68), "its inline data ends at byte 40"),
        (Mlx5Opcode.UMR, bytes(16), {}, (0x02, 0x68), "UMR"),
        (
            Mlx5Opcode.SEND,
            PointerSegment(),
            {},
            (0x01, 0xD7),
            "the length 0, which on this adapter stands for",
        ),
        (Mlx5Opcode.SEND, PointerSegment(length=(1 << 30) + 1), {}, (0x01, 0xD7), "max_msg_sz of 1 GiB"),
        (Mlx5Opcode.SEND, PointerSegment(length=8, lkey=5), {}, (0x04, 0x51), "is not registered"),
        (Mlx5Opcode.RDMA_WRITE, bytes(16) + inline(b"x"), {}, (0x13, 0x88), "is not registered"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_wqe_gets_the_cards_syndromes_and_a_reason(rig, opcode, body, options, syndromes, reason):
    a, _ = rig.connect()
    post(a, opcode, body, **options)
    cqe = Cqe64.at(a.send_cq.queue.memory.buffer)
    assert (cqe.kind, cqe.wqe_counter, cqe.qpn) == (CqeKind.SEND_ERROR, 0, a.qp.number)
    assert (cqe.syndrome, cqe.vendor_syndrome) == syndromes
    assert rig.explained("(WQE 0)", reason)
    assert a.state is QpState.ERR


def test_an_address_vector_is_checked_when_it_is_used(rig):
    a, b = rig.connect(Service.UD)
    post(a, Mlx5Opcode.SEND, ExtendedAv(is_extended=1, dlid=b.port.lid, has_grh=1, sgid_index=200))
    assert newest(a.send_cq).kind == CqeKind.SEND_ERROR
    assert rig.explained("its address vector is wrong", "200")


def test_a_completion_has_the_time_of_the_clock(rig):
    a, _ = rig.connect()
    rig.run(7 * MILLISECOND)
    before = rig.scheduler.now
    post(a, Mlx5Opcode.NOP)
    assert before <= newest(a.send_cq).timestamp <= rig.scheduler.now


def test_a_cq_that_ignores_overruns_needs_no_consumer_index(rig):
    a, b = rig.end(0), rig.end(1)
    a.send_cq = a.device.create_cq(3, flags=CqFlags.IGNORE_OVERRUN)
    a.qp = a.device.create_qp(a.pd, QpInit(Service.RC, a.send_cq, a.recv_cq))
    join(a, b)
    counters = [post(a, Mlx5Opcode.NOP) for _ in range(10)]
    assert (a.state, newest(a.send_cq).wqe_counter) == (QpState.RTS, counters[-1])


def test_each_change_of_the_arming_word_asks_for_one_event(rig):
    """The first word is 0, like the memory that it is stored to."""
    a, _ = rig.connect()
    events, record = [], CqRecord.at(a.send_cq.queue.record.buffer)
    a.send_cq.on_completion = lambda: events.append(a.send_cq.queue.producer)
    record.arming = 0
    for _ in range(2):
        post(a, Mlx5Opcode.NOP)
    record.sequence, record.consumer_when_armed, record.solicited_only = 1, 2, 1
    post(a, Mlx5Opcode.NOP)
    assert events == [1]
    record.solicited_only = 0
    a.send_cq.queue.check_arming()
    assert events == [1, 3]


def test_moderation_holds_an_event_back_for_a_count_or_a_time(rig):
    a, _ = rig.connect()
    events = []
    a.send_cq.on_completion = lambda: events.append(a.send_cq.queue.producer)
    a.send_cq.moderate(count=3, period=500)
    for sends, before_the_period in ((4, [3]), (1, [3])):
        a.send_cq.request_notification()
        for _ in range(sends):
            a.post(WorkOpcode.RDMA_WRITE, 8)
        assert len(a.sent(400 * MICROSECOND)) == sends
        assert events == before_the_period
    rig.run(200 * MICROSECOND)
    assert events == [3, 5]
