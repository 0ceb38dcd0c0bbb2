"""`softhca draw`: where Graphviz puts things, and which colours they get."""

import random
from itertools import combinations, pairwise
from xml.etree import ElementTree

import pytest
from fabrics import LAB, tool
from harness import SHARED, SOFTHCA, WORD, verify
from views import add_traffic, end_at, laid_out, status_of, texts_of, two_levels

from softhca import Fabric
from softhca.cli.draw import draw
from softhca.cli.picture.graph import graph_of
from softhca.cli.picture.legend import describe_bytes
from softhca.cli.picture.load import SHADES
from softhca.cli.picture.markup import TROUBLE_COLOUR

POINTS_PER_INCH = 72


def rectangle(node):
    x, y = map(float, node["pos"].split(","))
    width, height = (float(node[key]) * POINTS_PER_INCH / 2 for key in ("width", "height"))
    return x - width, y - height, x + width, y + height


def port_at(picture, point):
    """The box and the port number nearest to a point of an edge's `pos`."""
    x, y = map(float, point.removeprefix("e,").split(","))
    boxes = {node["name"]: node for node in picture["objects"]}
    distance, name, port = min(
        (abs(complex(*step["pt"]) + step["width"] / 2 - complex(x, y)), name, step["text"])
        for name, node in boxes.items()
        if " ports " in name
        for step in node["_ldraw_"]
        if step["op"] == "T"
    )
    assert distance < 15
    return texts_of(boxes[name.split()[0]])[0], int(port)


def lines_of(picture, colour):
    """The ports at which each line of this colour begins and ends."""
    found = set()
    for edge in picture["edges"]:
        if edge["color"] == colour:
            points = edge["pos"].split()
            start, end = (points[1], points[0]) if points[0].startswith("e,") else (points[0], points[-1])
            found.add((port_at(picture, start), port_at(picture, end)))
    return found


def check_picture(status):
    """No boxes overlap, and the picture is no strip."""
    picture = laid_out(graph_of(status, shows_load=True))
    boxes = [rectangle(node) for node in picture["objects"] if node["name"].startswith("0x")]
    for one, other in combinations(boxes, 2):
        assert any(min(one[axis + 2], other[axis + 2]) - max(one[axis], other[axis]) < 1 for axis in (0, 1))
    _, _, width, height = map(float, picture["bb"].split(","))
    assert 1 / 3 < width / height < 4
    return picture


@pytest.mark.parametrize("topology", [two_levels(31, 9, 18, 2), "fat-tree:8"], ids=["two levels", "fat tree"])
def test_a_large_fabric_is_a_picture_with_every_name(topology):
    status = status_of(topology)
    texts = {text for node in check_picture(status)["objects"] for text in texts_of(node)}
    assert texts >= {end["node"] for link in status["links"] for end in link["ends"]}


def test_real_clusters_are_pictures():
    if not SHARED.exists():
        pytest.skip("the files of real clusters are not part of the project")
    for path in (SHARED / "data/topologies").iterdir():
        check_picture(status_of(str(path)))


@pytest.mark.parametrize("seed", range(4))
def test_each_cable_of_any_fabric_joins_its_own_ports(seed):
    """The fabrics have islands, loops, parallel cables and adapters that are cabled to each other."""
    chance = random.Random(seed)
    ports = [(f"s{n}", port) for n in range(7) for port in range(1, 5)] + [(f"h{n}", 1) for n in range(9)]
    chance.shuffle(ports)
    cables = dict(zip(ports[:14], ports[14:28], strict=True))
    text = ""
    for name in sorted({name for name, _ in ports}):
        text += f'Switch 4 "{name}"\n' if name[0] == "s" else f'Hca 1 "{name}"\n'
        text += "".join(
            f'[{near[1]}] "{far[0]}"[{far[1]}]\n' for near, far in cables.items() if near[0] == name
        )
    picture = check_picture(status_of(text))
    drawn = lines_of(picture, picture["edges"][0]["color"])
    assert {frozenset((name.split()[0], port) for name, port in line) for line in drawn} == {
        frozenset(cable) for cable in cables.items() if cable[0][0][0] == cable[1][0][0]
    }


def test_a_narrow_link_is_darker_than_a_wide_one_with_the_same_traffic():
    status = status_of("fat-tree:4", fault=("width=1X@pod1-spine1:3",))
    add_traffic(status, "pod1-leaf1", 3, 80, waited=1.5)
    add_traffic(status, "pod1-spine1", 3, 80)
    add_traffic(status, "core1", 1, 0.1)
    picture = laid_out(graph_of(status, shows_load=True))
    narrow, wide = (("pod1-spine1", 3), ("core1", 1)), (("pod1-leaf1", 3), ("pod1-spine1", 1))
    assert [lines_of(picture, shade.background) for shade in SHADES] == [
        set(),
        {wide},
        set(),
        set(),
        {narrow},
    ]
    assert " | ".join(texts_of(picture)).endswith(
        "pod1-spine1:3 | core1:1 | 1X EDR | 80 MB | 100% | 0.00 s | "
        "pod1-leaf1:3 | pod1-spine1:1 | 4X EDR | 80 MB | 25% | 1.50 s"
    )


def test_the_busiest_arrow_is_drawn_over_the_others(tmp_path):
    status = status_of("fat-tree:4")
    for core, megabytes in enumerate((100, 20, 60), 1):
        add_traffic(status, f"core{core}", 1, megabytes)
    draw(status, tmp_path / "load.svg", shows_load=True)
    strokes = [path.get("stroke") for path in ElementTree.parse(tmp_path / "load.svg").findall(".//{*}path")]
    assert strokes[-3:] == [shade.background for shade in SHADES[::2]]


def test_the_order_of_the_shades_needs_no_colour_vision():
    def luminance(colour):
        weights = (0.2126, 0.7152, 0.0722)
        return sum(
            w * (part / 255) ** 2.2 for w, part in zip(weights, bytes.fromhex(colour[1:]), strict=True)
        )

    values = [luminance(shade.background) + 0.05 for shade in SHADES]
    assert min(light / dark for light, dark in pairwise(values)) > 1.3


def test_trouble_is_marked_and_listed():
    faults = ("down@core4", "down@pod1-leaf1:3", "width=1X@pod2-leaf1:4", "speed=SDR@node16")
    picture = laid_out(graph_of(status_of("fat-tree:4", fault=faults), shows_load=False))
    marked = {frozenset(line) for line in lines_of(picture, TROUBLE_COLOUR)}
    assert len(marked) == 6
    assert {
        frozenset({("pod1-leaf1", 3), ("pod1-spine1", 1)}),
        frozenset({("pod2-leaf1", 4), ("pod2-spine2", 1)}),
    } < marked
    labels = [texts_of(node) for node in picture["objects"]]
    assert ["down"] in labels
    assert ["1X EDR"] in labels
    assert any(texts[-2:] == ["node16 softhca0", "4X SDR"] for texts in labels)
    assert [texts[0] for texts in labels if "dead" in "".join(texts)] == ["core4"]
    assert "1X EDR, could be 4X EDR" in " ".join(texts_of(picture))


def test_trouble_that_all_links_share_is_said_once():
    picture = laid_out(graph_of(status_of("fat-tree:4", sm="none"), shows_load=False))
    assert "All links: INIT: waits for a subnet manager" in texts_of(picture)
    assert lines_of(picture, TROUBLE_COLOUR) == set()


def test_names_stay_text_in_the_legend(tmp_path):
    name = r"</td>&x;\N\"<![CDATA[漢"
    status = status_of(LAB.with_name("twin.topo").read_text())
    add_traffic(status, "left", 6, 1)
    next(one for one in status["switches"] if one["name"] == "left").update(name=name, place=name)
    draw(status, tmp_path / "load.svg", shows_load=True)
    texts = [text.strip() for text in ElementTree.parse(tmp_path / "load.svg").getroot().itertext()]
    assert (texts.count(name), texts.count(f"{name}:6")) == (1, 2)


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 B"), (999, "999 B"), (999_700, "1 MB"), (1.234e10, "12.3 GB")]
)
def test_amounts_have_three_digits(count, text):
    assert describe_bytes(count) == text


def test_load_shows_a_jobs_traffic_even_after_the_counters_are_cleared(tmp_path):
    with Fabric(nodes=3) as fabric:
        node = fabric.node("node1")
        verify(node, fabric.node("node3"), tmp_path)
        sent = describe_bytes(end_at(fabric.status(), "switch1", 3)["counters"]["xmit_data"] * WORD)
        tool(node, "perfquery", "-x", "-R", "-a", "4")
        assert end_at(fabric.status(), "switch1", 3)["counters"]["xmit_data"] == 0
        tool(node, SOFTHCA, "draw", "--load", tmp_path / "load.dot")
    picture = laid_out((tmp_path / "load.dot").read_text())
    assert " ".join(texts_of(picture["objects"][0])[2:]) == (
        "1 node1 softhca0 in out 2 node2 softhca0 3 node3 softhca0 in out"
    )
    assert f"switch1:3 node3 4X EDR {sent}" in " ".join(texts_of(picture))
