"""Each test names every counter that has moved, at the requester and at the responder."""

import pytest
from rig import statuses

from softhca.fabric.counters import HwCounters
from softhca.host.hw_counters import HW_COUNTER_NAMES, hw_counters
from softhca.scheduler import MICROSECOND, SECOND
from softhca.transport.codes import QpState, Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.wire.opcodes import Service

MTU = 1024
BAD_KEY = 0xBAD00


def moved(*ends):
    return [{name: value for name, value in hw_counters(end.device, 1).items() if value} for end in ends]


def test_every_counter_is_shown():
    assert sorted(HW_COUNTER_NAMES) == [name for name in dir(HwCounters()) if not name.startswith("_")]


def test_a_healthy_run_counts_only_its_requests(rig):
    a, b = rig.connect()
    for _ in range(2):
        b.receive(5 * MTU)
    work = [Op.SEND, Op.RDMA_WRITE_WITH_IMM, *[Op.RDMA_WRITE] * 3, *[Op.RDMA_READ] * 3]
    done = [a.do(opcode, 5 * MTU) for opcode in work]
    done += [a.do(Op.ATOMIC_FETCH_AND_ADD, 8), a.do(Op.ATOMIC_CMP_AND_SWP, 8)]
    assert set(statuses(done)) == {Status.SUCCESS}
    assert moved(a, b) == [{}, {"rx_write_requests": 4, "rx_read_requests": 3, "rx_atomic_requests": 2}]


@pytest.mark.parametrize(
    ("opcode", "lost", "requester", "responder"),
    [
        (Op.RDMA_WRITE, "RC_RDMA_WRITE_MIDDLE", {"packet_seq_err": 1}, {"out_of_sequence": 3}),
        (Op.RDMA_WRITE, "RC_RDMA_WRITE_LAST", {"local_ack_timeout_err": 1}, {"duplicate_request": 4}),
        (Op.RDMA_WRITE, "RC_ACKNOWLEDGE", {"local_ack_timeout_err": 1}, {"duplicate_request": 5}),
        (Op.RDMA_READ, "RC_RDMA_READ_RESPONSE_MIDDLE", {"implied_nak_seq_err": 1}, {"duplicate_request": 1}),
    ],
)
def test_a_lost_packet_shows_at_both_ends(rig, opcode, lost, requester, responder):
    a, b = rig.connect()
    rig.wire.drop_next(lost)
    assert a.do(opcode, 5 * MTU).status is Status.SUCCESS
    request = "rx_read_requests" if opcode is Op.RDMA_READ else "rx_write_requests"
    assert moved(a, b) == [requester, responder | {request: 1}]


def test_a_peer_that_never_answers_uses_up_the_retries(rig):
    a, b = rig.connect(retry_cnt=3)
    rig.wire.drop_next("RC_RDMA_WRITE_ONLY", 100)
    a.receive(8)
    for _ in range(3):
        a.post(Op.RDMA_WRITE, 8)
    assert statuses(a.sent(SECOND))[0] is Status.RETRY_EXC_ERR
    failures = {"req_transport_retries_exceeded": 1, "req_cqe_error": 3, "req_cqe_flush_error": 2}
    flushed_receive = {"resp_cqe_error": 1, "resp_cqe_flush_error": 1}
    assert moved(a, b) == [{"local_ack_timeout_err": 3} | failures | flushed_receive, {}]


def test_a_late_receive_is_no_sequence_error(rig):
    a, b = rig.connect()
    a.post(Op.SEND, 5 * MTU)
    assert a.sent(100 * MICROSECOND) == []
    b.receive(5 * MTU)
    assert statuses(a.sent(SECOND)) == [Status.SUCCESS]
    assert moved(a, b) == [{"rnr_nak_retry_err": 1}, {"out_of_buffer": 1}]
    b.receive(2 * MTU)
    rig.wire.drop_next("RC_SEND_FIRST")
    assert a.send(2 * MTU).status is Status.SUCCESS
    assert moved(b) == [{"out_of_buffer": 1, "out_of_sequence": 1}]


def test_a_receive_that_never_comes_uses_up_the_rnr_retries(rig):
    a, b = rig.connect(rnr_retry=2)
    assert a.send(8).status is Status.RNR_RETRY_EXC_ERR
    requester = {"rnr_nak_retry_err": 2, "req_rnr_retries_exceeded": 1, "req_cqe_error": 1}
    assert moved(a, b) == [requester, {"out_of_buffer": 3}]


@pytest.mark.parametrize(("service", "size"), [(Service.UC, 5 * MTU), (Service.UD, 8)])
def test_an_unreliable_message_without_a_receive_is_counted_once(rig, service, size):
    a, b = rig.connect(service)
    a.send(size)
    assert moved(a, b) == [{}, {"out_of_buffer": 1}]


@pytest.mark.parametrize(
    ("service", "requester"),
    [(Service.RC, {"req_remote_access_errors": 1, "req_cqe_error": 1}), (Service.UC, {})],
)
def test_a_wrong_remote_key(rig, service, requester):
    a, b = rig.connect(service)
    a.do(Op.RDMA_WRITE, 5 * MTU, rkey=BAD_KEY)
    assert moved(a, b) == [requester, {"resp_remote_access_errors": 1}]


def test_a_receive_that_is_too_short(rig):
    a, b = rig.connect()
    b.receive(8)
    b.receive(8)
    assert a.send(5 * MTU).status is Status.REM_INV_REQ_ERR
    responder = {"resp_local_length_error": 1, "resp_cqe_error": 2, "resp_cqe_flush_error": 1}
    assert moved(a, b) == [{"req_remote_invalid_request": 1, "req_cqe_error": 1}, responder]


def test_a_datagram_that_is_too_long_fails_no_receive(rig):
    a, b = rig.connect(Service.UD)
    b.receive(100)
    a.send(100)
    assert (moved(a, b), b.state) == ([{}, {"resp_local_length_error": 1}], QpState.RTS)


def test_a_wrong_local_key_shows_only_at_the_requester(rig):
    a, b = rig.connect()
    assert a.send(100, lkey=BAD_KEY).status is Status.LOC_PROT_ERR
    assert moved(a, b) == [{"req_cqe_error": 1}, {}]
