"""A fabric's folder, which holds its sockets and its nodes' files."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ADDRESS_BOOK = "addresses"
CONTROL_SOCKET = "control"
DEVICE_SOCKET = "devices"
MEMBER_SOCKET = "members"
INTERPRETER = "python"  # This file tells softhca/bin/ssh which Python has softhca installed.
INTERNAL_ERROR_FLAG = "had-internal-error"  # A client can look for this file without waking the daemon.
CREDENTIALS = struct.Struct("iII")


def node_folder(folder: Path, node: str) -> Path:
    return folder / "nodes" / node


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Returns the process id and the user id at the other end of a Unix socket, as the kernel knows them."""
    answer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
    pid, user, _ = CREDENTIALS.unpack(answer)
    return pid, user


@contextmanager
def socket_path(path: Path) -> Iterator[str]:
    """Yields another name for `path` that fits the 107 bytes of a socket address, for any TMPDIR."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
