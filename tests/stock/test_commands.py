import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import SOFTHCA, softhca, wait_for

from softhca import Fabric, FabricError

# A shell with a child that ignores SIGINT and SIGTERM
STUBBORN = "trap '' INT TERM; sleep 100 & trap - INT TERM; echo $$ $! $SOFTHCA_FABRIC; wait"


def test_status_input_and_output_pass_through():
    result = softhca("run", "--", "sh", "-c", "cat; echo oops >&2; exit 7", input="typed\n", status=7)
    assert (result.stdout, result.stderr) == ("typed\n", "oops\n")


def test_death_by_a_signal_is_the_shells_status():
    assert softhca("run", "--", "sh", "-c", "kill -SEGV $$", status=None).returncode == 128 + signal.SIGSEGV


@pytest.mark.parametrize("prefix", [[], [SOFTHCA, "exec", "node2", "--"]])
def test_the_program_starts_with_ordinary_signals(prefix):
    shown = softhca("run", "--", *prefix, "grep", "-E", "Sig(Blk|Ign)", "/proc/self/status").stdout
    assert shown == subprocess.check_output(["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"], text=True)


@pytest.mark.parametrize("name", ["TERM", "USR1", "HUP"])
def test_signals_reach_the_program(name):
    script = f"trap 'exit 42' {name}; echo ready; for _ in $(seq 300); do sleep 0.1; done"
    with subprocess.Popen([SOFTHCA, "run", "--", "sh", "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.Signals[f"SIG{name}"])
        assert process.wait(20) == 42


def test_an_existing_preload_stays_first():
    shown = softhca(
        "run", "--", "printenv", "LD_PRELOAD", env=os.environ | {"LD_PRELOAD": "libm.so.6"}
    ).stdout
    assert shown.startswith("libm.so.6:")


def processes_using(folder):
    found = []
    for environ in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [environ] * (f"TMPDIR={folder}".encode() in environ.read_bytes())
        except OSError:
            continue
    return found


def test_ctrl_c_leaves_no_process_and_no_file(tmp_path):
    pid, terminal = pty.fork()
    if pid == 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a script's background job inherits it as ignored
        os.execve(
            SOFTHCA, [SOFTHCA, "run", "--", "sh", "-c", STUBBORN], os.environ | {"TMPDIR": str(tmp_path)}
        )
    with open(terminal, "r+b", buffering=0) as screen:
        assert str(tmp_path).encode() in screen.readline()
        wait_for(lambda: len(processes_using(tmp_path)) == 4)
        screen.write(b"\x03")
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 128 + signal.SIGINT
    assert (processes_using(tmp_path), list(tmp_path.iterdir())) == ([], [])


def test_even_a_killed_softhca_leaves_nothing(tmp_path):
    command = [SOFTHCA, "run", "--", "sh", "-c", "echo; exec sleep 100"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as process:
        process.stdout.readline()
        process.kill()
    assert wait_for(lambda: not processes_using(tmp_path) and not list(tmp_path.iterdir()))


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("run --nodes 0 -- true", 125, "--nodes is 0"),
        ("run --nodes many -- true", 125, "'many' is not a valid integer"),
        ("run --nodes 200 --devices 2 -- true", 125, "do not fit one switch"),
        ("run --adapter mlx5 -- true", 125, "expected soft or"),
        ("run --node node9 -- true", 125, "there is no node 'node9': this fabric has node1 to node2"),
        ("run", 125, "Missing argument"),
        ("rnu -- true", 125, "No such command"),
        ("status", 125, "no fabric is running"),
        ("logs", 125, "no fabric is running"),
        ("run --node nod2 -- true", 125, "there is no node 'nod2': the nearest names are 'node2'"),
        ("exec node1 -- true", 125, "no fabric is running"),
        ("pair --nodes 1 -- true", 125, "no node 'node2'"),
        ("pair -- true", 125, "ended without listening"),
        ("run -- no-such-program", 127, "command not found"),
        ("run -- /etc/passwd", 126, "Permission denied"),
    ],
)
def test_a_mistake_gets_one_line(arguments, status, cause):
    result = softhca(*arguments.split(), status=status)
    (line,) = result.stderr.splitlines()
    assert line.startswith("softhca: ")
    assert cause in line
    assert result.stdout == ""


@pytest.mark.parametrize("prefix", [(), (SOFTHCA, "exec", "node2", "--")])
def test_an_empty_command_is_not_found(prefix):
    result = softhca("run", "--", *prefix, "", status=127)
    assert result.stderr == "softhca: cannot run '': command not found\n"


def test_pair_ends_with_the_status_of_the_side_that_failed_first():
    program = """if True:
        import socket, sys, time
        if len(sys.argv) > 1:
            sys.exit(9)
        with socket.create_server(("127.0.0.1", 0)):
            time.sleep(100)
    """
    assert softhca("pair", "--", sys.executable, "-c", program, status=None).returncode == 9


def test_commands_inside_run_join_its_fabric():
    script = """
        "$0" exec node3 -- cat /sys/class/infiniband/softhca0/node_desc
        (eval "$("$0" env node2)"; cat /sys/class/infiniband/softhca0/node_desc)
        "$0" pair -- ibv_rc_pingpong -n 10 >&2
        "$0" status | sed -n 3p
        "$0" status --json
    """
    lines = softhca("run", "--nodes", "3", "--", "sh", "-ec", script, SOFTHCA).stdout.split("\n", 3)
    assert lines[:3] == ["node3 softhca0", "node2 softhca0", "3 nodes, 1 switch, 3 adapters, 3 links"]
    status = json.loads(lines[3])
    # The second byte depends on how many other fabrics run.
    addresses = [re.sub(r"^127\.\d+", "127.N", node["address"]) for node in status["nodes"]]
    assert addresses == ["127.N.0.1", "127.N.0.2", "127.N.0.3"]
    assert [node["devices"][0]["ports"][0]["counters"]["xmit_packets"] > 0 for node in status["nodes"]] == [
        1,
        1,
        0,
    ]
    assert (len(status["switches"]), len(status["links"])) == (1, 3)


def test_the_python_api_finds_nodes_and_cleans_up():
    with Fabric(nodes=3) as fabric:
        guid = fabric.status()["nodes"][2]["devices"][0]["guid"]
        node = fabric.node(guid)
        assert guid[2:] in node.run([shutil.which("ibv_devices")], capture_output=True, text=True).stdout
        assert (node.name, fabric.folder.stat().st_mode & 0o777) == ("node3", 0o700)
        with pytest.raises(FabricError, match="no node"):
            fabric.node("elsewhere")
    assert not node.sysfs.exists()


def test_stock_programs_end_when_the_daemon_is_killed_under_them():
    script = """
        "$0" pair -- ib_send_bw -F -n 100000000 &
        for _ in $(seq 300); do "$0" status --json | grep -q '"RTS"' && break; done
        kill -9 $(tr ' ' '\\n' </proc/$PPID/task/$PPID/children | head -1)
        wait $!
    """
    result = softhca("run", "--", "sh", "-c", script, SOFTHCA, status=None)
    assert result.returncode
    assert "has lost its device" in result.stderr
