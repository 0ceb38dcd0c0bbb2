from errno import EINVAL

import pytest
from rig import statuses

from softhca.scheduler import SECOND
from softhca.transport.attributes import AddressVector, AttributeMask, QpAttributes
from softhca.transport.codes import Event, QpState, Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.verbs.errors import VerbError
from softhca.wire.opcodes import Service
from softhca.wire.route import GlobalRoute

TO_INIT = {"state": QpState.INIT, "pkey_index": 0, "port": 1, "access_flags": 0}


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"state": QpState.RTS}, "cannot go from RESET to RTS"),
        ({"state": QpState.ERR}, "cannot go from RESET to ERR"),
        (TO_INIT | {"port": None}, "needs IBV_QP_PORT"),
        (TO_INIT | {"qkey": 1}, "does not allow IBV_QP_QKEY"),
        (TO_INIT | {"port": 3}, "port_num is 3"),
        (TO_INIT | {"pkey_index": 999}, "pkey_index is 999"),
    ],
)
def test_a_refused_change_names_its_cause_and_changes_nothing(rig, attributes, cause):
    end = rig.end(0)
    with pytest.raises(VerbError, match=cause) as refusal:
        end.modify(**attributes)
    assert (refusal.value.errno, end.state) == (EINVAL, QpState.RESET)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"av": AddressVector(1, port=0)}, "ah_attr.port_num is 0"),
        ({"av": AddressVector(1, route=GlobalRoute(bytes(16), sgid_index=99))}, "the GID index is 99"),
        ({"path_mtu": 8192}, "path_mtu"),
        ({"max_dest_rd_atomic": 200}, "max_dest_rd_atomic"),
    ],
)
def test_values_out_of_range_are_refused(rig, attributes, cause):
    with pytest.raises(VerbError, match=cause):
        rig.connect(**attributes)


def test_values_too_wide_for_the_adapter_are_cut_and_the_connection_works(rig):
    a, b = rig.end(0), rig.end(1)
    for end, peer in ((a, b), (b, a)):
        end.connect(peer, timeout=32 + 10, min_rnr_timer=64 + 9, dest_qpn=1 << 24 | peer.qp.number)
    got = a.qp.query()
    assert (got.timeout, got.min_rnr_timer, got.dest_qpn) == (10, 9, b.qp.number)
    data = a.fill(100)
    rig.wire.drop_next("RC_RDMA_WRITE_ONLY")
    assert (a.do(Op.RDMA_WRITE, 100).status, b.read(100)) == (Status.SUCCESS, data)


def test_a_group_that_was_attached_with_two_lids_is_left_with_either(rig):
    """Linux does the same, but then cannot destroy the QP, so no guest is asked."""
    end, group = rig.end(0, Service.UD), b"\xff\x12".ljust(16, b"\1")
    for lid in (0xC001, 0xC002):
        end.qp.attach_multicast(group, lid)
    end.qp.detach_multicast(group, 0xC002)
    with pytest.raises(VerbError, match="not attached"):
        end.qp.detach_multicast(group, 0xC001)
    end.qp.destroy()
    assert not end.device.multicast.members


def test_query_returns_what_was_set(rig):
    a, b = rig.connect(timeout=17, retry_cnt=5, rnr_retry=4, min_rnr_timer=9, path_mtu=512, psn=0x1FFFFFF)
    got = a.qp.query()
    assert (got.timeout, got.retry_cnt, got.rnr_retry, got.min_rnr_timer, got.path_mtu) == (17, 5, 4, 9, 512)
    assert (got.dest_qpn, got.av.dlid, got.sq_psn, got.rq_psn) == (
        b.qp.number,
        b.port.lid,
        0xFFFFFF,
        0xFFFFFF,
    )


def test_the_first_packet_in_rtr_says_that_communication_is_established(rig):
    a, b = rig.end(0), rig.end(1)
    a.connect(b)
    b.connect(a, until=QpState.RTR)
    assert a.do(Op.RDMA_WRITE, 8).status is a.do(Op.RDMA_WRITE, 8).status is Status.SUCCESS
    assert (a.events, b.events) == ([], [Event.COMM_EST])


def test_posting_a_send_before_rts_is_refused(modern):
    a, b = modern.end(0), modern.end(1)
    a.connect(b, until=QpState.RTR)
    with pytest.raises(VerbError, match="in RTR"):
        a.post(Op.SEND, 8)


def test_the_error_state_flushes_in_order_also_what_is_posted_later(rig):
    a, _ = rig.connect()
    for wr_id in (1, 2):
        a.post(Op.SEND, 8, wr_id=wr_id, flags=0)
        a.receive(8, wr_id=wr_id)
    rig.run()
    a.modify(state=QpState.ERR)
    a.post(Op.SEND, 8, wr_id=3)
    a.receive(8, wr_id=3)
    for completions in (a.sent(), a.received()):
        assert [(done.wr_id, done.status) for done in completions] == [
            (n, Status.WR_FLUSH_ERR) for n in (1, 2, 3)
        ]
    assert rig.explanations == []


def test_reset_forgets_work_and_the_qp_can_connect_again(rig):
    a, b = rig.connect()
    a.post(Op.SEND, 8)
    a.receive(8, wr_id=1)
    rig.run()
    for end in (a, b):
        end.modify(state=QpState.RESET)
    a.connect(b, psn=5)
    b.connect(a, psn=5)
    a.receive(8, wr_id=2)
    b.send(8)
    assert (a.sent(SECOND), [got.wr_id for got in a.received()]) == ([], [2])


def test_sqd_finishes_begun_work_holds_new_work_and_resumes(rig):
    a, b = rig.connect()
    a.post(Op.SEND, 8, wr_id=1)
    rig.run()
    a.modify(state=QpState.SQD, en_sqd_async_notify=True)
    a.post(Op.RDMA_WRITE, 8, wr_id=2)
    assert (a.sent(), a.events, a.qp.is_draining()) == ([], [], True)
    b.receive(8)
    assert [done.wr_id for done in a.sent(SECOND)] == [1]
    assert (a.events, a.qp.is_draining()) == ([Event.SQ_DRAINED], False)
    assert b.do(Op.RDMA_WRITE, 8).status is Status.SUCCESS
    a.modify(state=QpState.SQD, timeout=20)
    a.modify(state=QpState.RTS)
    assert statuses(a.sent()) == [Status.SUCCESS]
    assert a.qp.query().timeout == 20


def test_a_port_that_loses_its_link_tells_its_device(rig):
    events = []
    rig.devices[0].listeners.append(lambda *event: events.append(event))
    rig.wire.unplug()
    rig.run()
    rig.wire.plug()
    rig.manager.sweep()
    rig.run()
    assert events == [(Event.PORT_ERR, 1), (Event.PORT_ACTIVE, 1)]


def test_each_attribute_has_a_flag_of_the_mask():
    assert {flag.name.lower() for flag in AttributeMask} == {*QpAttributes.__slots__, "cap"}
