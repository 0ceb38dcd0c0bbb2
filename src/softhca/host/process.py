"""A program that has a device open: its memory, and the memory that it shares with us."""

import os
from collections.abc import Callable
from errno import EFAULT, ENOMEM, EPERM
from mmap import PAGESIZE
from pathlib import Path

from softhca.host.doorbells import AREA_SIZE, DoorbellRing
from softhca.host.protocol import MapStep, Reply, StepKind
from softhca.loop import Loop
from softhca.native import Buffer, ProcessSpace, Transfer, create_memfd, forbid_shrinking, map_file
from softhca.verbs.doorbell import Doorbell
from softhca.verbs.errors import VerbError, invalid
from softhca.verbs.user import SharedMemory, UserProcess

# Queues share mappings, of which a process may have only 65,530. They grow with a program's appetite.
SMALLEST_CHUNK, LARGEST_CHUNK = 4 << 20, 1 << 30
PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
HIGHEST_USABLE_SCOPE = 1


def ptrace_scope_problem() -> str | None:
    scope = int(PTRACE_SCOPE.read_text()) if PTRACE_SCOPE.exists() else 0
    if scope <= HIGHEST_USABLE_SCOPE:
        return None
    return f"ptrace_scope is {scope}: run `sudo sysctl kernel.yama.ptrace_scope=1` (from 3, after a reboot)"


def why_unreachable() -> str:
    cause = ptrace_scope_problem() or (
        "keep the program dumpable (no PR_SET_DUMPABLE=0, no change of user), "
        "and in a container let seccomp allow process_vm_readv and process_vm_writev"
    )
    return f"the ptrace policy keeps the fabric out of this program's memory; {cause}"


class Process(UserProcess):
    space: ProcessSpace

    def __init__(self, pid: int, guard: int, loop: Loop) -> None:
        self.pid = pid
        self.guard = guard
        self.space = ProcessSpace(pid, guard)
        self.memfd = create_memfd("softhca-device")
        # If the program could shrink the file, our next access to a ring would be a SIGBUS.
        forbid_shrinking(self.memfd)
        self.chunk = Buffer(0)
        self.chunk_offset = 0
        self.chunk_used = 0
        self.steps = Reply()
        """What the shim must do next, whether the command succeeds or not."""
        self.share(PAGESIZE)  # a provider maps its UAR at offset 0
        area = self.share(AREA_SIZE)
        self.doorbells = DoorbellRing(area.buffer, loop)
        self.steps.add(StepKind.DOORBELLS, area.offset)

    def close(self) -> None:
        self.space.close()
        os.close(self.memfd)

    def share(self, size: int) -> SharedMemory:
        size += -size % PAGESIZE
        if self.chunk_used + size > self.chunk.size:
            offset = self.chunk_offset + self.chunk.size
            length = max(size, SMALLEST_CHUNK, min(offset, LARGEST_CHUNK))
            try:
                os.ftruncate(self.memfd, max(offset + length, os.fstat(self.memfd).st_size))
                self.chunk = map_file(self.memfd, offset, length)
            except OSError as error:
                raise VerbError(
                    ENOMEM, f"no shared memory for a queue of {size} bytes: {error.strerror}"
                ) from None
            self.chunk_offset, self.chunk_used = offset, 0
        start = self.chunk_used
        self.chunk_used += size
        return SharedMemory(self.chunk.part(start, size), self.chunk_offset + start)

    def share_slot_table(self, size: int) -> Buffer:
        table = self.share(size)
        self.steps.add(StepKind.SLOTS, table.offset)
        return table.buffer

    def adopt(self, address: int, length: int) -> Buffer:
        if address % PAGESIZE:
            raise invalid(f"the provider's queue at {address:#x} does not begin a page")
        transfer = Transfer()
        transfer.add(self.space, address, length + -length % PAGESIZE)
        contents = transfer.read()
        if transfer.error:
            raise VerbError(transfer.error, f"the provider's queue at {address:#x} cannot be read")
        shared = self.share(contents.size)
        shared.buffer.write(0, contents)
        self.steps.add(StepKind.MAP, address, bytes(MapStep(offset=shared.offset, length=contents.size)))
        return shared.buffer

    def serve_uar(self, doorbells: dict[int, Doorbell], rings_on_poll: bool) -> Callable[[], object]:
        self.doorbells.targets.update(doorbells)
        self.steps.add(StepKind.WATCH_UAR_ON_POLL if rings_on_poll else StepKind.WATCH_UAR, 0)
        return self.doorbells.fetch

    def check_memory(self, address: int, length: int, writable: bool) -> None:
        probe = Transfer()
        probe.add(self.space, self.guard, 1)
        probe.read()
        if probe.error:
            raise VerbError(EPERM, why_unreachable())
        end = address + length
        with open(f"/proc/{self.pid}/maps", "rb") as maps:
            for line in maps:
                extent, permissions, _ = line.split(maxsplit=2)
                low, high = (int(limit, 16) for limit in extent.split(b"-"))
                if high <= address:
                    continue
                if low > address:
                    break
                if not permissions.startswith(b"rw" if writable else b"r"):
                    problem = (
                        "is read-only, and the access flags allow writing"
                        if b"r" in permissions
                        else "is PROT_NONE"
                    )
                    raise VerbError(EFAULT, f"the memory at {address:#x} {problem}")
                if high >= end:
                    return
                address = high
        raise VerbError(EFAULT, f"the memory at {address:#x} is not mapped")
