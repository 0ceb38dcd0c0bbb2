"""The capabilities (capabilities(7)) that Linux's RDMA stack asks of a program."""

import re
from enum import IntEnum
from pathlib import Path

from softhca.verbs.errors import VerbError


class Capability(IntEnum):
    NET_BIND_SERVICE = 10
    NET_RAW = 13


def require_capability(pid: int, capability: Capability, error: int, what: str) -> None:
    """Fails with the errno `error` unless the process has the capability in its effective set."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:  # The process has just ended.
        status = b""
    effective = re.search(rb"^CapEff:\s*([0-9a-f]+)$", status, re.MULTILINE)
    if effective is None or not int(effective[1], 16) >> capability & 1:
        raise VerbError(error, f"{what} needs CAP_{capability.name}, which this program does not have")
