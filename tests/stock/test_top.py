"""`softhca top`: what it makes of two samples, and how it treats a terminal."""

import os
import pty
import random
import re
import select
import signal
import subprocess
import termios
from contextlib import ExitStack, contextmanager
from copy import deepcopy

import pyte
import pytest
from harness import SOFTHCA, softhca, wait_for
from views import MANAGED_LEAF, MANAGED_SPINE, add_traffic, end_at, status_of, two_levels

from softhca import Fabric
from softhca.cli.links import PortNames
from softhca.cli.top.dashboard import Dashboard

CLUSTER = two_levels(leaves=4, spines=2, hosts=4, cables=2)
LEAF, SPINE = MANAGED_LEAF.format, MANAGED_SPINE.format
FULL_RATE = 12.5  # The MB/s of a 4X EDR link at --slowdown 1000
ENTER_SCREEN, LEAVE_SCREEN, SHOW_CURSOR = b"\x1b[?1049h", b"\x1b[?1049l", b"\x1b[?25h"


def samples(*faults, **options):
    before = status_of(CLUSTER, slowdown=1000, fault=faults, **options) | {"link_time": 0, "lost_time": 0}
    return before, deepcopy(before) | {"link_time": 1}


def screen_of(before, after, width=80, height=24):
    lines = Dashboard(PortNames(after), before, after).lines(width, height)
    assert len(lines) <= height
    assert max(line.cell_len for line in lines) <= width
    return [" ".join(re.sub("[█░]", "", line.plain).split()) for line in lines]


def test_trouble_comes_first_and_then_the_link_that_holds_others_back():
    before, after = samples(f"down@{LEAF(3)}:1", f"width=1X@{LEAF(2)}:5")
    add_traffic(after, LEAF(0), 5, FULL_RATE)
    add_traffic(after, LEAF(1), 1, FULL_RATE * 0.96)
    add_traffic(after, SPINE(1), 3, FULL_RATE / 2, waited=0.5)
    add_traffic(after, LEAF(2), 5, FULL_RATE / 8)
    lines = screen_of(before, after)
    assert lines[0].startswith("32 links: 4 in use, 2 full, 1 down, 1 impaired.")
    assert lines[1:3] == [
        "FROM TO LINK MB/S LOAD WAIT",
        "A09-P1-IBLEAF-03:1 a03-p1-dgx-04-c00 4X EDR 0.00 0% 0%",
    ]
    assert lines[3].startswith("! down")
    assert lines[4] == "A09-P1-IBLEAF-02:5 B10-P1-IBSPINE-00:5 1X EDR 1.56 50% 0%"
    assert lines[5].startswith("! 1X EDR, could be 4X EDR")
    assert lines[6:9] == [
        "A09-P1-IBLEAF-01:1 a01-p1-dgx-04-c00 4X EDR 12.00 96% 0%",
        "B10-P1-IBSPINE-01:3 A09-P1-IBLEAF-01:7 4X EDR 6.25 50% 50%",
        "A09-P1-IBLEAF-00:5 B10-P1-IBSPINE-00:1 4X EDR 12.50 100% 0%",
    ]


def test_much_trouble_leaves_room_for_the_traffic():
    before, after = samples(f"down@{SPINE(0)}", f"width=1X@{SPINE(1)}")
    add_traffic(after, LEAF(0), 1, 1)
    lines = screen_of(before, after, height=12)
    assert lines[2] == "! B10-P1-IBSPINE-00 is dead: all of its links are down"
    assert lines[9:11] == [
        "! and 5 more: see `softhca status`",
        "A09-P1-IBLEAF-00:1 a00-p1-dgx-04-c00 4X EDR 1.00 8% 0%",
    ]


def test_new_errors_come_before_old_ones():
    before, after = samples()
    for sample, port, count in ((before, 1, 9), (after, 1, 9), (before, 2, 1), (after, 2, 4)):
        end_at(sample, LEAF(0), port)["errors"]["symbol_errors"] = count
    assert screen_of(before, after)[3:6:2] == ["! symbol_errors 4 (+3)", "! symbol_errors 9"]


def test_trouble_that_all_links_share_takes_one_line():
    lines = screen_of(*samples(sm="none"))
    assert [line for line in lines if "!" in line] == ["! All links: INIT: waits for a subnet manager"]


def test_a_full_link_shows_as_full_when_the_fabric_cannot_keep_up():
    before, after = samples()
    add_traffic(after, LEAF(0), 1, FULL_RATE)
    lines = screen_of(before, after | {"lost_time": 1})
    assert lines[2].endswith("6.25 100% 0%")
    assert "links run at 50% of their rates" in lines[-1]


def test_any_name_fits_any_terminal_and_keeps_its_port():
    chance = random.Random(0)
    before, after = samples(f"down@{LEAF(3)}:1")
    for _ in range(60):
        for switch in after["switches"]:
            switch["place"] = "".join(chance.choices("ab 漢\x1b\n[/]é", k=chance.randint(0, 64)))
        width, height = chance.randint(1, 200), chance.randint(1, 50)
        lines = screen_of(before, after, width, height)
        assert all(line.isprintable() for line in lines)
        assert width < 40 or height < 3 or ":1 " in lines[2]


class Window:
    """A terminal with `softhca top` in its foreground."""

    def __init__(self):
        self.ours, self.theirs = pty.openpty()
        self.modes = termios.tcgetattr(self.theirs)
        self.screen = pyte.Screen(80, 24)
        self.stream = pyte.ByteStream(self.screen)
        self.written = b""
        self.resize(80, 24)

    def resize(self, width, height):
        self.screen.resize(height, width)
        termios.tcsetwinsize(self.theirs, (height, width))

    def text(self):
        while select.select([self.ours], [], [], 0)[0]:
            self.written += (data := os.read(self.ours, 1 << 16))
            self.stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display)

    def await_text(self, pattern):
        return wait_for(lambda: re.search(pattern, self.text(), re.MULTILINE))

    def await_exit(self):
        wait_for(lambda: self.text() and self.process.poll() is not None)
        self.text()
        return self.process.returncode

    def is_restored(self):
        self.text()
        after_entering = self.written.rpartition(ENTER_SCREEN)[2]
        modes = termios.tcgetattr(self.theirs)
        return LEAVE_SCREEN in after_entering and SHOW_CURSOR in after_entering and modes == self.modes


@contextmanager
def top_in_a_window(fabric, *arguments, command=(SOFTHCA, "top"), **variables):
    window = Window()
    base = {"PATH": os.environ["PATH"], "TERM": "xterm", "LC_ALL": "C.UTF-8"} | variables
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), window.theirs)
    # A test run in the background of a script inherits an ignored SIGINT.
    command = ["env", "--default-signal=INT", "setsid", "--ctty", *command, *arguments]
    with subprocess.Popen(command, env=fabric.node().environment(base), **streams) as window.process:
        try:
            yield window
        finally:
            window.process.kill()
            os.close(window.ours)
            os.close(window.theirs)


@pytest.fixture(scope="module")
def quiet_fabric():
    with Fabric() as fabric:
        yield fabric


@pytest.mark.parametrize(
    ("end", "status"),
    [
        (lambda window: os.write(window.ours, b"xq"), 0),
        (lambda window: os.write(window.ours, b"\x03"), 128 + signal.SIGINT),
        (lambda window: window.process.terminate(), 128 + signal.SIGTERM),
    ],
    ids=["q", "Ctrl-C", "SIGTERM"],
)
def test_it_ends_at_once_and_restores_the_terminal(quiet_fabric, end, status):
    with top_in_a_window(quiet_fabric, "--interval", "3600") as window:
        window.await_text("q quits")
        assert not window.is_restored()
        end(window)
        assert (window.await_exit(), window.is_restored()) == (status, True)


def test_the_end_of_the_fabric_restores_the_terminal_before_the_message():
    with ExitStack() as running:
        fabric = running.enter_context(Fabric())
        with top_in_a_window(fabric, "--interval", "0.05") as window:
            window.await_text("q quits")
            running.close()
            assert (window.await_exit(), window.is_restored()) == (125, True)
            assert window.written.rpartition(LEAVE_SCREEN)[2].count(b"softhca: ") == 1


def test_ctrl_z_gives_the_terminal_back_until_fg(quiet_fabric):
    script = f'"{SOFTHCA}" top --interval 3600; echo suspended; read line; fg'
    with top_in_a_window(quiet_fabric, command=("sh", "-mc", script)) as window:
        window.await_text("q quits")
        os.write(window.ours, b"\x1a")
        window.await_text("suspended")
        assert window.is_restored()
        os.write(window.ours, b"\n")
        wait_for(lambda: not window.is_restored())
        os.write(window.ours, b"q")
        assert (window.await_exit(), window.is_restored()) == (0, True)


def test_a_wider_window_gets_more_columns_at_once(quiet_fabric):
    with top_in_a_window(quiet_fabric, "--interval", "3600") as window:
        window.await_text("q quits")
        assert "PACKETS/S" not in window.text()
        window.resize(120, 5)
        window.await_text(r"\A2 links.*\nFROM .* PACKETS/S +RETRIES +DISCARDS +ERRORS\n.*\n.*\nq quits.*\Z")


def test_the_last_of_a_count_of_screens_stays_and_names_stay_text(tmp_path):
    (tmp_path / "net").write_text('Switch 8 "s" # "[/b][red]:smile:\x1b[2J"\n[1] "a"[1]\nHca 1 "a"\n')
    with (
        Fabric(topology=tmp_path / "net") as fabric,
        top_in_a_window(fabric, "--count=1", "--interval=0.01") as window,
    ):
        assert window.await_exit() == 0
    assert b"[/b][red]:smile:?[2J:1" in window.written.rpartition(LEAVE_SCREEN)[2]


def test_a_dumb_terminal_and_a_pipe_get_every_column_as_plain_text(quiet_fabric):
    with top_in_a_window(quiet_fabric, "--count=2", "--interval=0.01", TERM="dumb") as window:
        assert window.await_exit() == 0
    piped = softhca("top", "--count=2", "--interval=0.01", env=quiet_fabric.node().environment()).stdout
    assert window.written.decode().splitlines() == piped.splitlines()
    assert [" ".join(line.split()) for line in piped.splitlines()[5:7]] == [
        "FROM TO STATE MB/S PACKETS/S RETRIES DISCARDS ERRORS LINK LOAD WAIT TROUBLE",
        "node1 softhca0:1 switch1:1 ACTIVE 0.00 0 0 0 0 4X EDR - 0%",
    ]


def test_an_interval_that_is_no_number_gets_one_line(quiet_fabric):
    result = softhca("top", "--interval", "nan", env=quiet_fabric.node().environment(), status=125)
    assert len(result.stderr.splitlines()) == 1


def test_a_narrow_link_is_full_and_its_sender_waits():
    with (
        Fabric(slowdown=10_000, fault=["width=1X@node1"]) as fabric,
        top_in_a_window(fabric, "--interval=0.5") as window,
        fabric.node().popen(
            [SOFTHCA, "pair", "--", "ib_write_bw", "-D", "100"], stdout=subprocess.DEVNULL
        ) as job,
    ):
        try:
            window.await_text(
                r"^FROM.*\nswitch1:1 +node1 +1X EDR +\S+ +(9\d|100)% +0% +█{9}.*\n(.*\n)+"
                r"node2 +switch1:2 +4X EDR +\S+ +2\d% +[67]\d% +█+░+"
            )
        finally:
            job.terminate()


def test_a_port_that_stays_blocked_shows_its_waiting_in_each_interval():
    """One packet takes the slow link more than half a minute, so the sender gets no credits meanwhile."""
    command = [SOFTHCA, "pair", "--", "ib_write_bw", "-D", "100"]
    with (
        Fabric(fault=["rate=1kb/s@node1"]) as fabric,
        fabric.node().popen(command, stdout=subprocess.DEVNULL) as job,
    ):
        try:
            top = ("top", "--count=3", "--interval=0.01")
            environment = fabric.node().environment()
            wait_for(
                lambda: len(re.findall(r"(?m)^node2 .* - +100%", softhca(*top, env=environment).stdout)) == 3
            )
        finally:
            job.terminate()
