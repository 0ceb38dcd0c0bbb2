"""`ssh NODE CMD` on a node, and the launchers that use it."""

import os
import signal
import sys
from subprocess import PIPE

import pytest
from harness import SOFTHCA, run, softhca, wait_for, watched_fabric


@pytest.fixture(scope="module")
def node():
    with watched_fabric(nodes=4) as fabric:
        yield fabric.node()


@pytest.fixture
def real_ssh(tmp_path):
    """An environment whose only other ssh is a script that prints its arguments."""
    (tmp_path / "ssh").write_text('#!/bin/sh\nprintf "<%s>" real "$@"\n')
    (tmp_path / "ssh").chmod(0o755)
    return os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}


def shell(node, script, base=None, **options):
    return run("sh", "-c", script, env=node.environment(base), **options)


@pytest.mark.parametrize(
    "words",
    [
        "node2",
        "NODE2",
        "-x -qT -o StrictHostKeyChecking=no -oBatchMode=yes -p 22 -i /nowhere -l someone node2",
        "someone@node2 -o ConnectTimeout=5 -2a",
        "-- node2",
        "node2 --",
        "ssh://someone@node2:22",
        "127.77.0.2",
        "198.18.0.2",
        "node2-ib0",
        "node3 ssh node2",
        "node2 ssh localhost",
    ],
)
def test_the_usual_ways_to_name_a_node(node, words):
    assert shell(node, f"ssh {words} hostname -s").stdout == "node2\n"


def test_the_remote_shell_splits_the_joined_words_again(node):
    result = run(
        "ssh",
        "node2",
        "printf",
        "'<%s>'",
        "a  b",
        "'c  d'",
        "$(hostname);",
        "exit 7",
        env=node.environment(),
        status=7,
    )
    assert result.stdout == "<a><b><c  d><node2>"


def test_streams_pass_and_without_a_command_the_shell_reads_its_input(node):
    assert shell(node, "echo data | ssh node2 cat; echo lost | ssh -n node2 cat").stdout == "data\n"
    assert shell(node, "ssh node2 'echo trouble >&2'").stderr == "trouble\n"
    assert shell(node, "echo hostname | ssh node3").stdout.splitlines()[-1] == "node3"


def test_a_login_has_the_fabrics_first_environment_and_starts_at_home(tmp_path):
    script = "export LATER=1; cd /; ssh node2 'echo $FIRST,$LATER,$PWD; pwd; ibv_devinfo -l'"
    result = softhca("run", "--", "sh", "-c", script, env=os.environ | {"FIRST": "1", "HOME": str(tmp_path)})
    assert result.stdout.split() == [f"1,,{tmp_path}", str(tmp_path), "1", "HCA", "found:", "softhca0"]


def test_with_f_the_command_goes_on_in_the_background(node, tmp_path):
    os.mkfifo(tmp_path / "go")
    node.run(["ssh", "-f", "node2", f"cat {tmp_path}/go; hostname >{tmp_path}/name"], check=True)
    (tmp_path / "go").write_text("")
    wait_for(lambda: (tmp_path / "name").exists() and (tmp_path / "name").read_text() == "node2\n")


def test_a_signal_ends_the_command(node):
    with node.popen(["ssh", "node2", "echo; exec cat"], stdin=PIPE, stdout=PIPE) as ssh:
        ssh.stdout.readline()
        ssh.terminate()
        assert ssh.wait() == -signal.SIGTERM


@pytest.mark.parametrize("words", ["node9 ls", "-p 2222 localhost", "-V", "-G node2", "--bad node2", ""])
def test_any_other_call_goes_to_the_real_ssh(node, real_ssh, words):
    assert shell(node, f"ssh {words}", real_ssh).stdout == "".join(
        f"<{word}>" for word in ["real", *words.split()]
    )


def test_the_real_ssh_still_works_after_the_fabric_has_ended(real_ssh):
    with watched_fabric() as fabric:
        environment = fabric.node().environment(real_ssh)
    assert run("ssh", "node2", env=environment).stdout == "<real><node2>"


def test_forwarding_a_port_is_refused_in_one_line(node):
    (line,) = shell(node, "ssh -L 80:node3:80 node2 true", status=255).stderr.splitlines()
    assert line == "softhca: ssh: -L needs a real connection, and node2 is a node of this fabric"


def test_a_forwarded_environment_does_not_move_a_process(node):
    """Hydra does this: it copies the launcher's environment, and starts each rank in the copy."""
    launcher = """
import os, shlex, subprocess
rank = "hostname; echo $SOFTHCA_NODE; cat /sys/class/infiniband/*/node_desc"
copy = ["env", "-i", *(f"{name}={value}" for name, value in os.environ.items())]
subprocess.run(["ssh", "node3", shlex.join([*copy, "sh", "-c", rank])], check=True)
"""
    assert run(sys.executable, "-c", launcher, env=node.environment()).stdout.split() == [
        *["node3"] * 3,
        "softhca0",
    ]


def test_softhcas_own_commands_still_move_a_process(node):
    script = f'{SOFTHCA} exec node2 -- hostname; eval "$({SOFTHCA} env node3)"; hostname; sh -c hostname'
    assert shell(node, script).stdout.split() == ["node2", "node3", "node3"]


def test_pdsh_reaches_every_node(node):
    lines = shell(node, "pdsh -w 'node[1-4]' hostname").stdout.splitlines()
    assert sorted(lines) == [f"node{number}: node{number}" for number in (1, 2, 3, 4)]
