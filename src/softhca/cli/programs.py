"""Finding a user's program, and seeing whether the shim can reach it."""

import os
import shutil
import signal
import struct
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from softhca.api.scripts import first_line
from softhca.support.shortages import cause_of
from softhca.support.text import printable

NOT_EXECUTABLE = 126
NOT_FOUND = 127
ELF64_MAGIC = b"\x7fELF\x02"
ELF64_HEADER = struct.Struct("=32xQ14xHH")  # The program headers' offset, size and number.
PROGRAM_HEADER = struct.Struct("=I")
PT_INTERP = 3


class CannotRun(Exception):
    """Ends softhca with the status that a shell would give."""

    def __init__(self, name: str, error: OSError) -> None:
        is_missing = isinstance(error, FileNotFoundError)
        super().__init__(f"cannot run {name!r}: {what_is_missing(name) if is_missing else cause_of(error)}")
        self.status = NOT_FOUND if is_missing else NOT_EXECUTABLE


def what_is_missing(name: str) -> str:
    """Linux gives the same error for a missing program as for a script whose interpreter is missing."""
    with suppress(OSError):
        if (path := shutil.which(name)) and (line := first_line(path)).startswith(b"#!"):
            interpreter = line.removeprefix(b"#!").lstrip(b" \t").partition(b" ")[0].removesuffix(b"\n")
            return f"its interpreter {os.fsdecode(interpreter)!r} was not found"
    return "command not found"


def restore_signals() -> None:
    """Python ignores these two, and a program that replaces this process would inherit that."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)


def replace_process(command: list[str], env: Mapping[str, str]) -> NoReturn:
    if not command[0]:
        raise FileNotFoundError
    os.execvpe(command[0], command, env)


def print_message(text: str) -> None:
    print(f"softhca: {printable(text)}", file=sys.stderr, flush=True)


def is_static(path: str) -> bool:
    with suppress(OSError, OverflowError, struct.error), open(path, "rb") as file:
        header = file.read(ELF64_HEADER.size)
        if header.startswith(ELF64_MAGIC):
            offset, size, count = ELF64_HEADER.unpack(header)
            kinds = (os.pread(file.fileno(), PROGRAM_HEADER.size, offset + n * size) for n in range(count))
            return PROGRAM_HEADER.pack(PT_INTERP) not in kinds
    return False


def warn_if_static(name: str) -> None:
    """Only warns, because a static program may be a launcher whose children do the RDMA."""
    path = shutil.which(name)
    if path is not None and is_static(path):
        print_message(
            f"{name!r} is statically linked, so it cannot see the node's devices: link it dynamically"
        )
