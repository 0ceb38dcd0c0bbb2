"""The communication manager between two ports that lose messages, on a virtual clock."""

import random
from ipaddress import IPv4Address

import pytest
from harness import SHARED
from hypothesis import given, settings
from hypothesis import strategies as st

from softhca.host.ib_cm.connection import Connection, State
from softhca.host.ib_cm.exchange import MAX_RETRIES, Owner
from softhca.host.ib_cm.lookup import Inquiry, Lookup
from softhca.host.ib_cm.manager import CommunicationManager
from softhca.mad.dispatch import Dispatcher
from softhca.mad.messages import MadAddress, message_of
from softhca.scheduler import SECOND, Scheduler
from softhca.wire import cm
from softhca.wire.headers import Grh
from softhca.wire.roce import Ipv4Header, UdpHeader, gid_of, icrc, network_header, route_of

PEER = MadAddress(1, 1)
AGES = 3000 * SECOND


class Diary(Owner):
    def __init__(self):
        self.entries = []

    def replied(self, reply):
        self.entries.append("replied")
        self.exchange.confirm()

    def established(self):
        self.entries.append("established")

    def rejected(self, rejection):
        self.entries.append(rejection.reason)

    def unreachable(self):
        self.entries.append("unreachable")

    def disconnected(self, is_answered):
        self.entries.append("disconnected")
        self.exchange.disconnect()

    def looked_up(self, reply):
        self.entries.append(reply.qpn)


class Pair:
    def __init__(self, copies=lambda name: 1):
        """`copies` says how many times a message arrives."""
        self.scheduler = Scheduler()
        self.copies = copies
        self.sent, self.flying, self.offers = [], [], []
        self.managers = [
            CommunicationManager(
                Dispatcher(self.scheduler, self.sender(1 - n), f"node{n + 1}"), n + 1, 100 * n, self.offer
            )
            for n in range(2)
        ]

    def sender(self, target):
        def transmit(mad, peer):
            self.sent.append(type(mad).__name__)
            self.flying += [(target, bytes(mad))] * self.copies(self.sent[-1])

        return transmit

    def offer(self, exchange):
        self.offers.append(self.watch(exchange))

    def watch(self, exchange):
        exchange.owner = diary = Diary()
        diary.exchange = exchange
        return diary

    def connect(self, qpn=5):
        request = cm.Req(qpn=qpn, mtu=3, path=cm.RequestPath(ack_timeout=19))
        diary = self.watch(Connection(self.managers[0], PEER, None, request))
        diary.exchange.connect()
        return diary

    def run(self, duration=0):
        for _ in range(duration // SECOND + 1):
            while self.flying:
                target, data = self.flying.pop(0)
                self.managers[target].dispatcher.deliver(message_of(data), PEER)
            self.scheduler.run_for(min(duration, SECOND))

    def is_empty(self):
        return not any(
            one.exchanges or one.by_remote_id or one.by_remote_qp or one.askers for one in self.managers
        )


@settings(max_examples=60)
@given(st.integers(), st.sampled_from([(0,), (1,), (0, 1)]))
def test_lost_and_repeated_messages_give_each_event_once(seed, leavers):
    dice = random.Random(seed)
    pair = Pair(lambda name: dice.choice([0, 1, 1, 1, 2]))
    active = pair.connect()
    pair.run(40 * SECOND)
    (passive,) = pair.offers
    passive.exchange.accept(cm.Rep(qpn=6))
    pair.run(200 * SECOND)
    for leaver in leavers:
        (active, passive)[leaver].exchange.disconnect()
    pair.run(200 * SECOND)
    assert (active.entries, passive.entries) == (["replied", "disconnected"], ["established", "disconnected"])
    assert pair.is_empty()


def test_a_silent_peer_is_unreachable_after_the_retries():
    pair = Pair(lambda name: 0)
    active = pair.connect()
    pair.run(AGES)
    assert (active.entries, pair.sent) == (["unreachable"], ["Req"] * (1 + MAX_RETRIES))
    assert pair.is_empty()


def test_an_mra_buys_a_slow_server_time():
    pair = Pair()
    active = pair.connect()
    pair.run(300 * SECOND)
    pair.offers[0].exchange.accept(cm.Rep())
    pair.run()
    assert "Mra" in pair.sent
    assert active.exchange.state is State.ESTABLISHED


def test_a_client_that_leaves_early_is_found_by_its_guid():
    pair = Pair()
    active = pair.connect()
    pair.run()
    active.exchange.abandon()
    pair.run(10 * SECOND)
    assert pair.offers[0].entries == [cm.Reason.TIMEOUT]
    assert pair.is_empty()


def test_a_peer_that_has_forgotten_its_connection_ends_the_stale_one():
    pair = Pair()
    first = pair.connect()
    pair.run()
    pair.offers[0].exchange.accept(cm.Rep())
    pair.run()
    first.exchange.end()
    second = pair.connect()
    pair.run(10 * SECOND)
    assert second.entries == [cm.Reason.STALE_CONNECTION]
    assert pair.offers[0].entries == ["established", "disconnected"]
    assert pair.is_empty()


def test_a_repeated_lookup_is_offered_once():
    pair = Pair(lambda name: 2)
    asking = pair.watch(Lookup(pair.managers[0], PEER, None))
    asking.exchange.ask(cm.SidrReq())
    pair.run(10 * SECOND)
    (asked,) = pair.offers
    assert isinstance(asked.exchange, Inquiry)
    asked.exchange.answer(cm.SidrRep(qpn=77))
    pair.run()
    assert asking.entries == [77]
    assert pair.is_empty()


@given(st.lists(st.tuples(st.integers(0x10, 0x1A), st.integers(0, 1), st.binary(max_size=200)), max_size=8))
def test_any_messages_leave_nothing_once_their_owners_have_left(messages):
    pair = Pair()
    diaries = [pair.connect()]
    pair.run()
    for attribute, target, body in messages:
        head = cm.Addressed(base_version=1, mad_class=7, class_version=2, method=3, attribute=attribute)
        head.local_id, head.remote_id = (101, 1) if target == 0 else (1, 101)
        head.write(32, body)
        pair.flying.append((target, bytes(head)))
        pair.run()
    for diary in diaries + pair.offers:
        diary.exchange.abandon()
    pair.scheduler.run_for(AGES)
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
