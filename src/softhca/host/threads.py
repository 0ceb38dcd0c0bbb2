"""What the threads of a process are waiting for, as seen from outside.

For a thread that sleeps, /proc/PID/task/TID/syscall has the number and the arguments of its system call. From
those we learn which files it waits to read, or on which futex it waits. The program takes no part, so this
costs it nothing. Where Linux hides these files, or on an unknown processor, no thread is found waiting.
"""

import os
import re
import select
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from softhca.host.memory.access import ProcessMemory

# The names here are those by which a program knows the calls, so ppoll counts as poll.
SYSTEM_CALLS = {
    "x86_64": {
        "read": (0, 19),
        "poll": (7, 271),
        "select": (23, 270),
        "epoll_wait": (232, 281, 441),
        "futex": (202,),
    },
    "aarch64": {"read": (63, 65), "poll": (73,), "select": (72,), "epoll_wait": (22, 441), "futex": (98,)},
}
CALL_NAMES = {
    str(number): name
    for name, numbers in SYSTEM_CALLS.get(os.uname().machine, {}).items()
    for number in numbers
}
MAX_THREADS = 1024
MAX_DESCRIPTORS = 16384  # So many are looked at for one process.
INT_MASK = 0xFFFFFFFF  # The upper half of the register of an int argument is undefined.
POLL_ENTRY = struct.Struct("=ih2x")
SELECT_WORD_BITS, SELECT_WORD_SIZE = 64, 8
EPOLL_FILE = "anon_inode:[eventpoll]"
EPOLL_ENTRY = re.compile(r"tfd:\s*(\d+) events:\s*([0-9a-f]+)")
RUNNABLE, SLEEPING, ENDED = "R", "S", "Z"


class Thread(NamedTuple):
    number: int
    is_asleep: bool
    """False for a thread that computes, waits for a disk, or has been stopped by a debugger."""
    call: str = ""
    """Its system call, if that is one of SYSTEM_CALLS."""
    arguments: tuple[int, ...] = ()


def thread_states(pid: int) -> Iterator[tuple[Path, str]]:
    """The folder and the state of each thread. The state follows a name that may hold any character."""
    with suppress(OSError), os.scandir(f"/proc/{pid}/task") as folders:
        for folder in map(Path, islice(folders, MAX_THREADS)):
            with suppress(OSError):  # The thread may have ended.
                yield folder, (folder / "stat").read_bytes().rpartition(b") ")[2][:1].decode()


def list_threads(pid: int) -> list[Thread]:
    threads = []
    for folder, state in thread_states(pid):
        with suppress(OSError):
            if state != ENDED:
                threads.append(parse_thread(int(folder.name), state, (folder / "syscall").read_text()))
    return threads


def parse_thread(number: int, state: str, system_call: str) -> Thread:
    call, *arguments = system_call.split() or [""]
    if state != SLEEPING or call not in CALL_NAMES:
        return Thread(number, state == SLEEPING)
    return Thread(number, True, CALL_NAMES[call], tuple(int(one, 16) for one in arguments))


def pipe_name(descriptor: int) -> str:
    """What /proc calls a pipe. The name is the same for both ends, and in every process."""
    return f"pipe:[{os.fstat(descriptor).st_ino}]"


class AwaitedFiles:
    """Finds the files from which the threads of one process wait for input."""

    def __init__(self, memory: ProcessMemory) -> None:
        self.memory = memory
        self.descriptors_left = MAX_DESCRIPTORS

    def of(self, thread: Thread) -> set[str]:
        """The names are those of /proc/PID/fd. An epoll descriptor stands for all that it watches."""
        folder = Path(f"/proc/{self.memory.pid}/task/{thread.number}")
        waiting, seen, names = list(self.descriptors_of(thread)), set(), set()
        while waiting and self.descriptors_left:
            self.descriptors_left -= 1
            if (descriptor := waiting.pop()) in seen:
                continue
            seen.add(descriptor)
            with suppress(OSError):  # Unlike stat, readlink cannot be held up by the file's own file system.
                name = os.readlink(f"{folder}/fd/{descriptor}")
                names.add(name)
                if name == EPOLL_FILE:
                    waiting += watched_by_epoll(folder / "fdinfo" / str(descriptor))
        return names

    def descriptors_of(self, thread: Thread) -> Iterator[int]:
        match thread.call, thread.arguments:
            case "read" | "epoll_wait", (descriptor, *_):
                yield descriptor & INT_MASK
            case "poll", (address, count, *_):
                entries = self.memory.read(
                    address, min(count & INT_MASK, self.descriptors_left) * POLL_ENTRY.size
                )
                yield from (one for one, events in POLL_ENTRY.iter_unpack(entries) if events & select.POLLIN)
            case "select", (count, address, *_):
                count = min(count & INT_MASK, self.descriptors_left)
                words = self.memory.read(address, -(-count // SELECT_WORD_BITS) * SELECT_WORD_SIZE)
                bits = int.from_bytes(words, "little")
                yield from (one for one in range(count) if bits >> one & 1)


def watched_by_epoll(description: Path) -> list[int]:
    with description.open() as lines:
        entries = filter(None, map(EPOLL_ENTRY.match, islice(lines, MAX_DESCRIPTORS)))
        return [int(entry[1]) for entry in entries if int(entry[2], 16) & select.EPOLLIN]
