"""The lines of --trace, on every adapter."""

import re

from rig import statuses

from softhca.scheduler import MILLISECOND, SECOND
from softhca.trace import select_topics
from softhca.transport.codes import Status, WorkOpcode
from softhca.wire.opcodes import Service


def steps(trace, *topics):
    """Each line as "node: text", without the numbers that differ between adapters."""
    lines = [one.getMessage() for one in trace.records if one.name.rpartition(".")[2] in topics or not topics]
    return [re.sub(r" QP 0x\w+:|(?<=SEND|RECV) \((wr_id|WQE) \w+\)", "", line) for line in lines]


def test_a_send_is_shown_from_its_request_to_its_completion(rig, trace):
    a, b = rig.connect(psn=0x10)
    b.receive(4096)
    trace.clear()
    assert a.send(2500).status is Status.SUCCESS
    data, ack = "RC_SEND_FIRST to RC_SEND_LAST (PSNs 0x10 to 0x12, 2500 bytes)", "RC_ACKNOWLEDGE (PSN 0x12)"
    near, far = (end.port.peer().number for end in (a, b))
    assert steps(trace, "work", "packet", "ack", "completion") == [
        "node1: takes SEND from its send queue: 2500 bytes, PSNs 0x10 to 0x12",
        f"node1: port 1 sends {data} to QP {b.qp.number:#x} at LID {b.port.lid}",
        f"switch1: forwards {data} from port {near} to port {far}",
        f"node2: port 1 receives {data}",
        "node2: takes RECV from its receive queue: 4096 bytes",
        "node2: completes RECV: SUCCESS, 2500 bytes",
        "node2: answers with ACK up to PSN 0x12",
        f"node2: port 1 sends {ack} to QP {a.qp.number:#x} at LID {a.port.lid}",
        f"switch1: forwards {ack} from port {far} to port {near}",
        f"node1: port 1 receives {ack}",
        "node1: gets ACK up to PSN 0x12",
        "node1: completes SEND: SUCCESS, 2500 bytes",
    ]


def test_a_gap_is_shown_with_its_nak_and_its_retry(rig, trace):
    a, _ = rig.connect(psn=0)
    rig.wire.drop_next("RC_RDMA_WRITE_MIDDLE")
    assert a.do(WorkOpcode.RDMA_WRITE, 3000).status is Status.SUCCESS
    assert steps(trace, "ack", "retry") == [
        "node2: expects PSN 0x1 and gets PSN 0x2: packets are missing",
        "node2: answers with NAK for PSN 0x1 (PSN_SEQUENCE_ERROR)",
        "node1: gets NAK for PSN 0x1 (PSN_SEQUENCE_ERROR)",
        "node1: sends again from PSN 0x1 (retry 1 of 7)",
        "node2: answers with ACK up to PSN 0x2",
        "node1: gets ACK up to PSN 0x2",
    ]


def test_a_lost_ack_is_shown_with_its_timer_and_the_duplicate(rig, trace):
    a, _ = rig.connect(psn=0, timeout=14)
    rig.wire.drop_next("RC_ACKNOWLEDGE")
    assert a.do(WorkOpcode.RDMA_WRITE, 8).status is Status.SUCCESS
    assert steps(trace, "timer", "retry") == [
        "node1: starts its ACK timer: 67.11 ms",
        "node1: its ACK timer expires",
        "node1: sends again from PSN 0x0 (retry 1 of 7)",
        "node1: starts its ACK timer: 67.11 ms",
        "node1: stops its ACK timer",
    ]
    assert "node2: expects PSN 0x1 and gets PSN 0x0: a duplicate" in steps(trace, "ack")


def test_a_receiver_that_is_not_ready_is_shown_until_the_qp_fails(rig, trace):
    a, _ = rig.connect(psn=0, rnr_retry=1)
    trace.clear()
    assert a.send(8).status is Status.RNR_RETRY_EXC_ERR
    lines = steps(trace, "ack", "timer", "retry", "completion", "state")
    assert lines.count("node2: answers with RNR NAK for PSN 0x0") == 2
    assert {"node1: starts its RNR timer: 0.64 ms", "node1: its RNR timer expires"} <= set(lines)
    assert "node1: sends again from PSN 0x0 (RNR retry 1 of 1)" in lines
    assert lines[-2:] == ["node1: completes SEND: RNR_RETRY_EXC_ERR", "node1: goes from RTS to ERR"]


def test_each_state_says_what_the_qp_has_learned(rig, trace):
    _, b = rig.connect(psn=0x10)
    peer = f"QP {b.qp.number:#x} at LID {b.port.lid}"
    assert steps(trace, "state")[:3] == [
        "node1: goes from RESET to INIT: RC on port 1",
        f"node1: goes from INIT to RTR: its peer is {peer}, the MTU is 1024, and it expects PSN 0x10",
        "node1: goes from RTR to RTS: it sends from PSN 0x10",
    ]


def test_a_datagram_that_is_dropped_in_silence_is_shown_with_the_reason(rig, trace):
    a, _ = rig.connect(Service.UD, psn=0)
    assert a.send(8).status is Status.SUCCESS
    assert "node2: drops UD_SEND_ONLY (PSN 0x0, 8 bytes): no receive is posted" in steps(trace, "packet")


def test_only_the_chosen_topics_are_shown(rig, trace):
    a, _ = rig.connect()
    select_topics(["ack"])
    trace.clear()
    a.post(WorkOpcode.RDMA_WRITE, 8)
    assert statuses(a.sent(MILLISECOND)) == [Status.SUCCESS]
    assert {one.name for one in trace.records} == {"softhca.trace.ack"}
    select_topics([])
    trace.clear()
    a.post(WorkOpcode.RDMA_WRITE, 8)
    assert (statuses(a.sent(SECOND)), trace.records) == ([Status.SUCCESS], [])
