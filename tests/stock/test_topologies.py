import os
import pty
import re
import subprocess
from contextlib import ExitStack
from xml.etree import ElementTree

import pytest
from fabrics import LAB, TWIN, counts, discovered_counts, lid_of, tool, topology_facts
from harness import PATIENCE, SHARED, SOFTHCA, read_until, run, softhca, verify

from softhca import Fabric

# Switches, adapters and links: in the file, and within reach of its first node if that is less
REAL_FILES = {
    "ibsim-net.topo": [(2, 2, 4)],
    "ibsim-2sw2path4hca2port.topo": [(2, 2, 6)],
    "ibtopotool-2007-grouped.topo": [(2, 4, 7)],
    "ibtopotool-2016-selfloop.topo": [(2, 6, 10)],
    "loginoff-2014-sx6036.topo": [(8, 144, 192)],
    "topograph-2025-ndr.topo": [(40, 582, 1114)],
    "exporter-ports-report.txt": [(4, 3, 4), (2, 2, 3)],
    "hwloc-plafrim2-subnet1.txt": [(1, 23, 23)],
}


@pytest.fixture(autouse=True)
def _no_bugs(capfd):
    yield
    assert "internal error" not in capfd.readouterr().err


def check_round_trip(topology, sm, tmp_path, whole, reached):
    with Fabric(topology=topology, sm=sm) as fabric:
        status = fabric.status()
        found = tool(fabric.node("node1"), "ibnetdiscover")
        errors = [
            line for log in fabric.folder.glob("opensm/*/*.log") for line in log.read_text().splitlines()
        ]
    assert (counts(status), discovered_counts(found)) == (whole, reached)
    assert {link["state"] for link in status["links"]} == {"ACTIVE"}
    assert bool(errors) == (sm == "opensm")
    assert not [line for line in errors if "ERR " in line]
    (tmp_path / "saved").write_text(found)
    with Fabric(topology=tmp_path / "saved") as fabric:
        again = fabric.status()
    assert counts(again) == reached
    assert all(
        part <= original for part, original in zip(topology_facts(again), topology_facts(status), strict=True)
    )


@pytest.mark.parametrize("sm", ["builtin", "opensm"])
@pytest.mark.parametrize("name", REAL_FILES)
def test_real_clusters_are_discovered_and_load_again(name, sm, tmp_path):
    if not SHARED.exists():
        pytest.skip("the files of real clusters are not part of the project")
    check_round_trip(
        SHARED / "data/topologies" / name, sm, tmp_path, REAL_FILES[name][0], REAL_FILES[name][-1]
    )


@pytest.mark.parametrize("sm", ["builtin", "opensm"])
@pytest.mark.parametrize(
    ("topology", "size"), [(LAB, (2, 4, 6)), (TWIN, (2, 3, 5)), ("fat-tree:4", (20, 16, 48))]
)
def test_our_own_are_discovered_and_load_again(topology, size, sm, tmp_path):
    check_round_trip(topology, sm, tmp_path, size, size)


def test_a_file_gives_its_names_lids_and_rates(tmp_path):
    with Fabric(topology=LAB) as fabric:
        assert [node.name for node in fabric.nodes] == ["alpha", "node2", "beta"]
        alpha = fabric.node("0x200000000000200")
        assert fabric.node("node3").name == "beta"
        assert tool(alpha, "ibstat", "-l").split() == ["mlx5_0", "mlx5_1"]
        port = "/sys/class/infiniband/mlx5_0/ports/1"
        shown = tool(alpha, "cat", *(f"{port}/{name}" for name in ("lid", "lid_mask_count", "rate")))
        assert shown == "0x8\n2\n200 Gb/sec (2X NDR)\n"
        assert lid_of(fabric, 'edge "b"') == 41
        found = tool(alpha, "ibnetdiscover")
        assert set(re.findall(r"\d+x\wDR\d*$", found, re.M)) == {
            "4xFDR10",
            "1xDDR",
            "2xNDR",
            "4xSDR",
            "4xHDR",
            "4xEDR",
        }
        assert field_values(tool(fabric.node("beta"), "saquery", "--src-to-dst", "30:11"), "dlid") == ["11"]
        verify(alpha, fabric.node("beta"), tmp_path)
        for form in ("-p", "-g", "-f"):
            (tmp_path / form).write_text(tool(alpha, "ibnetdiscover", form))
            with Fabric(topology=tmp_path / form) as again:
                rates = [
                    sorted((one["width"], one["speed"]) for one in f.status()["links"])
                    for f in (again, fabric)
                ]
                assert (counts(again.status()), rates[0]) == ((2, 4, 6), rates[1])


def field_values(text, name):
    return re.findall(rf"\b{name}\.+(\w+)", text)


@pytest.mark.parametrize("sm", ["builtin", "opensm"])
def test_two_adapters_on_one_cable_need_no_switch(sm, tmp_path):
    (tmp_path / "pair").write_text('Hca 1 "a"\n[1] "b"[1]\nHca 1 "b"\n')
    with Fabric(topology=tmp_path / "pair", sm=sm) as fabric:
        for node in fabric.nodes:
            assert sorted(field_values(tool(node, "saquery"), "NodeDescription")) == ["a", "b"]
        verify(*fabric.nodes, tmp_path)


def test_a_topology_can_come_through_a_pipe():
    command = ["bash", "-c", '"$0" run --topology <(cat "$1") -- ibhosts', SOFTHCA, TWIN]
    assert run(*command).stdout.count("\n") == 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run --topology /no/such/file -- true", "No such file"),
        ("run --topology /dev/zero -- true", "larger than 64 MiB"),
        ("run --topology /etc/passwd -- true", "describes no node"),
        ("run --topology fat-tree:5 -- true", "an even K from 2 to 48"),
        ("run --topology fat-tree:1000 -- true", "an even K from 2 to 48"),
        ("run --topology fat-tree:4 --nodes 3 -- true", "leave out --nodes"),
        ("run --sm other -- true", "--sm is 'other'"),
        ("draw --nodes 2 picture.gif", ".svg, .png or .dot"),
        ("draw --nodes 2 /no/such/picture.dot", "cannot write"),
    ],
)
def test_a_mistake_gets_one_line(arguments, words):
    (line,) = softhca(*arguments.split(), status=125).stderr.splitlines()
    assert words in line


def test_an_infinihost_keeps_a_files_names_and_has_at_most_two_ports(tmp_path):
    with Fabric(topology=LAB, adapter="infinihost") as fabric:
        assert tool(fabric.node("alpha"), "ibstat", "-l").split() == ["mlx5_0", "mlx5_1"]
        assert "2X DDR" in tool(fabric.node("alpha"), "cat", "/sys/class/infiniband/mlx5_0/ports/1/rate")
        verify(fabric.node("alpha"), fabric.node("beta"), tmp_path)
    (tmp_path / "net").write_text('\nHca 3 "wide"\n')
    result = softhca(
        "run", "--adapter", "infinihost", "--topology", tmp_path / "net", "--", "true", status=125
    )
    assert "line 2: wide has 3 ports" in result.stderr


def test_a_fabric_lasts_from_up_to_down(tmp_path):
    options = {"env": {**os.environ, "XDG_RUNTIME_DIR": str(tmp_path)}}
    softhca("up", "--topology", TWIN, "--sm", "opensm", **options)
    try:
        assert "up already" in softhca("up", status=125, **options).stderr
        assert "\n3 nodes, 2 switches" in softhca("status", **options).stdout
        assert "SMINFO_MASTER" in softhca("exec", "bob", "--", "sminfo", **options).stdout
        assert "iters in" in softhca("pair", "--", "ibv_rc_pingpong", "-n", "10", **options).stdout
        (link,) = tmp_path.glob("*/fabric")
        folder = link.readlink()
    finally:
        softhca("down", **options)
    assert not folder.exists()
    assert "no fabric is up" in softhca("down", status=125, **options).stderr


def test_a_picture_names_every_node_and_keeps_names_as_text(tmp_path):
    name = r"<b>&amp;\N\n{|}"
    (tmp_path / "net").write_text(TWIN.read_text().replace("left", name))
    for suffix in ("svg", "png", "dot"):
        softhca("draw", "--topology", tmp_path / "net", tmp_path / f"net.{suffix}")
    texts = [text.strip() for text in ElementTree.parse(tmp_path / "net.svg").getroot().itertext()]
    assert {name, "right", "ann softhca0", "bob softhca0", "cat softhca0", "1X DDR"} <= set(texts)
    assert (tmp_path / "net.png").read_bytes().startswith(b"\x89PNG")
    run("dot", "-Tsvg", tmp_path / "net.dot")


def test_a_slow_start_shows_progress_on_a_terminal_only(tmp_path):
    """Two fabrics wait for their topologies. The one without a terminal starts first, and waits longer."""
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs), ExitStack() as stack:

        def start(name, stderr):
            os.mkfifo(tmp_path / name)
            command = [SOFTHCA, "run", "--topology", tmp_path / name, "--", "true"]
            process = stack.enter_context(subprocess.Popen(command, stderr=stderr))
            return process, stack.enter_context(open(tmp_path / name, "w"))  # returns once softhca reads

        (piped, first), (on_terminal, second) = start("first", subprocess.PIPE), start("second", theirs)
        read_until(screen.fileno(), rb"reading the topology")
        for fifo in (first, second):
            fifo.write(TWIN.read_text())
            fifo.close()
        assert (piped.stderr.read(), piped.wait(PATIENCE), on_terminal.wait(PATIENCE)) == (b"", 0, 0)
        os.write(theirs, b"end")
        assert read_until(screen.fileno(), rb"end$").endswith("\r\x1b[Kend")
