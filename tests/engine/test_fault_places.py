import pytest
from fabrics import LAB
from hypothesis import given
from hypothesis import strategies as st

from softhca.api.options import Options
from softhca.daemon.cluster import Cluster
from softhca.daemon.places import find_place, place_names
from softhca.scheduler import Scheduler
from softhca.support.errors import FabricError

GUID = "0600:5348:0000:0030"  # that of node2's first adapter
ALL_OF_NODE2 = [(f"node2 mthca{device}", port) for device in (0, 1) for port in (1, 2)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(
        Options(devices=2, adapter="infinihost"), tmp_path_factory.mktemp("fabric"), Scheduler()
    )
    for name in ("MF0;leaf:MQM8700/U1", "MF0;node1:MQM8700/U1", "unmanaged", "unmanaged", "\x1b[2J"):
        cluster.subnet.add_switch(name, 1)
    return cluster


@pytest.mark.parametrize(
    ("text", "ports"),
    [
        ("node2", ALL_OF_NODE2),
        ("node2:2", ALL_OF_NODE2[1::2]),
        ("node2:mthca1", ALL_OF_NODE2[2:]),
        ("node2:mthca1:1", [("node2 mthca1", 1)]),
        (GUID, ALL_OF_NODE2),
        (f"{GUID}:2", ALL_OF_NODE2[1::2]),
        (f"{GUID}:mthca1:2", [("node2 mthca1", 2)]),
        ("switch1:3", [("switch1", 3)]),
        ("MF0;leaf:MQM8700/U1", [("MF0;leaf:MQM8700/U1", 0), ("MF0;leaf:MQM8700/U1", 1)]),
        ("MF0;leaf:MQM8700/U1:1", [("MF0;leaf:MQM8700/U1", 1)]),
        ("leaf:1", [("MF0;leaf:MQM8700/U1", 1)]),
        ("0x600534880000010:3", [("switch1", 3)]),
        ("7", [("node2 mthca1", 1)]),
        ("0x7:2", [("node2 mthca1", 2)]),
        ("9:3", [("switch1", 3)]),
    ],
)
def test_a_place_stands_for_its_ports(cluster, text, ports):
    assert [(port.node.description, port.number) for port in find_place(cluster, text).ports] == ports


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("node9:mthca0:1", "there is no place 'node9:mthca0:1': the nearest names are 'node2', 'node1'"),
        ("swich1:3", "the nearest name is 'switch1'"),
        ("LEA", "the nearest name is 'leaf'"),
        ("unmanaged", "2 switches are called 'unmanaged': use a LID, or a GUID such as 0x06"),
        ("77", "no port has LID 77"),
        ("0", "no port has LID 0"),
        ("node2:3", "'node2' has no such port"),
        ("node2:mthca2", "node2 has no device 'mthca2': it has mthca0, mthca1"),
        ("node2:", "node2 has no device ''"),
        ("node2:1:mthca0", "there is no place 'node2:1:mthca0': the forms are NODE"),
        ("0600:5348:0000:0990", "there is no place '0600:5348:0000:0990'"),
        ("switch1:mthca0", "'switch1' is a switch"),
    ],
)
def test_a_wrong_place_is_refused_with_the_cause(cluster, text, cause):
    with pytest.raises(FabricError, match=cause):
        find_place(cluster, text)


def test_the_name_that_the_status_gives_a_node_finds_that_node(cluster):
    for node, name in place_names(cluster).items():
        assert name.isprintable()
        assert find_place(cluster, f"{name}:1").ports == [node.ports[1]]


def test_every_lid_of_a_port_finds_it(tmp_path):
    with open(LAB, "rb") as file:
        lab = Cluster(Options(topology=LAB), tmp_path, Scheduler(), file)
    assert {str(port) for lid in range(8, 12) for port in find_place(lab, str(lid)).ports} == {
        "port 1 of alpha mlx5_0"
    }


def test_the_hidden_lids_of_roce_are_no_places(tmp_path):
    with pytest.raises(FabricError, match="RoCE has no LIDs"):
        find_place(Cluster(Options(link="roce"), tmp_path, Scheduler()), "1")


@given(st.lists(st.sampled_from([*":::012x ²\0", "node1", "mthca1", "switch1", GUID]), max_size=6))
def test_any_text_is_a_place_or_a_refusal_of_one_line(cluster, parts):
    try:
        assert find_place(cluster, "".join(parts)).nodes
    except FabricError as refusal:
        assert len(str(refusal).splitlines()) == 1  # noqa: PT017
