from errno import EBUSY

import pytest
from rig import QKEY, Rig, statuses

from softhca.transport.attributes import AddressVector
from softhca.transport.codes import CompletionFlags, QpState, Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.verbs.errors import VerbError
from softhca.wire.headers import Grh
from softhca.wire.opcodes import Service
from softhca.wire.route import GlobalRoute

GROUP = bytes.fromhex("ff12401bffff00000000000000000001")
MLID = 0xC001


def test_uc_sends_and_writes_without_acks(rig):
    a, b = rig.connect(Service.UC)
    data = a.fill(2500)
    b.receive(2500)
    a.send(2500)
    a.do(Op.RDMA_WRITE, 2500, to=2500)
    assert b.read(5000) == data * 2
    assert all(name.startswith("UC_") for name in rig.wire.names())


@pytest.mark.parametrize("lost", ["UC_SEND_FIRST", "UC_SEND_MIDDLE", "UC_SEND_LAST"])
def test_uc_drops_a_damaged_message_and_gives_its_receive_to_the_next(rig, lost):
    a, b = rig.connect(Service.UC)
    data = a.fill(6000)
    b.receive(3000, wr_id=1)
    b.receive(3000, wr_id=2)
    rig.wire.drop_next(lost)
    assert a.send(3000).status is a.send(2900, offset=3000).status is Status.SUCCESS
    assert [(got.wr_id, got.byte_len) for got in b.received()] == [(1, 2900)]
    assert b.read(2900) == data[3000:5900]


def test_uc_drops_a_write_with_a_bad_key_and_stays_up(rig):
    a, b = rig.connect(Service.UC)
    a.fill(8)
    assert a.do(Op.RDMA_WRITE, 8, rkey=5).status is Status.SUCCESS
    assert b.is_untouched()
    assert b.state is QpState.RTS


def test_uc_has_no_read(modern):
    a, _ = modern.connect(Service.UC)
    assert a.do(Op.RDMA_READ, 8).status is Status.LOC_QP_OP_ERR


@pytest.mark.parametrize("service", [Service.UC, Service.UD])
def test_a_send_error_stops_only_the_send_queue_until_it_is_restarted(rig, service):
    a, b = rig.connect(service)
    a.receive(100)
    b.receive(100)
    a.qp.post_send(a.request(Op.SEND, 8, lkey=3), a.request(Op.SEND, 8))
    assert statuses(a.sent()) == [Status.LOC_PROT_ERR, Status.WR_FLUSH_ERR]
    assert a.state is QpState.SQE
    b.send(8)
    assert statuses(a.received()) == [Status.SUCCESS]
    a.modify(state=QpState.RTS)
    a.send(8)
    assert statuses(b.received()) == [Status.SUCCESS]


def test_a_datagram_lands_after_40_bytes_and_names_its_sender(rig):
    a, b = rig.connect(Service.UD)
    data = a.fill(100)
    b.receive(140)
    a.send(100)
    (got,) = b.received()
    assert (got.byte_len, got.source_qp, got.slid, got.flags) == (140, a.qp.number, a.port.lid, 0)
    assert b.read(140) == bytes(40) + data


def test_a_global_datagram_brings_its_grh(rig):
    a, b = rig.connect(Service.UD)
    b.receive(200)
    route = GlobalRoute(b.port.gids[0], hop_limit=9, flow_label=5)
    a.send(101, ah=a.device.create_ah(a.pd, AddressVector(b.port.lid, route=route)))
    assert b.received()[0].flags == CompletionFlags.GRH
    grh = Grh.parse(b.read(40))
    assert (grh.ip_version, grh.sgid, grh.dgid) == (6, a.port.gids[0], b.port.gids[0])
    assert (grh.hop_limit, grh.flow_label, grh.payload_length) == (9, 5, 12 + 8 + 104 + 4)


def test_a_wrong_qkey_is_dropped_and_counted_and_the_top_bit_means_my_own(rig):
    a, b = rig.connect(Service.UD)
    b.receive(100)
    a.send(8, qkey=QKEY + 1)
    assert (b.received(), b.device.query_port(1).qkey_viol_cntr) == ([], 1)
    assert rig.explained("Q_Key 0x1235", "0x1234")
    a.send(8, qkey=0x80000000)
    assert len(b.received()) == 1


def test_a_datagram_with_no_receive_is_lost_for_good(rig):
    a, b = rig.connect(Service.UD)
    assert a.send(8).status is Status.SUCCESS
    b.receive(100)
    assert b.received() == []


def test_a_datagram_too_long_for_its_receive_is_dropped_and_the_receive_takes_the_next(rig):
    a, b = rig.connect(Service.UD)
    b.receive(140, wr_id=7)
    data = a.fill(101)
    a.send(101)
    assert (b.received(), b.is_untouched()) == ([], True)
    assert rig.explained("dropped a datagram of 101 bytes", "holds 140")
    a.send(100)
    assert [(got.wr_id, got.status) for got in b.received()] == [(7, Status.SUCCESS)]
    assert b.read(100, 40) == data[:100]


def test_a_datagram_longer_than_the_mtu_is_the_senders_error(rig):
    a, _ = rig.connect(Service.UD)
    assert a.send(a.device.query_port(1).active_mtu + 1).status is Status.LOC_LEN_ERR


def test_multicast_reaches_the_attached_qps_and_no_other_port(adapter):
    rig = Rig(adapter, nodes=3)
    sender, neighbour, first, second, outsider = ends = [
        rig.end(node, Service.UD) for node in (0, 0, 1, 1, 2)
    ]
    for end in ends:
        end.connect(first)
        end.receive(100)
        end.receive(100)
    for end in (neighbour, first, second):
        end.qp.attach_multicast(GROUP, MLID)
    data = sender.fill(20)
    ah = sender.device.create_ah(sender.pd, AddressVector(MLID, route=GlobalRoute(GROUP)))
    sender.send(20, ah=ah, remote_qpn=0xFFFFFF)
    assert [len(end.received()) for end in ends] == [0, 1, 1, 1, 0]
    assert first.read(20, 40) == second.read(20, 40) == data
    assert (first.port.counters.multicast_rcv_packets, outsider.port.counters.rcv_packets) == (1, 0)
    with pytest.raises(VerbError) as refusal:
        first.qp.destroy()
    assert refusal.value.errno == EBUSY
    first.qp.detach_multicast(GROUP, MLID)
    sender.send(20, ah=ah, remote_qpn=0xFFFFFF)
    assert [len(end.received()) for end in ends] == [0, 1, 0, 1, 0]
