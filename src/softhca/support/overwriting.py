"""A command replaces only a file of the kind that it writes.

Without that rule, `softhca run --capture ./mytest`, where the capture's name was forgotten, would destroy
the user's program.
"""

import re
from pathlib import Path

from softhca.support.errors import FabricError

EXAMINED_BYTES = 4096


def check_replaceable(path: Path, kind: str, signature: bytes) -> None:
    """`signature` is a regular expression that is found near the start of every file of that kind."""
    try:
        if not (path.is_file() or path.is_block_device()):
            return
        with open(path, "rb") as file:
            start = file.read(EXAMINED_BYTES)
    except OSError as error:
        raise FabricError(f"cannot tell whether {str(path)!r} is {kind}: {error.strerror}") from None
    if start and not re.search(signature, start):
        raise FabricError(f"{str(path)!r} exists and is not {kind}: name another file, or remove it")
