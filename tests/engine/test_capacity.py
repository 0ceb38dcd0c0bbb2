"""Links with a capacity, on the virtual clock."""

from collections import defaultdict
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rig import ADAPTERS, statuses
from slow_links import EDR, MESSAGE, MTU, SLOWDOWN, Flow, SlowRig

from softhca.fabric.capacity.arbiter import EMPTY_TABLE, NO_HIGH_LIMIT
from softhca.fabric.rates import Width, data_rate
from softhca.scheduler import MILLISECOND, SECOND
from softhca.transport.codes import QpState, Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.wire.headers import NO_LIFETIME, PSN_MASK
from softhca.wire.opcodes import Service
from softhca.wire.sa import RATE_CODES

BUFFER = 128 << 10
PAYLOAD = MTU / (MTU + 28)  # the share of a link that is left after the headers of a full packet
KINDS = [
    (Op.RDMA_WRITE, Service.RC),
    (Op.RDMA_READ, Service.RC),
    (Op.SEND, Service.RC),
    (Op.SEND, Service.UC),
    (Op.SEND, Service.UD),
]


def near(*rates):
    return pytest.approx([rate * PAYLOAD for rate in rates], rel=0.03)


def table(*entries):
    return bytes(byte for entry in entries for byte in entry).ljust(len(EMPTY_TABLE), b"\0")


@st.composite
def busy_trees(draw):
    """A tree of switches, which has no credit loop, with links of all kinds and flows on three lanes."""
    switches = draw(st.integers(1, 4))
    cables = [(number, draw(st.integers(0, number - 1))) for number in range(1, switches)]
    nodes = draw(st.lists(st.integers(0, switches - 1), min_size=2, max_size=5))
    rig = SlowRig(
        draw(st.sampled_from(ADAPTERS)), nodes, cables, draw(st.sampled_from([None, 100, SLOWDOWN]))
    )
    links = st.sampled_from(range(len(rig.links)))
    for index in draw(st.lists(links, max_size=2)):
        rig.narrow(rig.links[index], Width.X1)
    for index, rate in draw(st.dictionaries(links, st.sampled_from([3e6, 4e7, 1e9]), min_size=1)).items():
        rig.flow_control.set_rate(rig.links[index], rate)
    rig.run(0)
    ends = st.permutations(range(len(nodes))).map(lambda order: order[:2])
    sizes = st.sampled_from([1, MTU, MTU + 1, 50_000, 300_000])
    plans = st.tuples(ends, st.sampled_from(KINDS), sizes, st.integers(0, 2), st.sampled_from([8, 10, 14]))
    flows = [
        Flow(rig, *pair, *kind, size=size, sl=sl, timeout=timeout)
        for pair, kind, size, sl, timeout in draw(st.lists(plans, min_size=1, max_size=6))
    ]
    for flow in flows:
        flow.post(draw(st.integers(1, 5)))
    return rig, flows


def check_rates(rig):
    """A burst is recorded at its beginning or at its end, so the first and the last are left out."""
    for port, crossings in rig.crossings.items():
        if (capacity := port.link.capacity) is not None:
            for span in (3, 10, len(crossings)):
                for window in (crossings[start : start + span] for start in range(len(crossings) - span + 1)):
                    bits = 8 * sum(crossing.size for crossing in window[1:-1])
                    assert bits * SECOND <= capacity * (window[-1].time - window[0].time)


def check_order(rig):
    """Each link carries each packet of a flow once, in the order of their PSNs."""
    for crossings in rig.crossings.values():
        flows = defaultdict(list)
        for burst in (crossing.burst for crossing in crossings):
            if burst.length:
                flows[burst.slid, burst.dlid, burst.dest_qp].append(burst)
        for bursts in flows.values():
            assert all(later.psn == (one.psn + one.count) & PSN_MASK for one, later in pairwise(bursts))


def check_buffers(rig):
    for switch in rig.subnet.switches:
        entries = [port.peer() for port in switch.by_number if port.peer()]
        lanes = sum(len({crossing.burst.vl for crossing in rig.crossings.get(port, ())}) for port in entries)
        assert rig.most_held[switch] <= lanes * BUFFER


@settings(max_examples=60)
@given(busy_trees())
def test_links_keep_to_their_rates_lose_nothing_and_hold_little(busy):
    rig, flows = busy
    rig.run(60 * SECOND)
    assert all(flow.has_arrived() for flow in flows)
    assert (rig.total("xmit_discards"), rig.total("retries")) == (0, 0)
    check_rates(rig)
    check_order(rig)
    check_buffers(rig)


@settings(max_examples=25)
@given(busy_trees(), st.integers(0, 300 * MILLISECOND), st.floats(1e6, 1e9) | st.none())
def test_a_rate_may_change_or_end_while_packets_wait(busy, moment, rate):
    rig, flows = busy
    rig.run(moment)
    for link in rig.links:
        rig.flow_control.set_rate(link, rate)
    rig.run(120 * SECOND)
    assert all(flow.has_arrived() for flow in flows)
    assert (rig.total("xmit_discards"), rig.total("retries")) == (0, 0)
    check_order(rig)


@pytest.mark.parametrize(("opcode", "service"), KINDS)
def test_one_flow_gets_the_rate_of_its_link(adapter, opcode, service):
    rig = SlowRig(adapter)
    rate = data_rate(rig.links[0].width, rig.links[0].speed) / SLOWDOWN
    assert rig.rates(Flow(rig, 0, 1, opcode, service)) == near(rate)


def test_headers_count():
    rig = SlowRig("soft", slowdown=100 * SLOWDOWN)
    lrh, bth, reth, icrc, vcrc_and_delimiters = 8, 12, 16, 4, 4
    share = 16 / (lrh + bth + reth + 16 + icrc + vcrc_and_delimiters)
    assert rig.rates(Flow(rig, 0, 1, size=16)) == pytest.approx([EDR / 100 * share], rel=0.01)


def test_a_narrow_link_holds_the_sender_back_and_the_port_before_it_waits():
    rig = SlowRig("soft", [0, 1], [(0, 1)])
    rig.narrow(rig.links[1], Width.X1)
    assert rig.rates(Flow(rig, 0, 1)) == near(EDR / 4)
    waited = {port: port.egress.waited / rig.scheduler.now for port in rig.crossings if port.egress.waited}
    assert waited == pytest.approx({rig.links[0].near: 0.75, rig.links[2].near: 0.75}, abs=0.02)
    counters = rig.links[0].near.counters
    assert counters.xmit_wait / counters.xmit_data == pytest.approx(3, rel=0.1)


def test_an_adapter_shares_its_link_evenly_between_its_qps(adapter):
    rig = SlowRig(adapter, slowdown=SLOWDOWN // 5 if "infinihost" in adapter else SLOWDOWN)
    flows = [
        Flow(rig, 0, 1, *kind, size=size)
        for kind, size in zip(KINDS[:4], [MESSAGE, 2 * MESSAGE] * 2, strict=True)
    ]
    rates = rig.rates(*flows, duration=3 * SECOND)
    assert rates == pytest.approx([sum(rates) / 4] * 4, rel=0.05)


def test_a_switch_shares_a_link_evenly_between_its_other_ports():
    rig = SlowRig("soft", [0] * 4)
    flows = [Flow(rig, 1, 0), Flow(rig, 2, 0, Op.SEND, Service.UD), *(Flow(rig, 3, 0) for _ in range(2))]
    assert rig.rates(*flows, duration=3 * SECOND) == near(EDR / 3, EDR / 3, EDR / 6, EDR / 6)


@pytest.mark.parametrize("service", [Service.RC, Service.UD])
@pytest.mark.parametrize(("gigabits", "data_bits"), [(2.5, 2e9), (5, 4e9), (10, 8e9)])
def test_a_static_rate_slows_its_own_flow_only(adapter, service, gigabits, data_bits):
    rig = SlowRig(adapter)
    slow = Flow(rig, 0, 1, Op.SEND, service, size=2 * MTU, static_rate=RATE_CODES[gigabits])
    rest = (data_rate(rig.links[0].width, rig.links[0].speed) - data_bits) / SLOWDOWN
    assert rig.rates(slow, Flow(rig, 0, 1), duration=2 * SECOND) == near(data_bits / SLOWDOWN, rest)
    if service is Service.RC:
        assert slow.source.qp.query().av.static_rate == RATE_CODES[gigabits]


@pytest.mark.parametrize(
    ("low", "high", "limit", "shares"),
    [
        (table((0, 192), (1, 64)), EMPTY_TABLE, 0, (3 / 4, 1 / 4)),
        (table((0, 64), (1, 64), (0, 64)), EMPTY_TABLE, 0, (2 / 3, 1 / 3)),
        (table((0, 64)), table((1, 64)), NO_HIGH_LIMIT, (0, 1)),
        (table((0, 64)), table((1, 64)), 0, (1 / 2, 1 / 2)),
        (table((0, 64)), table((1, 64)), 2, (1 / 5, 4 / 5)),
    ],
)
def test_the_arbitration_tables_share_a_link_between_lanes(low, high, limit, shares):
    rig = SlowRig("soft", [0] * 3)
    port = rig.links[2].far
    port.low_priority, port.high_priority, port.vl_high_limit = low, high, limit
    port.update_transmitter()
    flows = [Flow(rig, sl, 2, sl=sl, size=MESSAGE // 2) for sl in (0, 1)]
    assert rig.rates(*flows, duration=2 * SECOND) == near(*(EDR * share for share in shares))


@pytest.mark.parametrize(("sl", "lane", "share"), [(0, 0, 1 / 8), (1, 0, 1 / 8), (1, 1, 7 / 8)])
def test_an_incast_slows_an_innocent_flow_on_its_own_lane_only(sl, lane, share):
    """Node 0 and seven nodes of the other switch send to node 2. The innocent flow goes from 1 to 3."""
    rig = SlowRig("soft", [0, 0] + [1] * 9, [(0, 1)])
    for link in rig.links:
        for port in (link.near, link.far):
            port.sl_to_vl = dict.fromkeys(range(37), bytes([0, lane]))
    incast = [Flow(rig, source, 2) for source in (0, *range(4, 11))]
    innocent, *_ = rig.rates(Flow(rig, 1, 3, sl=sl), *incast, duration=2 * SECOND)
    assert innocent == pytest.approx(EDR * share, rel=0.1)


def test_a_long_link_still_reaches_its_rate():
    rig = SlowRig("soft")
    for port in (rig.links[0].near, rig.links[0].far):
        port.egress.set_delay(50 * MILLISECOND, rig.scheduler)
    assert rig.rates(Flow(rig, 0, 1, timeout=16)) == near(EDR)


def test_a_lost_peer_still_ends_in_a_retry_error_on_a_busy_link(adapter):
    rig = SlowRig(adapter, [0] * 3)
    lost, other = Flow(rig, 0, 1), Flow(rig, 0, 2)
    lost.post(20)
    other.post(100)
    rig.run(10 * MILLISECOND)
    lost.poll()
    rig.links[1].unplug()
    assert Status.RETRY_EXC_ERR in statuses(lost.source.sent(20 * SECOND))
    assert other.has_arrived()


def test_a_link_that_goes_down_gives_back_the_buffers_of_its_packets():
    rig = SlowRig("soft", [0] * 3)
    rig.narrow(rig.links[1], Width.X1)
    Flow(rig, 0, 1, Op.SEND, Service.UC).post(10)
    rig.run(50 * MILLISECOND)
    rig.links[1].unplug()
    assert rig.rates(Flow(rig, 0, 2)) == near(EDR)
    assert rig.links[1].far.counters.xmit_discards > 0


def test_a_qp_that_is_destroyed_while_it_waits_leaves_the_link_to_the_others(adapter):
    rig = SlowRig(adapter)
    flows = [Flow(rig, 0, 1) for _ in range(3)]
    for flow in flows:
        flow.post(10)
    rig.run(10 * MILLISECOND)
    flows[0].source.qp.destroy()
    flows[1].source.modify(state=QpState.RESET)
    rig.run(2 * SECOND)
    assert flows[2].has_arrived()
    assert not rig.scheduler.is_busy()


def ring(lifetime, head_of_queue_life):
    """Each of five switches has two nodes, which send to the next switch but one."""
    rig = SlowRig("soft", [*range(5)] * 2, [(number, (number + 1) % 5) for number in range(5)])
    for switch in rig.subnet.switches:
        switch.lifetime = lifetime
        for port in switch.by_number:
            port.head_of_queue_life = head_of_queue_life
    flows = [Flow(rig, node, (node + 2) % 10, Op.SEND, Service.UC) for node in range(10)]
    for flow in flows:
        flow.post(30)
    return rig, flows


@pytest.mark.parametrize(
    ("lifetimes", "counter"),
    [((18, NO_LIFETIME), "switch_lifetime_discards"), ((NO_LIFETIME, 18), "hoq_lifetime_discards")],
)
def test_either_lifetime_breaks_a_credit_loop(caplog, lifetimes, counter):
    rig, flows = ring(*lifetimes)
    rig.run(SECOND)
    assert rig.total("xmit_discards") == 0
    rig.run(300 * SECOND)
    assert rig.total("xmit_discards") == rig.total(counter) > 0
    assert [len(flow.source.send_cq.poll(100)) for flow in flows] == [30] * 10
    (line,) = (line for line in caplog.messages if "credit loop has deadlocked" in line)
    assert "switch1:3 VL 0 -> switch2:4 VL 0 -> switch3:4 VL 0 -> switch4:4 VL 0 -> switch5:4 VL 0" in line


def test_without_lifetimes_a_credit_loop_stays(caplog):
    rig, flows = ring(NO_LIFETIME, NO_LIFETIME)
    rig.run(10 * SECOND)
    assert rig.total("xmit_discards") == 0
    assert max(flow.poll() for flow in flows) < 30
    assert any("for ever" in line for line in caplog.messages)


def test_a_short_lifetime_discards_behind_a_slow_link_as_on_hardware():
    """With code 0, a packet may wait for 4 µs, which is less than a full buffer takes to drain."""
    rig = SlowRig("soft", [0] * 3)
    rig.subnet.switches[0].lifetime = 0
    for source in (0, 1):
        Flow(rig, source, 2, Op.SEND, Service.UC).post(10)
    rig.run(SECOND)
    assert rig.links[2].far.counters.switch_lifetime_discards > 0


def test_a_routing_loop_ends_under_flow_control():
    rig = SlowRig("soft", [0, 1], [(0, 1)])
    flow = Flow(rig, 0, 1, Op.SEND, Service.UD)
    rig.subnet.switches[1].lft[flow.target.port.lid] = rig.links[2].far.number
    flow.post(100)
    rig.run(SECOND)
    assert rig.total("rcv_switch_relay_errors") == 100


def test_a_looping_packet_counts_at_the_port_through_which_it_has_come_back():
    rig = SlowRig("soft", [0, 1], [(0, 1), (1, 2), (2, 0)])
    flow, ring = Flow(rig, 0, 1, Op.SEND, Service.UD), rig.links[2:]
    for link in ring:
        link.near.node.lft[flow.target.port.lid] = link.near.number
    flow.post()
    rig.run(SECOND)
    assert rig.total("looping_errors") == ring[-1].far.counters.looping_errors == 1


def test_without_a_limit_nothing_is_held():
    rig = SlowRig("soft", slowdown=None)
    flow = Flow(rig, 0, 1)
    for rate, has_arrived in ((None, True), (1e6, False), (None, True)):
        rig.flow_control.set_rate(rig.links[1], rate)
        rig.run(0)
        flow.post(10)
        rig.run(0)
        assert flow.has_arrived() is has_arrived


@pytest.mark.parametrize(("opcode", "service"), KINDS)
@pytest.mark.parametrize("delayed", [(0,), (2,), (0, 2)])
def test_a_first_rate_keeps_the_order_of_what_is_on_delayed_links(adapter, opcode, service, delayed):
    rig = SlowRig(adapter, [0, 1], [(0, 1)], slowdown=None)
    for index in delayed:
        rig.links[index].near.egress.set_delay(MILLISECOND, rig.scheduler)
    flow = Flow(rig, 0, 1, opcode, service, timeout=14)
    for _ in range(2):
        flow.post(5)
        rig.run(MILLISECOND * 3 // 4)
    rig.flow_control.set_rate(rig.links[1], 4e7)
    rig.run(0)
    flow.post(5)
    rig.run(10 * SECOND)
    assert flow.has_arrived()
    assert rig.total("retries") == 0
    assert all(rig.links[index].near.egress.delay() == MILLISECOND for index in delayed)


def test_the_clock_lets_go_of_the_transmitters_when_the_last_rate_ends():
    """Their alarms for slowed lifetimes would keep them for hours."""
    rig = SlowRig("soft", slowdown=None)
    flow = Flow(rig, 0, 1)
    for rate in (1e6, None):
        rig.flow_control.set_rate(rig.links[1], rate)
        rig.run(0)
        flow.post(2)
        rig.run(3 * SECOND)
        assert bool(rig.flow_control.clock.steps) == (rate is not None)


@pytest.mark.parametrize("depth", [1, 100])
@pytest.mark.parametrize(("step_time", "is_too_slow"), [(MILLISECOND, False), (40 * MILLISECOND, True)])
def test_a_daemon_that_is_too_slow_says_so(caplog, depth, step_time, is_too_slow):
    """Each step of the scheduler takes this long. The program posts again only when its queue is empty."""
    rig = SlowRig("soft")
    flow = Flow(rig, 0, 1, size=10 * MESSAGE, timeout=0)
    while rig.scheduler.now < 8 * SECOND:
        if flow.poll() == flow.posted:
            flow.post(depth)
        rig.scheduler.step(rig.scheduler.now + step_time)
    assert any("cannot keep up" in line for line in caplog.messages) is is_too_slow
