import sys

import pytest
from rig import BASE, EVERYTHING, Rig, join, statuses

from softhca.scheduler import MILLISECOND, SECOND
from softhca.transport.attributes import AddressVector, AlternatePath
from softhca.transport.codes import (
    Access,
    CompletionFlags,
    CompletionOpcode,
    Event,
    MigrationState,
    QpState,
    SendFlags,
    Status,
)
from softhca.transport.codes import WorkOpcode as Op
from softhca.verbs.requests import ReceiveRequest
from softhca.wire.packet import encode
from softhca.wire.route import GlobalRoute

SIZES = [0, 1, 1023, 1024, 1025, 2048, 300_000]


def counter(end, offset=0):
    return int.from_bytes(end.read(8, offset), sys.byteorder)


@pytest.mark.parametrize("size", SIZES)
def test_send_delivers_the_bytes_and_no_more(rig, size):
    a, b = rig.connect(size=1 << 19)
    data = a.fill(size + 1)[:size]
    b.receive(400_000, wr_id=7)
    assert a.send(size, wr_id=3).wr_id == 3
    (got,) = b.received()
    assert (got.status, got.opcode, got.wr_id, got.byte_len) == (
        Status.SUCCESS,
        CompletionOpcode.RECV,
        7,
        size,
    )
    assert b.read().rstrip(b"\0") == data.rstrip(b"\0")


@pytest.mark.parametrize("size", SIZES)
def test_write_and_read_move_the_bytes(rig, size):
    a, b = rig.connect(size=1 << 20)
    data = a.fill(size)
    assert a.do(Op.RDMA_WRITE, size, to=5).status is Status.SUCCESS
    assert b.read(size + 6) == bytes(5) + data + bytes(1)
    read = a.do(Op.RDMA_READ, size, offset=500_000, to=5)
    assert (read.status, read.opcode, read.byte_len) == (Status.SUCCESS, CompletionOpcode.RDMA_READ, size)
    assert a.read(size, 500_000) == data
    assert b.received() == []


def test_a_write_of_one_byte_more_than_the_mtu_is_first_then_padded_last(rig):
    a, _ = rig.connect()
    a.do(Op.RDMA_WRITE, 1025)
    first, last, _ = rig.wire.packets
    assert rig.wire.names() == ["RC_RDMA_WRITE_FIRST", "RC_RDMA_WRITE_LAST", "RC_ACKNOWLEDGE"]
    assert (first.dma_length, first.length, last.length) == (1025, 1024, 1)
    assert len(encode(last)) == 8 + 12 + 1 + 3


@pytest.mark.parametrize("opcode", [Op.RDMA_READ, Op.RDMA_WRITE])
def test_zero_bytes_need_no_valid_key(rig, opcode):
    a, _ = rig.connect()
    assert a.do(opcode, rkey=0xDEAD, remote_address=1).status is Status.SUCCESS


@pytest.mark.parametrize("size", [0, 3000])
@pytest.mark.parametrize(
    ("opcode", "seen_as"),
    [
        (Op.SEND_WITH_IMM, CompletionOpcode.RECV),
        (Op.RDMA_WRITE_WITH_IMM, CompletionOpcode.RECV_RDMA_WITH_IMM),
    ],
)
def test_immediate_data_reaches_the_completion(rig, opcode, seen_as, size):
    a, b = rig.connect()
    data = a.fill(size)
    b.receive(4096)
    a.do(opcode, size, immediate=0xCAFE0001)
    (got,) = b.received()
    assert (got.opcode, got.immediate, got.byte_len) == (seen_as, 0xCAFE0001, size)
    assert got.flags & CompletionFlags.WITH_IMM
    assert b.read(size) == data


def test_gather_and_scatter_lists_may_be_cut_differently(rig):
    a, b = rig.connect()
    data = a.fill(9000)
    b.qp.post_receive(ReceiveRequest([b.segment(10, 5000), b.segment(2500), b.segment(999, 6000)]))
    a.do(Op.SEND, segments=[a.segment(1500, 7000), a.segment(1, 3), a.segment(1200, 100)])
    assert b.read(10, 5000) + b.read(2500) + b.read(191, 6000) == data[7000:8500] + data[3:4] + data[100:1300]
    assert b.received()[0].byte_len == 2701


def test_inline_data_needs_no_key(rig):
    a, b = rig.connect()
    b.receive(64)
    assert a.do(Op.SEND, inline=b"carried in the request").status is Status.SUCCESS
    assert b.read(b.received()[0].byte_len) == b"carried in the request"


def test_atomics_return_the_old_value(rig):
    a, b = rig.connect()
    a.do(Op.ATOMIC_FETCH_AND_ADD, 8, swap_add=(1 << 64) - 1)
    a.do(Op.ATOMIC_FETCH_AND_ADD, 8, swap_add=6)
    assert (counter(a), counter(b)) == ((1 << 64) - 1, 5)
    a.do(Op.ATOMIC_CMP_AND_SWP, 8, compare=4, swap_add=9)
    assert (counter(a), counter(b)) == (5, 5)
    assert a.do(Op.ATOMIC_CMP_AND_SWP, 8, compare=5, swap_add=9).opcode is CompletionOpcode.COMP_SWAP
    assert (counter(a), counter(b)) == (5, 9)


def test_atomic_write_runs_once(soft):
    a, b = soft.connect()
    soft.wire.drop_next("RC_RDMA_READ_RESPONSE_ONLY")
    a.post(Op.ATOMIC_WRITE, inline=b"12345678", to=16)
    soft.run()
    assert b.read(8, 16) == b"12345678"
    b.memory.write(16, b"changed.")
    assert [done.opcode for done in a.sent(SECOND)] == [CompletionOpcode.ATOMIC_WRITE]
    assert b.read(8, 16) == b"changed."


def test_lost_ack_does_not_repeat_an_atomic(rig):
    a, b = rig.connect()
    b.memory.write(0, (100).to_bytes(8, sys.byteorder))
    rig.wire.drop_next("RC_ATOMIC_ACKNOWLEDGE", times=2)
    assert a.do(Op.ATOMIC_FETCH_AND_ADD, 8, swap_add=5).status is Status.SUCCESS
    assert rig.wire.names().count("RC_FETCH_ADD") == 3
    assert (counter(a), counter(b)) == (100, 105)


def test_unsignalled_work_completes_silently_unless_it_fails(rig):
    a, b = rig.connect()
    data = a.fill(8)
    a.post(Op.RDMA_WRITE, 8, flags=0, wr_id=1)
    a.post(Op.RDMA_WRITE, 8, wr_id=2, to=8)
    a.post(Op.RDMA_WRITE, 8, flags=0, wr_id=3, rkey=1)
    assert [(done.wr_id, done.status) for done in a.sent()] == [
        (2, Status.SUCCESS),
        (3, Status.REM_ACCESS_ERR),
    ]
    assert b.read(16) == data * 2


@pytest.mark.parametrize("flags", [0, SendFlags.FENCE])
def test_only_a_fence_makes_a_send_wait_for_the_read_before_it(rig, flags):
    a, b = rig.connect()
    data = b.fill(100)
    b.receive(100, offset=1000)
    a.qp.post_send(a.request(Op.RDMA_READ, 100), a.request(Op.SEND, 100, flags=flags))
    rig.run()
    assert b.read(100, 1000) == (data if flags else bytes(100))


def test_reads_beyond_max_rd_atomic_wait_their_turn(rig):
    a, b = rig.connect(max_qp_rd_atomic=2, max_dest_rd_atomic=2)
    data = b.fill(600)
    a.qp.post_send(*(a.request(Op.RDMA_READ, 100, offset=at, to=at) for at in range(0, 600, 100)))
    assert statuses(a.sent()) == [Status.SUCCESS] * 6
    assert rig.wire.names() == (["RC_RDMA_READ_REQUEST"] * 2 + ["RC_RDMA_READ_RESPONSE_ONLY"] * 2) * 3
    assert a.read(600) == data


def test_a_read_sees_the_write_before_it(rig):
    a, _ = rig.connect()
    data = a.fill(64)
    a.qp.post_send(a.request(Op.RDMA_WRITE, 64), a.request(Op.RDMA_READ, 64, offset=64))
    rig.run()
    assert a.read(64, 64) == data


def test_a_lost_packet_is_resent_after_a_nak_without_waiting(rig):
    a, b = rig.connect(timeout=0)
    data = a.fill(4096)
    rig.wire.drop_next("RC_RDMA_WRITE_MIDDLE")
    assert a.do(Op.RDMA_WRITE, 4096).status is Status.SUCCESS
    assert b.read(4096) == data
    assert rig.wire.names().count("RC_RDMA_WRITE_FIRST") == 1


def test_a_read_resumes_where_its_response_broke_off(rig):
    a, b = rig.connect(timeout=0)
    data = b.fill(4096)
    rig.wire.drop_next("RC_RDMA_READ_RESPONSE_MIDDLE")
    assert a.do(Op.RDMA_READ, 4096).status is Status.SUCCESS
    asked = [
        (p.address - BASE, p.dma_length) for p in rig.wire.packets if p.head.name == "RC_RDMA_READ_REQUEST"
    ]
    assert asked == [(0, 4096), (1024, 3072)]
    assert a.read(4096) == data


def test_a_repeated_read_checks_its_key_again(rig):
    a, b = rig.connect()
    rig.wire.drop_next("RC_RDMA_READ_RESPONSE_ONLY")
    a.post(Op.RDMA_READ, 8)
    rig.run()
    b.mr.destroy()
    assert statuses(a.sent(SECOND)) == [Status.REM_ACCESS_ERR]


def test_retries_end_after_the_time_that_timeout_and_retry_count_imply(rig):
    a, b = rig.connect(timeout=10, retry_cnt=3)
    b.modify(state=QpState.RESET)
    a.post(Op.RDMA_WRITE, 8)
    a.post(Op.RDMA_WRITE, 8)
    assert a.sent(4 * (4096 << 10) - 1) == []
    assert statuses(a.sent(1)) == [Status.RETRY_EXC_ERR, Status.WR_FLUSH_ERR]
    assert a.state is QpState.ERR
    assert rig.explained("RETRY_EXC_ERR", "after 3 retries", "RESET state")


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"av": AddressVector(99)}, "no route to LID 99"),
        ({"dest_qpn": 0xABCDE}, "no such QP"),
        ({"sq_psn": 0x123460}, "expects PSN 0x123456"),
        ({"av": AddressVector(2, route=GlobalRoute(bytes(range(16))))}, "does not have"),
    ],
)
def test_a_wrong_address_is_a_retry_error_that_names_the_cause(rig, mistake, cause):
    a, b = rig.end(0), rig.end(1)
    a.connect(b, **mistake)
    b.connect(a)
    assert a.do(Op.RDMA_WRITE, 8).status is Status.RETRY_EXC_ERR
    assert rig.explained("RETRY_EXC_ERR", cause)


@pytest.mark.parametrize(("has_worked", "length"), [(True, 0), (True, 8), (False, 0)])
def test_only_an_empty_write_to_a_peer_that_has_closed_gets_no_explanation(rig, has_worked, length):
    a, b = rig.end(0), rig.end(1)
    a.connect(b)
    b.connect(a)
    if has_worked:
        assert a.do(Op.RDMA_WRITE, 8).status is Status.SUCCESS
    b.qp.destroy()
    assert a.do(Op.RDMA_WRITE, length).status is Status.RETRY_EXC_ERR
    assert bool(rig.explained("RETRY_EXC_ERR")) == (not has_worked or length > 0)


def test_a_connection_with_a_grh_works(rig):
    a, b = rig.end(0), rig.end(1)
    a.connect(b, av=AddressVector(b.port.lid, route=GlobalRoute(b.port.gids[0])))
    b.connect(a)
    assert a.do(Op.RDMA_WRITE, 8).status is Status.SUCCESS
    assert rig.wire.packets[0].grh.sgid == a.port.gids[0]


@pytest.mark.parametrize(
    ("mine", "theirs", "works"), [(0x8001, 0x0001, True), (1, 1, False), (0x8001, 0x8002, False)]
)
def test_partitions_need_the_same_key_and_one_full_member(rig, mine, theirs, works):
    a, b = rig.connect(pkey_index=1)
    a.port.pkeys[1], b.port.pkeys[1] = mine, theirs
    assert a.do(Op.RDMA_WRITE, 8).status is (Status.SUCCESS if works else Status.RETRY_EXC_ERR)
    assert b.device.query_port(1).bad_pkey_cntr == (0 if works else 8)
    assert rig.explained("both ends are limited members of partition 0x0001") == (mine == theirs)


@pytest.mark.parametrize("retries", [0, 3])
def test_no_receive_is_an_rnr_error_after_the_retries(rig, retries):
    a, b = rig.connect(rnr_retry=retries)
    assert a.send(8).status is Status.RNR_RETRY_EXC_ERR
    assert rig.wire.names().count("RC_SEND_ONLY") == retries + 1
    assert b.state is QpState.RTS


def test_rnr_retry_7_waits_without_spinning_and_completes_once(rig):
    a, b = rig.connect(min_rnr_timer=1)
    other, _ = rig.connect()
    a.post(Op.SEND, 8)
    assert a.sent(10 * SECOND) == []
    assert rig.wire.names().count("RC_SEND_ONLY") < 1000
    assert other.do(Op.RDMA_WRITE, 8).status is Status.SUCCESS
    b.receive(8)
    b.receive(8)
    assert statuses(a.sent(20 * MILLISECOND)) == [Status.SUCCESS]
    assert len(b.received()) == 1


@pytest.mark.parametrize("opcode", [Op.RDMA_WRITE, Op.RDMA_READ, Op.ATOMIC_FETCH_AND_ADD])
@pytest.mark.parametrize("mistake", ["key", "stale", "range", "wrap", "rights", "domain"])
def test_a_bad_remote_key_is_an_access_error_on_both_sides(rig, opcode, mistake):
    a, b = rig.connect()
    a.fill(64)
    stale = b.register(EVERYTHING)
    stale.destroy()
    fields = {
        "key": {"rkey": b.mr.rkey ^ 1},
        "stale": {"rkey": stale.rkey},
        "range": {"rkey": b.register(EVERYTHING, length=12).rkey, "to": 8},
        "wrap": {"remote_address": (1 << 64) - 8},
        "rights": {"rkey": b.register(Access.LOCAL_WRITE).rkey},
        "domain": {"rkey": b.register(EVERYTHING, pd=b.device.alloc_pd()).rkey},
    }[mistake]
    assert a.do(opcode, 8, swap_add=1, **fields).status is Status.REM_ACCESS_ERR
    assert (a.state, b.state, b.events) == (QpState.ERR, QpState.ERR, [Event.QP_ACCESS_ERR])
    assert b.is_untouched()
    assert rig.explained("REM_ACCESS_ERR", "R_Key")


@pytest.mark.parametrize(
    ("opcode", "attributes", "fields", "cause"),
    [
        (Op.RDMA_WRITE, {"access_flags": Access.REMOTE_READ}, {}, "lack REMOTE_WRITE"),
        (Op.RDMA_READ, {"access_flags": Access.REMOTE_WRITE}, {}, "lack REMOTE_READ"),
        (Op.ATOMIC_CMP_AND_SWP, {"access_flags": Access.REMOTE_WRITE}, {}, "lack REMOTE_ATOMIC"),
        (Op.ATOMIC_CMP_AND_SWP, {}, {"to": 4}, "aligned"),
    ],
)
def test_what_the_peer_does_not_offer_is_an_invalid_request(rig, opcode, attributes, fields, cause):
    a, b = rig.connect(**attributes)
    assert a.do(opcode, 8, **fields).status is Status.REM_INV_REQ_ERR
    assert b.events == [Event.QP_REQ_ERR]
    assert rig.explained(cause)


def test_more_reads_than_the_responder_has_room_for_are_refused(rig):
    a, _ = rig.connect(size=1 << 20, max_dest_rd_atomic=1)
    a.qp.post_send(*[a.request(Op.RDMA_READ, 1 << 20)] * 2)
    assert statuses(a.sent()) == [Status.SUCCESS, Status.REM_INV_REQ_ERR]


def test_different_path_mtus_are_an_invalid_request(rig):
    a, b = rig.end(0), rig.end(1)
    a.connect(b, path_mtu=2048)
    b.connect(a, path_mtu=1024)
    assert a.do(Op.RDMA_WRITE, 5000).status is Status.REM_INV_REQ_ERR
    assert rig.explained("path MTU")


def test_a_receive_that_is_too_small_fails_both_sides_and_is_not_overrun(rig):
    a, b = rig.connect()
    a.fill(5000)
    b.receive(2100)
    b.receive(5000)
    assert a.send(5000).status is Status.REM_INV_REQ_ERR
    assert statuses(b.received()) == [Status.LOC_LEN_ERR, Status.WR_FLUSH_ERR]
    assert not any(b.read(3000, 2100))


def test_a_bad_key_in_a_receive_is_the_peers_operational_error(rig):
    a, b = rig.connect()
    b.receive(8, lkey=b.register(Access.LOCAL_READ).lkey)
    assert a.send(8).status is Status.REM_OP_ERR
    assert statuses(b.received()) == [Status.LOC_PROT_ERR]


@pytest.mark.parametrize(("size", "status"), [(3000, Status.SUCCESS), (3001, Status.LOC_PROT_ERR)])
def test_only_the_part_of_a_receive_that_is_filled_must_be_registered(rig, size, status):
    """With an SRQ, perftest 25.01 rounds its receives up to the MTU, beyond the end of its region."""
    a, b = rig.connect()
    data = a.fill(size)
    b.receive(4096, lkey=b.register(Access.LOCAL_WRITE, length=3000).lkey)
    a.send(size)
    assert statuses(b.received()) == [status]
    assert not any(b.read(1096, 3000))
    assert status is not Status.SUCCESS or b.read(size) == data


def test_a_bad_local_key_fails_after_the_work_before_it_and_sends_nothing(rig):
    a, b = rig.connect()
    a.qp.post_send(
        a.request(Op.RDMA_WRITE, 8), a.request(Op.RDMA_WRITE, 8, lkey=77), a.request(Op.RDMA_WRITE, 8)
    )
    assert statuses(a.sent()) == [Status.SUCCESS, Status.LOC_PROT_ERR, Status.WR_FLUSH_ERR]
    assert rig.wire.names().count("RC_RDMA_WRITE_ONLY") == 1
    assert b.state is QpState.RTS


def test_a_read_into_memory_without_local_write_fails(rig):
    a, b = rig.connect()
    b.fill(8)
    assert a.do(Op.RDMA_READ, 8, lkey=a.register(Access.LOCAL_READ).lkey).status is Status.LOC_PROT_ERR
    assert a.is_untouched()


@pytest.mark.parametrize(
    ("opcode", "side", "status"),
    [
        (Op.RDMA_WRITE, "local", Status.LOC_PROT_ERR),
        (Op.RDMA_READ, "local", Status.LOC_PROT_ERR),
        (Op.RDMA_WRITE, "remote", Status.REM_OP_ERR),
        (Op.RDMA_READ, "remote", Status.REM_OP_ERR),
        (Op.ATOMIC_FETCH_AND_ADD, "remote", Status.REM_OP_ERR),
    ],
)
def test_memory_that_is_gone_fails_only_the_request_that_touches_it(rig, opcode, side, status):
    a, b = rig.connect(size=4096)
    beyond = (a if side == "local" else b).register(EVERYTHING, length=8192)
    fields = {"lkey": beyond.lkey, "offset": 4096} if side == "local" else {"rkey": beyond.rkey, "to": 4096}
    a.qp.post_send(a.request(opcode, 8), a.request(opcode, 8, **fields), a.request(opcode, 8))
    assert statuses(a.sent()) == [Status.SUCCESS, status, Status.WR_FLUSH_ERR]
    assert rig.explained("unmapped")


def test_a_connection_inside_one_node_never_uses_the_link(rig):
    a, b = rig.end(0), rig.end(0)
    join(a, b)
    data = a.fill(3000)
    a.do(Op.RDMA_WRITE, 3000)
    assert (b.read(3000), rig.wire.packets) == (data, [])


def test_an_armed_connection_moves_to_its_alternate_path_when_the_cable_is_pulled(adapter):
    rig = Rig(adapter, ports=2)
    a, b = rig.connect()
    for end, peer in ((a, b), (b, a)):
        path = AlternatePath(AddressVector(peer.port.node.ports[2].lid, port=2), 2, 0, 10)
        end.modify(state=QpState.RTS, alt_path=path, path_mig_state=MigrationState.REARM)
    a.do(Op.RDMA_WRITE, 8)
    assert a.qp.query().path_mig_state is b.qp.query().path_mig_state is MigrationState.ARMED
    rig.wire.unplug()
    data = a.fill(3000)
    assert a.do(Op.RDMA_WRITE, 3000).status is Status.SUCCESS
    assert b.read(3000) == data
    assert a.events == b.events == [Event.PATH_MIG]
    assert a.qp.query().port == 2
