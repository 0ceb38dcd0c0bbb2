"""Finding a user's program, and seeing whether the shim can reach it."""

import os
import signal
import struct
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from softhca.api.environment import find_tool, tools_path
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
        missing = what_is_missing(name, error)
        super().__init__(f"cannot run {name!r}: {missing or cause_of(error)}")
        self.status = NOT_FOUND if missing else NOT_EXECUTABLE


def interpreter_of(name: str) -> str | None:
    with suppress(OSError):
        if (path := find_tool(name)) and (line := first_line(path)).startswith(b"#!"):
            return os.fsdecode(line.removeprefix(b"#!").lstrip(b" \t").partition(b" ")[0].removesuffix(b"\n"))
    return None


def what_is_missing(name: str, error: OSError) -> str | None:
    """Returns None if the program has failed for another reason.

    The error alone does not tell. Linux gives the same one for a missing program as for a script whose
    interpreter is missing, and Python gives that of any folder on the PATH that it could not enter.
    """
    is_not_found = isinstance(error, FileNotFoundError)
    interpreter = interpreter_of(name)
    if interpreter and (is_not_found or not os.path.exists(interpreter)):
        return f"its interpreter {interpreter!r} was not found"
    folders = tools_path(os.environ).split(os.pathsep)
    is_absent = os.sep not in name and not any(os.path.isfile(os.path.join(one, name)) for one in folders)
    return "command not found" if is_not_found or is_absent else None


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
    path = find_tool(name)
    if path is not None and is_static(path):
        print_message(
            f"{name!r} is statically linked, so it cannot see the node's devices: link it dynamically"
        )
