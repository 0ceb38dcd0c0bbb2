"""When endless RNR retries, and messages that find no receive, are explained."""

import pytest
from fuzz.lab import Lab
from fuzz.management import ioctl
from rig import Rig

from softhca.host.ib_mad.mad_qp import RECEIVES
from softhca.host.umad.abi import AgentRegistration2, UmadIoctl
from softhca.mad.messages import MadAddress
from softhca.scheduler import NEVER, SECOND
from softhca.trace import HANG_TIME
from softhca.transport.attributes import AddressVector
from softhca.transport.codes import QpState, Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.wire.headers import GSI_QKEY, GSI_QPN, MULTICAST_QPN, SMI_QPN
from softhca.wire.mad import BASE_VERSION, Mad, MadClass, Method, SmpAttribute, new_smp
from softhca.wire.opcodes import Service
from softhca.wire.route import GlobalRoute

UNRELIABLE = pytest.mark.parametrize("service", [Service.UD, Service.UC])
GROUP, MLID = bytes.fromhex("ff12401bffff00000000000000000001"), 0xC001
VENDOR_CLASS = 0x09
UNREAD_LIMIT = 256 << 20


def test_endless_rnr_retries_are_explained_once_and_go_on(rig):
    a, b = rig.connect()
    a.post(Op.SEND, 8)
    assert (a.sent(HANG_TIME - SECOND), rig.explanations) == ([], [])
    rig.run(2 * HANG_TIME)
    (line,) = rig.explanations
    assert f"QP {b.qp.number:#x} at LID {b.port.lid} has no receive posted" in line
    b.receive(8)
    assert [one.status for one in a.sent(SECOND)] == [Status.SUCCESS]


def test_short_waits_for_a_receive_do_not_add_up(soft):
    a, b = soft.connect()
    for _ in range(3):
        a.post(Op.SEND, 8)
        soft.run(HANG_TIME - SECOND)
        b.receive(8)
        assert len(a.sent(SECOND)) == 1
    assert soft.explanations == []


@UNRELIABLE
def test_a_drop_before_the_first_receive_is_explained_at_once_and_each_is_counted(rig, service):
    a, b = rig.connect(service)
    for _ in range(3):
        a.post(Op.SEND, 8 if service is Service.UD else 5000)
    rig.run()
    (line,) = rig.explanations
    assert (
        f"from QP {a.qp.number:#x} at LID {a.port.lid}: its owner had no receive posted; {service.name}"
        in line
    )
    assert b.port.hw_counters.out_of_buffer == 3


def overrun(rig, service):
    """Sends two messages to a QP that has one receive."""
    a, b = rig.connect(service)
    b.receive(100)
    a.post(Op.SEND, 8)
    a.post(Op.SEND, 8)
    rig.run()
    return a, b


@UNRELIABLE
def test_a_later_drop_is_explained_when_the_traffic_has_stopped(rig, service):
    a, b = overrun(rig, service)
    for _ in range(5):
        b.receive(100)
        a.post(Op.SEND, 8)
        rig.run(SECOND)
    assert rig.explanations == []
    rig.run(2 * HANG_TIME)
    assert len(rig.explanations) == 1
    assert rig.explained("has received nothing for 3 s")
    assert rig.scheduler.next_alarm() == NEVER


def test_a_qp_that_recovers_from_a_drop_says_nothing(rig):
    a, b = overrun(rig, Service.UD)
    for sender, receiver in ((b, a), (a, b)):
        receiver.receive(100)
        sender.post(Op.SEND, 8)
    rig.run(2 * HANG_TIME)
    assert (rig.explanations, b.port.hw_counters.out_of_buffer) == ([], 1)


@pytest.mark.parametrize("state", [QpState.RESET, QpState.ERR])
def test_a_qp_that_ends_after_a_drop_says_nothing(rig, state):
    _, b = overrun(rig, Service.UD)
    b.modify(state=state)
    rig.run(2 * HANG_TIME)
    assert rig.explanations == []


def test_a_member_of_a_group_that_only_sends_is_not_blamed_for_its_own_datagrams(adapter):
    rig = Rig(adapter)
    sender, listener = rig.connect(Service.UD)
    for end in (sender, listener):
        end.qp.attach_multicast(GROUP, MLID)
    ah = sender.device.create_ah(sender.pd, AddressVector(MLID, route=GlobalRoute(GROUP)))
    sender.post(Op.SEND, 8, ah=ah, remote_qpn=MULTICAST_QPN)
    rig.run(2 * HANG_TIME)
    (line,) = rig.explanations
    assert f"at LID {sender.port.lid}: " in line
    assert [end.port.hw_counters.out_of_buffer for end in (sender, listener)] == [1, 1]


def mad_port(lab, node):
    ((port, *_),) = lab.host(node).mad_ports.values()
    return port


def port_of(lab, node):
    return lab.cluster.find(node).first_port


def send_mad(lab, method, node):
    peer = MadAddress(port_of(lab, node).lid, GSI_QPN)
    peer.qkey = GSI_QKEY
    mad = Mad(base_version=BASE_VERSION, mad_class=VENDOR_CLASS, class_version=1, method=method)
    mad_port(lab, "node1").transmit(mad, peer)
    lab.scheduler.run_for(SECOND)


@pytest.mark.parametrize("has_booted", [False, True])
def test_a_request_that_no_agent_serves_is_counted_and_explained_once(adapter, has_booted, caplog):
    with Lab(adapter=adapter) as lab:
        if has_booted:
            lab.host("node2")
        for method in (Method.GET, Method.TRAP, Method.GET_RESPONSE, Method.SEND, Method.SEND):
            send_mad(lab, method, "node2")
        assert port_of(lab, "node2").counters.dropped_mads == 2
    (line,) = caplog.messages
    assert line.startswith("node2: ")
    assert "port 1 dropped class 0x9 Send(attribute 0x0) from LID " in line


def test_mads_for_a_program_that_has_stopped_reading_are_counted_and_explained_once(caplog):
    with Lab() as lab:
        program = lab.open("node2", "umad0")
        methods = bytes([1 << Method.SEND])
        agent = AgentRegistration2(qpn=GSI_QPN, mad_class=VENDOR_CLASS, class_version=1, methods=methods)
        assert ioctl(program, UmadIoctl.REGISTER_AGENT2, agent)
        send_mad(lab, Method.SEND, "node2")
        program.device.file.records.outgoing = bytearray(UNREAD_LIMIT)
        for _ in range(2):
            send_mad(lab, Method.SEND, "node2")
        assert port_of(lab, "node2").counters.dropped_mads == 2
    (line,) = caplog.messages
    assert "256 MiB unread; call umad_recv" in line


@pytest.mark.parametrize("qpn", [SMI_QPN, GSI_QPN])
def test_mads_that_find_the_ports_receives_in_use_are_counted_and_explained_once(adapter, qpn, caplog):
    with Lab(adapter=adapter) as lab:
        sender, target, port = mad_port(lab, "node1"), mad_port(lab, "node2"), port_of(lab, "node2")
        lab.scheduler.run_for(SECOND)
        target.qps[qpn].cq.on_completion = None  # So the receives that complete are not posted again.
        peer, mad = MadAddress(port.lid, qpn), new_smp(Method.GET, SmpAttribute.NODE_INFO)
        if qpn == GSI_QPN:
            peer.qkey, mad.mad_class = GSI_QKEY, MadClass.PERFORMANCE
        for _ in range(RECEIVES + 2):
            sender.transmit(mad, peer)
        lab.scheduler.run_for(SECOND)
        assert (port.hw_counters.out_of_buffer, port.counters.vl15_dropped) == (2, 2 * (qpn == SMI_QPN))
    (line,) = caplog.messages
    assert "dropped a MAD from " in line
