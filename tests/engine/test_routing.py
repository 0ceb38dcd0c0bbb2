import pytest
from hypothesis import given
from hypothesis import strategies as st

from softhca.fabric.faults import parse
from softhca.fabric.impairment import Impairment
from softhca.fabric.inbox import Inbox
from softhca.fabric.subnet import Subnet
from softhca.management.manager import SubnetManager
from softhca.scheduler import MILLISECOND, SECOND, Scheduler
from softhca.wire.burst import Burst, LossReport
from softhca.wire.headers import TIME_UNIT
from softhca.wire.opcodes import OPCODES

MLID = 0xC000


class CountingInbox(Inbox):
    def __init__(self):
        super().__init__(Scheduler())
        self.count = 0

    def put(self, burst, port):
        self.count += 1


def build(switch_count, cables):
    """One adapter on port 1 of each switch."""
    subnet = Subnet()
    for number in range(switch_count):
        adapter, switch = subnet.add_adapter(f"node{number}", 1), subnet.add_switch(f"switch{number}", 36)
        adapter.inbox = CountingInbox()
        subnet.connect(adapter.ports[1], switch.ports[1])
    for index, (one, other) in enumerate(cables):
        subnet.connect(subnet.switches[one].ports[2 + 2 * index], subnet.switches[other].ports[3 + 2 * index])
    manager = SubnetManager(subnet)
    manager.sweep()
    return subnet, manager


def send(adapter, dlid):
    burst = Burst(OPCODES[0x64], OPCODES[0x64])
    burst.dlid, burst.loss_report = dlid, LossReport()
    adapter.ports[1].send(burst, 0)
    return burst.loss_report.reason


@st.composite
def connected_graphs(draw):
    count = draw(st.integers(1, 8))
    tree = [(number, draw(st.integers(0, number - 1))) for number in range(1, count)]
    switch = st.integers(0, count - 1)
    return count, tree + draw(st.lists(st.tuples(switch, switch), max_size=8))


@given(connected_graphs())
def test_every_adapter_reaches_every_other(graph):
    subnet, _ = build(*graph)
    for source in subnet.adapters:
        for target in subnet.adapters:
            assert send(source, target.ports[1].lid) == ""
    assert {adapter.inbox.count for adapter in subnet.adapters} == {len(subnet.adapters)}


@given(connected_graphs(), st.data())
def test_multicast_reaches_each_member_once_from_anywhere(graph, data):
    subnet, _ = build(*graph)
    members = data.draw(st.lists(st.sampled_from(subnet.adapters), unique=True))
    for member in members:
        member.listen_to_multicast(member.ports[1], MLID, True)
    sender = data.draw(st.sampled_from(subnet.adapters))
    send(sender, MLID)
    expected = [int(adapter in members and adapter is not sender) for adapter in subnet.adapters]
    assert [adapter.inbox.count for adapter in subnet.adapters] == expected


def test_counters_rise_along_the_shortest_path_only():
    subnet, _ = build(3, [(0, 1), (1, 2), (0, 2)])
    send(subnet.adapters[0], subnet.adapters[2].ports[1].lid)
    used = [(link.near.counters.xmit_data, link.far.counters.xmit_data) for link in subnet.links]
    words = (8 + 12 + 8 + 4) // 4
    assert used == [(words, 0), (0, 0), (0, words), (0, 0), (0, 0), (words, 0)]


def test_a_pulled_cable_loses_packets_until_the_next_sweep():
    subnet, manager = build(3, [(0, 1), (1, 2), (0, 2)])
    source, _, target = subnet.adapters
    lid = target.ports[1].lid
    subnet.links[-1].unplug()
    assert "DOWN" in send(source, lid)
    assert subnet.links[-1].near.counters.xmit_discards == 1
    manager.sweep()
    assert (send(source, lid), target.inbox.count) == ("", 1)


def test_a_wrong_table_misroutes_and_a_loop_ends():
    subnet, _ = build(2, [(0, 1)])
    source, target = subnet.adapters
    lid = target.ports[1].lid
    subnet.switches[1].lft[lid] = 3
    assert "routing loop" in send(source, lid)
    subnet.switches[0].lft[lid] = 1
    assert "which has LID" in send(source, lid)
    assert source.inbox.count == target.inbox.count == 0


def slow_loop(fault, lifetime):
    """The second switch sends the target's packets back to the first, over a cable with a fault."""
    subnet, _ = build(2, [(0, 1)])
    source, target = subnet.adapters
    scheduler, lid = Scheduler(), target.ports[1].lid
    subnet.switches[1].lft[lid] = 3
    for switch in subnet.switches:
        switch.lifetime = lifetime
    port = subnet.switches[0].ports[2]
    Impairment(port, scheduler, seed=0).add(*parse(fault))
    send(source, lid)
    return subnet, scheduler, port


@pytest.mark.parametrize("fault", ["delay=1ms", "reorder=100%"])
@pytest.mark.parametrize(("code", "effective_code"), [(0, 0), (12, 12), (19, 19), (31, 19)])
def test_a_packet_in_a_slow_loop_lives_as_long_as_the_switch_allows(fault, code, effective_code):
    _, scheduler, port = slow_loop(fault, code)
    scheduler.run_for(10 * SECOND)
    assert port.counters.xmit_packets == (TIME_UNIT << effective_code) // MILLISECOND + 1
    assert port.counters.rcv_switch_relay_errors == 1


def test_a_packet_leaves_a_loop_that_is_mended_within_its_lifetime():
    subnet, scheduler, _ = slow_loop("delay=1ms", 18)
    scheduler.run_for(100 * MILLISECOND)
    target = subnet.adapters[1]
    subnet.switches[1].lft[target.ports[1].lid] = 1
    scheduler.run_for(SECOND)
    assert target.inbox.count == 1


def test_packets_in_a_loop_end_when_its_delay_becomes_zero():
    subnet, scheduler, port = slow_loop("delay=1ms", 18)
    source, target = subnet.adapters
    send(source, target.ports[1].lid)
    port.egress.set_delay(0, scheduler)
    scheduler.run_for(SECOND)
    assert subnet.switches[1].ports[3].counters.rcv_switch_relay_errors == 2


def test_a_long_delay_is_no_loop_and_neither_is_a_duplicate():
    subnet, _ = build(3, [(0, 1), (1, 2)])
    scheduler = Scheduler()
    for link in subnet.links:
        impairment = Impairment(link.near, scheduler, seed=0)
        for fault in parse("delay=5s,duplicate=100%"):
            impairment.add(fault)
    send(subnet.adapters[0], subnet.adapters[2].ports[1].lid)
    scheduler.run_for(60 * SECOND)
    assert subnet.adapters[2].inbox.count == 2**3
