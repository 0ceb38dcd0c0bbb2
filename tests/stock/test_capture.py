"""Checks the captures with two independent decoders, Wireshark and scapy."""

import os
import signal
from collections import Counter

import pytest
from harness import SOFTHCA, run, scenario, serve_and_call, softhca, verify
from pingpongs import assert_verified
from scapy.contrib.roce import BTH
from scapy.layers.l2 import Ether

from softhca import Fabric, InternalError
from softhca.native import Buffer
from softhca.wire import frames, pcap
from softhca.wire.burst import Burst
from softhca.wire.opcodes import OPCODES, Operation


def dissect(path, *fields):
    """The fields of each frame. None may be malformed."""
    options = [f"-e{field}" for field in ("_ws.malformed", *fields)]
    # Wireshark would guess that test data is of these protocols, and then find fault with it.
    guesses = [
        f"--disable-protocol={name}"
        for name in ("rpcordma", "smb_direct", "iser", "nvme-rdma", "infiniband_sdp")
    ]
    rows = [
        line.split("\t")
        for line in run("tshark", "-r", path, "-Tfields", *guesses, *options).stdout.splitlines()
    ]
    assert [row for row in rows if row[0]] == []
    return [row[1] if len(fields) == 1 else tuple(row[1:]) for row in rows]


def test_every_opcode_dissects(tmp_path):
    records = []
    for opcode in OPCODES.values():
        packet = Burst(opcode, opcode)
        packet.dlid, packet.dest_qp, packet.source_qp = 1, 0x110, 0x120
        if opcode.operation in (Operation.SEND, Operation.RDMA_WRITE, Operation.READ_RESPONSE):
            packet.payload, packet.length = Buffer(256), 256
            packet.payload.write(0, b"\xff" * 256)
        records.append(pcap.record(pcap.LinkType.ERF, 0, packet, True))
    (tmp_path / "file").write_bytes(pcap.file_header(pcap.LinkType.ERF) + b"".join(records))
    assert dissect(tmp_path / "file", "infiniband.bth.opcode") == list(map(str, OPCODES))


def test_an_xrc_connection_dissects(tmp_path):
    """Wireshark knows XRC's opcodes, and shows the headers after the BTH as plain bytes."""
    with Fabric(adapter="connectx", capture=tmp_path / "file") as fabric:
        one, other = fabric.nodes
        serve_and_call((one, ["rdma_xserver", "-cx"]), (other, ["rdma_xclient", "-cx", "-s", one.address]))

    def first(*fields):
        return next(row for row in dissect(tmp_path / "file", *fields) if all(row))

    request = first(*(f"infiniband.cm.req.{name}" for name in ("localqpn", "transpsvctype", "ext_transport")))
    target, private_data = first("infiniband.cm.rep.localeecn", "infiniband.cm.rep.private")
    rows = dissect(tmp_path / "file", "infiniband.bth.opcode", "infiniband.bth.destqp", "infiniband.vendor")
    send, ack = (row for row in rows if int(row[0]) >= 0xA0)
    assert [int(value, 0) for value in request[1:]] == [3, 1]
    assert (send[:2], ack[:2]) == ((str(0xA4), target), (str(0xB1), request[0]))
    # The server has put the number of its SRQ into the private data, and the XRCETH must have the same.
    assert send[2].split(",")[-1][:8] == private_data[:8] != "00000000"


def test_opensms_sweep_and_a_cm_handshake_dissect_and_outlive_a_crash(tmp_path):
    with pytest.raises(InternalError), Fabric(sm="opensm", capture=tmp_path / "file") as fabric:  # noqa: PT012
        one, other = fabric.nodes
        serve_and_call((one, ["rping", "-s", "-C1"]), (other, ["rping", "-c", "-C1", "-a", one.address]))
        os.kill(fabric.pid, signal.SIGKILL)
    seen = " ".join(dissect(tmp_path / "file", "_ws.col.Info"))
    for message in ("SubnGet(NodeInfo)", "SubnSet(PortInfo)", "ConnectRequest", "ConnectReply", "ReadyToUse"):
        assert message in seen
    assert all(
        frames.with_crcs(one[:-6]) == one for one in pcap.read_frames((tmp_path / "file").read_bytes())
    )


@pytest.mark.parametrize("options", [(), ("--capture-at", "node1:1", "--capture-headers")])
def test_each_packet_shows_once_across_many_switches(pingpong, tmp_path, options):
    softhca(
        "pair",
        "--topology",
        "fat-tree:4",
        "--capture",
        tmp_path / "file",
        *options,
        "--",
        *pingpong("rc", "-n", 10),
    )
    seen = Counter(dissect(tmp_path / "file", "infiniband.bth.opcode"))
    assert (seen["0"], seen["1"], seen["2"]) == (20, 40, 20)
    assert ((tmp_path / "file").stat().st_size < 20 * 4096) == bool(options)


def test_loopback_is_captured():
    with Fabric() as fabric, fabric.packets() as packets:
        fabric.node("node1").run(scenario("inline_data"), check=True)
    assert [one.head.name for one in packets] == ["RC_RDMA_WRITE_ONLY", "RC_ACKNOWLEDGE"]
    assert packets[0].payload.read(0, packets[0].length) == b"not registered"


@pytest.mark.parametrize("gid", [0, 1], ids=["IPv6", "IPv4"])
def test_scapy_agrees_on_roce(pingpong, tmp_path, gid):
    softhca(
        "pair", "--link", "roce", "--capture", tmp_path / "file", "--", *pingpong("rc", "-n", 10, "-g", gid)
    )
    assert Counter(dissect(tmp_path / "file", "infiniband.bth.opcode"))["1"] == 40
    # scapy can compute the invariant CRC only for IPv4.
    for frame in pcap.read_frames((tmp_path / "file").read_bytes()) if gid else ():
        parsed = Ether(frame)
        parsed[BTH].icrc = None
        assert bytes(parsed) == frame


def test_a_full_disk_is_reported_and_traffic_goes_on(pingpong, tmp_path):
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=1m none disk && "$@" && cp disk/file .'
    command = (SOFTHCA, "pair", "--capture", "disk/file", "--", *pingpong("rc"))
    result = run("unshare", "-Umc", "--keep-caps", "sh", "-c", script, "sh", *command, cwd=tmp_path)
    assert (
        result.stderr
        == f"softhca: the capture to '{tmp_path}/disk/file' ends here: No space left on device\n"
    )
    assert_verified(result.stdout)
    assert len(dissect(tmp_path / "file", "frame.number")) > 500


def test_a_bad_option_leaves_an_old_capture_alone(tmp_path):
    (tmp_path / "file").write_text("precious")
    for mistake in (("--fault", "dorp=1%"), ("--capture-at", "node9")):
        softhca("run", "--capture", tmp_path / "file", *mistake, "--", "true", status=125)
    assert (tmp_path / "file").read_text() == "precious"


def test_pingpong_negotiates_opfn_unawares(pingpong, tmp_path):
    result = softhca(
        "pair",
        "--opfn",
        "--trace",
        "--capture",
        tmp_path / "file",
        "--",
        *pingpong("rc", "-n", 10, "-m", 4096),
    )
    assert_verified(result.stdout, 10)
    assert "OPFN reply: code 1, data 0x008007ee00201841" in result.stderr
    atomics = set(
        dissect(
            tmp_path / "file",
            "infiniband.bth.opcode",
            "infiniband.atomiceth.cmpdt",
            "infiniband.atomicacketh.origremdt",
        )
    )
    assert atomics >= {("19", str(0x008007EE00201841), ""), ("18", "", str(0x008007EE00201841))}


def test_a_peer_without_opfn_is_never_asked(tmp_path):
    with Fabric(opfn="node1") as fabric, fabric.packets() as packets:
        verify(*fabric.nodes, tmp_path, "--mtu", 4096, "--largest", 9000)
    assert {one.extended for one in packets} == {True, False}
    assert "RC_COMPARE_SWAP" not in {one.head.name for one in packets}
