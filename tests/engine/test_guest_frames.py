"""The Ethernet frames of guests on RoCE. Sockets of the test stand for QEMU."""

import re
from contextlib import suppress

import pytest
from fuzz.ethernet import BROADCAST, GuestLab, arp_request, gid, mac, roce_frame

from softhca.scheduler import MILLISECOND
from softhca.support.errors import FabricError
from softhca.vm.netdev import LENGTH
from softhca.vm.nic import MAX_QUEUED_PACKETS
from softhca.vm.qemu import CARRIER_SUFFIX
from softhca.wire import pcap
from softhca.wire.ethernet import ArpFrame, destination_mac
from softhca.wire.headers import Bth
from softhca.wire.ipoib import ArpOperation

SEND = bytes(Bth(opcode=4, dest_qp=17, pkey=0xFFFF)) + b"data"
UNKNOWN_OPCODE = bytes(Bth(opcode=0x1C, dest_qp=17))


def plain(destination, size=60):
    return (destination + mac(1) + b"\x88\xb5").ljust(size, b"x")


def stream(*frames):
    return b"".join(LENGTH.pack(len(frame)) + frame for frame in frames)


def take(guest):
    with suppress(BlockingIOError):
        return guest.recv(1 << 20)
    return b""


def port(lab, number):
    return lab.cluster.find(f"node{number}").first_port


def exchange(lab, guests, *frames):
    """The first guest sends. Returns what each has got."""
    guests[0].send(stream(*frames))
    lab.serve()
    return list(map(take, guests))


@pytest.fixture
def lab():
    with GuestLab(topology="fat-tree:4") as lab:
        yield lab


@pytest.fixture
def guests(lab):
    return [lab.connect(lab.lend(number)) for number in (1, 2, 16)]


@pytest.mark.parametrize(
    "frame", [plain(mac(16)), roce_frame(1, 16, SEND), roce_frame(1, 16, UNKNOWN_OPCODE)], ids=range(3)
)
def test_a_frame_crosses_the_switches_unchanged_and_meets_faults(lab, guests, frame):
    assert exchange(lab, guests, frame) == [b"", b"", stream(frame)]
    links = lab.cluster.subnet.links
    assert sum(end.counters.xmit_packets for link in links for end in (link.near, link.far)) == 6
    lab.injector.inject("drop=100%", "node16")
    assert exchange(lab, guests, frame) == [b"", b"", b""]


def test_a_broadcast_reaches_a_guest_that_began_without_its_cable(lab):
    lab.injector.inject("down", "node16")
    guests = [lab.connect(lab.lend(number)) for number in (1, 2, 16)]
    lab.injector.inject("up", "node16")
    lab.serve()
    assert exchange(lab, guests, plain(BROADCAST)) == [b"", *[stream(plain(BROADCAST))] * 2]


def test_arp_is_answered_from_the_port_of_a_node_that_is_no_guest(lab, guests):
    reply = ArpFrame.parse(exchange(lab, guests, arp_request(1, 9))[0], LENGTH.size)
    assert (reply.operation, reply.sender_mac, reply.sender_ip) == (ArpOperation.REPLY, mac(9), gid(9)[-4:])
    assert (reply.ethernet.destination, port(lab, 9).counters.xmit_packets) == (mac(1), 1)
    lab.injector.inject("down", "node9")
    assert exchange(lab, guests, *(arp_request(1, number) for number in (2, 9, 17)))[0] == b""


def test_a_wrong_icrc_or_size_is_dropped_counted_and_explained(lab, guests, caplog):
    damaged = roce_frame(1, 2, SEND).replace(b"data", b"date")
    assert exchange(lab, guests, damaged, b"", plain(mac(2), 9019), plain(mac(2)))[1] == stream(plain(mac(2)))
    assert port(lab, 1).peer().counters.rcv_errors == 3
    assert "node1: roce0: dropped a frame of 62 bytes from the guest: its ICRC is wrong" in caplog.text


def test_a_capture_has_every_frame_and_its_packets_are_those_of_roce(lab, guests, tmp_path):
    frames = [plain(mac(2)), roce_frame(1, 2, SEND)]
    for name, has_payload in (("whole", True), ("headers", False)):
        lab.injector.start_capture(str(tmp_path / name), None, has_payload)
    exchange(lab, guests, *frames)
    for path in list(lab.injector.captures):
        lab.injector.stop_capture(path)
    whole, headers = ((tmp_path / name).read_bytes() for name in ("whole", "headers"))
    assert list(pcap.read_frames(whole)) == frames
    assert b"data" not in headers
    assert [packet.dest_qp for packet in pcap.read_packets(headers)] == [17]


def test_a_guest_that_does_not_read_loses_frames_and_holds_nobody_up(lab, guests):
    for _ in range(MAX_QUEUED_PACKETS // 80):
        guests[0].send(stream(*[plain(mac(2), 200)] * 100))
        lab.serve()
    assert port(lab, 2).hw_counters.out_of_buffer > 0
    assert exchange(lab, guests[::2], plain(mac(16)))[1] == stream(plain(mac(16)))


def test_a_slow_link_holds_the_guest_back_and_loses_nothing(lab, guests):
    lab.injector.inject("rate=80Mb/s", "node1")
    unsent = sent = stream(*[plain(mac(2), 5000)] * 1000)
    received, start = b"", lab.scheduler.now
    while len(received) < len(sent) and (elapsed := (lab.scheduler.now - start) / MILLISECOND) < 1000:
        with suppress(BlockingIOError):
            unsent = unsent[guests[0].send(unsent[: 1 << 18]) :]
        assert unsent or elapsed > 400
        lab.serve(MILLISECOND // 10)
        received += take(guests[1])
    assert received == sent
    assert elapsed == pytest.approx(len(sent) * 8 / 80e3, rel=0.05)


def test_qemu_is_told_of_each_change_of_the_cable(lab):
    monitor = lab.connect(lab.lend(1) + CARRIER_SUFFIX)
    for fault in ("down", "down", "up"):
        lab.injector.inject(fault, "node1")
        lab.serve()
    assert re.findall(rb'"roce0", "up": (\w+)', take(monitor)) == [b"true", b"false", b"true"]


def test_one_qemu_at_a_time_and_a_broken_one_is_dropped(lab, caplog):
    first = lab.connect(path := lab.lend(1))
    assert lab.connect(path).recv(1) == b""
    first.send(LENGTH.pack(1 << 30))
    lab.serve()
    assert first.recv(1) == b""
    assert "dropped QEMU: it announced a frame of 1073741824 bytes" in caplog.text
    assert exchange(lab, [lab.connect(path)], arp_request(1, 2)) != [b""]


def test_what_needs_a_card_is_refused(lab):
    with pytest.raises(FabricError, match="InfiniBand only"):
        lab.guests.lend("node1", "infinihost", 0)
    lab.lend(1)
    with pytest.raises(FabricError, match="no card that could fail"):
        lab.injector.inject("fatal=device", "node1")


def test_a_groups_mac_address_is_made_as_rfc_1112_and_rfc_2464_say():
    assert destination_mac(bytes(10) + bytes.fromhex("ffffe1820304")).hex(":") == "01:00:5e:02:03:04"
    assert destination_mac(bytes.fromhex("ff02" + "00" * 10 + "ff010203")).hex(":") == "33:33:ff:01:02:03"
