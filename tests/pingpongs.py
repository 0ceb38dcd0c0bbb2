"""Runs fi_pingpong, and rdma-core's pingpongs under programs/check_pingpong.c, which checks their data."""

import re
from pathlib import Path

from harness import PROGRAMS, preloading, run, softhca

TCP_PORT = 18515  # where the two sides exchange their addresses
LISTEN = 10  # the state of a TCP socket, as /proc shows it
BUILD_ARGUMENTS = (PROGRAMS / "check_pingpong.c", "-Wall", "-Werror", "-shared", "-fPIC", "-ldl")

# libfabric's rdm endpoint polls its CQ and then looks for a disconnect. If the process is preempted between
# the two, it reports its very last send as flushed. That comes after all data has been checked.
FLUSHED_GOODBYE = r"\[error\] \S+: cq_readerr: Work Request Flushed Error\n"


class Pingpong:
    def __init__(self, folder):
        self.library = folder / "check_pingpong.so"
        run("gcc", *BUILD_ARGUMENTS, "-o", self.library)

    def __call__(self, service, *options, folder="/usr/bin"):
        """The server's command for a service: rc, uc, ud or srq. The client's adds the server's address."""
        return preloading(self.library, f"{folder}/ibv_{service}_pingpong", *options)


def is_server_listening(port=TCP_PORT):
    tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    return bool(re.search(rf":{port:04X} 0+:0000 {LISTEN:02X} ", tables))


def assert_verified(printed, iterations=1000):
    """Both sides must have made all their rounds, and must have found the right bytes at the end."""
    assert printed.count(f"{iterations} iters in") == 2, printed
    sizes = re.findall(r"verified ([1-9]\d*) bytes", printed)
    assert (len(sizes), len(set(sizes))) == (2, 1), printed


def fi_pingpong(environment, endpoint, size, *options, iterations=50):
    """Both sides must have checked all their messages."""
    command = f"fi_pingpong -p verbs -e {endpoint} -c -I {iterations} -S {size}".split()
    result = softhca("pair", "--", *command, *options, env=environment, status=None)
    assert result.stdout.count(f"={iterations} ") == 2, result
    assert not result.returncode or (endpoint == "rdm" and re.fullmatch(FLUSHED_GOODBYE, result.stderr)), (
        result
    )
