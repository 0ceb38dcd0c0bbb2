from contextlib import suppress

import pytest
from fabrics import LAB, TWIN
from hypothesis import given, settings
from hypothesis import strategies as st
from topology_files import LINK_INFO, LINK_INFO_LINES, SAVED, facts

from softhca.api.options import Options
from softhca.daemon.machines import group_by_host
from softhca.fabric.topology.builder import build
from softhca.fabric.topology.plan import MAX_SWITCHES, TopologyError
from softhca.fabric.topology.reader import read_topology

PORTS_FORM = """\
DR path slid 0; dlid 0; 0,1 -> new Switch {0200000000000010} portnum 0 lid 0-0 ""
CA     7  1 0x0200000000000101 4x QDR - SW     9  3 0x0200000000000010 ( 'a b - c' - 'it's' )
CA     8  2 0x0200000000000102 1x FDR10 - SW     9  4 0x0200000000000010 ( 'a b - c' - 'it's' )
SW     9  3 0x0200000000000010 4x DDR - CA     7  1 0x0200000000000101 ( 'it's' - 'a b - c' )
SW     9 36 0x0200000000000010 4x ???                                    'it's'
"""
SAMPLES = [LAB.read_text(), TWIN.read_text(), PORTS_FORM, LINK_INFO, LINK_INFO_LINES]


@pytest.mark.parametrize("text", SAMPLES, ids=["lab", "twin", "ports", "links", "link lines"])
@pytest.mark.parametrize("change", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(text, change):
    assert facts(SAVED[change](text)) == facts(text)


def test_the_ports_form_joins_an_adapters_ports_and_takes_the_lower_speed():
    first, second = facts(PORTS_FORM)
    assert first[0] == ("port 1 of a b - c", 0x0200000000000100, 0x0200000000000101, 7, 0)
    assert first[1:] == [("port 3 of it's", 0x0200000000000010, 0x0200000000000010, 0, 0), "4xDDR"]
    assert (second[0][1], second[2]) == (first[0][1], "1xFDR10")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('[1] "bob"[1]', '[5] "bob"[1]', "line 10: port 5 of 'right' leads to .* in line 6"),
        ('[1] "bob"[1]', '[9] "bob"[1]', "line 10: there is no port 9"),
        ('[1] "bob"[1]', '[1] "bop"[1]', "line 10: 'bop' is not defined"),
        ('[1] "bob"[1]', '[1] "right"[1]', "line 10: .* cabled to itself"),
        ('[1] "bob"[1]', '[1] "bob', "line 10: cannot read"),
        ('[1] "bob"[1]', "[1] \u201cbob\u201d[1]", "line 10: cannot read"),
        ('[1] "bob"[1]', '[1] "bob"[1] # 4xZDR', "line 10: the speed is ZDR"),
        ("w=1", "w=3", "line 7: the width is 3"),
        ('Hca 1 "cat"', 'Hca 2 "bob"', "line 14: 'bob' is defined differently in line 13"),
        ('Hca 1 "cat"', 'Hca 300 "cat"', "line 14: 'cat' has 300 ports"),
        ("Hca", "caguid=0x5\nHca", "line 15: GUID 0x0000000000000005 is also that of 'ann'"),
        ('Switch 8 "left"', "", "line 4: this port belongs to no node"),
    ],
)
def test_a_contradiction_is_refused_with_its_line(old, new, words):
    with pytest.raises(TopologyError, match=words):
        facts(TWIN.read_text().replace(old, new))


def test_too_many_switches_and_other_encodings_are_refused():
    with pytest.raises(TopologyError, match=f"line {MAX_SWITCHES + 1}: .* at most"):
        facts("".join(f'Switch 8 "s{number}"\n' for number in range(2 * MAX_SWITCHES)))
    with pytest.raises(TopologyError, match="UTF-16"):
        read_topology(TWIN.read_text().encode("utf-16"))


def test_hosts_are_grouped_and_no_name_can_leave_its_folder():
    descriptions = ["a mlx5_0", "../.. x", "a mlx5_1", "a mlx5_0", "node5 ../x", "node2 HCA-1"]
    text = "".join(f'Ca 1 "{number}" # "{one}"\n' for number, one in enumerate(descriptions))
    machines = group_by_host(Options(), read_topology(text.encode()).adapters)
    assert {machine.name: list(machine.plans) for machine in machines} == {
        "a": ["mlx5_0", "mlx5_1"],
        "node2-1": ["softhca0"],
        "node3": ["mlx5_0"],
        "node4": ["softhca0"],
        "node2": ["HCA-1"],
    }


@settings(max_examples=600)
@given(st.sampled_from(SAMPLES), st.data())
def test_a_damaged_file_is_refused_or_gives_a_sound_subnet(text, data):
    start = data.draw(st.integers(0, len(text)))
    inserted = data.draw(st.text('0123456789f[]()"#x \n', max_size=6))
    damaged = text[:start] + inserted + text[start + data.draw(st.integers(0, 12)) :]
    with suppress(TopologyError):
        subnet = build(read_topology(damaged.encode()), lambda plan, adapter: None)
        assert all(link.near.link is link is link.far.link for link in subnet.links)
        assert len({node.guid for node in subnet.nodes}) == len(subnet.nodes)
