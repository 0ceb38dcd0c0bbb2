"""Names the limit behind a failed system call: a full TMPDIR, or one of the shell's ulimits."""

import os
import resource
from errno import EAGAIN, EDQUOT, EFBIG, EMFILE, ENOMEM, ENOSPC
from pathlib import Path
from typing import NamedTuple

KIB = 1024
TEMPORARY_VARIABLES = ("TMPDIR", "TEMP", "TMP")
TEMPORARY_FOLDERS = ("/tmp", "/var/tmp", os.curdir)


class Limit(NamedTuple):
    resource: int
    subject: str
    option: str
    unit: int = 1
    """What bash's `ulimit` counts in."""


LIMITS = {
    EMFILE: [Limit(resource.RLIMIT_NOFILE, "open files", "-n")],
    ENOMEM: [
        Limit(resource.RLIMIT_AS, "address space", "-v", KIB),
        Limit(resource.RLIMIT_DATA, "data size", "-d", KIB),
    ],
    EFBIG: [Limit(resource.RLIMIT_FSIZE, "file size", "-f", KIB)],
    EAGAIN: [Limit(resource.RLIMIT_NPROC, "processes", "-u")],
}


def exceeded_limit(number: int | None) -> str | None:
    """Names this process's limit that gives the error with this number, if it has such a limit."""
    for limit in LIMITS.get(number or 0, []):
        value, _ = resource.getrlimit(limit.resource)
        if value != resource.RLIM_INFINITY:
            setting = f"`ulimit {limit.option}` is {value // limit.unit}"
            return f"the limit on {limit.subject} is too low ({setting}): raise it"
    return None


def cause_of(error: OSError | MemoryError) -> str:
    if isinstance(error, MemoryError):
        return exceeded_limit(ENOMEM) or "out of memory"
    return exceeded_limit(error.errno) or error.strerror or str(error)


def temporary_folder() -> Path:
    """Python's own choice passes over a folder that is full, and so would lose sight of a fabric in there."""
    choices = [*filter(None, map(os.environ.get, TEMPORARY_VARIABLES)), *TEMPORARY_FOLDERS]
    usable = (one for one in choices if os.path.isdir(one) and os.access(one, os.W_OK | os.X_OK))
    return Path(next(usable, choices[0])).absolute()


def cannot_write(error: OSError) -> str:
    """Says why a file could not be made somewhere below the temporary folder."""
    temporary = temporary_folder()
    if error.errno in (ENOSPC, EDQUOT):
        return f"{temporary} is full: make room there, or set TMPDIR to another folder"
    return exceeded_limit(error.errno) or f"cannot write in {temporary}: {error.strerror}"
