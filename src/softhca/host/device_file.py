"""The interface of every file that a program opens in /dev/infiniband, or gets from such a file.

Linux calls this a file's `file_operations`. A program opens the file, calls `write` and `ioctl` on it, and
closes it. Here, the constructor of a subclass is its `open`. It gives the program a real descriptor of a
kind that suits what else programs do with that file:

| File        | Purpose                                  | Its descriptor, so that the program can    |
|-------------|------------------------------------------|--------------------------------------------|
| uverbsN     | Verbs commands                           | A memfd: `mmap` its queues                 |
| umadN       | Management datagrams                     | A socket: `poll` and `read` them           |
| issmN       | Marks a port as that of a subnet manager | A socket, like umad's                      |
| rdma_cm     | Connection management                    | A socket: `poll` for an event              |
| Event files | Completion and asynchronous events       | A pipe: `poll` and `read` them             |
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from errno import EINVAL, ENOTTY
from typing import final

from softhca.host.process import Process
from softhca.host.protocol import IoctlRequest, Populated, ShimReply
from softhca.native import U64, Buffer
from softhca.scheduler import TaskQueue
from softhca.verbs.errors import VerbError


class DeviceFile:
    """An operation fails by raising VerbError. The defaults are Linux's answers for a missing operation."""

    def write(self, caller: Caller, data: Buffer) -> None:
        """`data` is valid only during the call."""
        raise VerbError(EINVAL, "this file cannot be written")

    def ioctl(self, caller: Caller, call: IoctlRequest) -> bytes:
        """Returns the bytes that replace the start of the argument in the program's memory."""
        raise VerbError(ENOTTY, f"ioctl {call.request:#x} is unknown")

    def close(self) -> None:
        """The last process has closed the file, or its adapter is being removed."""
        raise NotImplementedError

    def admit(self, caller: Caller, descriptors: list[int]) -> None:
        """A process has opened the file, or inherited it. The file removes the descriptors that it keeps."""

    def dismiss(self, caller: Caller) -> None:
        """That process has closed the file."""

    def task_queue(self) -> TaskQueue | None:
        """The task queue in which a new call waits for its turn. With None it is served at once."""
        return None

    def drain(self) -> None:
        """Takes the writes that the program has not waited for, so that an ioctl cannot overtake them."""


@final
class Caller:
    """One process's use of an open file. After a fork, parent and child are two callers of the same file."""

    def __init__(
        self,
        process: Process,
        reply: ShimReply,
        installed: dict[int, DeviceFile],
        is_file_in_use: Callable[[], bool],
    ) -> None:
        """All callers of a file share `installed`. `is_file_in_use` tells whether any still has the file."""
        self.process = process
        self.reply = reply
        """The reply to the call that is being served. The shim takes its steps only if the call succeeds."""
        self.unconditional = ShimReply()
        """Steps that the shim takes next, whether the call succeeds or not."""
        self.populated: int = Populated.NOT_TRIED
        """The outcome of a POPULATE step, if this call is the repetition that follows one."""
        self.can_pause = False
        """Whether other threads use the file too, and the shim repeats this call after EINPROGRESS."""
        self.is_file_in_use = is_file_in_use
        self.installed = installed
        # After a fork, the same descriptor number can mean different files in parent and child. So a
        # caller prefers the numbers that it has inherited or installed itself to those of the others.
        self.files: ChainMap[int, DeviceFile] = ChainMap(dict(installed), installed)
        """The files that `install` has handed out, by their descriptor number in the program."""
        self.newest_file: DeviceFile | None = None

    def install(self, file: DeviceFile, descriptor: int, address: U64) -> None:
        """Gives the program a new file. The number that its descriptor gets there is stored at `address`."""
        self.newest_file = file
        self.reply.install(descriptor, address)

    def on_installed(self, number: int) -> None:
        """The shim reports the number that the newest file has got in the program."""
        if self.newest_file is not None:
            self.files[number] = self.installed[number] = self.newest_file
