"""Two network namespaces, joined by a veth pair, that stand for two machines."""

import subprocess
import sys
from contextlib import contextmanager
from subprocess import PIPE

from harness import PATIENCE, SOFTHCA, run

NEAR, FAR = "192.0.2.1", "192.0.2.2"
# A command after this is in a network namespace of its own, with the rights to set that up.
ALONE = ["unshare", "--map-current-user", "--keep-caps", "--net"]


def on_fabric(address, *command):
    return [SOFTHCA, "run", "--link", "roce", "--listen", address, "--", *map(str, command)]


@contextmanager
def far_machine():
    """The caller must be ALONE, and becomes the near machine. It gets the words that go to the far one."""
    waiting = [sys.executable, "-c", "print(flush=True); input()"]
    with subprocess.Popen(["unshare", "--net", *waiting], stdin=PIPE, stdout=PIPE) as holder:
        try:
            holder.stdout.readline()
            far = ["nsenter", "--net", "--target", str(holder.pid)]
            run("ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", holder.pid)
            for words, address in (([], NEAR), (far, FAR)):
                run(*words, "ip", "address", "add", f"{address}/24", "dev", "eth0")
                for interface in ("lo", "eth0"):
                    run(*words, "ip", "link", "set", interface, "up")
            yield far
        finally:
            holder.kill()


def set_mtu(far, mtu):
    for words in ([], far):
        run(*words, "ip", "link", "set", "eth0", "mtu", mtu)


def call(server, ready, client):
    """Runs the client once the server has printed a line with the word `ready`, and returns its output."""
    with subprocess.Popen(server, stdout=PIPE, text=True) as process:
        try:
            assert any(ready in line for line in process.stdout)
            printed = run(*client).stdout
            process.communicate(timeout=PATIENCE)
        finally:
            process.terminate()
    assert process.returncode == 0
    return printed


def stream(far, program, messages):
    """Runs programs/stream.c from the near machine to the far one, and returns its bytes a second."""
    server = [*far, *on_fabric(FAR, program, messages)]
    return float(call(server, "listening", on_fabric(NEAR, program, messages, FAR)))
