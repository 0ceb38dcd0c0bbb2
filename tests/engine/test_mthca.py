"""The driver's operations that no user-space verb reaches."""

import errno

import pytest
from rig import BASE, CAPACITY, REMOTE, Rig, join, noise, statuses

from softhca.adapters.infinihost.core import Stage
from softhca.adapters.infinihost.formats.entries import END_OF_LIST
from softhca.scheduler import SECOND
from softhca.transport.attributes import AddressVector, QpAttributes
from softhca.transport.codes import Access, Event, QpState, Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.verbs.errors import VerbError
from softhca.verbs.qp import QpInit, SpecialQp
from softhca.verbs.requests import ReceiveRequest, SendRequest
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


def test_the_description_and_capabilities_change_in_the_cards_agent(rig):
    device, is_cm = rig.devices[0], 1 << 16
    device.modify_device("renamed")
    assert device.description == "renamed"
    device.modify_port(2, clear_flags=is_cm)
    assert not rig.subnet.adapters[0].ports[2].capabilities & is_cm
    device.modify_port(2, set_flags=is_cm)
    assert rig.subnet.adapters[0].ports[2].capabilities & is_cm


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


def test_a_catastrophic_error_reaches_the_driver_and_darkens_the_ports(rig):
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
