"""A bug in the daemon, or its death, is never taken for a pass.

The bugs are planted from outside, through a `sitecustomize` module that only the daemon acts on.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from harness import PATIENCE, SOFTHCA, wait_for

from softhca import Fabric, InternalError

PLANTER = """
import sys
if "softhca.daemon" in sys.orig_argv:
    import os, signal, threading
    from softhca.daemon.server import Server
    from softhca.scheduler import Timer

    def bug(*arguments):
        raise KeyError("first words " + "padding " * 2000 + "last words")

    class Stray:
        __del__ = bug

    def before(name, action):
        sound = getattr(Server, name)
        setattr(Server, name, lambda self, *more: (action(self), sound(self, *more))[1])

    def on_open(action):
        before("find_host", action)

    {}
"""
IN_A_TIMER = "on_open(lambda server: Timer(server.loop.scheduler, bug).start(0))"
BUGS = {
    "timer": IN_A_TIMER,
    "command": "before('find_host', bug)",
    "finalizer": "on_open(lambda server: bool(Stray()))",
    "thread": "on_open(lambda server: [(t := threading.Thread(target=bug)).start(), t.join()])",
    "request": "Server.boot = lambda self, node: bug()",
    "start": "before('__init__', bug)",
    "end": "before('shut_down', bug)",
}


@pytest.fixture
def plant(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    return lambda statement: (tmp_path / "sitecustomize.py").write_text(PLANTER.format(statement))


def command(*arguments, **options):
    """Unlike the harness, this lets an internal error through."""
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True} | options
    return subprocess.run([SOFTHCA, *arguments], timeout=PATIENCE, check=False, **options)


def is_whole(text):
    return all(part in text for part in ("Traceback", "in bug", "first words", "last words"))


@pytest.mark.parametrize("place", BUGS)
def test_run_ends_with_125_and_the_whole_traceback(plant, place):
    plant(BUGS[place])
    result = command("run", "--quiet", "--", "sh", "-c", "ibv_devinfo; true")
    assert (result.returncode, is_whole(result.stderr)) == (125, True), result.stderr
    assert "internal error" in result.stderr.splitlines()[-1]


def test_pair_ends_with_125_although_both_sides_succeed(plant):
    plant(IN_A_TIMER)
    result = command("pair", "--", "ibv_rc_pingpong", "-n", "10")
    assert (result.returncode, result.stdout.count("10 iters in")) == (125, 2)


def test_a_program_that_waits_for_ever_after_an_internal_error_is_ended(plant):
    plant(IN_A_TIMER)
    result = command("run", "--", "sh", "-c", "ibv_devinfo; exec sleep 1000")
    assert (result.returncode, is_whole(result.stderr)) == (125, True)


def test_a_full_standard_error_neither_stops_the_fabric_nor_loses_the_traceback(plant):
    plant(IN_A_TIMER)
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, bytes(4096))
    os.set_blocking(writer, True)
    os.set_blocking(reader, True)
    arguments = [SOFTHCA, "run", "--", "sh", "-c", "ibv_devinfo && ibv_devinfo && echo served"]
    with (
        subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=writer) as process,
        open(reader) as stream,
    ):
        os.close(writer)
        assert b"served\n" in iter(process.stdout.readline, b"")
        assert is_whole(stream.read())
    assert process.returncode == 125


def test_a_closed_standard_error_does_not_hide_it(plant):
    plant(IN_A_TIMER)
    assert command("run", "--", "ibv_devinfo", preexec_fn=lambda: os.close(2)).returncode == 125


@pytest.mark.parametrize("when", ["'__init__'", "'find_host'"])
def test_a_daemon_that_crashes_tells_where_and_run_ends_with_125(plant, when, tmp_path):
    plant(f"before({when}, lambda server: os.kill(os.getpid(), signal.SIGSEGV))")
    result = command("run", "--", "sh", "-c", "ibv_devinfo; true", cwd=tmp_path)
    assert (result.returncode, "sitecustomize.py" in result.stderr) == (125, True)
    assert "died with signal 11" in result.stderr.splitlines()[-1]


def test_a_fabric_that_is_up_shows_it_in_its_log_and_to_pair_status_and_down(plant, tmp_path):
    plant(IN_A_TIMER)
    assert command("up").returncode == 0
    try:
        assert command("status").returncode == 0
        results = [command("pair", "--", "ibv_rc_pingpong", "-n", "10"), command("status")]
        with Fabric.current():  # A client that joins after the error does not raise it.
            pass
    finally:
        ended = command("down")
    assert [(one.returncode, is_whole(one.stderr)) for one in (*results, ended)] == [(125, True)] * 3
    (log,) = tmp_path.glob("*/log")
    assert (is_whole(log.read_text()), log.read_text().count("Traceback")) == (True, 1)
    assert "no fabric is up" in command("down").stderr


def test_a_fabric_that_has_died_since_up_is_not_just_missing(plant, tmp_path):
    plant("on_open(lambda server: os.kill(os.getpid(), signal.SIGKILL))")
    command("up", env=os.environ | {"TMPDIR": str(tmp_path)})
    pair, *later = command("pair", "--", "ibv_rc_pingpong"), command("status"), command("down")
    assert "has died" in pair.stderr
    for result in later:
        assert (result.returncode, "has ended without `softhca down`" in result.stderr) == (125, True)


def test_the_api_raises_each_error_once(plant):
    plant(IN_A_TIMER)
    fabric = Fabric().__enter__()
    try:
        fabric.check()
        fabric.node().run(["ibv_devinfo"], check=True)
        wait_for(fabric.has_internal_error)
        with pytest.raises(InternalError) as raised:
            fabric.check()
        assert is_whole(raised.value.__notes__[0])
        fabric.check()
        fabric.node().run(["ibv_devinfo"], check=True)
    finally:
        with pytest.raises(InternalError, match="internal error"):
            fabric.__exit__()


def test_the_api_raises_when_the_daemon_was_killed():
    with pytest.raises(InternalError, match="signal 9"), Fabric() as fabric:
        os.kill(fabric.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("launcher", "status"), [((), 1), ((SOFTHCA, "run", "--"), 125)], ids=["own", "joined"]
)
def test_the_fixture_fails_the_test_in_which_it_happens(plant, tmp_path, launcher, status):
    plant(IN_A_TIMER)
    (tmp_path / "test_mine.py").write_text("""
import pytest

def test_passes(fabric):
    fabric.node().run(["ibv_devinfo"])

@pytest.mark.xfail
def test_is_expected_to_fail(fabric):
    fabric.node().run(["ibv_devinfo"])
    assert False

def test_meets_no_bug(fabric):
    assert fabric.nodes
""")
    terminal, its_device = os.openpty()  # On a terminal, `run` does not end pytest after an error.
    with open(terminal), open(its_device) as stdin:
        result = subprocess.run(
            [*launcher, sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--show-capture=no"],
            cwd=tmp_path,
            stdin=stdin,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
    assert "2 failed, 1 passed in" in result.stdout, result.stdout
    assert (result.returncode, is_whole(result.stdout)) == (status, True)
