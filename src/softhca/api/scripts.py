"""Starts a script that has no #! line as a shell does: by giving it to /bin/sh."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

SHELL = "/bin/sh"
LONGEST_FIRST_LINE = 256  # Linux reads this much of a program to choose its interpreter.

Word = str | os.PathLike[str]
Command = Sequence[Word]
Started = TypeVar("Started")


def first_line(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.readline(LONGEST_FIRST_LINE)


def find_program(name: str, environment: Mapping[str, str], cwd: Word | None) -> str | None:
    """Finds the file that a process with this environment and working folder would run."""
    folders = [""] if os.sep in name else os.get_exec_path(environment)
    paths = (os.path.join(os.fsdecode(cwd or os.curdir), folder, name) for folder in folders)
    return next((str(Path(path).absolute()) for path in paths if shutil.which(path)), None)


def is_plain_script(path: str) -> bool:
    """A zero byte means a binary, which the shell must not read even if it is for another processor."""
    with suppress(OSError):
        line = first_line(path)
        return not line.startswith(b"#!") and b"\0" not in line
    return False


def launch(start: Callable[..., Started], command: Command, **options: Any) -> Started:
    """Starts a command with `start`, such as subprocess.Popen. `options` must include `env`.

    We look for a script without a #! line beforehand, because Python would skip it and run a later program of
    the same name on the PATH.
    """
    if options.get("shell") or options.get("executable") or isinstance(command, bytes) or not command:
        return start(command, **options)
    name, *arguments = [command] if isinstance(command, str | os.PathLike) else command
    script = find_program(os.fsdecode(name), options["env"], options.get("cwd"))
    is_script = script is not None and is_plain_script(script)
    return start([SHELL, script, *arguments] if is_script else command, **options)
