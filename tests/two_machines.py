"""Two network namespaces, joined by a veth pair, that stand for two machines.

Unlike in machines.py, the caller is one of them, and no bridge lies between. So it can tap and time the wire.
"""

import subprocess
from contextlib import contextmanager
from subprocess import PIPE

from harness import PATIENCE, SOFTHCA, run
from machines import NETWORK, holding

NEAR, FAR = f"{NETWORK}.1", f"{NETWORK}.2"
# A command after this is in a network namespace of its own, with the rights to set that up.
ALONE = ["unshare", "--map-current-user", "--keep-caps", "--net"]


def on_fabric(address, *command):
    return [SOFTHCA, "run", "--link", "roce", "--listen", address, "--", *map(str, command)]


@contextmanager
def far_machine():
    """The caller must be ALONE, and becomes the near machine. It gets the words that go to the far one."""
    with holding("unshare", "--net", set_up=":") as holder:
        far = ["nsenter", "--net", "--target", str(holder.pid)]
        run("ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", holder.pid)
        for words, address in (([], NEAR), (far, FAR)):
            run(*words, "ip", "address", "add", f"{address}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                run(*words, "ip", "link", "set", interface, "up")
        yield far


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
