"""A process's mappings, as /proc/PID/maps has them."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import suppress
from enum import IntFlag
from errno import ENOENT, ESRCH
from pathlib import Path
from typing import NamedTuple

from softhca.wire.layout import Layout, u32, u64

PROCMAP_QUERY = 0xC0686611
COVERING_OR_NEXT = 0x10
NO_DEVICE = (0, 0)


class Permission(IntFlag):
    READ = 1
    WRITE = 2
    EXECUTE = 4
    SHARED = 8


PERMISSION_LETTERS = {
    "r": Permission.READ,
    "w": Permission.WRITE,
    "x": Permission.EXECUTE,
    "s": Permission.SHARED,
}


class ProcmapQuery(Layout, size=104):
    """struct procmap_query."""

    own_size = u64(0)
    flags = u64(8)
    address = u64(16)
    start = u64(24)
    end = u64(32)
    permissions = u64(40)
    offset = u64(56)
    inode = u64(64)
    major = u32(72)
    minor = u32(76)


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: Permission
    device: tuple[int, int]
    inode: int
    offset: int

    @property
    def has_file(self) -> bool:
        return self.device != NO_DEVICE


def parse_line(line: str) -> Mapping:
    extent, letters, offset, device, inode, *_ = line.split()
    start, end = (int(limit, 16) for limit in extent.split("-"))
    major, minor = (int(number, 16) for number in device.split(":"))
    permissions = Permission(sum(PERMISSION_LETTERS.get(letter, 0) for letter in letters))
    return Mapping(start, end, permissions, (major, minor), int(inode), int(offset, 16))


class Mappings:
    """From Linux 6.11 on, an ioctl finds the mapping at an address. Before, the whole list must be read."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.descriptor: int | None = None
        with suppress(OSError):
            self.descriptor = os.open(self.path(), os.O_RDONLY)
            self.query(0)
            return
        self.close()

    @property
    def can_query(self) -> bool:
        return self.descriptor is not None

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
        self.descriptor = None

    def path(self) -> Path:
        """The `maps` file of a thread that still runs.

        The process's own file will not do, because it is empty once the main thread has ended.
        """
        with suppress(FileNotFoundError):
            for thread in Path(f"/proc/{self.pid}/task").iterdir():
                with suppress(FileNotFoundError, ProcessLookupError), open(thread / "maps", "rb", 0) as file:
                    if file.read(1):
                        return thread / "maps"
        raise OSError(ESRCH, os.strerror(ESRCH))

    def query(self, address: int) -> Mapping | None:
        """The mapping that covers an address, or else the next one above it."""
        assert self.descriptor is not None
        query = ProcmapQuery(own_size=ProcmapQuery.SIZE, flags=COVERING_OR_NEXT, address=address)
        try:
            fcntl.ioctl(self.descriptor, PROCMAP_QUERY, query)
        except OSError as error:
            if error.errno == ENOENT:
                return None
            raise
        device = (query.major, query.minor)
        return Mapping(
            query.start, query.end, Permission(query.permissions), device, query.inode, query.offset
        )

    def walk(self, address: int) -> Iterator[Mapping]:
        """The mappings that end after an address, in order. A process that is out of reach has none."""
        with suppress(ProcessLookupError, FileNotFoundError, PermissionError):
            if self.can_query:
                while mapping := self.query(address):
                    yield mapping
                    address = mapping.end
            else:
                with open(self.path(), encoding="latin-1", newline="\n") as lines:
                    yield from (mapping for mapping in map(parse_line, lines) if mapping.end > address)
