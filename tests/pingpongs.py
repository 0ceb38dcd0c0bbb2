"""Runs rdma-core's ibv_*_pingpong programs under programs/check_pingpong.c, which checks their data."""

import re
from pathlib import Path

from harness import PROGRAMS, preloading, run

TCP_PORT = 18515  # where the two sides exchange their addresses
LISTEN = 10  # the state of a TCP socket, as /proc shows it
BUILD_ARGUMENTS = (PROGRAMS / "check_pingpong.c", "-Wall", "-Werror", "-shared", "-fPIC", "-ldl")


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
