"""What /proc tells about the processes that we started."""

import os
from contextlib import suppress
from pathlib import Path

TCP_LISTEN = "0A"
STATE_COLUMN, INODE_COLUMN = 3, 9


def process_tree(root: int) -> list[int]:
    """Returns the ids of a process and its descendants, parents first."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            _, parent, *_ = Path(f"/proc/{name}/stat").read_bytes().rpartition(b")")[2].split()
            children.setdefault(int(parent), []).append(int(name))
    found = [root]
    for pid in found:
        found += children.pop(pid, [])
    return found


def listening_sockets() -> set[str]:
    sockets = set()
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError):
            for columns in map(str.split, Path("/proc/net", table).read_text().splitlines()):
                if columns[STATE_COLUMN] == TCP_LISTEN:
                    sockets.add(f"socket:[{columns[INODE_COLUMN]}]")
    return sockets


def descriptors(pid: int) -> set[str]:
    found = set()
    with suppress(OSError):
        for entry in list(os.scandir(f"/proc/{pid}/fd")):
            with suppress(OSError):
                found.add(os.readlink(entry))
    return found


def is_listening(pid: int, rdma_listeners: list[dict[str, int]]) -> bool:
    """Returns whether the process or a descendant listens on a TCP or rdma_cm port.

    The kernel lists the sockets of all nodes and fabrics together, so we check who owns each.
    """
    pids = {listener["pid"] for listener in rdma_listeners}
    sockets = listening_sockets() - descriptors(os.getpid())
    return any(member in pids or sockets & descriptors(member) for member in process_tree(pid))
