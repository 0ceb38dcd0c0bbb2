"""Whose a queue pair (QP) is. No real adapter knows that of its peer, so only explanations use it."""

from typing import NamedTuple


class QpOwner(NamedTuple):
    node: str
    pid: int
    """It is 0 for a QP of a kernel or of a guest."""
    has_srq: bool

    def describe(self) -> str:
        return f"of process {self.pid} on {self.node}" if self.pid else f"on {self.node}"


def find_no_owner(lid: int, number: int) -> QpOwner | None:
    return None
