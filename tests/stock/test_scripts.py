"""A script with no #! line runs as it would from a shell."""

import os
import shlex
from subprocess import PIPE

import pytest
from harness import SOFTHCA, softhca, watched_fabric
from pingpongs import assert_verified

SHOW = 'echo "$SOFTHCA_NODE: $1"\n'


def write_program(path, content):
    path.write_bytes(content.encode())
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(("prefix", "node"), [((), "node1"), ((SOFTHCA, "exec", "node2", "--"), "node2")])
@pytest.mark.parametrize("name", ["./script", "script"])
def test_under_run_and_exec(tmp_path, prefix, node, name):
    write_program(tmp_path / "script", SHOW + "exit 3\n")
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = softhca("run", "--", *prefix, name, "two words", cwd=tmp_path, env=environment, status=3)
    assert (result.stdout, result.stderr) == (f"{node}: two words\n", "")


def test_under_pair(pingpong, tmp_path):
    script = write_program(tmp_path / "script", f'exec {shlex.join(pingpong("rc", "-n", 10))} "$@"\n')
    assert_verified(softhca("pair", "--", script).stdout, 10)


def test_from_python(tmp_path):
    script = write_program(tmp_path / "script", SHOW)
    with watched_fabric() as fabric:
        node = fabric.node("node2")
        assert node.run(["./script", "a"], cwd=tmp_path, stdout=PIPE, check=True).stdout == b"node2: a\n"
        assert node.run(["script"], env={"PATH": str(tmp_path)}, stdout=PIPE).stdout == b"node2: \n"
        with node.popen(script, stdout=PIPE) as process:
            assert process.stdout.read() == b"node2: \n"


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        ("\x7fELF\0\0\0\necho ran\n", 126, "Exec format error"),
        ("#!/bin/sh\r\necho ran\r\n", 127, r"its interpreter '/bin/sh\r' was not found"),
    ],
)
def test_what_a_shell_cannot_run_gets_one_line(tmp_path, content, status, cause):
    write_program(tmp_path / "program", content)
    result = softhca("run", "--", "./program", cwd=tmp_path, status=status)
    assert (result.stdout, result.stderr) == ("", f"softhca: cannot run './program': {cause}\n")


@pytest.mark.parametrize("prefix", [(), (SOFTHCA, "exec", "node2", "--")])
@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("no-such-program", 127, "command not found"),
        ("broken-script", 127, "its interpreter '/absent' was not found"),
        ("plain-text", 126, "Permission denied"),
    ],
)
def test_a_locked_folder_on_the_path_does_not_hide_the_cause(tmp_path, prefix, name, status, cause):
    write_program(tmp_path / "broken-script", "#!/absent\n")
    (tmp_path / "plain-text").touch()
    (tmp_path / "locked").mkdir(0o600)
    environment = os.environ | {"PATH": f"{tmp_path}/locked:{tmp_path}:{os.environ['PATH']}"}
    result = softhca("run", "--", *prefix, name, env=environment, status=status)
    assert result.stderr == f"softhca: cannot run {name!r}: {cause}\n"
