"""How the daemon reaches a process's memory, and whether Linux would pin a range of it."""

from errno import EFAULT, ENOSYS, EPERM, ESRCH

from softhca.host.memory.mappings import Mapping, Mappings, Permission
from softhca.native import Buffer, ProcessSpace
from softhca.verbs.errors import RoutineRefusal, VerbError
from softhca.wire.layout import U64_LIMIT

NO_FILE = -1
UNREACHABLE = (
    "Linux's ptrace policy keeps the fabric out of this program's memory: "
    "let it open a device before PR_SET_DUMPABLE=0 or a change of user"
)
NO_WAY_TO_WRITE = (
    "this kernel allows neither process_vm_writev nor writing to /proc/PID/mem, so the fabric cannot reach "
    "the program's memory: if this is a sandbox such as gVisor, use a newer one or run outside it"
)


def missing_permission(mapping: Mapping, writable: bool) -> str | None:
    """Why Linux would not pin a mapping for this access, as the end of a sentence. None if it would."""
    if mapping.permissions & (Permission.WRITE if writable else Permission.READ):
        return None
    if mapping.permissions & Permission.READ:
        return "is read-only, and the access flags allow writing"
    return "is write-only" if mapping.permissions & Permission.WRITE else "is PROT_NONE"


class ProcessMemory:
    """One address space.

    `guard` is the address of its guard page, a page that the shim has mapped at a random address. Every copy
    touches it first, and so fails once the pid belongs to another address space. `memory_file` is the
    process's /proc/PID/mem, which it has opened for the daemon, or NO_FILE.
    """

    def __init__(self, pid: int, guard: int, memory_file: int) -> None:
        self.pid = pid
        self.guard = guard
        self.space = ProcessSpace(pid, guard, memory_file)
        """The memory as the program sees it. On-demand regions use this."""
        self.physical_space = ProcessSpace(pid, guard, memory_file, ignores_protection=True)
        """The memory as an adapter sees pinned pages. It bypasses the page tables and mprotect."""
        self.mappings = Mappings(pid)

    def close(self) -> None:
        self.space.close()
        self.physical_space.close()
        self.mappings.close()

    def allows_direct_access(self) -> bool:
        """Whether `process_vm_readv` works, which is faster than going through `memory_file`."""
        return ProcessSpace(self.pid, self.guard).copy(Buffer(1), self.guard, False) == 1

    def can_read(self, address: int) -> bool:
        """Returns False for a bad address. Raises VerbError if the whole process is out of reach."""
        if self.physical_space.copy(Buffer(1), address, False):
            return True
        if self.physical_space.error == ESRCH:
            raise RoutineRefusal(ESRCH, "the process has ended, so nobody waits for an answer")
        if self.physical_space.error != EFAULT:
            raise VerbError(EPERM, NO_WAY_TO_WRITE if self.physical_space.error == ENOSYS else UNREACHABLE)
        return False

    def read(self, address: int, length: int) -> bytes:
        """Returns no bytes unless all can be read."""
        data = Buffer(length)
        is_read = 0 < length < U64_LIMIT - address and self.space.copy(data, address, False) == length
        return data.read(0, length) if is_read else b""

    def check_reachable(self) -> None:
        """Raises VerbError unless the daemon can both read and write the process's memory.

        A sandbox may allow only reading. The guard page holds no data, so it is safe to try a write there.
        """
        self.can_read(self.guard)
        if not self.physical_space.copy(Buffer(1), self.guard, True):
            self.can_read(self.guard)  # The process may have ended in between.
            raise VerbError(EPERM, NO_WAY_TO_WRITE)

    def check_pinnable(self, address: int, length: int, writable: bool) -> None:
        """Raises VerbError with Linux's errno if it would not pin these bytes."""
        end = address + length
        for mapping in self.mappings.walk(address):
            if mapping.start > address:
                break
            if problem := missing_permission(mapping, writable):
                raise VerbError(EFAULT, f"the memory at {address:#x} {problem}")
            address = min(mapping.end, end)
            if mapping.has_file and not self.can_read(address - 1):
                raise VerbError(EFAULT, f"the memory at {address - 1:#x} lies past the end of its file")
            if address == end:
                return
        self.check_reachable()  # A process that was killed meanwhile has no mappings left.
        raise VerbError(EFAULT, f"the memory at {address:#x} is not mapped")
