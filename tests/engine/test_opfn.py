from functools import partial

import pytest
from rig import Rig, statuses

from softhca.fabric.faults import parse
from softhca.fabric.impairment import Impairment
from softhca.scheduler import SECOND
from softhca.transport import opfn
from softhca.transport.codes import QpState, Status
from softhca.transport.codes import WorkOpcode as Op

TID_WORD = 0x008007EA00201841  # at a timeout of 10


def connected(*tables, **attributes):
    rig = Rig("soft")
    for device, handlers in zip(rig.devices, tables, strict=True):
        if handlers is not None:
            device.hca.make_extension = partial(opfn.Opfn, handlers)
    return rig, *rig.connect(**{"path_mtu": 4096} | attributes)


def words(*ends):
    return [end.qp.engine.extension.peer_words for end in ends]


def requests(rig):
    return [packet for packet in rig.wire.packets if packet.address == opfn.RESERVED_ADDRESS]


def test_both_ends_learn_each_others_word_and_the_user_sees_nothing(trace):
    rig, a, b = connected(opfn.HANDLERS, opfn.HANDLERS, max_dest_rd_atomic=0)
    assert a.do(Op.RDMA_WRITE, 8).status is Status.SUCCESS
    assert words(a, b) == [{1: TID_WORD}] * 2
    assert (a.sent(), b.sent(), b.received()) == ([], [], [])
    assert all(packet.extended for packet in rig.wire.packets)
    assert {(one.head.name, one.rkey, one.swap_add, one.compare) for one in requests(rig)} == {
        ("RC_COMPARE_SWAP", 0, 0, TID_WORD)
    }
    assert any(f"OPFN reply: code 1, data {TID_WORD:#018x}" in line for line in trace.messages)


@pytest.mark.parametrize(("other", "mtu"), [(None, 4096), (opfn.HANDLERS, 2048)])
def test_nothing_is_asked_of_a_peer_without_opfn_or_at_a_small_mtu(other, mtu):
    rig, a, b = connected(opfn.HANDLERS, other, path_mtu=mtu)
    assert [end.do(Op.RDMA_READ, 8).status for end in (a, b)] == [Status.SUCCESS] * 2
    assert (requests(rig), words(a)) == ([], [{}])


def test_capabilities_go_in_turn_and_an_unknown_one_stays_off():
    known = opfn.HANDLERS | {2: opfn.fixed(0xB0)}
    rig, a, b = connected(known | {2: opfn.fixed(0xA0), 9: opfn.fixed(0x90)}, known)
    a.do(Op.RDMA_WRITE, 8)
    assert words(a, b) == [{1: TID_WORD, 2: 0xB2}, {1: TID_WORD, 2: 0xA2}]
    assert a.qp.engine.extension.completed == {1, 2, 9}
    assert [one.compare for one in requests(rig)].count(0x99) == 1


def test_a_restarted_peer_replaces_its_word():
    _, a, b = connected(opfn.HANDLERS, opfn.HANDLERS)
    a.do(Op.RDMA_WRITE, 8)
    theirs = a.qp.query()
    b.modify(state=QpState.RESET)
    assert words(b) == [{}]
    b.connect(a, path_mtu=4096, timeout=11, rq_psn=theirs.sq_psn, sq_psn=theirs.rq_psn)
    b.do(Op.RDMA_WRITE, 8)
    assert words(a, b) == [{1: TID_WORD + (1 << 32)}, {1: TID_WORD}]


@pytest.mark.parametrize("cause", ["modify", "bad key"])
def test_the_error_state_forgets_what_was_negotiated(cause):
    _, a, b = connected(opfn.HANDLERS, opfn.HANDLERS)
    a.do(Op.RDMA_WRITE, 8)
    assert words(a, b) == [{1: TID_WORD}] * 2
    if cause == "modify":
        a.modify(state=QpState.ERR)
    else:
        assert a.do(Op.RDMA_WRITE, 8, lkey=1).status is Status.LOC_PROT_ERR
    negotiation = a.qp.engine.extension
    assert (a.state, negotiation.is_extended, negotiation.completed) == (QpState.ERR, False, set())
    assert words(a, b) == [{}, {1: TID_WORD}]


@pytest.mark.parametrize("is_peer_back", [True, False])
def test_a_timeout_is_silent_and_later_work_has_its_own_outcome(is_peer_back):
    rig, a, _ = connected(opfn.HANDLERS, {}, retry_cnt=2)
    rig.wire.drop_next("RC_COMPARE_SWAP", 3 if is_peer_back else 100)
    assert a.do(Op.RDMA_WRITE, 8).status is Status.SUCCESS
    assert (a.sent(SECOND), a.state, a.qp.engine.extension.completed) == ([], QpState.RTS, {1})
    assert len(requests(rig)) == 3
    assert a.do(Op.RDMA_WRITE, 8).status is (Status.SUCCESS if is_peer_back else Status.RETRY_EXC_ERR)


@pytest.mark.parametrize("seed", range(30))
def test_both_ends_ask_at_once_under_loss(seed):
    table = opfn.HANDLERS | {2: opfn.fixed(0x20)}
    rig, *ends = connected(table, table, max_qp_rd_atomic=1, max_dest_rd_atomic=1)
    for port in (rig.wire.near, rig.wire.far):
        impairment = Impairment(port, rig.scheduler, seed)
        for fault in parse("drop=10%,duplicate=10%,reorder=10%"):
            impairment.add(fault)
    for end in ends:
        for _ in range(5):
            end.post(Op.ATOMIC_FETCH_AND_ADD, 8, to=64, swap_add=1)
    assert [statuses(end.sent(SECOND)) for end in ends] == [[Status.SUCCESS] * 5] * 2
    assert [int.from_bytes(end.read(8, 64), "little") for end in ends] == [5, 5]
    assert words(*ends) == [{1: TID_WORD, 2: 0x22}] * 2
