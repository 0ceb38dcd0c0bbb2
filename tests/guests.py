"""Guests that stay up, and take one shell command after another."""

import os
import select
import shlex
import subprocess
import time
from contextlib import contextmanager
from subprocess import PIPE

from harness import PATIENCE, ROOT, SOFTHCA, WORD, run, wait_for

END = b"\nthe command ended with "
RPING = "rping -V -C 10 -S 9000"
STORAGE = ROOT / "examples/storage"
TRANSFER_SIZE = 50 << 20


def joining(fabric):
    """The environment in which a `softhca` command joins this fabric."""
    return os.environ | {"SOFTHCA_FABRIC": str(fabric.folder)}


class Guest:
    def __init__(self, fabric, number, *options):
        self.name, self.address = f"node{number}", f"198.18.0.{number}"
        command = [SOFTHCA, "vm", "--emulate", "--node", self.name, *options]
        self.process = subprocess.Popen(
            [*command, "--", "sh"], env=joining(fabric), stdin=PIPE, stdout=PIPE, bufsize=0
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.process:
            self.process.terminate()

    def start(self, command):
        command = command if isinstance(command, str) else shlex.join(map(str, command))
        self.process.stdin.write(f"({command}) </dev/null 2>&1; echo '{END.decode()}'$?.\n".encode())

    def finish(self, patience=PATIENCE):
        output, deadline = b"", time.monotonic() + patience
        while END not in output or not output.endswith(b".\n"):
            assert select.select([self.process.stdout], [], [], max(deadline - time.monotonic(), 0))[0], (
                output
            )
            data = self.process.stdout.read(1 << 16)
            assert data, output
            output += data
        text, _, status = output.rpartition(END)
        assert status == b"0.\n", text.decode()
        return text.decode()

    def run(self, command):
        self.start(command)
        return self.finish()

    def await_ipoib(self):
        self.run(f"ip address replace {self.address}/15 dev ib0 && ip link set ib0 up")
        self.run(until("grep -q 1 /sys/class/net/ib0/carrier"))


def until(condition):
    """A shell command that waits for a condition, and fails if it is still false after a minute."""
    return f"for _ in $(seq 600); do if {condition}; then exit 0; fi; sleep 0.1; done; exit 1"


def serve(guest, command, port=18515):
    """Starts a server in the background, and returns when it listens on its TCP port."""
    wait = until(f"grep -qi ':{port:04X} 0*:0000 0A' /proc/net/tcp /proc/net/tcp6")
    guest.run(f"({command}; echo status $?) >/run/server 2>&1 & {wait}")


def pair(server, client, command):
    """Runs a server and its client, and returns what both printed. Their TCP connection goes over IPoIB."""
    command = command if isinstance(command, str) else shlex.join(command)
    serve(server, command)
    printed = client.run(f"{command} {server.address}")
    printed += server.run(f"({until('grep -q ^status /run/server')}) && cat /run/server")
    assert printed.endswith("status 0\n"), printed
    return printed


def guest_calls(guest, node, server, client):
    with node.popen(server.split(), stdout=PIPE) as process:
        try:
            wait_for(node.listeners)
            printed = guest.run(client)
            process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert process.returncode == 0
    return printed


def guest_serves(guest, node, server, client):
    guest.run(
        f"({server}; echo status $?) >/run/server 2>&1 & {until('rdma resource show cm_id | grep -q LISTEN')}"
    )
    printed = run(*client.split(), env=node.environment()).stdout
    assert guest.run(f"({until('grep -q ^status /run/server')}) && cat /run/server").endswith("status 0\n")
    return printed


def rping_both_ways(guest, node, ours, theirs):
    for exchange, address in ((guest_calls, ours), (guest_serves, theirs)):
        printed = exchange(guest, node, f"{RPING} -s", f"{RPING} -c -v -a {address}")
        assert printed.count("ping data: rdma-ping-") == 10, printed


def bytes_at(fabric, guest):
    """How many bytes the guest's port has received, and how many it has sent."""
    counters = fabric.counters(guest.name)
    return counters["rcv_data"] * WORD, counters["xmit_data"] * WORD


@contextmanager
def checked_transfer(fabric, server, stored, client, path):
    """The block runs while the client writes and reads `path`, which the server has as `stored`."""
    before = bytes_at(fabric, server)
    client.run(f"({STORAGE}/transfer.sh {path}; echo status $?) >/run/transfer 2>&1 &")
    yield
    printed = client.run(f"({until('grep -q ^status /run/transfer')}); cat /run/transfer")
    # A target writes past its page cache, so that may still hold an earlier transfer.
    checksum = server.run(
        f"dd if={stored} bs={TRANSFER_SIZE} count=1 iflag=direct status=none | cksum"
    ).strip()
    assert printed == f"wrote {checksum}\nread  {checksum}\nstatus 0\n", printed + checksum
    assert all(new - old > TRANSFER_SIZE for old, new in zip(before, bytes_at(fabric, server), strict=True))
