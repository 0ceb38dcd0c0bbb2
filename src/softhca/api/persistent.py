"""The fabric that `softhca up` starts. Each user has at most one, which a link in a private folder names."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from softhca.support.errors import FabricError
from softhca.support.shortages import temporary_folder

LINK = "fabric"
LOG = "log"
PREVIOUS_LOG = "log.old"


def state_folder() -> Path:
    return Path(os.environ.get("XDG_RUNTIME_DIR") or temporary_folder(), f"softhca-up-{os.geteuid()}")


def is_private(folder: Path) -> bool:
    status = folder.lstat()
    return (
        stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & stat.S_IRWXO
    )


def check_private(folder: Path) -> None:
    """Refuses a folder that others can write to, since they could choose what our programs preload."""
    if not is_private(folder):
        raise FabricError(f"{folder} is not a private folder of yours: remove it, or set XDG_RUNTIME_DIR")


def recorded_folder() -> Path | None:
    """Returns the folder of the fabric that `up` started last. That fabric may have been killed since."""
    link = state_folder() / LINK
    if not os.path.islink(link):
        return None
    check_private(link.parent)
    folder = link.readlink()
    if not folder.exists():
        return None
    check_private(folder)
    return folder


def describe_unexpected_end() -> str | None:
    """Explains why no fabric answers, or returns None if none should.

    `down` removes the link. So if the link is still there, the fabric has ended in another way.
    """
    if not os.path.islink(state_folder() / LINK):
        return None
    return f"the fabric that was up has ended without `softhca down`: its log is {state_folder() / LOG}"


@contextmanager
def locked_state() -> Iterator[Path]:
    """Locks the state folder, so that only one `up` or `down` runs at a time."""
    folder = state_folder()
    try:
        folder.mkdir(stat.S_IRWXU, exist_ok=True)
    except OSError as error:
        raise FabricError(f"cannot make {folder}: {error.strerror}") from None
    check_private(folder)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield folder
    finally:
        os.close(descriptor)
