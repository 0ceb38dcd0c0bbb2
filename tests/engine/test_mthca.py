"""The operations of the mthca driver that docs/infinihost.md lists.

Those of QPs, CQs and SRQs are tested on every adapter, in test_states.py, test_unreliable.py and
test_queues.py.
"""

import errno

import pytest
from rig import BASE, CAPACITY, EVERYTHING, QKEY, REMOTE, Rig, join, noise, statuses

from softhca.adapters.infinihost.core import Stage
from softhca.adapters.infinihost.formats.entries import END_OF_LIST
from softhca.fabric.port_states import PortState
from softhca.scheduler import SECOND
from softhca.transport.attributes import AddressVector, QpAttributes
from softhca.transport.codes import Access, Event, QpState, Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.verbs.attributes import CoreCapability
from softhca.verbs.errors import VerbError
from softhca.verbs.qp import QpInit, SpecialQp
from softhca.verbs.requests import ReceiveRequest, SendRequest
from softhca.wire.mad import MadClass, Method, NodeInfo, PortCapability, PortInfo, Smp, SmpAttribute
from softhca.wire.opcodes import Service

PAGE = 4096
GSI_QKEY = 0x80010000
IOVA = 0x5000_0000


@pytest.fixture(params=["infinihost", "infinihost-tavor"])
def adapter(request):
    return request.param


def contents(window):
    return window.buffer.read(0, window.size)


def test_a_remapped_fmr_reaches_the_new_pages_and_its_old_key_is_refused(rig):
    a, b = rig.connect()
    old, new = ([b.device.bus.allocate(PAGE) for _ in range(2)] for _ in range(2))
    fmr = b.device.alloc_fmr(b.pd, Access.LOCAL_WRITE | REMOTE, 2)
    keys, written = [], []
    for seed, pages in enumerate((old, new)):
        fmr.map([page.start for page in pages], IOVA)
        keys.append(fmr.rkey)
        written.append(a.fill(2 * PAGE, seed=seed))
        assert a.do(Op.RDMA_WRITE, 2 * PAGE, remote_address=IOVA, rkey=fmr.rkey).status is Status.SUCCESS
    a.fill(8, seed=9)
    assert a.do(Op.RDMA_WRITE, 8, remote_address=IOVA, rkey=keys[0]).status is Status.REM_ACCESS_ERR
    assert [b"".join(map(contents, pages)) for pages in (old, new)] == written


def test_an_unmapped_fmr_is_closed_and_only_then_can_be_freed(rig):
    a, b = rig.connect()
    fmr = b.device.alloc_fmr(b.pd, Access.LOCAL_WRITE | REMOTE, 1)
    fmr.map([b.device.bus.allocate(PAGE).start], IOVA)
    assert a.do(Op.RDMA_READ, 8, remote_address=IOVA, rkey=fmr.rkey).status is Status.SUCCESS
    with pytest.raises(VerbError, match="still mapped"):
        fmr.destroy()
    fmr.unmap()
    assert a.do(Op.RDMA_READ, 8, remote_address=IOVA, rkey=fmr.rkey).status is Status.REM_ACCESS_ERR
    fmr.destroy()


def test_a_dma_mr_reaches_what_the_bus_was_granted_and_no_more(rig):
    a, b = rig.connect()
    page, mr = b.device.bus.allocate(PAGE), b.device.get_dma_mr(b.pd, Access.LOCAL_WRITE | REMOTE)
    data = a.fill(PAGE)
    assert a.do(Op.RDMA_WRITE, PAGE, remote_address=page.start, rkey=mr.rkey).status is Status.SUCCESS
    assert contents(page) == data
    assert a.do(Op.RDMA_WRITE, 8, remote_address=page.start + PAGE, rkey=mr.rkey).status is Status.REM_OP_ERR


def test_qp1_sends_with_headers_that_the_driver_built(rig):
    ends, qps = [rig.end(0), rig.end(1)], []
    for end in ends:
        qp = end.device.create_qp(
            end.pd, QpInit(Service.UD, end.send_cq, end.recv_cq, CAPACITY, special=SpecialQp(1, 1))
        )
        qp.modify(QpAttributes(state=QpState.INIT, pkey_index=0, qkey=GSI_QKEY))
        qp.modify(QpAttributes(state=QpState.RTR))
        qp.modify(QpAttributes(state=QpState.RTS, sq_psn=0))
        qps.append(qp)
    a, b = ends
    mad = b"\x01\x07\x02\x03" + noise(252)
    a.memory.write(0, mad)
    qps[1].post_receive(ReceiveRequest([b.segment(296)]))
    ah = a.device.create_ah(a.pd, AddressVector(b.port.lid))
    qps[0].post_send(SendRequest(Op.SEND, [a.segment(256)], ah=ah, remote_qpn=1, qkey=GSI_QKEY))
    assert statuses(a.sent()) == [Status.SUCCESS]
    (got,) = b.received()
    assert (got.qpn, got.source_qp, got.slid, got.byte_len) == (1, 1, a.port.lid, 296)
    assert b.read(256, 40) == mad


def smp(attribute, method=Method.GET, payload=b""):
    request = Smp(base_version=1, class_version=1, mad_class=MadClass.SUBNET_LID_ROUTED, method=method)
    request.attribute, request.payload = attribute, payload
    return bytes(request)


def ask_agent(device, *request, port=1):
    return Smp.parse(device.process_mad(port, smp(*request))).payload


def test_the_attributes_are_those_of_the_card(rig, adapter):
    attributes = rig.devices[1].attributes
    model = {"infinihost": (25218, "5.3.0"), "infinihost-tavor": (25208, "4.8.930")}[adapter]
    assert (attributes.vendor_part_id, attributes.firmware) == model
    assert (attributes.node_guid, attributes.phys_port_cnt) == (rig.subnet.adapters[1].guid, 2)


def test_a_new_description_is_what_the_node_answers(rig):
    device = rig.devices[0]
    device.modify_device("renamed")
    assert ask_agent(device, SmpAttribute.NODE_DESCRIPTION).rstrip(b"\0") == b"renamed"


def test_a_port_query_follows_the_link(rig):
    device = rig.devices[0]
    port = device.query_port(1)
    assert (port.state, port.lid, port.max_mtu) == (
        PortState.ACTIVE,
        rig.subnet.adapters[0].ports[1].lid,
        2048,
    )
    rig.wire.unplug()
    rig.run()
    assert device.query_port(1).state is PortState.DOWN


def test_a_ports_capabilities_change_in_the_cards_agent(rig):
    device, is_cm = rig.devices[0], PortCapability.COMMUNICATION_MANAGEMENT
    device.modify_port(2, clear_flags=is_cm)
    assert not rig.subnet.adapters[0].ports[2].capabilities & is_cm
    device.modify_port(2, set_flags=is_cm)
    assert rig.subnet.adapters[0].ports[2].capabilities & is_cm


def test_the_count_of_qkey_violations_is_reset_only_on_request(rig):
    a, b = rig.connect(Service.UD)
    b.receive(100)
    a.send(8, qkey=QKEY + 1)
    b.device.modify_port(1)
    assert b.device.query_port(1).qkey_viol_cntr == 1
    b.device.modify_port(1, reset_qkey_counter=True)
    assert b.device.query_port(1).qkey_viol_cntr == 0


def test_a_ports_immutable_data_has_the_protocol_and_the_sizes_of_its_tables(rig):
    data = rig.devices[0].port_immutable(2)
    assert (data.pkey_tbl_len, data.gid_tbl_len, data.max_mad_size) == (64, 32, 256)
    assert data.core_cap_flags is CoreCapability.INFINIBAND


def test_pkeys_are_read_from_the_ports_own_table(rig):
    device = rig.devices[0]
    rig.subnet.adapters[0].ports[2].pkeys[33] = 0x8123
    assert [device.query_pkey(port, 33) for port in (1, 2)] == [0, 0x8123]
    with pytest.raises(VerbError, match="expected 0 to 63"):
        device.query_pkey(2, 64)


def test_gids_are_read_from_the_ports_own_table(rig):
    device, port = rig.devices[0], rig.subnet.adapters[0].ports[2]
    prefix = port.gids[0][:8]
    port.gids[9] = prefix + noise(8)
    assert [device.query_gid(2, index) for index in (0, 9)] == [port.gids[0], port.gids[9]]
    assert device.query_gid(1, 9) == prefix + bytes(8)


def test_the_cards_agent_answers_mads_for_the_port_that_is_named(rig):
    device = rig.devices[0]
    info = NodeInfo.parse(ask_agent(device, SmpAttribute.NODE_INFO, port=2))
    assert (info.node_guid, info.local_port) == (rig.subnet.adapters[0].guid, 2)
    assert device.process_mad(1, smp(SmpAttribute.NODE_INFO, Method.TRAP)) is None


def test_a_mad_that_sets_the_lid_changes_it_and_tells_the_listeners(rig):
    device, events = rig.devices[0], []
    device.listeners.append(lambda *event: events.append(event))
    info = PortInfo.parse(ask_agent(device, SmpAttribute.PORT_INFO))
    info.lid, info.state, info.physical_state = 77, 0, 0
    ask_agent(device, SmpAttribute.PORT_INFO, Method.SET, bytes(info))
    assert (device.query_port(1).lid, events) == (77, [(Event.LID_CHANGE, 1)])


def test_a_region_of_another_pd_is_refused(rig):
    a, _ = rig.connect()
    foreign = a.register(EVERYTHING, pd=a.device.alloc_pd())
    assert a.do(Op.RDMA_WRITE, 8, lkey=foreign.lkey).status is Status.LOC_PROT_ERR


def test_a_destroyed_region_is_refused(rig):
    a, b = rig.connect()
    region = b.register(EVERYTHING)
    assert a.do(Op.RDMA_WRITE, 8, rkey=region.rkey).status is Status.SUCCESS
    region.destroy()
    assert a.do(Op.RDMA_WRITE, 8, rkey=region.rkey).status is Status.REM_ACCESS_ERR


def test_destroyed_objects_leave_the_card_and_the_bus(rig):
    device = rig.devices[0]
    card = device.hardware.pci
    regions, end = set(card.keys.owned), rig.end(0)
    srq = device.create_srq(end.pd, 4, 1)
    ah = device.create_ah(end.pd, AddressVector(1))
    end.connect(rig.end(1))
    assert (len(card.queues.qps), len(card.queues.cqs), len(card.queues.srqs)) == (1, 2, 1)
    windows = len(card.bus.slots)
    for resource in (ah, srq, end.qp, end.send_cq, end.recv_cq, end.mr, end.pd):
        resource.destroy()
    assert (card.queues.qps, card.queues.cqs, card.queues.srqs) == ({}, {}, {})
    assert set(card.keys.owned) == regions
    assert len(card.bus.slots) < windows


def test_an_mtu_beyond_the_cards_is_refused(rig):
    with pytest.raises(VerbError) as refusal:
        rig.connect(path_mtu=4096)
    assert refusal.value.errno == errno.EINVAL


def test_closing_the_driver_stops_the_card_and_takes_back_all_memory(rig):
    a, b = rig.connect()
    b.receive(8)
    card = b.device.hardware.pci
    b.device.close()
    assert (card.stage, card.bus.slots, card.queues.qps) == (Stage.BOOT, {}, {})
    assert a.send(8).status is Status.RETRY_EXC_ERR
    assert not rig.explained("failed with")


def test_a_catastrophic_error_reaches_the_driver_and_takes_the_ports_down(rig):
    a, b = rig.end(0), rig.end(1)
    join(a, b)
    events = []
    b.device.listeners.append(lambda event, port: events.append(event))
    b.device.hardware.pci.fail("a test says so")
    rig.run(SECOND)
    assert Event.DEVICE_FATAL in events
    assert a.do(Op.RDMA_WRITE, 8, remote_address=BASE).status is Status.RETRY_EXC_ERR


def test_on_tavor_the_key_that_ends_a_list_is_also_a_real_key():
    a, b = Rig("infinihost-tavor").connect()
    regions = (b.register(Access.LOCAL_WRITE) for _ in range(END_OF_LIST))
    b.receive(8, lkey=next(region.lkey for region in regions if region.lkey == END_OF_LIST))
    data = a.fill(8)
    assert (a.send(8).status, b.read(8)) == (Status.SUCCESS, data)
