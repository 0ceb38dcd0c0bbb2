"""Work queues, CQs and SRQs, on every adapter."""

import re
from errno import EBUSY, ENOMEM

import pytest
from rig import CAPACITY, join, statuses

from softhca.transport.attributes import AddressVector, QpAttributes
from softhca.transport.codes import CompletionOpcode, Event, QpState, SendFlags, Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.transport.work import UNDEFINED_VALUE
from softhca.verbs.errors import VerbError
from softhca.verbs.qp import QpInit, SpecialQp
from softhca.verbs.requests import ReceiveRequest, SendRequest
from softhca.wire.headers import GSI_QKEY
from softhca.wire.opcodes import Service


def notifications(cq):
    seen = []
    cq.on_completion = lambda: seen.append(True)
    return seen


def test_an_armed_cq_notifies_once(rig):
    a, _ = rig.connect()
    seen = notifications(a.send_cq)
    a.do(Op.RDMA_WRITE, 8)
    assert not seen
    a.send_cq.request_notification()
    a.do(Op.RDMA_WRITE, 8)
    a.do(Op.RDMA_WRITE, 8)
    assert len(seen) == 1


def test_a_cq_armed_for_solicited_work_wakes_for_that_and_for_errors(rig):
    a, b = rig.connect()
    seen = notifications(b.recv_cq)
    for _ in range(3):
        b.receive(4096)
    b.recv_cq.request_notification(solicited_only=True)
    a.send(3000)
    assert not seen
    a.send(3000, flags=SendFlags.SIGNALED | SendFlags.SOLICITED)
    assert len(seen) == 1
    b.received()
    b.recv_cq.request_notification(solicited_only=True)
    b.modify(state=QpState.ERR)
    rig.run()
    assert len(seen) == 2


def test_arming_notifies_at_once_of_an_entry_that_is_neither_polled_nor_notified(rig):
    a, _ = rig.connect()
    seen = notifications(a.send_cq)
    a.post(Op.RDMA_WRITE, 8)
    for _ in range(2):
        rig.run()
        a.send_cq.request_notification()
        rig.run()
        assert len(seen) == 1
    a.post(Op.RDMA_WRITE, 8)
    assert (len(a.sent()), len(seen)) == (2, 2)


@pytest.mark.parametrize(("flags", "events"), [(0, 0), (SendFlags.SOLICITED, 1)])
def test_arming_for_solicited_work_looks_only_at_solicited_entries(rig, flags, events):
    a, b = rig.connect()
    seen = notifications(b.recv_cq)
    for _ in range(3):
        b.receive(8)
    a.send(8, flags=SendFlags.SIGNALED | SendFlags.SOLICITED)
    assert len(b.received()) == 1
    a.send(8, flags=SendFlags.SIGNALED | flags)
    a.send(8)
    b.recv_cq.request_notification(solicited_only=True)
    rig.run()
    assert len(seen) == events


def test_a_failed_completion_has_no_opcode_or_length_and_is_named_as_its_adapter_knows_it(rig):
    a, b = rig.connect()
    b.receive(4, wr_id=0x77)
    for failed in (a.send(8, wr_id=0x66), *b.received()):
        assert failed.status is not Status.SUCCESS
        assert (failed.opcode, failed.byte_len) == (CompletionOpcode.UNDEFINED, UNDEFINED_VALUE)
    named = re.findall(r"(receive|SEND)(?: \((.*?)\))?: ", "\n".join(rig.explanations))
    ids = {"soft": ["wr_id 0x77", "wr_id 0x66"], "connectx": ["WQE 0", "WQE 0"]}.get(rig.kind, ["", ""])
    assert named == list(zip(["receive", "SEND"], ids, strict=True))


def test_an_overrun_breaks_the_cq_and_its_qp(rig):
    a, b = rig.end(0, cq_size=3), rig.end(1)
    join(a, b)
    for _ in range(a.send_cq.entries + 2):
        a.post(Op.RDMA_WRITE, 8)
    rig.run()
    assert (a.events, a.state) == ([Event.CQ_ERR, Event.QP_FATAL], QpState.ERR)
    assert rig.explained("overran")


def test_resizing_a_cq_keeps_its_entries(rig):
    a, b = rig.end(0, cq_size=7), rig.end(1)
    join(a, b)
    for _ in range(5):
        a.do(Op.RDMA_WRITE, 8)
    for wr_id in range(6):
        a.post(Op.RDMA_WRITE, 8, wr_id=wr_id)
    rig.run()
    with pytest.raises(VerbError):
        a.send_cq.resize(2)
    a.send_cq.resize(31)
    for wr_id in range(6, 20):
        a.post(Op.RDMA_WRITE, 8, wr_id=wr_id)
    assert [done.wr_id for done in a.sent()] == list(range(20))


def test_a_full_queue_refuses_more(rig):
    a, _ = rig.connect()
    for _ in range(a.qp.capacity.max_send_wr):
        a.post(Op.SEND, 8)
    for _ in range(a.qp.capacity.max_recv_wr):
        a.receive(8)
    for post in (lambda: a.post(Op.SEND, 8), lambda: a.receive(8)):
        with pytest.raises(VerbError) as refusal:
            post()
        assert refusal.value.errno == ENOMEM


def test_a_slot_is_free_only_once_its_completion_is_polled(rig):
    a, b = rig.connect()
    for _ in range(CAPACITY.max_send_wr):
        b.receive(8)
        a.post(Op.SEND, 8)
    rig.run()
    for post, cq in ((lambda: a.post(Op.SEND, 8), a.send_cq), (lambda: b.receive(8), b.recv_cq)):
        with pytest.raises(VerbError, match="full"):
            post()
        assert statuses(cq.poll(1)) == [Status.SUCCESS]
        post()
        with pytest.raises(VerbError, match="full"):
            post()


def test_polling_a_send_frees_the_unsignalled_ones_before_it(rig):
    a, _ = rig.connect()
    for lap in range(3):
        for _ in range(CAPACITY.max_send_wr - 1):
            a.post(Op.RDMA_WRITE, 8, flags=0)
        assert a.do(Op.RDMA_WRITE, 8, wr_id=lap).wr_id == lap


def test_a_reset_takes_the_qps_completions_out_of_its_cq_and_frees_their_srq_slots(rig):
    pd = rig.devices[1].alloc_pd()
    srq = rig.devices[1].create_srq(pd, 3, 1)
    a, b = rig.end(0), rig.end(1, srq=srq, pd=pd)
    join(a, b)
    receive = ReceiveRequest([b.segment(8)])
    srq.post_receive(*[receive] * srq.max_wr)
    assert a.send(8).status is Status.SUCCESS
    b.modify(state=QpState.RESET)
    assert b.received() == []
    srq.post_receive(receive)
    with pytest.raises(VerbError, match="full"):
        srq.post_receive(receive)


def test_resizing_an_srq_keeps_its_receives_in_order(soft):
    pd = soft.devices[1].alloc_pd()
    srq = soft.devices[1].create_srq(pd, 3, 1)
    a, b = soft.end(0), soft.end(1, srq=srq, pd=pd)
    join(a, b)
    receives = [ReceiveRequest([b.segment(8)], wr_id) for wr_id in range(7)]
    srq.post_receive(*receives[:3])
    a.send(8)
    with pytest.raises(VerbError, match="too few"):
        srq.modify(max_wr=1)
    srq.modify(max_wr=7)
    srq.post_receive(*receives[3:])
    for _ in range(6):
        a.send(8)
    assert [got.wr_id for got in b.received()] == list(range(7))


@pytest.mark.parametrize("adapter", ["soft", "infinihost", "infinihost-tavor"])
def test_an_address_handle_of_another_pd_fails_the_send(rig):
    """A ConnectX gets only a copy of the address in each request, which names no protection domain."""
    a, b = rig.connect(Service.UD)
    foreign = a.device.create_ah(a.device.alloc_pd(), AddressVector(b.port.lid))
    # A Tavor reads the address through a key of the handle's domain, so that key's check fails first.
    expected = Status.LOC_PROT_ERR if rig.kind == "infinihost-tavor" else Status.LOC_QP_OP_ERR
    assert a.send(8, ah=foreign).status is expected
    assert rig.explained("another protection domain")


def test_each_send_on_qp1_chooses_its_pkey(rig):
    a, b = rig.end(0), rig.end(1)
    a.port.pkeys[3] = 0x8123
    qp = a.device.create_qp(a.pd, QpInit(Service.UD, a.send_cq, a.recv_cq, special=SpecialQp(1, 1)))
    qp.modify(QpAttributes(state=QpState.INIT, pkey_index=0, qkey=GSI_QKEY))
    qp.modify(QpAttributes(state=QpState.RTR))
    qp.modify(QpAttributes(state=QpState.RTS, sq_psn=0))
    ah = a.device.create_ah(a.pd, AddressVector(b.port.lid))
    for index in (3, 0):
        qp.post_send(
            SendRequest(Op.SEND, [a.segment(256)], ah=ah, remote_qpn=1, qkey=GSI_QKEY, pkey_index=index)
        )
    assert statuses(a.sent()) == [Status.SUCCESS] * 2
    assert [packet.pkey for packet in rig.wire.packets] == [0x8123, 0xFFFF]


def test_an_srq_serves_several_qps_warns_once_and_outlives_one(rig):
    pd = rig.devices[1].alloc_pd()
    srq = rig.devices[1].create_srq(pd, 8, 1)
    events = []
    srq.on_event = events.append
    (a, b), (c, d) = pairs = [(rig.end(0), rig.end(1, srq=srq, pd=pd)) for _ in range(2)]
    for pair in pairs:
        join(*pair)
    srq.post_receive(*(ReceiveRequest([b.segment(8, 8 * n)], n) for n in range(5)))
    srq.modify(limit=3)
    a.send(8)
    c.send(8)
    assert (events, srq.query_limit()) == ([], 3)
    a.send(8)
    assert (events, srq.query_limit()) == ([Event.SRQ_LIMIT_REACHED], 0)
    assert [got.wr_id for got in b.received()] == [0, 2]
    b.modify(state=QpState.ERR)
    assert (b.received(), b.events) == ([], [Event.QP_LAST_WQE_REACHED])
    c.send(8)
    assert [(got.wr_id, got.status) for got in d.received()] == [(1, Status.SUCCESS), (3, Status.SUCCESS)]
    assert len(events) == 1


def test_what_is_in_use_cannot_be_destroyed(rig):
    end = rig.end(0)
    for resource in (end.pd, end.send_cq):
        with pytest.raises(VerbError) as refusal:
            resource.destroy()
        assert refusal.value.errno == EBUSY
    for resource in (end.qp, end.send_cq, end.recv_cq, end.mr, end.pd):
        resource.destroy()
    assert not +end.device.objects.counts
