"""XRC and DC, which only the ConnectX has."""

import random
import sys
from errno import EAGAIN, EBUSY, EINVAL, EOPNOTSUPP

import pytest
from bad_wire import CONSUMES_RECEIVE, OPCODES, psns, rates, seeds, spoil
from hypothesis import given, settings
from hypothesis import strategies as st
from rig import REMOTE, Rig, statuses
from xrc_dc_ends import (
    COUNTER,
    INIT,
    KEY,
    LANDING,
    MTU,
    RETRIES,
    SLOT,
    SLOTS,
    SOURCE,
    DcReceiver,
    Sender,
    XrcReceiver,
    modify,
    prepare,
)

from softhca.fabric.capacity.flow_control import FlowControl
from softhca.scheduler import MILLISECOND, SECOND
from softhca.transport.attributes import AddressVector
from softhca.transport.codes import Event, QpState, Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.verbs.errors import VerbError
from softhca.wire.opcodes import Service
from softhca.wire.packet import encode

BOTH = pytest.mark.parametrize("service", [Service.XRC, Service.DC], ids=["xrc", "dc"])


@pytest.fixture
def rig():
    return Rig("connectx", nodes=3)


def hold_packets(rig, is_held):
    """Keeps back the packets that `is_held` chooses. The function that is returned delivers them."""
    held = []

    def tamper(burst, destination):
        for packet in burst.packets():
            if is_held(packet):
                held.append((packet, destination))
            else:
                destination.arrive(packet)

    def release():
        rig.wire.tamper = None
        for packet, destination in held:
            destination.arrive(packet)

    rig.wire.tamper = tamper
    return release


@BOTH
@pytest.mark.parametrize("opcode", [Op.RDMA_WRITE, Op.RDMA_READ])
def test_links_far_slower_than_the_timeout_cause_no_retry(rig, service, opcode):
    sender, receivers = prepare(rig, service)
    FlowControl(rig.subnet, rig.scheduler, slowdown=1_000_000).update()
    for receiver in receivers * 2:
        sender.post(receiver, opcode, LANDING)
    assert statuses(sender.completions(60 * SECOND)) == [Status.SUCCESS] * 6
    assert sender.memory.read(SOURCE, LANDING) == receivers[-1].memory.read(LANDING, LANDING)
    assert rig.wire.near.counters.retries == 0


# Both services, on a bad wire

requests = st.lists(
    st.tuples(st.sampled_from(OPCODES), st.integers(0, SLOT), st.integers(0, 2)), min_size=1, max_size=SLOTS
)


@BOTH
@settings(max_examples=150)
@given(
    work=requests, psn=psns, seed=seeds, loss=rates, duplication=rates, reordering=rates, late=st.booleans()
)
def test_each_message_reaches_its_own_receiver_once_in_order_and_intact(
    service, work, psn, seed, loss, duplication, reordering, late
):
    rig = Rig("connectx", nodes=3)
    sender, receivers = prepare(rig, service, psn)
    spoil(rig, seed, loss, duplication, reordering)
    for slot, (opcode, length, index) in enumerate(work):
        own, theirs = SOURCE + slot * SLOT, LANDING + slot * SLOT
        if opcode is Op.RDMA_READ:
            own, theirs = theirs, own
        elif opcode is Op.ATOMIC_FETCH_AND_ADD:
            own, theirs = theirs, COUNTER
        size = 8 if opcode is Op.ATOMIC_FETCH_AND_ADD else length
        sender.post(receivers[index], opcode, size, own, theirs, wr_id=slot, swap_add=1)
    if late:  # RNR NAKs are then lost and repeated too.
        rig.run(3 * MILLISECOND)
    for slot, (opcode, _, index) in enumerate(work):
        if opcode in CONSUMES_RECEIVE:
            receivers[index].receive(slot=slot)

    sent = sender.completions(60 * SECOND)
    done = statuses(sent).count(Status.SUCCESS)
    assert [one.wr_id for one in sent] == list(range(len(work)))
    assert done == len(work) or (sent[done].status is Status.RETRY_EXC_ERR and loss + reordering > 0.1)
    for index, receiver in enumerate(receivers):
        own = [(slot, opcode, length) for slot, (opcode, length, to) in enumerate(work) if to == index]
        messages = [(slot, length) for slot, opcode, length in own if opcode in CONSUMES_RECEIVE]
        got = [(one.wr_id, one.byte_len) for one in receiver.completions() if one.status is Status.SUCCESS]
        assert got == messages[: max(len(got), sum(slot < done for slot, _ in messages))]
        added = 0
        for slot, opcode, length in (request for request in own if request[0] < done):
            source, target = (receiver, sender) if opcode is Op.RDMA_READ else (sender, receiver)
            expected = source.memory.read(SOURCE + slot * SLOT, length)
            if opcode is Op.ATOMIC_FETCH_AND_ADD:
                target, expected, added = sender, added.to_bytes(8, sys.byteorder), added + 1
            assert target.memory.read(LANDING + slot * SLOT, SLOT) == expected.ljust(SLOT, b"\0")
        assert added <= receiver.counter() <= sum(opcode is Op.ATOMIC_FETCH_AND_ADD for _, opcode, _ in own)
        assert service is Service.XRC or not receiver.connections


@BOTH
def test_the_counters_of_a_burst_include_the_header_that_each_packet_has(rig, service):
    sender, (receiver, *_) = prepare(rig, service)
    counters = rig.subnet.adapters[0].ports[1].counters
    before = counters.xmit_data
    assert sender.do(receiver, Op.RDMA_WRITE, 5 * MTU) is Status.SUCCESS
    sizes = [len(encode(packet)) // 4 + 1 for packet in rig.wire.packets if not packet.head.is_response]
    assert counters.xmit_data - before == sum(sizes)


@BOTH
def test_a_key_of_one_receiver_is_of_no_use_at_another(rig, service):
    sender, (first, second, _) = prepare(rig, service)
    assert sender.do(second, Op.RDMA_WRITE, rkey=first.mr.rkey) is Status.REM_ACCESS_ERR
    assert rig.explained("REM_ACCESS_ERR", "another protection domain")


@pytest.mark.parametrize("kind", ["soft", "infinihost"])
@BOTH
def test_the_other_adapters_refuse_them(kind, service):
    with pytest.raises(VerbError, match="only RC, UC, UD") as refusal:
        Sender(Rig(kind), service)
    assert refusal.value.errno == EOPNOTSUPP


# XRC


@pytest.mark.parametrize("opcode", [Op.SEND, Op.RDMA_WRITE_WITH_IMM, Op.RDMA_READ])
@pytest.mark.parametrize("problem", ["does not exist", "belongs to another XRC domain"])
def test_a_request_for_an_srq_outside_the_domain_ends_both_qps(rig, opcode, problem):
    sender, (receiver, *_) = prepare(rig, Service.XRC)
    stranger = XrcReceiver(rig, 1, file="another")
    for one in (receiver, receiver, stranger):
        one.receive()
    assert sender.do(receiver) is Status.SUCCESS
    number = stranger.srq.number + (problem == "does not exist")
    assert sender.do(stranger, opcode, remote_srqn=number) is Status.REM_INV_REQ_ERR
    assert rig.explained(f"XRC SRQ {number:#x} {problem}")
    assert sender.events == [Event.QP_ACCESS_ERR, Event.QP_LAST_WQE_REACHED]
    assert (sender.qp.query().state, sender.target.query().state) == (QpState.ERR, QpState.ERR)
    assert (len(receiver.completions()), stranger.completions()) == (1, [])


def test_an_srq_can_be_destroyed_in_the_middle_of_a_message(rig):
    sender, (_, receiver, _) = prepare(rig, Service.XRC)
    receiver.receive()
    release = hold_packets(rig, lambda packet: packet.head.name == "XRC_SEND_LAST")
    sender.post(receiver, length=2 * MTU)
    rig.run()
    receiver.srq.destroy()
    release()
    assert statuses(sender.completions()) == [Status.REM_INV_REQ_ERR]
    assert receiver.completions() == []
    assert receiver.memory.read(LANDING + MTU, MTU) == bytes(MTU)


def test_a_message_cannot_change_its_srq(rig):
    sender, (first, second, _) = prepare(rig, Service.XRC)

    def redirect(burst, destination):
        for packet in burst.packets():
            packet.srqn = second.srq.number if packet.tail.ends else packet.srqn
            destination.arrive(packet)

    rig.wire.tamper = redirect
    assert sender.do(first, Op.RDMA_WRITE, 2 * MTU) is Status.REM_INV_REQ_ERR
    assert rig.explained("is not the one to which the message began")


def test_a_target_lives_until_its_last_opener_closes_it_and_each_gets_its_events(rig):
    sender, (_, second, third) = prepare(rig, Service.XRC)
    xrc, number = second.device.xrc, sender.target.number
    openers, events = [xrc.open_target(one.domain, number) for one in (second, third)], []
    for opener in openers:
        opener.on_event = events.append
    sender.target.destroy()
    second.receive()
    assert sender.do(second) is Status.SUCCESS
    assert [one.qpn for one in second.completions()] == [number]
    modify(openers[0], state=QpState.ERR)
    assert (openers[1].query().state, sender.events) == (QpState.ERR, [])
    assert events == [Event.QP_LAST_WQE_REACHED] * 2
    with pytest.raises(VerbError, match="no target QP"):
        xrc.open_target(xrc.open_domain("another"), number)
    for opener in openers:
        opener.destroy()
    with pytest.raises(VerbError, match="no target QP"):
        xrc.open_target(second.domain, number)


def test_a_domain_is_created_and_closed_with_the_errors_of_linux(rig):
    def errno_of(action):
        with pytest.raises(VerbError) as refusal:
            action()
        return refusal.value.errno

    xrc, receiver = rig.devices[1].xrc, XrcReceiver(rig, 1, file="file")
    assert errno_of(lambda: xrc.open_domain("file", is_exclusive=True)) == EINVAL
    assert errno_of(receiver.domain.destroy) == EBUSY
    second = xrc.open_domain("file", may_create=False)
    assert xrc.open_domain().domain is not xrc.open_domain().domain
    for resource in (receiver.srq, receiver.domain, second):
        resource.destroy()
    assert errno_of(lambda: xrc.open_domain("file", may_create=False)) == EAGAIN


def test_an_initiator_executes_no_requests(rig):
    senders = [Sender(rig, Service.XRC, node) for node in (0, 1)]
    for one, other in (senders, senders[::-1]):
        modify(one.qp, **INIT, access_flags=REMOTE)
        peer = {"av": AddressVector(other.lid), "dest_qpn": other.qp.number}
        modify(one.qp, state=QpState.RTR, path_mtu=MTU, rq_psn=0, **peer)
        modify(one.qp, state=QpState.RTS, sq_psn=0, **RETRIES)
    senders[1].address = {}
    assert senders[0].do(senders[1], Op.RDMA_WRITE) is Status.RETRY_EXC_ERR
    assert rig.explained("that QP is of the type XRC_INI")


# DC


def test_a_dci_keeps_its_connection_until_it_turns_away_or_is_idle(rig):
    sender, (first, second, _) = prepare(rig, Service.DC)
    for receiver in (first, first, second):
        assert sender.do(receiver, Op.RDMA_WRITE) is Status.SUCCESS
    rig.run(SECOND)
    opening, write = ["DC_CONNECT", "DC_ACCEPT"], ["DC_RDMA_WRITE_ONLY", "DC_ACKNOWLEDGE"]
    assert rig.wire.names() == [*opening, *write, *write, "DC_DISCONNECT", *opening, *write, "DC_DISCONNECT"]
    assert (first.connections, second.connections, rig.explanations) == ({}, {}, [])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"dc_key": 7}, f"has the access key {KEY:#x}, not 0x7"), ({"remote_qpn": 0x999}, "has no such QP")],
)
def test_a_wrong_key_or_number_uses_up_the_retries_and_harms_nobody_else(rig, fields, cause):
    sender, (receiver, *_) = prepare(rig, Service.DC)
    assert sender.do(receiver, Op.RDMA_WRITE) is Status.SUCCESS
    assert sender.do(receiver, Op.RDMA_WRITE, to=LANDING + SLOT, **fields) is Status.RETRY_EXC_ERR
    assert rig.explained("RETRY_EXC_ERR", cause)
    assert receiver.memory.read(LANDING + SLOT, 8) == bytes(8)
    assert Sender(rig, Service.DC).start_dc().do(receiver, Op.RDMA_WRITE) is Status.SUCCESS


def test_an_error_ends_only_the_connection_of_the_dci_that_caused_it(rig):
    sender, (receiver, *_) = prepare(rig, Service.DC)
    other = Sender(rig, Service.DC, node=2).start_dc()
    receiver.receive(length=4)
    receiver.receive(slot=1)
    assert other.do(receiver, Op.RDMA_WRITE) is Status.SUCCESS
    assert sender.do(receiver) is Status.REM_INV_REQ_ERR
    assert other.do(receiver) is Status.SUCCESS
    short, whole = receiver.completions()
    assert (short.status, whole.status) == (Status.LOC_LEN_ERR, Status.SUCCESS)
    assert (whole.qpn, whole.source_qp, whole.slid) == (receiver.qp.number, other.qp.number, other.lid)


def restart_by_reset(sender):
    modify(sender.qp, state=QpState.RESET)


def restart_with_the_same_number(sender):
    number = sender.qp.number
    sender.qp.destroy()
    sender.device.qp_numbers.turns -= 1
    sender.create_qp()
    assert sender.qp.number == number


@pytest.mark.parametrize("restart", [restart_by_reset, restart_with_the_same_number])
@pytest.mark.parametrize("wait", [MILLISECOND, 100 * SECOND], ids=["connected", "forgotten"])
def test_no_packet_of_an_earlier_connection_is_ever_executed(rig, restart, wait):
    """Every packet comes again later, in any order, although each start uses the same PSN."""
    for seed in range(10):
        receiver, sender, copies = DcReceiver(rig, 1), Sender(rig, Service.DC).start_dc(), []

        def record(burst, destination, copies=copies):
            copies.append((burst, destination))
            if burst.head.name != "DC_DISCONNECT":
                destination.arrive(burst)

        rig.wire.tamper = record
        for step in range(1, 5):
            assert sender.do(receiver, Op.ATOMIC_FETCH_AND_ADD, to=COUNTER, swap_add=1) is Status.SUCCESS
            rig.run(wait)
            for burst, destination in random.Random(seed).sample(copies, len(copies)):
                if burst.head.name != "DC_DISCONNECT":
                    destination.arrive(burst)
            rig.run()
            assert receiver.counter() == step
            restart(sender)
            sender.start_dc()
        rig.run(100 * SECOND)
        assert not receiver.connections


def test_a_message_from_before_a_reset_cannot_follow_one_from_after_it(rig):
    sender, (receiver, *_) = prepare(rig, Service.DC)
    for slot in range(2):
        receiver.receive(slot=slot)
    release = hold_packets(rig, lambda packet: packet.length == 1 or packet.head.name == "DC_DISCONNECT")
    sender.post(receiver, length=1)
    rig.run()
    restart_by_reset(sender)
    assert sender.start_dc().do(receiver, length=2) is Status.SUCCESS
    release()
    assert [one.byte_len for one in receiver.completions()] == [2]


def test_late_packets_of_an_earlier_connection_do_not_disturb_the_next(rig):
    sender, (receiver, *_) = prepare(rig, Service.DC)
    assert sender.do(receiver, Op.RDMA_WRITE) is Status.SUCCESS
    connect, _, _, ack = rig.wire.packets
    restart_by_reset(sender)
    release = hold_packets(rig, lambda packet: packet.head.name == "DC_RDMA_WRITE_ONLY")
    sender.start_dc().post(receiver, Op.RDMA_WRITE)
    rig.run()
    for node, packet in enumerate((ack, connect)):
        rig.subnet.adapters[node].ports[1].arrive(packet)
    assert sender.completions() == []
    release()
    assert statuses(sender.completions()) == [Status.SUCCESS]


def test_a_whole_message_that_arrives_with_the_disconnect_is_delivered(rig):
    sender, (receiver, *_) = prepare(rig, Service.DC)
    receiver.receive()
    release = hold_packets(rig, lambda packet: packet.head.name in ("DC_SEND_ONLY", "DC_DISCONNECT"))
    sender.post(receiver)
    rig.run()
    sender.qp.destroy()
    release()
    assert statuses(receiver.completions()) == [Status.SUCCESS]


@pytest.mark.parametrize("lost", ["DC_SEND_LAST", "DC_DISCONNECT"])
def test_the_receive_of_an_unfinished_message_is_aborted(rig, lost):
    sender, (receiver, *_) = prepare(rig, Service.DC)
    receiver.receive()
    hold_packets(rig, lambda packet: packet.head.name in ("DC_SEND_LAST", lost))
    sender.post(receiver, length=2 * MTU)
    rig.run()
    sender.qp.destroy()
    assert statuses(receiver.completions(10 * SECOND)) == [Status.REM_ABORT_ERR]
    assert not receiver.connections
    assert rig.explained("has not finished its message")


def test_a_connection_outlasts_a_slow_read_and_a_late_receive(rig):
    """The DCT hears no request for eight seconds, which is twice as long as it would wait."""
    receiver, sender = DcReceiver(rig, 1), Sender(rig, Service.DC).start_dc(timeout=18, retry_cnt=0)
    sender.post(receiver, Op.RDMA_WRITE)
    rig.run()
    responses = []
    rig.wire.tamper = lambda burst, port: (
        responses.extend((packet, port) for packet in burst.packets())
        if burst.head.is_response
        else port.arrive(burst)
    )
    sender.post(receiver, Op.RDMA_READ, SLOT, LANDING, SOURCE)
    rig.run()
    for packet, port in responses:
        rig.run(SECOND)
        port.arrive(packet)
    rig.wire.tamper = None
    sender.post(receiver)
    rig.run(10 * SECOND)
    receiver.receive()
    assert statuses(sender.completions(SECOND)) == [Status.SUCCESS] * 3
    assert sender.memory.read(LANDING, SLOT) == receiver.memory.read(SOURCE, SLOT)


def test_a_dct_has_a_bounded_number_of_connections(rig):
    sender, (receiver, *_) = prepare(rig, Service.DC)
    assert sender.do(receiver, Op.RDMA_WRITE) is Status.SUCCESS
    connect, port = rig.wire.packets[0], rig.subnet.adapters[1].ports[1]
    limit = 4096
    for number in range(limit + 10):
        forged = connect.copy()
        forged.source_qp = 0x800000 + number
        port.arrive(forged)
    late = Sender(rig, Service.DC).start_dc(retry_cnt=0)
    late.post(receiver, Op.RDMA_WRITE)
    assert statuses(late.completions(10 * MILLISECOND)) == [Status.RETRY_EXC_ERR]
    assert rig.explained(f"has {limit} connections already")
    assert len(receiver.connections) == limit
    rig.run(10 * SECOND)
    assert not receiver.connections


def test_dc_has_only_the_transitions_of_linux(rig):
    sender, (receiver, *_) = prepare(rig, Service.DC)
    with pytest.raises(VerbError, match="cannot go from RTR to RTS, nor to any other state"):
        modify(receiver.qp, state=QpState.RTS)
    with pytest.raises(VerbError, match="cannot go from RTS to SQD"):
        modify(sender.qp, state=QpState.SQD)
    with pytest.raises(VerbError, match="on DCI does not allow IBV_QP_ACCESS_FLAGS"):
        modify(Sender(rig, Service.DC).qp, **INIT, access_flags=REMOTE)
