"""Senders whose peer has no flow control, on the virtual clock."""

from collections import Counter, deque

import pytest
from bad_wire import rates, seeds, spoil
from hypothesis import given, settings
from hypothesis import strategies as st
from rig import Rig, statuses

from softhca.fabric.pacing import PACKETS_PER_TICK, TICK
from softhca.scheduler import MICROSECOND, MILLISECOND, SECOND, Timer
from softhca.transport.codes import Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.transport.congestion_window import FIRST_WINDOW
from softhca.wire.opcodes import Operation, Service

SIZE = 1 << 20
MTU = 1024
LONG_TIMEOUT = 18  # about a second, as UCX has it
BOTH_WAYS = pytest.mark.parametrize("opcode", [Op.RDMA_WRITE, Op.RDMA_READ], ids=["write", "read"])


def paced(adapter="soft", service=Service.RC, size=SIZE, **attributes):
    rig = Rig(adapter)
    ends = rig.end(0, service, size=size), rig.end(1, service, size=size)
    for end, peer in (ends, ends[::-1]):
        end.connect(peer, **{"timeout": LONG_TIMEOUT} | attributes)
        end.port.egress.pace(peer.port.lid, rig.scheduler)
    return rig, *ends


class Socket:
    """A buffer for so many packets, from which a receiver takes ten in each period."""

    def __init__(self, rig, room, period=100 * MICROSECOND):
        self.room, self.period = room, period
        self.packets, self.dropped = deque(), 0
        self.timer = Timer(rig.scheduler, self.deliver)
        rig.wire.tamper = self.add

    def add(self, burst, destination):
        if not burst.length:
            destination.arrive(burst)
            return
        kept = burst.packets()[: self.room - len(self.packets)]
        self.dropped += burst.count - len(kept)
        self.packets += [(packet, destination) for packet in kept]
        if not self.timer.is_running():
            self.timer.start(self.period)

    def deliver(self):
        for _ in range(min(len(self.packets), 10)):
            packet, destination = self.packets.popleft()
            destination.arrive(packet)
        if self.packets:
            self.timer.start(self.period)


@BOTH_WAYS
@pytest.mark.parametrize(("room", "share"), [(16, 0.7), (40, 0.7), (400, 0.7), (4000, 0.95)])
def test_a_transfer_keeps_a_socket_of_any_size_busy(opcode, room, share):
    rig, a, b = paced()
    socket = Socket(rig, room)
    source, target = (a, b) if opcode is Op.RDMA_WRITE else (b, a)
    data, messages = source.fill(SIZE), 8
    for _ in range(messages):
        a.post(opcode, SIZE)
    packets = messages * SIZE // MTU
    assert statuses(a.sent(round(packets / 10 * socket.period / share))) == [Status.SUCCESS] * messages
    assert target.read() == data
    assert socket.dropped < packets / 10


@BOTH_WAYS
def test_a_fast_peer_gets_a_window_that_fills_a_long_link(opcode):
    rig, a, _ = paced()
    rig.wire.near.egress.set_delay(10 * MILLISECOND, rig.scheduler)
    for _ in range(20):
        a.post(opcode, SIZE)
    assert len(a.sent(30 * 10 * MILLISECOND)) == 20
    assert a.port.counters.retries == 0


def test_a_silent_peer_gets_one_window_and_then_the_usual_error():
    rig, a, _ = paced(timeout=14)
    counts = []
    rig.wire.tamper = lambda burst, destination: counts.append(burst.count)
    a.post(Op.RDMA_WRITE, SIZE)
    rig.run(10 * MILLISECOND)
    assert sum(counts) == FIRST_WINDOW
    assert (a.sent(SECOND // 2), statuses(a.sent(SECOND // 10))) == ([], [Status.RETRY_EXC_ERR])
    assert sum(counts) < 3 * FIRST_WINDOW


@pytest.mark.parametrize("lost", ["RC_SEND_ONLY", "RC_ACKNOWLEDGE"])
def test_a_lost_last_packet_costs_neither_a_timeout_nor_a_retry(lost):
    rig, a, b = paced(retry_cnt=0)
    rig.wire.drop_next(lost, 2)
    b.receive(8)
    a.post(Op.SEND, 8)
    assert statuses(a.sent(100 * MILLISECOND) + b.received()) == [Status.SUCCESS] * 2


def test_a_slow_peer_is_not_asked_again_for_long():
    rig, a, _ = paced()
    rig.wire.near.egress.set_delay(200 * MILLISECOND, rig.scheduler)
    assert {a.do(Op.RDMA_WRITE, 8).status for _ in range(3)} == {Status.SUCCESS}
    before = a.port.counters.retries
    assert {a.do(Op.RDMA_WRITE, 8).status for _ in range(10)} == {Status.SUCCESS}
    assert a.port.counters.retries == before


requests = st.tuples(
    st.sampled_from([Op.RDMA_WRITE, Op.RDMA_READ, Op.ATOMIC_FETCH_AND_ADD]), st.integers(0, 60_000)
)


@settings(max_examples=60)
@given(st.lists(requests, min_size=1, max_size=8), st.sampled_from([1, 4]), seeds, rates, rates, rates)
def test_data_and_the_limit_on_reads_survive_a_bad_wire(work, depth, seed, loss, duplication, reordering):
    """Each request has its own slot of memory. The atomics share the last word."""
    slot, word = 1 << 16, SIZE - 8
    rig, a, b = paced(max_qp_rd_atomic=depth, max_dest_rd_atomic=depth)
    expected = []
    spoil(rig, seed, loss, duplication, reordering)
    for index, (opcode, length) in enumerate(work):
        at = index * slot
        if opcode is Op.ATOMIC_FETCH_AND_ADD:
            a.post(opcode, 8, at, word, swap_add=1)
        else:
            source, target = (a, b) if opcode is Op.RDMA_WRITE else (b, a)
            expected.append((target, at, source.fill(length, at, seed=index)))
            a.post(opcode, length, at, at)
    assert statuses(a.sent(60 * SECOND)) == [Status.SUCCESS] * len(work)
    assert all(target.read(len(data), at) == data for target, at, data in expected)
    assert b.read(8, word)[0] == len(work) - len(expected)


def test_a_repeated_read_stays_within_the_piece_that_it_repeats():
    rig, a, _ = paced()
    rig.wire.drop_next("RC_RDMA_READ_RESPONSE_MIDDLE", 5)
    assert a.do(Op.RDMA_READ, SIZE).status is Status.SUCCESS
    asked = [one for one in rig.wire.packets if one.head.operation is Operation.RDMA_READ]
    pieces = {(one.psn, one.psn + one.dma_length // MTU) for one in asked}
    assert len(asked) > len({end for _, end in pieces}) > 4
    assert not any(start < end < other_end for start, other_end in pieces for _, end in pieces)


def test_an_unreliable_message_leaves_a_few_packets_at_a_time():
    rig, a, b = paced(service=Service.UC)
    data, ticks = a.fill(SIZE), Counter()

    def count(burst, destination):
        ticks[rig.scheduler.now // TICK] += burst.count
        destination.arrive(burst)

    rig.wire.tamper = count
    assert (a.do(Op.RDMA_WRITE, SIZE).status, b.read()) == (Status.SUCCESS, data)
    assert (max(ticks.values()), ticks.total()) == (PACKETS_PER_TICK, SIZE // MTU)


@BOTH_WAYS
def test_nothing_is_sent_while_the_way_out_is_full(opcode):
    rig, a, b = paced()
    pacer = (a if opcode is Op.RDMA_WRITE else b).port.egress.pacer
    pacer.set_stopped(True)
    a.post(opcode, SIZE)
    rig.run(10 * MILLISECOND)
    assert not any(packet.length for packet in rig.wire.packets)
    pacer.set_stopped(False)
    assert statuses(a.sent()) == [Status.SUCCESS]
