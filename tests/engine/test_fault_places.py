import pytest
from hypothesis import given
from hypothesis import strategies as st

from softhca.api.options import Options
from softhca.daemon.cluster import Cluster
from softhca.daemon.places import find_place
from softhca.scheduler import Scheduler
from softhca.support.errors import FabricError

GUID = "0600:5348:0000:0030"  # that of node2's first adapter
ALL_OF_NODE2 = [(f"node2 mthca{device}", port) for device in (0, 1) for port in (1, 2)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(
        Options(devices=2, adapter="infinihost"), tmp_path_factory.mktemp("fabric"), Scheduler()
    )
    cluster.subnet.add_switch("MF0;leaf:MQM8700/U1", 1)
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
    ],
)
def test_a_place_stands_for_its_ports(cluster, text, ports):
    assert [(port.node.description, port.number) for port in find_place(cluster, text).ports] == ports


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("node9:mthca0:1", "there is no node 'node9'"),
        ("node2:mthca2", "node2 has no device 'mthca2': it has mthca0, mthca1"),
        ("node2:", "node2 has no device ''"),
        ("node2:1:mthca0", "there is no place 'node2:1:mthca0': the form is NODE"),
        ("0600:5348:0000:0990", "there is no place '0600:5348:0000:0990'"),
        ("switch1:mthca0", "'switch1' is a switch"),
    ],
)
def test_a_wrong_place_is_refused_with_the_cause(cluster, text, cause):
    with pytest.raises(FabricError, match=cause):
        find_place(cluster, text)


@given(st.lists(st.sampled_from([*":::12x ²\0", "node1", "mthca1", "switch1", GUID]), max_size=6))
def test_any_text_is_a_place_or_a_refusal_of_one_line(cluster, parts):
    try:
        assert find_place(cluster, "".join(parts)).nodes
    except FabricError as refusal:
        assert len(str(refusal).splitlines()) == 1  # noqa: PT017
