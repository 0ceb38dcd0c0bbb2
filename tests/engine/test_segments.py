"""Bursts become UDP segments, and those become bursts again."""

from ipaddress import IPv4Address

from hypothesis import given
from hypothesis import strategies as st
from rig import noise
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP

from softhca.native import Buffer
from softhca.wire.burst import new_burst, packets_for
from softhca.wire.headers import ICRC_SIZE, PSN_MASK, Grh
from softhca.wire.opcodes import SEQUENCES
from softhca.wire.packet import decode_transport, encode_transport
from softhca.wire.roce import UDP_PORT, address_of, gid_of
from softhca.wire.segments import MAX_SEGMENTS, SegmentWriter, read_segments

OWN = "192.0.2.1"
ROUTES = [Grh(sgid=gid_of(IPv4Address(OWN)), dgid=gid_of(IPv4Address(f"192.0.2.{n}"))) for n in (2, 3)]


def buffer_of(data):
    buffer = Buffer(len(data))
    buffer.write(0, data)
    return buffer


@st.composite
def bursts(draw):
    opcodes, mtu = draw(st.sampled_from(sorted(SEQUENCES.values(), key=lambda one: one.only.code))), 256
    length = draw(
        st.sampled_from([0, 5, mtu] + [mtu + 1, 3 * mtu, 70 * mtu - 3] * (opcodes.first is not opcodes.only))
    )
    burst = new_burst(opcodes, packets_for(length, mtu), length, True, True)
    burst.mtu, burst.payload, burst.grh = mtu, buffer_of(noise(length)), draw(st.sampled_from(ROUTES))
    burst.psn = draw(st.sampled_from([0, PSN_MASK - 1]))
    burst.ack_request, burst.solicited = draw(st.booleans()), draw(st.booleans())
    burst.dest_qp, burst.address, burst.srqn, burst.immediate, burst.msn = 0x110, (1 << 64) - 8, 7, 1 << 31, 9
    return burst


def write(queue, max_segments=MAX_SEGMENTS):
    """Returns the destination, the segment size and the bytes of each system call."""
    writer, calls = SegmentWriter(), []
    writer.max_segments = max_segments
    for burst in queue:
        writer.bursts.push(burst)
    while writer.bursts.count:
        address, _ = writer.fill().socket_address
        calls.append((gid_of(IPv4Address(address)), writer.segment_size, writer.buffer.read(0, writer.size)))
        writer.remove()
    return calls


def cut(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def packets_of(queue):
    return [encode_transport(packet) for burst in queue for packet in burst.packets()]


@given(st.lists(bursts(), max_size=5), st.sampled_from([1, MAX_SEGMENTS]))
def test_the_kernel_would_cut_out_each_packet_for_its_own_peer(queue, max_segments):
    calls = write(queue, max_segments)
    sent = [(dgid, segment[:-ICRC_SIZE]) for dgid, size, data in calls for segment in cut(data, size)]
    assert sent == [(burst.grh.dgid, packet) for burst in queue for packet in packets_of([burst])]
    assert all(len(cut(data, size)) <= max_segments for _, size, data in calls)


@given(bursts())
def test_scapy_agrees_with_each_icrc(burst):
    for dgid, size, data in write([burst]):
        for identification, segment in list(enumerate(cut(data, size)))[::16]:
            ip = IP(src=OWN, dst=str(address_of(dgid)), id=identification, flags="DF")
            packet = IP(bytes(ip / UDP(sport=UDP_PORT, dport=UDP_PORT) / segment))
            assert packet[BTH].compute_icrc(None) == segment[-ICRC_SIZE:]


@given(st.lists(bursts(), max_size=5))
def test_segments_join_into_few_bursts_with_the_same_packets(queue):
    received = []
    for _, size, data in write(queue):
        assert read_segments(buffer_of(data), len(data), size, received) == []
    assert packets_of(received) == packets_of(queue)
    assert len(received) <= 4 * len(queue)


@given(bursts(), st.lists(st.tuples(st.integers(0, 3), st.integers(0, 27), st.integers(0, 7)), max_size=4))
def test_joined_packets_mean_what_they_mean_alone_even_when_damaged(burst, flips):
    for _, size, whole in write([burst]):
        data, joined, alone, faults = bytearray(whole), [], [], []
        for segment, byte, bit in flips:
            data[(segment * size + byte) % len(data)] ^= 1 << bit
        for segment in cut(bytes(data), size):
            try:
                alone.append(decode_transport(segment[:-ICRC_SIZE]))
            except ValueError as error:
                faults.append(str(error))
        assert read_segments(buffer_of(data), len(data), size, joined) == faults
        assert packets_of(joined) == packets_of(alone)
