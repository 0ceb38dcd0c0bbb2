"""What is particular to the ConnectX under stock programs. The tests for every adapter run on it too."""

import re

import pytest
from fabrics import tool
from harness import ADAPTERS, ROOT, WORD, counter, run, softhca, verify, watched_fabric
from pingpongs import assert_verified

GIDS = {"link-local v1": 0, "link-local v2": 1, "IPv4 v1": 2, "IPv4 v2": 3}
BAD_CABLES = "drop=1%,corrupt=1%,duplicate=1%,reorder=1%"


@pytest.fixture(scope="module")
def infiniband():
    with watched_fabric(adapter="connectx") as fabric:
        yield fabric


@pytest.fixture(scope="module")
def roce():
    with watched_fabric(adapter="connectx,connectx,soft", link="roce", nodes=3) as fabric:
        yield fabric


def pair(fabric, *command, **variables):
    return softhca("pair", "--", *command, env=fabric.node("node1").environment() | variables).stdout


def received(node):
    return counter(node, "port_rcv_data") * WORD


def test_it_has_the_identity_and_the_limits_of_a_connectx_5(infiniband):
    node = infiniband.node("node2")
    shown = " ".join(tool(node, "ibv_devinfo", "-v").split())
    for part in (
        "hca_id: mlx5_0",
        "vendor_id: 0x02c9 vendor_part_id: 4119",
        "max_qp: 262144 max_qp_wr: 32768",
        "max_sge: 30 max_sge_rd: 30 max_cq: 16777216 max_cqe: 4194303",
        "max_msg_sz: 0x40000000",
        "pkey_tbl_len: 128 gid_tbl_len: 8",
    ):
        assert part in shown
    assert "CA type: MT4119" in tool(node, "ibstat")
    assert " np_cnp_sent 0 " in tool(node, "rdma", "statistic", "show")


@pytest.mark.parametrize(
    ("other", "link"), [*((one, "ib") for one in ADAPTERS), ("connectx", "roce"), ("soft", "roce")]
)
def test_data_and_atomics_reach_each_kind_of_adapter_over_bad_cables(other, link, tmp_path):
    with watched_fabric(adapter=f"connectx,{other}", link=link, fault=BAD_CABLES, seed=2) as fabric:
        verified = verify(*fabric.nodes, tmp_path, "--atomics", "--timeout", 10, "--largest", 100_000)
        assert min(map(received, fabric.nodes)) > verified
        assert min(fabric.counters(node.name)["retries"] for node in fabric.nodes) > 0


@pytest.mark.parametrize("options", ["-N", "-t", "-o", "-o -P"])
def test_the_pingpong_with_newer_verbs(infiniband, pingpong, options):
    assert_verified(pair(infiniband, *pingpong("rc", "-n", 50, *options.split())), 50)


@pytest.mark.parametrize(
    "variable", ["MLX5_CQE_SIZE=128", "MLX5_QP_SIGNATURE=1", "MLX5_SHUT_UP_BF=1", "MLX5_TOTAL_UUARS=6"]
)
def test_the_providers_own_settings_work(infiniband, pingpong, variable):
    name, value = variable.split("=")
    assert_verified(pair(infiniband, *pingpong("rc", "-n", 600, "-e"), **{name: value}), 600)


@pytest.mark.parametrize(
    "command",
    [
        "ib_send_bw -c UC",
        "ib_write_bw -c UC",
        "ib_send_bw -c UD",
        "ib_send_lat -c UD",
        "ib_send_bw -R",
        "ib_read_lat -R",
        "ib_send_bw --use-srq",
    ],
)
@pytest.mark.parametrize("link", ["infiniband", "roce"])
def test_perftest(request, link, command):
    fabric = request.getfixturevalue(link)
    before, explained = sum(map(received, fabric.nodes)), fabric.explanations()
    assert re.search(r"^ 1000 +200 ", pair(fabric, *command.split(), "-F", "-s", 1000, "-n", 200), re.M)
    assert sum(map(received, fabric.nodes)) - before > 200 * 1000
    assert fabric.explanations() == explained


def test_on_ethernet_each_address_has_a_gid_for_both_versions_of_roce(roce):
    node = roce.node("node2")
    table = re.findall(r"GID\[ +(\d+)\]:\s+(\S+), RoCE (v\d)", tool(node, "ibv_devinfo", "-v"))
    assert [(index, version) for index, _, version in table] == list(
        zip("0123", ["v1", "v2"] * 2, strict=True)
    )
    assert table[1][1].startswith("fe80::")
    assert table[3][1] == "::ffff:198.18.0.2"
    types = node.sysfs / "class/infiniband/mlx5_0/ports/1/gid_attrs/types"
    assert [(types / index).read_text() for index in "23"] == ["IB/RoCE v1\n", "RoCE v2\n"]


@pytest.mark.parametrize("service", ["rc", "ud"])
@pytest.mark.parametrize("gid", GIDS)
def test_every_gid_carries_data(roce, pingpong, service, gid):
    assert_verified(pair(roce, *pingpong(service, "-g", GIDS[gid], "-n", 20)), 20)


@pytest.mark.parametrize(
    ("server", "gid", "reason"),
    [("node2", 3, "is for RoCE v1, and the other's for v2"), ("node3", 1, "has only RoCE v2")],
)
def test_the_two_versions_of_roce_do_not_mix(roce, server, gid, reason):
    client = (
        f"for try in $(seq 300); do ibv_rc_pingpong -g 2 {server} 2>&1 | grep retry && exit; sleep 0.1; done"
    )
    with roce.node(server).popen(["ibv_rc_pingpong", "-g", str(gid)]) as process:
        try:
            assert "retry counter exceeded" in run("sh", "-c", client, env=roce.node().environment()).stdout
        finally:
            process.kill()
    assert reason in roce.explanations()[-1]


def test_tshark_reads_roce_v1(pingpong, tmp_path):
    options = ["--adapter", "connectx", "--link", "roce", "--capture", tmp_path / "v1.pcap"]
    softhca("pair", *options, "--", *pingpong("rc", "-g", 2, "-n", 3, "-s", 100))
    fields = [f"-e{name}" for name in ("eth.type", "infiniband.grh.dgid", "infiniband.bth.opcode")]
    rows = run("tshark", "-r", tmp_path / "v1.pcap", "-Tfields", *fields).stdout.splitlines()
    assert rows.count("0x8915\t::ffff:198.18.0.1\t4") == rows.count("0x8915\t::ffff:198.18.0.2\t4") == 3


def test_a_topology_file_keeps_its_device_names_and_speeds(tmp_path):
    text = (ROOT / "tests/topologies/xdr.topo").read_text().replace("gpu2 mlx5_0", "gpu2 ibp59s0")
    (tmp_path / "site.topo").write_text(text)
    with watched_fabric(adapter="connectx", topology=tmp_path / "site.topo") as fabric:
        gpu1, gpu2 = fabric.node("gpu1"), fabric.node("gpu2")
        for node, name, rate in (
            (gpu1, "mlx5_0", "800 Gb/sec (4X XDR)"),
            (gpu2, "ibp59s0", "200 Gb/sec (2X NDR)"),
        ):
            assert re.search(rf"hca_id:\s+{name}\n.*vendor_part_id:\s+4119", tool(node, "ibv_devinfo"), re.S)
            assert (node.sysfs / f"class/infiniband/{name}/ports/1/rate").read_text() == f"{rate}\n"
        assert verify(gpu1, gpu2, tmp_path / "run", "--largest", 9000) < received(gpu2)
