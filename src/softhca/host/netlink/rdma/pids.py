"""Gives pids as a program sees them, which may be in a pid namespace of its own (pid_namespaces(7))."""

import os
import re
from pathlib import Path


def namespace_of(process: int | str) -> int | None:
    try:
        return os.stat(f"/proc/{process}/ns/pid").st_ino
    except OSError:  # The process has ended, or is not dumpable.
        return None


def innermost_pid(pid: int) -> int | None:
    """The pid that a process has in its own namespace."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:
        return None
    found = re.search(rb"^NSpid:.*\b(\d+)$", status, re.MULTILINE)
    return None if found is None else int(found[1])


class PidTranslator:
    def __init__(self, viewer: int) -> None:
        self.namespace = namespace_of(viewer)
        self.shares_our_namespace = self.namespace in (None, namespace_of("self"))
        self.known: dict[int, int | None] = {}

    def translate(self, pid: int) -> int | None:
        """Takes a pid of the daemon's namespace. Returns None for a process that the viewer cannot see."""
        if self.shares_our_namespace:
            return pid
        if pid not in self.known:
            self.known[pid] = innermost_pid(pid) if namespace_of(pid) == self.namespace else None
        return self.known[pid]
