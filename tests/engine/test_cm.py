"""The communication manager between two ports that lose messages, on a virtual clock."""

import random
import weakref
from ipaddress import IPv4Address

import pytest
from harness import SHARED
from hypothesis import given, settings
from hypothesis import strategies as st

from softhca.host.ib_cm.base import MAX_RETRIES, CmState
from softhca.host.ib_cm.describe import describe_message
from softhca.host.ib_cm.handler import CmHandler
from softhca.host.ib_cm.manager import CommunicationManager
from softhca.host.ib_cm.sidr import SidrRequest
from softhca.mad.dispatch import Dispatcher
from softhca.mad.messages import MadAddress
from softhca.scheduler import SECOND, Scheduler
from softhca.wire import cm
from softhca.wire.headers import Grh
from softhca.wire.mad import MAD_SIZE, Mad
from softhca.wire.roce import Ipv4Header, UdpHeader, gid_of, icrc, network_header, route_of

PEER = MadAddress(1, 1)
LONGER_THAN_ANY_TIMEOUT = 3000 * SECOND


class Recorder(CmHandler):
    """Lists the events of an id, and answers them as librdmacm and a program would."""

    def __init__(self):
        self.cm_id = None
        self.events = []

    def on_rep(self, rep):
        self.events.append("replied")
        self.cm_id.send_rtu()

    def on_established(self):
        self.events.append("established")

    def on_rej(self, rej):
        self.events.append(rej.reason)

    def on_unreachable(self):
        self.events.append("unreachable")

    def on_disconnected(self, has_timed_out):
        self.events.append("disconnected")
        self.cm_id.disconnect()

    def on_sidr_rep(self, rep):
        self.events.append(rep.qpn)


class Pair:
    def __init__(self, copies=lambda name: 1):
        """`copies` says how many times a message arrives."""
        self.scheduler = Scheduler()
        self.copies = copies
        self.sent, self.in_flight, self.servers = [], [], []
        self.managers = [
            CommunicationManager(
                Dispatcher(self.scheduler, self.sender(1 - n), f"node{n + 1}"),
                n + 1,
                100 * n,
                self.on_request,
            )
            for n in range(2)
        ]

    def sender(self, target):
        def transmit(mad, peer):
            self.sent.append(type(mad).__name__)
            self.in_flight += [(target, bytes(mad))] * self.copies(self.sent[-1])

        return transmit

    def on_request(self, cm_id):
        cm_id.handler = server = Recorder()
        server.cm_id = cm_id
        self.servers.append(server)

    def connect(self, qpn=5):
        client = Recorder()
        request = cm.Req(qpn=qpn, mtu=3, path=cm.RequestPath(ack_timeout=19))
        client.cm_id = self.managers[0].connect(request, PEER, client)
        return client

    def run(self, duration=0):
        for _ in range(duration // SECOND + 1):
            while self.in_flight:
                target, data = self.in_flight.pop(0)
                self.managers[target].port.dispatcher.deliver(Mad.parse(data), PEER)
            self.scheduler.run_for(min(duration, SECOND))

    def is_empty(self):
        return not any(
            one.port.ids or one.index.by_id or one.index.by_qpn or one.pending_sidr for one in self.managers
        )


@settings(max_examples=60)
@given(st.integers(), st.sampled_from([(0,), (1,), (0, 1)]))
def test_lost_and_repeated_messages_give_each_event_once(seed, disconnecting_sides):
    dice = random.Random(seed)
    pair = Pair(lambda name: dice.choice([0, 1, 1, 1, 2]))
    active = pair.connect()
    pair.run(40 * SECOND)
    (passive,) = pair.servers
    passive.cm_id.send_rep(cm.Rep(qpn=6))
    pair.run(200 * SECOND)
    for side in disconnecting_sides:
        (active, passive)[side].cm_id.disconnect()
    pair.run(200 * SECOND)
    assert (active.events, passive.events) == (["replied", "disconnected"], ["established", "disconnected"])
    assert pair.is_empty()


@pytest.mark.usefixtures("no_garbage_collector")
def test_a_connection_that_has_ended_is_freed_without_the_garbage_collector():
    pair = Pair()
    ends = [pair.connect()]
    pair.run()
    ends += pair.servers
    ends[1].cm_id.send_rep(cm.Rep())
    pair.run()
    ids = [weakref.ref(end.cm_id) for end in ends]
    for end in ends:
        end.cm_id.destroy()
        end.cm_id = None
    pair.run(10 * SECOND)
    assert [cm_id() for cm_id in ids] == [None, None]


def test_a_silent_peer_is_unreachable_after_the_retries():
    pair = Pair(lambda name: 0)
    active = pair.connect()
    pair.run(LONGER_THAN_ANY_TIMEOUT)
    assert (active.events, pair.sent) == (["unreachable"], ["Req"] * (1 + MAX_RETRIES))
    assert pair.is_empty()


def test_an_mra_buys_a_slow_server_time():
    pair = Pair()
    active = pair.connect()
    pair.run(300 * SECOND)
    pair.servers[0].cm_id.send_rep(cm.Rep())
    pair.run()
    assert "Mra" in pair.sent
    assert active.cm_id.state is CmState.ESTABLISHED


def test_a_client_that_leaves_early_is_found_by_its_guid():
    pair = Pair()
    active = pair.connect()
    pair.run()
    active.cm_id.destroy()
    pair.run(10 * SECOND)
    assert pair.servers[0].events == [cm.RejectReason.TIMEOUT]
    assert pair.is_empty()


def test_a_peer_that_has_forgotten_its_connection_ends_the_stale_one():
    pair = Pair()
    first = pair.connect()
    pair.run()
    pair.servers[0].cm_id.send_rep(cm.Rep())
    pair.run()
    first.cm_id.release()
    second = pair.connect()
    pair.run(10 * SECOND)
    assert second.events == [cm.RejectReason.STALE_CONNECTION]
    assert pair.servers[0].events == ["established", "disconnected"]
    assert pair.is_empty()


def test_a_repeated_sidr_req_is_reported_once():
    pair = Pair(lambda name: 2)
    client = Recorder()
    pair.managers[0].resolve_service(cm.SidrReq(), PEER, client)
    pair.run(10 * SECOND)
    (server,) = pair.servers
    assert isinstance(server.cm_id, SidrRequest)
    server.cm_id.send_sidr_rep(cm.SidrRep(qpn=77))
    pair.run()
    assert client.events == [77]
    assert pair.is_empty()


def cm_lines(trace, node):
    prefix = f"{node}: CM "
    return [line.removeprefix(prefix) for line in trace.messages if line.startswith(prefix)]


def test_the_trace_shows_each_message_and_state_of_a_connection(trace):
    pair = Pair()
    client = pair.connect()
    pair.run()
    pair.servers[0].cm_id.send_rep(cm.Rep(qpn=6, starting_psn=0x77))
    pair.run()
    client.cm_id.disconnect()
    pair.run(10 * SECOND)
    req = "from CM id 0x1, service ID 0x0, RC, QPN 0x5, starting PSN 0x0, MTU 1024"
    assert cm_lines(trace, "node1") == [
        f"sends REQ (connection request) to LID 1: {req}",
        "id 0x1: IDLE to REQ_SENT",
        "receives REP (reply) from LID 1: from CM id 0x65 to CM id 0x1, QPN 0x6, starting PSN 0x77",
        "id 0x1: REQ_SENT to REP_RCVD",
        "sends RTU (ready to use) to LID 1: from CM id 0x1 to CM id 0x65",
        "id 0x1: REP_RCVD to ESTABLISHED",
        "sends DREQ (disconnect request) to LID 1: from CM id 0x1 to CM id 0x65, the receiver's QPN 0x6",
        "id 0x1: ESTABLISHED to DREQ_SENT",
        "receives DREP (disconnect reply) from LID 1: from CM id 0x65 to CM id 0x1",
        "id 0x1: DREQ_SENT to TIMEWAIT",
        "id 0x1: TIMEWAIT to IDLE",
    ]
    server_lines = cm_lines(trace, "node2")
    assert server_lines[0] == f"receives REQ (connection request) from LID 1: {req}"
    states = [line.split()[-1] for line in server_lines if line.startswith("id ")]
    assert states == ["REQ_RCVD", "REP_SENT", "ESTABLISHED", "DREQ_RCVD", "TIMEWAIT", "IDLE"]


def test_the_trace_shows_each_retransmission_and_when_the_sender_gives_up(trace):
    pair = Pair(lambda name: 0)
    pair.connect()
    pair.run(LONGER_THAN_ANY_TIMEOUT)
    assert [line.split(" to LID")[0] for line in cm_lines(trace, "node1")[2:]] == [
        *["retransmits REQ (connection request)"] * MAX_RETRIES,
        "id 0x1: gives up on its REQ (connection request) after 15 retries",
        "id 0x1: REQ_SENT to IDLE",
    ]


@given(st.sampled_from(list(cm.MESSAGES.values())), st.binary(min_size=MAD_SIZE, max_size=MAD_SIZE))
def test_the_trace_can_describe_any_message_from_a_peer(layout, data):
    message = layout.parse(data)
    assert f"CM id {message.local_id:#x}" in describe_message(message, "from", PEER)


@given(st.lists(st.tuples(st.integers(0x10, 0x1A), st.integers(0, 1), st.binary(max_size=200)), max_size=8))
def test_any_messages_leave_nothing_once_their_ids_are_destroyed(messages):
    pair = Pair()
    clients = [pair.connect()]
    pair.run()
    for attribute, target, body in messages:
        head = cm.ConnectionMessage(
            base_version=1, mad_class=7, class_version=2, method=3, attribute=attribute
        )
        head.local_id, head.remote_id = (101, 1) if target == 0 else (1, 101)
        head.write(32, body)
        pair.in_flight.append((target, bytes(head)))
        pair.run()
    for recorder in clients + pair.servers:
        recorder.cm_id.destroy()
    pair.scheduler.run_for(LONGER_THAN_ANY_TIMEOUT)
    assert pair.is_empty()


@pytest.mark.skipif(not SHARED.exists(), reason="the captured frames are not part of this project")
def test_the_icrc_is_that_of_a_real_adapter():
    lines = (SHARED / "data/captures/roce-vectors.hex").read_text().splitlines()
    (frame,) = (bytes.fromhex(line.split()[1]) for line in lines if line.startswith("rocev2-ipv4"))
    assert (
        icrc(Ipv4Header.parse(frame, 14), UdpHeader.parse(frame, 34).source_port, frame[42:-4]) == frame[-4:]
    )


@given(st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1), st.integers(0, 255), st.integers(0, 4200))
def test_a_received_ipv4_header_is_sound_and_names_both_ends(source, destination, tos, length):
    sgid, dgid = (gid_of(IPv4Address(address)) for address in (source, destination))
    header = network_header(Grh(sgid=sgid, dgid=dgid, traffic_class=tos, payload_length=length))
    assert int.from_bytes(header.read(20, 20)) % 0xFFFF == 0
    assert route_of(Grh.at(header)) == Grh(sgid=sgid, dgid=dgid, traffic_class=tos)
