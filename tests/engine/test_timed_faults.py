"""Links that flap, faults that come later, and what the status says of them, on the virtual clock."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from softhca.api.options import Options
from softhca.daemon.cluster import Cluster
from softhca.daemon.injector import Injector
from softhca.daemon.status import describe
from softhca.daemon.timetable import MAX_PENDING
from softhca.fabric.faults import HOUR
from softhca.scheduler import MILLISECOND, NEVER, Scheduler
from softhca.support.errors import FabricError


class Bench:
    """Three nodes on one switch. `faults` are given before the start, as `--fault` gives them."""

    def __init__(self, folder, *faults, **options):
        self.cluster = Cluster(Options(nodes=3, seed=1, **options), folder, Scheduler())
        self.injector = Injector(self.cluster, guests=None)
        self.inject = self.injector.inject
        for spec in faults:
            self.inject(spec)
        self.run(60_000)  # OpenSM may take this long, and it must not count.
        self.injector.timetable.start()

    def run(self, milliseconds):
        """Returns the first letter of each link's state after that time."""
        self.cluster.scheduler.run_for(milliseconds * MILLISECOND)
        return "".join(link["state"][0] for link in self.status()["links"])

    def status(self, at=None):
        return describe(self.cluster, self.injector, at)

    def faults(self, at=None):
        return [tuple(fault.values()) for fault in self.status(at)["faults"]]


@pytest.mark.parametrize("link", ["ib", "roce"])
def test_a_link_flaps_from_the_start_until_it_is_cleared(tmp_path, link):
    bench = Bench(tmp_path, "flap=100ms:1s@node2", link=link)
    assert [bench.run(time) for time in (99, 1, 999, 1, 100)] == ["ADA", "AAA", "AAA", "ADA", "AAA"]
    assert bench.status()["links"][1]["trouble"] == ["fault flap=100ms:1s", "errors: link_downed"]
    assert bench.run(1000) == "ADA"
    bench.inject("clear@switch1:2")
    assert (bench.run(0), bench.run(10_000), bench.faults()) == ("AAA", "AAA", [])
    assert [end["errors"] for end in bench.status()["links"][1]["ends"]] == [{"link_downed": 3}] * 2


def test_a_later_word_on_a_cable_ends_its_flapping_alone(tmp_path):
    bench = Bench(tmp_path, "flap=1s")
    bench.run(0)
    bench.inject("down@node1")
    bench.inject("up@node2")
    assert [bench.run(1000) for _ in range(3)] == ["DAA", "DAD", "DAA"]
    assert bench.faults() == [("down", "node1", 1, None), ("flap=1s", None, 1, None)]


def test_time_counts_from_the_start_and_after_from_now(tmp_path):
    bench = Bench(tmp_path, "down,after=2s@node1")
    bench.run(1000)
    bench.inject("down,after=2s@node2")
    bench.inject("time=2.5s,down@node3")
    assert bench.faults() == [("down", "node1", 1, 1), ("down", "node3", 1, 1.5), ("down", "node2", 1, 2)]
    assert bench.faults("node2") == [("down", "node2", 1, 2)]
    assert [bench.run(time) for time in (999, 1, 500, 500)] == ["AAA", "DAA", "DAD", "DDD"]


def test_clear_cancels_what_is_to_come_at_its_place_only(tmp_path):
    bench = Bench(tmp_path, "down,symbol_errors=5,after=1s", "flap=1s,after=2s@node2")
    bench.inject("clear@node2")
    assert bench.faults() == [("down", None, 2, 1), ("symbol_errors=5", None, 2, 1)]
    assert bench.run(2000) == "DAD"
    assert bench.status()["links"][1]["trouble"] == []


def test_a_clear_with_a_time_leaves_the_faults_that_follow_it(tmp_path):
    bench = Bench(tmp_path, "down,time=3s@node2", "clear,time=2s", "down,time=1s@node1")
    assert [bench.run(1000) for _ in range(3)] == ["DAA", "AAA", "ADA"]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("down,after=1s@nod2", "the nearest names are 'node2'"),
        ("down,after=1s@switch1:9", "has no cable"),
        ("speed=NDR,after=1s", "is 4X EDR, and cannot run so"),
        ("fatal=device,after=1s", "needs a node"),
        ("down,after=5", "'after=5' is no fault; a time is at most 1000h, in us, ms"),
        ("flap=1ms", "times of at least 10ms"),
        ("flap=1s:", "write flap=TIME or flap=DOWN:UP"),
        ("after=1s", "has a time but no fault"),
        ("down,after=1s,time=9s", "has 2 times"),
        ("down,time=1s", "that time has passed, since the fabric has run for 2.0 s"),
    ],
)
def test_a_fault_for_later_is_refused_at_once(tmp_path, spec, cause):
    bench = Bench(tmp_path)
    bench.run(2000)
    with pytest.raises(FabricError, match=cause):
        bench.inject(spec)
    assert (bench.faults(), bench.run(10_000)) == ([], "AAA")


def test_a_qp_that_is_missing_at_its_time_is_explained(tmp_path, caplog):
    bench = Bench(tmp_path, "down,fatal=qp:0x110,after=1s@node1")
    assert bench.run(1000) == "AAA"
    assert caplog.messages == [
        "faults: down,fatal=qp:0x110 is due, but 'node1' has 0 QPs with the number 0x110"
    ]


def test_only_so_many_faults_can_wait(tmp_path):
    bench = Bench(tmp_path, *["down,after=1h@node1"] * MAX_PENDING)
    with pytest.raises(FabricError, match="a fabric keeps no more"):
        bench.inject("down,after=1h")


def test_a_fault_is_listed_until_another_takes_its_place(tmp_path):
    bench = Bench(
        tmp_path, "drop=1%,delay=1ms,width=1X,speed=SDR@node1", "drop = 2%,delay=0ms,width=4X@node1"
    )
    assert [fault[0] for fault in bench.faults()] == ["drop=2%", "speed=SDR"]
    assert bench.status()["links"][0]["trouble"][:2] == ["4X SDR, could be 4X EDR", "fault drop=2%"]


FAULTS = ["down", "up", "clear", "flap=20ms", "flap=10ms:50ms", "width=1X", "drop=1%", "drop=RC_SEND_ONLY:1"]
STEPS = st.tuples(
    st.sampled_from(FAULTS),
    st.sampled_from(["", ",after=0s", ",after=30ms", ",after=1h"]),
    st.sampled_from(["", "@node1", "@2", "@switch1", "@switch1:3"]),
    st.sampled_from([0, 10, 45]),
)


@settings(max_examples=40)
@given(st.lists(STEPS, max_size=8))
def test_after_any_faults_clear_leaves_a_sound_and_idle_fabric(tmp_path_factory, steps):
    bench = Bench(tmp_path_factory.mktemp("fabric"))
    for *parts, pause in steps:
        bench.inject("".join(parts))
        bench.run(pause)
    bench.inject("clear")
    assert (bench.faults(), bench.run(2 * HOUR // MILLISECOND)) == ([], "AAA")
    assert {link["width"] for link in bench.status()["links"]} == {"4X"}
    assert bench.cluster.scheduler.next_alarm() == NEVER
