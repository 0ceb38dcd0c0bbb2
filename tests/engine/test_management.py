"""MADs between hosts, switches and the built-in manager, on a virtual clock."""

import random
import re
from ipaddress import IPv6Address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rig import ADAPTERS, count_objects, noise

from softhca.adapters.kinds import KINDS
from softhca.agents.firmware import install_firmware, smp_burst
from softhca.fabric.port_states import PortState
from softhca.fabric.subnet import Subnet
from softhca.host.ib_mad.port import MadPort
from softhca.mad.dispatch import Agent, Dispatcher
from softhca.mad.messages import MadAddress, message_of
from softhca.mad.rmpp import RmppSender
from softhca.management.builtin import BuiltinManager
from softhca.management.groups import BROADCAST_MGID
from softhca.scheduler import MILLISECOND, SECOND, Scheduler, Timer
from softhca.transport.codes import Event
from softhca.wire.headers import PERMISSIVE_LID
from softhca.wire.mad import SMP_DATA_OFFSET, Mad, MadClass, Method, PortInfo, Smp, SmpAttribute, new_smp
from softhca.wire.sa import McMemberRecord, NodeRecord, PathRecord, SaMad, SaStatus, Selector

MGID = IPv6Address("ff12:401b:ffff::1").packed


class Client(Agent):
    def __init__(self, dispatcher):
        super().__init__(True)
        self.dispatcher, self.heard = dispatcher, []
        dispatcher.register(self)

    def receive(self, message, peer):
        self.heard.append(message.read(0, message.size))

    def time_out(self, transaction):
        self.heard.append(None)


class Lab:
    """Three booted adapters behind one switch."""

    def __init__(self, adapter):
        self.scheduler, self.subnet, self.kind = Scheduler(), Subnet(), KINDS[adapter]
        for number in range(3):
            self.kind.equip(self.subnet.add_adapter(f"node{number}", 1))
        self.subnet.connect_to_one_switch()
        install_firmware(self.subnet.nodes, self.scheduler)
        BuiltinManager(self.subnet, self.scheduler).sweep()
        self.ports = [one.ports[1] for one in self.subnet.adapters]
        self.devices = [
            self.kind.boot(one, self.scheduler, lambda line: None) for one in self.subnet.adapters
        ]
        self.clients = [
            Client(MadPort(device, 1, self.scheduler, device.description).dispatcher)
            for device in self.devices
        ]
        self.scheduler.run_for(SECOND)

    def ask(self, mad, lid, qpn, node=0):
        client = self.clients[node]
        client.dispatcher.send(client, mad, MadAddress(lid, qpn), 10 * MILLISECOND)
        self.scheduler.run_for(20 * MILLISECOND)
        return client.heard.pop()

    def smp(self, method, lid, payload=b"", m_key=0):
        smp = new_smp(method, SmpAttribute.PORT_INFO, payload)
        smp.m_key = m_key
        answer = self.ask(smp, lid, 0)
        return answer and PortInfo.parse(Smp.parse(answer).payload)

    def sa(self, method, kind, node=0, **components):
        mask = sum(1 << kind.COMPONENTS.index(name) for name in components)
        mad = SaMad(base_version=1, mad_class=3, class_version=2, method=method, attribute=kind.ATTRIBUTE)
        mad.component_mask, mad.payload = mask, bytes(kind(**components))
        answer = self.ask(mad, self.ports[node].sm_lid, 1, node)
        if status := SaMad.parse(answer.ljust(256, b"\0")).status:
            return status
        if method == Method.GET_TABLE:
            return [kind.parse(answer, offset) for offset in range(56, len(answer), kind.SIZE)]
        return kind.parse(answer, 56)


@pytest.fixture(params=ADAPTERS)
def lab(request):
    return Lab(request.param)


def test_a_driver_hears_of_its_lid_when_its_port_comes_up_late(lab):
    port, events = lab.ports[1], []
    lid = port.lid
    lab.devices[1].listeners.append(lambda event, number: events.append(event))
    port.power(False)
    port.lid = port.sm_lid = port.pkeys[0] = 0
    lab.scheduler.run_for(SECOND)
    port.power(True)
    lab.scheduler.run_for(SECOND)
    assert (port.state, port.lid, port.sm_lid) == (PortState.ACTIVE, lid, lab.ports[0].sm_lid)
    assert port.pkeys[0] == 0xFFFF
    assert {Event.LID_CHANGE, Event.PKEY_CHANGE, Event.PORT_ACTIVE} <= set(events)
    lab.scheduler.run_for(60 * SECOND)
    assert not lab.scheduler.alarms


@pytest.mark.parametrize("field", ["sm_lid", "sm_sl"])
def test_the_soft_adapter_reports_a_new_manager_and_a_card_does_not(adapter, field):
    lab, events = Lab(adapter), []
    lab.devices[1].listeners.append(lambda event, number: events.append((event, number)))
    lid = lab.ports[1].lid
    info = lab.smp(Method.GET, lid)
    info.state = info.physical_state = 0
    lab.smp(Method.SET, lid, bytes(info))
    assert events == []
    setattr(info, field, 9)
    lab.smp(Method.SET, lid, bytes(info))
    assert getattr(lab.devices[1].query_port(1), field) == 9
    assert events == ([(Event.SM_CHANGE, 1)] if adapter == "soft" else [])


def test_paths_are_found_by_gid_and_obey_selectors(lab):
    near, far, _ = lab.ports
    ends = {"sgid": near.gids[0], "dgid": far.gids[0], "path_count": 1, "pkey": 0xFFFF, "traffic_class": 5}
    path = lab.sa(Method.GET, PathRecord, **ends)
    assert (path.slid, path.dlid, 128 << path.mtu, path.traffic_class) == (near.lid, far.lid, near.mtu, 5)
    assert lab.sa(Method.GET, PathRecord, **ends, mtu=3, mtu_selector=Selector.LESS).mtu == 2
    assert lab.sa(Method.GET, PathRecord, **ends, mtu=5, mtu_selector=Selector.GREATER) == SaStatus.NO_RECORDS
    assert lab.sa(Method.GET, PathRecord, **ends | {"pkey": 0x8001}) == SaStatus.NO_RECORDS
    assert len(lab.sa(Method.GET_TABLE, PathRecord)) == 16
    assert lab.sa(Method.GET_TABLE, NodeRecord, lid=999) == []
    assert lab.sa(Method.GET, NodeRecord) == SaStatus.TOO_MANY_RECORDS
    far.link.unplug()
    lab.scheduler.run_for(SECOND)
    assert lab.sa(Method.GET, PathRecord, **ends) == SaStatus.NO_RECORDS


def test_groups_are_joined_created_and_left_as_ipoib_does_it(lab):
    table = lab.subnet.switches[0].mft

    def member(node, method, mgid, join_state=1, **more):
        gid = lab.ports[node].gids[0]
        return lab.sa(method, McMemberRecord, node, mgid=mgid, port_gid=gid, join_state=join_state, **more)

    broadcast = member(0, Method.SET, BROADCAST_MGID, pkey=0xFFFF)
    assert (broadcast.qkey, broadcast.mlid, broadcast.mtu, table[0xC000]) == (0x0B1B, 0xC000, 4, [1])
    assert member(1, Method.SET, BROADCAST_MGID, qkey=1) == SaStatus.REQUEST_INVALID
    assert member(1, Method.SET, MGID) == SaStatus.INSUFFICIENT_COMPONENTS
    names = (
        "qkey",
        "mtu_selector",
        "mtu",
        "traffic_class",
        "pkey",
        "rate_selector",
        "rate",
        "sl",
        "flow_label",
    )
    group = member(1, Method.SET, MGID, **{name: getattr(broadcast, name) for name in names})
    assert member(2, Method.SET, MGID).mlid == member(0, Method.SET, MGID, 4).mlid == group.mlid != 0xC000
    assert table[group.mlid] == [2, 3]
    assert len(lab.sa(Method.GET_TABLE, McMemberRecord, mgid=MGID)) == 3
    assert member(1, Method.DELETE, MGID).join_state == 1
    assert table[group.mlid] == [3]
    lab.ports[2].link.unplug()
    assert lab.sa(Method.GET_TABLE, McMemberRecord, mgid=MGID) == []
    assert group.mlid not in table


def test_an_m_key_guards_a_port_until_its_lease_ends(lab):
    lid = lab.ports[1].lid
    info = lab.smp(Method.GET, lid)
    info.state = info.physical_state = 0
    info.m_key, info.m_key_protection, info.m_key_lease = 77, 2, 5
    lab.smp(Method.SET, lid, bytes(info))
    assert lab.smp(Method.GET, lid) is None
    assert lab.smp(Method.GET, lid, m_key=77).m_key_violations == 1
    lab.scheduler.run_for(10 * SECOND)
    assert lab.smp(Method.SET, lid, bytes(info)) is None
    lab.scheduler.run_for(10 * SECOND)
    assert lab.smp(Method.GET, lid).m_key == 77


def directed_smp(attribute, *ports):
    smp = new_smp(Method.GET, attribute)
    smp.mad_class, smp.initial_path, smp.hop_count = (
        MadClass.SUBNET_DIRECTED_ROUTE,
        bytes([0, *ports]),
        len(ports),
    )
    smp.dr_slid = smp.dr_dlid = PERMISSIVE_LID
    return smp


def test_a_directed_route_may_begin_by_lid_and_its_response_ends_so(lab):
    near, _, far = lab.ports
    from_the_switch = directed_smp(SmpAttribute.PORT_INFO, 3)
    from_the_switch.dr_slid = near.lid
    assert PortInfo.parse(lab.ask(from_the_switch, near.sm_lid, 0), SMP_DATA_OFFSET).lid == far.lid


def mad_lines(trace):
    """Without the transaction ids, which depend on how many agents have been registered."""
    lines = [record.getMessage() for record in trace.records if record.name == "softhca.trace.mad"]
    return [re.sub(r", transaction 0x\w+", "", line) for line in lines]


def test_the_trace_follows_a_directed_route_there_and_back(lab, trace):
    lab.ask(directed_smp(SmpAttribute.NODE_INFO, 1, 2), PERMISSIVE_LID, 0)
    assert mad_lines(trace) == [
        "node0: port 1 sends SubnGet(NodeInfo) to directed path 0,1,2: modifier 0x0",
        "switch1: port 2 forwards SubnGet(NodeInfo): modifier 0x0",
        "node1: port 1 receives SubnGet(NodeInfo) from directed path 0,1,2: modifier 0x0",
        "node1: firmware answers with SubnGetResp(NodeInfo): modifier 0x0, status OK",
        "node1: port 1 sends SubnGetResp(NodeInfo) to directed path 0,1,2: modifier 0x0, status OK",
        "switch1: port 1 forwards SubnGetResp(NodeInfo): modifier 0x0, status OK",
        "node0: port 1 receives SubnGetResp(NodeInfo) from directed path 0,1,2: modifier 0x0, status OK",
    ]
    assert len(set(re.findall(r"transaction (0x\w+)", trace.text))) == 1


def test_the_trace_shows_what_a_switch_answers_and_refuses(lab, trace):
    near, switch = lab.ports[0].lid, lab.ports[0].sm_lid
    smp = new_smp(Method.GET, SmpAttribute.PORT_INFO)
    smp.modifier = 99
    lab.ask(smp, switch, 0)
    assert mad_lines(trace)[1:4] == [
        f"switch1: port 1 receives SubnGet(PortInfo) from LID {near}: modifier 0x63",
        "switch1: firmware answers with SubnGetResp(PortInfo): modifier 0x63, status INVALID_VALUE",
        f"switch1: port 0 sends SubnGetResp(PortInfo) to LID {near}: modifier 0x63, status INVALID_VALUE",
    ]
    lab.sa(Method.GET_TABLE, NodeRecord)
    table = f"node0: port 1 receives SubnAdmGetTableResp(NodeRecord) from LID {switch}: modifier 0x0"
    assert f"{table}, RMPP segment 3 (the last), status OK" in mad_lines(trace)


def test_the_trace_shows_retransmissions_and_the_timeout(lab, trace):
    client = lab.clients[0]
    mad = Mad(base_version=1, mad_class=9, method=0x33, attribute=0x77)
    client.dispatcher.send(client, mad, MadAddress(999, 1), MILLISECOND, 1)
    lab.scheduler.run_for(SECOND)
    unnamed = "class 0x9 method 0x33 (attribute 0x77) to LID 999: modifier 0x0"
    actions = (
        "port 1 sends",
        "gets no response and retransmits",
        "port 1 sends",
        "gets no response and gives up on",
    )
    assert mad_lines(trace) == [f"node0: {action} {unnamed}" for action in actions]
    assert client.heard == [None]


@settings(max_examples=60)
@given(st.integers(0, 30_000), st.integers(0, 2**32))
def test_rmpp_delivers_any_length_over_a_lossy_wire(length, seed):
    scheduler, chance, ends = Scheduler(), random.Random(seed), []
    losses = set(chance.sample(range(40), 3))
    numbers = iter(range(10**6))

    def wire_to(index):
        def transmit(mad, peer):
            if next(numbers) not in losses:
                Timer(scheduler, lambda: ends[index].dispatcher.deliver(mad, peer)).start(1)

        return transmit

    ends += [Client(Dispatcher(scheduler, wire_to(index), f"end{index}")) for index in (1, 0)]
    ends[1].dispatcher.serve(ends[1], MadClass.SUBNET_ADMINISTRATION, 2, [Method.SET])
    head = SaMad(base_version=1, mad_class=3, class_version=2, method=Method.SET, is_active=True)
    ends[0].dispatcher.send(ends[0], message_of(bytes(head)[:56] + noise(length, seed)), MadAddress(1, 1))
    scheduler.run_for(100 * SECOND)
    assert {message[56:] for message in ends[1].heard} == {noise(length, seed)}
    assert ends[0].heard == []


@pytest.mark.usefixtures("no_garbage_collector")
def test_a_long_message_is_freed_without_the_garbage_collector(lab):
    before = count_objects(RmppSender.__name__)
    assert lab.sa(Method.GET_TABLE, NodeRecord)
    assert count_objects(RmppSender.__name__) == before


def test_a_datagram_longer_than_a_mad_does_not_end_management(lab):
    burst = smp_burst(message_of(bytes(1024)), lab.ports[1].lid, lab.ports[0].lid)
    burst.length = burst.mtu = 1024
    lab.ports[1].send(burst, 0)
    lab.scheduler.run_for(MILLISECOND)
    assert lab.smp(Method.GET, lab.ports[2].lid).lid == lab.ports[2].lid


@pytest.mark.usefixtures("trace")
def test_random_mads_harm_nobody():
    lab, chance = Lab("soft"), random.Random(0)
    attributes = [*SmpAttribute, 0x01, 0x1D, 0x35, 0x38]
    for number in range(4000):
        mad = Mad.parse(bytes(chance.choice([0, 0, 0, 1, chance.randrange(256)]) for _ in range(256)))
        mad.base_version, mad.mad_class = 1, chance.choice([1, 3, 4, 0x81])
        mad.class_version, mad.transaction = 2 if mad.mad_class == 3 else 1, number
        mad.method, mad.attribute = chance.choice(list(Method)), chance.choice(attributes)
        mad.modifier = chance.choice([0, 1, mad.modifier])
        if mad.mad_class in (1, 0x81) and mad.attribute in (0x12, 0x15, 0x16, 0x17, 0x19):
            mad.method = Method.GET  # a manager may break the subnet
        client = lab.clients[0]
        client.dispatcher.send(client, mad, MadAddress(chance.randint(1, 4), int(mad.mad_class in (3, 4))))
        lab.scheduler.run_for(MILLISECOND)
    assert len(lab.sa(Method.GET_TABLE, NodeRecord, node=1)) == 4
