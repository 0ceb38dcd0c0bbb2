"""The optional attributes of the performance management agent."""

from functools import partial

import pytest
from rig import Rig, join

from softhca.agents.answers import answer_mad
from softhca.agents.tables import set_sl_to_vl
from softhca.fabric.capacity.arbiter import NO_HIGH_LIMIT
from softhca.fabric.capacity.flow_control import FlowControl
from softhca.fabric.faults import parse
from softhca.fabric.impairment import Impairment
from softhca.scheduler import SECOND
from softhca.transport.attributes import AddressVector
from softhca.transport.codes import WorkOpcode as Op
from softhca.wire.mad import MadClass, MadStatus, Method
from softhca.wire.opcodes import Service
from softhca.wire.performance import (
    ALL_PORTS,
    CounterSelection,
    LaneCounters,
    LevelCounters,
    PmaMad,
    PortCounters,
    PortRcvErrorDetails,
    PortXmitDiscardDetails,
)
from softhca.wire.performance import PmaAttribute as Attribute

ERROR_LAYOUTS = {
    Attribute.PORT_COUNTERS: PortCounters,
    Attribute.PORT_RCV_ERROR_DETAILS: PortRcvErrorDetails,
    Attribute.PORT_XMIT_DISCARD_DETAILS: PortXmitDiscardDetails,
}


def ask(port, attribute, clear=0, number=None):
    selection = CounterSelection(port_select=number or port.number, counter_select=clear)
    request = PmaMad(base_version=1, mad_class=MadClass.PERFORMANCE, class_version=1, attribute=attribute)
    request.method, request.payload = Method.SET if clear else Method.GET, bytes(selection)
    return PmaMad.parse(answer_mad(port, bytes(request), None))


def by_level(port, attribute, layout=LevelCounters, **options):
    report = layout.parse(ask(port, attribute, **options).payload)
    return {number: count for number, field in enumerate(layout.ROW) if (count := report.get(0, field))}


by_lane = partial(by_level, layout=LaneCounters)


def errors(port):
    found = {}
    for attribute, layout in ERROR_LAYOUTS.items():
        report = layout.parse(ask(port, attribute).payload)
        names = (name for name in layout.FIELDS if name.endswith(("errors", "discards")))
        found |= {name: count for name in names if (count := getattr(report, name))}
    return found


def write_on_level(rig, level, length):
    """Returns the words that the first node has sent."""
    a, b = rig.end(0, Service.UC), rig.end(1, Service.UC)
    a.connect(b, av=AddressVector(b.port.lid, sl=level))
    b.connect(a)
    before = a.port.counters.xmit_data
    a.do(Op.RDMA_WRITE, length)
    return a.port.counters.xmit_data - before


def test_data_is_counted_by_service_level_at_each_hop(rig):
    sent = {level: write_on_level(rig, level, 3000 + 100 * level) for level in (0, 3, 15)}
    source, target = (adapter.ports[1] for adapter in rig.subnet.adapters)
    for sender in (source, target.peer()):
        assert by_level(sender, Attribute.PORT_XMIT_DATA_SL) == sent
        assert by_level(sender.peer(), Attribute.PORT_RCV_DATA_SL) == sent
        assert by_level(sender, Attribute.PORT_RCV_DATA_SL) == {}
    assert by_level(source.peer(), Attribute.PORT_XMIT_DATA_SL, number=ALL_PORTS) == sent


def test_a_reset_clears_only_the_counters_that_it_selects(soft):
    sent = {level: write_on_level(soft, level, 1000) for level in (0, 3, 4)}
    port = soft.subnet.adapters[0].ports[1]
    ask(port, Attribute.PORT_COUNTERS, clear=0xFFFF)
    assert by_level(port, Attribute.PORT_XMIT_DATA_SL) == sent
    again = write_on_level(soft, 0, 8)
    assert by_level(port, Attribute.PORT_XMIT_DATA_SL, clear=0b1001) == {4: sent[4]}
    assert port.counters.xmit_data == again == write_on_level(soft, 0, 8)
    assert by_level(port, Attribute.PORT_XMIT_DATA_SL) == {0: again, 4: sent[4]}


def spoil(rig, port, spec):
    Impairment(port, rig.scheduler, seed=0).add(*parse(spec))


def corrupt(rig, entry, exit_port):
    spoil(rig, entry.peer(), "corrupt=100%")
    return entry, {"rcv_errors": 3, "symbol_errors": 3, "local_physical_errors": 3}


def drop(rig, entry, exit_port):
    spoil(rig, exit_port, "drop=100%")
    return exit_port, {"xmit_discards": 3, "inactive_discards": 3}


def remove_route(rig, entry, exit_port):
    entry.node.lft[exit_port.peer().lid] = 0xFF
    return entry, {"rcv_switch_relay_errors": 3, "dlid_mapping_errors": 3}


def misroute(rig, entry, exit_port):
    entry.node.lft[exit_port.peer().lid] = other = 3
    return entry.node.ports[other].peer(), {"rcv_errors": 3, "malformed_packet_errors": 3}


def close_level(rig, entry, exit_port):
    set_sl_to_vl(entry, entry.number << 8 | exit_port.number, b"\xff" * 64)
    return entry, {"rcv_switch_relay_errors": 3, "vl_mapping_errors": 3}


def lower_mtu(rig, entry, exit_port):
    exit_port.mtu = 512
    return exit_port, {"xmit_discards": 3, "neighbor_mtu_discards": 3}


def unplug(rig, entry, exit_port):
    exit_port.link.unplug()
    return exit_port, {"xmit_discards": 3, "inactive_discards": 3}


@pytest.mark.parametrize("slowdown", [None, 1000])
@pytest.mark.parametrize("damage", [corrupt, drop, remove_route, misroute, close_level, lower_mtu, unplug])
def test_each_lost_packet_is_counted_once_with_its_cause(damage, slowdown):
    rig = Rig("soft", nodes=3)
    FlowControl(rig.subnet, rig.scheduler, slowdown).update()
    a, b = rig.connect(Service.UC)
    port, expected = damage(rig, a.port.peer(), b.port.peer())
    a.do(Op.RDMA_WRITE, 3 * 1024)
    ports = [one for node in rig.subnet.nodes for one in node.ports.values()]
    assert {one: found for one in ports if (found := errors(one))} == {port: expected}
    for attribute in (Attribute.PORT_RCV_ERROR_DETAILS, Attribute.PORT_XMIT_DISCARD_DETAILS):
        ask(port, attribute, clear=0xFFFF)
    assert errors(port).keys() == expected.keys() & PortCounters.FIELDS.keys()


def congest(level):
    """The second node's link is the slow one. Returns the ends, and the switch's port that leads there."""
    rig = Rig("soft", nodes=3)
    flow_control = FlowControl(rig.subnet, rig.scheduler, 1000)
    a, b = (rig.end(node, Service.UC, size=1 << 20) for node in (0, 1))
    a.connect(b, av=AddressVector(b.port.lid, sl=level))
    b.connect(a)
    flow_control.set_rate(b.port.link, 10e6)
    rig.run()
    return a, b, b.port.peer()


def test_waiting_is_counted_on_its_lane_and_stops_at_the_highest_value():
    a, _, _ = congest(level=2)
    a.do(Op.RDMA_WRITE, 1 << 20)
    assert a.port.counters.xmit_wait > 0xFFFF
    assert by_lane(a.port, Attribute.PORT_VL_XMIT_WAIT_COUNTERS, clear=0b011) == {2: 0xFFFF}
    assert by_lane(a.port, Attribute.PORT_VL_XMIT_WAIT_COUNTERS, clear=0b100) == {}
    a.do(Op.RDMA_WRITE, 192 << 10)
    waits = by_lane(a.port, Attribute.PORT_VL_XMIT_WAIT_COUNTERS)
    assert waits.keys() == {2}


@pytest.mark.parametrize("cause", ["hoq_lifetime_discards", "switch_lifetime_discards"])
def test_packets_that_outlive_a_lifetime_are_the_congestion_of_their_lane(cause):
    a, b, port = congest(level=3)
    if cause == "hoq_lifetime_discards":
        port.head_of_queue_life = 0
        port.high_priority, port.vl_high_limit = bytes([0, 1]).ljust(16, b"\0"), NO_HIGH_LIMIT
        port.update_transmitter()
        other, target = (a.rig.end(node, Service.UC, size=1 << 20) for node in (2, 1))
        join(other, target)
        other.post(Op.RDMA_WRITE, 1 << 20)  # It has priority on VL0, so VL3 stands still.
    else:
        port.node.lifetime = 0
    a.post(Op.RDMA_WRITE, 1 << 20)
    a.rig.run(10 * SECOND)
    lost = sum(one.counters.rcv_packets for one in port.node.by_number) - b.port.counters.rcv_packets
    assert lost > 0
    assert errors(port) == {"xmit_discards": lost, cause: lost}
    assert by_lane(port, Attribute.SW_PORT_VL_CONGESTION) == {3: lost}
    assert sum(by_level(port, Attribute.PORT_XMIT_DATA_SL).values()) == port.counters.xmit_data
    assert by_lane(port, Attribute.SW_PORT_VL_CONGESTION, clear=1 << 3) == {}


def test_a_full_counter_leaves_its_neighbours_alone(soft):
    port = soft.subnet.adapters[0].ports[1]
    port.counters.neighbor_mtu_discards = 1 << 16
    port.xmit_by_level.add(5, 1 << 32)
    assert errors(port) == {"neighbor_mtu_discards": 0xFFFF}
    assert by_level(port, Attribute.PORT_XMIT_DATA_SL) == {5: 0xFFFFFFFF}


def test_only_a_switch_counts_congestion(soft):
    port = soft.subnet.adapters[0].ports[1]
    assert ask(port, Attribute.SW_PORT_VL_CONGESTION).status == MadStatus.UNSUPPORTED_ATTRIBUTE
    assert ask(port.peer(), Attribute.SW_PORT_VL_CONGESTION).status == MadStatus.OK
