"""Commands with the same `--listen` share one fabric, as the ranks that a launcher starts on a machine do."""

import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

import pytest
from harness import PATIENCE, SOFTHCA, read_until, run, softhca, wait_for

from softhca import Fabric, FabricError, InternalError
from softhca.api import sharing
from softhca.wire.roce import UDP_PORT

ADDRESS = "127.0.62.1"
OPTIONS = ["--link", "roce", "--listen", ADDRESS]
FAILING_VERB = "ibv_rc_pingpong -r 100000000 2>/dev/null"


def shared(**options):
    return Fabric(link="roce", listen=ADDRESS, **options)


def is_port_free():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((ADDRESS, UDP_PORT))
        except OSError:
            return False
    return True


def announcements():
    """Each call that waits for an answer counts too."""
    return Path("/proc/net/unix").read_text(errors="replace").count(sharing.announcement_prefix(ADDRESS))


class Rank(subprocess.Popen):
    """A shell under `softhca run`, in a process group of its own."""

    def __init__(self, prefix=(), **options):
        command = [*prefix, SOFTHCA, "run", *OPTIONS, "--", "bash"]
        super().__init__(command, bufsize=0, stdin=PIPE, stdout=PIPE, stderr=PIPE, process_group=0, **options)

    def ask(self, line):
        self.stdin.write(f"{line}\n".encode())
        return read_until(self.stdout.fileno(), rb"\n").strip()

    def folder(self):
        return Path(self.ask("echo $SOFTHCA_FABRIC"))

    def end(self, line=""):
        """Returns only when nobody holds the rank's output open, as a launcher does."""
        _, errors = self.communicate(f"{line}\n".encode(), timeout=PATIENCE)
        return self.returncode, errors.decode()


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(*prefix, **options):
            rank = stack.enter_context(Rank(prefix, **options))
            stack.callback(rank.kill)
            return rank

        yield start
    wait_for(is_port_free)


def test_ranks_that_start_at_once_get_one_fabric_and_keep_their_own_status(start, tmp_path):
    homes = [tmp_path / str(number) for number in range(6)]
    for home in homes:
        home.mkdir()
    ranks = [start(env=os.environ | {"TMPDIR": str(home)}) for home in homes]
    (folder,) = {rank.folder() for rank in ranks}
    for number, rank in enumerate(ranks):
        assert folder.exists()
        assert rank.end(f"exit {number}") == (number, "")
    assert [path for home in homes for path in home.iterdir()] == []
    wait_for(lambda: is_port_free() and not announcements())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_fabric_and_its_explanations_outlive_the_rank_that_started_it(start, number):
    folder = (first := start()).folder()
    second = start()
    assert second.folder() == folder
    third = start()
    assert third.folder() == folder
    os.killpg(first.pid, number)
    assert first.end() in ((128 + number, ""), (-number, ""))
    assert third.ask(f"{FAILING_VERB}; echo $?") == "1"
    status, errors = second.end("exit 0")
    assert (status, errors.count("softhca: node1: ")) == (0, 1)
    assert third.ask(f"{FAILING_VERB}; echo $?") == "1"
    os.killpg(third.pid, number)
    assert third.end()[1].count("softhca: node1: ") == 1
    wait_for(lambda: not folder.exists())


def test_a_rank_keeps_its_launchers_descriptors_and_variables_to_itself(start):
    ranks, launchers = [], []
    for number in range(2):
        ours, theirs = socket.socketpair()
        with theirs:
            variables = {"PMI_FD": str(theirs.fileno()), "PMIX_SERVER_URI4": f"tcp4://127.0.0.1:{number}"}
            ranks.append(start(env=os.environ | variables, pass_fds=[theirs.fileno()]))
        launchers.append(ours)
        ranks[-1].ask("echo $PMIX_SERVER_URI4 >&$PMI_FD; echo")
    for number, (rank, launcher) in enumerate(zip(ranks, launchers, strict=True)):
        assert rank.end() == (0, "")
        launcher.settimeout(PATIENCE)
        with launcher, launcher.makefile() as stream:
            assert stream.read() == f"tcp4://127.0.0.1:{number}\n"


def test_a_command_that_comes_while_the_fabric_ends_starts_the_next_one():
    """The daemon is stopped until both the owner's leave and the newcomer's call wait for it."""

    def visit():
        with shared() as fabric:
            return fabric.folder, fabric.node().address

    with ThreadPoolExecutor() as pool:
        old = shared().__enter__()
        folder, pid, requests = old.folder, old.pid, old._daemon.stdin
        os.kill(pid, signal.SIGSTOP)
        try:
            leaving = pool.submit(old.__exit__)
            wait_for(lambda: old.pid is None)
            requests.write(b"\n")
            visiting = pool.submit(visit)
            wait_for(lambda: announcements() > 1)
        finally:
            os.kill(pid, signal.SIGCONT)
        leaving.result(PATIENCE)
        new_folder, address = visiting.result(PATIENCE)
    assert (new_folder != folder, address) == (True, ADDRESS)
    assert not folder.exists()
    assert not new_folder.exists()


def test_the_daemon_may_use_the_cores_of_all_ranks(start):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:1])
    try:
        with shared() as fabric:
            start("taskset", "--cpu-list", str(cores[-1])).folder()
            fabric.node()
            assert os.sched_getaffinity(fabric.pid) == {cores[0], cores[-1]}
    finally:
        os.sched_setaffinity(0, cores)


def test_every_member_learns_that_the_daemon_has_died():
    owner, member = shared().__enter__(), shared().__enter__()
    folder = member.folder
    os.kill(owner.pid, signal.SIGKILL)
    for fabric in (member, owner):
        with pytest.raises(InternalError, match=r"daemon .*died"):
            fabric.__exit__()
        assert not folder.exists()


def test_run_joins_a_fabric_that_is_up_and_leaves_it_up(start, tmp_path):
    environment = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    softhca("up", *OPTIONS, env=environment)
    try:
        assert start().end(FAILING_VERB) == (1, "")
        assert "node1: " in softhca("logs", env=environment).stdout
        folder = (rank := start()).folder()
    finally:
        softhca("down", env=environment)
    assert not folder.exists()
    assert rank.end("exit 3") == (3, "")


def test_other_options_get_one_line(tmp_path):
    environment = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    with shared(fault="delay=1ms") as fabric:
        for command, cause in {
            "run --adapter connectx true": "has --adapter soft, and this command has --adapter connectx",
            "run true": "has --fault delay=1ms, and this command has no --fault",
            "up --fault delay=1ms": "a fabric of yours has that port already",
        }.items():
            name, *rest = command.split()
            (line,) = softhca(name, *OPTIONS, *rest, status=125, env=environment).stderr.splitlines()
            assert cause in line
        fabric.node()


def test_a_port_that_another_program_holds_gets_one_line():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as holder:
        holder.bind((ADDRESS, sharing.ROCE_PORT))
        assert holder.getsockname()[1] == UDP_PORT
        with pytest.raises(FabricError, match="another program has that port"), shared():
            pass


def test_the_fabric_of_another_user_is_not_joined(monkeypatch):
    """An ordinary user cannot become another, so this process only takes itself for one."""
    user = os.geteuid()
    with shared(), monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: user + 1)
        with pytest.raises(FabricError, match=rf"another user \(uid {user}\) has that port"), shared():
            pass


def test_a_rank_may_have_no_standard_streams():
    closed = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", SOFTHCA, "run", *OPTIONS, "--"]
    run(*closed, *closed, "test", "-e", "/dev/infiniband/uverbs0")
