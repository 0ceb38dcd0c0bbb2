"""Awkward adapters on the virtual clock: they keep every promise, and a seed repeats their choices."""

import pytest
from bad_wire import OPCODES, rates, seeds, spoil
from hypothesis import given, settings
from hypothesis import strategies as st
from rig import EVERYTHING, Rig, statuses

from softhca.api.awkward_kinds import AWKWARD_KINDS, AwkwardKind
from softhca.api.options import Options
from softhca.awkward.adapter import make_awkward
from softhca.scheduler import MICROSECOND, MILLISECOND, SECOND
from softhca.support.errors import FabricError
from softhca.transport.codes import Access, Event, QpState, SendFlags, Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.verbs.errors import VerbError
from softhca.wire.headers import GSI_QPN
from softhca.wire.opcodes import Service

SLOT, SLOTS = 4096, 16
STEP = 50 * MICROSECOND
RELAXED = EVERYTHING | Access.RELAXED_ORDERING
ALL_THAT_COMBINE = set(AwkwardKind) - {AwkwardKind.UNORDERED_CQS}  # That one replaces late-completions.
on_direct_adapters = pytest.mark.parametrize("adapter", ["soft", "connectx"])


def connect(adapter, kinds, seed=1, **attributes):
    """The second end's region is relaxed, and it keeps an ordered one of the same memory in `ordered`."""
    rig = Rig(adapter)
    for device, one in zip(rig.devices, rig.subnet.adapters, strict=True):
        make_awkward(device, one, kinds, seed)
    a, b = rig.connect(size=2 * SLOT * SLOTS, **attributes)
    for end in (a, b):
        for cq in (end.send_cq, end.recv_cq):
            end.device.hca.resources.adopt_program_cq(cq.queue)
    b.ordered, b.mr = b.mr, b.register(RELAXED)
    return rig, a, b


@on_direct_adapters
@settings(max_examples=40)
@given(
    work=st.lists(st.tuples(st.sampled_from(OPCODES), st.integers(1, SLOT), st.booleans()), max_size=SLOTS),
    seed=seeds,
    loss=rates,
)
def test_data_is_in_place_when_a_completion_or_a_later_ordered_write_shows(adapter, work, seed, loss):
    rig, a, b = connect(adapter, AwkwardKind, seed, path_mtu=256)
    spoil(rig, seed, loss / 2, loss)
    a.fill(SLOT * SLOTS, seed=1)
    b.fill(SLOT * SLOTS, seed=2)
    for index, (opcode, length, is_ordered) in enumerate(work):
        source, landing, mr = index * SLOT, (SLOTS + index) * SLOT, b.ordered if is_ordered else b.mr
        if opcode in (Op.SEND, Op.SEND_WITH_IMM, Op.RDMA_WRITE_WITH_IMM):
            b.receive(length, landing, wr_id=index, lkey=mr.lkey)
        own, theirs = (
            (landing, source) if opcode in (Op.RDMA_READ, Op.ATOMIC_FETCH_AND_ADD) else (source, landing)
        )
        size = 8 if opcode is Op.ATOMIC_FETCH_AND_ADD else length
        a.post(opcode, size, own, theirs, wr_id=index, rkey=mr.rkey, flags=SendFlags.SIGNALED)

    def is_done(index):
        opcode, length, _ = work[index]
        origin, target = (b, a) if opcode in (Op.RDMA_READ, Op.ATOMIC_FETCH_AND_ADD) else (a, b)
        size = 8 if opcode is Op.ATOMIC_FETCH_AND_ADD else length
        return target.read(size, (SLOTS + index) * SLOT) == origin.read(size, index * SLOT)

    writes = [
        index for index, one in enumerate(work) if one[0] not in (Op.RDMA_READ, Op.ATOMIC_FETCH_AND_ADD)
    ]
    sent = []
    while len(sent) < len(work):
        assert rig.scheduler.now < 10 * SECOND
        sent += a.sent(STEP)
        assert all(one.status is Status.SUCCESS and is_done(one.wr_id) for one in sent)
        shown = [one.wr_id for one in b.recv_cq.poll(SLOTS)]
        shown += [index for index in writes if work[index][2] and work[index][1] > 8 and is_done(index)]
        assert all(is_done(index) for index in writes if index <= max(shown, default=-1))
    assert [one.wr_id for one in sent] == list(range(len(work)))


def start_a_relaxed_send(adapter):
    rig, a, b = connect(adapter, {AwkwardKind.RELAXED_ORDERING})
    data = a.fill(SLOT)
    b.receive(SLOT)
    a.post(Op.SEND, SLOT, flags=SendFlags.SIGNALED)
    rig.run(STEP)
    assert b.read(SLOT) != data
    assert b.read(8, SLOT - 8) == data[-8:]
    return rig, a, b, data


@on_direct_adapters
def test_a_region_gets_its_late_pieces_before_it_is_deregistered(adapter):
    _, a, b, data = start_a_relaxed_send(adapter)
    b.mr.destroy()
    assert b.read(SLOT) == data
    assert statuses(a.sent(SECOND)) == statuses(b.received()) == [Status.SUCCESS]


@on_direct_adapters
@pytest.mark.parametrize("state", [QpState.ERR, QpState.RESET])
def test_no_late_piece_is_written_after_its_qp_has_stopped(adapter, state):
    rig, _, b, _ = start_a_relaxed_send(adapter)
    b.modify(state=state)
    b.memory.clear(0, SLOT)
    b.mr.destroy()
    rig.run(SECOND)
    assert b.is_untouched()


@on_direct_adapters
def test_a_pause_is_shorter_than_a_short_ack_timeout(adapter):
    _, a, _ = connect(adapter, {AwkwardKind.OVERTAKING_WRITES}, timeout=4, retry_cnt=0)
    assert a.do(Op.RDMA_READ, SLOT).status is Status.SUCCESS


@on_direct_adapters
def test_late_completions_come_before_the_event_that_follows_them(adapter):
    rig, a, _ = connect(adapter, {AwkwardKind.LATE_COMPLETIONS})
    seen = []
    a.qp.on_event = lambda event: seen.append((event, len(a.send_cq.poll(SLOTS))))
    a.post(Op.RDMA_WRITE, 1, flags=SendFlags.SIGNALED)
    assert a.sent(STEP) == []
    a.modify(state=QpState.SQD, en_sqd_async_notify=True)
    rig.run()
    assert seen == [(Event.SQ_DRAINED, 1)]


@on_direct_adapters
def test_late_completions_come_before_a_later_management_datagram(adapter):
    rig, a, _ = connect(adapter, {AwkwardKind.LATE_COMPLETIONS})
    sender = rig.end(1, Service.UD)
    sender.connect(a)
    a.post(Op.RDMA_WRITE, 1, flags=SendFlags.SIGNALED)
    rig.run(MICROSECOND)
    assert a.send_cq.poll(SLOTS) == []
    sender.post(Op.SEND, 1, remote_qpn=GSI_QPN)
    assert statuses(a.sent(MICROSECOND)) == [Status.SUCCESS]


@on_direct_adapters
def test_a_cq_cannot_shrink_below_its_late_completions(adapter):
    _, a, _ = connect(adapter, {AwkwardKind.LATE_COMPLETIONS})
    for _ in range(3):
        a.post(Op.RDMA_WRITE, 1, flags=SendFlags.SIGNALED)
    assert a.sent(STEP) == []
    with pytest.raises(VerbError):
        a.send_cq.resize(1)
    assert statuses(a.sent()) == [Status.SUCCESS] * 3


@on_direct_adapters
def test_a_clump_that_overruns_its_cq_ends_the_qp(adapter):
    rig, a, _ = connect(adapter, {AwkwardKind.LATE_COMPLETIONS})
    a.send_cq.resize(1)
    for _ in range(3):
        a.post(Op.RDMA_WRITE, 1, flags=SendFlags.SIGNALED)
    rig.run(2 * MILLISECOND)
    assert (a.events, a.state) == ([Event.CQ_ERR, Event.QP_FATAL], QpState.ERR)


def history(kinds, seed):
    """What a program can see of each kind's choices, when it does the same at the same times."""
    rig, a, b = connect("soft", kinds, seed)
    seen = {kind: [] for kind in AwkwardKind}
    seen[AwkwardKind.LARGE_NUMBERS] = [a.qp.number, b.mr.rkey]
    events = []
    a.send_cq.on_completion = lambda: events.append(rig.scheduler.now)
    a.fill(SLOT)
    b.fill(SLOT, SLOT)

    def steps_until(probe):
        return next(count for count in range(1000) if rig.run(STEP) or probe())

    for _ in range(SLOTS):
        a.post(Op.RDMA_WRITE, 1, rkey=b.ordered.rkey, flags=SendFlags.SIGNALED)
        seen[AwkwardKind.LATE_COMPLETIONS].append(steps_until(lambda: a.send_cq.poll(1)))
        events.clear()
        a.send_cq.request_notification()
        seen[AwkwardKind.EMPTY_EVENTS].append(len(events))
        b.memory.clear(0, SLOT)
        a.post(Op.RDMA_WRITE, SLOT, flags=0)
        rig.run(STEP)
        seen[AwkwardKind.RELAXED_ORDERING].append(b.read(SLOT))
        rig.run(2 * MILLISECOND)
        a.memory.clear(SLOT, SLOT)
        a.post(Op.RDMA_READ, SLOT, SLOT, SLOT, flags=0)
        seen[AwkwardKind.OVERTAKING_WRITES].append(steps_until(lambda: any(a.read(SLOT, SLOT))))
    return seen


@pytest.mark.parametrize(
    "name", ["large-numbers", "empty-events", "late-completions", "overtaking-writes", "relaxed-ordering"]
)
def test_the_seed_alone_decides_the_choices_of_a_kind(name):
    kind = AWKWARD_KINDS[name]
    assert history({kind}, 1)[kind] == history(ALL_THAT_COMBINE, 1)[kind] != history({kind}, 2)[kind]


@given(st.lists(st.sampled_from(list(AWKWARD_KINDS)) | st.text(), min_size=1))
def test_a_list_of_kinds_is_taken_or_refused_in_one_line(names):
    text = ",".join(names)
    wanted = {name.strip().lower() for name in text.split(",")}
    if wanted <= AWKWARD_KINDS.keys():
        assert {kind.value for kind in Options(awkward=text).awkward_kinds()} == wanted
    else:
        with pytest.raises(FabricError, match=r"\A--awkward has .*\Z"):
            Options(awkward=text)


@on_direct_adapters
def test_two_cqs_pass_each_other_for_a_program_that_runs_only_now_and_then(adapter):
    """On a busy machine, a program may have to wait a whole time slice for its next poll."""
    rig, a, b = connect(adapter, {AwkwardKind.UNORDERED_CQS})
    seen = set()
    for _ in range(50):
        b.receive(8)
        a.post(Op.SEND, 8)
        rig.run(4 * MILLISECOND)
        seen.add((len(a.send_cq.poll(1)), len(b.recv_cq.poll(1))))
        rig.run(20 * MILLISECOND)
        a.send_cq.poll(1)
        b.recv_cq.poll(1)
    assert seen >= {(1, 0), (0, 1)}
