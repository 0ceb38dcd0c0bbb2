"""RC on a bad wire, against a model that executes the same requests one after the other."""

import random
import sys
from collections import Counter

from bad_wire import CONSUMES_RECEIVE, OPCODES, psns, rates, seeds, spoil
from hypothesis import given, settings
from hypothesis import strategies as st
from rig import Rig, statuses

from softhca.host.hw_counters import hw_counters
from softhca.scheduler import MICROSECOND, SECOND
from softhca.transport.codes import QpState, SendFlags, Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.wire.opcodes import Service

SLOT = 4096
MAX_REQUESTS = 24
# Each request has its own slot in each area, apart from the atomics, which share one counter.
SOURCE, LANDING, COUNTER = 0, SLOT * MAX_REQUESTS, 2 * SLOT * MAX_REQUESTS
SIZE = COUNTER + 8

lengths = st.one_of(st.sampled_from([0, 1, 255, 256, 257, 512, SLOT]), st.integers(0, SLOT))
requests = st.lists(
    st.tuples(st.sampled_from(OPCODES), lengths, st.booleans()), min_size=1, max_size=MAX_REQUESTS
)


def post_receives(end, work, shortfall=0):
    for index, (opcode, length, _) in enumerate(work):
        if opcode in CONSUMES_RECEIVE:
            end.receive(max(length - shortfall, 1), LANDING + index * SLOT, wr_id=index)


def post_requests(end, work):
    for index, (opcode, length, fenced) in enumerate(work):
        own, theirs = SOURCE + index * SLOT, LANDING + index * SLOT
        if opcode is Op.RDMA_READ:
            own, theirs = theirs, own
        elif opcode is Op.ATOMIC_FETCH_AND_ADD:
            own, theirs = theirs, COUNTER
        flags = SendFlags.SIGNALED | (SendFlags.FENCE if fenced else 0)
        size = 8 if opcode is Op.ATOMIC_FETCH_AND_ADD else length
        end.post(opcode, size, own, theirs, wr_id=index, immediate=index, swap_add=1, flags=flags)


def prepare(adapter, service=Service.RC, **attributes):
    rig = Rig(adapter)
    a, b = rig.connect(service, size=SIZE, path_mtu=256, **attributes)
    a.fill(LANDING, seed=1)
    b.fill(LANDING, seed=2)
    return rig, a, b


def check_effects(a, b, work, done):
    """The first `done` requests have had exactly their effect. Returns how many were atomics."""
    added = 0
    for index, (opcode, length, _) in enumerate(work[:done]):
        source, target = (b, a) if opcode is Op.RDMA_READ else (a, b)
        expected = source.read(length, SOURCE + index * SLOT)
        if opcode is Op.ATOMIC_FETCH_AND_ADD:
            target, expected = a, added.to_bytes(8, sys.byteorder)
            added += 1
        assert target.read(SLOT, LANDING + index * SLOT) == expected.ljust(SLOT, b"\0"), index
    return added


def check_outcome(a, b, work):
    sent, received = a.sent(60 * SECOND), b.received()
    assert [completion.wr_id for completion in sent] == list(range(len(work)))
    done = statuses(sent).count(Status.SUCCESS)
    failures = [Status.RETRY_EXC_ERR] + [Status.WR_FLUSH_ERR] * len(work)
    assert statuses(sent) == ([Status.SUCCESS] * done + failures)[: len(work)]
    assert (a.state, b.state) == (QpState.RTS if done == len(work) else QpState.ERR, QpState.RTS)

    messages = [
        (index, length) for index, (opcode, length, _) in enumerate(work) if opcode in CONSUMES_RECEIVE
    ]
    assert [(got.wr_id, got.byte_len) for got in received] == messages[: len(received)]
    assert len(received) >= sum(index < done for index, _ in messages)
    assert all(got.immediate == got.wr_id for got in received if work[got.wr_id][0] is not Op.SEND)
    atomics = sum(opcode is Op.ATOMIC_FETCH_AND_ADD for opcode, _, _ in work)
    assert check_effects(a, b, work, done) <= int.from_bytes(b.read(8, COUNTER), sys.byteorder) <= atomics
    return done == len(work)


@settings(max_examples=250)
@given(
    work=requests, psn=psns, seed=seeds, loss=rates, duplication=rates, reordering=rates, late=st.booleans()
)
def test_rc_delivers_every_message_once_in_order_and_intact(
    adapter, work, psn, seed, loss, duplication, reordering, late
):
    rig, a, b = prepare(adapter, psn=psn)
    spoil(rig, seed, loss, duplication, reordering)
    post_requests(a, work)
    if late:  # so that RNR NAKs are lost and repeated too
        rig.run(3000 * MICROSECOND)
    post_receives(b, work)
    delivered = check_outcome(a, b, work)
    assert delivered or loss + reordering > 0.1


def test_under_heavy_loss_rc_delivers_or_ends_in_a_retry_error(adapter):
    outcomes = Counter()
    for seed in range(60):
        chance = random.Random(seed)
        work = [(chance.choice(OPCODES), chance.randrange(SLOT), False) for _ in range(6)]
        rig, a, b = prepare(adapter, psn=0xFFFFF0, retry_cnt=3)
        spoil(rig, seed, loss=0.25, duplication=0.1, reordering=0.1)
        post_receives(b, work)
        post_requests(a, work)
        outcomes[check_outcome(a, b, work)] += 1
    assert outcomes[True] > 5
    assert outcomes[False] > 5


@settings(max_examples=100)
@given(work=requests, psn=psns, seed=seeds, shortfall=st.sampled_from([0, 0, 700]), unreliable=st.booleans())
def test_any_split_of_bursts_gives_the_same_memory_completions_and_counters(
    adapter, work, psn, seed, shortfall, unreliable
):
    if unreliable:
        work = [request for request in work if request[0] in (*CONSUMES_RECEIVE, Op.RDMA_WRITE)]

    def outcome(is_split):
        rig, a, b = prepare(adapter, Service.UC if unreliable else Service.RC, psn=psn)
        if is_split:
            spoil(rig, seed)
        post_receives(b, work, shortfall)
        post_requests(a, work)
        completions = [(done.wr_id, done.status, done.byte_len) for done in a.sent(SECOND) + b.received()]
        ports = [port for link in rig.subnet.links for port in (link.near, link.far)]
        names = ("xmit_data", "rcv_data", "xmit_packets", "rcv_packets")
        return (
            a.read(),
            b.read(),
            completions,
            [getattr(port.counters, name) for port in ports for name in names],
            [hw_counters(end.device, 1) for end in (a, b)],
        )

    assert outcome(is_split=True) == outcome(is_split=False)
