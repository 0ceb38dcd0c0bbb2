"""Names the limit behind a failed system call: a full TMPDIR, or one of the shell's ulimits."""

import mmap
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from errno import EAGAIN, EDQUOT, EFBIG, EMFILE, ENOMEM, ENOSPC
from pathlib import Path

TEMPORARY_VARIABLES = ("TMPDIR", "TEMP", "TMP")
TEMPORARY_FOLDERS = ("/tmp", "/var/tmp", os.curdir)
SPARE_DESCRIPTORS = 2
SPARE_MEMORY = 4 << 20
# The error that a call gives at each limit, what the limit counts, and its option in the shell.
LIMITS = {
    resource.RLIMIT_NOFILE: (EMFILE, "open files", "-n"),
    resource.RLIMIT_AS: (ENOMEM, "address space", "-v"),
    resource.RLIMIT_DATA: (ENOMEM, "data size", "-d"),
    resource.RLIMIT_FSIZE: (EFBIG, "file size", "-f"),
    resource.RLIMIT_NPROC: (EAGAIN, "processes", "-u"),
}


def exceeded_limit(number: int | None) -> str | None:
    """Names this process's limit that gives the error with this number, if it has such a limit."""
    for limit, (error, subject, option) in LIMITS.items():
        if error == number and resource.getrlimit(limit)[0] != resource.RLIM_INFINITY:
            return f"the limit on {subject} is too low: raise `ulimit {option}`"
    return None


def allow_all_but_spare_descriptors() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most - SPARE_DESCRIPTORS, most))


@contextmanager
def spare_descriptors() -> Iterator[None]:
    """Raises the limit on open files for a moment.

    A daemon that has run out of descriptors can then accept one more client, which gets an error and does not
    hang.
    """
    usual, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (usual, most))


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether a ulimit on memory has caused the error."""
    try:
        if isinstance(error, SystemError):  # Python 3.11 raises this if it has no room for a call's frame.
            mmap.mmap(-1, SPARE_MEMORY).close()
        return isinstance(error, MemoryError) and is_shortage(error)
    except (MemoryError, OSError):
        return True


def is_shortage(error: BaseException) -> bool:
    """Returns whether a limit that the user has set caused the error, which is then no bug of ours."""
    number = ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)
    return number != EAGAIN and exceeded_limit(number) is not None  # EAGAIN has other causes too.


def cause_of(error: OSError | MemoryError) -> str:
    if isinstance(error, MemoryError):
        return exceeded_limit(ENOMEM) or "out of memory"
    return exceeded_limit(error.errno) or error.strerror or str(error)


def temporary_folder() -> Path:
    """`tempfile.gettempdir` skips a folder that is full, and so would not find a fabric that runs there."""
    choices = [*filter(None, map(os.environ.get, TEMPORARY_VARIABLES)), *TEMPORARY_FOLDERS]
    usable = (one for one in choices if os.path.isdir(one) and os.access(one, os.W_OK | os.X_OK))
    return Path(next(usable, choices[0])).absolute()


def describe_failure(error: OSError) -> str:
    """An error with no file name is taken to be a socket's. All our sockets are in the temporary folder."""
    temporary = temporary_folder()
    is_temporary = error.filename is None or Path(error.filename).resolve().is_relative_to(
        temporary.resolve()
    )
    if error.errno in (ENOSPC, EDQUOT) and is_temporary:
        return f"{temporary} is full: make room there, or set TMPDIR to another folder"
    return exceeded_limit(error.errno) or str(error)
