"""Switches that enforce partitions, and the traps for bad keys."""

import struct

import pytest
from rig import QKEY, Rig

from softhca.agents.firmware import install_firmware
from softhca.agents.port_info import get_port_info, set_port_info
from softhca.agents.tables import get_pkeys, set_pkeys
from softhca.fabric.ethernet import Ethernet
from softhca.host.ib_mad.port import MadPort
from softhca.management.builtin import BuiltinManager
from softhca.scheduler import SECOND
from softhca.transport.codes import Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.wire.headers import MANAGEMENT_VL, TIME_UNIT
from softhca.wire.mad import BadKeyNotice, Method, NodeType, PortInfo, Refused, Smp, SwitchPkeyNotice
from softhca.wire.opcodes import Service

FULL, LIMITED, OTHER = 0x8010, 0x0010, 0x8020


def enforce(port, pkeys, inbound=False, outbound=False):
    """Sets a switch's port as a manager does."""
    set_pkeys(port, port.number << 16, struct.pack(f">{len(pkeys)}H", *pkeys).ljust(64, b"\0"))
    info = PortInfo.parse(get_port_info(port, port.number))
    info.state = info.physical_state = 0
    info.enforces_inbound, info.enforces_outbound = inbound, outbound
    set_port_info(port, port.number, bytes(info))


def connect(rig, service, pkey=FULL):
    a, b = rig.connect(service, pkey_index=1)
    a.port.pkeys[1], b.port.pkeys[1] = pkey, FULL
    return a, b


def listen_for_traps(rig):
    """Makes the first node the manager's. Returns a function that gives the Notices that have come to it."""
    install_firmware(rig.subnet.nodes, rig.scheduler)
    for node in rig.subnet.nodes:
        for port in node.ports.values():
            port.sm_lid = rig.subnet.adapters[0].ports[1].lid
    return lambda: [Smp.at(one.payload).payload for one in rig.wire.packets if one.vl == MANAGEMENT_VL]


@pytest.mark.parametrize("is_inbound", [True, False])
@pytest.mark.parametrize(
    ("packet", "entry", "enters", "leaves"),
    [
        (FULL, FULL, True, True),
        (LIMITED, FULL, True, True),
        (FULL, LIMITED, False, True),
        (LIMITED, LIMITED, True, False),
        (FULL, OTHER, False, False),
        (0x8000, 0x8000, False, False),
    ],
)
def test_a_switch_passes_what_the_port_behind_it_may_send_or_receive(
    soft, is_inbound, packet, entry, enters, leaves
):
    a, b = connect(soft, Service.UC, packet)
    port = (a if is_inbound else b).port.peer()
    enforce(port, [0x7FFF, 0, entry], inbound=is_inbound, outbound=not is_inbound)
    a.do(Op.RDMA_WRITE, 3 * 1024)
    refused = 0 if (enters if is_inbound else leaves) else 3
    assert b.port.counters.rcv_packets == 3 - refused
    counted = port.counters.rcv_constraint_errors, port.counters.xmit_constraint_errors
    assert counted == ((refused, 0) if is_inbound else (0, refused))
    assert port.counters.xmit_discards == port.counters.rcv_switch_relay_errors == 0


def test_a_reliable_sender_is_told_which_port_refused_it(rig, caplog):
    a, b = connect(rig, Service.RC)
    enforce(b.port.peer(), [OTHER], outbound=True)
    assert a.do(Op.RDMA_WRITE, 8).status is Status.RETRY_EXC_ERR
    assert rig.explained("RETRY_EXC_ERR", f"{b.port.peer()} enforces partitions", "0x8010")
    assert not caplog.messages


@pytest.mark.parametrize("service", [Service.UD, Service.UC, Service.RC])
def test_a_switch_explains_once_what_no_sender_can(rig, service, caplog):
    """On RC it is the acknowledgement that is refused."""
    a, b = connect(rig, service)
    enforce(a.port.peer(), [OTHER], inbound=service is not Service.RC, outbound=True)
    for _ in range(3):
        b.receive(100)
        a.post(Op.SEND, 8)
    rig.run(SECOND)
    (line,) = caplog.messages
    assert f"from LID {(b if service is Service.RC else a).port.lid}" in line
    assert f"{a.port.peer()} enforces partitions" in line


def test_a_table_alone_filters_nothing_and_the_builtin_manager_ends_enforcement(soft):
    a, b = connect(soft, Service.RC)
    enforce(a.port.peer(), [OTHER])
    enforce(b.port.peer(), [OTHER], inbound=True, outbound=True)
    soft.manager.sweep()
    assert a.do(Op.RDMA_WRITE, 8).status is Status.SUCCESS


def test_each_port_of_a_switch_has_its_own_table_of_one_block(soft):
    switch = soft.subnet.switches[0]
    enforce(switch.ports[1], [FULL] * 32)
    assert get_pkeys(switch.ports[2], 1 << 16) == b"\x80\x10" * 32
    assert get_pkeys(switch.ports[1], 2 << 16).rstrip(b"\0") == b"\xff\xff"
    for modifier in (1 << 16 | 1, len(switch.ports) << 16):
        with pytest.raises(Refused):
            get_pkeys(switch.ports[1], modifier)


def test_an_adapter_ignores_the_enforcement_bits(soft):
    port = soft.subnet.adapters[0].ports[1]
    enforce(port, [0xFFFF], inbound=True, outbound=True)
    info = PortInfo.parse(get_port_info(port, 1))
    assert not info.enforces_inbound
    assert not info.enforces_outbound


@pytest.mark.parametrize(("trap", "pkey", "qkey"), [(257, OTHER, QKEY), (258, FULL, 0x4321)])
def test_an_adapter_reports_one_bad_key_in_each_subnet_timeout(rig, trap, pkey, qkey):
    traps = listen_for_traps(rig)
    a, b = connect(rig, Service.UD, pkey)
    b.port.subnet_timeout = 12
    timeout = TIME_UNIT << 12
    for wait, expected in ((timeout - 1, 1), (1, 1), (timeout, 2)):
        for _ in range(5):
            a.post(Op.SEND, 8, qkey=qkey)
        rig.run(wait)
        assert len(traps()) == expected
    assert b.port.counters.pkey_violations + b.port.counters.qkey_violations == 15
    notice = BadKeyNotice.parse(traps()[0])
    assert (notice.trap, notice.producer, notice.issuer_lid) == (trap, NodeType.CHANNEL_ADAPTER, b.port.lid)
    assert (notice.key, notice.slid, notice.dlid) == (pkey if trap == 257 else qkey, a.port.lid, b.port.lid)
    assert (notice.source_qp, notice.dest_qp) == (a.qp.number, b.qp.number)


@pytest.mark.parametrize(("code", "interval"), [(12, SECOND), (20, TIME_UNIT << 20)])
def test_a_trap_that_nobody_represses_is_repeated_three_times(soft, code, interval):
    traps = listen_for_traps(soft)
    a, b = connect(soft, Service.UD, OTHER)
    b.port.subnet_timeout = code
    a.post(Op.SEND, 8)
    soft.run(interval // 2)
    for expected in (1, 2, 3, 4, 4):
        assert len(traps()) == expected
        soft.run(interval)
    assert len(set(traps())) == 1


def test_a_driver_passes_the_repress_to_its_adapter(rig):
    install_firmware(rig.subnet.nodes, rig.scheduler)
    BuiltinManager(rig.subnet, rig.scheduler).sweep()
    MadPort(rig.devices[0], 1, rig.scheduler, "node1")
    rig.run(SECOND)
    _, b = connect(rig, Service.UD)
    rig.wire.packets.clear()
    b.send(8, qkey=QKEY + 1)
    rig.run(10 * SECOND)
    smps = [Smp.at(one.payload, one.offset) for one in rig.wire.packets if one.vl == MANAGEMENT_VL]
    assert [smp.method for smp in smps] == [Method.TRAP, Method.TRAP_REPRESS]
    (line,) = rig.explanations
    assert "Q_Key" in line


def test_a_switch_reports_the_port_that_refused_a_packet(soft):
    """The trap passes a port that enforces partitions, because it travels on VL15."""
    traps = listen_for_traps(soft)
    a, b = connect(soft, Service.RC)
    port = a.port.peer()
    enforce(port, [OTHER], inbound=True, outbound=True)
    a.post(Op.RDMA_WRITE, 8)
    soft.run(SECOND // 2)
    (notice,) = map(SwitchPkeyNotice.parse, traps())
    assert (notice.trap, notice.producer, notice.key) == (259, NodeType.SWITCH, FULL)
    assert (notice.reporting_lid, notice.port) == (port.end_port().lid, port.number)
    assert (notice.dest_qp, notice.has_dest_qp, notice.has_source_qp) == (b.qp.number, True, False)


def test_a_roce_port_sends_no_trap():
    rig = Rig("soft")
    traps = listen_for_traps(rig)
    a, b = connect(rig, Service.UD)
    b.port.ethernet = Ethernet()
    a.send(8, qkey=QKEY + 1)
    assert (b.port.counters.qkey_violations, traps()) == (1, [])
