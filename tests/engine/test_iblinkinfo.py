import pytest
from topology_files import LINK_INFO, LINK_INFO_LINES, facts

from softhca.fabric.topology.plan import TopologyError
from softhca.fabric.topology.reader import read_topology


def outline(text):
    plan = read_topology(text.encode())
    return [
        [(node.description, node.port_count) for node in nodes] for nodes in (plan.switches, plan.adapters)
    ]


def test_the_usual_form_gives_guids_lids_rates_and_its_origin():
    bob, ann = facts(LINK_INFO)
    assert bob[::2] == [('port 2 of bob "b" HCA-1', 0x0200000000000200, 0x0200000000000202, 8, 0), "1xFDR10"]
    assert (ann[1][0], ann[2]) == ("port 1 of ann mlx5_0", "4xXDR")
    assert outline(LINK_INFO)[0] == [("left: 1", 4)]
    assert read_topology(LINK_INFO.encode()).origin[0].description == "ann mlx5_0"


def test_an_old_tools_heading_and_its_codes_for_newer_rates_are_understood():
    old = LINK_INFO.replace("Switch:", "Switch").replace("4X  212.5 Gbps", "undefined (16) undefined (4)")
    assert facts(old)[1][2] == "2xHDR"


def test_a_node_with_no_row_is_made_from_what_its_neighbours_tell():
    rows = LINK_INFO.splitlines(keepends=True)
    adapters = [('bob "b" HCA-1', 2), ("ann mlx5_0", 1)]
    assert outline("".join(rows[2:7])) == [[("left: 1", 4)], adapters[::-1]]
    assert outline("".join(rows[:2] + rows[7:])) == [[("left: 1", 2)], adapters]
    assert outline(LINK_INFO_LINES.splitlines()[2]) == [[("left", 1)], adapters[1:]]


def test_twins_without_lids_are_refused_and_not_guessed():
    link = "0 1[  ] ==( 4X 5.0 Gbps Initialize/  LinkUp)==> 0 1[  ]"
    text = "".join(f'CA: a:\n0x{n}1 {link} "s" ( )\nSwitch: 0x{n}8 s:\n{link} "a" ( )\n' for n in (1, 2))
    with pytest.raises(TopologyError, match=r"line 2: 2 nodes called 's' .* `iblinkinfo -l`"):
        facts(text)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("212.5", "400", "line 4: the speed of a lane is 400"),
        ("1X", "3X", "line 2: the width is 3"),
        ('"ann mlx5_0" ( )', '"ann ml', "line 4: cannot read"),
        ('"ann mlx5_0"', "\u201cann mlx5_0\u201d", "line 4: cannot read"),
        ("Switch: 0x0200000000000010 left: 1:", "", "line 4: this port belongs to no node"),
        ("CA: ann mlx5_0:", "CA: ann", "line 8: cannot read"),
        ("  9  3[", "< 9  3[", "line 6: cannot read"),
        ("9  1[ 7] ==", "9  2[ 7] ==", "line 4: port 2 .* in line 2"),
    ],
)
def test_a_damaged_row_is_refused_with_its_line(old, new, words):
    with pytest.raises(TopologyError, match=words):
        facts(LINK_INFO.replace(old, new))


def test_the_planes_of_an_adapter_share_its_port_guid():
    rows = (f"CA 7 {n} 0x100 1x XDR - SW {n} 1 0x{n}000 ( 'gpu mlx5_0' - 'plane{n}' )\n" for n in range(1, 5))
    assert outline("".join(rows))[1] == [("gpu mlx5_0", 4)]


def test_a_cages_label_in_place_of_a_port_number_is_not_skipped():
    with pytest.raises(TopologyError, match="line 2: the port has the label"):
        facts('Switch 8 "s"\n[1/2] "a"[1]\nHca 1 "a"\n')
