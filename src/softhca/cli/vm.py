"""`softhca vm`."""

from pathlib import Path
from typing import Any, NamedTuple


class Request(NamedTuple):
    command: tuple[str, ...]
    node: str
    qemu: str | None
    kernel: Path | None
    append: str
    emulate: bool
    fetch: bool
    socket: Path | None


def run_vm(request: Request, options: dict[str, Any]) -> int:
    raise NotImplementedError
