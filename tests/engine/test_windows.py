import pytest
from rig import BASE, join, statuses

from softhca.scheduler import SECOND
from softhca.transport.codes import Access, CompletionFlags, QpState, Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.transport.windows import WindowType
from softhca.transport.work import Binding
from softhca.verbs.errors import VerbError

BINDABLE = Access.LOCAL_WRITE | Access.MW_BIND


def bind(end, window, region, length=100, access=Access.REMOTE_WRITE):
    binding = Binding(window.rkey, window.rkey + 1, region.lkey, BASE + 1000, length, access)
    return end.do(Op.BIND_MW, binding=binding).status


def bound(end, kind, **options):
    window, region = end.device.alloc_mw(end.pd, kind), end.register(BINDABLE)
    assert bind(end, window, region, **options) is Status.SUCCESS
    return window, region


@pytest.mark.parametrize("kind", WindowType)
@pytest.mark.parametrize(
    ("opcode", "to"), [(Op.RDMA_WRITE, 999), (Op.RDMA_WRITE, 1001), (Op.RDMA_READ, 1000)]
)
def test_a_window_opens_only_its_own_range_and_rights(modern, kind, opcode, to):
    a, b = modern.connect()
    window, _ = bound(b, kind)
    data = a.fill(100)
    assert a.do(Op.RDMA_WRITE, 100, to=1000, rkey=window.rkey).status is Status.SUCCESS
    assert a.do(opcode, 100, to=to, rkey=window.rkey).status is Status.REM_ACCESS_ERR
    assert b.read(102, 999) == b"\0" + data + b"\0"


def test_a_zero_based_window_starts_at_address_zero(modern):
    a, b = modern.connect()
    window, _ = bound(b, WindowType.TYPE_2, access=Access.REMOTE_WRITE | Access.ZERO_BASED)
    data = a.fill(8)
    a.do(Op.RDMA_WRITE, 8, remote_address=4, rkey=window.rkey)
    assert b.read(8, 1004) == data


def test_send_with_invalidate_closes_the_window_and_tells_the_receiver(modern):
    a, b = modern.connect()
    window, _ = bound(b, WindowType.TYPE_2)
    b.receive(4096)
    a.do(Op.SEND_WITH_INV, 3000, invalidate_rkey=window.rkey)
    (got,) = b.received()
    assert (got.flags, got.invalidated_rkey) == (CompletionFlags.WITH_INV, window.rkey)
    assert a.do(Op.RDMA_WRITE, 8, to=1000, rkey=window.rkey).status is Status.REM_ACCESS_ERR


@pytest.mark.parametrize("length", [0, 8, 3000])
def test_a_refused_send_with_invalidate_is_the_receivers_error_alone(modern, length):
    a, b = modern.connect()
    for _ in range(3):
        b.receive(4096)
    a.post(Op.SEND, 8)
    a.post(Op.SEND_WITH_INV, length, invalidate_rkey=b.mr.rkey)
    a.post(Op.SEND, 8)
    assert statuses(a.sent(SECOND)) == [Status.SUCCESS, Status.SUCCESS, Status.RETRY_EXC_ERR]
    assert statuses(b.received()) == [Status.SUCCESS, Status.MW_BIND_ERR, Status.WR_FLUSH_ERR]
    assert (b.state, b.events) == (QpState.ERR, [])
    assert modern.explained("SEND with invalidate", "not the current key of a memory window")


def test_a_refused_local_invalidate_is_a_bind_error_and_leaves_the_window(modern):
    a, b = modern.connect()
    window, _ = bound(b, WindowType.TYPE_2)
    c, d = modern.end(0), modern.end(1, pd=b.pd)
    join(c, d)
    assert d.do(Op.LOCAL_INV, invalidate_rkey=window.rkey).status is Status.MW_BIND_ERR
    assert a.do(Op.RDMA_WRITE, 8, to=1000, rkey=window.rkey).status is Status.SUCCESS


@pytest.mark.parametrize(
    ("kind", "status"), [(WindowType.TYPE_1, Status.SUCCESS), (WindowType.TYPE_2, Status.REM_ACCESS_ERR)]
)
def test_only_a_type_1_window_serves_other_qps(modern, kind, status):
    _, b = modern.connect()
    window, _ = bound(b, kind)
    c, d = modern.end(0), modern.end(1, pd=b.pd)
    join(c, d)
    assert c.do(Op.RDMA_WRITE, 8, to=1000, rkey=window.rkey).status is status


def test_a_type_2_window_must_be_invalidated_before_the_next_bind(modern):
    _, b = modern.connect()
    window, region = bound(b, WindowType.TYPE_2)
    assert b.do(Op.LOCAL_INV, invalidate_rkey=window.rkey).status is Status.SUCCESS
    assert bind(b, window, region) is Status.SUCCESS
    assert bind(b, window, region) is Status.MW_BIND_ERR


def test_binding_needs_the_regions_consent(modern):
    _, b = modern.connect()
    assert bind(b, b.device.alloc_mw(b.pd, WindowType.TYPE_1), b.mr) is Status.MW_BIND_ERR
    assert modern.explained("lacks", "MW_BIND")


def test_a_region_stays_while_a_window_is_bound_to_it(modern):
    _, b = modern.connect()
    window, region = bound(b, WindowType.TYPE_1)
    with pytest.raises(VerbError, match="window"):
        region.destroy()
    window.destroy()
    region.destroy()
