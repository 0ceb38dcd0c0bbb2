"""What `--trace=cm` shows of programs that use rdma_cm, on every adapter and on both link layers."""

import re

import pytest
from fuzz.lab import Lab
from fuzz.management import address_query, cm_command, listen, new_id
from rig import ADAPTERS

from softhca.host.rdma_cm import abi
from softhca.host.rdma_cm.abi import PortSpace, RdmaCmEventType, UcmOpcode
from softhca.host.rdma_cm.endpoints import Endpoint
from softhca.scheduler import MILLISECOND
from softhca.trace import TRACE_CM, select_topics

FABRICS = {**{adapter: {"adapter": adapter} for adapter in ADAPTERS}, "roce": {"link": "roce"}}


@pytest.fixture(params=FABRICS)
def lab(request):
    with Lab(**FABRICS[request.param]) as lab:
        yield lab


def call(lab, program, opcode, request):
    assert cm_command(program, opcode, request) is not None
    lab.scheduler.run_for(100 * MILLISECOND)


def expect(program, event_type):
    event = abi.EventResponse.parse(cm_command(program, UcmOpcode.GET_EVENT, abi.GetEvent()))
    assert event.kind == event_type
    return event


def connect(lab, space):
    """Node 2 sends a request to node 1."""
    client = lab.open("node2", "rdma_cm")
    handle = new_id(client, space)
    call(lab, client, UcmOpcode.RESOLVE_ADDR, address_query(handle, "127.77.0.1"))
    expect(client, RdmaCmEventType.ADDR_RESOLVED)
    call(lab, client, UcmOpcode.RESOLVE_ROUTE, abi.CommandWithValue(handle=handle, value=1000))
    expect(client, RdmaCmEventType.ROUTE_RESOLVED)
    request = abi.Connect(handle=handle, parameters=abi.ConnectionParameters(qpn=0x22))
    call(lab, client, UcmOpcode.CONNECT, request)
    return client, handle


def accept(lab, server):
    handle = expect(server, RdmaCmEventType.CONNECT_REQUEST).handle
    parameters = abi.ConnectionParameters(qpn=0x11, is_valid=True)
    call(lab, server, UcmOpcode.ACCEPT, abi.Accept(handle=handle, user_handle=1, parameters=parameters))


def cm_lines(trace):
    return [record.getMessage() for record in trace.records if record.name == TRACE_CM.logger.name]


def assert_steps(lab, trace, *steps):
    """Compares all lines but those of states. A step is a node, and its line with * for any text."""
    lines = [line for line in cm_lines(trace) if ": CM id " not in line]
    assert len(lines) == len(steps), lines
    for line, (node, text) in zip(lines, steps, strict=True):
        (device,) = lab.host(node).devices.values()
        assert re.fullmatch(re.escape(f"{node}: {device.name}: {text}").replace(r"\*", ".*"), line)


RESOLUTION = (
    ("node2", "rdma_cm id 0: event ADDR_RESOLVED: 127.77.0.1 has GID *"),
    ("node2", "rdma_cm id 0: event ROUTE_RESOLVED: the path is from *, MTU *"),
)


def test_a_connection_is_traced_from_its_address_to_its_establishment(lab, trace):
    server = listen(lab)
    client, handle = connect(lab, PortSpace.TCP)
    accept(lab, server)
    expect(client, RdmaCmEventType.CONNECT_RESPONSE)
    call(lab, client, UcmOpcode.ACCEPT, abi.Accept(handle=handle))
    expect(server, RdmaCmEventType.ESTABLISHED)
    assert_steps(
        lab,
        trace,
        *RESOLUTION,
        ("node2", "CM sends REQ *, service ID 0x1061c06, RC, QPN 0x22, starting PSN 0x*"),
        ("node1", "CM receives REQ *, service ID 0x1061c06, RC, QPN 0x22, starting PSN 0x*"),
        ("node1", "rdma_cm id 0: event CONNECT_REQUEST: 127.77.0.2 port *, and gets rdma_cm id 2"),
        ("node1", "CM sends REP *, QPN 0x11, *"),
        ("node2", "CM receives REP *, QPN 0x11, *"),
        ("node2", "rdma_cm id 0: event CONNECT_RESPONSE: 127.77.0.1 port 7174 has accepted"),
        ("node2", "CM sends RTU *"),
        ("node1", "CM receives RTU *"),
        ("node1", "rdma_cm id 2: event ESTABLISHED: connected to 127.77.0.2 port *"),
    )


def test_a_reject_is_traced_with_its_reason(lab, trace):
    client, _ = connect(lab, PortSpace.TCP)
    expect(client, RdmaCmEventType.REJECTED)
    assert_steps(
        lab,
        trace,
        *RESOLUTION,
        ("node2", "CM sends REQ *"),
        ("node1", "CM receives REQ *"),
        ("node1", "CM sends REJ *, reason INVALID_SERVICE_ID"),
        ("node2", "CM receives REJ *, reason INVALID_SERVICE_ID"),
        ("node2", "rdma_cm id 0: event REJECTED: reason INVALID_SERVICE_ID"),
    )


@pytest.mark.parametrize("is_late", [False, True])
def test_a_request_waits_a_moment_for_a_program_that_is_about_to_listen(lab, is_late):
    new_id(lab.open("node1", "rdma_cm"), PortSpace.TCP)
    client, _ = connect(lab, PortSpace.TCP)
    lab.scheduler.run_for(is_late * 200 * MILLISECOND)
    server = listen(lab)
    lab.scheduler.run_for(100 * MILLISECOND)
    if is_late:
        expect(client, RdmaCmEventType.REJECTED)
    else:
        accept(lab, server)
        expect(client, RdmaCmEventType.CONNECT_RESPONSE)


def test_a_service_id_resolution_is_traced(lab, trace):
    server = listen(lab)
    client, _ = connect(lab, PortSpace.UDP)
    accept(lab, server)
    expect(client, RdmaCmEventType.ESTABLISHED)
    assert_steps(
        lab,
        trace,
        *RESOLUTION,
        ("node2", "CM sends SIDR_REQ *, service ID 0x1111c06"),
        ("node1", "CM receives SIDR_REQ *"),
        ("node1", "rdma_cm id 1: event CONNECT_REQUEST: *"),
        ("node1", "CM sends SIDR_REP *, status SUCCESS, QPN 0x11, Q_Key 0x1234567"),
        ("node2", "CM receives SIDR_REP *"),
        ("node2", "rdma_cm id 0: event ESTABLISHED: * takes datagrams at QPN 0x11 with Q_Key 0x1234567"),
    )


def test_an_error_of_an_id_without_a_device_is_traced_at_its_node(trace):
    with Lab() as lab:
        program = lab.open("node1", "rdma_cm")
        lab.cluster.unload_drivers(lab.cluster.find("node1"))
        request = address_query(new_id(program, PortSpace.TCP), "127.77.0.2")
        call(lab, program, UcmOpcode.RESOLVE_ADDR, request)
        expect(program, RdmaCmEventType.ADDR_ERROR)
    assert cm_lines(trace) == ["node1: rdma_cm id 0: event ADDR_ERROR: status ENODEV"]


@pytest.mark.parametrize("link", ["ib", "roce"])
def test_an_address_that_has_failed_does_not_choose_the_port_for_the_next(link):
    with Lab(devices=2, link=link) as lab:
        program = lab.open("node2", "rdma_cm")
        handle = new_id(program, PortSpace.TCP)
        for address, outcome in (
            ("198.18.0.99", RdmaCmEventType.ADDR_ERROR),
            ("198.19.0.1", RdmaCmEventType.ADDR_RESOLVED),
        ):
            call(lab, program, UcmOpcode.RESOLVE_ADDR, address_query(handle, address))
            lab.scheduler.run_for(MILLISECOND)
            expect(program, outcome)
        answer = cm_command(program, UcmOpcode.QUERY, abi.CommandWithResponse(handle=handle))
        assert str(Endpoint.parse(abi.AddressResponse.parse(answer).source).host) == "198.19.0.2"


def test_nothing_is_traced_while_the_topic_is_off(trace):
    select_topics(["state"])
    trace.set_level("DEBUG", TRACE_CM.logger.name)  # So only the check of `is_on` keeps a line out.
    with Lab() as lab:
        client, _ = connect(lab, PortSpace.TCP)
        expect(client, RdmaCmEventType.REJECTED)
    assert not cm_lines(trace)
