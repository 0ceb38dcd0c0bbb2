"""Raw memory and system calls. Every access is checked against its buffer's bounds."""

from collections.abc import Iterator
from typing import Generic, Self, TypeAlias, TypeVar, overload

U64: TypeAlias = int
"""An address or other value that needs all 64 bits. In a hot module a plain int is signed."""

_T = TypeVar("_T")
_B = TypeVar("_B", bound=Buffer)

def short_lived(kind: type[_T]) -> type[_T]:
    """Marks a class whose instances are many, and never part of a cycle. Compiled, it recycles them."""

class Field:
    """`width` bits from bit `shift` of the `size`-byte word at `offset`. Also a descriptor for buffers."""

    offset: int
    size: int
    shift: int
    width: int
    big_endian: bool
    def __init__(self, offset: int, size: int, shift: int, width: int, big_endian: bool) -> None: ...
    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: Buffer, owner: type) -> int: ...
    def __set__(self, instance: Buffer, value: int) -> None: ...
    def read(self, layout: Buffer) -> int:
        """What the descriptor reads, for a field of up to 63 bits that is chosen at run time."""
    def write(self, layout: Buffer, value: U64) -> None: ...

class Buffer:
    """Bytes of a fixed size, zero at first."""

    size: int
    def __init__(self, size: int) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def get(self, base: int, field: Field) -> int:
        """Reads a field, of up to 63 bits, of the structure that starts at `base`."""
    def get64(self, base: int, field: Field) -> U64: ...
    def put(self, base: int, field: Field, value: U64) -> None:
        """Writes the low bits of `value`."""
    def copy(self, offset: int, source: Buffer, start: int, length: int) -> None: ...
    def count_equal(self, offset: int, other: Buffer, start: int, length: int) -> int:
        """How many of these bytes equal those from `start` of `other`, before the first that differs."""
    def clear(self, offset: int, length: int) -> None: ...
    def prefetch(self, offset: int, length: int) -> None:
        """Has the processor begin to load these bytes into its cache."""
    def part(self, offset: int, length: int) -> Buffer:
        """A view that shares this buffer's memory and keeps it alive."""
    def part_as(self, kind: type[_B], offset: int, length: int) -> _B: ...
    def read(self, offset: int, length: int) -> bytes: ...
    def write(self, offset: int, data: bytes | bytearray | Buffer) -> None: ...
    def discard(self) -> None:
        """Gives the pages of a shared mapping back to the system. They read as zeros afterwards."""

class Structure(Buffer):
    """A buffer whose subclass gives its `SIZE`, and its `FIELDS` by name."""

    def __init__(self, **values: int | bytes | Structure) -> None: ...
    @classmethod
    def parse(cls, data: bytes, offset: int = 0) -> Self:
        """Returns a copy of the structure at `offset`. Raises ValueError if `data` is too short."""
    def __bytes__(self) -> bytes: ...

def allocate(size: int) -> Buffer:
    """Returns a buffer whose bytes are not cleared."""

def map_file(descriptor: int, offset: int, size: int) -> Buffer: ...

class Fifo(Generic[_T]):
    """A queue that keeps its memory. A list would free it when emptied, and allocate again in each turn."""

    count: int
    def __iter__(self) -> Iterator[_T]:
        """Iterates over a copy, so the queue may change meanwhile."""
    def push(self, item: _T) -> None: ...
    def take(self) -> _T:
        """Removes and returns the oldest item."""
    def peek(self, index: int) -> _T: ...
    def keep(self, count: int) -> None:
        """Drops all but the oldest `count`."""

class AddressSpace:
    """The memory that an adapter's direct memory access (DMA) reaches. In this class every address faults.

    A processor sees the ranges of a write in order, and the last 8 bytes of each after its other bytes. A
    range that is one aligned 8-byte word is read in one piece.
    """

    error: int
    """The errno for which the last copy stopped early."""
    def copy(self, buffer: Buffer, address: U64, write: bool) -> int:
        """Writes or fills the whole buffer at once. Returns how many bytes it moved."""

class LocalSpace(AddressSpace):
    """A buffer of this process, seen at addresses from `base`."""

    buffer: Buffer
    base: U64
    def __init__(self, buffer: Buffer, base: U64) -> None: ...

class ProcessSpace(AddressSpace):
    """Another process's memory.

    A pid outlives an exec and is reused after an exit. So each system call starts at `guard`, a random
    address that only this address space has mapped, and moves nothing once that is gone.

    `memory_file` is a descriptor of the process's /proc/PID/mem. It is the slower way, for when Linux refuses
    process_vm_readv, or the main thread has ended. With `ignores_protection` it also serves the pages that
    mprotect has closed.
    """

    def __init__(
        self, pid: int, guard: U64, memory_file: int = -1, ignores_protection: bool = False
    ) -> None: ...
    def close(self) -> None: ...

class PinnedSpace(AddressSpace):
    """A process's memory as one region sees it. Until `divert`, the process's space makes its copies."""

    def __init__(self, process: AddressSpace) -> None: ...
    def divert(self) -> None:
        """From now on each range goes to `copy_diverted`."""
    def copy_diverted(self, buffer: Buffer, address: U64, write: bool) -> int:
        """A subclass defines it, to work like `copy`. It must not keep the buffer."""

class Transfer:
    """Copies that are collected, then made with as few system calls as possible."""

    size: int
    """Bytes collected so far."""
    moved: int
    """Bytes that the last read or write moved before it ended or failed."""
    error: int
    """Why the last read or write failed: EFAULT (a bad address), ESRCH (the space is gone), or 0."""
    def source(self, buffer: Buffer, offset: int) -> None:
        """For a write: the ranges that are added next take their bytes from here."""
    def add(self, space: AddressSpace, address: U64, length: int) -> None: ...
    def truncate(self, size: int) -> None: ...
    def read(self) -> Buffer: ...
    def write(self) -> None: ...

def fence() -> None:
    """Orders all accesses to shared memory, even a store before a load."""

def order() -> None:
    """Orders the accesses to a ring's entries and to its index. It is cheaper than `fence`."""

def monotonic_ns() -> int: ...
def await_descriptors(epoll: int, milliseconds: int) -> list[int]:
    """Waits for an epoll set, and returns the descriptors that are ready. A negative time has no limit."""

def trim_heap() -> None:
    """Gives the free pages of the C heap back to the system. `free` returns only those at its end."""

def yield_processor() -> None:
    """Lets another process have the processor, if one waits for it."""

def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent exits."""

def signal_when_orphaned(number: int) -> None:
    """Has the kernel send this process a signal when its parent exits."""

# Some builds of Python, such as conda's, lack the following calls in `os` and `fcntl`.

def open_pidfd(pid: int) -> int:
    """Returns a descriptor that becomes readable when the process has ended."""

def create_memfd(name: str) -> int:
    """Returns the descriptor of a new file in memory. It is closed on exec."""

def forbid_shrinking(memfd: int) -> None:
    """Seals a memfd, so that a program cannot truncate it and make the daemon's mapping of it fault."""

def can_shrink(descriptor: int) -> bool: ...
