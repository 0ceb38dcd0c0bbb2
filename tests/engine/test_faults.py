import pytest
from harness import SHARED
from hypothesis import given
from hypothesis import strategies as st
from rig import Rig, statuses

from softhca.fabric.faults import FORMS, Chance, Damage, Delay, Rate, parse
from softhca.fabric.impairment import Impairment
from softhca.scheduler import MILLISECOND
from softhca.transport.codes import Status
from softhca.transport.codes import WorkOpcode as Op
from softhca.wire import frames, ipoib, pcap, roce
from softhca.wire.headers import Grh


def spoil(rig, spec, seed=0):
    port = rig.subnet.adapters[0].ports[1]
    impairment = Impairment(port, rig.scheduler, seed)
    for fault in parse(spec):
        impairment.add(fault)
    return port


def test_faults_read_as_people_type_them():
    expected = [Chance(Damage.DROP, 0.005), Delay(2 * MILLISECOND), Rate(1e8)]
    assert (
        parse("drop=.5%,delay=2ms,rate=100Mb/s")
        == parse(" Drop = 0.5 % , delay=2000us, rate=0.1 Gbps")
        == expected
    )


@pytest.mark.parametrize(
    "spec",
    [
        "",
        "drop",
        "drop=1",
        "drop=101%",
        "dorp=1%",
        "delay=2",
        "rate=0Mb/s",
        "rate=10MB/s",
        "width=3x",
        "fatal=qp",
        "drop=RC_SEND:1",
        "drop=RC_SEND_ONLY:0",
        "down=1",
    ],
)
def test_a_mistyped_fault_is_refused_with_the_forms(spec):
    with pytest.raises(ValueError, match="is no fault") as refusal:
        parse(spec)
    assert FORMS in str(refusal.value)


@given(
    st.lists(
        st.sampled_from(
            [
                *"=,:%. 019x",
                "drop",
                "delay",
                "rate",
                "fatal",
                "qp",
                "ms",
                "speed",
                "width",
                "up",
                "\0",
                "flap",
                "after",
                "h",
            ]
        )
    )
)
def test_any_text_is_faults_or_a_refusal(parts):
    try:
        assert parse("".join(parts))
    except ValueError as refusal:
        assert "is no fault" in str(refusal)  # noqa: PT017


def test_the_nth_packet_of_an_opcode_is_lost_once():
    rig = Rig("soft")
    a, b = rig.connect(psn=0)
    port = spoil(rig, "drop=RC_RDMA_WRITE_MIDDLE:3")
    data = a.fill(6 * 1024)
    assert (a.do(Op.RDMA_WRITE, len(data)).status, b.read(len(data))) == (Status.SUCCESS, data)
    assert [one.psn for one in rig.wire.packets if not one.head.is_response] == [0, 1, 2, 4, 5, 3, 4, 5]
    assert (port.counters.xmit_discards, port.counters.retries) == (1, 1)


def test_a_seed_repeats_its_choices():
    def traffic(seed):
        rig = Rig("soft")
        a, _ = rig.connect()
        port = spoil(rig, "drop=2%,corrupt=2%,duplicate=2%,reorder=2%", seed)
        assert [a.do(Op.RDMA_WRITE, 1 << 16).status for _ in range(3)] == [Status.SUCCESS] * 3
        assert min(port.counters.xmit_discards, port.peer().counters.rcv_errors) > 0
        return [one.psn for one in rig.wire.packets]

    assert traffic(1) == traffic(1) != traffic(2)


def test_a_delayed_link_takes_its_time():
    rig = Rig("soft")
    a, _ = rig.connect()
    spoil(rig, "delay=2ms")
    a.post(Op.RDMA_WRITE, 1024)
    assert (a.sent(2 * MILLISECOND - 1), statuses(a.sent(1))) == ([], [Status.SUCCESS])


@pytest.mark.parametrize("link", pcap.LinkType)
@pytest.mark.parametrize("length", range(1, 6))
def test_a_capture_of_headers_has_no_byte_of_a_padded_payload(link, length):
    rig = Rig("soft")
    a, _ = rig.connect()
    a.memory.write(0, b"\xff" * length)
    a.do(Op.RDMA_WRITE, length)
    packet = rig.wire.packets[0]
    packet.grh = Grh()
    (read,) = pcap.read_packets(pcap.file_header(link) + pcap.record(link, 0, packet, has_payload=False))
    assert (read.dma_length, read.payload.read(read.offset, read.length)) == (length, bytes(length))


@pytest.mark.skipif(not SHARED.exists(), reason="the real captures are not part of this project")
def test_the_crcs_of_real_frames():
    real = list(pcap.read_frames((SHARED / "data/captures/wireshark-infiniband.pcap").read_bytes()))
    assert len(real) == 43
    assert [frames.with_crcs(frame[:-6]) for frame in real] == real
    for _, text in map(str.split, (SHARED / "data/captures/roce-vectors.hex").read_text().splitlines()[1:]):
        ethertype, packet, crc = (bytes.fromhex(part) for part in (text[24:28], text[28:-8], text[-8:]))
        if int.from_bytes(ethertype) == ipoib.IP_ETHERTYPE:
            assert roce.icrc(roce.Ipv4Header.parse(packet), int.from_bytes(packet[20:22]), packet[28:]) == crc
        else:
            assert roce.crc_over(roce.invariant_part(Grh.parse(packet)), packet[40:]) == crc
