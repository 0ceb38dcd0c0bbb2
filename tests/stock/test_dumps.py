"""Dumps of real clusters: today's speeds, where commands start, iblinkinfo's forms, and hostile files."""

import re
import resource
from pathlib import Path

import pytest
from fabrics import LAB, TWIN, field, tool, wait_until_active
from harness import SHARED, SOFTHCA, serve_and_call, softhca, verify

from softhca import Fabric
from softhca.fabric.rates import Speed

XDR = LAB.with_name("xdr.topo")


@pytest.fixture(params=["debian", pytest.param("conda-forge", marks=pytest.mark.slow)])
def tools(request):
    """The folder of the diagnostic tools."""
    return Path("/usr/sbin") if request.param == "debian" else request.getfixturevalue("newest") / "sbin"


@pytest.mark.parametrize("sm", ["builtin", "opensm"])
@pytest.mark.slow
def test_an_xdr_link_carries_data_and_shows_as_on_hardware(sm, newest, tmp_path):
    with Fabric(topology=XDR, sm=sm) as fabric:
        gpu, login = fabric.node("gpu1"), fabric.node("login")
        assert tool(gpu, "cat", "/sys/class/infiniband/mlx5_0/ports/1/rate") == "800 Gb/sec (4X XDR)\n"
        # Debian 12's tools predate XDR.
        for prefix, lane, speed in ((Path("/usr"), "106.25", Speed.NDR), (newest, "212.5", Speed.XDR)):
            assert "Rate: 800" in tool(gpu, prefix / "sbin/ibstat")
            assert re.search(
                rf'4X +{lane} Gbps Active.*"gpu1 mlx5_0" \( \)', tool(gpu, prefix / "sbin/iblinkinfo")
            )
            assert re.search(
                rf"active_speed:.*\({speed.value}\)", tool(gpu, prefix / "bin/ibv_devinfo", "-v")
            )
        assert tool(gpu, newest / "sbin/ibnetdiscover").count("4xXDR") == 6
        if sm == "builtin":
            assert field(tool(gpu, "saquery", "--src-to-dst", "11:13"), "rate") == "0x97"  # exactly 800 Gb/s
        verify(gpu, login, tmp_path)
        rping = ["rping", "-V", "-C", "2"]
        serve_and_call((login, [*rping, "-s"]), (gpu, [*rping, "-c", "-a", login.address]))


def test_a_fault_can_hold_an_xdr_link_at_a_lower_speed():
    def speed():
        wait_until_active(fabric)
        return fabric.status()["links"][0]["speed"]

    with Fabric(topology=XDR) as fabric:
        fabric.fault("speed=HDR", at="gpu1")
        assert speed() == "HDR"
        fabric.fault("clear")
        assert speed() == "XDR"


@pytest.mark.parametrize(
    ("origin", "host", "port"),
    [
        ("node 0300000000000300 port 0300000000000302", "login", 0x0300000000000302),
        ("node 0300000000000200 port 0300000000000200", "gpu2", 0x0300000000000200),
        ("node 0300000000001000 port 0300000000001000", "gpu1", 0x0300000000000100),
        ("node 0300000000001010 port 0300000000001010", "gpu1", 0x0300000000000100),
        ("nowhere", "gpu1", 0x0300000000000100),
    ],
    ids=["second port", "host", "switch", "aggregation node", "not told"],
)
def test_commands_and_opensm_start_where_the_dump_was_made(origin, host, port, tmp_path):
    (tmp_path / "net").write_text(re.sub("Initiated from .*", f"Initiated from {origin}", XDR.read_text()))
    script = "echo $SOFTHCA_NODE; sminfo"
    shown = softhca("run", "--topology", tmp_path / "net", "--sm", "opensm", "--", "sh", "-c", script).stdout
    assert (shown.split()[0], f"sm guid {port:#x}," in shown) == (host, True)


def test_a_pair_and_a_real_address_go_to_hosts():
    printed = softhca("pair", "--topology", XDR, "--", "ibv_rc_pingpong", "-n", 5).stdout
    assert sorted(re.findall(r"local address: +LID (\w+)", printed)) == ["0x000b", "0x000d"]
    with Fabric(topology=XDR, link="roce", listen="127.0.49.1") as fabric:
        assert fabric.node("login").address == "127.0.49.1"


def test_a_fabric_with_no_host_has_no_default_node(tmp_path):
    (tmp_path / "net").write_text('Switch 2 "s"\n[1] "a"[1]\nCa 1 "a" # "Quantum Aggregation Node"\n')
    assert "has no host" in softhca("run", "--topology", tmp_path / "net", "true", status=125).stderr


def cabling(status):
    """All that iblinkinfo tells. It gives an adapter's port GUIDs, but not its node GUID."""
    ports = {
        (device["guid"], port["port"]): (port["guid"], port["lid"])
        for node in status["nodes"]
        for device in node["devices"]
        for port in device["ports"]
    }
    switches = {
        switch["guid"]: (switch["guid"], switch["lid"], switch["ports"]) for switch in status["switches"]
    }

    def place(end):
        return end["node"], end["port"], switches.get(end["guid"]) or ports[end["guid"], end["port"]]

    return {(frozenset(map(place, link["ends"])), link["width"], link["speed"]) for link in status["links"]}


def check_round_trip(tools, tmp_path, node=None, **options):
    with Fabric(**options) as fabric:
        start, wanted = fabric.node(node), cabling(fabric.status())
        forms = [tool(start, tools / "iblinkinfo", *more) for more in ([], ["-l"], ["--additional"])]
    if "212.5" not in forms[0]:
        wanted = {(ends, width, speed.replace("XDR", "NDR")) for ends, width, speed in wanted}
    for text in forms:
        (tmp_path / "saved").write_text(text)
        with Fabric(topology=tmp_path / "saved", sm=options.get("sm", "builtin")) as again:
            assert (cabling(again.status()), again.node().name) == (wanted, start.name)


@pytest.mark.parametrize(
    "options",
    [
        {"topology": LAB, "node": "beta"},
        {"topology": XDR, "node": "gpu2"},
        {"topology": TWIN, "sm": "none", "node": "bob"},
    ],
    ids=["lab", "xdr", "no LIDs"],
)
def test_what_iblinkinfo_prints_loads_again(tools, options, tmp_path):
    check_round_trip(tools, tmp_path, **options)


@pytest.mark.parametrize("name", ["topograph-2025-ndr.topo", "ibtopotool-2016-selfloop.topo"])
def test_what_iblinkinfo_prints_of_a_real_cluster_loads_again(name, tmp_path):
    if not SHARED.exists():
        pytest.skip("the files of real clusters are not part of the project")
    check_round_trip(Path("/usr/sbin"), tmp_path, topology=SHARED / "data/topologies" / name)


HOSTILE = "\x1b]0;title\x07\x9b2J\u202e"


def test_no_description_steers_a_terminal(tmp_path):
    text = f'Switch 8 "s" # "s{HOSTILE}"\n[1] "a"[1]\n[2] "b"[1]\nHca 1 "a" # "{HOSTILE}"\nHca 1 "b"\n'
    (tmp_path / "net").write_text(text)
    script = """
        "$0" status; "$0" top --count 1 --interval 0.01; "$0" draw net.dot; cat net.dot
        "$0" fault width=12X; "$0" exec "$1" -- true
        "$0" fault drop=0.001% fatal=qp:5 after=0s --at node1; "$0" fault symbol_errors=1 --at "s$1"
        "$0" fault down after=1h --at "s$1"; "$0" status; "$0" status "s$1"; "$0" status --json
        "$0" status s; "$0" status "$1"; "$0" logs
        cat /sys/class/infiniband/*/node_desc; saquery
    """
    options = ["--topology", "net", "--adapter", "infinihost", "--trace"]
    result = softhca("run", *options, "--", "sh", "-c", script, SOFTHCA, HOSTILE, cwd=tmp_path)
    assert min(result.stdout.count("]0;title"), result.stderr.count("]0;title")) > 5
    assert all(character.isprintable() or character in "\t\n" for character in result.stdout + result.stderr)


def in_two_gigabytes():
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))


@pytest.mark.parametrize(
    ("line", "times", "cause"),
    [
        ('Hca 254 "h{}"\n', 32768, "8323072 ports in all"),
        ('Switch 254 "s{}"\n', 4096, "1040384 ports in all"),
        ('Hca 254 "h{0}" # "host mlx5_{0}"\n', 32, "'host' has more than 256 ports"),
        ("\n", 1_000_001, "more than 1000000 lines"),
    ],
)
def test_a_topology_past_the_limits_is_refused_in_one_line(line, times, cause, tmp_path):
    (tmp_path / "net").write_text("".join(map(line.format, range(times))))
    refused = softhca("run", "--topology", tmp_path / "net", "true", status=125, preexec_fn=in_two_gigabytes)
    assert (refused.stderr.count("\n"), cause in refused.stderr) == (1, True)


def test_the_largest_fat_tree_and_its_status_fit_two_gigabytes():
    options = ["--topology", "fat-tree:48", "--adapter", "infinihost"]
    result = softhca("run", *options, "--", SOFTHCA, "status", preexec_fn=in_two_gigabytes)
    assert "\n27648 nodes, 2880 switches" in result.stdout


def test_status_does_not_boot_thousands_of_nodes():
    script = '"$0" status --json | grep -c sysfs; ls "$SOFTHCA_FABRIC/nodes"'
    result = softhca("run", "--topology", "fat-tree:18", "--", "sh", "-c", script, SOFTHCA)
    assert result.stdout.split() == ["1458", "node1"]
