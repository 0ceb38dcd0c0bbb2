"""`softhca vm` itself, subnet managers, and a guest that is not Linux."""

import os
import pty
import re
import shlex
import subprocess
from contextlib import ExitStack

import pytest
from guests import joining, until
from harness import PATIENCE, SOFTHCA, read_until, softhca, wait_for

from softhca import Fabric
from softhca.vm.programs import Kernel, find_qemu

pytestmark = pytest.mark.slow

BROADCAST_GROUP = "ff12:401b:ffff::ffff:ffff"


def test_streams_status_and_files_pass_and_the_port_comes_up_under_opensm(tmp_path):
    folder = tmp_path / "it's a $folder"
    folder.mkdir()
    script = 'cat >"$1"; ibv_devinfo -i 1; echo "$WORD" >/dev/stderr; sleep 999 & exit 3'
    result = softhca(
        *(
            "vm",
            "--emulate",
            "--sm",
            "opensm",
            "--node",
            "node2",
            "--",
            "sh",
            "-c",
            script,
            "sh",
            "a; 'file'",
        ),
        input="typed\n",
        cwd=folder,
        env=os.environ | {"WORD": "two\nlines"},
        status=3,
    )
    assert re.search(r"state:\s+PORT_ACTIVE", result.stdout)
    assert (result.stderr, (folder / "a; 'file'").read_text()) == ("two\nlines\n", "typed\n")


def test_opensm_in_a_guest_of_chosen_programs_brings_up_the_whole_fabric(tmp_path):
    qemu = tmp_path / "qemu"
    qemu.write_text(f'#!/bin/sh\necho "$@" >"$0.arguments"\nexec {shlex.join(find_qemu(None))} "$@"\n')
    qemu.chmod(0o755)
    options = ("--emulate", "--qemu", qemu, "--kernel", Kernel(None).image, "--append", "ib_mthca.msi_x=0")
    with Fabric(topology="fat-tree:4", sm="none") as fabric:
        assert {link["state"] for link in fabric.status()["links"]} == {"INIT"}
        script = f"opensm -o -t 2000 && ({until('ibstat mthca0 1 | grep -q Active')}) && ibnetdiscover"
        found = softhca("vm", *options, "--", "sh", "-c", script, env=joining(fabric), input="").stdout
        assert len(re.findall(r"^Ca\t", found, re.MULTILINE)) == 16
        others = fabric.status()["nodes"][1:]
        assert {node["devices"][0]["ports"][0]["state"] for node in others} == {"ACTIVE"}
    assert "ib_mthca.msi_x=0" in qemu.with_suffix(".arguments").read_text()


def test_a_missing_command_gets_the_line_and_status_of_softhca_run():
    inside = softhca("vm", "--emulate", "--link", "roce", "--", "no such", input="", status=127)
    assert inside.stderr == "softhca: cannot run 'no such': command not found\n"


def test_with_no_command_it_is_a_shell_on_a_terminal():
    ours, theirs = pty.openpty()
    command = ["setsid", "-c", SOFTHCA, "vm", "--emulate", "--adapter", "infinihost-tavor"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, env=os.environ | {"SHELL": "/bin/sh"}, **streams) as process:
        try:
            read_until(ours, rb"# $")
            os.write(ours, b"tail -f /sys/class/infiniband/mthca0/hca_type\n")
            read_until(ours, rb"compat mode")
            os.write(ours, b"\x03")
            read_until(ours, rb"# $")
            os.write(ours, b"exit 7\n")
            assert process.wait(PATIENCE) == 7
        finally:
            process.terminate()
            os.close(ours)
            os.close(theirs)


def test_ipxe_opens_the_card_and_joins_the_broadcast_group(tmp_path):
    (tmp_path / "script").write_text("#!ipxe\nifopen net0\n:again\nsleep 1\nifstat net0\ngoto again\n")
    with ExitStack() as stack:

        def start(command, **options):
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, **options))
            stack.callback(process.terminate)
            return process

        fabric = stack.enter_context(Fabric(adapter="infinihost"))
        server = start([SOFTHCA, "vm", "--socket", tmp_path / "card"], env=joining(fabric), text=True)
        card = shlex.split(server.stdout.readline())
        boot = [
            "-accel",
            "tcg",
            "-nic",
            "none",
            "-nographic",
            "-kernel",
            "/boot/ipxe.lkrn",
            "-initrd",
            tmp_path / "script",
        ]
        for _ in range(2):  # the second guest must find the card reset
            qemu = start([*find_qemu(None), *card, *boot], stdin=subprocess.DEVNULL)
            assert "using mt25218" in read_until(qemu.stdout.fileno(), rb"Link:up")
            members = (
                fabric.node("node2").run(["saquery", "-m"], capture_output=True, text=True, check=True).stdout
            )
            assert BROADCAST_GROUP in members
            assert "node1" in members
            qemu.kill()
            wait_for(lambda: fabric.status()["nodes"][0]["devices"][0]["ports"][0]["state"] == "DOWN")
    assert not (tmp_path / "card").is_symlink()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--qemu", "true"], "has no vfio-user-pci device"),
        (["--qemu", "no such"], "there is no program 'no such'"),
        (["--kernel", "/etc/passwd"], "is no x86 Linux kernel"),
        (["--kernel", "/missing"], "No such file or directory"),
        (["--node", "node9"], "there is no node 'node9'"),
        (["--memory", "512"], "--memory is '512', expected a size like 2G, of at least 256M"),
        (["--cpus", "0"], "--cpus is 0, expected 1 to 255"),
        (["--link", "roce", "--listen", "127.0.0.71"], "--listen has put node1 on the real network"),
        (["--socket", "card"], "takes no command"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause):
    (line,) = softhca("vm", *arguments, "--", "true", status=125).stderr.splitlines()
    assert cause in line


@pytest.mark.parametrize(("link", "nodes"), [("roce", "node1, node2, node3"), ("ib", "node1, node2")])
def test_link_roce_joins_a_current_fabric_that_is_roce(link, nodes):
    inner = [SOFTHCA, "vm", "--link", "roce", "--socket", "unused", "--node", "node"]
    refusal = softhca("run", "--link", link, "--nodes", 3, "--", *inner, status=125).stderr
    assert ", ".join(sorted(re.findall(r"node\d", refusal))) == nodes
